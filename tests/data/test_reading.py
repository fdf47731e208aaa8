import resource
import time

import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
from PIL import Image

from hsrblocks import read_cube, write_cube
from hsrblocks.data import open_cube
from hsrblocks.data.cube import MAX_IN_MEMORY_BYTES
from hsrblocks.errors import InputError
from tests.cubes import UTM, make_scene

DATA = make_scene(20, 24, 31, "uint16", 60_000)
PROFILE = {"driver": "GTiff", "height": 20, "width": 24, "transform": rasterio.Affine(*UTM.transform)}


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


SAVE_FUNCTIONS = {
    "a.npz": np.savez_compressed,
    "a.mat": lambda path, **arrays: scipy.io.savemat(path, arrays),
    "a.h5": save_hdf5,
}


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
def test_read_cube_selects_cube_among_variables(tmp_path, name):
    SAVE_FUNCTIONS[name](tmp_path / name, I=DATA, rgb=DATA[..., :3], labels=DATA[..., 0], wl=np.arange(31.0), count=3)
    cube = read_cube(tmp_path / name)
    assert np.array_equal(cube.data, DATA)
    assert cube.wavelengths.tolist() == list(range(31))
    assert np.array_equal(read_cube(tmp_path / name, variable="labels").data, DATA[..., :1])


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
def test_read_cube_lists_ambiguous_variables(tmp_path, name):
    SAVE_FUNCTIONS[name](tmp_path / name, noisy=DATA, clean=DATA // 2)
    with pytest.raises(InputError, match=r"(?=.*noisy \(20 x 24 x 31 uint16\))(?=.*clean).*--variable"):
        read_cube(tmp_path / name)
    with pytest.raises(InputError, match="Did you mean 'clean'"):
        read_cube(tmp_path / name, variable="claen")
    assert np.array_equal(read_cube(tmp_path / name, variable="clean").data, DATA // 2)


def test_read_cube_reads_matlab_spectra_matrix_and_struct(tmp_path):
    matrix = np.array([DATA[row, column] for column in range(24) for row in range(20)]).T
    scipy.io.savemat(tmp_path / "a.mat", {"Y": matrix, "nRow": np.uint8(20), "nCol": np.uint8(24), "nBand": 99})
    scipy.io.savemat(tmp_path / "b.mat", {"scene": {"values": DATA, "site": "field"}})
    for name in ("a.mat", "b.mat"):
        assert np.array_equal(read_cube(tmp_path / name).data, DATA)


def test_read_cube_reads_fortran_order_big_endian_npy(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(DATA.astype(">u2"))[None])
    np.testing.assert_array_equal(read_cube(tmp_path / "a.npy").data, DATA, strict=True)


def test_read_cube_never_loads_pickles(tmp_path):
    np.save(tmp_path / "a.npy", np.full((2, 2, 2), {}))
    np.savez(tmp_path / "a.npz", cube=DATA, wavelengths=np.full(31, {}), notes={"a": 1})
    with pytest.raises(InputError, match="pickled Python objects are never loaded"):
        read_cube(tmp_path / "a.npy")
    assert read_cube(tmp_path / "a.npz").wavelengths is None


def test_read_cube_reads_netcdf_with_cf_coordinates(tmp_path):
    coordinates = {
        "wavelength": np.arange(31.0),
        "y": 4_099_985 - 30.0 * np.arange(20),
        "x": 500_015 + 30.0 * np.arange(24),
    }
    with h5py.File(tmp_path / "a.nc", "w") as file:
        values = file.create_dataset("rfl", data=DATA.transpose(2, 0, 1), compression="gzip")
        values.attrs.update(_FillValue=np.uint16([7]), scale_factor=[1e-4], grid_mapping=np.bytes_("utm"))
        file.create_dataset("utm", data=0).attrs["crs_wkt"] = rasterio.CRS.from_epsg(32611).to_wkt()
        for dimension, (name, centers) in zip(values.dims, coordinates.items(), strict=True):
            file.create_dataset(name, data=centers).make_scale(name)
            dimension.attach_scale(file[name])
        file["wavelength"].attrs["units"] = "nm"
    cube = read_cube(tmp_path / "a.nc")
    assert np.array_equal(cube.data, DATA)
    assert (cube.nodata, cube.wavelength_units) == (7, "nm")
    assert cube.scales.tolist() == [1e-4] * 31
    assert cube.georeference.transform == UTM.transform
    assert rasterio.CRS.from_wkt(cube.georeference.crs).to_epsg() == 32611


def test_read_cube_reads_neon_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("SJER/Reflectance")
        group.create_dataset("Reflectance_Data", data=DATA).attrs.update(Data_Ignore_Value=-9999.0, Scale_Factor=1e4)
        group["Metadata/Spectral_Data/Wavelength"] = np.arange(31.0)
        group["Metadata/Coordinate_System/EPSG Code"] = b"32611"
        group["Metadata/Coordinate_System/Map_Info"] = b"UTM, 1.0, 1.0, 500000, 4100000, 30, 30, 11, North, WGS-84"
    cube = read_cube(tmp_path / "a.h5", variable="Reflectance_Data")
    assert np.array_equal(cube.data, DATA)
    assert (cube.nodata, cube.reflectance_scale, cube.georeference, len(cube.wavelengths)) == (-9999, 1e4, UTM, 31)


def test_read_cube_reads_cave_directory(tmp_path):
    band_directory = tmp_path / "toy_ms"
    band_directory.mkdir()
    for band_index in range(31):
        Image.fromarray(DATA[..., band_index]).save(band_directory / f"toy_ms_{band_index + 1}.png")
    Image.new("RGB", (24, 20)).save(band_directory / "toy_RGB.bmp")
    (band_directory / "Thumbs.db").touch()
    (band_directory / "._toy_ms_1.png").touch()
    np.testing.assert_array_equal(read_cube(tmp_path).data, DATA, strict=True)
    Image.new("L", (5, 5)).save(band_directory / "toy_ms_32.png")
    with pytest.raises(InputError, match="toy_ms_32 differs from toy_ms_1"):
        read_cube(band_directory)


def test_read_cube_accepts_grayscale_rgba_and_rejects_color_images(tmp_path):
    for band_index in (1, 2):
        Image.new("RGBA", (4, 4), (band_index, band_index, band_index, 255)).save(tmp_path / f"{band_index}.png")
    assert read_cube(tmp_path).data[0, 0].tolist() == [1, 2]
    Image.new("RGBA", (4, 4), "red").save(tmp_path / "3.png")
    with pytest.raises(InputError, match="3 is a color image"):
        read_cube(tmp_path)


def test_read_cube_applies_tiff_mask_and_keeps_fourth_band(tmp_path):
    planes = (DATA[..., :4] // 256).astype(np.uint8).transpose(2, 0, 1)
    mask = DATA[..., 0] > DATA[..., 0].mean()
    for name in ("masked.tif", "four.tif"):
        with rasterio.open(tmp_path / name, "w", count=4, dtype="uint8", **PROFILE) as dataset:
            dataset.write(planes)
            if name == "masked.tif":
                dataset.write_mask(mask)
    assert np.array_equal(read_cube(tmp_path / "masked.tif").valid()[..., 2], mask)
    np.testing.assert_array_equal(read_cube(tmp_path / "four.tif").data, planes.transpose(1, 2, 0), strict=True)


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5, 0.9])
@pytest.mark.parametrize("name", ["a.img", "a.tif", "a.npy", "a.npz", "a.mat", "7.3.mat", "a.h5"])
def test_read_cube_reports_truncated_file_in_one_line(tmp_path, name, kept_fraction):
    path = tmp_path / name
    if name == "a.h5":
        save_hdf5(path, cube=DATA)
    else:
        write_cube(path, DATA, mat_version="7.3" if name == "7.3.mat" else None)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"truncated|not an HDF5") as error_info:
        read_cube(path)
    assert str(error_info.value).startswith(str(path))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("a.npy", {"variable": "cube"}, "omit variable"),
        ("a.tif", {"band_axis": 0}, "omit variable and band_axis"),
        ("a.hdr", {"variable": "cube"}, "omit variable and band_axis"),
        ("a.npz", {"band_axis": 3}, "band_axis to be 0, 1 or 2, got 3"),
    ],
)
def test_read_cube_rejects_inapplicable_arguments(tmp_path, name, arguments, message):
    write_cube(tmp_path / name, DATA)
    with pytest.raises(InputError, match=message):
        read_cube(tmp_path / name, **arguments)


