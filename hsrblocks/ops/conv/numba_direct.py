"""Direct (im2col) convolution of NHWC images that have too few pixels or channels for Winograd convolution.

The kernels read the weight in its stored layout. oneDNN reorders it on every call, which for a small image takes
longer than the convolution itself.
"""

from numba import carray, types

from hsrblocks.ops.simd.jit import (
    Array,
    allocate_workspace,
    contiguous_array,
    inline,
    kernel,
    parallel_for,
    task,
    to_float_pointer,
)
from hsrblocks.ops.simd.matmul import matmul_add, transpose_matrix
from hsrblocks.ops.simd.vectors import LANES, fma, load, load_masked, store, store_masked

CHANNELS_PER_PANEL = 64  # output channels in one packed panel of the weight
FORWARD_PIXELS_PER_CHUNK = 24
BACKWARD_PIXELS_PER_CHUNK = 64


@inline
def _unfold_patch(x: Array, pixel_index: int, kernel_size: int, patch: Array) -> None:
    """Copy a pixel's zero-padded neighborhood to the row `patch`, which needs one vector of padding at its end."""
    _, height, width, channels = x.shape
    flat_row, column = divmod(pixel_index, width)
    batch_index, row = divmod(flat_row, height)
    for kernel_row in range(kernel_size):
        input_row = row + kernel_row - kernel_size // 2
        for kernel_column in range(kernel_size):
            input_column = column + kernel_column - kernel_size // 2
            valid_channels = channels if 0 <= input_row < height and 0 <= input_column < width else 0
            for channel in range(0, channels, LANES):
                values = load_masked(x, (batch_index, input_row, input_column, channel), valid_channels - channel)
                store(patch, ((kernel_row * kernel_size + kernel_column) * channels + channel,), values)


