import tempfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from rasterio.warp import transform

from hsrblocks import Cube, read_cube, write_cube
from hsrblocks.data import open_cube, writing
from hsrblocks.data.formats import geotiff, matlab, npz, raw
from hsrblocks.data.georeference import Georeference
from hsrblocks.errors import InputError
from tests.cubes import ROTATED, UTM, assert_same_metadata, make_cube_with_metadata, make_scene

ENVI_CASES = [
    ("a.hdr", {"interleave": interleave, "byte_order": byte_order})
    for interleave in ("bsq", "bil", "bip")
    for byte_order in ("little", "big")
]
METADATA_CASES = [
    *ENVI_CASES,
    ("a.tif", {}),
    ("a.npz", {}),
    ("a.mat", {"mat_version": "5"}),
    ("a.mat", {"mat_version": "7.3"}),
]
DTYPES = ["uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
HUGE_CUBE = Cube(np.broadcast_to(np.float32(0), (900_000, 900_000, 500)))
CLASSIC_TIFF_MAGIC = b"II*\0"
BIGTIFF_MAGIC = b"II+\0"
SHEARED = replace(UTM, transform=(30, 5, 0, 0, -30, 0))


@pytest.mark.parametrize(("name", "storage"), [*METADATA_CASES, ("a.npy", {})])
@given(data=arrays(st.sampled_from(DTYPES), array_shapes(min_dims=3, max_dims=3, max_side=6)))
def test_round_trip_preserves_values_and_dtype(name, storage, data):
    with tempfile.TemporaryDirectory() as directory:
        write_cube(Path(directory) / name, data, **storage)
        np.testing.assert_array_equal(read_cube(Path(directory) / name).data, data, strict=True)


@pytest.mark.parametrize("georeference", [UTM, ROTATED])
@pytest.mark.parametrize(("name", "storage"), METADATA_CASES)
def test_tiled_round_trip_preserves_values_and_metadata(tmp_path, monkeypatch, name, storage, georeference):
    monkeypatch.setattr(writing, "TILE_SIZE_PIXELS", 7)
    monkeypatch.setattr(raw, "MAX_MAPPED_BYTES", 2000)
    monkeypatch.setattr(raw, "MAX_STRIP_BYTES", 2000)
    monkeypatch.setattr(npz, "MAX_IN_MEMORY_MEMBER_BYTES", 2000)
    cube = make_cube_with_metadata(make_scene(dtype="int16"), georeference=georeference)
    write_cube(tmp_path / name, cube, **storage)
    with open_cube(tmp_path / name) as actual:
        assert_same_metadata(actual, cube)
        assert np.array_equal(actual.data[:], cube.data)
        assert np.array_equal(actual.window(slice(3, 11), slice(5, None)).data, cube.data[3:11, 5:])


@pytest.mark.parametrize(("name", "storage"), [*ENVI_CASES, ("a.tif", {})])
def test_write_cube_output_is_readable_by_gdal(tmp_path, name, storage):
    # With 1500 bands, a list on one header line would exceed GDAL's line length limit.
    cube = make_cube_with_metadata(make_scene(bands=1500, dtype="int16"), georeference=ROTATED)
    write_cube(tmp_path / name, cube, **storage)
    with rasterio.open(tmp_path / name.replace(".hdr", ".img")) as dataset:
        assert np.array_equal(dataset.read().transpose(1, 2, 0), cube.data)
        assert dataset.crs.to_epsg() == 32612
        assert dataset.nodata == 0
        np.testing.assert_allclose(tuple(dataset.transform)[:6], ROTATED.transform, atol=1e-9)
        np.testing.assert_allclose([dataset.scales, dataset.offsets], [cube.scales, cube.offsets])
        assert float(dataset.tags(1500)["wavelength"]) == cube.wavelengths[-1]
        assert dataset.tags(1)["wavelength_units"] == "Nanometers"
        assert float(dataset.tags(1, ns="IMAGERY")["CENTRAL_WAVELENGTH_UM"]) == pytest.approx(0.4, abs=1e-3)
        assert dataset.descriptions[2].startswith("Kanal ä 2")


def test_write_cube_output_is_readable_by_numpy_scipy_and_h5py(tmp_path):
    cube = make_cube_with_metadata(make_scene())
    for name, storage in {"a.npy": {}, "a.npz": {}, "5.mat": {}, "7.mat": {"mat_version": "7.3"}}.items():
        write_cube(tmp_path / name, cube, **storage)
    assert np.array_equal(np.load(tmp_path / "a.npy"), cube.data)
    with np.load(tmp_path / "a.npz") as archive:
        assert np.array_equal(archive["cube"], cube.data)
        assert np.array_equal(archive["wavelengths"], cube.wavelengths)
    assert np.array_equal(scipy.io.loadmat(tmp_path / "5.mat")["cube"], cube.data)
    assert scipy.io.matlab.matfile_version(tmp_path / "7.mat") == (2, 0)
    with h5py.File(tmp_path / "7.mat") as file:
        assert np.array_equal(file["cube"][:].T, cube.data)
        assert file["cube"].attrs["MATLAB_class"] == b"single"


def test_write_cube_uses_bigtiff_and_mat_7_3_for_large_cubes(tmp_path, monkeypatch):
    for name in ("small.tif", "small.mat"):
        write_cube(tmp_path / name, make_scene())
    monkeypatch.setattr(geotiff, "MAX_CLASSIC_TIFF_BYTES", 1000)
    monkeypatch.setattr(matlab, "MAX_DEFAULT_V5_BYTES", 1000)
    for name in ("big.tif", "big.mat"):
        write_cube(tmp_path / name, make_scene())
        assert np.array_equal(read_cube(tmp_path / name).data, make_scene())
    assert (tmp_path / "small.tif").read_bytes().startswith(CLASSIC_TIFF_MAGIC)
    assert (tmp_path / "big.tif").read_bytes().startswith(BIGTIFF_MAGIC)
    assert not h5py.is_hdf5(tmp_path / "small.mat")
    assert h5py.is_hdf5(tmp_path / "big.mat")


@pytest.mark.parametrize("name", ["a.tif", "a.npz", "a.mat"])
def test_round_trip_preserves_control_points(tmp_path, name):
    control_points = ((0, 0, 10.0, 50.0, 0), (0, 24, 10.2, 50.0, 0), (20, 0, 10.0, 49.9, 0))
    write_cube(tmp_path / name, Cube(make_scene(), georeference=Georeference(None, "EPSG:4326", control_points)))
    assert read_cube(tmp_path / name).georeference.control_points == control_points


@pytest.mark.parametrize("crs", ["EPSG:2227", "EPSG:2222", "EPSG:3035", "EPSG:3413", "EPSG:27700", "ESRI:54008"])
def test_write_cube_preserves_crs_in_envi(tmp_path, crs):
    write_cube(tmp_path / "a.img", Cube(make_scene(), georeference=replace(UTM, crs=crs)))
    with rasterio.open(tmp_path / "a.img") as dataset:
        np.testing.assert_allclose(transform(crs, dataset.crs, [6e6], [2e6]), [[6e6], [2e6]], rtol=0, atol=1e-3)


def test_write_cube_replaces_envi_delimiters_in_band_names(tmp_path):
    write_cube(tmp_path / "a.hdr", Cube(make_scene(bands=3), band_names=["red, edge", "x}\nbands = 9", ""]))
    assert read_cube(tmp_path / "a.hdr").band_names == ("red; edge", "x) bands = 9", "")


def test_write_cube_warns_about_metadata_dropped_from_npy(tmp_path, caplog):
    write_cube(tmp_path / "a.npy", Cube(make_scene(), georeference=UTM))
    assert "does not store georeference" in caplog.text


@pytest.mark.parametrize(
    ("name", "cube", "storage", "message"),
    [
        ("a.hdr", make_scene(dtype="int8"), {}, "ENVI does not support int8"),
        ("a.tif", make_scene(dtype="float16"), {}, "GeoTIFF does not support float16"),
        ("a.hdr", Cube(make_scene(), georeference=SHEARED), {}, "ENVI does not support this georeference"),
        ("a.png", make_scene(), {}, "cannot write .png"),
        ("a.hdr", make_scene(), {"interleave": "bsp"}, "unknown interleave"),
        ("a.mat", HUGE_CUBE, {"mat_version": "5"}, "2 GB per variable"),
        ("a.npy", HUGE_CUBE, {}, "not enough disk space"),
    ],
)
def test_write_cube_rejects_unsupported_output_before_writing(tmp_path, name, cube, storage, message):
    with pytest.raises(InputError, match=message):
        write_cube(tmp_path / name, cube, **storage)
    assert not list(tmp_path.iterdir())


def test_write_cube_requires_overwrite_for_existing_file_or_header(tmp_path):
    write_cube(tmp_path / "a.dat", make_scene())
    for name in ("a.dat", "a.hdr", "a.img", "a"):
        with pytest.raises(InputError, match="exists"):
            write_cube(tmp_path / name, make_scene(seed=1))
    assert np.array_equal(read_cube(tmp_path / "a.hdr").data, make_scene())
    (tmp_path / "a.dat.aux.xml").write_text("<PAMDataset/>")
    write_cube(tmp_path / "a.hdr", make_scene(5, 5), overwrite=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.dat", "a.hdr"]
    assert np.array_equal(read_cube(tmp_path / "a.dat").data, make_scene(5, 5))
