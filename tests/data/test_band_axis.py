import itertools
from contextlib import suppress

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from hsrblocks import read_cube
from hsrblocks.data.band_axis import AmbiguousBandAxisError, find_band_axis
from hsrblocks.errors import InputError
from tests.cubes import make_scene

SHAPES = st.tuples(st.integers(1, 50), st.integers(1, 50), st.integers(1, 50))
CROP_SHAPES = [(16, 16), (32, 32), (24, 40), (31, 16)]


def infer_band_axis(array):
    """Return the result of `find_band_axis`, or None if it raises an error."""
    with suppress(AmbiguousBandAxisError):
        return find_band_axis(array, "array")
    return None


def make_noise(shape, sigma):
    """Return independent bands of uniform noise, each blurred by a Gaussian of `sigma` pixels."""
    return scipy.ndimage.gaussian_filter(np.random.default_rng(0).random(shape), (sigma, sigma, 0))


def test_read_cube_detects_bands_first_and_warns(tmp_path, caplog):
    data = make_scene(40, 40, 40)
    np.save(tmp_path / "last.npy", data)
    np.save(tmp_path / "first.npy", data.transpose(2, 0, 1))
    assert np.array_equal(read_cube(tmp_path / "last.npy").data, data)
    assert not caplog.text
    assert np.array_equal(read_cube(tmp_path / "first.npy").data, data)
    assert "bands come first" in caplog.text
    assert np.array_equal(read_cube(tmp_path / "first.npy", band_axis=-1).data, data.transpose(2, 0, 1))


@pytest.mark.parametrize(("band_count", "axes"), [(40, (0, 2, 1)), (3, (2, 0, 1)), (1, (2, 0, 1))])
def test_read_cube_requires_band_axis_for_ambiguous_layout(tmp_path, band_count, axes):
    data = make_scene(30, 50, band_count)
    np.save(tmp_path / "a.npy", data.transpose(axes))
    with pytest.raises(InputError, match=r"cannot infer the band axis.*band_axis=.*--band-axis"):
        read_cube(tmp_path / "a.npy")
    assert np.array_equal(read_cube(tmp_path / "a.npy", band_axis=axes.index(2)).data, data)


def test_read_cube_takes_band_axis_from_wavelength_count(tmp_path):
    data = np.random.default_rng(0).random((5, 8, 9))
    np.savez(tmp_path / "a.npz", x=data, wavelengths=np.arange(5))
    assert np.array_equal(read_cube(tmp_path / "a.npz").data, data.transpose(1, 2, 0))


@given(shape=SHAPES)
def test_find_band_axis_follows_shape_for_white_noise(shape):
    first, middle, last = shape
    is_ambiguous = (first != middle == last >= 16 or first == 1 < min(middle, last)) and first * middle * last >= 300
    assert infer_band_axis(make_noise(shape, sigma=0)) == (None if is_ambiguous else 2)


@pytest.mark.parametrize("shape", [(24, 32, 50), (24, 32, 103), (64, 48, 6), (12, 16, 31)])
def test_find_band_axis_accepts_noise_of_documented_examples(shape):
    assert find_band_axis(make_noise(shape, sigma=0), "noise") == 2


@pytest.mark.parametrize(
    "shape", [(2, 2, 2), (2, 2, 43), (43, 2, 2), (43, 43, 2), (43, 43, 43), (48, 23, 47), (50, 46, 27)]
)
def test_find_band_axis_defaults_to_last_for_spatially_smooth_noise(shape):
    assert find_band_axis(make_noise(shape, sigma=2), "noise") == 2


@given(shape=SHAPES)
def test_find_band_axis_never_returns_first_for_spatially_smooth_noise(shape):
    assert infer_band_axis(make_noise(shape, sigma=2)) != 0


@pytest.mark.parametrize("shape", [(40, 40, 40), (30, 50, 24), (64, 48, 103)])
def test_find_band_axis_identifies_both_layouts_of_synthetic_scene(shape):
    data = make_scene(*shape)
    assert find_band_axis(data, "scene") == 2
    assert find_band_axis(data.transpose(2, 0, 1), "scene") == 0


@pytest.mark.parametrize("zoom", [1, 4])
@pytest.mark.parametrize("band_count", [8, 31, 96])
@pytest.mark.parametrize("scene", ["abu_airport_4", "salinas_a"])
def test_find_band_axis_identifies_smooth_and_striped_scenes(real_data, scene, band_count, zoom):
    data = read_cube(real_data / f"train/{scene}.npz").data.astype(np.float32)
    crop = data[:40, :40, 10 :: 170 // band_count][..., :band_count]
    crop = scipy.ndimage.zoom(crop, (zoom, zoom, 1), order=1)
    for bands_last in (crop, crop.transpose(1, 0, 2)):
        bands_first = bands_last.transpose(2, 0, 1)
        assert find_band_axis(bands_last, scene) == 2
        assert find_band_axis(bands_first, scene) == 0


@pytest.mark.parametrize("shape", [(24, 31, 31), (31, 31, 31), (31, 24, 31)])
def test_find_band_axis_uses_values_if_band_count_equals_image_size(shape):
    data = make_scene(*shape)
    assert find_band_axis(data, "scene") == 2
    assert find_band_axis(data.transpose(2, 0, 1), "scene") == 0


@pytest.mark.parametrize("fill_value", [np.nan, -9999, 0])
def test_find_band_axis_ignores_fill_values(fill_value):
    data = make_scene(40, 50, 31)
    data[:, :30] = fill_value
    assert find_band_axis(data, "scene") == 2
    assert infer_band_axis(data.transpose(2, 0, 1)) in (0, None)


@pytest.mark.parametrize("shape", [(32, 32), (40, 24)])
@pytest.mark.parametrize("sigmas", [(12, 1.5), (1.5, 12)], ids=["vertical", "horizontal"])
def test_find_band_axis_never_transposes_stripes(shape, sigmas):
    rng = np.random.default_rng(0)
    for _ in range(30):
        abundances = scipy.ndimage.gaussian_filter(rng.random((*shape, 4)), (*sigmas, 0))
        spectra = scipy.ndimage.gaussian_filter1d(rng.random((4, 31)), 2)
        data = (abundances - abundances.min()) / np.ptp(abundances) @ spectra + rng.normal(0, 0.008, (*shape, 31))
        assert infer_band_axis(data) != 0


def test_find_band_axis_never_misreads_real_crops(real_data):
    rng = np.random.default_rng(0)
    cubes = [np.load(path)["cube"] for path in sorted(real_data.glob("train/*.npz"))]
    cubes.append(read_cube(real_data / "files/corn-kernel-hyperspectral.hdr").data)
    crops = []
    for cube, (height, width), band_count in itertools.product(cubes, CROP_SHAPES, (4, 8, 31, 60)):
        top, left = rng.integers(np.maximum(np.subtract(cube.shape[:2], (height, width)), 0) + 1)
        bands = np.linspace(0, cube.shape[2] - 1, band_count).astype(int)
        crops.append(cube[top : top + height, left : left + width, bands])
    bands_last_axes = [infer_band_axis(crop) for crop in crops]
    assert 0 not in bands_last_axes
    assert bands_last_axes.count(None) < 0.02 * len(crops)
    assert 2 not in [infer_band_axis(crop.transpose(2, 0, 1)) for crop in crops]
