"""Code shared by the fused backends, numba and Triton: output buffers, autograd and the custom operators.

A fused backend is a module with `TILING`, `run_forward` and `run_backward`. If `record` is true, its forward pass saves
a checkpoint of the state before each chunk of steps, from which its backward pass recomputes the other states.
The kernels compute only the first reverse-mode derivative. The chunked backend computes all others.

The gradients of A, D and the bias are packed along the last axis of `grad_parameters`, (groups, channels, state + 2).
"""

import functools
import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hsrblocks.errors import UnavailableError
from hsrblocks.ops.scan import chunked
from hsrblocks.ops.scan.derivatives import compute_differentiable_gradients
from hsrblocks.ops.scan.inputs import ScanInputs
from hsrblocks.ops.torch_private import (
    is_batched_or_dual,
    is_differentiating_functionally,
    is_eager,
    is_forward_ad_active,
)

MIN_PADDED_STATE_SIZE = 16

_BACKEND_MODULES = {"numba": "hsrblocks.ops.scan.numba_backend", "triton": "hsrblocks.ops.scan.triton_backend"}

# Exported programs store the operators' names and schemas, so these must not change.
_COMMON_ARGUMENTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor D, Tensor bias, Tensor? order, bool softplus, "
    "str backend"
)
_FORWARD_SCHEMA = f"({_COMMON_ARGUMENTS}, bool record) -> (Tensor, Tensor, Tensor)"
_BACKWARD_SCHEMA = (
    f"({_COMMON_ARGUMENTS}, Tensor checkpoints, Tensor dy, Tensor? d_last) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def pad_state_size(state_size: int) -> int:
    """Round `state_size` up to a power of two, and to at least `MIN_PADDED_STATE_SIZE`."""
    return max(1 << (int(state_size) - 1).bit_length(), MIN_PADDED_STATE_SIZE)


@dataclass(frozen=True)
class Tiling:
    """A kernel processes `block_size` channels at a time, and saves a checkpoint every `chunk_length` steps."""

    block_size: int
    chunk_length: int

    def allocate_outputs(
        self, inputs: ScanInputs, record: bool, output_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Allocate the output, the last state and the checkpoints, which are empty unless `record` is true."""
        u = inputs.u
        batch_size, length, group_count, channel_count = u.shape
        _, _, state_size = inputs.A.shape
        chunk_count = ceil_div(length, self.chunk_length) if record else 0
        block_count = ceil_div(channel_count, self.block_size)
        tile_size = self.block_size * pad_state_size(state_size)
        output = inputs.allocate_sequence(u.shape, output_dtype or u.dtype)
        last_state = u.new_empty(batch_size, group_count, channel_count, state_size, dtype=torch.float32)
        checkpoints = u.new_empty(batch_size, group_count, chunk_count, block_count, tile_size, dtype=torch.float32)
        return output, last_state, checkpoints


def reduce_gradients(
    inputs: ScanInputs, grad_u: Tensor, grad_delta: Tensor, grad_B: Tensor, grad_C: Tensor, grad_parameters: Tensor
) -> tuple[Tensor, ...]:
    """Finalize the gradients that a backward kernel wrote.

    `grad_B`, `grad_C` and `grad_parameters` contain partial sums, which are summed over their first axis. The gradients
    of the four sequences are cast to the dtypes of their operands.
    """
    return (
        grad_u.to(inputs.u.dtype),
        grad_delta.to(inputs.delta.dtype),
        _reduce_partial_sums(inputs, grad_B).to(inputs.B.dtype),
        _reduce_partial_sums(inputs, grad_C).to(inputs.C.dtype),
        grad_parameters.sum(0),
    )


def _reduce_partial_sums(inputs: ScanInputs, partial_sums: Tensor) -> Tensor:
    partition_count, *shape = partial_sums.shape
    if partition_count == 1:
        return partial_sums[0]
    return torch.sum(partial_sums, 0, out=inputs.allocate_sequence(shape, partial_sums.dtype))


def compute_scan(backend: str, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Run the scan on a fused backend. Eager calls bypass the dispatcher, which costs more than a small scan."""
    u, delta, A, B, C, D, bias, _, _ = inputs
    record = torch.is_grad_enabled() and any(operand.requires_grad for operand in (u, delta, A, B, C, D, bias))
    if not is_eager(u) or u.is_meta:
        if is_differentiating_functionally():
            return chunked.compute_scan(inputs)
        output, last_state, _ = _forward_op(*inputs, backend, record)
    elif record:
        output, last_state, _ = _ScanFunction.apply(*inputs, backend, record)
    else:
        output, last_state, _ = _import_backend(backend).run_forward(inputs, record)
    return output, last_state


@functools.cache
def _import_backend(backend: str) -> ModuleType:
    return importlib.import_module(_BACKEND_MODULES[backend])


def _run_forward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, order: Tensor | None,
    softplus: bool, backend: str, record: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = ScanInputs(u, delta, A, B, C, D, bias, order, softplus)
    return _import_backend(backend).run_forward(inputs, record)


def _run_forward_op(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    # An exported program calls the operator directly, and PyTorch would drop the tangents without an error.
    if is_forward_ad_active():
        raise UnavailableError(
            "hsrblocks::selective_scan does not support forward-mode differentiation; "
            "differentiate the original module, or export it inside scan_backend('chunked')"
        )
    return _run_forward(*arguments)


def _allocate_fake_outputs(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, order: Tensor | None,
    softplus: bool, backend: str, record: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = ScanInputs(u, delta, A, B, C, D, bias, order, softplus)
    return _import_backend(backend).TILING.allocate_outputs(inputs, record)


def _run_backward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, order: Tensor | None,
    softplus: bool, backend: str, checkpoints: Tensor, grad_output: Tensor, grad_last_state: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    inputs = ScanInputs(u, delta, A, B, C, D, bias, order, softplus)
    module = _import_backend(backend)
    _, _, chunk_count, _, _ = checkpoints.shape
    if chunk_count == 0:  # a program that was exported under no_grad saves no checkpoints, but can still be trained
        _, _, checkpoints = module.run_forward(inputs, record=True)
    return module.run_backward(inputs, checkpoints, grad_output, grad_last_state)


def _allocate_fake_gradients(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, order: Tensor | None,
    softplus: bool, backend: str, checkpoints: Tensor, grad_output: Tensor, grad_last_state: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    inputs = ScanInputs(u, delta, A, B, C, D, bias, order, softplus)
    group_count, channel_count, state_size = A.shape
    sequence_gradients = [inputs.allocate_sequence(sequence.shape, sequence.dtype) for sequence in (u, delta, B, C)]
    grad_parameters = A.new_empty(group_count, channel_count, state_size + 2, dtype=torch.float32)
    return *sequence_gradients, grad_parameters


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    u, delta, A, B, C, D, bias, order, softplus, backend, _ = inputs
    _, _, checkpoints = output
    ctx.save_for_backward(u, delta, A, B, C, D, bias, order, checkpoints)
    ctx.softplus = softplus
    ctx.backend = backend
    ctx.mark_non_differentiable(checkpoints)
    ctx.set_materialize_grads(False)


def _compute_gradients(
    ctx: Any, grad_output: Tensor | None, grad_last_state: Tensor | None, _grad_checkpoints: None
) -> tuple[Tensor | None, ...]:
    u, delta, A, B, C, D, bias, order, checkpoints = ctx.saved_tensors
    if grad_output is None:
        grad_output = torch.zeros_like(u)
    if (
        torch.is_grad_enabled()  # create_graph=True
        or is_batched_or_dual(grad_output)
        or (grad_last_state is not None and is_batched_or_dual(grad_last_state))
    ):
        inputs = ScanInputs(u, delta, A, B, C, D, bias, order, ctx.softplus)
        gradients = compute_differentiable_gradients(inputs, ctx.needs_input_grad, grad_output, grad_last_state)
        return *gradients, None, None
    run_backward = _run_backward if is_eager(grad_output) and not grad_output.is_meta else _backward_op
    grad_u, grad_delta, grad_B, grad_C, grad_parameters = run_backward(
        u, delta, A, B, C, D, bias, order, ctx.softplus, ctx.backend, checkpoints, grad_output, grad_last_state
    )
    _, _, state_size = A.shape
    grad_A = grad_parameters[..., :state_size]
    grad_D = grad_parameters[..., state_size]
    grad_bias = grad_parameters[..., state_size + 1]
    # order, softplus, backend and record have no gradient.
    return grad_u, grad_delta, grad_A, grad_B, grad_C, grad_D, grad_bias, None, None, None, None


class _ScanFunction(torch.autograd.Function):
    """Eager equivalent of `_forward_op`, with the same arguments."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _run_forward(*inputs)
        _setup_context(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        return _compute_gradients(ctx, *grad_outputs)


_forward_op = torch.library.custom_op(
    "hsrblocks::selective_scan", _run_forward_op, mutates_args=(), schema=_FORWARD_SCHEMA
)
_forward_op.register_fake(_allocate_fake_outputs)
_forward_op.register_autograd(_compute_gradients, setup_context=_setup_context)

_backward_op = torch.library.custom_op(
    "hsrblocks::selective_scan_backward", _run_backward, mutates_args=(), schema=_BACKWARD_SCHEMA
)
_backward_op.register_fake(_allocate_fake_gradients)
