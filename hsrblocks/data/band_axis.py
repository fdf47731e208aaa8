"""Inference of the band axis of an array that has no layout metadata.

An edge repeats in every band, and a spectral feature repeats in every pixel. Each axis is scored on these two
properties. The shape sets the lead that the best score needs, and a smaller lead is an error.
"""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hsrblocks.data.cube import MAX_BANDS, MAX_SIZE_PIXELS
from hsrblocks.data.lazy import LazyArray
from hsrblocks.data.nodata import compute_valid_mask
from hsrblocks.errors import InputError

MIN_IMAGE_SIZE = 16  # an axis is short if it is the only one below this length
MAX_COLOR_CHANNELS = 4  # so few leading planes are never transposed, because they can be the rows of a strip
MAX_USUAL_BANDS = 1024  # a longer first axis indicates that the bands come last
MIN_VALUE_COUNT = 300  # a smaller array is bands-last
MAX_SAMPLE_SIZE = 48  # values per axis
MAX_SAMPLE_STEP = 16  # bounds the region of a file that is read
MIN_SPECTRUM_SIZE = 3  # a second difference needs three values

EDGE_WEIGHT = 1.5  # relative to spectral features
MIN_REPETITION = 0.05  # of the differences within a smooth image
SIGNIFICANCE_SIGMAS = 5

# Differences between the scores of two axes.
MIN_LEAD = 0.1  # of the last axis over the first, unless the shape indicates the last
STRONG_LEAD = 0.3  # to select the first axis, or the last against the shape
MAX_MIDDLE_LEAD = 0.2

logger = logging.getLogger(__name__)


class AmbiguousBandAxisError(InputError):
    """The shape and the values of an array do not determine its band axis."""


class _Evidence(NamedTuple):
    """How strongly the signs of differences between neighboring values repeat, from 0 to 1."""

    slopes: np.ndarray  # [a, b]: the first differences along axis b, along axis a
    features: np.ndarray  # [a]: the second differences along axis a, along both other axes

    def has_uncorrelated_images(self, axis: int) -> bool:
        """Return whether the planes along `axis` are smooth but unrelated images, such as principal components."""
        within_planes = [self.slopes[pair] for pair in itertools.permutations(range(3), 2) if pair[0] != axis]
        return not self.slopes[axis].any() and min(within_planes) >= MIN_REPETITION


def get_bands_last_axes(band_axis: int) -> list[int]:
    """Return the axis permutation that moves `band_axis` of a 3-D array to the end."""
    if band_axis not in range(-3, 3):
        raise InputError(f"expected band_axis to be 0, 1 or 2, got {band_axis} (CLI: --band-axis)")
    return [axis for axis in range(3) if axis != band_axis % 3] + [band_axis % 3]


def find_band_axis(array: Any, name: str, nodata: float | None = None) -> int:
    """Infer the band axis of a 3-D array from its shape and values.

    Args:
        array: NumPy array or `LazyArray`.
        name: Prefix of the warning that is logged if the bands come first.
        nodata: Value to exclude from the statistics.

    Returns:
        0 or 2. An array without any evidence, such as noise with three different lengths, is bands-last.

    Raises:
        AmbiguousBandAxisError: If the evidence is weak or conflicting, or indicates the middle axis.
    """
    band_axis = _infer_band_axis(array, nodata, default=2)
    if band_axis is None:
        raise AmbiguousBandAxisError(
            f"cannot infer the band axis of an array of shape {tuple(array.shape)}; "
            "pass band_axis=2 for (rows, columns, bands), or band_axis=0 for (bands, rows, columns) (CLI: --band-axis)"
        )
    if band_axis == 0:
        logger.warning(
            "%s: inferred from the values that the bands come first; to override, pass band_axis=2 (CLI: --band-axis)",
            name,
        )
    return band_axis


