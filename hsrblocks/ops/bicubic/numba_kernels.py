"""A kernel that multiplies one axis of an image by a banded matrix, for resampling and its adjoint."""

from numba import types

from hsrblocks.ops.simd.jit import Array, contiguous_array, kernel, parallel_for, strided_array, subroutine
from hsrblocks.ops.simd.matmul import matmul_add

COLUMNS_PER_STRIP = 2048  # small enough that the input rows shared by adjacent blocks stay in the cache


@subroutine
def _apply_banded_matrix_task(
    task_index: int, task_count: int, blocks: Array, start_columns: Array, x: Array, addend: Array, output: Array
) -> None:
    rows_per_block = blocks.shape[1]
    outer_size, _, inner_size, column_count = output.shape
    strip_count = -(-column_count // COLUMNS_PER_STRIP)
    total_strips = outer_size * strip_count
    for flat_strip in range(task_index * total_strips // task_count, (task_index + 1) * total_strips // task_count):
        outer, strip_index = divmod(flat_strip, strip_count)
        columns = slice(strip_index * COLUMNS_PER_STRIP, (strip_index + 1) * COLUMNS_PER_STRIP)
        for block_index in range(len(blocks)):
            rows = slice(block_index * rows_per_block, (block_index + 1) * rows_per_block)
            for inner in range(inner_size):
                matmul_add(
                    blocks[block_index],
                    x[outer, start_columns[block_index] :, inner, columns],
                    addend[outer, rows, inner, columns],
                    output[outer, rows, inner, columns],
                )


@kernel(
    types.int64,  # task_count
    contiguous_array(3),  # blocks: (block count, rows per block, bandwidth)
    contiguous_array(1, types.int64),  # start_columns: the matrix column at which each block starts
    strided_array(4),  # x: (outer, input rows, inner, columns)
    strided_array(4),  # addend: like output, or with no columns
    strided_array(4),  # output: (outer, output rows, inner, columns)
)
def apply_banded_matrix(thread_context: Array, task_count: int, arguments: tuple) -> None:
    """Compute `output[outer, :, inner] = addend[outer, :, inner] + matrix @ x[outer, :, inner]`."""
    parallel_for(thread_context, task_count, _apply_banded_matrix_task, arguments)
