"""Tests of `MatchingAttention` and its operations against PyTorch references."""

import pytest
import torch
import torch.nn.functional as F

from hsrblocks import check_block, create_block
from hsrblocks.blocks.matching_attention import apply_channel_attention, gather_nearest_channels
from tests.support import compute_relative_error


@pytest.mark.parametrize("residual", [False, True])
def test_matching_attention_passes_conformance_checks(residual):
    check_block("matching_attention", residual=residual)


def test_gather_nearest_channels_matches_cdist():
    x = torch.randn(3, 7, 4, 5)
    guide = torch.randn(3, 7, 4, 5) * torch.rand(3, 7, 1, 1)
    indices = torch.cdist(x.flatten(2), guide.flatten(2)).argmin(2)
    assert torch.equal(gather_nearest_channels(x, guide), guide[torch.arange(3)[:, None], indices])


def test_gather_nearest_channels_is_exact_under_autocast():
    guide = 1 + 0.05 * torch.randn(1, 8, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(gather_nearest_channels(guide.flip(1), guide), guide.flip(1))


def test_channel_attention_matches_scaled_dot_product_attention():
    q, k, v = torch.randn(3, 2, 6, 4, 5)
    temperature = torch.tensor([0.5, 7.0]).view(2, 1, 1)
    queries = F.normalize(q.view(2, 2, 3, 20), dim=3)
    keys = F.normalize(k.view(2, 2, 3, 20), dim=3)
    expected = F.scaled_dot_product_attention(queries * temperature, keys, v.view(2, 2, 3, 20), scale=1)
    assert compute_relative_error(apply_channel_attention(q, k, v, temperature), expected.reshape(v.shape)) < 1e-5


def test_matching_attention_residual_adds_head_output():
    plain_block = create_block("matching_attention", 64, residual=False)
    residual_block = create_block("matching_attention", 64, residual=True)
    residual_block.load_state_dict(plain_block.state_dict())
    x = torch.randn(1, 64, 5, 6)
    expected = F.conv2d(plain_block.head(x), plain_block.tail.weight, padding=1)
    assert compute_relative_error(residual_block(x) - plain_block(x), expected) < 1e-5
