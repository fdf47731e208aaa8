import copy

import torch
from torch import nn

from hsrblocks.training.muon import BatchedMuon
from tests.support import compute_relative_error


def test_muon_uses_adamw_for_matrices_above_widest():
    actual = nn.Parameter(torch.ones(40, 50))
    expected = nn.Parameter(torch.ones(40, 50))
    actual.grad = torch.randn(40, 50)
    expected.grad = actual.grad.clone()
    BatchedMuon([actual], 0.01, widest=39).step()
    torch.optim.AdamW([expected], 0.01).step()
    assert torch.equal(actual, expected)


def test_muon_matches_torch_muon_on_matrices_and_adamw_on_biases():
    layer = nn.Conv2d(8, 40, 3).to(memory_format=torch.channels_last)
    initial_weight = layer.weight.detach().flatten(1).clone()
    expected_weight = nn.Parameter(initial_weight.clone())
    expected_bias = nn.Parameter(layer.bias.detach().clone())
    muon = BatchedMuon(layer.parameters(), 0.01)
    reference_muon = torch.optim.Muon([expected_weight], 0.01, 0.01, adjust_lr_fn="match_rms_adamw")
    reference_adamw = torch.optim.AdamW([expected_bias], 0.01)
    for _ in range(3):
        layer.weight.grad = torch.randn_like(layer.weight)
        layer.bias.grad = torch.randn(40)
        expected_weight.grad = layer.weight.grad.flatten(1).clone()
        expected_bias.grad = layer.bias.grad.clone()
        for optimizer in (muon, reference_muon, reference_adamw):
            optimizer.step()
        muon.load_state_dict(copy.deepcopy(muon.state_dict()))
    # The tolerance is wide because PyTorch's Muon iterates in bfloat16.
    assert compute_relative_error(layer.weight.flatten(1) - initial_weight, expected_weight - initial_weight) < 0.05
    torch.testing.assert_close(layer.bias, expected_bias)
