"""Inference quality with the pretrained weights. Run with -s to print the measurements cited in the docs."""

import numpy as np
import pytest
import torch
from scipy.ndimage import binary_dilation

from hsrblocks import Cube, create_model, list_models, read_cube, super_resolve
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.inference import DEFAULT_MODELS
from hsrblocks.training.loop import compute_validation_gain
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.source import Setting
from tests.cubes import FunctionNetwork, make_scene, upsample_nearest

MAX_PSNR_DROP_DB = 0.05


def read_target(path):
    return read_cube(path).data.astype(np.float32)


def downsample_x4(target):
    return Degradation()(torch.from_numpy(target).permute(2, 0, 1)[None], 4)[0].permute(1, 2, 0).numpy()


def super_resolve_array(low_res, model=None, **options):
    return super_resolve(Cube(low_res), model, **options).data


def compute_psnr(prediction, target, mask=True):
    """Return the mean PSNR over bands for a peak of 1. The peak cancels in the differences that the tests check."""
    return -10 * np.log10(np.square(prediction - target).mean((0, 1), dtype=float, where=mask)).mean()


def compute_max_mean_error(prediction, target, mask):
    """Return the largest relative error of a band's mean within `mask`."""
    actual_means = prediction.mean((0, 1), dtype=float, where=mask)
    expected_means = target.mean((0, 1), dtype=float, where=mask)
    return np.abs(actual_means / expected_means - 1).max()


@pytest.fixture(scope="module")
def mosaic(real_data):
    """A 7x7 grid of 40-band crops, at three brightness levels."""
    crops = []
    for index, path in enumerate(sorted(real_data.glob("train/abu*.npz")) * 5):
        crop = np.load(path)["cube"][:96, :96, 8:168:4].astype(np.float32)
        brightness = [1, 0.03, 0.4][index % 3]
        crops.append(np.rot90(crop, index) / crop.mean() * brightness)
    return np.concatenate([np.concatenate(crops[row::7][:7], 1) for row in range(7)])


def test_default_model_is_x4_and_accepts_odd_sizes_and_few_bands():
    low_res = make_scene(9, 11, 7, "uint16")
    high_res = super_resolve(low_res)
    assert high_res.shape == (36, 44, 7)
    np.testing.assert_array_equal(high_res, super_resolve(low_res, DEFAULT_MODELS[4]), strict=True)


@pytest.mark.parametrize("scale", [2, 4, 8])
def test_default_model_has_highest_validation_gain(scale, real_data):
    context = Setting([real_data / "train", real_data / "imagery"], scale, torch.device("cpu"))
    pairs = read_recipe(f"pretrained/{DEFAULT_MODELS[scale]}").data.build(context).get_validation_batches()
    psnr_gains = {}
    for name in list_models(f"*_x{scale}", pretrained=True):
        psnr_gains[name] = compute_validation_gain(create_model(name, pretrained=True), pairs)
        print(f"{name}: {psnr_gains[name]:+.2f} dB on validation")
    assert DEFAULT_MODELS[scale] == max(psnr_gains, key=psnr_gains.get)


def test_scale_without_pretrained_weights_raises_input_error():
    with pytest.raises(InputError, match="scales 2, 4, 8, got scale=3"):
        super_resolve(make_scene(9, 11, 7, "uint16"), scale=3)


@pytest.mark.parametrize("stride", [26, 52, 104])
def test_tiled_output_matches_untiled_psnr_and_seam_means(mosaic, stride):
    low_res = downsample_x4(mosaic)
    untiled = super_resolve_array(low_res, tile=1000)
    tiled = super_resolve_array(low_res, tile=stride)
    positions = np.arange(len(mosaic))
    is_overlap = (positions >= 4 * stride) & (positions % (4 * stride) < 24)
    seam_mask = (is_overlap[:, None] | is_overlap)[..., None]

    psnr_drop = compute_psnr(untiled, mosaic) - compute_psnr(tiled, mosaic)
    seam_psnr_drop = compute_psnr(untiled, mosaic, seam_mask) - compute_psnr(tiled, mosaic, seam_mask)
    tiled_mean_error = compute_max_mean_error(tiled, mosaic, seam_mask)
    untiled_mean_error = compute_max_mean_error(untiled, mosaic, seam_mask)
    print(f"PSNR drop from tiling: {psnr_drop:+.3f} dB overall, {seam_psnr_drop:+.3f} dB on the seams")
    print(f"band-mean error on the seams: {tiled_mean_error:.2%} tiled, {untiled_mean_error:.2%} untiled")
    print(f"largest difference: {np.abs(tiled - untiled).max() / untiled.max():.1e} of the peak")
    np.testing.assert_allclose(tiled, untiled, atol=1e-4 * untiled.max())
    assert abs(psnr_drop) < MAX_PSNR_DROP_DB
    assert seam_psnr_drop < MAX_PSNR_DROP_DB
    assert tiled_mean_error < untiled_mean_error + 0.001
    assert compute_psnr(tiled, mosaic) > compute_psnr(super_resolve_array(low_res, FunctionNetwork(4)), mosaic)


