"""Overlapping windows over an image, with blending weights that sum to one."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Interval(NamedTuple):
    """A range along one image axis, in low-resolution pixels."""

    start: int
    size: int


class Window(NamedTuple):
    """A rectangular image region."""

    rows: Interval
    columns: Interval


class WindowGrid:
    """A grid of overlapping windows that covers an image.

    The stride is constant, so an inference tile aligned to it contains the same windows as the whole scene. Only the
    last two windows of a row or column are smaller; they divide the remainder equally.

    Args:
        height: Image height in low-resolution pixels.
        width: Image width in low-resolution pixels.
        max_size: Maximum height and width of a window.
        overlap: Minimum overlap between adjacent windows.
    """

    def __init__(self, height: int, width: int, max_size: int, overlap: int) -> None:
        self.rows = _split_axis(height, max_size, overlap)
        self.columns = _split_axis(width, max_size, overlap)

    def __len__(self) -> int:
        return len(self.rows) * len(self.columns)

    def iterate_batches(self, max_pixels: int) -> Iterator[list[Window]]:
        """Yield batches of equally sized windows whose total area is at most `max_pixels`, or else single windows."""
        windows_by_shape = defaultdict(list)
        for rows, columns in itertools.product(self.rows, self.columns):
            windows_by_shape[rows.size, columns.size].append(Window(rows, columns))
        for (height, width), windows in windows_by_shape.items():
            batch_size = max(max_pixels // (height * width), 1)
            for start in range(0, len(windows), batch_size):
                yield windows[start : start + batch_size]

    def compute_blend_weights(self, window: Window, scale: int) -> Tensor:
        """Return the weight of `window` at each of its high-resolution pixels, which decays smoothly in overlaps."""
        row_weights = _compute_axis_weights(window.rows, self.rows, scale)
        column_weights = _compute_axis_weights(window.columns, self.columns, scale)
        return torch.outer(row_weights, column_weights)


def crop_window(image: Tensor, window: Window, scale: int = 1) -> Tensor:
    """Return a view of `window` in `image` (B, C, scale * H, scale * W)."""
    rows, columns = window
    return image.narrow(2, rows.start * scale, rows.size * scale).narrow(3, columns.start * scale, columns.size * scale)


def _split_axis(length: int, max_size: int, overlap: int) -> list[Interval]:
    if length <= max_size:
        return [Interval(0, length)]
    *full_size_starts, remainder_start = range(0, length - max_size, max_size - overlap)
    last_size = math.ceil((length - remainder_start + overlap) / 2)
    intervals = [Interval(start, max_size) for start in full_size_starts]
    return [*intervals, Interval(remainder_start, last_size), Interval(length - last_size, last_size)]


def _compute_axis_weights(interval: Interval, intervals: list[Interval], scale: int) -> Tensor:
    """Weight each pixel by its squared distance to the nearer end of `interval`, normalized over all `intervals`."""
    pixel_centers = interval.start + (torch.arange(interval.size * scale) + 0.5) / scale
    overlapping = [other for other in intervals if -other.size < other.start - interval.start < interval.size]
    starts, sizes = torch.tensor(overlapping).T[..., None]
    weights = torch.minimum(pixel_centers - starts, starts + sizes - pixel_centers).clamp(min=0).square()
    index = [other.start for other in overlapping].index(interval.start)
    return weights[index] / weights.sum(0)