def find_tiff_band_axis(pages: LazyArray, name: str, nodata: float | None, *, is_saved_array: bool) -> int:
    """Infer the band axis of a multi-page TIFF from its shape and values.

    Args:
        pages: Array of shape (pages, page height, page width).
        name: Prefix of the warning that is logged if each page is a row.
        nodata: Value to exclude from the statistics.
        is_saved_array: Whether tifffile wrote the file from one array. Both layouts are then equally likely;
            otherwise each page is a band by default.

    Returns:
        0 if each page is a band, or 2 if each page is a row.

    Raises:
        AmbiguousBandAxisError: If the evidence is weak or conflicting.
    """
    # With the axes reversed, the conventional layout is bands-last, as it is for an array.
    reversed_axis = _infer_band_axis(pages.permute([2, 1, 0]), nodata, default=None if is_saved_array else 2)
    if reversed_axis is None:
        raise AmbiguousBandAxisError(
            f"cannot infer the band axis of a multi-page TIFF of shape {pages.shape}; "
            "pass band_axis=0 if each page is a band, or band_axis=2 if each page is a row (CLI: --band-axis)"
        )
    if reversed_axis == 0:
        logger.warning(
            "%s: inferred from the values that each page is a row; "
            "if each page is a band, pass band_axis=0 (CLI: --band-axis)",
            name,
        )
    return 2 - reversed_axis


def _infer_band_axis(array: Any, nodata: float | None, default: int | None) -> int | None:
    """Return 0 or 2, None in case of doubt, or `default` if neither the shape nor the values are evidence."""
    shape = tuple(array.shape)
    if min(shape[:2]) > MAX_BANDS or max(shape) > MAX_SIZE_PIXELS or array.dtype.kind not in "iuf":
        return 2  # no other layout can be valid; `Cube` reports the error if this one is not
    if math.prod(shape) < MIN_VALUE_COUNT or _is_short_axis(shape, 2):
        return 2

    shape_axis = _find_shape_axis(shape)
    if shape_axis == 0 and shape[0] == 1:  # one band or one row
        return None
    sample = _read_sample(array, nodata)
    evidence = _collect_evidence(sample)
    if evidence.slopes.any():
        if shape_axis in (0, 1) and shape[shape_axis] < MIN_SPECTRUM_SIZE:
            return None
        return _select_band_axis(evidence, shape_axis, is_transposable=shape[0] > MAX_COLOR_CHANNELS)

    # The sample is noise or constant. If it is constant, the array may still be an image.
    if shape_axis == 2:
        return 2
    is_constant = not _compute_difference_signs(sample, 2).any()
    is_sample_partial = max(shape) > MAX_SAMPLE_SIZE * MAX_SAMPLE_STEP
    is_color_image = shape_axis == 0 and shape[0] <= MAX_COLOR_CHANNELS
    may_be_bands_first = shape[0] < min(shape[1:]) and (is_sample_partial or is_color_image)
    has_square_planes = shape[0] != shape[1] == shape[2] >= MIN_IMAGE_SIZE
    return None if has_square_planes or (is_constant and may_be_bands_first) else default


def _select_band_axis(evidence: _Evidence, shape_axis: int | None, *, is_transposable: bool) -> int | None:
    """Return 0 or 2 if that axis has a sufficient lead in score, otherwise None."""
    if evidence.has_uncorrelated_images(0):
        return None
    if evidence.has_uncorrelated_images(2):
        return 2 if shape_axis in (None, 2) else None

    # The middle axis is spatial whether the bands come first or last, so both are scored on the same edges.
    edges = np.array([evidence.slopes[0, 1], evidence.slopes[1, ::2].min(), evidence.slopes[2, 1]])
    scores = evidence.features + EDGE_WEIGHT * edges
    first, middle, last = scores
    is_last = last >= first if shape_axis == 2 else last - first >= MIN_LEAD and middle - last < MAX_MIDDLE_LEAD
    if shape_axis in (0, 1):
        is_last &= last - scores[shape_axis] >= STRONG_LEAD and edges[2] >= edges[shape_axis]
    # Horizontal stripes make the first axis look like a spectrum, but its planes share no edges.
    has_stripes = edges[2] > 2 * edges[0]
    if is_last or (shape_axis == 2 and has_stripes):
        return 2
    has_spectral_features = evidence.features[0] - evidence.features[1:].max() >= MIN_LEAD
    has_shared_edges = edges[0] > edges[2] or (shape_axis == 0 and not has_stripes)
    is_first = has_spectral_features and has_shared_edges and first - last >= STRONG_LEAD
    return 0 if is_first and is_transposable else None


