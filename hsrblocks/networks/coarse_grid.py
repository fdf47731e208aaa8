"""A post-upsampling network: every layer runs at low resolution, on `scale**2` times fewer pixels than the output."""

import torch
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks import HFSE, BlockFactory
from hsrblocks.blocks.layers import create_conv, to_channels_last
from hsrblocks.networks.base import ResidualNetwork, register_network


class _ConvBranch(nn.Sequential):
    """The conv-ReLU-conv branch of a residual block."""

    def __init__(self, width: int) -> None:
        super().__init__(create_conv(width, width, 3), nn.ReLU(inplace=True), create_conv(width, width, 3))


@register_network("coarse_grid")
class CoarseGridNetwork(ResidualNetwork):
    """Residual convolutions and blocks at low resolution, followed by a pixel shuffle.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels.
        stages: Number of stages.
        depth: Number of residual conv-ReLU-conv blocks per stage.
        block: Block at the end of each stage, built as `block(width)`. The network adds a skip connection around it.

    Examples:
        >>> import torch
        >>> from hsrblocks.networks import CoarseGridNetwork
        >>> model = CoarseGridNetwork(in_chans=5, scale=2, width=16, stages=1, depth=1)
        >>> model(torch.rand(1, 5, 4, 6)).shape
        torch.Size([1, 5, 8, 12])
    """

    def __init__(
        self,
        in_chans: int,
        scale: int,
        *,
        width: PositiveInt = 64,
        stages: PositiveInt = 2,
        depth: PositiveInt = 4,
        block: BlockFactory = HFSE,
    ) -> None:
        super().__init__(in_chans, scale)
        self.conditioning_width = width
        self.first = create_conv(in_chans, width, 3)
        self.branches = nn.ModuleList()
        for _ in range(stages):
            self.branches.extend(_ConvBranch(width) for _ in range(depth))
            self.branches.append(block(width))
        self.last = create_conv(width, scale * scale * in_chans, 3)
        self.to(memory_format=torch.channels_last)

    @property
    def footprint(self) -> int:
        return self.scale  # less than scale**2, because only the output channels exist at high resolution

    def detail(self, x: Tensor, feature_bias: Tensor | None = None) -> Tensor:
        x = self.first(to_channels_last(x))
        if feature_bias is not None:
            x = x + feature_bias
        for branch in self.branches:
            # A convolution's output can be modified in place. An arbitrary block's may be aliased or saved by autograd.
            x = branch(x).add_(x) if isinstance(branch, _ConvBranch) else x + branch(x)
        subpixels = self.last(x).permute(0, 2, 3, 1)
        residual = rearrange(subpixels, "b h w (i j c) -> b (h i) (w j) c", i=self.scale, j=self.scale)
        return residual.permute(0, 3, 1, 2)
