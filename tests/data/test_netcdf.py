import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import rasterio.warp

from hsrblocks import read_cube
from hsrblocks.data import open_cube
from hsrblocks.data.nodata import detect_fill_value
from hsrblocks.errors import InputError
from tests.cubes import UTM, make_scene

DATA = make_scene(20, 24, 6, "int16", 10_000)
COORDINATES = {"y": 4_099_985 - 30.0 * np.arange(20), "x": 500_015 + 30.0 * np.arange(24), "band": np.arange(6.0)}
UTM_PARAMETERS = {
    "grid_mapping_name": "transverse_mercator",
    "longitude_of_central_meridian": -117.0,
    "latitude_of_projection_origin": 0.0,
    "scale_factor_at_central_meridian": 0.9996,
    "false_easting": 500_000.0,
    "false_northing": 0.0,
    "semi_major_axis": 6_378_137.0,
    "inverse_flattening": 298.257223563,
}
FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"]


def write_netcdf(path, data=DATA, coordinates=COORDINATES, file_format="NETCDF4", **attributes):
    """Write `data` as stored values. `coordinates` maps each dimension, in axis order, to its values."""
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        for name, values in coordinates.items():
            file.createDimension(name, len(values))
            file.createVariable(name, values.dtype, (name,))[:] = values
        file.createVariable("utm", "i4").setncatts(UTM_PARAMETERS)
        fill_value = attributes.pop("_FillValue", None)
        variable = file.createVariable("rfl", data.dtype, tuple(coordinates), fill_value=fill_value)
        variable[:] = data
        variable.setncatts(attributes)
    return path


def set_attributes(path, name, **attributes):
    with netCDF4.Dataset(path, "r+") as file:
        file[name].setncatts(attributes)


def locate_pixel(cube, row, column):
    """Return the center of a pixel in the CRS of `UTM`."""
    x, y = np.reshape(cube.georeference.transform, (2, 3)) @ (column + 0.5, row + 0.5, 1)
    return np.ravel(rasterio.warp.transform(cube.georeference.crs, UTM.crs, [x], [y])).tolist()


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "missing_values", "attributes"),
    [
        ("i2", [20_000, -1, -9999], {"_FillValue": -9999, "valid_range": np.int16([0, 16_000])}),
        ("i2", [-5, -32767], {"valid_min": np.int16(0), "scale_factor": 1e-4}),
        ("i2", [-9998, -9999], {"missing_value": np.int16([-9998, -9999])}),
        ("i2", [-1, -2], {"_FillValue": -1, "missing_value": np.int16(-2)}),
        ("i2", [-32767], {}),
        ("f4", [9.96921e36], {}),
        ("f4", [20_000], {"valid_max": np.float32(16_000)}),
    ],
)
def test_read_cube_masks_cf_missing_values(tmp_path, file_format, dtype, missing_values, attributes):
    data = DATA.astype(dtype)
    expected_valid = np.ones(data.shape, bool)
    data[0, : len(missing_values), 1] = missing_values
    expected_valid[0, : len(missing_values), 1] = False
    cube = read_cube(write_netcdf(tmp_path / "a.nc", data, file_format=file_format, **attributes))
    assert np.array_equal(cube.valid(), expected_valid)
    np.testing.assert_array_equal(cube.data[expected_valid], data[expected_valid], strict=True)


@pytest.mark.parametrize(
    ("attributes", "expected_valid"),
    [
        ({}, [False, True, True]),
        ({"_FillValue": -1}, [True, True, False]),
        ({"valid_range": np.uint16([0, 60_000]).view("i2")}, [False, False, False]),
    ],
)
def test_read_cube_reads_unsigned_values(tmp_path, attributes, expected_valid):
    data = 5 * DATA.astype("u2")
    data[0, 0, :3] = [32_769, 60_001, 65_535]  # the first is the default fill value of int16, which netCDF4 masks
    cube = read_cube(write_netcdf(tmp_path / "a.nc", data.view("i2"), _Unsigned="true", scale_factor=0.5, **attributes))
    assert cube.valid()[0, 0, :3].tolist() == expected_valid
    np.testing.assert_array_equal(cube.data[1:], data[1:], strict=True)
    assert cube.valid()[1:].all()
    assert cube.scales.tolist() == [0.5] * 6


