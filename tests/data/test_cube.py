import numpy as np
import pytest
import rasterio.transform
from rasterio.rpc import RPC

from hsrblocks import Cube, write_cube
from hsrblocks.data import open_cube
from hsrblocks.data.georeference import Georeference
from hsrblocks.data.preview import render_false_color
from hsrblocks.errors import InputError
from tests.cubes import ROTATED, UTM, make_scene


def test_valid_excludes_nan_infinity_fill_values_and_nodata():
    data = np.array([1, np.nan, -np.inf, -3.4e38, -9999.9, 0], np.float32).reshape(1, 2, 3)
    assert Cube(data, nodata=-9999.9).valid().ravel().tolist() == [True, False, False, False, False, True]


@pytest.mark.parametrize("nodata", [-9999, 241.5, np.nan])
def test_valid_ignores_nodata_that_dtype_cannot_represent(nodata):
    assert Cube(np.arange(256, dtype=np.uint8).reshape(16, 16, 1), nodata=nodata).valid().all()


def test_cube_converts_masked_elements_to_nodata():
    masked = np.ma.masked_greater(make_scene(dtype="int16"), 50)
    cube = Cube(masked)
    assert np.array_equal(cube.valid(), ~masked.mask)
    assert np.array_equal(cube.data[cube.valid()], masked.compressed())


def test_window_crops_data_and_shifts_georeference():
    data = make_scene()
    window = Cube(data, georeference=UTM).window(slice(2, 5), slice(10, None))
    assert window.data.shape == (3, 14, 12)
    assert np.array_equal(window.data, data[2:5, 10:])
    assert window.georeference.transform == (30, 0, 500_300, 0, -30, 4_099_940)


@pytest.mark.parametrize("name", ["a.tif", "a.hdr"])
@pytest.mark.parametrize(("rows", "columns"), [np.s_[1::2, 3:20:5], np.s_[::-1, 17:2:-3]])
def test_window_with_steps_preserves_pixel_centers(tmp_path, name, rows, columns):
    data = make_scene()
    write_cube(tmp_path / name, Cube(data, georeference=ROTATED))
    with open_cube(tmp_path / name) as cube:
        window = cube.window(rows, columns)
    assert np.array_equal(window.data, data[rows, columns])
    expected_xy = rasterio.transform.xy(rasterio.Affine(*ROTATED.transform), *np.indices((20, 24))[:, rows, columns])
    transform = rasterio.Affine(*window.georeference.transform)
    actual_xy = rasterio.transform.xy(transform, *np.indices(window.data.shape[:2]))
    np.testing.assert_allclose(actual_xy, expected_xy, rtol=0, atol=1e-6)


def test_window_with_steps_regrids_control_points_and_rpcs():
    basis = np.eye(20).tolist()
    rpcs = RPC(0, 1, 50, 1, basis[0], basis[2], 10, 8, 10, 1, basis[0], basis[1], 12, 9).to_dict()
    georeference = Georeference(control_points=((7.5, 8.5, 10, 50, 0),), rpcs=rpcs)  # center of pixel (7, 8)
    window = Cube(make_scene(), georeference=georeference).window(slice(1, None, 2), slice(2, None, 3))
    np.testing.assert_allclose(window.georeference.control_points, [(3.5, 2.5, 10, 50, 0)])
    longitude = 10 + (8 - 12) / 9
    latitude = 50 + (7 - 10) / 8
    with rasterio.transform.RPCTransformer(RPC(**window.georeference.rpcs)) as transformer:
        np.testing.assert_allclose(transformer.rowcol(longitude, latitude, op=float), (3.5, 2.5))


@pytest.mark.parametrize(
    ("data", "fields", "message"),
    [
        (np.zeros((4, 4)), {}, r"shape \(rows, columns, bands\).*got shape \(4, 4\)"),
        (np.zeros((4, 0, 3)), {}, "at least 1"),
        (np.zeros((2, 2, 2), complex), {}, "got complex128"),
        (np.zeros((1, 1, 9000)), {}, "exceeds the limit.*8,192 bands"),
        (np.zeros((2, 2, 3)), {"wavelengths": [1, 2]}, "wavelengths has 2 values, but the cube has 3 bands"),
    ],
)
def test_cube_rejects_invalid_arguments(data, fields, message):
    with pytest.raises(InputError, match=message):
        Cube(data, **fields)


@pytest.mark.parametrize("units_per_nanometer", [1, 1e-3])
def test_render_false_color_selects_true_color_bands(units_per_nanometer):
    image = np.random.default_rng(0).random((8, 8, 5))
    rgb = render_false_color(image, np.array([460, 550, 650, 800, 1600]) * units_per_nanometer)
    for channel, band_index in enumerate([2, 1, 0]):
        assert np.corrcoef(rgb[..., channel].ravel(), image[..., band_index].ravel())[0, 1] > 0.99


def test_render_false_color_skips_nodata_bands_and_uses_reference_stretch():
    image = make_scene()
    image[..., [1, 4, 8]] = np.nan
    image[0, 0] = np.nan
    rgb = render_false_color(image)
    assert rgb.max((0, 1)).tolist() == [1, 1, 1]
    assert not rgb[0, 0].any()
    assert render_false_color(image / 2, reference=image).mean() < rgb.mean() / 2