@pytest.mark.parametrize("fault", ["noisy bands", "hot pixels"])
@pytest.mark.parametrize("name", ["train/abu_airport_3.npz", "train/muufl_1.npz"])
def test_corrupted_bands_do_not_degrade_clean_bands(real_data, name, fault):
    rng = np.random.default_rng(0)
    target = read_target(real_data / name)
    low_res = downsample_x4(target)
    corrupted = low_res.copy()
    band_count = low_res.shape[2]
    if fault == "noisy bands":
        run_length = band_count // 10
        corrupted_bands = np.r_[band_count // 2 : band_count // 2 + run_length, band_count - run_length : band_count]
        noise = rng.random((25, 25, 1)) + rng.random((25, 25, len(corrupted_bands)))
        corrupted[..., corrupted_bands] = 10 * target.max() * noise
    else:
        corrupted_bands = rng.choice(band_count, 10, replace=False)
        corrupted[rng.integers(25, size=10), rng.integers(25, size=10), corrupted_bands] = 100 * target.max()
    clean_bands = np.setdiff1d(np.arange(band_count), corrupted_bands)

    expected_psnr = compute_psnr(super_resolve_array(low_res)[..., clean_bands], target[..., clean_bands])
    actual_psnr = compute_psnr(super_resolve_array(corrupted)[..., clean_bands], target[..., clean_bands])
    print(f"{name}: PSNR drop in the clean bands from {fault}: {expected_psnr - actual_psnr:+.3f} dB")
    assert expected_psnr - actual_psnr < MAX_PSNR_DROP_DB


def test_all_band_hot_pixels_do_not_degrade_distant_pixels(real_data):
    target = read_target(real_data / "train/abu_airport_3.npz")
    low_res = downsample_x4(target)
    hot_mask = np.zeros((25, 25, 1), bool)
    hot_mask[[5, 12, 20], [7, 18, 3]] = True
    corrupted = np.where(hot_mask, 30 * target.max(), low_res)
    distant_mask = upsample_nearest(~binary_dilation(hot_mask, np.ones((5, 5, 1))), 4)

    expected_psnr = compute_psnr(super_resolve_array(low_res), target, distant_mask)
    actual_psnr = compute_psnr(super_resolve_array(corrupted), target, distant_mask)
    print(f"PSNR drop from three hot pixels, outside the bicubic support: {expected_psnr - actual_psnr:+.3f} dB")
    assert expected_psnr - actual_psnr < MAX_PSNR_DROP_DB


def test_water_absorption_bands_do_not_degrade_clean_bands(real_data):
    target = read_target(real_data / "files/SJER_052_hyperspectral.tif")
    low_res = downsample_x4(target)
    clean_bands = np.r_[:190, 213:280, 316:415]  # excludes the water absorption bands and the end of the spectrum

    expected_psnr = compute_psnr(super_resolve_array(low_res[..., clean_bands]), target[..., clean_bands])
    actual_psnr = compute_psnr(super_resolve_array(low_res)[..., clean_bands], target[..., clean_bands])
    print(f"PSNR drop in the clean bands from NEON's water absorption bands: {expected_psnr - actual_psnr:+.3f} dB")
    assert expected_psnr - actual_psnr < MAX_PSNR_DROP_DB


def test_ensemble_increases_psnr(real_data):
    target = read_cube(real_data / "train/muufl_1.npz").data
    low_res = downsample_x4(target)
    single_psnr = compute_psnr(super_resolve_array(low_res), target)
    ensemble_psnr = compute_psnr(super_resolve_array(low_res, ensemble=True), target)
    print(f"PSNR gain from the ensemble: {ensemble_psnr - single_psnr:+.3f} dB")
    assert ensemble_psnr > single_psnr


def test_nodata_border_psnr_is_within_0_31_db_of_scene_border(real_data):
    target = read_target(real_data / "train/abu_airport_3.npz")
    low_res = downsample_x4(target)
    cropped_prediction = super_resolve_array(low_res[:, :16])
    low_res[:, 16:] = np.nan
    masked_prediction = super_resolve_array(low_res)
    assert np.array_equal(np.isnan(masked_prediction), upsample_nearest(np.isnan(low_res), 4))

    border = np.s_[:, 56:64]  # the last two valid LR columns
    scene_border_psnr = compute_psnr(cropped_prediction[border], target[border])
    nodata_border_psnr = compute_psnr(masked_prediction[border], target[border])
    psnr_drop = scene_border_psnr - nodata_border_psnr
    print(f"PSNR drop at a nodata border, relative to a scene border: {psnr_drop:+.3f} dB")
    assert psnr_drop < 0.31  # measured: 0.300 dB
