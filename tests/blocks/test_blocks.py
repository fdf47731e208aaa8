"""Tests of the built-in blocks: conformance, shapes, scan orders and the equations of the paper."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hsrblocks import HFSE, HLFD, LFSE, StripeVSSM, check_block, list_blocks
from hsrblocks.blocks.conformance import CHECKS
from hsrblocks.ops import scan_order
from tests.support import compute_relative_error


@pytest.mark.parametrize("check_name", CHECKS)
@pytest.mark.parametrize("name", list_blocks())
def test_registered_block_passes_conformance_check(name, check_name):
    check_block(name, check_name)


@given(
    block_class=st.sampled_from([LFSE, HFSE, HLFD, StripeVSSM]),
    channels=st.integers(1, 70),
    out_channels=st.integers(1, 70),
    height=st.integers(1, 11),
    width=st.integers(1, 11),
)
def test_block_accepts_any_channel_count_and_size(block_class, channels, out_channels, height, width):
    x = torch.randn(2, channels, height, width)
    assert block_class(channels)(x).shape == x.shape
    output = block_class(channels, out_channels)(x)
    assert output.shape == (2, out_channels, height, width)
    assert output.is_contiguous()
    assert output.isfinite().all()
    output.relu_()  # raises if autograd forbids modifying the output in place


def test_scan_order_matches_expected_indices():
    assert scan_order(2, 5, "stripe", 2)[0].tolist() == [0, 1, 5, 6, 2, 3, 7, 8, 4, 9]
    assert scan_order(3, 3, "stripe", 2)[1].tolist() == [0, 3, 1, 4, 2, 5, 6, 7, 8]
    assert scan_order(3, 3, "window", 2)[0].tolist() == [0, 1, 3, 4, 2, 5, 6, 7, 8]
    assert scan_order(2, 2, "global").tolist() == [[0, 1, 2, 3], [0, 2, 1, 3], [3, 2, 1, 0], [3, 1, 2, 0]]


@given(
    height=st.integers(1, 20),
    width=st.integers(1, 20),
    order=st.sampled_from(["stripe", "window", "global"]),
    stripe_length=st.integers(1, 9),
)
def test_scan_order_is_permutation_in_each_direction(height, width, order, stripe_length):
    pixel_indices = scan_order(height, width, order, stripe_length)
    assert torch.equal(pixel_indices.sort().values, torch.arange(height * width).expand(4, -1))


@pytest.mark.parametrize("channels", [6, 40])
def test_stripe_vssm_matches_sequential_recurrence(channels):
    block = StripeVSSM(channels, stripe_length=2)
    x = torch.randn(1, channels, 3, 5)
    branch, gate = F.conv2d(x, block.in_proj.weight).chunk(2, 1)
    u = F.silu(F.conv2d(branch, block.local.weight, block.local.bias, padding=1, groups=2 * channels))[0].flatten(1).T
    y = torch.zeros_like(u)
    for direction, pixel_indices in enumerate(scan_order(3, 5, "stripe", 2)):
        A = -block.A_log[direction].exp()
        dt_weight = block.dt_up[direction] @ block.dt_down[direction]
        state = 0
        for index in pixel_indices:
            delta = F.softplus(dt_weight @ u[index] + block.dt_bias[direction])
            B, C = block.bc_proj.weight.view(4, 2, 16, -1)[direction] @ u[index]
            state = (delta[:, None] * A).exp() * state + torch.outer(delta * u[index], B)
            y[index] += state @ C + block.D[direction] * u[index]
    expected = F.conv2d(block.norm(y).T.view_as(gate) * F.silu(gate), block.out_proj.weight)
    assert compute_relative_error(block(x), expected) < 1e-5


def test_hfse_matches_equation():
    block = HFSE(16)
    x = torch.randn(1, 16, 6, 7)
    alpha = 1.3
    nn.init.constant_(block.alpha, alpha)
    head = block.head(x)
    local = block.local_conv(head)
    weight = math.exp(alpha) / (math.exp(alpha) + math.exp(1 - alpha))
    blend = weight * block.fine(local) + (1 - weight) * block.dilated(local)
    expected = block.tail(head + block.mixer(block.norm(block.global_conv(head))) * blend)
    assert compute_relative_error(block(x), expected) < 1e-5


def test_lfse_matches_equation():
    block = LFSE(16, 24)
    x = torch.randn(2, 16, 6, 7)
    head = F.conv2d(x, block.head.weight, block.head.bias)
    variance, mean = torch.var_mean(head, 1, correction=0, keepdim=True)
    normalized = (head - mean) / (variance + block.norm.eps).sqrt()
    squeezed = F.silu(F.conv2d(normalized.mean((2, 3), keepdim=True), block.attention.fc1.weight))
    excited = normalized * F.conv2d(squeezed, block.attention.fc2.weight).sigmoid()
    gated = block.mixer(normalized).sigmoid() * excited.sigmoid()
    expected = F.conv2d(head + gated, block.tail.weight, block.tail.bias, padding=1)
    assert compute_relative_error(block(x), expected) < 1e-5


def test_hlfd_matches_equation():
    block = HLFD(16, 24)
    x = torch.randn(2, 16, 6, 7)
    head = F.conv2d(x, block.head.weight, block.head.bias)
    global_input, local_input = head.split(4, 1)
    depthwise, pointwise = block.local
    local = F.conv2d(local_input, depthwise.weight, depthwise.bias, padding=1, groups=4)
    branches = torch.cat([block.mixer(global_input), F.conv2d(local, pointwise.weight, pointwise.bias)], 1)
    fused = F.conv2d(branches, block.join.weight, block.join.bias, padding=1)
    expected = F.conv2d(head + fused, block.tail.weight, block.tail.bias, padding=1)
    assert compute_relative_error(block(x), expected) < 1e-5
