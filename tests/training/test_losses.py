import math

import pytest
import torch
import torch.nn.functional as F

from hsrblocks import metrics
from hsrblocks.training.losses import LOSSES, LossInputs, compute_weighted_loss


@pytest.fixture
def target():
    return torch.rand(2, 3, 8, 8) + 0.5


@pytest.fixture
def bicubic(target):
    return F.interpolate(F.avg_pool2d(target, 2), scale_factor=2, mode="bicubic")


def make_inputs(prediction, target):
    return LossInputs(prediction, target, F.avg_pool2d(target, 2))


def test_loss_names_match_recipe_format():
    assert list(LOSSES) == ["l1", "sam", "gradient", "relative", "local"]


def test_relative_loss_is_mean_ratio_to_bicubic_rmse(target, bicubic):
    assert LOSSES["relative"](make_inputs(bicubic, target)).item() == pytest.approx(1)
    band_ratios = torch.tensor([0.1, 0.2, 0.9])[:, None, None]
    assert LOSSES["relative"](make_inputs(target.lerp(bicubic, band_ratios), target)).item() == pytest.approx(0.4)


def test_sam_loss_matches_small_angles_and_ignores_brightness(target):
    prediction = target + 0.01 * torch.randn_like(target)
    expected = metrics.sam(prediction, target).deg2rad().item()
    assert LOSSES["sam"](make_inputs(3 * prediction, target)).item() == pytest.approx(expected, rel=1e-3)


def test_gradient_loss_averages_three_axes(target):
    assert LOSSES["gradient"](make_inputs(target + torch.arange(8.0), target)).item() == pytest.approx(1 / 3)


def test_weighted_loss_sums_weighted_terms(target):
    loss = compute_weighted_loss({"l1": 2, "gradient": 3, "sam": 0}, make_inputs(target + torch.arange(8.0), target))
    assert loss.item() == pytest.approx(2 * 3.5 + 1)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_has_finite_gradient_at_zero_error_and_zero_input(name, target):
    target[0] = 0
    prediction = target.clone().requires_grad_()
    loss = LOSSES[name](make_inputs(prediction, target))
    loss.backward()
    assert loss == 0
    assert prediction.grad.isfinite().all()


@pytest.mark.parametrize("name", LOSSES)
def test_loss_propagates_nan(name, target, bicubic):
    bicubic[0, 0, 0, 0] = torch.nan
    assert LOSSES[name](make_inputs(bicubic, target)).isnan()


def test_local_loss_weights_dark_and_bright_tiles_equally():
    target = torch.randn(1, 3, 4, 8) * torch.tensor([1.0] * 4 + [0.3] * 4)
    low_res = torch.zeros(1, 3, 2, 4)
    initial_loss = LOSSES["local"](LossInputs(torch.zeros_like(target), target, low_res))
    for tile_columns in (slice(0, 4), slice(4, 8)):
        prediction = torch.zeros_like(target)
        prediction[..., tile_columns] = target[..., tile_columns] / 2  # halves the error in this tile
        change = LOSSES["local"](LossInputs(prediction, target, low_res)) - initial_loss
        assert change.item() == pytest.approx(math.log(0.5) / 2, abs=2e-3)
