"""Conditioning of a network on the sensor's point spread function (PSF).

A blur code has four values: a 1, then the PSF's modulation transfer function (MTF) at three frequencies. All four are
multiplied by the probability that this PSF is the true one, so the all-zero code means an unknown PSF.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hsrblocks.data.degradation import Degradation

BLUR_CODE_SIZE = 4
HIDDEN_FEATURES = 32
MTF_FREQUENCIES = (0.25, 0.5, 0.75)  # cycles per low-resolution pixel
# These give the MTF values a mean near 0 and a standard deviation near 1 over the pretraining PSFs.
MTF_MEANS = (0.8, 0.4, 0.1)
MTF_GAIN = 4
# The range of Gaussian PSFs in pretraining, in low-resolution pixels.
MIN_FWHM = 0.25
MAX_FWHM = 2.0
# Without a PSF, the network is told that bicubic is the true one with this probability. A lower value gains more under
# a wide PSF, and oversharpens defocused scenes.
DEFAULT_BICUBIC_PROBABILITY = 0.7


def encode_blur(degradation: Degradation, scale: int) -> Tensor:
    """Return the blur code (4,) which states that the PSF of `degradation` is certain."""
    mtf = degradation.compute_mtf(MTF_FREQUENCIES, scale)
    return F.pad(MTF_GAIN * (mtf - torch.tensor(MTF_MEANS)), (1, 0), value=1).to(torch.get_default_dtype())


def encode_default_blur(degradation: Degradation | None, scale: int) -> Tensor:
    """Return the blur code (4,) to assume for weights fine-tuned on `degradation`, or pretrained if it is `None`."""
    if degradation is None:
        return DEFAULT_BICUBIC_PROBABILITY * encode_blur(Degradation(), scale)
    return encode_blur(degradation, scale)


class BlurEmbedding(nn.Module):
    """Maps blur codes (B, 4) to a feature bias (B, width, 1, 1).

    The all-zero code maps to zero, and so does every code before training. Weights that were trained without
    conditioning therefore keep their output when this module is added to them.

    Attributes:
        default_code: The code to use if the caller gives no PSF. Fine-tuning replaces it with that of its own PSF.
    """

    default_code: Tensor

    def __init__(self, width: int, scale: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(BLUR_CODE_SIZE, HIDDEN_FEATURES, bias=False)
        self.fc2 = nn.Linear(HIDDEN_FEATURES, width, bias=False)
        nn.init.zeros_(self.fc2.weight)
        self.register_buffer("default_code", encode_default_blur(None, scale))

    def forward(self, blur_code: Tensor) -> Tensor:
        return self.fc2(F.silu(self.fc1(blur_code.to(self.fc1.weight))))[:, :, None, None]
