"""Launcher of the Triton scan kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from hsrblocks.ops.scan.fused import Tiling, ceil_div, pad_state_size, reduce_gradients
from hsrblocks.ops.scan.inputs import ScanInputs
from hsrblocks.ops.scan.triton_helpers import KernelConfig
from hsrblocks.ops.scan.triton_kernels import scan_backward_kernel, scan_forward_kernel, scan_summary_kernel

TILING = Tiling(block_size=8, chunk_length=6)
TARGET_PROGRAM_COUNT = 2048  # saturates a large GPU; constant, so that results do not depend on the GPU model
MIN_SEGMENT_LENGTH = 32
STATE_ELEMENTS_PER_WARP = 16


class _KernelLauncher:
    """The operands in the kernels' memory layout, and the launch grid and configuration of one scan."""

    def __init__(self, inputs: ScanInputs) -> None:
        u, delta, A, B, C, D, bias, order, softplus = inputs
        batch_size, length, group_count, channel_count = u.shape
        _, _, state_size = A.shape
        is_length_last = inputs.is_length_last
        self.inputs = inputs

        is_u_shared = not is_length_last and u.stride(2) == 0
        if is_u_shared:
            u = u[:, :, :1]
        # B and C are often the two halves of one projection, which the kernels read without a copy.
        bc_stride = B.stride(2)
        supported_strides = (length * group_count * bc_stride, group_count * bc_stride, bc_stride, 1)
        if is_length_last or not B.stride() == C.stride() == supported_strides:
            B = self.make_contiguous(B)
            C = self.make_contiguous(C)
            bc_stride = state_size
        self.operands = (
            self.make_contiguous(u),
            self.make_contiguous(delta),
            A.contiguous(),
            B,
            C,
            D.contiguous(),
            bias.contiguous(),
            None if order is None else order.contiguous(),
        )
        self.config = KernelConfig(
            block_size=TILING.block_size,
            chunk_length=TILING.chunk_length,
            state_size=state_size,
            padded_state_size=pad_state_size(state_size),
            is_length_last=is_length_last,
            is_u_shared=is_u_shared,
            bc_stride=bc_stride,
            softplus=softplus,
            use_int64_offsets=length * group_count * max(channel_count, bc_stride) >= 2**31,
        )

        self.block_count = ceil_div(channel_count, TILING.block_size)
        programs_per_segment = batch_size * group_count * self.block_count
        max_segment_count = min(
            TARGET_PROGRAM_COUNT // max(programs_per_segment, 1),
            length // MIN_SEGMENT_LENGTH,
            2 * math.isqrt(length),  # each segment reads the summaries of all previous segments
        )
        self.segment_count = max(max_segment_count, 1)
        self.program_count = programs_per_segment * self.segment_count
        self.sizes = (length, group_count, channel_count, self.segment_count)

    def make_contiguous(self, sequence: Tensor) -> Tensor:
        """Return `sequence` (batch, length, groups, width), contiguous in the memory layout of the operands."""
        if not self.inputs.is_length_last:
            return sequence.contiguous()
        if sequence.permute(0, 2, 3, 1).is_contiguous():
            return sequence
        return self.inputs.allocate_sequence(sequence.shape, sequence.dtype).copy_(sequence)

    def launch_kernel(self, kernel: Any, *buffers: Tensor | None) -> None:
        """Launch `kernel` with the operands, `buffers` and the sizes, in that order."""
        warp_count = self.config.padded_state_size // STATE_ELEMENTS_PER_WARP
        with torch.cuda.device_of(self.inputs.u):
            kernel[(self.program_count,)](*self.operands, *buffers, *self.sizes, self.config, num_warps=warp_count)

    def compute_summaries(self, grad_output: Tensor | None = None) -> Tensor:
        """Compute the segment summaries of the forward pass or, given `grad_output`, of the backward pass."""
        if self.segment_count == 1:
            return self.inputs.u.new_empty(1, dtype=torch.float32)  # never read
        tile_size = self.config.block_size * self.config.padded_state_size
        summaries = self.inputs.u.new_empty(2 * self.program_count * tile_size, dtype=torch.float32)
        self.launch_kernel(scan_summary_kernel, grad_output, summaries)
        return summaries


def run_forward(inputs: ScanInputs, record: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the last state and the checkpoints."""
    launcher = _KernelLauncher(inputs)
    output, last_state, checkpoints = TILING.allocate_outputs(inputs, record)
    summaries = launcher.compute_summaries()
    launcher.launch_kernel(scan_forward_kernel, summaries, output, last_state, checkpoints if record else None)
    return output, last_state, checkpoints


def run_backward(
    inputs: ScanInputs, checkpoints: Tensor, grad_output: Tensor, grad_last_state: Tensor | None
) -> tuple[Tensor, ...]:
    """Return the gradients of u, delta, B and C, and the packed gradients of A, D and the bias."""
    launcher = _KernelLauncher(inputs)
    batch_size, _, group_count, channel_count = grad_output.shape
    _, _, state_size = inputs.A.shape
    grad_output = launcher.make_contiguous(grad_output)
    if grad_last_state is not None:
        grad_last_state = grad_last_state.contiguous()
    grad_u = inputs.allocate_sequence(inputs.u.shape, inputs.u.dtype)
    grad_delta = inputs.allocate_sequence(inputs.delta.shape, inputs.delta.dtype)
    grad_B = inputs.allocate_sequence((launcher.block_count, *inputs.B.shape), torch.float32)
    grad_C = inputs.allocate_sequence((launcher.block_count, *inputs.C.shape), torch.float32)
    grad_parameters = grad_output.new_empty(
        batch_size * launcher.segment_count, group_count, channel_count, state_size + 2, dtype=torch.float32
    )
    gradients = (grad_u, grad_delta, grad_B, grad_C, grad_parameters)
    summaries = launcher.compute_summaries(grad_output)
    launcher.launch_kernel(scan_backward_kernel, summaries, checkpoints, grad_output, grad_last_state, *gradients)
    return reduce_gradients(inputs, *gradients)
