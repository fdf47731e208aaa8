"""Bicubic upsampling on the CPU as two banded matrix products, which can also sum the taps of a convolution."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsrblocks.ops.dispatch import validate_kernel_gradients
from hsrblocks.ops.memory import allocate_buffer, allocate_image, to_contiguous_nhwc

ROWS_PER_BLOCK = 4
CUBIC_A = -0.75  # the parameter `a` of Keys' cubic convolution kernel, as in F.interpolate


class _BandedMatrix(NamedTuple):
    """A banded matrix, stored as one dense block for every `ROWS_PER_BLOCK` rows."""

    blocks: np.ndarray  # (block count, ROWS_PER_BLOCK, bandwidth)
    start_columns: np.ndarray  # (block count,)


def upsample_and_sum_taps(taps: Tensor, scale: int, kernel_size: int, addend: Tensor | None) -> Tensor:
    """Upsample K * K images, shift each by its tap's offset in a convolution kernel, and sum them.

    Args:
        taps: One image per tap, (B, K * K * C, H, W), ordered by kernel column, kernel row and channel.
        scale: The upsampling factor.
        kernel_size: K. With 1, this is plain bicubic upsampling.
        addend: A tensor to add, with the shape of the output or (C, 1, 1).

    Returns:
        The channels-last sum, (B, C, scale * H, scale * W).
    """
    return _ResampleFunction.apply(taps, addend, scale, kernel_size, False)


class _ResampleFunction(torch.autograd.Function):
    """Upsampling or, if `transposed`, its adjoint. Each is the backward pass of the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, scale: int, kernel_size: int, transposed: bool) -> Tensor:
        ctx.scale = scale
        ctx.kernel_size = kernel_size
        ctx.transposed = transposed
        batch_size, channels, height, width = x.shape
        if transposed:
            height //= scale
            width //= scale
            taps = allocate_image(x, batch_size, kernel_size**2 * channels, height, width)
            high_res = x
        else:
            channels //= kernel_size**2
            taps = x
            high_res = allocate_image(x, batch_size, channels, scale * height, scale * width)

        # Each pass resamples axis 1 of its views. `intermediate` has the high-resolution width and the low-resolution
        # height.
        intermediate = allocate_buffer(x, batch_size * height, kernel_size, scale * width, channels)
        horizontal_low = to_contiguous_nhwc(taps).view(batch_size * height, width * kernel_size, kernel_size, channels)
        horizontal_high = intermediate.transpose(1, 2)
        vertical_low = intermediate.view(batch_size, height * kernel_size, 1, -1)
        vertical_high = to_contiguous_nhwc(high_res).view(batch_size, scale * height, 1, -1)
        horizontal_matrix = _build_resampling_matrix(width, scale, kernel_size, transposed)
        vertical_matrix = _build_resampling_matrix(height, scale, kernel_size, transposed)

        if transposed:
            _apply_matrix(vertical_matrix, vertical_high, vertical_low)
            _apply_matrix(horizontal_matrix, horizontal_high, horizontal_low)
            return taps
        _apply_matrix(horizontal_matrix, horizontal_low, horizontal_high)
        if addend is not None:
            if addend.dim() == 3:  # materialize a bias for one row only, and broadcast that row
                addend = addend.expand(1, -1, 1, scale * width)
            addend = to_contiguous_nhwc(addend).flatten(2)[:, :, None]
        _apply_matrix(vertical_matrix, vertical_low, vertical_high, addend)
        return high_res

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = grad_outputs
        needs_grad_input, needs_grad_addend, *_ = ctx.needs_input_grad
        grad_input = None
        if needs_grad_input:
            validate_kernel_gradients(grad_output)
            grad_input = _ResampleFunction.apply(grad_output, None, ctx.scale, ctx.kernel_size, not ctx.transposed)
        grad_addend = grad_output if needs_grad_addend else None
        return grad_input, grad_addend, None, None, None


def _apply_matrix(matrix: _BandedMatrix, x: Tensor, output: Tensor, addend: Tensor | None = None) -> None:
    """Write `addend + matrix @ x` to `output`, with the product taken along axis 1."""
    from hsrblocks.ops.bicubic.numba_kernels import apply_banded_matrix

    task_count = torch.get_num_threads()
    addend = output[..., :0] if addend is None else addend.expand_as(output)
    apply_banded_matrix(task_count, task_count, matrix.blocks, matrix.start_columns, x, addend, output)


@functools.lru_cache(maxsize=128)
def _build_resampling_matrix(low_res_size: int, scale: int, kernel_size: int, transposed: bool) -> _BandedMatrix:
    """Build the matrix from (low-resolution pixel, tap) to high-resolution pixel along one axis, or its transpose."""
    high_res_size = low_res_size * scale
    high_res_index, tap, neighbor_offset = np.ogrid[:high_res_size, :kernel_size, -1:3]
    shifted_index = high_res_index + tap - kernel_size // 2
    position = (shifted_index + 0.5) / scale - 0.5
    low_res_index = np.floor(position).astype(np.int64) + neighbor_offset
    distance = np.abs(position - low_res_index)
    weights = np.where(
        distance <= 1,
        ((CUBIC_A + 2) * distance - CUBIC_A - 3) * distance * distance + 1,
        CUBIC_A * (((distance - 5) * distance + 8) * distance - 4),
    )
    # The convolution uses zero padding, and the upsampling uses replicate padding.
    weights *= (shifted_index >= 0) & (shifted_index < high_res_size)
    clamped_index = low_res_index.clip(0, low_res_size - 1)
    rows, columns = np.broadcast_arrays(high_res_index, clamped_index * kernel_size + tap)
    if transposed:
        rows, columns = columns, rows
    return _pack_banded_matrix(rows.ravel(), columns.ravel(), weights.ravel())


def _pack_banded_matrix(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> _BandedMatrix:
    """Convert a matrix from coordinate (COO) format, summing duplicate entries."""
    block_indices = rows // ROWS_PER_BLOCK
    start_columns = np.full(block_indices.max() + 1, columns.max())
    np.minimum.at(start_columns, block_indices, columns)
    bandwidth = (columns - start_columns[block_indices]).max() + 1
    start_columns = np.minimum(start_columns, columns.max() + 1 - bandwidth)  # no block extends past the last column
    blocks = np.zeros((len(start_columns), ROWS_PER_BLOCK, bandwidth))
    np.add.at(blocks, (block_indices, rows % ROWS_PER_BLOCK, columns - start_columns[block_indices]), values)
    return _BandedMatrix(blocks.astype(np.float32), start_columns)
