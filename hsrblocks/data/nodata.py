"""Detection and filling of nodata values.

A value is nodata if it is NaN, infinite, equal to the declared `nodata` value, or at least `MIN_FILL_MAGNITUDE` in
magnitude. Nodata pixels are interpolated before a network runs, so that it sees no edge at the data boundary.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.errors import InputError

if TYPE_CHECKING:
    from hsrblocks.data.cube import Cube

MIN_FILL_MAGNITUDE = np.float32(1e30)  # larger than any measurement, so it detects undeclared fill values
CONVENTIONAL_FILL_VALUES = (
    *(-999, -9999, -99999, -999999, -999.9, -9999.9, -1e10, -1e20, 1e20),
    *(-32768, -32767, -28672, 32767, 65535, -(2**31), 1 - 2**31, 2**31 - 1, 2**32 - 1),
)
VALUES_PER_CHUNK = 2**22

# A local fill at a pixel depends only on the aligned block that contains the pixel, and on a margin around that block.
LOCAL_FILL_BLOCK_PIXELS = 8
LOCAL_FILL_MARGIN_PIXELS = 2 * LOCAL_FILL_BLOCK_PIXELS


def is_representable(dtype: np.dtype, value: float) -> bool:
    """Return whether `value` can be stored as `dtype` without overflow or, for an integer dtype, rounding."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(dtype.type(value)) == np.isfinite(value))
    return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def compute_valid_mask(data: np.ndarray, nodata: float | None) -> np.ndarray:
    """Return a boolean array of the shape of `data` that is False at nodata values."""
    valid = np.abs(data) < MIN_FILL_MAGNITUDE if data.dtype.kind == "f" else np.ones(data.shape, bool)
    if nodata is not None and is_representable(data.dtype, nodata):
        valid &= data != data.dtype.type(nodata)
    return valid


