"""Winograd convolution on the CPU: the cost model, the transform matrices and the kernel launchers."""

import functools

import numpy as np
import torch
from torch import Tensor

from hsrblocks.ops.memory import allocate_buffer, allocate_image, to_contiguous_nhwc

# The last interpolation point, infinity, is implicit. This choice keeps the float32 error near 3e-6.
INTERPOLATION_POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])
TILE_SIZE = len(INTERPOLATION_POINTS) + 1

# The cost model, in multiply-accumulates.
MIN_COST_CHANNELS = 16  # fewer channels still occupy a whole vector
WEIGHT_TRANSFORM_COST_TILES = 60  # transforming the weight costs as much as multiplying it by this many tiles
TILE_TRANSFORM_COST_MACS = 24  # per tile element and channel


def is_cheaper_than_direct(x: Tensor, weight: Tensor) -> bool:
    """Return whether the multiplications that Winograd saves outweigh its input, output and weight transforms."""
    batch_size, _, height, width = x.shape
    out_channels, in_channels, kernel_size, _ = weight.shape
    if kernel_size not in (3, 5):
        return False
    stride = TILE_SIZE + 1 - kernel_size
    tile_count = batch_size * -(-height // stride) * -(-width // stride)
    padded_in_channels = max(in_channels, MIN_COST_CHANNELS)
    padded_out_channels = max(out_channels, MIN_COST_CHANNELS)
    product_cost = in_channels * padded_out_channels * (tile_count + WEIGHT_TRANSFORM_COST_TILES)
    transform_cost = TILE_TRANSFORM_COST_MACS * (padded_in_channels + padded_out_channels) * tile_count
    direct_cost = batch_size * height * width * kernel_size**2 * in_channels * padded_out_channels
    return TILE_SIZE**2 * (product_cost + transform_cost) < direct_cost


def conv2d_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `x` (B, C_in, H, W) with a dense 3x3 or 5x5 `weight`. Return a channels-last (B, C_out, H, W)."""
    from hsrblocks.ops.conv import numba_winograd

    batch_size, _, height, width = x.shape
    out_channels, in_channels, kernel_size, _ = weight.shape
    input_transform, weight_transform, output_transform = _build_transforms(kernel_size)

    transformed_weight = allocate_buffer(x, TILE_SIZE, TILE_SIZE, in_channels, out_channels)
    channel_vector_count = -(-in_channels // numba_winograd.LANES)
    numba_winograd.transform_weight(
        channel_vector_count,
        to_contiguous_nhwc(weight).flatten(1, 2),
        weight_transform,
        transformed_weight.flatten(0, 1),
    )

    output = allocate_image(x, batch_size, out_channels, height, width)
    task_count = torch.get_num_threads()
    numba_winograd.conv2d_forward(
        task_count,
        task_count,
        to_contiguous_nhwc(x).flatten(2),
        transformed_weight,
        x.new_empty(0) if bias is None else bias.contiguous(),
        input_transform,
        output_transform,
        to_contiguous_nhwc(output).flatten(2),
    )
    return output


def compute_grad_weight(x: Tensor, grad_output: Tensor, kernel_size: int) -> Tensor:
    """Return the weight gradient (C_out, C_in, K, K) for `x` (B, C_in, H, W) and `grad_output` (B, C_out, H, W)."""
    from hsrblocks.ops.conv import numba_winograd

    in_channels = x.shape[1]
    out_channels = grad_output.shape[1]
    input_transform, weight_transform, output_transform = _build_transforms(kernel_size)
    task_count = torch.get_num_threads()
    partial_sums = x.new_zeros(task_count, TILE_SIZE, TILE_SIZE, in_channels, out_channels)
    numba_winograd.compute_grad_weight(
        task_count,
        to_contiguous_nhwc(x).flatten(2),
        to_contiguous_nhwc(grad_output).flatten(2),
        input_transform,
        output_transform.T.contiguous(),
        partial_sums,
    )
    grad_weight = weight_transform.T @ partial_sums.sum(0).view(TILE_SIZE**2, -1)
    return grad_weight.view(kernel_size, kernel_size, in_channels, out_channels).permute(3, 2, 0, 1)


@functools.cache
def _build_transforms(kernel_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Build the Toom-Cook matrices for the input (8, 8), the flattened weight (64, K * K) and the output (9 - K, 8)."""
    input_rows = []
    denominators = []
    for index, point in enumerate(INTERPOLATION_POINTS):
        other_points = np.delete(INTERPOLATION_POINTS, index)
        input_rows.append([*np.poly(other_points)[::-1], 0])
        denominators.append(np.prod(point - other_points))
    input_rows.append(list(np.poly(INTERPOLATION_POINTS)[::-1]))  # the point at infinity
    denominators.append(1)

    weight_transform_1d = _build_vandermonde_matrix(kernel_size) / np.array(denominators)[:, None]
    weight_transform = np.kron(weight_transform_1d, weight_transform_1d)
    output_transform = _build_vandermonde_matrix(TILE_SIZE + 1 - kernel_size).T
    with torch.inference_mode(False):  # the cached tensors are also used outside inference mode
        return _to_tensor(np.array(input_rows)), _to_tensor(weight_transform), _to_tensor(output_transform)


def _build_vandermonde_matrix(column_count: int) -> np.ndarray:
    """Build the matrix (8, column_count) that evaluates a polynomial at the interpolation points and at infinity."""
    return np.vstack([np.vander(INTERPOLATION_POINTS, column_count, increasing=True), np.eye(column_count)[-1]])


def _to_tensor(matrix: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(matrix, np.float32))
