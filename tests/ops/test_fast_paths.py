"""Tests of each CPU kernel against the PyTorch operator in float64."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import hsrblocks
from hsrblocks.blocks.layers import create_conv, to_channels_last
from hsrblocks.ops import fast_paths
from hsrblocks.ops.bicubic import upsample_and_convolve, upsample_bicubic
from hsrblocks.ops.conv import Conv2d, winograd
from hsrblocks.ops.conv.interface import HAS_MASKED_LOADS
from hsrblocks.ops.dispatch import has_cpu_kernels
from hsrblocks.ops.projection import add_projected_residual
from hsrblocks.ops.wavelet import create_wavelet
from tests.support import compute_relative_error

OUTPUT_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
CHANNEL_COUNTS = st.sampled_from([2, 8, 17, 33, 64, 103])


def compute_output_and_gradients(function, inputs, dtype):
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    output = function(*leaves)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    return output, torch.autograd.grad(output, leaves, grad_output)


def assert_matches_reference(function, reference, *inputs):
    """Compare the output and the gradients of `function` in float32 with those of `reference` in float64."""
    actual, actual_gradients = compute_output_and_gradients(function, inputs, torch.float32)
    expected, expected_gradients = compute_output_and_gradients(reference, inputs, torch.float64)
    assert compute_relative_error(actual, expected) < OUTPUT_TOLERANCE
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert compute_relative_error(actual_gradient, expected_gradient) < GRADIENT_TOLERANCE


def make_functional(layer):
    return lambda x, weight, bias: torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)


@pytest.mark.parametrize("use_winograd", [False, True])
@settings(max_examples=40)
@given(
    in_channels=CHANNEL_COUNTS,
    out_channels=CHANNEL_COUNTS,
    kernel_size=st.sampled_from([1, 3, 5]),
    batch_size=st.integers(1, 3),
    height=st.integers(1, 27),
    width=st.integers(1, 41),
)
def test_dense_conv_matches_reference(use_winograd, in_channels, out_channels, kernel_size, batch_size, height, width):
    layer = create_conv(in_channels, out_channels, kernel_size)
    x = to_channels_last(torch.randn(batch_size, in_channels, height, width))

    def run_reference(x, weight, bias):
        return F.conv2d(x, weight, bias, padding="same")

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(winograd, "is_cheaper_than_direct", lambda *_: use_winograd and kernel_size > 1)
        assert_matches_reference(make_functional(layer), run_reference, x, layer.weight, layer.bias)


@given(
    channels=CHANNEL_COUNTS,
    kernel_size=st.sampled_from([1, 3, 5, 7]),
    dilation=st.integers(1, 3),
    height=st.integers(1, 12),
    width=st.integers(1, 40),
)
def test_depthwise_conv_matches_reference(channels, kernel_size, dilation, height, width):
    layer = create_conv(channels, channels, kernel_size, groups=channels, dilation=dilation)
    x = to_channels_last(torch.randn(2, channels, height, width))

    def run_reference(x, weight, bias):
        return F.conv2d(x, weight, bias, padding="same", dilation=dilation, groups=channels)

    assert_matches_reference(make_functional(layer), run_reference, x, layer.weight, layer.bias)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 0}, {"groups": 2}, {"padding_mode": "reflect"}, {"padding": 2, "dilation": 2}],
    ids=str,
)
def test_conv_falls_back_to_pytorch_for_unsupported_options(options):
    layer = Conv2d(4, 4, 3, **{"padding": 1} | options)
    x = to_channels_last(torch.randn(1, 4, 9, 9))
    assert not layer.can_use_fast_path(x, layer.weight, layer.bias)
    assert torch.equal(layer(x), torch.nn.Conv2d.forward(layer, x))


@given(channels=st.integers(1, 70), scale=st.integers(1, 8), height=st.integers(1, 9), width=st.integers(1, 20))
def test_upsample_bicubic_matches_reference(channels, scale, height, width):
    x = torch.randn(2, channels, height, width)
    residual = torch.randn(2, channels, scale * height, scale * width)

    def run_kernel(x, residual):
        return upsample_bicubic(x, scale, residual)

    def run_reference(x, residual):
        return F.interpolate(x, scale_factor=scale, mode="bicubic") + residual

    assert_matches_reference(run_kernel, run_reference, x, residual)


@given(
    band_count=st.integers(1, 40),
    scale=st.sampled_from([3, 4, 8]),
    kernel_size=st.sampled_from([3, 5]),
    height=st.integers(1, 9),
    width=st.integers(1, 12),
)
def test_upsample_and_convolve_matches_reference(band_count, scale, kernel_size, height, width):
    layer = create_conv(band_count, 20, kernel_size)
    x = torch.randn(2, band_count, height, width)

    def run_fused(x, weight, bias):
        layer._parameters.update(weight=weight, bias=bias)
        return upsample_and_convolve(x, scale, layer)

    def run_reference(x, weight, bias):
        return F.conv2d(F.interpolate(x, scale_factor=scale, mode="bicubic"), weight, bias, padding="same")

    assert_matches_reference(run_fused, run_reference, x, layer.weight, layer.bias)


def test_upsample_and_convolve_runs_forward_hooks():
    model = hsrblocks.create_model("hsrmamba_x4", in_chans=3)
    input_shapes = []
    model.first.register_forward_hook(lambda module, inputs, output: input_shapes.append(inputs[0].shape))
    model(torch.rand(1, 3, 4, 4))
    assert input_shapes == [(1, 3, 16, 16)]


@given(
    band_count=st.integers(2, 70),
    component_count=st.integers(1, 12),
    scale=st.integers(1, 8),
    height=st.integers(1, 7),
    width=st.integers(1, 9),
)
def test_add_spectra_updates_window_in_place(band_count, component_count, scale, height, width):
    image = to_channels_last(torch.randn(2, band_count, scale * height + 3, scale * width + 2))
    window = (..., slice(1, -2), slice(1, -1))
    coefficients = torch.randn(2, scale * height, scale * width, component_count)
    basis = torch.randn(2, component_count, band_count)
    confidence = torch.rand(2, band_count, height, width)
    high_res_confidence = confidence.double().repeat_interleave(scale, 2).repeat_interleave(scale, 3)
    expected = image.double()
    expected[window] += torch.einsum("bhwk,bkc->bchw", coefficients.double(), basis.double()) * high_res_confidence
    for enabled in (True, False):
        actual = image.clone()
        with fast_paths(enabled):
            add_projected_residual(actual[window], coefficients, basis, confidence)
        assert compute_relative_error(actual, expected) < OUTPUT_TOLERANCE


@pytest.mark.skipif(not HAS_MASKED_LOADS, reason="the convolution and bicubic kernels require AVX2 or AVX-512")
@pytest.mark.parametrize(
    ("operator", "grad_fn_name"),
    [
        pytest.param(lambda x: create_conv(4, 4, 3)(x), "_Conv2dFunctionBackward", id="dense_conv"),
        pytest.param(lambda x: create_conv(4, 4, 3, groups=4)(x), "_Conv2dFunctionBackward", id="depthwise_conv"),
        pytest.param(lambda x: upsample_bicubic(x, 2), "_ResampleFunctionBackward", id="bicubic"),
        pytest.param(
            lambda x: upsample_and_convolve(x, 3, create_conv(4, 4, 3)), "_ResampleFunctionBackward", id="fused_conv"
        ),
        pytest.param(lambda x: create_wavelet("haar").decompose(x)[0], "_DecomposeFunctionBackward", id="haar"),
    ],
)
def test_operator_uses_kernel_unless_fast_paths_are_disabled(operator, grad_fn_name):
    x = to_channels_last(torch.randn(1, 4, 6, 6)).requires_grad_()
    assert operator(x).grad_fn.name() == grad_fn_name
    with fast_paths(False):
        assert operator(x).grad_fn.name() != grad_fn_name


def test_fast_paths_is_thread_local_and_restored_on_exit():
    x = torch.zeros(1)
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(has_cpu_kernels, x).result()
        with fast_paths(False):
            assert not has_cpu_kernels(x)
            assert executor.submit(has_cpu_kernels, x).result()
    assert has_cpu_kernels(x)


def test_image_kernels_support_double_backward():
    layer = create_conv(64, 64, 3)
    dwt = hsrblocks.DWT()
    x = to_channels_last(torch.randn(1, 64, 12, 12))

    def compute_grad_input(x, weight, bias):
        _, high = dwt(make_functional(layer)(upsample_bicubic(x, 4), weight, bias).tanh())
        (grad_input,) = torch.autograd.grad(high.sin().sum(), x, create_graph=True)
        return grad_input

    # The kernels do not apply to float64, so the same function is also the reference.
    assert_matches_reference(compute_grad_input, compute_grad_input, x, layer.weight, layer.bias)


@pytest.mark.parametrize(("scale", "shape"), [(4, (2, 103, 16, 16)), (2, (1, 31, 21, 9)), (8, (1, 5, 3, 7))])
def test_network_with_fast_paths_matches_reference(scale, shape):
    model = hsrblocks.create_model(f"hsrmamba_x{scale}", in_chans=shape[1])
    x = torch.rand(shape)
    reference_model = copy.deepcopy(model).double()
    # Rounding can flip the sign of a ReLU input near 0, and with it the gradient. Shift those inputs away from 0.
    for network in (model, reference_model):
        network.first.bias.data += 4
        network.tail.bias.data += 8
    actual = model.detail(x)
    with fast_paths(False):
        expected = reference_model.detail(x.double())
    assert compute_relative_error(actual, expected) < OUTPUT_TOLERANCE
    for output in (actual, expected):
        output.square().sum().backward()
    for (name, parameter), reference in zip(model.named_parameters(), reference_model.parameters(), strict=True):
        assert compute_relative_error(parameter.grad, reference.grad) < GRADIENT_TOLERANCE, name
