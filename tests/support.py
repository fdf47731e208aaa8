"""Helpers shared by several test modules."""

import torch

from hsrblocks.ops import selective_scan


def compute_relative_error(actual, expected):
    """Return the L2 norm of the difference divided by the L2 norm of `expected`, computed in float64."""
    actual = actual.detach().cpu().double()
    expected = expected.detach().cpu().double()
    assert actual.shape == expected.shape, f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-12)).item()


def make_scan_operands(batch, dim, length, state=16, groups=1):
    """Return seeded random keyword arguments for `selective_scan`, with a negative A and small step sizes."""
    generator = torch.Generator().manual_seed(dim * length + state)
    return {
        "u": torch.randn(batch, dim, length, generator=generator),
        "delta": torch.randn(batch, dim, length, generator=generator) - 2,
        "z": torch.randn(batch, dim, length, generator=generator),
        "D": torch.randn(dim, generator=generator),
        "delta_bias": torch.randn(dim, generator=generator),
        "B": torch.randn(batch, groups, state, length, generator=generator),
        "C": torch.randn(batch, groups, state, length, generator=generator),
        "A": -torch.randn(dim, state, generator=generator).exp(),
    }


def run_scan_with_gradients(operands, backend, delta_softplus=True):
    """Return a dictionary with the scan's `output`, its `last_state`, and `grad_<name>` for each operand."""
    leaves = {name: operand.detach().requires_grad_() for name, operand in operands.items()}
    output, last_state = selective_scan(
        **leaves, delta_softplus=delta_softplus, return_last_state=True, backend=backend
    )
    grad_outputs = [_make_grad_output(output), _make_grad_output(last_state)]
    gradients = torch.autograd.grad([output, last_state], list(leaves.values()), grad_outputs)
    named_gradients = {f"grad_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"output": output, "last_state": last_state, **named_gradients}


def _make_grad_output(output):
    """Return a non-constant gradient that is the same on every device, up to rounding."""
    return torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)


def assert_scans_agree(operands, backend, delta_softplus=True, tolerance=1e-4):
    """Assert that the output, the last state and every gradient of `backend` match the float64 reference."""
    float64_operands = {name: operand.cpu().double() for name, operand in operands.items()}
    expected = run_scan_with_gradients(float64_operands, "reference", delta_softplus)
    actual = run_scan_with_gradients(operands, backend, delta_softplus)
    for name in expected:
        error = compute_relative_error(actual[name], expected[name])
        assert error < tolerance, f"{name}: expected a relative error below {tolerance:.1e}, got {error:.1e}"
