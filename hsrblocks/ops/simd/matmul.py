"""Matrix multiplication and transposition inside a kernel, on views with any row stride.

The dense convolution, bicubic and projection kernels are built on these.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from hsrblocks.ops.simd.jit import Array, inline, subroutine
from hsrblocks.ops.simd.vectors import (
    FLOAT_VECTOR,
    LANES,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_store,
    load,
    load_masked,
    prefetch,
    store,
    transpose_tile,
)

_INT64 = ir.IntType(64)
_FLOAT_BYTES = _INT64(4)
_, _, _CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
MAX_TILE_VECTORS = 4 if "+avx512f" in _CPU_FEATURES else 1  # the widest accumulator tile that fits in registers


class _Matrix(NamedTuple):
    """A 2D float32 view. The fields are ints in a kernel, and LLVM values during code generation."""

    address: Any
    row_count: Any
    column_count: Any
    row_stride_bytes: Any
    column_stride_bytes: Any


class _Operands(NamedTuple):
    """The operands of `out = addend + a @ b`."""

    a: _Matrix
    b: _Matrix
    addend: _Matrix
    out: _Matrix


def _make_microkernel(tile_rows: int, tile_vectors: int) -> Any:
    """Return an intrinsic `(operands, top, left)` that accumulates one output tile in registers.

    Row indices are clamped to the last row, and the last vector of each row is masked.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        operands, top, left = values
        a, b, addend, out = [
            _Matrix(*cgutils.unpack_tuple(builder, matrix)) for matrix in cgutils.unpack_tuple(builder, operands)
        ]
        columns = [builder.add(left, _INT64(LANES * vector_index)) for vector_index in range(tile_vectors)]
        lane_counts = [None] * (tile_vectors - 1) + [builder.sub(out.column_count, columns[-1])]

        def emit_address(matrix: _Matrix, row: ir.Value, column: ir.Value, column_stride: ir.Value) -> ir.Value:
            byte_offset = builder.add(builder.mul(row, matrix.row_stride_bytes), builder.mul(column, column_stride))
            base = builder.inttoptr(matrix.address, cgutils.voidptr_t)
            return builder.gep(base, [byte_offset], source_etype=ir.IntType(8))

        def emit_vector_pointer(matrix: _Matrix, row: ir.Value, column: ir.Value) -> ir.Value:
            return builder.bitcast(emit_address(matrix, row, column, _FLOAT_BYTES), FLOAT_VECTOR.as_pointer())

        def emit_clamped_row(matrix: _Matrix, row_offset: int) -> ir.Value:
            row = builder.add(top, _INT64(row_offset))
            last_row = builder.sub(matrix.row_count, _INT64(1))
            return builder.select(builder.icmp_signed("<", row, last_row), row, last_row)

        accumulators = [
            [cgutils.alloca_once_value(builder, FLOAT_VECTOR(None)) for _ in columns] for _ in range(tile_rows)
        ]
        tile_entries = [
            (row_offset, accumulator, column, lane_count)
            for row_offset in range(tile_rows)
            for accumulator, column, lane_count in zip(accumulators[row_offset], columns, lane_counts, strict=True)
        ]
        with builder.if_then(cgutils.is_not_null(builder, addend.column_count)):
            for row_offset, accumulator, column, lane_count in tile_entries:
                pointer = emit_vector_pointer(addend, emit_clamped_row(addend, row_offset), column)
                builder.store(emit_load(builder, pointer, lane_count), accumulator)
        with cgutils.for_range(builder, a.column_count) as loop:
            b_vectors = [
                emit_load(builder, emit_vector_pointer(b, loop.index, column), lane_count)
                for column, lane_count in zip(columns, lane_counts, strict=True)
            ]
            for row_offset in range(tile_rows):
                address = emit_address(a, emit_clamped_row(out, row_offset), loop.index, a.column_stride_bytes)
                pointer = builder.bitcast(address, ir.FloatType().as_pointer())
                a_vector = emit_broadcast(builder, builder.load(pointer, typ=ir.FloatType()))
                for accumulator, b_vector in zip(accumulators[row_offset], b_vectors, strict=True):
                    builder.store(emit_fma(builder, a_vector, b_vector, builder.load(accumulator)), accumulator)
        for row_offset, accumulator, column, lane_count in tile_entries:
            pointer = emit_vector_pointer(out, emit_clamped_row(out, row_offset), column)
            emit_store(builder, pointer, builder.load(accumulator), lane_count)

    return intrinsic(lambda _, operands, top, left: (types.void(operands, types.int64, types.int64), codegen))


