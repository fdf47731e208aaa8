"""A CPU kernel for the Haar transform and its inverse, in one pass over NHWC images."""

from numba import types

from hsrblocks.ops.simd.jit import Array, contiguous_array, inline, kernel, parallel_for, subroutine
from hsrblocks.ops.simd.vectors import LANES, Vector, load_masked, store_masked
from hsrblocks.ops.wavelet.haar import apply_butterfly

_apply_butterfly = inline(apply_butterfly)


@inline
def _load_location(location: tuple[Array, tuple[int, int]], lane_count: int) -> Vector:
    array, index = location
    return load_masked(array, index, lane_count)


@subroutine
def _transform_row_task(task_index: int, image: Array, low: Array, high: Array, inverse: bool) -> None:
    _, height, width, channels = low.shape
    batch_index, row = divmod(task_index, height)
    top_row = image[batch_index, 2 * row]
    bottom_row = image[batch_index, 2 * row + 1]
    low_row = low[batch_index, row]
    high_row = high[batch_index, row]
    for column in range(width):
        for channel in range(0, channels, LANES):
            lane_count = channels - channel
            left = (2 * column, channel)
            right = (2 * column + 1, channel)
            corners = ((top_row, left), (top_row, right), (bottom_row, left), (bottom_row, right))
            subbands = (
                (low_row, (column, channel)),
                (high_row, (column, channel)),
                (high_row, (column, channels + channel)),
                (high_row, (column, 2 * channels + channel)),
            )
            sources, destinations = (subbands, corners) if inverse else (corners, subbands)
            results = _apply_butterfly(
                _load_location(sources[0], lane_count),
                _load_location(sources[1], lane_count),
                _load_location(sources[2], lane_count),
                _load_location(sources[3], lane_count),
            )
            for result_index in range(4):
                array, index = destinations[result_index]
                store_masked(array, index, results[result_index], lane_count)


@kernel(
    contiguous_array(4),  # image: (B, 2H, 2W, C)
    contiguous_array(4),  # low: (B, H, W, C)
    contiguous_array(4),  # high: (B, H, W, 3C)
    types.boolean,  # inverse
)
def launch_haar(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Transform `image` to `low` and `high`, or back if `inverse`. `task_count` must be B * H, one task per row."""
    parallel_for(thread_context, task_count, _transform_row_task, arguments)