def test_read_cube_has_no_default_fill_value_for_bytes(tmp_path):
    assert read_cube(write_netcdf(tmp_path / "a.nc", np.full(DATA.shape, 255, "u1"))).valid().all()


def test_read_cube_leaves_undeclared_fill_border_detectable(tmp_path):
    data = DATA.copy()
    data[-3:, 5:] = -9999
    assert detect_fill_value(read_cube(write_netcdf(tmp_path / "a.nc", data))) == -9999


def test_read_cube_logs_inapplicable_valid_range(tmp_path, caplog):
    read_cube(write_netcdf(tmp_path / "a.nc", valid_range=[0.0, 1.5]))
    assert caplog.text.count("valid_range not used") == 1


def test_read_cube_masks_valid_range_of_plain_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("group/cube", data=DATA.astype(">i2")).attrs["valid_max"] = np.int16(5_000)
    cube = read_cube(tmp_path / "a.h5")
    assert np.array_equal(cube.valid(), DATA <= 5_000)
    assert np.array_equal(cube.data[cube.valid()], DATA[DATA <= 5_000])


def test_read_cube_skips_external_dataset(tmp_path):
    DATA.tofile(tmp_path / "other.bin")
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("cube", DATA.shape, "i2", external=str(tmp_path / "other.bin"))
        file.create_dataset("mask", data=DATA[..., 0]).attrs["valid_min"] = np.int16(0)
    with pytest.raises(InputError, match="variable"):
        read_cube(tmp_path / "a.nc", variable="cube")


@pytest.mark.parametrize(("name", "units"), [("band", "nm"), ("spectral", "um"), ("wavelength", "Nanometers")])
def test_read_cube_reads_wavelengths_from_packed_band_coordinate(tmp_path, name, units):
    coordinates = {"y": COORDINATES["y"], "x": COORDINATES["x"], name: np.arange(6, dtype="i2")}
    path = write_netcdf(tmp_path / "a.nc", coordinates=coordinates)
    set_attributes(path, name, units=units, scale_factor=10.5, add_offset=400.0)
    cube = read_cube(path)
    assert cube.wavelengths.tolist() == [400, 410.5, 421, 431.5, 442, 452.5]
    assert cube.wavelength_units == units


def test_read_cube_ignores_band_numbers(tmp_path):
    assert read_cube(write_netcdf(tmp_path / "a.nc")).wavelengths is None


@pytest.mark.parametrize("y_step", [1, -1])
@pytest.mark.parametrize("order", ["y x band", "band y x", "y band x", "band x y"])
def test_read_cube_georeferences_every_axis_order(tmp_path, order, y_step):
    coordinates = COORDINATES | {"y": COORDINATES["y"][::y_step]}
    data = DATA.transpose([list(COORDINATES).index(name) for name in order.split()])
    path = write_netcdf(
        tmp_path / "a.nc", data, {name: coordinates[name] for name in order.split()}, grid_mapping="utm"
    )
    cube = read_cube(path)
    is_transposed = order.endswith("y")
    assert np.array_equal(cube.data, DATA.transpose(1, 0, 2) if is_transposed else DATA)
    pixel = (7, 3) if is_transposed else (3, 7)
    assert locate_pixel(cube, *pixel) == pytest.approx([coordinates["x"][7], coordinates["y"][3]], abs=1e-3)


def test_read_cube_decodes_packed_kilometer_coordinates(tmp_path):
    coordinates = {"row": np.arange(20, dtype="i2"), "column": np.arange(24, dtype="i2"), "k": COORDINATES["band"]}
    path = write_netcdf(tmp_path / "a.nc", coordinates=coordinates, grid_mapping="utm: column row")
    set_attributes(path, "row", axis="Y", units="km", scale_factor=-0.03, add_offset=4_099.985)
    set_attributes(path, "column", axis="X", units="km", scale_factor=0.03, add_offset=500.015)
    set_attributes(path, "utm", false_easting=500.0)  # in the units of the coordinates
    assert locate_pixel(read_cube(path), 3, 7) == pytest.approx([500_225, 4_099_895], abs=1e-3)


