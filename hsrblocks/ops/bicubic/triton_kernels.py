"""Bicubic upsampling with one GPU thread per element. PyTorch's kernel has one per pixel, and loops over channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hsrblocks.ops.bicubic.banded import CUBIC_A
from hsrblocks.ops.memory import allocate_image, to_contiguous_nhwc

BLOCK_SIZE = 512
_CUBIC_A = tl.constexpr(CUBIC_A)


@triton.jit
def _compute_tap(
    high_res_index: tl.tensor, TAP: tl.constexpr, low_res_size: tl.tensor, SCALE: tl.constexpr
) -> tl.tuple:
    """Return the clamped low-resolution index and the weight of tap `TAP` (0 to 3) along one axis."""
    position = 2 * high_res_index + 1 + SCALE  # in half HR pixels, from the center of LR pixel -1
    distance = tl.abs((position % (2 * SCALE)) / (2 * SCALE) + 1 - TAP)
    weight = tl.where(
        distance <= 1,
        ((_CUBIC_A + 2) * distance - _CUBIC_A - 3) * distance * distance + 1,
        _CUBIC_A * (((distance - 5) * distance + 8) * distance - 4),
    )
    low_res_index = position // (2 * SCALE) - 2 + TAP
    return tl.minimum(tl.maximum(low_res_index, 0), low_res_size - 1), weight


@triton.jit(do_not_specialize=["height", "width"])
def _bicubic_kernel(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute `BLOCK_SIZE` elements of one NHWC output row. `height` and `width` are those of the input."""
    flat_row = tl.program_id(0)
    offsets = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    batch_index = (flat_row // (SCALE * height)).to(tl.int64)
    accumulator = tl.zeros((BLOCK_SIZE,), tl.float32)
    for vertical_tap in tl.static_range(4):
        row, vertical_weight = _compute_tap(flat_row % (SCALE * height), vertical_tap, height, SCALE)
        row_ptrs = input_ptr + (batch_index * height + row) * width * channels + offsets % channels
        for horizontal_tap in tl.static_range(4):
            column, horizontal_weight = _compute_tap(offsets // channels, horizontal_tap, width, SCALE)
            accumulator += tl.load(row_ptrs + column * channels).to(tl.float32) * (vertical_weight * horizontal_weight)
    row_length = SCALE * width * channels
    tl.store(output_ptr + flat_row.to(tl.int64) * row_length + offsets, accumulator, mask=offsets < row_length)


def launch_bicubic(x: Tensor, scale: int) -> Tensor:
    """Upsample `x` (B, C, H, W) to a channels-last (B, C, scale * H, scale * W). This is not differentiable."""
    batch_size, channels, height, width = x.shape
    output = allocate_image(x, batch_size, channels, scale * height, scale * width)
    grid = (batch_size * scale * height, -(-scale * width * channels // BLOCK_SIZE))
    with torch.cuda.device_of(x):
        _bicubic_kernel[grid](
            to_contiguous_nhwc(x), output, height, width, channels, SCALE=scale, BLOCK_SIZE=BLOCK_SIZE
        )
    return output