def _is_short_axis(shape: Sequence[int], axis: int) -> bool:
    """Return whether `axis` is the only one that is too short for an image."""
    min_other_size = min(size for index, size in enumerate(shape) if index != axis)
    return shape[axis] < MIN_IMAGE_SIZE <= min_other_size or shape[axis] == 1 < min_other_size


def _find_shape_axis(shape: Sequence[int]) -> int | None:
    """Return the axis that the shape indicates: a short one, or the first or last if the other two are equal."""
    for axis in range(3):
        if _is_short_axis(shape, axis):
            return axis
    if shape[0] != shape[1] == shape[2]:
        return 0
    return 2 if shape[0] == shape[1] != shape[2] or shape[0] > MAX_USUAL_BANDS >= shape[2] else None


def _read_sample(array: Any, nodata: float | None) -> np.ndarray:
    """Return a regular grid of values around the center of `array` as float64, with NaN at nodata."""
    slices = []
    for size in array.shape:
        step = min(math.ceil(size / MAX_SAMPLE_SIZE), MAX_SAMPLE_STEP)
        start = max(size - MAX_SAMPLE_SIZE * step, 0) // 2
        slices.append(slice(start, start + MAX_SAMPLE_SIZE * step, step))
    sample = array[tuple(slices)]
    values = np.ma.getdata(sample)
    return np.where(compute_valid_mask(values, nodata) & ~np.ma.getmaskarray(sample), values.astype(np.float64), np.nan)


def _collect_evidence(sample: np.ndarray) -> _Evidence:
    """Measure `sample`. Only signs are used, so outliers and undeclared fill values have little effect."""
    slope_signs = [_compute_difference_signs(sample, axis) for axis in range(3)]
    varying_fraction = max(np.count_nonzero(signs) / max(signs.size, 1) for signs in slope_signs)
    evidence = _Evidence(slopes=np.zeros((3, 3)), features=np.zeros(3))
    for axis in range(3):
        other_axes = tuple({0, 1, 2} - {axis})
        curvature_signs = _compute_difference_signs(sample, axis, order=2)
        evidence.features[axis] = _measure_repetition(curvature_signs, other_axes, varying_fraction)
        for other_axis in other_axes:
            evidence.slopes[other_axis, axis] = _measure_repetition(slope_signs[axis], (other_axis,), varying_fraction)
    return evidence


def _compute_difference_signs(sample: np.ndarray, axis: int, order: int = 1) -> np.ndarray:
    """Return the signs of the differences of the given `order` along `axis`, with 0 at NaN."""
    differences = np.diff(sample, order, axis)
    return (differences > 0).view(np.int8) - (differences < 0).view(np.int8)


def _measure_repetition(signs: np.ndarray, axes: tuple[int, ...], varying_fraction: float) -> float:
    """Return the mean product of two `signs` whose indices differ only along `axes`: 1 if all agree, 0 by chance.

    `varying_fraction` is the part of the array that is neither nodata nor constant. The rest is not counted.
    """
    pair_count = varying_fraction * signs.size * (math.prod(signs.shape[axis] for axis in axes) - 1)
    if pair_count <= 0:
        return 0.0
    product_sum = np.square(signs.sum(axes, dtype=np.int64)).sum() - np.count_nonzero(signs)
    return max(product_sum - SIGNIFICANCE_SIGMAS * math.sqrt(2 * pair_count), 0) / pair_count