def iterate_row_chunks(data: Any) -> Iterator[np.ndarray]:
    """Read a possibly lazy array (H, W, C) in chunks of whole rows."""
    height, width, band_count = data.shape
    rows_per_chunk = max(VALUES_PER_CHUNK // (width * band_count), 1)
    for top in range(0, height, rows_per_chunk):
        yield data[top : top + rows_per_chunk]


def detect_fill_value(cube: "Cube") -> float | None:
    """Find the fill value of a cube that declares no `nodata`, in one pass over its data.

    One of `CONVENTIONAL_FILL_VALUES` is a fill value if it occurs more often than all other values within a factor of
    two of it together. A measurement that equals it by chance or by saturation has many such neighbors.

    Args:
        cube: An in-memory or lazy cube.

    Returns:
        The fill value, or None if there is none or `cube.nodata` is set, even to NaN.

    Raises:
        InputError: If the cube contains several fill values.
    """
    dtype = cube.data.dtype
    candidates = {float(dtype.type(value)) for value in CONVENTIONAL_FILL_VALUES if is_representable(dtype, value)}
    if cube.nodata is not None or not candidates:
        return None
    lower_bound = max((value / 2 for value in candidates if value < 0), default=-np.inf)
    upper_bound = min((value / 2 for value in candidates if value > 0), default=np.inf)
    excess_counts: Counter[float] = Counter()
    for chunk in iterate_row_chunks(cube.data):
        if np.fmin.reduce(chunk, None) > lower_bound and np.fmax.reduce(chunk, None) < upper_bound:
            continue
        extreme_values = np.sort(chunk[(chunk <= lower_bound) | (chunk >= upper_bound)]).astype(np.float64)
        for value in candidates:
            low, high = sorted([value / 2, value * 2])
            equal_count, nearby_count = np.subtract(
                extreme_values.searchsorted([value, high], "right"), extreme_values.searchsorted([value, low])
            )
            excess_counts[value] += 2 * equal_count - nearby_count
    fill_values = set(+excess_counts)
    if dtype.kind == "i" and fill_values >= (limits := {np.iinfo(dtype).min, np.iinfo(dtype).max}):
        fill_values -= limits  # saturation at both ends
    if len(fill_values) > 1:
        names = " and ".join(f"{value:.10g}" for value in sorted(fill_values))
        raise InputError(
            f"found the undeclared fill values {names}; replace them by one and set nodata (CLI: --nodata)"
        )
    return next(iter(fill_values), None)


def replace_masked_values(data: Any, nodata: float) -> np.ndarray:
    """Return the masked array `data` filled with `nodata`, promoted to floating point if its dtype requires it."""
    dtype = data.dtype if is_representable(data.dtype, nodata) else np.promote_types(data.dtype, np.float32)
    return data.astype(dtype).filled(nodata)


def fill_nodata(image: Tensor, valid: Tensor, far_values: Tensor | None = None) -> Tensor:
    """Interpolate the nodata pixels of each band from its valid pixels.

    Args:
        image: Tensor of shape (1, C, H, W).
        valid: Boolean mask of the same shape, False at nodata pixels.
        far_values: The value (C,) of each band beyond `LOCAL_FILL_MARGIN_PIXELS` from a valid pixel. It makes the fill
            local, so that overlapping crops of a scene agree. If None, valid pixels at any distance are interpolated.

    Returns:
        A filled copy of `image`. Bands without a valid pixel take `far_values`, or are zero.
    """
    max_block_size = math.inf if far_values is None else LOCAL_FILL_BLOCK_PIXELS
    far_values = (image.new_zeros(image.shape[1]) if far_values is None else far_values)[:, None, None]
    filled = image.where(valid, far_values)
    is_partially_valid = valid.any(dim=(0, 2, 3)) & ~valid.all(dim=(0, 2, 3))
    band_indices = is_partially_valid.nonzero()[:, 0]
    if len(band_indices):
        band_masks = valid[:, band_indices]
        is_mask_shared = bool((band_masks == band_masks[:, :1]).all())
        weights = (band_masks[:, :1] if is_mask_shared else band_masks).to(image)
        filled[:, band_indices] = _interpolate_pyramid(
            filled[:, band_indices] * weights, weights, max_block_size, far_values[band_indices]
        )
    return filled


def fill_nan(image: Tensor) -> Tensor:
    """Apply `fill_nodata` to the NaN values of `image` (1, C, H, W). Without any, return `image` itself."""
    is_nan = image.isnan()
    return fill_nodata(image, ~is_nan) if is_nan.any() else image


def _interpolate_pyramid(weighted_values: Tensor, weights: Tensor, max_block_size: float, far_values: Tensor) -> Tensor:
    """Fill zero-weight pixels with the weighted mean of their 3x3 neighborhood, or else from the next pyramid level."""
    neighbor_values = F.avg_pool2d(F.pad(weighted_values, (1, 1, 1, 1)), 3, 1)
    neighbor_weights = F.avg_pool2d(F.pad(weights, (1, 1, 1, 1)), 3, 1)
    estimate = neighbor_values / neighbor_weights
    if max_block_size == 1:
        estimate = estimate.where(neighbor_weights > 0, far_values)
    elif not neighbor_weights.all():
        height, width = weights.shape[2:]
        next_level = _interpolate_pyramid(
            F.avg_pool2d(weighted_values, 2, ceil_mode=True),
            F.avg_pool2d(weights, 2, ceil_mode=True),
            max_block_size / 2,
            far_values,
        )
        upsampled = _upsample_bilinear(next_level)[..., :height, :width]
        estimate = estimate.where(neighbor_weights > 0, upsampled)
    return (weighted_values / weights).where(weights > 0, estimate)


def _upsample_bilinear(image: Tensor) -> Tensor:
    """Upsample by 2. Unlike in `F.interpolate`, the rounding does not depend on the image size or memory format.

    In a constant region, a band-agnostic model amplifies a difference in rounding to a visible one.
    """
    nearest = F.interpolate(F.pad(image, (1, 1, 1, 1), mode="replicate"), scale_factor=2)[..., 1:-1, 1:-1]
    return F.avg_pool2d(F.avg_pool2d(nearest, 2, 1), 2, 1)
