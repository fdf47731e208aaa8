"""`super_resolve`: inputs and metadata, tiling, phase correction and self-ensemble."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

from hsrblocks import Cube, create_model, read_cube, super_resolve, write_cube
from hsrblocks.data.degradation import Degradation
from hsrblocks.data.georeference import Georeference
from hsrblocks.errors import InputError
from hsrblocks.inference import preprocess
from hsrblocks.inference.tiling import MAX_TILE_VALUES, Tiling
from hsrblocks.networks import SpectralSubspace
from hsrblocks.networks.subspace.windows import WindowGrid
from tests.cubes import (
    ROTATED,
    FunctionNetwork,
    assert_same_metadata,
    make_cube_with_metadata,
    make_scene,
    make_small_model,
    upsample_nearest,
)


def interpolate_nearest(x, scale):
    return F.interpolate(x, scale_factor=scale)


def make_conditioned_model():
    model = make_small_model(subspace={"window": 12, "overlap": 4, "blur_conditioning": True})
    torch.nn.init.normal_(model.blur_embedding.fc2.weight, generator=torch.Generator().manual_seed(0))
    return model


def make_gaussian_blob(size):
    """Sample the same off-center Gaussian at the pixel centers of a (size, size, 1) grid."""
    centers = (np.arange(size) + 0.5) / size
    return np.exp(-((centers[:, None] - 0.4) ** 2 + (centers - 0.55) ** 2) / 0.02)[..., None]


def test_super_resolve_matches_model_forward_on_clean_input():
    model = make_small_model()
    data = make_scene()
    with torch.no_grad():
        expected = model(torch.from_numpy(data).permute(2, 0, 1)[None])[0].permute(1, 2, 0).numpy()
    np.testing.assert_allclose(super_resolve(data, model), expected, rtol=1e-5)


@pytest.mark.parametrize(("axes", "band_axis"), [((2, 0, 1), None), ((0, 2, 1), 1)])
def test_super_resolve_preserves_array_axis_order(axes, band_axis):
    data = make_scene(30, 34, 40)
    expected = super_resolve(data, FunctionNetwork()).transpose(axes)
    assert np.array_equal(super_resolve(data.transpose(axes), FunctionNetwork(), band_axis=band_axis), expected)


def test_super_resolve_does_not_modify_cube_or_model():
    model = make_small_model().double().train()
    data = make_scene()[::-1]
    data[2, 3] = np.nan
    data.flags.writeable = False
    original_data = data.copy()
    super_resolve(data, model)
    np.testing.assert_array_equal(data, original_data)
    assert model.training
    assert next(model.parameters()).dtype == torch.float64


def test_super_resolve_preserves_metadata_and_scales_geotransform():
    cube = make_cube_with_metadata(make_scene(), georeference=ROTATED)
    a, b, c, d, e, f = ROTATED.transform
    expected_georeference = replace(ROTATED, transform=(a / 4, b / 4, c, d / 4, e / 4, f))
    assert_same_metadata(super_resolve(cube, FunctionNetwork(4)), replace(cube, georeference=expected_georeference))


def test_super_resolve_scales_control_points_and_rpcs(tmp_path):
    constant_term, longitude_term, latitude_term = np.eye(3, 20).tolist()
    rpcs = {
        "line_num_coeff": latitude_term,
        "samp_num_coeff": longitude_term,
        "line_den_coeff": constant_term,
        "samp_den_coeff": constant_term,
    }
    for coordinate in ("line", "samp", "lat", "long", "height"):
        rpcs |= {f"{coordinate}_off": 10, f"{coordinate}_scale": 8}
    low_res = Cube(make_scene(), georeference=Georeference(None, "EPSG:4326", ((2, 3, 10.0, 50.0, 0),), rpcs))
    write_cube(tmp_path / "a.tif", super_resolve(low_res, FunctionNetwork(4)))
    actual = read_cube(tmp_path / "a.tif").georeference
    assert actual.control_points == ((8, 12, 10.0, 50.0, 0),)
    with RPCTransformer(RPC(**rpcs)) as low_res_rpc, RPCTransformer(RPC(**actual.rpcs)) as high_res_rpc:
        expected_position = 4 * np.array(low_res_rpc.rowcol(12, 7, op=float))
        np.testing.assert_allclose(high_res_rpc.rowcol(12, 7, op=float), expected_position)


@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    scale=st.integers(1, 4),
    has_fixed_bands=st.booleans(),
)
def test_tiled_nearest_neighbor_is_exact(height, width, scale, has_fixed_bands):
    data = np.random.default_rng(0).random((height, width, 2), np.float32)
    model = FunctionNetwork(scale, interpolate_nearest, in_chans=2 if has_fixed_bands else None)
    with patch("hsrblocks.inference.tiling.MAX_TILE_VALUES", 1):
        assert np.array_equal(super_resolve(Cube(data), model).data, upsample_nearest(data, scale))


@pytest.mark.usefixtures("small_default_tiles")
def test_blending_smooths_offsets_between_tiles():
    tile_offsets = iter(np.tile([0.01, -0.01], 50))
    model = FunctionNetwork(4, lambda x, scale: interpolate_nearest(x, scale) + next(tile_offsets))
    data = 100 + np.random.default_rng(0).random((56, 56, 1), np.float32)
    offsets = (super_resolve(data, model) - upsample_nearest(data, 4))[..., 0]
    assert np.ptp(offsets) == pytest.approx(0.02, rel=0.01)
    assert max(np.abs(np.diff(offsets, axis=axis)).max() for axis in (0, 1)) < 0.02 / 9


@pytest.mark.usefixtures("small_default_tiles")
def test_tiled_bicubic_matches_untiled_bicubic():
    data = make_scene(70, 90, 3)
    expected = F.interpolate(torch.from_numpy(data).permute(2, 0, 1)[None], scale_factor=4, mode="bicubic")
    actual = super_resolve(Cube(data), FunctionNetwork(4), corrections=False).data
    np.testing.assert_allclose(actual, expected[0].permute(1, 2, 0), atol=1e-3)


@pytest.mark.parametrize("blur", [None, "auto", "gaussian,fwhm=2", Degradation(type="box", snr=50)])
@pytest.mark.parametrize("tile", [8, 24])
def test_tiled_output_matches_model_forward(tile, blur):
    model = make_conditioned_model()
    data = make_scene(61, 47, 4)
    with torch.no_grad():
        expected = model(torch.from_numpy(data).permute(2, 0, 1)[None], blur=blur)[0].permute(1, 2, 0)
    actual = super_resolve(Cube(data), model, tile=tile, blur=blur, corrections=False).data
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("blur", [None, "gaussian,fwhm=1.2"])
def test_corrected_output_is_independent_of_tile(blur, monkeypatch):
    monkeypatch.setattr(preprocess, "MAX_CELL_SIZE_PIXELS", 32)
    rng = np.random.default_rng(0)
    data = make_scene(70, 75, 8)
    data[:30, 24:60, 1] = rng.normal(30, 1, (30, 36))  # noise in a part of a band
    data[..., 2] = rng.normal(0, 1, (70, 75))
    data[40:, :30, 3] = 20  # constant in a part of a band
    data[..., 4] = np.where(data[..., 4] > 30, 100, 0)  # needs clamping and mean correction
    data[[47, 48, 55], [47, 56, 63], 5] = 1e3  # hot pixels at tile borders
    data[np.add.outer(np.arange(70), np.arange(75)) < 50] = np.nan
    data[60, 40, 6] = np.nan
    model = make_conditioned_model()
    expected = super_resolve(Cube(data), model, tile=1000, blur=blur).data
    for tile in (8, 24):
        np.testing.assert_allclose(super_resolve(Cube(data), model, tile=tile, blur=blur).data, expected, atol=0.01)


@pytest.mark.parametrize(
    ("overrides", "ensemble", "phase"),
    [({"in_chans": 3}, False, "centre"), ({}, True, "centre"), ({}, False, "corner")],
)
def test_tile_is_ignored_if_it_would_change_the_result(overrides, ensemble, phase, caplog):
    model = make_small_model(**overrides)
    model.provenance = {"degradation": {"phase": phase}}
    cube = Cube(make_scene(45, 14, 3))
    actual = super_resolve(cube, model, tile=8, ensemble=ensemble).data
    assert "tile=8 is ignored" in caplog.text
    np.testing.assert_array_equal(actual, super_resolve(cube, model, ensemble=ensemble).data)


def test_ensemble_passes_blur_to_model():
    data = make_scene(10, 10, 4)
    high_res = super_resolve(Cube(data), make_conditioned_model(), ensemble=True, blur="box,snr=200").data
    np.testing.assert_allclose(high_res.reshape(10, 2, 10, 2, 4).mean((1, 3)), data, atol=0.1)


@pytest.mark.parametrize(("band_count", "scale"), [(3, 2), (224, 4), (425, 8), (2151, 2)])
def test_default_tiling_bounds_tile_size_and_aligns_with_chunks(band_count, scale):
    tiling = Tiling(create_model(f"hsrmamba_lite_x{scale}", pretrained=True), band_count, None)
    assert ((tiling.stride + tiling.overlap) * scale) ** 2 * band_count <= MAX_TILE_VALUES
    smaller_size, larger_size = sorted([tiling.stride * scale, tiling.chunk_size])
    assert larger_size % smaller_size == 0


@given(length=st.integers(1, 300), tile=st.integers(8, 100), window=st.integers(8, 40), overlap=st.integers(4, 20))
def test_tiling_aligns_with_model_windows(length, tile, window, overlap):
    overlap = min(overlap, window // 2)
    model = SpectralSubspace(lambda *_: FunctionNetwork(), 2, window=window, overlap=overlap)
    tiled_windows = [
        (span.start + start, size)
        for span in Tiling(model, 3, tile).split_axis(length)
        for start, size in WindowGrid(span.stop - span.start, 1, window, overlap).rows
    ]
    assert tiled_windows == WindowGrid(length, 1, window, overlap).rows


@pytest.mark.parametrize("ensemble", [False, True])
@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_corner_phase_shift_is_corrected(scale, ensemble):
    low_res = make_gaussian_blob(32)
    target = make_gaussian_blob(32 * scale)
    model = FunctionNetwork(scale, Degradation(type="box", phase="corner").upsample_aligned)
    assert np.abs(super_resolve(low_res, model) - target).max() > 0.05
    model.provenance = {"degradation": {"phase": "corner"}}
    assert np.abs(super_resolve(low_res, model, ensemble=ensemble) - target).max() < 0.02


@pytest.mark.parametrize("transform", [np.rot90, np.fliplr])
def test_ensemble_is_equivariant_to_rotation_and_flip(transform):
    model = make_small_model(in_chans=3)
    data = make_scene(10, 14, 3)

    def compute_equivariance_error(ensemble):
        expected = transform(super_resolve(Cube(data), model, ensemble=ensemble).data)
        actual = super_resolve(Cube(transform(data)), model, ensemble=ensemble).data
        return np.abs(actual - expected).max()

    assert compute_equivariance_error(ensemble=True) < 1e-3 < compute_equivariance_error(ensemble=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": FunctionNetwork(in_chans=103)}, "expects 103 bands, but the cube has 12"),
        ({"model": FunctionNetwork(), "scale": 4}, "scale must match the model's scale of 2, got 4"),
        ({"model": FunctionNetwork(), "dtype": "flaot32"}, "Did you mean 'float32'"),
        ({"model": FunctionNetwork(), "tile": 0}, "tile must be at least 8 pixels, got 0"),
        ({"model": FunctionNetwork(), "blur": "box"}, "FunctionNetwork has no blur conditioning"),
        ({"model": make_conditioned_model(), "blur": "gaussian,fwhm=5"}, "fwhm from 0.25 to 2.0"),
        ({"scale": 5}, "scales 2, 4, 8, got scale=5"),
    ],
)
def test_super_resolve_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        super_resolve(make_scene(), **options)


def test_super_resolve_rejects_invalid_cube_argument():
    with pytest.raises(InputError, match=r"3-D array, got shape \(4, 5\)"):
        super_resolve(np.zeros((4, 5)), FunctionNetwork())
    with pytest.raises(InputError, match="band_axis must be None for a Cube"):
        super_resolve(Cube(make_scene()), FunctionNetwork(), band_axis=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32"])
def test_super_resolve_on_cuda_matches_cpu(dtype):
    data = make_scene(50, 60, dtype=dtype, peak=1000)
    data[10:20, 5:40] = 0
    cube = make_cube_with_metadata(data)
    expected = super_resolve(cube, make_small_model(), device="cpu", tile=16).data
    actual = super_resolve(cube, make_small_model(), device="cuda", tile=16).data
    np.testing.assert_allclose(actual, expected, atol=2)
