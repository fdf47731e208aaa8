"""The public `selective_scan`, with the signature and tensor layout of mamba-ssm."""

import math

import torch.nn.functional as F
from torch import Tensor

from hsrblocks.errors import InputError, ShapeError
from hsrblocks.ops.scan.backends import run_scan
from hsrblocks.ops.scan.inputs import ScanInputs


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute Mamba's selective scan on any device, as a drop-in replacement for mamba-ssm's `selective_scan_fn`.

    Starting from a zero state, each channel computes:

        dt        = softplus(delta[t] + delta_bias)
        state     = exp(dt * A) * state + dt * u[t] * B[t]
        output[t] = (sum(state * C[t]) + D * u[t]) * silu(z[t])

    Args:
        u: Input sequence, (batch, dim, length).
        delta: Step sizes before the bias and softplus, (batch, dim, length).
        A: Diagonal state matrix of each channel, (dim, state). Must be real.
        B: Input matrix: (batch, state, length), (batch, groups, state, length), or (dim, state) if it is constant
            over time. `groups` must divide `dim`.
        C: Output matrix, in any of the shapes that `B` accepts.
        D: Weights of the skip connection, (dim,). `None` omits the skip connection.
        z: Gate, (batch, dim, length). `None` omits the gate.
        delta_bias: Bias added to `delta`, (dim,).
        delta_softplus: Whether to apply softplus to `delta` after the bias.
        return_last_state: Whether to also return the state after the last step.
        backend: `"numba"`, `"triton"`, `"chunked"`, `"mamba_ssm"`, `"mambapy"` or `"reference"`. Defaults to the
            backend set by `scan_backend`, or else the fastest one that supports the input.

    Returns:
        The output, with the shape and dtype of `u`. With `return_last_state`, a tuple of the output and the last
            state, (batch, dim, state), in float32 or wider.

    Raises:
        InputError: If an operand is not a real floating-point tensor on the device of `u`, or `backend` is unknown.
        ShapeError: If an operand has an invalid shape.
        UnavailableError: If the requested backend is not installed or does not support the input.

    Examples:
        With `A = 0` and all other operands 1, the scan is a cumulative sum:

        >>> import torch
        >>> from hsrblocks.ops import selective_scan
        >>> u = torch.tensor([[[1.0, 2.0, 3.0]]])
        >>> ones = torch.ones(1, 1, 3)
        >>> selective_scan(u, delta=ones, A=torch.zeros(1, 1), B=ones, C=ones)
        tensor([[[1., 3., 6.]]])
    """
    _validate_operands(u, A, B, C, delta=delta, z=z, D=D, delta_bias=delta_bias)
    batch_size, dim, length = u.shape
    B = _add_group_axis(B, batch_size, length)
    C = _add_group_axis(C, batch_size, length)
    group_count = B.shape[1]
    if C.shape[1] != group_count:
        group_count = math.lcm(B.shape[1], C.shape[1])
        B = _repeat_groups(B, group_count)
        C = _repeat_groups(C, group_count)
    grouped_shape = (group_count, dim // group_count)
    inputs = ScanInputs(
        u=u.unflatten(1, grouped_shape).permute(0, 3, 1, 2),
        delta=delta.unflatten(1, grouped_shape).permute(0, 3, 1, 2),
        A=A.unflatten(0, grouped_shape),
        B=B.permute(0, 3, 1, 2),
        C=C.permute(0, 3, 1, 2),
        D=A.new_zeros(grouped_shape) if D is None else D.unflatten(0, grouped_shape),
        bias=A.new_zeros(grouped_shape) if delta_bias is None else delta_bias.unflatten(0, grouped_shape),
        order=None,
        softplus=bool(delta_softplus),
    )
    output, last_state = run_scan(inputs, backend)
    output = output.permute(0, 2, 3, 1).flatten(1, 2).contiguous()
    if z is not None:
        output = (output * F.silu(z)).to(output.dtype)
    return (output, last_state.flatten(1, 2)) if return_last_state else output


def _add_group_axis(matrix: Tensor, batch_size: int, length: int) -> Tensor:
    """View B or C as (batch, groups, state, length). A constant matrix has one group per channel."""
    if matrix.ndim == 2:
        return matrix[None, :, :, None].expand(batch_size, -1, -1, length)
    if matrix.ndim == 3:
        return matrix[:, None]
    return matrix


def _repeat_groups(matrix: Tensor, group_count: int) -> Tensor:
    repeat_count = group_count // matrix.shape[1]
    return matrix if repeat_count == 1 else matrix.repeat_interleave(repeat_count, 1)


def _validate_operands(u: Tensor, A: Tensor, B: Tensor, C: Tensor, **other_operands: Tensor | None) -> None:
    operands = {"u": u, "A": A, "B": B, "C": C}
    operands |= {name: operand for name, operand in other_operands.items() if operand is not None}
    for name, operand in operands.items():
        if not isinstance(operand, Tensor) or not operand.is_floating_point():
            actual = operand.dtype if isinstance(operand, Tensor) else type(operand).__name__
            raise InputError(f"selective_scan expects {name} to be a real floating-point tensor, got {actual}")
        if operand.device != u.device:
            raise InputError(f"selective_scan expects {name} on the device of u ({u.device}), got {operand.device}")
    if u.ndim != 3 or A.ndim != 2 or min(u.shape[1], u.shape[2], A.shape[1]) < 1:
        raise ShapeError(
            "selective_scan expects u of shape (batch, dim, length) and A of shape (dim, state), "
            f"with dim, length and state at least 1, got {tuple(u.shape)} and {tuple(A.shape)}"
        )
    batch_size, dim, length = u.shape
    state_size = A.shape[1]
    expected_shapes: list[tuple[int, ...]]
    for name, operand in operands.items():
        shape = tuple(operand.shape)
        if name in ("B", "C"):
            has_valid_groups = operand.ndim == 4 and shape[1] > 0 and dim % shape[1] == 0
            group_count = shape[1] if has_valid_groups else 1
            expected_shapes = [
                (batch_size, state_size, length),
                (batch_size, group_count, state_size, length),
                (dim, state_size),
            ]
        elif name == "A":
            expected_shapes = [(dim, state_size)]
        elif name in ("D", "delta_bias"):
            expected_shapes = [(dim,)]
        else:
            expected_shapes = [(batch_size, dim, length)]
        if shape not in expected_shapes:
            expected = " or ".join(map(str, expected_shapes))
            hint = f"; groups must divide dim = {dim}" if operand.ndim == 4 else ""
            raise ShapeError(f"selective_scan expects {name} of shape {expected}, got {shape}{hint}")
