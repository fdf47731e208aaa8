"""ESSAformer (Zhang et al., Efficient Transformer for Hyperspectral Image Super-resolution, ICCV 2023)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import create_conv, match_memory_format, to_channels_last
from hsrblocks.errors import InputError
from hsrblocks.networks.base import Network, register_network
from hsrblocks.networks.baselines.layers import Probability, create_upsampler, factorize_scale

REFINEMENT_COUNT = 2  # downsample-upsample iterations after the first upsampling
ENERGY_EPSILON = 1e-7


class SpectralCorrelationAttention(nn.Module):
    """Linear attention on (B, pixels, width), whose kernel is the dot product of squared, centered feature vectors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, 2)
        q = F.normalize(_compute_energy_fractions(q), dim=2)
        k = F.normalize(_compute_energy_fractions(k), dim=1)
        context = k.to(v.dtype).mT @ v / x.shape[1] ** 0.5
        return self.out(v.baddbmm(q.to(v.dtype), context))


def _compute_energy_fractions(x: Tensor) -> Tensor:
    """Return each channel's fraction of its pixel's squared deviation from the channel mean."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))  # ENERGY_EPSILON is lost in half precision
    energy = (x - x.mean(2, keepdim=True)).square()
    return energy / (energy.sum(2, keepdim=True) + ENERGY_EPSILON)


class EncoderLayer(nn.Module):
    """Attention, followed by a residual convolutional branch on the concatenation of its output and its input."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = SpectralCorrelationAttention(width)
        self.dropout = nn.Dropout2d(dropout)
        self.feed = nn.Sequential()
        for kernel_size in (1, 3):
            self.feed.append(create_conv(2 * width, 2 * width, kernel_size))
            self.feed.extend([nn.LeakyReLU(0.2, inplace=True), nn.Dropout2d(dropout)])
        self.feed.append(create_conv(2 * width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = to_channels_last(x)
        attended = self.attention(self.norm(x.flatten(2).mT)).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return x + self.feed(torch.cat([self.dropout(attended), x], 1))


@register_network("essaformer")
class ESSAformer(Network):
    """Transformer that upsamples its features three times and downsamples them twice, with shared weights.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels; 256 in the ESSAformer paper. It must be a multiple of the square of each
            prime factor of `scale`, so of 4 at x2, x4 and x8.
        dropout: Probability of dropping a channel in training.

    Raises:
        InputError: If `width` is not a multiple of the square of each prime factor of `scale`.
    """

    def __init__(self, in_chans: int, scale: int, *, width: PositiveInt = 64, dropout: Probability = 0.2) -> None:
        super().__init__(in_chans, scale)
        self.first = create_conv(in_chans, width, 3)
        factors = factorize_scale(scale)
        self.up = create_upsampler(width, factors)
        self.down = nn.Sequential()
        for factor in factors:
            if width % factor**2:
                raise InputError(f"essaformer: width must be a multiple of {factor**2} at scale {scale}, got {width}")
            self.down.extend([create_conv(width, width // factor**2, 3), nn.PixelUnshuffle(factor)])
        self.fine = EncoderLayer(width, dropout)  # runs at high resolution
        self.coarse = EncoderLayer(width, dropout)  # runs at low resolution
        self.last = create_conv(width, in_chans, 3)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        low_res = self.first(to_channels_last(x))
        high_res = self.fine(self.up(low_res))
        for _ in range(REFINEMENT_COUNT):
            low_res = self.coarse(low_res + self.down(high_res))
            high_res = self.fine(high_res + self.up(low_res))
        return match_memory_format(self.last(high_res), x)