@task
def _dense_forward_task(
    task_index: int,
    pixel_partitions: int,
    channel_partitions: int,
    x: Array,
    weight: Array,
    bias: Array,
    kernel_size: int,
    output: Array,
) -> None:
    """Compute one pixel and channel partition of `output` (B * H * W, C_out). `weight` is (C_out, K * K * C_in)."""
    out_channels, patch_length = weight.shape
    pixel_partition, channel_partition = divmod(task_index, channel_partitions)
    total_panels = -(-out_channels // CHANNELS_PER_PANEL)
    channel_start = channel_partition * total_panels // channel_partitions * CHANNELS_PER_PANEL
    channel_stop = min((channel_partition + 1) * total_panels // channel_partitions * CHANNELS_PER_PANEL, out_channels)
    pixel_start = pixel_partition * len(output) // pixel_partitions
    pixel_stop = (pixel_partition + 1) * len(output) // pixel_partitions

    panel_count = -(-(channel_stop - channel_start) // CHANNELS_PER_PANEL)
    panel_width = min(CHANNELS_PER_PANEL, -(-out_channels // LANES) * LANES)
    packed_weight = allocate_workspace((panel_count, patch_length, panel_width), False)
    tile = allocate_workspace((LANES, LANES))
    patches = allocate_workspace((FORWARD_PIXELS_PER_CHUNK if kernel_size > 1 else 0, patch_length + LANES), False)
    input_pixels = x.reshape(-1, x.shape[3])

    for start in range(pixel_start, pixel_stop, FORWARD_PIXELS_PER_CHUNK):
        stop = min(start + FORWARD_PIXELS_PER_CHUNK, pixel_stop)
        if kernel_size > 1:
            for pixel_index in range(start, stop):
                _unfold_patch(x, pixel_index, kernel_size, patches[pixel_index - start])
        for panel_index in range(len(packed_weight)):
            left = channel_start + panel_index * CHANNELS_PER_PANEL
            right = min(left + CHANNELS_PER_PANEL, out_channels)
            if start == pixel_start:
                transpose_matrix(weight[left:right], tile, packed_weight[panel_index])
            unfolded = patches[:, :patch_length] if kernel_size > 1 else input_pixels[start:stop, :]
            matmul_add(unfolded, packed_weight[panel_index], bias[:, left:right], output[start:stop, left:right])


@task
def _depthwise_forward_task(
    task_index: int,
    task_count: int,
    x: Array,
    weight: Array,
    bias: Array,
    kernel_size: int,
    dilation: int,
    output: Array,
) -> None:
    """Compute one partition of the rows of `output` (B, H, W, C). `weight` is (C, K * K)."""
    batch_size, height, width, channels = x.shape
    radius = kernel_size // 2 * dilation
    taps = allocate_workspace((kernel_size * kernel_size, -(-channels // LANES) * LANES))
    transpose_matrix(weight, allocate_workspace((LANES, LANES)), taps)
    accumulators = allocate_workspace((width, LANES))
    row_count = batch_size * height
    for flat_row in range(task_index * row_count // task_count, (task_index + 1) * row_count // task_count):
        batch_index, row = divmod(flat_row, height)
        for channel in range(0, channels, LANES):
            lane_count = channels - channel
            for column in range(width):
                store(accumulators, (column,), load_masked(bias, (0, channel), bias.size - channel))
            for kernel_row in range(kernel_size):
                input_row = row + kernel_row * dilation - radius
                for kernel_column in range(kernel_size if 0 <= input_row < height else 0):
                    tap = load(taps, (kernel_row * kernel_size + kernel_column, channel))
                    offset = kernel_column * dilation - radius
                    for column in range(max(-offset, 0), min(width - offset, width)):
                        values = load_masked(x, (batch_index, input_row, column + offset, channel), lane_count)
                        store(accumulators, (column,), fma(values, tap, load(accumulators, (column,))))
            for column in range(width):
                store_masked(output, (batch_index, row, column, channel), load(accumulators, (column,)), lane_count)


@task
def _grad_weight_task(
    task_index: int, channel_partitions: int, x: Array, grad_output: Array, kernel_size: int, partial_sums: Array
) -> None:
    """Sum the weight gradient of one partition of the output channels over one partition of the pixels."""
    pixel_partitions, out_channels, patch_length = partial_sums.shape
    pixel_partition, channel_partition = divmod(task_index, channel_partitions)
    channel_start = channel_partition * out_channels // channel_partitions
    channel_stop = (channel_partition + 1) * out_channels // channel_partitions
    pixel_start = pixel_partition * len(grad_output) // pixel_partitions
    pixel_stop = (pixel_partition + 1) * len(grad_output) // pixel_partitions

    grad_weight = partial_sums[pixel_partition, channel_start:channel_stop]
    patches = allocate_workspace((BACKWARD_PIXELS_PER_CHUNK if kernel_size > 1 else 0, patch_length + LANES), False)
    input_pixels = x.reshape(-1, x.shape[3])

    for start in range(pixel_start, pixel_stop, BACKWARD_PIXELS_PER_CHUNK):
        stop = min(start + BACKWARD_PIXELS_PER_CHUNK, pixel_stop)
        if kernel_size > 1:
            for pixel_index in range(start, stop):
                _unfold_patch(x, pixel_index, kernel_size, patches[pixel_index - start])
        unfolded = patches[:, :patch_length] if kernel_size > 1 else input_pixels[start:stop, :]
        addend_columns = patch_length if start > pixel_start else 0  # the first chunk overwrites uninitialized memory
        addend = grad_weight[:, :addend_columns]
        matmul_add(grad_output[start:stop, channel_start:channel_stop].T, unfolded, addend, grad_weight)


@kernel(*[types.int64] * 12)
def conv2d_forward(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Run a dense or depthwise convolution on channels-last tensors passed by address. Address 0 means no bias."""
    (
        x_address,
        weight_address,
        bias_address,
        output_address,
        batch_size,
        in_channels,
        height,
        width,
        out_channels,
        group_channels,
        kernel_size,
        dilation,
    ) = arguments
    x = carray(to_float_pointer(x_address), (batch_size, height, width, in_channels))
    weight = carray(to_float_pointer(weight_address), (out_channels, kernel_size * kernel_size * group_channels))
    bias = carray(to_float_pointer(bias_address), (1, out_channels if bias_address else 0))
    if group_channels < in_channels or dilation > 1:
        output = carray(to_float_pointer(output_address), x.shape)
        depthwise_arguments = (task_count, x, weight, bias, kernel_size, dilation, output)
        parallel_for(thread_context, task_count, _depthwise_forward_task, depthwise_arguments)
    else:
        pixel_count = batch_size * height * width
        # Each task transposes the part of the weight that it uses, so a small image is partitioned by channel.
        partition_by_channel = out_channels >= max(pixel_count, task_count * CHANNELS_PER_PANEL)
        pixel_partitions = 1 if partition_by_channel else task_count
        channel_partitions = task_count if partition_by_channel else 1
        output_pixels = carray(to_float_pointer(output_address), (pixel_count, out_channels))
        dense_arguments = (pixel_partitions, channel_partitions, x, weight, bias, kernel_size, output_pixels)
        parallel_for(thread_context, task_count, _dense_forward_task, dense_arguments)


@kernel(
    types.int64,  # channel_partitions
    contiguous_array(4),  # x: (B, H, W, C_in)
    contiguous_array(2),  # grad_output: (B * H * W, C_out)
    types.int64,  # kernel_size
    contiguous_array(3),  # partial_sums: (pixel_partitions, C_out, K * K * C_in)
)
def compute_grad_weight(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Write each pixel partition's term of a dense convolution's weight gradient to `partial_sums`."""
    parallel_for(thread_context, task_count, _grad_weight_task, arguments)
