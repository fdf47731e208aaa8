"""The metrics, compared with scikit-image, torchmetrics and closed-form values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torchmetrics.functional import image as reference

from hsrblocks import metrics
from hsrblocks.errors import InputError, ShapeError

SCALAR_METRICS = [metrics.psnr, metrics.ssim, metrics.sam, metrics.ergas]


def make_image_pair(shape=(1, 5, 19, 23), peak=1.0):
    """Return a noisy prediction and its target, whose bands have different amplitudes."""
    target = torch.rand(shape, dtype=torch.float64) * torch.linspace(0.2, 1, shape[1])[:, None, None] * peak
    return target + 0.05 * peak * torch.randn_like(target), target


def make_uniform_image(*spectrum):
    return torch.tensor(spectrum, dtype=torch.float64)[:, None, None].expand(-1, 8, 8)


@pytest.mark.parametrize("peak", [1, 8000])
@pytest.mark.parametrize("shape", [(1, 5, 19, 23), (1, 3, 260, 250)])
def test_standard_psnr_and_ssim_match_scikit_image(shape, peak):
    prediction, target = make_image_pair(shape, peak)
    band_pairs = list(zip(target[0].numpy(), prediction[0].numpy(), strict=True))
    expected_psnr = [peak_signal_noise_ratio(*pair, data_range=peak) for pair in band_pairs]
    expected_ssim = [structural_similarity(*pair, data_range=peak) for pair in band_pairs]
    assert metrics.band_psnr(prediction, target, peak)[0].tolist() == pytest.approx(expected_psnr, abs=1e-9)
    assert metrics.psnr(prediction, target, peak).item() == pytest.approx(np.mean(expected_psnr), abs=1e-9)
    assert metrics.ssim(prediction, target, peak).item() == pytest.approx(np.mean(expected_ssim), abs=1e-9)


@pytest.mark.parametrize("shape", [(1, 5, 19, 23), (1, 3, 260, 250)])
def test_paper_convention_sam_and_ergas_match_torchmetrics(shape):
    prediction, target = make_image_pair(shape, peak=3)
    pair = (prediction, target)
    reference_ergas = reference.error_relative_global_dimensionless_synthesis
    for actual, expected in [
        (metrics.psnr(*pair, convention="paper"), reference.peak_signal_noise_ratio(*pair, target.max().item())),
        (metrics.ssim(*pair, convention="paper"), reference.structural_similarity_index_measure(*pair)),
        (metrics.sam(*pair), reference.spectral_angle_mapper(*pair).rad2deg()),
        (metrics.ergas(*pair, scale=8), reference_ergas(*pair, ratio=8)),
        (metrics.ergas(*pair, scale=8, convention="paper"), reference_ergas(*pair, ratio=4)),
    ]:
        assert actual.item() == pytest.approx(expected.item(), rel=1e-6)


def test_metrics_match_closed_form_on_uniform_images():
    prediction = make_uniform_image(0.6, 0.26)
    target = make_uniform_image(0.5, 0.25)
    assert metrics.psnr(prediction, target).item() == pytest.approx((20 + 40) / 2)
    assert metrics.psnr(prediction, target, convention="paper").item() == pytest.approx(10 * math.log10(0.25 / 0.00505))
    assert metrics.ergas(prediction, target, 2).item() == pytest.approx(50 * math.sqrt((0.2**2 + 0.04**2) / 2))
    assert metrics.ssim(prediction[:1], target[:1]).item() == pytest.approx((0.6 + 1e-4) / (0.61 + 1e-4))
    assert metrics.sam(make_uniform_image(1, 0), make_uniform_image(3, 3)).item() == pytest.approx(45)
    assert metrics.sam(make_uniform_image(1, 0), make_uniform_image(-1, 0)).item() == pytest.approx(180)


@given(band_count=st.integers(1, 40), peak=st.sampled_from([1e-20, 1.0, 1e4, 1e20]))
def test_metrics_are_optimal_for_identical_images(band_count, peak):
    image = (torch.rand(2, band_count, 7, 9) + 0.01) * peak
    assert metrics.sam(image, image) == 0
    assert metrics.ergas(image, image) == 0
    assert metrics.psnr(image, image, peak) == math.inf
    assert metrics.ssim(image, image, peak).item() == pytest.approx(1)


@pytest.mark.parametrize("metric", SCALAR_METRICS)
def test_metric_with_nodata_equals_metric_of_valid_crop(metric):
    prediction, target = make_image_pair()
    expected = metric(prediction[:, 1:, 4:], target[:, 1:, 4:])
    target[:, 0] = math.nan
    target[:, :, :2] = math.nan
    target[:, :, 2:4] = math.inf
    prediction[:, :, 0] = math.nan
    assert metric(prediction, target).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("metric", [metrics.psnr, metrics.ssim])
def test_paper_convention_excludes_nodata_from_data_range(metric):
    prediction, target = make_image_pair()
    expected = metric(prediction[:, 1:], target[:, 1:], convention="paper")
    prediction[:, 0] = 1e6
    target[:, 0] = math.inf
    assert metric(prediction, target, convention="paper").item() == pytest.approx(expected.item())


@pytest.mark.parametrize("metric", SCALAR_METRICS)
def test_metric_propagates_nan_in_prediction(metric):
    prediction, target = make_image_pair()
    prediction[0, 2, 9, 9] = math.nan
    assert metric(prediction, target).isnan()


def test_sam_excludes_zero_spectra():
    prediction, target = make_image_pair()
    expected = metrics.sam(prediction[:, :, 1:], target[:, :, 1:]).item()
    target[:, :, 0] = 0
    assert metrics.sam(prediction, target).item() == pytest.approx(expected)
    (angles,) = metrics.sam_map(prediction, target)
    assert angles[0].isnan().all()
    assert angles[1:].mean().item() == pytest.approx(expected)


@pytest.mark.parametrize("metric", SCALAR_METRICS)
def test_metric_of_batch_equals_mean_over_big_endian_integer_arrays(metric):
    def to_array(image):
        return image.permute(1, 2, 0).numpy().astype(">u2")

    predictions, targets = make_image_pair((2, 5, 19, 23), peak=5000)
    predictions = predictions.abs().round()
    targets = targets.round()
    sample_values = [metric(to_array(predictions[index]), to_array(targets[index])).item() for index in range(2)]
    assert metric(predictions, targets).item() == pytest.approx(np.mean(sample_values))


def test_metrics_reject_invalid_arguments():
    prediction, target = make_image_pair()
    with pytest.raises(ShapeError, match=r"\(1, 4, 19, 23\) and \(1, 5, 19, 23\)"):
        metrics.psnr(prediction[:, 1:], target)
    with pytest.raises(ShapeError, match="7x7 pixels, got 19x6"):
        metrics.ssim(prediction[..., :6], target[..., :6])
    with pytest.raises(InputError, match="data_range must be positive and finite, got 0"):
        metrics.psnr(prediction, target, 0)
    with pytest.raises(InputError, match="scale must be positive, got 0"):
        metrics.ergas(prediction, target, 0)
    with pytest.raises(InputError, match="Did you mean 'paper'"):
        metrics.ergas(prediction, target, convention="papr")
