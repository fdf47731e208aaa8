"""fvcore handlers that count the MACs of traced operators. This module imports fvcore, so import it lazily."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # fvcore calls the deprecated torch.jit.script on import
    from fvcore.nn import FlopCountAnalysis, jit_handles
    from fvcore.nn.jit_handles import get_shape

TracedValues = list[Any]  # an operator's inputs or outputs in the traced graph
Handler = Callable[[TracedValues, TracedValues], Any]

SCAN_MACS_PER_STATE_UPDATE = 9  # per step, channel and state, following the Mamba authors' convention

_POINTWISE_OPERATORS = """
    abs add addcdiv addcmul atan atan2 ceil celu cos div elu erf exp exp2 expm1 gelu glu hardsigmoid hardswish
    leaky_relu lerp log log1p log2 log_sigmoid mish mul neg outer pow prelu reciprocal remainder round rsqrt rsub selu
    sigmoid silu sin softplus sqrt square sub tanh
"""
_REDUCTION_OPERATORS = """
    adaptive_avg_pool1d adaptive_avg_pool2d avg_pool2d cumprod cumsum linalg_vector_norm log_softmax logsumexp mean norm
    prod softmax std sum var
"""
# These only move, compare or create values. fvcore already ignores others of this kind.
_ZERO_COST_OPERATORS = """
    __or__ adaptive_max_pool2d alias all amax amin any argmax argmin argsort as_strided bitwise_and bitwise_or
    broadcast_tensors broadcast_to channel_shuffle clamp_max clamp_min clone diagonal dropout empty_like expand_as eye
    feature_dropout fill flip hardtanh im2col index_put index_select isfinite isnan le lift_fresh linspace logical_and
    logical_not logical_or lt masked_fill masked_select max_pool2d maximum meshgrid min minimum movedim mT nan_to_num ne
    new_empty_strided new_ones numel numpy_T ones_like pad pixel_shuffle pixel_unshuffle reflection_pad2d relu6 repeat
    repeat_interleave replication_pad2d reshape_as resolve_conj resolve_neg rot90 scalar_tensor scatter sign sort
    swapaxes tensor_split tile topk tril triu unflatten unfold upsample_nearest2d view_as where zero
"""


def _count_float_elements(value: Any) -> int:
    """Return the element count of a floating-point tensor, or 0: arithmetic on sizes and indices is not counted."""
    if value.isCompleteTensor() and value.type().dtype().is_floating_point:
        return math.prod(get_shape(value))
    return 0


def _make_per_output_handler(macs_per_element: int) -> Handler:
    return lambda inputs, outputs: macs_per_element * _count_float_elements(outputs[0])


def _make_per_input_handler(input_index: int) -> Handler:
    return lambda inputs, outputs: _count_float_elements(inputs[input_index])


def _make_matmul_handler(left_operand_index: int) -> Handler:
    """Count from the output shape, because fvcore's handler ignores broadcasting of the left operand."""
    return lambda inputs, outputs: _count_float_elements(outputs[0]) * get_shape(inputs[left_operand_index])[-1]


def _count_conv_macs(inputs: TracedValues, outputs: TracedValues) -> int:
    return jit_handles.conv_flop_jit(inputs, outputs).total()


def _count_padded_conv_macs(inputs: TracedValues, outputs: TracedValues) -> int:
    """Count a convolution whose padding is a string, such as `"same"`."""
    _input, weight, *_ = inputs
    _out_channels, *filter_shape = get_shape(weight)
    return _count_float_elements(outputs[0]) * math.prod(filter_shape)


def _count_einsum_macs(inputs: TracedValues, outputs: TracedValues) -> int:
    """Count one or two operands exactly. For more, fvcore finds a contraction order, but rounds to four digits."""
    equation, operand_list, *_ = inputs
    input_subscripts, _, _ = equation.toIValue().replace(" ", "").partition("->")
    terms = input_subscripts.split(",")
    if len(terms) > 2 or "..." in input_subscripts:
        return jit_handles.einsum_flop_jit(inputs, outputs)
    sizes = [size for operand in operand_list.node().inputs() for size in get_shape(operand)]
    # Sorting makes the larger size of a broadcast axis overwrite the smaller.
    size_by_subscript = dict(sorted(zip("".join(terms), sizes, strict=True)))
    return math.prod(size_by_subscript.values())


