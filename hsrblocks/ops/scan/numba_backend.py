"""Launcher of the numba scan kernels. The kernels are imported on first use, because importing numba is slow."""

import numpy as np
import torch
from torch import Tensor

from hsrblocks.ops.scan.fused import Tiling, ceil_div, reduce_gradients
from hsrblocks.ops.scan.inputs import ScanInputs

TILING = Tiling(block_size=16, chunk_length=16)

# The kernels have fixed signatures, so an empty array replaces None.
_EMPTY_ORDER = np.empty((0, 0), np.int64)
_EMPTY_STATE = np.empty((0, 0, 0, 0), np.float32)


def run_forward(inputs: ScanInputs, record: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the last state and the checkpoints."""
    from hsrblocks.ops.scan.numba_kernels import scan_forward_kernel

    output, last_state, checkpoints = TILING.allocate_outputs(inputs, record, torch.float32)
    task_count, partition_count = _partition_work(inputs)
    operands = _prepare_operands(inputs)
    scan_forward_kernel(task_count, operands, inputs.softplus, partition_count, (output, last_state, checkpoints))
    return output.to(inputs.u.dtype), last_state, checkpoints


def run_backward(
    inputs: ScanInputs, checkpoints: Tensor, grad_output: Tensor, grad_last_state: Tensor | None
) -> tuple[Tensor, ...]:
    """Return the gradients of u, delta, B and C, and the packed gradients of A, D and the bias."""
    from hsrblocks.ops.scan.numba_kernels import scan_backward_kernel

    task_count, partition_count = _partition_work(inputs)
    batch_size, _, group_count, channel_count = grad_output.shape
    _, _, state_size = inputs.A.shape
    grad_u = inputs.allocate_sequence(grad_output.shape, torch.float32)
    grad_delta = inputs.allocate_sequence(grad_output.shape, torch.float32)
    grad_B = inputs.allocate_sequence((partition_count, *inputs.B.shape), torch.float32)
    grad_C = inputs.allocate_sequence((partition_count, *inputs.C.shape), torch.float32)
    grad_parameters = grad_output.new_empty(batch_size, group_count, channel_count, state_size + 2, dtype=torch.float32)
    gradients = (grad_u, grad_delta, grad_B, grad_C, grad_parameters)
    backward_inputs = (
        checkpoints,
        _prepare_sequence(grad_output, inputs),
        _EMPTY_STATE if grad_last_state is None else grad_last_state.contiguous(),
    )
    operands = _prepare_operands(inputs)
    scan_backward_kernel(task_count, operands, inputs.softplus, partition_count, backward_inputs, gradients)
    return reduce_gradients(inputs, *gradients)


def _partition_work(inputs: ScanInputs) -> tuple[int, int]:
    """Return the task count and the channel partition count. Channels are split only if threads would be idle."""
    batch_size, _, group_count, channel_count = inputs.u.shape
    sequence_count = batch_size * group_count
    threads_per_sequence = ceil_div(torch.get_num_threads(), max(sequence_count, 1))
    partition_count = min(threads_per_sequence, ceil_div(channel_count, TILING.block_size))
    return sequence_count * partition_count, partition_count


def _prepare_operands(inputs: ScanInputs) -> tuple[Tensor | np.ndarray, ...]:
    """Convert the operands to the kernels' `OPERAND_TYPES`."""
    return (
        _prepare_sequence(inputs.u, inputs),
        _prepare_sequence(inputs.delta, inputs),
        inputs.A.float().contiguous(),
        _prepare_sequence(inputs.B, inputs),
        _prepare_sequence(inputs.C, inputs),
        inputs.D.float().contiguous(),
        inputs.bias.float().contiguous(),
        _EMPTY_ORDER if inputs.order is None else inputs.order.contiguous(),
    )


def _prepare_sequence(sequence: Tensor, inputs: ScanInputs) -> Tensor:
    """Convert to float32 with stride 1 on the last axis or, if there is no order, on the length axis."""
    sequence = sequence.float()
    _, length_stride, _, channel_stride = sequence.stride()
    if channel_stride == 1 or (length_stride == 1 and inputs.order is None):
        return sequence
    return sequence.contiguous()
