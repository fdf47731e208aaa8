"""Sequential reference implementation of the scan. It is slow, and every other backend is tested against it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.ops.scan.inputs import ScanInputs

# (u, dt, A, B, C) -> (output without the skip term, last state), with the shapes of `ScanInputs`
Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _compute_recurrence(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    state = u.new_zeros(u.shape[0], *A.shape)
    outputs = []
    for u_t, dt_t, B_t, C_t in zip(u.unbind(1), dt.unbind(1), B.unbind(1), C.unbind(1), strict=True):
        state = (dt_t[..., None] * A).exp() * state + (dt_t * u_t)[..., None] * B_t[:, :, None]
        outputs.append((state * C_t[:, :, None]).sum(-1))
    return torch.stack(outputs, 1), state


def compute_scan(inputs: ScanInputs, recurrence: Recurrence = _compute_recurrence) -> tuple[Tensor, Tensor]:
    """Apply the order, bias, softplus and skip term around `recurrence`, which other PyTorch backends replace."""
    ordered = inputs.apply_order()
    dtype = inputs.state_dtype
    u = ordered.u.to(dtype)
    dt = ordered.delta.to(dtype) + ordered.bias.to(dtype)
    if inputs.softplus:
        dt = F.softplus(dt)
    output, last_state = recurrence(u, dt, ordered.A.to(dtype), ordered.B.to(dtype), ordered.C.to(dtype))
    output = output + ordered.D.to(dtype) * u
    return inputs.restore_order(output).to(inputs.u.dtype), last_state
