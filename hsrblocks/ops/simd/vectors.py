"""A numba type for SIMD vectors of 16 float32 lanes, with arithmetic operators, loads and stores.

LLVM maps a vector to one AVX-512 register, two AVX2 registers or four NEON registers. numba's loop vectorizer is not
sufficient: it cannot keep values in registers across iterations, and it skips loops over arrays that may alias.

The `emit_*` functions generate LLVM IR at compile time. Kernels call the intrinsics.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)

_INT32 = ir.IntType(32)
_INT_VECTOR = ir.VectorType(_INT32, LANES)
_ALIGNMENT_BYTES = 4
_MANTISSA_BITS = 23


class VectorType(types.Type):
    """The numba type of a vector."""


VECTOR = VectorType("float32x16")
Vector = Any  # for annotations in kernels


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, FLOAT_VECTOR)


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, _INT_VECTOR([0] * LANES))


def _emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _emit_mask(builder: ir.IRBuilder, lane_count: ir.Value) -> ir.Value:
    """Emit a mask that selects the first `lane_count` lanes."""
    lane_indices = _INT_VECTOR(list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, emit_broadcast(builder, builder.trunc(lane_count, _INT32)))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return _emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, a, b, c)


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, lane_count: ir.Value | None = None) -> ir.Value:
    if lane_count is None:
        return builder.load(pointer, align=_ALIGNMENT_BYTES, typ=FLOAT_VECTOR)
    arguments = (pointer, _INT32(_ALIGNMENT_BYTES), _emit_mask(builder, lane_count), FLOAT_VECTOR(None))
    return _emit_call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOAT_VECTOR, *arguments)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value, lane_count: ir.Value | None = None) -> None:
    if lane_count is None:
        builder.store(vector, pointer, align=_ALIGNMENT_BYTES)
        return
    arguments = (vector, pointer, _INT32(_ALIGNMENT_BYTES), _emit_mask(builder, lane_count))
    _emit_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


def _emit_select_if_less(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, if_true: ir.Value, if_false: ir.Value
) -> ir.Value:
    """Emit `if_true` where `a < b`, and `if_false` elsewhere, including where `a` or `b` is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)


def _emit_shift_into_exponent(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Emit a left shift that moves the lowest bits of each lane into its exponent field."""
    shifted = builder.shl(builder.bitcast(vector, _INT_VECTOR), _INT_VECTOR([_MANTISSA_BITS] * LANES))
    return builder.bitcast(shifted, FLOAT_VECTOR)


def _make_elementwise_intrinsic(emit: Callable[..., ir.Value]) -> Any:
    """Wrap `emit(builder, *vectors)` as an intrinsic of up to four arguments. Scalars are broadcast to all lanes."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        vectors = []
        for value, value_type in zip(values, signature.args, strict=True):
            if value_type == VECTOR:
                vectors.append(value)
            elif isinstance(value_type, types.Number):
                vectors.append(emit_broadcast(builder, context.cast(builder, value, value_type, types.float32)))
        return emit(builder, *vectors)

    def resolve_signature(_: Any, a: Any, b: Any = None, c: Any = None, d: Any = None) -> Any:
        argument_types = [types.none if argument is None else argument for argument in (a, b, c, d)]
        return VECTOR(*argument_types), codegen

    return intrinsic(resolve_signature)


splat = _make_elementwise_intrinsic(lambda builder, vector: vector)
fma = _make_elementwise_intrinsic(emit_fma)
select_if_less = _make_elementwise_intrinsic(_emit_select_if_less)
shift_into_exponent = _make_elementwise_intrinsic(_emit_shift_into_exponent)


def _overload_operators(instruction: str, *operators: Callable) -> None:
    """Implement binary `operators` with the LLVM `instruction` where either operand is a vector."""
    apply_instruction = _make_elementwise_intrinsic(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))
    )
    for binary_operator in operators:
        overload(binary_operator, inline="never")(
            lambda a, b: (lambda a, b: apply_instruction(a, b)) if VECTOR in (a, b) else None
        )


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub, operator.isub)
_overload_operators("fmul", operator.mul, operator.imul)
_overload_operators("fdiv", operator.truediv)


