"""The HSRMamba architecture (Fig. 2 of the paper): a U-Net that downsamples by DWT and upsamples by IWT."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks import DWT, HFSE, HLFD, IWT, LFSE, BlockFactory
from hsrblocks.blocks.layers import create_conv, to_channels_last
from hsrblocks.networks.base import ResidualNetwork, register_network
from hsrblocks.ops.bicubic import upsample_and_convolve


@register_network("wavelet_unet")
class WaveletUNet(ResidualNetwork):
    """Wavelet U-Net that predicts a residual from the bicubic upsampling of its input.

    The upsampled input passes through a convolutional head, the U-Net and a convolutional tail. One additional DWT
    precedes the U-Net; its high-frequency sub-bands bypass the U-Net unchanged.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels at full resolution. Each level doubles it.
        levels: Number of U-Net levels, from 1 to 6, not counting the initial DWT.
        wave: Wavelet name, as in PyWavelets. Any other than `"haar"` requires the `wavelets` extra.
        low: Encoder block for each level's low-frequency input. It doubles the channel count, so it must accept
            `out_channels`.
        high: Encoder block for each level's three concatenated high-frequency sub-bands. It preserves the channel
            count.
        fuse: Decoder block applied after each level's IWT. It halves the channel count, so it must accept
            `out_channels`.

    Examples:
        >>> import torch
        >>> from hsrblocks.networks import WaveletUNet
        >>> model = WaveletUNet(in_chans=5, scale=2, width=8, levels=1)
        >>> model(torch.rand(1, 5, 4, 6)).shape
        torch.Size([1, 5, 8, 12])
    """

    def __init__(
        self,
        in_chans: int,
        scale: int,
        *,
        width: PositiveInt = 64,
        levels: Annotated[int, Field(ge=1, le=6)] = 3,
        wave: str = "haar",
        low: BlockFactory = LFSE,
        high: BlockFactory = HFSE,
        fuse: BlockFactory = HLFD,
    ) -> None:
        super().__init__(in_chans, scale)
        self.conditioning_width = width
        level_widths = [width * 2**level for level in range(levels)]
        self.first = create_conv(in_chans, width, 5)
        self.head = create_conv(width, width, 3)
        self.dwt = DWT(wave)
        self.iwt = IWT(wave)
        self.low = nn.ModuleList(low(channels, out_channels=2 * channels) for channels in level_widths)
        self.high = nn.ModuleList(high(3 * 2 * channels) for channels in level_widths)  # 3 sub-bands of `low`'s output
        self.fuse = nn.ModuleList(fuse(2 * channels, out_channels=channels) for channels in level_widths)
        self.tail = create_conv(width, width, 5)
        self.last = create_conv(width, in_chans, 3)
        self.to(memory_format=torch.channels_last)

    def detail(self, x: Tensor, feature_bias: Tensor | None = None) -> Tensor:
        x = self.head(upsample_and_convolve(to_channels_last(x), self.scale, self.first).relu_())
        if feature_bias is not None:
            x = x + feature_bias
        size = x.shape[2:]
        x, high_freq = self.dwt(x)
        x = self.iwt(self._forward_level(x, 0), high_freq, size)
        del high_freq  # lowers the peak memory of the full-resolution tail
        x = self.tail(x).relu_()
        return self.last(x)

    def _forward_level(self, x: Tensor, level: int) -> Tensor:
        """Run U-Net level `level` and all deeper levels, preserving the shape of `x`."""
        low_freq, high_freq = self.dwt(self.low[level](x))
        high_freq = self.high[level](high_freq)
        if level + 1 < len(self.low):
            low_freq = self._forward_level(low_freq, level + 1)
        return self.fuse[level](self.iwt(low_freq, high_freq, x.shape[2:]))
