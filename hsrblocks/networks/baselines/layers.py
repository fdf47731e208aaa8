"""Layers shared by several baseline networks."""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from hsrblocks.blocks.layers import SqueezeExcite, create_conv

Probability = Annotated[float, Field(ge=0, lt=1)]

SSPSR_RESIDUAL_SCALE = 0.1


class Residual(nn.Sequential):
    """Sequential layers with a skip connection: `x + residual_scale * layers(x)`."""

    def __init__(self, *layers: nn.Module, residual_scale: float = 1.0) -> None:
        super().__init__(*layers)
        self.residual_scale = residual_scale

    def forward(self, x: Tensor) -> Tensor:
        return x.add(super().forward(x), alpha=self.residual_scale)


def create_spatial_block(width: int) -> Residual:
    """Create SSPSR's spatial residual module."""
    return Residual(
        create_conv(width, width, 3),
        nn.ReLU(inplace=True),
        create_conv(width, width, 3),
        residual_scale=SSPSR_RESIDUAL_SCALE,
    )


def create_spectral_block(width: int, groups: int = 1) -> Residual:
    """Create SSPSR's spectral attention residual module, with separate weights for each of `groups` channel groups."""
    channels = groups * width
    return Residual(
        create_conv(channels, channels, 1, groups=groups),
        nn.ReLU(inplace=True),
        create_conv(channels, channels, 1, groups=groups),
        SqueezeExcite(width, max(width // 16, 1), groups),
        residual_scale=SSPSR_RESIDUAL_SCALE,
    )


def factorize_scale(scale: int) -> list[int]:
    """Return the prime factors of `scale` in ascending order, which are the stages of a pixel-shuffle upsampler."""
    for factor in range(2, scale + 1):
        if scale % factor == 0:
            return [factor, *factorize_scale(scale // factor)]
    return []


def create_upsampler(width: int, factors: list[int]) -> nn.Sequential:
    """Create a 3x3 convolution and a pixel shuffle for each of `factors`, preserving the channel count `width`."""
    upsampler = nn.Sequential()
    for factor in factors:
        upsampler.extend([create_conv(width, factor**2 * width, 3), nn.PixelShuffle(factor)])
    return upsampler