def test_read_cube_rejects_cube_above_memory_limit(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("cube", (100_000, 100_000, 200), "f4", chunks=(64, 64, 8))
    with pytest.raises(InputError, match=f"limit of {MAX_IN_MEMORY_BYTES // 10**9} GB"):
        read_cube(tmp_path / "a.h5", band_axis=2)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((20_000, 20_000, 20_000), "exceeds the limit"),
        ((2_000_000, 3_000_000, 100), "exceeds the limit"),
        ((20, 30, 10**10), "exceeds the limit"),
        ((6_000, 7_000, 8_000), "band_axis"),
        ((200, 10**10), "exceeds the limit"),
    ],
)
def test_open_cube_rejects_huge_sparse_dataset_at_once(tmp_path, shape, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("cube", shape, "f4", chunks=(16,) * len(shape))
        file.create_dataset("wavelengths", (10**10,), "f4", chunks=(16,))
        file.update(nRow=10**5, nCol=10**5)
    start_seconds = time.process_time()
    with pytest.raises(InputError, match=message), open_cube(tmp_path / "a.h5"):
        pass
    with pytest.raises(InputError, match="exceeds the limit"):
        read_cube(tmp_path / "a.h5")
    assert time.process_time() - start_seconds < 5


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat", "7.3.mat"])
def test_write_cube_keeps_existing_file_if_write_fails(tmp_path, name):
    path = tmp_path / name
    options = {"overwrite": True, "mat_version": "7.3" if name == "7.3.mat" else None}
    write_cube(path, DATA, **options)
    expected_bytes = path.read_bytes()
    size = len(expected_bytes)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_bytes in (0, 100, 600, 3_000, size // 2, size - 3_000, size - 100, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
        try:
            with pytest.raises(OSError, match="File too large"):
                write_cube(path, DATA // 2, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        assert path.read_bytes() == expected_bytes
        assert list(tmp_path.iterdir()) == [path]
