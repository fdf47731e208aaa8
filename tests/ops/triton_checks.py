"""Numerical tests of the Triton kernels. `test_triton.py` runs them on a GPU, or else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from hsrblocks import StripeVSSM
from hsrblocks.ops import scan_backend
from hsrblocks.ops.bicubic.triton_kernels import launch_bicubic
from hsrblocks.ops.memory import to_contiguous_nhwc
from hsrblocks.ops.wavelet.haar import Haar
from hsrblocks.ops.wavelet.triton_kernels import launch_haar
from tests.support import assert_scans_agree, compute_relative_error, make_scan_operands, run_scan_with_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# (batch, dim, length, state, groups)
SCAN_SHAPES = [(1, 1, 1, 1, 1), (2, 6, 13, 3, 2), (1, 9, 101, 16, 1), (1, 2, 9, 40, 1)]
if DEVICE == "cuda":
    SCAN_SHAPES += [(3, 100, 3001, 16, 4), (1, 64, 28224, 16, 4), (64, 96, 65, 16, 1), (1, 5, 70, 256, 1)]


def move_to_device(operands, sequence_dtype=torch.float32):
    """Move all operands to `DEVICE`, and cast the sequences, but not A, D or the bias, to `sequence_dtype`."""
    return {
        name: operand.to(DEVICE, sequence_dtype if operand.ndim > 2 else operand.dtype)
        for name, operand in operands.items()
    }


def run_block_with_gradients(block, x, backend):
    with scan_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output = block(x)
        return [output, *torch.autograd.grad(output.sin().sum(), [x, *block.parameters()])]


@pytest.mark.parametrize("shape", SCAN_SHAPES, ids=str)
def test_scan_gradients_match_float64(shape):
    assert_scans_agree(move_to_device(make_scan_operands(*shape)), "triton")


def test_scan_supports_channels_last_layout_without_softplus():
    operands = move_to_device(make_scan_operands(2, 6, 67, groups=2))
    del operands["delta_bias"]
    operands["delta"] = operands["delta"].abs().mT.contiguous().mT / 10
    assert_scans_agree(operands, "triton", delta_softplus=False)


@pytest.mark.parametrize("transform", [lambda delta: delta * 60, lambda delta: delta - 7], ids=["large", "small"])
def test_scan_is_accurate_with_extreme_step_sizes(transform):
    operands = move_to_device(make_scan_operands(1, 4, 20))
    assert_scans_agree(operands | {"delta": transform(operands["delta"])}, "triton")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scan_half_precision_error_is_within_output_rounding(dtype):
    operands = move_to_device(make_scan_operands(1, 8, 70), dtype)
    del operands["z"]
    assert_scans_agree(operands, "triton", tolerance=torch.finfo(dtype).eps)


def test_scan_with_orders_and_shared_u_matches_reference():
    block = StripeVSSM(5).to(DEVICE)
    x = torch.randn(1, 5, 7, 10, device=DEVICE, requires_grad=True)
    triton_results = run_block_with_gradients(block, x, "triton")
    reference_results = run_block_with_gradients(block, x, "reference")
    for actual, expected in zip(triton_results, reference_results, strict=True):
        assert compute_relative_error(actual, expected) < 1e-4


def test_scan_is_bitwise_deterministic():
    shape = (4, 64, 2000) if DEVICE == "cuda" else (1, 9, 12)
    operands = move_to_device(make_scan_operands(*shape))
    first_results = run_scan_with_gradients(operands, "triton")
    second_results = run_scan_with_gradients(operands, "triton")
    torch.testing.assert_close(first_results, second_results, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(2, 5, 6, 10), (1, 70, 2, 18)], ids=str)
def test_haar_kernel_matches_reference_and_inverts(shape):
    x = torch.randn(shape, device=DEVICE)
    image = to_contiguous_nhwc(x)
    expected_low, expected_high = map(to_contiguous_nhwc, Haar().decompose(x))
    low = torch.empty_like(expected_low)
    high = torch.empty_like(expected_high)
    reconstruction = torch.empty_like(image)
    batch_size, low_height, _, _ = low.shape
    launch_haar(batch_size * low_height, image, low, high, inverse=False)
    launch_haar(batch_size * low_height, reconstruction, low, high, inverse=True)
    torch.testing.assert_close(low, expected_low)
    torch.testing.assert_close(high, expected_high)
    torch.testing.assert_close(reconstruction, image)


@pytest.mark.parametrize(("shape", "scale"), [((2, 3, 1, 5), 4), ((1, 70, 4, 3), 3), ((1, 1, 3, 2), 8)], ids=str)
def test_bicubic_kernel_matches_interpolate(shape, scale):
    x = torch.randn(shape, device=DEVICE)
    expected = F.interpolate(x.double(), scale_factor=scale, mode="bicubic")
    assert compute_relative_error(launch_bicubic(x, scale), expected) < 1e-5