def _make_panel_kernel(panel_vectors: int) -> Any:
    """Return a function `(operands, left)` that computes a panel: all rows of `panel_vectors` vectors of columns."""
    tile_vectors = min(panel_vectors, MAX_TILE_VECTORS)
    compute_6_rows = _make_microkernel(6, tile_vectors)
    compute_4_rows = _make_microkernel(4, tile_vectors)

    @inline
    def compute_panel(operands: _Operands, left: int) -> None:
        row_count = operands.out.row_count
        top = 0
        while top < row_count:
            remaining_rows = row_count - top
            if remaining_rows <= 4 or 6 < remaining_rows <= 8:
                compute_4_rows(operands, top, left)
                top += 4
            else:
                compute_6_rows(operands, top, left)
                top += 6

    return compute_panel


_compute_1_vector_panel = _make_panel_kernel(1)
_compute_2_vector_panel = _make_panel_kernel(2)
_compute_3_vector_panel = _make_panel_kernel(3)
_compute_4_vector_panel = _make_panel_kernel(4)


@subroutine
def _compute_panels(operands: _Operands) -> None:
    column_count = operands.out.column_count
    for left in range(0, column_count, MAX_TILE_VECTORS * LANES):
        if MAX_TILE_VECTORS == 1 or column_count - left <= LANES:
            _compute_1_vector_panel(operands, left)
        elif column_count - left <= 2 * LANES:
            _compute_2_vector_panel(operands, left)
        elif column_count - left <= 3 * LANES:
            _compute_3_vector_panel(operands, left)
        else:
            _compute_4_vector_panel(operands, left)


@inline
def _to_matrix(x: Array) -> _Matrix:
    return _Matrix(types.int64(x.ctypes.data), x.shape[0], x.shape[1], x.strides[0], x.strides[1])


@inline
def matmul(a: Array, b: Array, out: Array) -> None:
    """Compute `out = a @ b`. `a` may have any strides; the rows of `b` and `out` must be contiguous."""
    _compute_panels(_Operands(_to_matrix(a), _to_matrix(b), _to_matrix(out[:, :0]), _to_matrix(out)))


@inline
def matmul_add(a: Array, b: Array, addend: Array, out: Array) -> None:
    """Compute `out = addend + a @ b`. `addend` may be `out` itself, one row (broadcast) or have no columns (zero)."""
    _compute_panels(_Operands(_to_matrix(a), _to_matrix(b), _to_matrix(addend), _to_matrix(out)))


@subroutine
def transpose_matrix(source: Array, tile: Array, out: Array) -> None:
    """Compute `out = source.T` in the 16x16 workspace `tile`. The rows of `out` must be padded to whole vectors."""
    row_count, column_count = source.shape
    for top in range(0, row_count, LANES):
        for left in range(0, column_count, LANES):
            for row in range(min(LANES, row_count - top)):
                store(tile, (row,), load_masked(source, (top + row, left), column_count - left))
                prefetch(source, (top + row + LANES, left))  # more streams than the hardware prefetcher can track
            transpose_tile(tile, (0,))
            for column in range(min(LANES, column_count - left)):
                store(out, (left + column, top), load(tile, (column,)))
