"""Training losses, and the names by which recipes select them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.ops.bicubic import upsample_bicubic

EPSILON = 1e-6
# Error floor as a fraction of a sample's mean bicubic error. It caps the weight of nearly error-free bands and tiles.
ERROR_FLOOR_FRACTION = 0.01


@dataclass
class LossInputs:
    """The tensors of one batch, divided by the data range. The errors are cached, so several losses share them.

    Attributes:
        prediction: Model output, (B, C, scale * H, scale * W).
        target: HR target of the same shape.
        low_res: LR input, (B, C, H, W).
    """

    prediction: Tensor
    target: Tensor
    low_res: Tensor

    @property
    def scale(self) -> int:
        return self.target.shape[3] // self.low_res.shape[3]

    @cached_property
    def error(self) -> Tensor:
        return self.prediction - self.target

    @cached_property
    def squared_error(self) -> Tensor:
        return self.error * self.error

    @cached_property
    def bicubic_squared_error(self) -> Tensor:
        return upsample_bicubic(self.low_res, self.scale).sub_(self.target).square_()


def l1_loss(inputs: LossInputs) -> Tensor:
    """Compute the mean absolute error."""
    return F.l1_loss(inputs.prediction, inputs.target)


def sam_loss(inputs: LossInputs) -> Tensor:
    """Approximate the mean spectral angle in radians by the distance between unit spectra.

    Unlike the arccosine, the distance has a finite gradient at zero. Pixels whose target is all zero contribute 0.
    """
    prediction = F.normalize(inputs.prediction, eps=EPSILON)
    target = F.normalize(inputs.target, eps=EPSILON)
    return (torch.linalg.vector_norm(prediction - target, dim=1) * (inputs.target != 0).any(1)).mean()


def gradient_loss(inputs: LossInputs) -> Tensor:
    """Compute the mean absolute error of the finite differences along the band, row and column axes."""
    error = inputs.error
    return torch.stack([error.diff(dim=dim).abs().mean() for dim in (1, 2, 3) if error.shape[dim] > 1]).mean()


def relative_loss(inputs: LossInputs) -> Tensor:
    """Compute the mean ratio of each band's RMSE to bicubic's, which weights low-amplitude bands as PSNR does."""
    rmse = _safe_sqrt(inputs.squared_error.mean((2, 3)))
    bicubic_rmse = _safe_sqrt(inputs.bicubic_squared_error.mean((2, 3)))
    floor = ERROR_FLOOR_FRACTION * bicubic_rmse.mean(1, keepdim=True) + EPSILON
    return (rmse / bicubic_rmse.maximum(floor)).mean()


def local_loss(inputs: LossInputs) -> Tensor:
    """Compute the mean log RMSE over tiles of 2 x 2 LR pixels, which weights dark and low-variance areas equally."""
    tile_size = 2 * inputs.scale
    mse = F.avg_pool2d(inputs.squared_error.mean(1, keepdim=True), tile_size, ceil_mode=True)
    bicubic_mse = F.avg_pool2d(inputs.bicubic_squared_error.mean(1, keepdim=True), tile_size, ceil_mode=True)
    floor = ERROR_FLOOR_FRACTION**2 * bicubic_mse.mean((2, 3), keepdim=True) + EPSILON**2
    return (mse / floor).log1p().mean() / 2


# The keys are part of the recipe format.
LOSSES: dict[str, Callable[[LossInputs], Tensor]] = {
    "l1": l1_loss,
    "sam": sam_loss,
    "gradient": gradient_loss,
    "relative": relative_loss,
    "local": local_loss,
}


def compute_weighted_loss(weights: Mapping[str, float], inputs: LossInputs) -> Tensor:
    """Sum the losses named in `weights`, each multiplied by its weight. Those with weight 0 are not evaluated."""
    terms = [weight * LOSSES[name](inputs) for name, weight in weights.items() if weight]
    return sum(terms[1:], start=terms[0])


def _safe_sqrt(x: Tensor) -> Tensor:
    """Compute the square root, with a gradient of 0 instead of infinity at 0."""
    return x.where(x != 0, 1).sqrt() * (x != 0)
