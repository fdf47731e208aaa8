"""Stage 4: join the predictions for overlapping tiles. Tiles must arrive in row-major order."""

from typing import IO

import torch
from torch import Tensor

from hsrblocks.inference.preprocess import PreprocessedTile
from hsrblocks.inference.tiling import BICUBIC_RADIUS_PIXELS, Region, TileSpan, to_hwc, to_nchw
from hsrblocks.ops.bicubic import upsample_bicubic

ZERO_WEIGHT_FRACTION = 3 / 16  # of the overlap, at the tile border, where the prediction depends on padding


def correct_bicubic_padding(prediction: Tensor, inputs: PreprocessedTile, region: Region, scale: int) -> None:
    """Replace the replicate padding in the bicubic term of `prediction` by the pixels around `region`, in place.

    Args:
        prediction: The bicubic upsampling of `region` plus a residual, (rows, columns, bands).
        inputs: The model's input for `region` and its surroundings.
        region: The extent of the tile.
        scale: The upsampling factor.
    """
    radius = BICUBIC_RADIUS_PIXELS
    context = region.expand(radius, inputs.region)
    # Upsampling is linear, so each side adds the upsampled difference between the true pixels and the padding.
    # The corners belong to the upper and lower sides.
    for dim, outer in enumerate([context, context._replace(top=region.top, bottom=region.bottom)]):
        image = inputs.crop(outer).filtered.movedim(dim, 0)
        inner = region.get_slices(outer)[dim]
        across = region.get_slices(outer, scale)[1 - dim]
        lines = prediction.movedim(dim, 0)
        if inner.start > 0:
            difference = image[: inner.start + radius] - image[inner.start]
            difference[inner.start :] = 0
            lines[: radius * scale] += _upsample_tile(difference, scale)[-radius * scale :, across]
        if inner.stop < len(image):
            difference = image[inner.stop - radius :] - image[inner.stop - 1]
            difference[:radius] = 0
            lines[-radius * scale :] += _upsample_tile(difference, scale)[: radius * scale, across]


class TileBlender:
    """Cross-fades each tile with its left and upper neighbors.

    Args:
        scale: The upsampling factor.
        overlap: The number of LR pixels that adjacent tiles share.
        overlap_file: A temporary file for the overlap between two tile rows, whose size grows with the scene width.
        match_windows: Whether to use the weights of `WindowGrid`. Otherwise the tile borders have zero weight.
    """

    def __init__(self, scale: int, overlap: int, overlap_file: IO[bytes], match_windows: bool) -> None:
        self.scale = scale
        self.high_res_overlap = overlap * scale
        self.overlap_file = overlap_file
        pixel_centers = torch.arange(self.high_res_overlap) + 0.5
        zero_weight_size = 0 if match_windows else ZERO_WEIGHT_FRACTION * self.high_res_overlap
        ramp = (pixel_centers - zero_weight_size).clamp(min=0).square()
        self.neighbor_weight = ramp.flip(0) / (ramp + ramp.flip(0))
        self.left_overlap = torch.empty(0)

    def blend(self, prediction: Tensor, row_span: TileSpan, column_span: TileSpan) -> Tensor:
        """Blend `prediction` (rows, columns, bands) in place, and return the part that no later tile overlaps."""
        overlap = self.high_res_overlap
        height = (row_span.overlap_start - row_span.start) * self.scale
        width = (column_span.overlap_start - column_span.start) * self.scale
        neighbor_weight = self.neighbor_weight.to(prediction)

        if column_span.start > 0:
            prediction[:, :overlap].lerp_(self.left_overlap, neighbor_weight[:, None])
        self.left_overlap = prediction[:, width:].clone()
        prediction = prediction[:, :width]

        byte_offset = column_span.start * self.scale * overlap * prediction.shape[2] * prediction.element_size()
        if row_span.start > 0:
            upper_overlap = _read_rows(self.overlap_file, byte_offset, overlap, prediction)
            prediction[:overlap].lerp_(upper_overlap, neighbor_weight[:, None, None])
        if row_span.overlap_start < row_span.stop:
            _write_rows(self.overlap_file, byte_offset, prediction[height:])
        return prediction[:height]


class ContextBuffer:
    """Extends each blended tile with the pixels to its left and above it, for a filter that reads across tile borders.

    Args:
        scale: The upsampling factor.
        size: The number of LR pixels to add on both sides, as far as the scene has them.
        context_file: A temporary file for the last rows of the previous tile row.
    """

    def __init__(self, scale: int, size: int, context_file: IO[bytes]) -> None:
        self.scale = scale
        self.size = size
        self.context_file = context_file
        self.left_context = torch.empty(0)
        self.byte_offset = 0

    def extend(self, prediction: Tensor, region: Region) -> tuple[Tensor, Region]:
        """Return the extended `prediction` (rows, columns, bands) for `region`, and its extent."""
        extended = region._replace(top=max(region.top - self.size, 0), left=max(region.left - self.size, 0))
        high_res_size = self.size * self.scale
        if region.left > 0:
            prediction = torch.cat([self.left_context, prediction], 1)
        else:
            self.byte_offset = 0
        self.left_context = prediction[:, -high_res_size:].clone()

        if region.top > 0:
            row_count = (region.top - extended.top) * self.scale
            prediction = torch.cat([_read_rows(self.context_file, self.byte_offset, row_count, prediction), prediction])
        _write_rows(self.context_file, self.byte_offset, prediction[-high_res_size:])
        self.byte_offset += high_res_size * prediction[0].numel() * prediction.element_size()
        return prediction, extended


def _upsample_tile(tile: Tensor, scale: int) -> Tensor:
    return to_hwc(upsample_bicubic(to_nchw(tile.contiguous()), scale))


def _read_rows(file: IO[bytes], byte_offset: int, row_count: int, like: Tensor) -> Tensor:
    """Read `row_count` rows that have the shape, dtype and device of the rows of `like`."""
    rows = torch.empty((row_count, *like.shape[1:]), dtype=like.dtype)
    file.seek(byte_offset)
    file.readinto(rows.numpy())  # type: ignore[attr-defined]
    return rows.to(like)


def _write_rows(file: IO[bytes], byte_offset: int, rows: Tensor) -> None:
    file.seek(byte_offset)
    file.write(rows.contiguous().cpu().numpy().data)
