"""Data consistency: correcting a prediction so that the known degradation maps it back to the input.

With the degradation A and bicubic upsampling U, the correction is U G (low_res - A prediction), where G is a
regularized inverse of A U. All three are separable filters of finite radius, so the correction is local.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.data.degradation import Degradation
from hsrblocks.networks.subspace.pca import compute_local_mean
from hsrblocks.ops.bicubic import upsample_bicubic

FILTER_RADIUS = 5  # of G, in low-resolution pixels
RIDGE = 0.005  # limits the gain of G along one axis to 1 / (2 * sqrt(RIDGE))
CORRELATION_EXPONENT = 4  # higher suppresses more noise, and leaves more of the mismatch
BORDER_SIZE = 16  # low-resolution pixels from a border beyond which the rows of G are all equal


def enforce_consistency(prediction: Tensor, low_res: Tensor, degradation: Degradation) -> Tensor:
    """Correct `prediction` (B, C, sH, sW) so that `degradation` maps it to `low_res` (B, C, H, W), up to noise.

    The part of the mismatch that is noise is not corrected, because G would amplify it. That part follows from
    `degradation.snr`, or is estimated if that is `None`.
    """
    scale = prediction.shape[2] // low_res.shape[2]
    noiseless = degradation.model_copy(update={"snr": None})
    mismatch = low_res - noiseless(prediction, scale)
    if degradation.snr is not None:
        mismatch = mismatch * _compute_signal_fraction(mismatch, low_res, degradation.snr)
    elif mismatch.shape[1] > 1:
        mismatch = mismatch * _estimate_signal_fraction(mismatch)
    for dim in (2, 3):
        weights = _compute_inverse_filter(noiseless, low_res.shape[dim], scale).to(mismatch)
        mismatch = _apply_filter(mismatch, weights, dim)
    return upsample_bicubic(mismatch, scale, add=prediction)


@torch.no_grad()
def _compute_signal_fraction(mismatch: Tensor, low_res: Tensor, snr: float) -> Tensor:
    """Return the Wiener gain: the fraction of the local power of `mismatch` that exceeds the noise power."""
    unit = low_res.abs().amax((2, 3), keepdim=True)  # raw squares could overflow
    noise_power = compute_local_mean((low_res / unit).square()) * 10 ** (-snr / 10)
    return (1 - noise_power / compute_local_mean((mismatch / unit).square())).nan_to_num_(0).clamp_(min=0)


@torch.no_grad()
def _estimate_signal_fraction(mismatch: Tensor) -> Tensor:
    """Return a gain from the local correlation of adjacent bands, which is near 1 for structure and 0 for noise."""
    normalized = mismatch / mismatch.abs().amax((2, 3), keepdim=True)
    rms = compute_local_mean(normalized.square()).sqrt_()
    correlation = compute_local_mean(normalized[:, 1:] * normalized[:, :-1]).div_(rms[:, 1:] * rms[:, :-1])
    correlation = F.pad(correlation.nan_to_num_(0).clamp_(0, 1), (0, 0, 0, 0, 1, 1))
    return correlation[:, 1:].maximum(correlation[:, :-1]).pow_(CORRELATION_EXPONENT)


def _apply_filter(image: Tensor, weights: Tensor, dim: int) -> Tensor:
    """Filter `image` along `dim` with position-dependent `weights` (taps, size), padding with zeros."""
    size = image.shape[dim]
    weights = weights[..., None] if dim == 2 else weights
    padded = F.pad(image, (0, 0) * (3 - dim) + (FILTER_RADIUS, FILTER_RADIUS))
    result = torch.zeros_like(image)
    for tap_index, weight in enumerate(weights):
        result.addcmul_(padded.narrow(dim, tap_index, size), weight)
    return result


@functools.lru_cache(maxsize=64)
def _compute_inverse_filter(degradation: Degradation, size: int, scale: int) -> Tensor:
    """Return the band of G around its diagonal, (taps, size). The cost is linear in `size`."""
    solved_size = min(size, 2 * BORDER_SIZE + 1)
    with torch.inference_mode(False):  # cached inference tensors could not be used by autograd later
        identity = torch.eye(solved_size, dtype=torch.float64)
        upsampling = F.interpolate(identity[None, None], scale_factor=(scale, 1), mode="bicubic")[0, 0]
        system = degradation.compute_matrix(solved_size, scale).double() @ upsampling
        # Regularized towards the identity rather than zero, so that a constant mismatch is corrected in full.
        inverse = torch.linalg.solve(system.T @ system + RIDGE * identity, system.T + RIDGE * identity)
        windows = F.pad(inverse, (FILTER_RADIUS, FILTER_RADIUS)).unfold(1, 2 * FILTER_RADIUS + 1, 1)
        weights = windows.diagonal()
        weights = weights / weights.sum(0)

        repeats = torch.ones(solved_size, dtype=torch.int64)
        repeats[solved_size // 2] += size - solved_size
        return weights.repeat_interleave(repeats, 1)
