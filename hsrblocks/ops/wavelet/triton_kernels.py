"""A GPU kernel for the Haar transform and its inverse, in one pass over NHWC images."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 512


@triton.jit(do_not_specialize=["width"])
def _haar_kernel(
    image_ptr: tl.tensor,
    low_ptr: tl.tensor,
    high_ptr: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    INVERSE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Transform `BLOCK_SIZE` elements of one subband row. `width` is that of the subbands."""
    flat_row = tl.program_id(0).to(tl.int64)
    row_length = width * channels
    offsets = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    pixel_offsets = offsets // channels * channels
    mask = offsets < row_length
    top_left_ptrs = image_ptr + 4 * flat_row * row_length + offsets + pixel_offsets
    high_ptrs = high_ptr + 3 * flat_row * row_length + offsets + 2 * pixel_offsets
    corners = (
        top_left_ptrs,
        top_left_ptrs + channels,
        top_left_ptrs + 2 * row_length,
        top_left_ptrs + 2 * row_length + channels,
    )
    subbands = (low_ptr + flat_row * row_length + offsets, high_ptrs, high_ptrs + channels, high_ptrs + 2 * channels)
    sources, destinations = (subbands, corners) if INVERSE else (corners, subbands)
    a, b, c, d = [tl.load(source, mask).to(tl.float32) / 2 for source in sources]
    tl.store(destinations[0], (a + b) + (c + d), mask)
    tl.store(destinations[1], (a + b) - (c + d), mask)
    tl.store(destinations[2], (a - b) + (c - d), mask)
    tl.store(destinations[3], (a - b) - (c - d), mask)


def launch_haar(row_count: int, image: Tensor, low: Tensor, high: Tensor, inverse: bool) -> None:
    """Transform `image` (B, 2H, 2W, C) to `low` (B, H, W, C) and `high` (B, H, W, 3C), or back if `inverse`.

    All three must be contiguous, and `row_count` must be B * H.
    """
    _, _, width, channels = low.shape
    grid = (row_count, -(-width * channels // BLOCK_SIZE))
    with torch.cuda.device_of(image):
        _haar_kernel[grid](image, low, high, width, channels, INVERSE=inverse, BLOCK_SIZE=BLOCK_SIZE)
