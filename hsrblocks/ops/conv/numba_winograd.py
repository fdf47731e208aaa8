"""Kernels for Winograd convolution and its weight gradient.

An image is split into overlapping 8x8 tiles, each of which yields 6x6 outputs of a 3x3 kernel or 4x4 outputs of a 5x5
kernel. A transformed tile takes 64 multiplications per channel pair, where direct convolution takes 324 or 400.

Images are (B, H, W * C). Transformed tiles are (8, 8, tile index, C). A tile grid is the tuple (tile rows, tile
columns, stride in pixels). The 2D transforms are separable, and a strip holds the result between their two passes.
"""

from numba import types

from hsrblocks.ops.simd.jit import (
    Array,
    allocate_workspace,
    contiguous_array,
    inline,
    kernel,
    parallel_for,
    subroutine,
    task,
)
from hsrblocks.ops.simd.matmul import matmul, matmul_add, transpose_matrix
from hsrblocks.ops.simd.vectors import LANES

TILE_SIZE = 8
TILES_PER_STRIP = 3  # horizontally adjacent tiles whose vertical pass is one matrix product
FORWARD_TILES_PER_CHUNK = 24  # tiles per pass over the weight
BACKWARD_TILES_PER_CHUNK = 48

TileGrid = tuple[int, int, int]
Strip = tuple[Array, Array]  # two views of one buffer: (8, columns * C) and (8, columns, C)


