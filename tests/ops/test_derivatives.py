"""Forward-mode, second and batched derivatives through the custom kernels, against float64 finite differences."""

import copy

import pytest
import torch
from torch.autograd import forward_ad, functional

from hsrblocks import StripeVSSM, create_model
from hsrblocks.blocks.layers import create_conv, to_channels_last
from hsrblocks.errors import UnavailableError
from hsrblocks.ops import fast_paths, selective_scan
from hsrblocks.ops.bicubic import upsample_and_convolve, upsample_bicubic
from hsrblocks.ops.projection import add_projected_residual
from hsrblocks.ops.scan import chunked
from hsrblocks.ops.wavelet import create_wavelet
from tests.support import compute_relative_error, make_scan_operands

STEP_SIZE = 1e-6
TOLERANCE = 1e-4


def apply_haar(_, x):
    haar = create_wavelet("haar")
    low, high = haar.decompose(x)
    return haar.reconstruct(low.sin(), high)


def apply_projection(_, x):
    image = to_channels_last(x.new_zeros(x.shape))
    add_projected_residual(image, x.new_ones(1, 6, 6, 6), x[:, :, 0].mT, x[:, :, :3, :3])
    return image


def apply_scan_to_shared_operands(_, x):
    u = x.flatten(2)
    output, last_state = selective_scan(u, u.sin(), -u[0, :, :8].exp(), u, u, None, None, None, True, True)
    return output + last_state.sum()


OPERATORS = {
    "vssm": (lambda: StripeVSSM(8), lambda module, x: module(x)),
    "shared_scan_operands": (torch.nn.Identity, apply_scan_to_shared_operands),
    "dense_conv": (lambda: create_conv(8, 8, 3), lambda module, x: module(x)),
    "depthwise_conv": (lambda: create_conv(8, 8, 3, groups=8), lambda module, x: module(x)),
    "bicubic": (torch.nn.Identity, lambda _, x: upsample_bicubic(x, 2)),
    "fused_conv": (lambda: create_conv(8, 8, 3), lambda module, x: upsample_and_convolve(x, 3, module)),
    "haar": (torch.nn.Identity, apply_haar),
    "projection": (torch.nn.Identity, apply_projection),
}


class DerivativeCase:
    """An operator in float32, which uses the kernels, and in float64, which does not."""

    def __init__(self, name):
        create_module, apply = OPERATORS[name]
        module = create_module()
        float64_module = copy.deepcopy(module).double()
        self.function = lambda x: apply(module, x)
        self.float64_function = lambda x: apply(float64_module, x)
        self.x = to_channels_last(torch.rand(1, 8, 6, 6))
        self.tangent = torch.randn_like(self.x)

    def compute_loss(self, x):
        return self.function(x).square().sum()

    def compute_float64_gradient(self, x):
        return torch.autograd.grad(self.float64_function(x.requires_grad_()).square().sum(), x)[0]

    def compute_central_difference(self, function):
        step = STEP_SIZE * self.tangent.double()
        return (function(self.x.double() + step) - function(self.x.double() - step)).detach() / (2 * STEP_SIZE)