def _emit_item_pointer(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    """Emit a vector pointer to `array[index]`, an intrinsic's first two arguments. Omitted trailing indices are 0."""
    array_type, index_types, *_ = signature.args
    array_value, index_value, *_ = values
    array = context.make_array(array_type)(context, builder, array_value)
    indices = [
        context.cast(builder, index, index_type, types.intp)
        for index, index_type in zip(cgutils.unpack_tuple(builder, index_value), index_types, strict=True)
    ]
    indices += [context.get_constant(types.intp, 0)] * (array_type.ndim - len(indices))
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, FLOAT_VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load 16 contiguous floats, starting at `array[index]`. There is no bounds check."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return emit_load(builder, _emit_item_pointer(context, builder, signature, values))

    return VECTOR(array, index), codegen


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` as 16 contiguous floats, starting at `array[index]`. There is no bounds check."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        *_, vector_value = values
        emit_store(builder, _emit_item_pointer(context, builder, signature, values), vector_value)

    return types.void(array, index, VECTOR), codegen


@intrinsic
def load_masked(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Load the first `lane_count` lanes from `array[index]`. The others are zero, and their memory is not accessed."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        *_, lane_count_value = values
        return emit_load(builder, _emit_item_pointer(context, builder, signature, values), lane_count_value)

    return VECTOR(array, index, types.int64), codegen


@intrinsic
def store_masked(_: Any, array: Any, index: Any, vector: Any, lane_count: Any) -> Any:
    """Store the first `lane_count` lanes of `vector`, starting at `array[index]`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        *_, vector_value, lane_count_value = values
        emit_store(builder, _emit_item_pointer(context, builder, signature, values), vector_value, lane_count_value)

    return types.void(array, index, VECTOR, types.int64), codegen


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` into the data cache for reading."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        is_write = _INT32(0)
        locality = _INT32(2)
        is_data_cache = _INT32(1)
        pointer = _emit_item_pointer(context, builder, signature, values)
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, is_write, locality, is_data_cache)

    return types.void(array, index), codegen


def _emit_load_tile(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> tuple[list, list]:
    """Emit loads of the contiguous 16x16 tile at `array[index]`. Return the row pointers and the row vectors."""
    tile_pointer = _emit_item_pointer(context, builder, signature, values)
    row_pointers = [builder.gep(tile_pointer, [_INT32(row)], source_etype=FLOAT_VECTOR) for row in range(LANES)]
    return row_pointers, [emit_load(builder, pointer) for pointer in row_pointers]


def _emit_deinterleave(builder: ir.IRBuilder, rows: list, parity: int) -> list:
    """Emit one vector for each pair of `rows`, with the pair's even (`parity=0`) or odd (`parity=1`) lanes."""
    lane_indices = _INT_VECTOR(list(range(parity, 2 * LANES, 2)))
    return [builder.shuffle_vector(a, b, lane_indices) for a, b in zip(rows[::2], rows[1::2], strict=True)]


@intrinsic
def transpose_tile(_: Any, array: Any, index: Any) -> Any:
    """Transpose the contiguous 16x16 tile at `array[index]` in place."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        row_pointers, rows = _emit_load_tile(context, builder, signature, values)
        for _ in range(4):  # log2(LANES) stages
            rows = _emit_deinterleave(builder, rows, parity=0) + _emit_deinterleave(builder, rows, parity=1)
        for row, pointer in zip(rows, row_pointers, strict=True):
            emit_store(builder, pointer, row)

    return types.void(array, index), codegen


@intrinsic
def sum_rows(_: Any, array: Any, index: Any) -> Any:
    """Return a vector whose lane i is the sum of row i of the contiguous 16x16 tile at `array[index]`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        _, rows = _emit_load_tile(context, builder, signature, values)
        while len(rows) > 1:
            even_lanes = _emit_deinterleave(builder, rows, parity=0)
            odd_lanes = _emit_deinterleave(builder, rows, parity=1)
            rows = list(map(builder.fadd, even_lanes, odd_lanes))
        return rows[0]

    return VECTOR(array, index), codegen
