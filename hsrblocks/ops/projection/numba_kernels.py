"""A kernel that projects PCA coefficients to spectral bands and adds them to an image window in one pass."""

from numba import types

from hsrblocks.ops.simd.jit import (
    Array,
    allocate_workspace,
    contiguous_array,
    kernel,
    parallel_for,
    strided_array,
    task,
)
from hsrblocks.ops.simd.matmul import matmul
from hsrblocks.ops.simd.vectors import LANES, fma, load, load_masked, prefetch, store_masked

PIXELS_PER_CHUNK = 6  # the row count of one matmul tile


@task
def _add_projection_task(
    task_index: int, task_count: int, coefficients: Array, basis: Array, confidence: Array, image: Array
) -> None:
    """Update one partition of the rows of `image`. The kernel is memory-bound, so it accesses `image` sequentially."""
    batch_size, height, width, band_count = image.shape
    scale = height // confidence.shape[1]
    residual = allocate_workspace((PIXELS_PER_CHUNK, band_count + -band_count % LANES))
    row_count = batch_size * height
    for flat_row in range(task_index * row_count // task_count, (task_index + 1) * row_count // task_count):
        batch_index, row = divmod(flat_row, height)
        for left in range(0, width, PIXELS_PER_CHUNK):
            pixel_count = min(PIXELS_PER_CHUNK, width - left)
            chunk = coefficients[batch_index, row, left : left + pixel_count]
            matmul(chunk, basis[batch_index], residual[:pixel_count, :band_count])
            for column in range(left, left + pixel_count):
                for band in range(0, band_count, LANES):
                    index = (batch_index, row, column, band)
                    lane_count = band_count - band
                    prefetch(image, (batch_index, row, column + PIXELS_PER_CHUNK, band))
                    weight = load_masked(confidence, (batch_index, row // scale, column // scale, band), lane_count)
                    updated = fma(weight, load(residual, (column - left, band)), load_masked(image, index, lane_count))
                    store_masked(image, index, updated, lane_count)


@kernel(
    types.int64,  # task_count
    contiguous_array(4),  # coefficients: (B, scale * H, scale * W, K)
    contiguous_array(3),  # basis: (B, K, C)
    contiguous_array(4),  # confidence: (B, H, W, C)
    strided_array(4),  # image: (B, scale * H, scale * W, C)
)
def add_projection(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Add `confidence * (coefficients @ basis)` to `image` in place."""
    parallel_for(thread_context, task_count, _add_projection_task, arguments)