@inline
def _get_task_tiles(
    task_index: int, task_count: int, image: Array, channels: int, stride: int
) -> tuple[int, int, TileGrid]:
    """Return the start and stop of a task's range of tile indices, and the tile grid of `image`."""
    tile_rows = -(-image.shape[1] // stride)
    tile_columns = -(-image.shape[2] // channels // stride)
    tile_count = len(image) * tile_rows * tile_columns
    tile_start = task_index * tile_count // task_count
    tile_stop = (task_index + 1) * tile_count // task_count
    return tile_start, tile_stop, (tile_rows, tile_columns, stride)


@inline
def _locate_strip(tile_index: int, tile_stop: int, grid: TileGrid) -> tuple[int, int, int, int]:
    """Return the batch index, top pixel, left pixel and tile count of the strip that starts at `tile_index`."""
    tile_rows, tile_columns, stride = grid
    flat_row, column = divmod(tile_index, tile_columns)
    strip_tiles = min(TILES_PER_STRIP, tile_columns - column, tile_stop - tile_index)
    return flat_row // tile_rows, flat_row % tile_rows * stride, column * stride, strip_tiles


@subroutine
def _transform_input_tiles(
    image: Array, tile_start: int, tile_stop: int, grid: TileGrid, transform: Array, strip: Strip, tiles: Array
) -> None:
    """Compute `transform @ patch @ transform.T` for each patch of `image` in the range, and write it to `tiles`.

    Zero padding is implemented by omitting the corresponding columns of `transform`.
    """
    strip_rows, strip_pixels = strip
    _, _, stride = grid
    channels = strip_pixels.shape[2]
    patch_size = transform.shape[1]
    height = image.shape[1]
    width = image.shape[2] // channels
    padding = (patch_size - stride) // 2
    tile_index = tile_start
    while tile_index < tile_stop:
        batch_index, top, left, strip_tiles = _locate_strip(tile_index, tile_stop, grid)
        top -= padding
        left -= padding
        row_start = max(top, 0)
        row_stop = min(top + patch_size, height)
        column_start = max(left, 0)
        column_stop = min(left + (strip_tiles - 1) * stride + patch_size, width)
        patches = image[batch_index, row_start:row_stop, column_start * channels : column_stop * channels]
        matmul(transform[:, row_start - top : row_stop - top], patches, strip_rows[:, : patches.shape[1]])
        for tile_offset in range(strip_tiles):
            patch_left = left + tile_offset * stride
            valid_start = max(patch_left, 0)
            valid_stop = min(patch_left + patch_size, width)
            for row in range(TILE_SIZE):
                matmul(
                    transform[:, valid_start - patch_left : valid_stop - patch_left],
                    strip_pixels[row, valid_start - column_start :],
                    tiles[row, :, tile_index - tile_start + tile_offset],
                )
        tile_index += strip_tiles


@subroutine
def _transform_output_tiles(
    tiles: Array,
    tile_start: int,
    tile_stop: int,
    grid: TileGrid,
    transform: Array,
    bias: Array,
    strip: Strip,
    image: Array,
) -> None:
    """Compute `bias + transform @ tile @ transform.T` for each tile in the range, and write it to `image`."""
    strip_rows, strip_pixels = strip
    _, _, stride = grid
    channels = strip_pixels.shape[2]
    tile_index = tile_start
    while tile_index < tile_stop:
        batch_index, top, left, strip_tiles = _locate_strip(tile_index, tile_stop, grid)
        for tile_offset in range(strip_tiles):
            for row in range(TILE_SIZE):
                matmul(
                    transform,
                    tiles[row, :, tile_index - tile_start + tile_offset],
                    strip_pixels[row, tile_offset * stride : (tile_offset + 1) * stride],
                )
        right = left + strip_tiles * stride
        window = image[batch_index, top : top + stride, left * channels : right * channels]
        matmul_add(transform, strip_rows, bias, window)
        tile_index += strip_tiles


@task
def _allocate_strip_and_tiles(channels: int, tile_count: int) -> tuple[Strip, Array]:
    # The extra column and tile make the strides odd, so that rows do not map to the same cache sets.
    strip_pixels = allocate_workspace((TILE_SIZE, TILES_PER_STRIP * TILE_SIZE + 1, channels), False)
    strip = (strip_pixels.reshape(TILE_SIZE, -1), strip_pixels)
    return strip, allocate_workspace((TILE_SIZE, TILE_SIZE, tile_count + 1, channels), False)


@task
def _forward_task(
    task_index: int,
    task_count: int,
    x: Array,
    transformed_weight: Array,
    bias: Array,
    input_transform: Array,
    output_transform: Array,
    output: Array,
) -> None:
    _, _, in_channels, out_channels = transformed_weight.shape
    tile_start, tile_stop, grid = _get_task_tiles(task_index, task_count, x, in_channels, len(output_transform))
    input_strip, input_tiles = _allocate_strip_and_tiles(in_channels, FORWARD_TILES_PER_CHUNK)
    output_strip, output_tiles = _allocate_strip_and_tiles(out_channels, FORWARD_TILES_PER_CHUNK)
    strip_bias = allocate_workspace((TILES_PER_STRIP * TILE_SIZE, bias.size))
    for column in range(TILES_PER_STRIP * TILE_SIZE):
        for channel in range(bias.size):
            strip_bias[column, channel] = bias[channel]
    for start in range(tile_start, tile_stop, FORWARD_TILES_PER_CHUNK):
        tile_count = min(FORWARD_TILES_PER_CHUNK, tile_stop - start)
        stop = start + tile_count
        _transform_input_tiles(x, start, stop, grid, input_transform, input_strip, input_tiles)
        for i in range(TILE_SIZE):
            for j in range(TILE_SIZE):
                matmul(input_tiles[i, j], transformed_weight[i, j], output_tiles[i, j, :tile_count])
        bias_row = strip_bias.reshape(1, strip_bias.size)
        _transform_output_tiles(output_tiles, start, stop, grid, output_transform, bias_row, output_strip, output)


@task
def _grad_weight_task(
    task_index: int, x: Array, grad_output: Array, input_transform: Array, grad_transform: Array, partial_sums: Array
) -> None:
    task_count, _, _, in_channels, out_channels = partial_sums.shape
    tile_start, tile_stop, grid = _get_task_tiles(task_index, task_count, x, in_channels, grad_transform.shape[1])
    input_strip, input_tiles = _allocate_strip_and_tiles(in_channels, BACKWARD_TILES_PER_CHUNK)
    grad_strip, grad_tiles = _allocate_strip_and_tiles(out_channels, BACKWARD_TILES_PER_CHUNK)
    for start in range(tile_start, tile_stop, BACKWARD_TILES_PER_CHUNK):
        tile_count = min(BACKWARD_TILES_PER_CHUNK, tile_stop - start)
        stop = start + tile_count
        _transform_input_tiles(x, start, stop, grid, input_transform, input_strip, input_tiles)
        _transform_input_tiles(grad_output, start, stop, grid, grad_transform, grad_strip, grad_tiles)
        for i in range(TILE_SIZE):
            for j in range(TILE_SIZE):
                accumulator = partial_sums[task_index, i, j]
                matmul_add(input_tiles[i, j, :tile_count].T, grad_tiles[i, j], accumulator, accumulator)


@task
def _transform_weight_task(task_index: int, weight: Array, weight_transform: Array, transformed_weight: Array) -> None:
    out_channels, tap_count, in_channels = weight.shape
    channel_start = task_index * LANES
    tile = allocate_workspace((LANES, LANES))
    transposed = allocate_workspace((tap_count, LANES, -(-out_channels // LANES) * LANES), False)
    for tap in range(tap_count):
        transpose_matrix(weight[:, tap, channel_start : channel_start + LANES], tile, transposed[tap])
    for channel in range(channel_start, min(channel_start + LANES, in_channels)):
        matmul(weight_transform, transposed[:, channel - channel_start], transformed_weight[:, channel])


@kernel(
    contiguous_array(3),  # weight: (C_out, K * K, C_in)
    contiguous_array(2),  # weight_transform: (64, K * K)
    contiguous_array(3),  # transformed_weight: (64, C_in, C_out)
)
def transform_weight(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Transform the weight to the Winograd domain, with one task per `LANES` input channels."""
    parallel_for(thread_context, task_count, _transform_weight_task, arguments)


@kernel(
    types.int64,  # task_count
    contiguous_array(3),  # x: (B, H, W * C_in)
    contiguous_array(4),  # transformed_weight: (8, 8, C_in, C_out)
    contiguous_array(1),  # bias: (C_out,), or empty
    contiguous_array(2),  # input_transform: (8, 8)
    contiguous_array(2),  # output_transform: (stride, 8)
    contiguous_array(3),  # output: (B, H, W * C_out)
)
def conv2d_forward(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Convolve `x` with a transformed weight. Each task computes one range of tiles."""
    parallel_for(thread_context, task_count, _forward_task, arguments)


@kernel(
    contiguous_array(3),  # x: (B, H, W * C_in)
    contiguous_array(3),  # grad_output: (B, H, W * C_out)
    contiguous_array(2),  # input_transform: (8, 8)
    contiguous_array(2),  # grad_transform: (8, stride), the transposed output transform
    contiguous_array(5),  # partial_sums: (task_count, 8, 8, C_in, C_out)
)
def compute_grad_weight(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Add each task's term of the transformed weight's gradient to `partial_sums`."""
    parallel_for(thread_context, task_count, _grad_weight_task, arguments)
