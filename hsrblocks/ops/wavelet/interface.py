"""Single-level 2D discrete wavelet transforms of images with even height and width."""

import math
import warnings
from typing import Protocol

import torch
from torch import Tensor

from hsrblocks.errors import import_optional, make_unknown_name_error
from hsrblocks.ops.wavelet.haar import Haar

BOUNDARY_MODE = "periodization"


class Wavelet(Protocol):
    """A wavelet transform and its inverse."""

    def decompose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Split `x` (B, C, 2H, 2W) into the low-pass subband (B, C, H, W) and the high-pass subbands (B, 3C, H, W)."""

    def reconstruct(self, low: Tensor, high: Tensor) -> Tensor:
        """Invert `decompose`."""


def create_wavelet(wave: str) -> Wavelet:
    """Create the transform for the PyWavelets name `wave`. Any name but `"haar"` requires the `wavelets` extra."""
    return Haar() if wave == "haar" else PeriodicWavelet(wave)


class PeriodicWavelet:
    """Any exactly invertible discrete wavelet of PyWavelets, computed by pytorch-wavelets in `periodization` mode.

    The backward pass of pytorch-wavelets is incorrect in its other modes and fails under autocast, and its modules
    round their filters to float32. This class therefore calls its filter bank functions directly, and relies on
    autograd for the gradient.
    """

    def __init__(self, wave: str) -> None:
        pywt = import_optional("pywt", "wavelets")
        invertible_names = set(pywt.wavelist(kind="discrete")) - {"dmey"}  # dmey is only approximately invertible
        if wave not in invertible_names:
            raise make_unknown_name_error("exactly invertible wavelet", wave, invertible_names)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pytorch-wavelets imports the deprecated pkg_resources
            lowlevel = import_optional("pytorch_wavelets.dwt.lowlevel", "wavelets")
        self.analyze_1d = lowlevel.afb1d
        self.synthesize_1d = lowlevel.sfb1d
        analysis_low, analysis_high, synthesis_low, synthesis_high = pywt.Wavelet(wave).filter_bank
        self.analysis_filters = [analysis_low[::-1], analysis_high[::-1]]
        self.synthesis_filters = [synthesis_low, synthesis_high]
        self.filter_length = len(synthesis_low)

    def decompose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        height = x.shape[2] // 2
        width = x.shape[3] // 2
        with torch.autocast(x.device.type, enabled=False):
            subbands = self._repeat_to_filter_length(x, 2 * height, 2 * width)
            for dim in (3, 2):
                subbands = self.analyze_1d(subbands, *x.new_tensor(self.analysis_filters), BOUNDARY_MODE, dim)
        low, *high_subbands = subbands[..., :height, :width].unflatten(1, (-1, 4)).unbind(2)
        return low.contiguous(), torch.cat(high_subbands, 1)

    def reconstruct(self, low: Tensor, high: Tensor) -> Tensor:
        height = 2 * low.shape[2]
        width = 2 * low.shape[3]
        with torch.autocast(low.device.type, enabled=False):
            subbands = self._repeat_to_filter_length(torch.cat([low, high], 1), height, width)
            filters = subbands.new_tensor(self.synthesis_filters)
            low_low, low_high, high_low, high_high = subbands.chunk(4, 1)
            horizontal_low = self.synthesize_1d(low_low, low_high, *filters, BOUNDARY_MODE, 2)
            horizontal_high = self.synthesize_1d(high_low, high_high, *filters, BOUNDARY_MODE, 2)
            image = self.synthesize_1d(horizontal_low, horizontal_high, *filters, BOUNDARY_MODE, 3)
            return image[..., :height, :width].contiguous()

    def _repeat_to_filter_length(self, x: Tensor, height: int, width: int) -> Tensor:
        """Tile `x` if the `height` x `width` image is smaller than the filter, as pytorch-wavelets wraps only once."""
        return x.repeat(1, 1, math.ceil(self.filter_length / height), math.ceil(self.filter_length / width))