@pytest.fixture(params=OPERATORS)
def case(request, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_ELEMENTS_PER_CHUNK", 1)  # several chunks, which enables checkpointing
    return DerivativeCase(request.param)


def test_jvp_matches_finite_differences(case):
    expected = case.compute_central_difference(case.float64_function)
    results = [
        functional.jvp(case.function, case.x, case.tangent)[1],
        torch.func.jvp(case.function, (case.x,), (case.tangent,))[1],
    ]
    for grad_enabled in (False, True):
        with torch.set_grad_enabled(grad_enabled), forward_ad.dual_level():
            results.append(forward_ad.unpack_dual(case.function(forward_ad.make_dual(case.x, case.tangent))).tangent)
    for actual in results:
        assert compute_relative_error(actual, expected) < TOLERANCE


def test_hvp_matches_finite_differences(case):
    expected = case.compute_central_difference(case.compute_float64_gradient)
    for actual in (
        functional.hvp(case.compute_loss, case.x, case.tangent)[1],
        functional.vhp(case.compute_loss, case.x, case.tangent)[1],
        torch.func.jvp(torch.func.grad(case.compute_loss), (case.x,), (case.tangent,))[1],
    ):
        assert compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("name", ["shared_scan_operands", "dense_conv", "depthwise_conv"])
def test_backward_supports_batched_and_dual_gradients(name):
    case = DerivativeCase(name)
    x = case.x.requires_grad_()
    output = case.function(x)
    grad_outputs = torch.randn(2, *output.shape)
    expected = torch.stack([torch.autograd.grad(output, x, row, retain_graph=True)[0] for row in grad_outputs])
    (batched,) = torch.autograd.grad(output, x, grad_outputs, retain_graph=True, is_grads_batched=True)
    assert compute_relative_error(batched, expected) < TOLERANCE
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(output, x, forward_ad.make_dual(grad_outputs[0], grad_outputs[1]))
        assert compute_relative_error(torch.stack(forward_ad.unpack_dual(dual)), expected) < TOLERANCE


def test_haar_backward_names_fast_paths_for_batched_gradients():
    case = DerivativeCase("haar")
    with pytest.raises(UnavailableError, match=r"fast_paths\(False\)"):
        functional.jacobian(case.function, case.x, vectorize=True)
    with fast_paths(False):
        actual = functional.jacobian(case.function, case.x, vectorize=True)
    torch.testing.assert_close(actual, torch.func.jacfwd(case.function)(case.x))


def test_gradient_penalty_matches_float64_for_every_parameter():
    model = create_model("hsrmamba_x4", in_chans=3, width=8, levels=1)
    float64_model = copy.deepcopy(model).double()
    x = torch.rand(1, 3, 3, 3)
    for network, low_res in ((float64_model, x.double()), (model, x)):
        (gradient,) = torch.autograd.grad(network(low_res.requires_grad_()).square().sum(), low_res, create_graph=True)
        gradient.square().sum().backward()
    for (name, actual), expected in zip(model.named_parameters(), float64_model.parameters(), strict=True):
        assert compute_relative_error(actual.grad, expected.grad) < 10 * TOLERANCE, name


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_vmap_matches_batched_call(grad_enabled):
    block = StripeVSSM(8)
    x = torch.rand(2, 8, 4, 4)
    with torch.set_grad_enabled(grad_enabled):
        torch.testing.assert_close(torch.vmap(block)(x[:, None])[:, 0], block(x))


def test_compiled_jvp_matches_reference_backend():
    operands = make_scan_operands(1, 4, 9)
    u = operands.pop("u")
    tangent = torch.randn_like(u)

    def compute_tangent(u, backend=None):
        def run_scan(u):
            return selective_scan(u, **operands, delta_softplus=True, backend=backend)

        return torch.func.jvp(run_scan, (u,), (tangent,))[1]

    actual = torch.compile(compute_tangent, fullgraph=True, backend="eager")(u)
    assert compute_relative_error(actual, compute_tangent(u, "reference")) < TOLERANCE


def test_mambapy_backend_names_chunked_for_second_derivative():
    pytest.importorskip("mambapy")
    operands = make_scan_operands(1, 4, 9)
    u = operands["u"].requires_grad_()
    loss = selective_scan(**operands, backend="mambapy").sum()
    torch.autograd.grad(loss, u, retain_graph=True)
    with pytest.raises(UnavailableError, match=r"'mambapy' does not support create_graph=True.*'chunked'"):
        torch.autograd.grad(loss, u, create_graph=True)


def test_exported_scan_supports_hvp_and_rejects_forward_mode():
    case = DerivativeCase("vssm")
    block = StripeVSSM(8)
    exported = torch.export.export(block, (case.x,)).module()
    actual, expected = (
        functional.vhp(lambda x, module=module: module(x).square().sum(), case.x, case.tangent)[1]
        for module in (exported, block)
    )
    assert compute_relative_error(actual, expected) < TOLERANCE
    with pytest.raises(UnavailableError, match=r"forward-mode.*'chunked'"):
        torch.func.jvp(exported, (case.x,), (case.tangent,))