def test_read_cube_keeps_unlabeled_coordinates_without_grid_mapping(tmp_path):
    coordinates = COORDINATES | {"x": 200.5 + np.arange(24), "y": 0.5 + np.arange(20)}
    georeference = read_cube(write_netcdf(tmp_path / "a.nc", coordinates=coordinates)).georeference
    assert (georeference.transform, georeference.crs) == ((1, 0, 200, 0, 1, 0), None)


def test_read_cube_georeferences_only_even_geographic_coordinates(tmp_path):
    coordinates = {"lat": 50 - 1e-4 * np.arange(20), "lon": 10 + 1e-4 * np.arange(24), "band": COORDINATES["band"]}
    georeference = read_cube(write_netcdf(tmp_path / "a.nc", coordinates=coordinates)).georeference
    assert georeference.transform == pytest.approx((1e-4, 0, 9.99995, 0, -1e-4, 50.00005), abs=1e-10)
    assert rasterio.CRS.from_user_input(georeference.crs).to_epsg() == 4326
    coordinates["lon"][10:] += 1e-3
    assert read_cube(write_netcdf(tmp_path / "b.nc", coordinates=coordinates)).georeference is None


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    ("dtype", "options", "is_georeferenced"),
    [
        ("uint8", {}, True),
        ("uint16", {"FORMAT": "NC4"}, True),
        ("float32", {"WRITE_BOTTOMUP": "NO"}, True),
        ("int16", {}, False),
    ],
)
def test_open_cube_stacks_gdal_band_variables(tmp_path, caplog, dtype, options, is_georeferenced):
    data = make_scene(20, 24, 12, dtype, 255)
    profile = {"transform": rasterio.Affine(*UTM.transform), "crs": UTM.crs} if is_georeferenced else {}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 24, 20, 12, dtype=dtype, nodata=0, **profile) as dataset:
        dataset.write(data.transpose(2, 0, 1))
        dataset.scales = range(1, 13)
        for index in dataset.indexes:
            dataset.update_tags(index, wavelength=400 + index, wavelength_units="nm")
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / "a.nc", driver="netCDF", **options)
    caplog.clear()
    with open_cube(tmp_path / "a.nc") as cube:
        np.testing.assert_array_equal(cube.data[:], data, strict=True)
        assert np.array_equal(cube.data[3:17:4, 5:9, 1::5], data[3:17:4, 5:9, 1::5])
    assert (cube.nodata, cube.wavelength_units) == (0, "nm")
    assert cube.wavelengths.tolist() == list(range(401, 413))
    assert cube.scales.tolist() == list(range(1, 13))
    assert not caplog.text
    if is_georeferenced:
        assert cube.georeference.transform == UTM.transform
        assert rasterio.CRS.from_wkt(cube.georeference.crs).to_epsg() == 32611
    assert np.array_equal(read_cube(tmp_path / "a.nc", variable="Band10").data, data[..., 9:10])


@pytest.mark.parametrize("file_format", FORMATS)
def test_read_cube_rejects_truncated_netcdf(tmp_path, file_format):
    path = write_netcdf(tmp_path / "a.nc", file_format=file_format)
    assert np.array_equal(read_cube(path).data, DATA)
    path.write_bytes(path.read_bytes()[: -2_000 if file_format == "NETCDF3_64BIT_DATA" else -2])
    with pytest.raises(InputError, match="truncated"):
        read_cube(path)


def test_read_cube_reads_classic_record_variable(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        for name, size in (("band", None), ("y", 19), ("x", 23)):
            file.createDimension(name, size)
        file.createVariable("rfl", "i2", ("band", "y", "x"))[:] = DATA[1:, 1:].transpose(2, 0, 1)
    assert np.array_equal(read_cube(tmp_path / "a.nc").data, DATA[1:, 1:])
