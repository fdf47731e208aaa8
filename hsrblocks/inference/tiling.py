"""Stage 1: split a scene into overlapping tiles, so that memory use does not depend on the scene size."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hsrblocks.data.formats import CHUNK_SIZE
from hsrblocks.inference.predict import get_sampling_phase
from hsrblocks.networks import Network, SpectralSubspace

MAX_TILE_VALUES = 4 * 10**7  # per HR tile; about 0.5 GB including intermediate copies
MIN_CONTEXT_PIXELS = 32  # LR; a shorter remainder at the scene border is merged into the previous tile
BICUBIC_RADIUS_PIXELS = 2  # LR
MIN_OVERLAP_PIXELS = 2 * BICUBIC_RADIUS_PIXELS
STRIDE_MULTIPLE_PIXELS = 16  # LR; applies to the default stride of a model without windows
CHUNK_MULTIPLE_PIXELS = 16  # HR; TIFF requires this of its tile size


class Region(NamedTuple):
    """A rectangle in LR scene coordinates. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_edges(cls, row_edges: Sequence[int], column_edges: Sequence[int]) -> list["Region"]:
        """Return the cells of the grid with these edges, in row-major order."""
        cells = itertools.product(itertools.pairwise(row_edges), itertools.pairwise(column_edges))
        return [cls(top, left, bottom, right) for (top, bottom), (left, right) in cells]

    def expand(self, margin: int, bounds: "Region", multiple: int = 1) -> "Region":
        """Add `margin` on all sides, round outward to a `multiple` of pixels, and clip the result to `bounds`."""
        return Region(
            max((self.top - margin) // multiple * multiple, bounds.top),
            max((self.left - margin) // multiple * multiple, bounds.left),
            min(math.ceil((self.bottom + margin) / multiple) * multiple, bounds.bottom),
            min(math.ceil((self.right + margin) / multiple) * multiple, bounds.right),
        )

    def contains(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return whether each pixel is inside the region."""
        return (rows >= self.top) & (rows < self.bottom) & (columns >= self.left) & (columns < self.right)

    def get_slices(self, outer: "Region", scale: int = 1) -> tuple[slice, slice]:
        """Return the index of this region in an image of `outer` that has `scale` pixels per LR pixel."""
        return (
            slice((self.top - outer.top) * scale, (self.bottom - outer.top) * scale),
            slice((self.left - outer.left) * scale, (self.right - outer.left) * scale),
        )


class TileSpan(NamedTuple):
    """The extent of a tile along one axis, in LR pixels. It shares `overlap_start:stop` with the next tile."""

    start: int
    overlap_start: int
    stop: int


def is_tiling_exact(model: Network, ensemble: bool) -> bool:
    """Return whether any grid of window-aligned tiles can reproduce the prediction for the whole scene.

    A network without windows has a global receptive field, the self-ensemble flips the window grid, the phase
    correction reads across tile borders, and a larger overlap makes three windows meet.
    """
    return (
        isinstance(model, SpectralSubspace)
        and MIN_OVERLAP_PIXELS <= model.overlap <= model.window / 3
        and not ensemble
        and get_sampling_phase(model) == "centre"
    )


class Tiling:
    """The tile grid for a model. If the model processes its input in windows, the tiles are aligned with them.

    Args:
        model: The network that is applied to each tile.
        band_count: The number of bands in the scene.
        stride: The requested tile stride in LR pixels, or None to derive it from `MAX_TILE_VALUES`.

    Attributes:
        stride: The distance between tile origins, in LR pixels.
        overlap: The number of LR pixels that adjacent tiles share.
        min_context: The longest remainder, in LR pixels, that is merged into the previous tile.
        chunk_size: A chunk size for the output file, in HR pixels, that aligns with the default tile grid.
    """

    def __init__(self, model: Network, band_count: int, stride: int | None) -> None:
        if model.in_chans is None:
            overlap = 8
            max_high_res_stride = 1024  # the windows of a band-agnostic model bound its memory use
        else:
            overlap = 16
            max_high_res_stride = 512
        stride_multiple = STRIDE_MULTIPLE_PIXELS
        self.min_context = MIN_CONTEXT_PIXELS
        if isinstance(model, SpectralSubspace) and model.overlap >= MIN_OVERLAP_PIXELS:
            overlap = model.overlap
            stride_multiple = model.window - model.overlap
            self.min_context = model.window
            if stride:
                stride = max(stride // stride_multiple, 1) * stride_multiple

        max_tile_size = math.sqrt(MAX_TILE_VALUES / band_count) / model.scale
        max_stride = min(max_tile_size - overlap, max_high_res_stride / model.scale)
        self.stride = stride or _double_up_to(stride_multiple, max_stride)
        self.overlap = min(overlap, self.stride)

        chunk_multiple = math.lcm(stride_multiple * model.scale, CHUNK_MULTIPLE_PIXELS)
        aligned_chunk_size = _double_up_to(chunk_multiple, 1.5 * CHUNK_SIZE - 1)
        self.chunk_size = aligned_chunk_size if aligned_chunk_size <= 2 * CHUNK_SIZE else CHUNK_SIZE

    def split_axis(self, length: int) -> list[TileSpan]:
        """Return the spans that cover an axis of `length` LR pixels."""
        *starts, last_start = range(0, max(length - self.min_context, 1), self.stride)
        spans = [TileSpan(start, start + self.stride, start + self.stride + self.overlap) for start in starts]
        return [*spans, TileSpan(last_start, length, length)]

    def get_output_edges(self, length: int, delay: int) -> list[int]:
        """Return the edges of the output tiles along an axis, if they end `delay` pixels before the blended tiles."""
        return [*(max(span.start - delay, 0) for span in self.split_axis(length)), length]


def to_nchw(tile: Tensor) -> Tensor:
    """View a tile (H, W, bands) as a batch (1, bands, H, W)."""
    return tile[None].permute(0, 3, 1, 2)


def to_hwc(batch: Tensor) -> Tensor:
    """View a batch (1, bands, H, W) as a tile (H, W, bands)."""
    return batch[0].permute(1, 2, 0)


def _double_up_to(size: int, limit: float) -> int:
    """Return the largest `size * 2**n` that does not exceed `limit`, or `size` if there is none."""
    return size << int(math.log2(max(limit / size, 1)))
