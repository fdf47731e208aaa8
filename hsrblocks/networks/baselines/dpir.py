"""DPIR's non-local U-Net (Zhang et al., Plug-and-Play Image Restoration with Deep Denoiser Prior, TPAMI 2021)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import create_conv, match_memory_format, to_channels_last
from hsrblocks.networks.base import ResidualNetwork, register_network
from hsrblocks.ops.bicubic import upsample_and_convolve

LEVEL_COUNT = 3


class NonLocal(nn.Module):
    """Residual self-attention over all pixels, computed on `width // 2` channels (Wang et al., CVPR 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = create_conv(width, 3 * (width // 2), 1)
        self.out = create_conv(width // 2, width, 1)
        self.norm = nn.BatchNorm2d(width, eps=1e-4, momentum=0.9)

    def forward(self, x: Tensor) -> Tensor:
        # The fused kernel avoids the (H * W, H * W) attention matrix, but requires a head axis and contiguous channels.
        q, k, v = self.qkv(x).flatten(2).mT.contiguous()[:, None].chunk(3, 3)
        attended = F.scaled_dot_product_attention(q, k, v, scale=1.0)[:, 0]
        return x + self.norm(self.out(attended.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)))


@register_network("dpir")
class DPIR(ResidualNetwork):
    """U-Net on the bicubic upsampling of the input, with a non-local block before and after its deepest level.

    This is the network in the DPIR repository whose size matches Table II of the HSRMamba paper. It is not DRUNet.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels at full resolution. Each of the three levels doubles it.
        depth: Number of 3x3 convolutions per level, in the encoder and in the decoder.
    """

    def __init__(self, in_chans: int, scale: int, *, width: PositiveInt = 64, depth: PositiveInt = 1) -> None:
        super().__init__(in_chans, scale)
        self.first = create_conv(in_chans, width, 3)
        self.down = nn.ModuleList()
        self.up = nn.ModuleList()
        for level in range(LEVEL_COUNT):
            channels = width * 2**level
            encoder_layers = [
                *_create_conv_layers(channels, depth),
                nn.Conv2d(channels, 2 * channels, 2, stride=2),
                nn.ReLU(inplace=True),
            ]
            decoder_layers = [
                nn.ConvTranspose2d(2 * channels, channels, 2, stride=2),
                nn.ReLU(inplace=True),
                *_create_conv_layers(channels, depth),
            ]
            if level == LEVEL_COUNT - 1:
                encoder_layers.insert(0, NonLocal(channels))
                decoder_layers.append(NonLocal(channels))
            self.down.append(nn.Sequential(*encoder_layers))
            self.up.insert(0, nn.Sequential(*decoder_layers))
        self.bottom = nn.Sequential(*_create_conv_layers(width * 2**LEVEL_COUNT, depth + 1))
        self.last = create_conv(width, in_chans, 3)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return match_memory_format(super().forward(x), x)

    def detail(self, x: Tensor) -> Tensor:
        x = upsample_and_convolve(to_channels_last(x), self.scale, self.first).relu_()
        height, width = x.shape[2:]
        pad_bottom = -height % 2**LEVEL_COUNT
        pad_right = -width % 2**LEVEL_COUNT
        skips = [F.pad(x, (0, pad_right, 0, pad_bottom), mode="replicate") if pad_bottom or pad_right else x]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = self.bottom(skips[-1])
        for up in self.up:
            x = up(x + skips.pop())
        return self.last(x[:, :, :height, :width] + skips.pop()[:, :, :height, :width])


def _create_conv_layers(width: int, conv_count: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for _ in range(conv_count):
        layers += [create_conv(width, width, 3), nn.ReLU(inplace=True)]
    return layers
