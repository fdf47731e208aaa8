"""ONNX translation of the scan operator: a single `Scan` node, regardless of the sequence length."""

from typing import Any

import torch
from onnxscript import FLOAT, graph, script
from onnxscript import opset18 as op

FloatTensor: Any = FLOAT[...]  # any rank

SWAP_BATCH_AND_LENGTH = [1, 0, 2, 3]
CHANNEL_AXIS = 3  # of (length, batch, groups, channels, state)
STATE_AXIS = 4


@script(default_opset=op)
def _compute_recurrence(
    initial_state: FloatTensor, A: FloatTensor, u: FloatTensor, dt: FloatTensor, B: FloatTensor, C: FloatTensor
) -> tuple[FloatTensor, FloatTensor]:
    """Scan `u`, `dt`, `B` and `C` along their first axis. Each slice must broadcast against the state."""

    @graph()
    def compute_step(
        state: FloatTensor, u_t: FloatTensor, dt_t: FloatTensor, B_t: FloatTensor, C_t: FloatTensor
    ) -> tuple[FloatTensor, FloatTensor]:
        next_state = op.Exp(dt_t * A) * state + dt_t * u_t * B_t
        return next_state, op.ReduceSum(next_state * C_t, [3], keepdims=0)

    last_state, output = op.Scan(initial_state, u, dt, B, C, body=compute_step, num_scan_inputs=4)
    return output, last_state


def _gather_steps(sequence: Any, indices: Any) -> Any:
    """Index the first axis of `sequence` (length, batch, groups, width) with `indices` (groups, length)."""
    indices = op.Unsqueeze(op.Transpose(indices, perm=[1, 0]), [1, 3])
    return op.GatherElements(sequence, op.Expand(indices, op.Shape(sequence)), axis=0)


def _prepare_sequence(sequence: Any, order: Any, broadcast_axis: int) -> Any:
    """Move the length axis first, apply `order`, and insert an axis of size 1 at `broadcast_axis`."""
    sequence = op.Transpose(sequence, perm=SWAP_BATCH_AND_LENGTH)
    if order is not None:
        sequence = _gather_steps(sequence, order)
    return op.Unsqueeze(sequence, [broadcast_axis])


def _translate_scan(
    u: Any,
    delta: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any,
    bias: Any,
    order: Any,
    softplus: bool,
    backend: str,
    record: bool,
) -> tuple[Any, Any, Any]:
    dt = op.Add(delta, bias)
    if softplus:
        dt = op.Softplus(dt)
    initial_state = op.ConstantOfShape(op.Concat(op.Shape(u, end=1), op.Shape(A), axis=0))
    output, last_state = _compute_recurrence(
        initial_state,
        A,
        _prepare_sequence(u, order, STATE_AXIS),
        _prepare_sequence(dt, order, STATE_AXIS),
        _prepare_sequence(B, order, CHANNEL_AXIS),
        _prepare_sequence(C, order, CHANNEL_AXIS),
    )
    if order is not None:
        _, inverse_order = op.TopK(order, op.Shape(order, start=1), largest=0)  # argsort inverts a permutation
        output = _gather_steps(output, inverse_order)
    output = op.Add(op.Transpose(output, perm=SWAP_BATCH_AND_LENGTH), op.Mul(u, D))
    empty_checkpoints = op.ConstantOfShape([0])
    return output, last_state, empty_checkpoints


TRANSLATIONS: dict[Any, Any] = {torch.ops.hsrblocks.selective_scan.default: _translate_scan}