def _count_attention_macs(inputs: TracedValues, outputs: TracedValues) -> int:
    query, key, *_ = inputs
    key_length = get_shape(key)[-2]
    return (_count_float_elements(query) + _count_float_elements(outputs[0])) * key_length


def _count_scan_macs(inputs: TracedValues, outputs: TracedValues) -> int:
    u, _delta, A, *_ = inputs
    state_size = get_shape(A)[-1]
    return _count_float_elements(u) * (SCAN_MACS_PER_STATE_UPDATE * state_size + 1)  # the 1 is for D * u


def _count_eigh_macs(inputs: TracedValues, outputs: TracedValues) -> int:
    """Estimate 4.5 n^3 for an n x n matrix."""
    matrix = inputs[0]
    return 9 * _count_float_elements(matrix) * get_shape(matrix)[-1] // 2


def _count_qr_macs(inputs: TracedValues, outputs: TracedValues) -> int:
    """Estimate 2 m n^2 for an m x n matrix with m >= n."""
    matrix = inputs[0]
    *_, row_count, column_count = get_shape(matrix)
    return 2 * _count_float_elements(matrix) * min(row_count, column_count)


# Each inner key is a whitespace-separated list of operator names.
_HANDLERS_BY_KIND: dict[str, dict[str, Handler]] = {
    "convolution": {
        "_convolution": _count_conv_macs,
        "_convolution_mode": _count_padded_conv_macs,
    },
    "linear": {
        "linear": _make_matmul_handler(left_operand_index=0),
        "addmm": _make_matmul_handler(left_operand_index=1),
    },
    "product": {
        "matmul mm bmm mv dot": _make_matmul_handler(left_operand_index=0),
        "baddbmm": _make_matmul_handler(left_operand_index=1),
        "einsum": _count_einsum_macs,
        "scaled_dot_product_attention": _count_attention_macs,
    },
    "scan": {"hsrblocks::selective_scan": _count_scan_macs},
    "norm": {
        "batch_norm": jit_handles.batchnorm_flop_jit,
        "layer_norm group_norm": jit_handles.norm_flop_counter(affine_arg_index=2),
        "instance_norm": jit_handles.norm_flop_counter(affine_arg_index=1),
        "rms_norm": _make_per_output_handler(macs_per_element=3),
    },
    "resampling": {
        "upsample_bicubic2d": _make_per_output_handler(macs_per_element=16),
        "upsample_bilinear2d grid_sampler": _make_per_output_handler(macs_per_element=4),
    },
    "eigenvectors": {
        "linalg_eigh": _count_eigh_macs,
        "linalg_qr": _count_qr_macs,
    },
    "elementwise": {
        _POINTWISE_OPERATORS: _make_per_output_handler(macs_per_element=1),
        _REDUCTION_OPERATORS: _make_per_input_handler(input_index=0),
        "index_add scatter_add": _make_per_input_handler(input_index=3),  # the source tensor
    },
}


def create_analysis(module: Any, inputs: tuple, extra_handlers: dict[str, Handler | None]) -> FlopCountAnalysis:
    """Create an fvcore analysis that groups MACs by kind. Operators in `extra_handlers` keep their own names."""
    handlers: dict[str, Handler | None] = dict.fromkeys(_expand_operator_names(_ZERO_COST_OPERATORS))
    for kind, kind_handlers in _HANDLERS_BY_KIND.items():
        for names, handler in kind_handlers.items():
            handlers |= dict.fromkeys(_expand_operator_names(names), _label_handler(handler, kind))
    analysis = FlopCountAnalysis(module, inputs).set_op_handle(**handlers).set_op_handle(**extra_handlers)
    return analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).tracer_warnings("none")


def _expand_operator_names(names: str) -> list[str]:
    """Return the qualified name of each operator in `names`, and that of its in-place variant."""
    qualified_names = [name if "::" in name else f"aten::{name}" for name in names.split()]
    return [name + suffix for name in qualified_names for suffix in ("", "_")]


def _label_handler(handler: Handler, kind: str) -> Handler:
    return lambda inputs, outputs: Counter({kind: int(handler(inputs, outputs))})
