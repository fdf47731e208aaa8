"""Nodata handling, clamping, quantization and band-mean correction, tested through `super_resolve`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hsrblocks import Cube, super_resolve
from hsrblocks.errors import InputError
from hsrblocks.ops.bicubic import upsample_bicubic
from tests.cubes import FunctionNetwork, make_scene, make_small_model, upsample_nearest

MODEL = make_small_model()


def upsample_reference_bicubic(data, scale=2):
    image = torch.from_numpy(data.astype(float)).permute(2, 0, 1)[None]
    return F.interpolate(image, scale_factor=scale, mode="bicubic")[0].permute(1, 2, 0).numpy()


def interpolate_midpoints(x, scale):
    """Upsample a 12x12 image by 2, so that every second output value is the mean of adjacent input values."""
    midpoints = F.interpolate(x, size=(23, 23), mode="bilinear", align_corners=True)
    return F.pad(midpoints, (0, 1, 0, 1), mode="replicate")


@given(nodata_mask=arrays(bool, (20, 24, 1)) | arrays(bool, (20, 24, 3)), tile=st.sampled_from([None, 8]))
def test_nodata_mask_is_upsampled_and_fill_value_has_no_effect(nodata_mask, tile):
    nodata_mask = np.broadcast_to(nodata_mask, (20, 24, 3))
    valid_outputs = []
    for fill_value, nodata in [(np.nan, None), (np.inf, None), (-9999, -9999), (0, 0), (-3.4e38, None)]:
        low_res = Cube(np.where(nodata_mask, np.float32(fill_value), make_scene(bands=3)), nodata=nodata)
        high_res = super_resolve(low_res, MODEL, tile=tile)
        assert np.array_equal(~high_res.valid(), upsample_nearest(nodata_mask, 2))
        np.testing.assert_array_equal(high_res.data[~high_res.valid()], np.float32(fill_value))
        valid_outputs.append(high_res.data[high_res.valid()])
    assert all(np.array_equal(output, valid_outputs[0]) for output in valid_outputs)


def test_nodata_causes_no_ringing_in_valid_pixels():
    ramp = np.broadcast_to(1000 + np.arange(40.0)[:, None, None], (40, 40, 2)).copy()
    masked_ramp = ramp.copy()
    masked_ramp[5:25, 10:30] = np.nan
    masked_ramp[33, 3] = np.nan
    difference = super_resolve(Cube(masked_ramp), FunctionNetwork()).data - upsample_reference_bicubic(ramp)
    assert np.nanmax(np.abs(difference)) < 0.5  # half of the ramp's increment per LR pixel


def test_nodata_constant_and_bad_bands_are_copied_and_do_not_affect_other_bands():
    data = make_scene(40, 40, dtype="float64")
    nodata_band = np.full((40, 40, 1), np.nan)
    constant_band = np.full((40, 40, 1), 0.1)
    bad_band = 1e6 * make_scene(40, 40, 1, seed=3)
    extra_bands = np.concatenate([nodata_band, constant_band, bad_band], -1)
    cube = Cube(np.concatenate([data, extra_bands], -1), good_bands=np.arange(15) != 14)
    high_res = super_resolve(cube, MODEL, tile=16).data
    np.testing.assert_array_equal(high_res[..., 12:], upsample_nearest(extra_bands, 2))
    np.testing.assert_allclose(high_res[..., :12], super_resolve(Cube(data), MODEL, tile=16).data, atol=0.02)


def test_integer_output_is_rounded_to_nearest():
    data = make_scene(dtype="int16", peak=3000)
    high_res = super_resolve(data, FunctionNetwork())
    assert high_res.dtype == np.int16
    assert np.abs(high_res - upsample_reference_bicubic(data)).max() < 0.501


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16"])
def test_overshoot_saturates_at_dtype_limits(dtype):
    limits = np.finfo(dtype) if dtype == "float16" else np.iinfo(dtype)
    step_edge = np.full((8, 16, 1), limits.min, dtype)
    step_edge[:, 8:] = limits.max
    profile = super_resolve(step_edge, FunctionNetwork(4))[0, :, 0].astype(float)
    expected = [float(limits.min), float(limits.max)]
    assert (np.diff(profile) >= 0).all()
    assert [profile[28], profile[35]] == pytest.approx(expected, abs=0.2 * float(limits.max))
    assert [profile[25], profile[38]] == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint8", 0), ("uint8", 255), ("int16", 0), ("int16", -3), ("float32", 0)]
)
def test_valid_pixels_never_equal_nodata_value(dtype, nodata):
    values = [1, 254] if dtype == "uint8" else [nodata - 1, nodata + 1]
    cube = Cube(np.random.default_rng(0).choice(values, (12, 12, 2)).astype(dtype), nodata=nodata)
    for model in (FunctionNetwork(), FunctionNetwork(2, interpolate_midpoints)):
        assert super_resolve(cube, model).valid().all()


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected_nodata"),
    [
        ("uint8", -9999, 255),
        ("int16", -9999, -9999),
        ("int16", None, -32768),
        ("float64", -9999, -9999),
        ("float16", -1e9, np.nan),
    ],
)
def test_dtype_conversion_preserves_nodata_mask(dtype, nodata, expected_nodata):
    data = make_scene(peak=1000)
    data[3, 4] = np.nan
    data[5, 6] = np.nan if nodata is None else nodata
    cube = Cube(data, nodata=nodata)
    high_res = super_resolve(cube, MODEL, dtype=dtype)
    assert high_res.data.dtype.name == dtype
    np.testing.assert_equal(high_res.nodata, expected_nodata)
    assert np.array_equal(high_res.valid(), upsample_nearest(cube.valid(), 2))


def test_dtype_conversion_reserves_no_nodata_value_for_fully_valid_input():
    high_res = super_resolve(Cube(make_scene(peak=1000)), MODEL, dtype="uint8")
    assert high_res.nodata is None
    assert high_res.data.max() == 255


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize(
    "model",
    [FunctionNetwork(4), FunctionNetwork(4, lambda x, scale: 1.02 * upsample_bicubic(x, scale))],
    ids=["unbiased", "biased"],
)
def test_band_means_are_preserved_despite_saturation_rounding_and_bias(model, is_tiled, request):
    if is_tiled:
        request.getfixturevalue("small_default_tiles")
    sparse_mask = np.random.default_rng(0).random((48, 48, 3)) < 0.1
    sparse_bands = np.where(sparse_mask, [1, 3, 15_000], 0)
    data = np.concatenate([sparse_bands, make_scene(48, 48, 2, peak=3000)], -1).astype(np.uint16)
    high_res = super_resolve(Cube(data), model).data
    np.testing.assert_allclose(high_res.mean((0, 1)), data.mean((0, 1)), rtol=0.005)


def make_cloud_over_water():
    """Return a reflectance of 0.8 in a disk, and of at most 0.04 around it."""
    rows, columns = np.mgrid[:40, :40]
    is_cloud = (rows - 19) ** 2 + (columns - 21) ** 2 < 8**2
    return np.where(is_cloud[..., None], 0.8, [0.04, 0.01, 0]).astype(np.float32)


@pytest.mark.parametrize("nodata", [None, -1])
@pytest.mark.parametrize(("dtype", "gain"), [("float32", 1), ("int16", 10_000)])
def test_non_negative_input_gives_non_negative_output_with_same_means(dtype, gain, nodata):
    data = (make_cloud_over_water() * gain).astype(dtype)
    if nodata is not None:
        data[19, 11] = nodata  # beside the cloud
    cube = Cube(data, nodata=nodata)
    assert super_resolve(cube, MODEL, corrections=False).data.min() < -0.01 * gain
    high_res = super_resolve(cube, MODEL)
    assert high_res.data[high_res.valid()].min() >= 0
    actual_means = high_res.data.mean((0, 1), float, where=high_res.valid())
    np.testing.assert_allclose(actual_means, data.mean((0, 1), float, where=cube.valid()), rtol=0.005)


def test_clamping_applies_to_physical_values():
    data = (make_cloud_over_water() * 10_000 + 1000).astype(np.uint16)
    high_res = super_resolve(Cube(data, scales=[1e-4] * 3, offsets=[-0.1] * 3), MODEL)
    assert high_res.data.min() == 1000


def test_negative_input_is_not_clamped():
    data = make_scene() - 200
    np.testing.assert_allclose(super_resolve(data, FunctionNetwork()), upsample_reference_bicubic(data), atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "fill_value"),
    [("int16", -9999), ("int16", -32768), ("uint16", 65535), ("float32", -999.9), ("float64", 1e20)],
)
def test_undeclared_fill_value_is_treated_as_declared(dtype, fill_value, caplog):
    data = make_scene(dtype=dtype, peak=8000)
    data[:5] = fill_value
    actual = super_resolve(Cube(data), MODEL)
    assert "undeclared fill value" in caplog.text
    assert actual.nodata == pytest.approx(fill_value)
    np.testing.assert_array_equal(actual.data, super_resolve(Cube(data, nodata=fill_value), MODEL).data)
    assert super_resolve(Cube(data, nodata=np.nan), MODEL).valid().all()


def test_measurements_that_equal_a_fill_value_stay_valid():
    signed = np.arange(-12_000, 12_000, dtype=np.int16).reshape(40, 50, 12)
    saturated = make_scene(peak=90_000).clip(max=65535).astype(np.uint16)
    for data in (signed, saturated):
        assert super_resolve(Cube(data), FunctionNetwork()).nodata is None


def test_several_undeclared_fill_values_raise_input_error():
    data = make_scene()
    data[0] = -9999
    data[1] = -32768
    with pytest.raises(InputError, match=r"-32768 and -9999.*--nodata"):
        super_resolve(Cube(data), MODEL)


def test_nan_prediction_raises_input_error():
    model = FunctionNetwork(2, lambda x, scale: upsample_bicubic(x, scale) * torch.nan)
    with pytest.raises(InputError, match="prediction contains NaN"):
        super_resolve(make_scene(dtype="int16"), model)
