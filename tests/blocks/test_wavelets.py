"""Tests of `DWT` and `IWT` against PyWavelets and pytorch-wavelets."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hsrblocks import DWT, IWT, check_block
from hsrblocks.errors import InputError, ShapeError
from tests.support import compute_relative_error

pywt = pytest.importorskip("pywt")
pytorch_wavelets = pytest.importorskip("pytorch_wavelets")
MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS, ids=str)
@pytest.mark.parametrize("wave", ["haar", "db2", "sym4", "bior2.2"])
@pytest.mark.parametrize("size", [(12, 20), (2, 4), (7, 9)], ids=str)
def test_dwt_matches_pywavelets(wave, size, memory_format):
    x = torch.randn(2, 19, *size).contiguous(memory_format=memory_format)
    low, high = DWT(wave)(x)
    expected_low, subbands = pywt.dwt2(x.double().numpy(), wave, "periodization")
    assert compute_relative_error(low, torch.from_numpy(expected_low)) < 1e-6
    assert compute_relative_error(high, torch.from_numpy(np.concatenate(subbands, 1))) < 1e-6


def test_haar_dwt_matches_pytorch_wavelets():
    x = torch.randn(2, 3, 8, 6)
    low, (subbands,) = pytorch_wavelets.DWTForward(wave="haar")(x)
    torch.testing.assert_close(DWT()(x), (low, subbands.transpose(1, 2).flatten(1, 2)))


@given(
    wave=st.sampled_from(["haar", "db2", "coif2"]),
    memory_format=st.sampled_from(MEMORY_FORMATS),
    channels=st.integers(1, 21),
    height=st.integers(1, 21),
    width=st.integers(1, 21),
)
def test_iwt_inverts_dwt(wave, memory_format, channels, height, width):
    x = torch.randn(2, channels, height, width).contiguous(memory_format=memory_format)
    assert compute_relative_error(IWT(wave)(*DWT(wave)(x), x.shape[2:]), x) < 1e-6


@pytest.mark.parametrize("name", ["dwt", "iwt"])
def test_db2_transform_passes_conformance_checks(name):
    check_block(name, wave="db2")


def test_dwt_raises_on_unknown_wavelet():
    with pytest.raises(InputError, match="wavelet 'db0'"):
        DWT("db0")


def test_iwt_raises_on_mismatched_channels():
    with pytest.raises(ShapeError, match=r"IWT expects .*3\*C"):
        IWT()(torch.ones(1, 2, 3, 3), torch.ones(1, 4, 3, 3))


def test_iwt_raises_on_incompatible_size():
    with pytest.raises(ShapeError, match=r"must equal the sub-band size \(3, 3\), got \(4, 6\)"):
        IWT()(torch.ones(1, 2, 3, 3), torch.ones(1, 6, 3, 3), (4, 6))
