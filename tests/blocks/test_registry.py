"""Tests of block registration, argument and shape validation, and `check_block` on faulty blocks."""

import re
from unittest import mock

import pytest
import torch
from torch import nn

from hsrblocks import HFSE, StripeVSSM, check_block, create_block, create_model, register_block
from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.errors import InputError, ShapeError


@pytest.fixture(autouse=True)
def _restore_registry():
    with mock.patch.dict(BLOCKS):
        yield


@pytest.mark.parametrize(
    ("invalid_input", "description"),
    [
        (torch.ones(1, 47, 8, 8), "(1, 47, 8, 8) of torch.float32"),
        (torch.ones(48, 8, 8), "(48, 8, 8) of torch.float32"),
        (torch.ones(1, 48, 8, 8).long(), "(1, 48, 8, 8) of torch.int64"),
        ([1.0], "a builtins.list, not a tensor"),
    ],
)
def test_block_raises_shape_error_on_invalid_input(invalid_input, description):
    message = f"HFSE expects floating-point input of shape (B, 48, H, W), got {description}"
    with pytest.raises(ShapeError, match=re.escape(message)):
        HFSE(48)(invalid_input)


@pytest.mark.parametrize(
    ("option", "value"), [("reduction", 0), ("local_kernel", 4), ("mixer", {"order": "window"}), ("out_channels", 0)]
)
def test_block_raises_on_invalid_option(option, value):
    with pytest.raises(InputError, match=f"HFSE: {option}"):
        HFSE(48, **{option: value})


def test_unknown_name_error_suggests_closest_match():
    with pytest.raises(InputError, match="Did you mean 'hfse'"):
        create_block("hsfe", 8)
    with pytest.raises(InputError, match="Did you mean 'reduction'"):
        create_block("hfse", 8, reducton=2)
    with pytest.raises(InputError, match="Did you mean 'stripe'"):
        StripeVSSM(8, order="strip")


def test_register_block_enables_shape_checks_and_use_in_specs(tmp_path):
    @register_block
    class TinyMixer(nn.Module):
        def __init__(self, channels, kernel_size: int = 3):
            super().__init__()
            self.conv = nn.Conv2d(channels, channels, kernel_size, padding="same")

        def forward(self, x):
            return self.conv(x)

    check_block("tiny_mixer")
    with pytest.raises(ShapeError, match="TinyMixer expects"):
        TinyMixer(4)(torch.ones(1, 5, 2, 2))
    spec_path = tmp_path / "custom.yaml"
    spec_path.write_text("extends: hsrmamba\nhigh: {type: tiny_mixer, kernel_size: 1}\n")
    assert create_model(spec_path, in_chans=3).high[0].conv.kernel_size == (1, 1)
    with pytest.raises(InputError, match=r"low: this slot maps 64 channels to 128"):
        create_model("hsrmamba_x4", low="tiny_mixer")


@pytest.mark.parametrize(
    ("name", "contract", "message"),
    [
        ("HFSE", None, "name 'HFSE' is already registered to hsrblocks.blocks.hfse.HFSE"),
        ("identity", "B width H W -> B width H W", "'width', which is not a constructor argument of Identity"),
        ("identity", "B C H W", "expected a declaration such as"),
        ("identity", "B C+1 H W -> B C H W", "expected an axis such as C, 3*C or H/2, got 'C+1'"),
    ],
)
def test_register_block_raises_on_duplicate_name_or_invalid_contract(name, contract, message):
    class Identity(nn.Identity):
        def __init__(self, channels):
            super().__init__()

    with pytest.raises(InputError, match=re.escape(message)):
        register_block(name, contract=contract)(Identity)


@pytest.mark.parametrize(
    ("check_name", "faulty_forward", "message"),
    [
        ("shapes", lambda self, x: (x * self.gain)[..., :1], "expected output shapes"),
        ("no_dead_parameter", lambda self, x: x * 2, "all-zero gradient: gain"),
        ("gradients", lambda self, x: x * x.detach() * self.gain, "do not match finite differences"),
        ("save_and_load", lambda self, x: x * self.gain * self.unsaved_gain, "state_dict is loaded"),
        ("autocast", lambda self, x: x * self.gain * (2 if torch.is_autocast_enabled("cpu") else 1), "got 100%"),
    ],
)
def test_check_block_detects_faulty_block(check_name, faulty_forward, message):
    @register_block
    class Faulty(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))
            self.unsaved_gain = torch.rand(())

        forward = faulty_forward

    with pytest.raises(AssertionError, match=f"block 'faulty': .*{message}"):
        check_block("faulty", check_name)
