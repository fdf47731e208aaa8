"""MambaIR (Guo et al., A Simple Baseline for Image Restoration with State-Space Model, ECCV 2024)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import ChannelNorm, SqueezeExcite, create_conv, match_memory_format, to_channels_last
from hsrblocks.blocks.vssm import StripeVSSM
from hsrblocks.networks.base import Network, register_network
from hsrblocks.networks.baselines.layers import Probability, Residual, create_upsampler, factorize_scale
from hsrblocks.ops.scan.orders import ScanOrder

UPSAMPLER_WIDTH = 64


class StateSpaceBlock(nn.Module):
    """A VSSM followed by convolutions with channel attention, each with a skip connection scaled per channel."""

    def __init__(self, width: int, order: ScanOrder, drop_path: float) -> None:
        from timm.layers import DropPath  # imported lazily because timm is slow to import

        super().__init__()
        hidden_channels = max(width // 3, 1)
        vssm = StripeVSSM(width, order=order)
        for projection in (vssm.in_proj, vssm.out_proj):
            nn.init.trunc_normal_(projection.weight, std=0.02)
        self.scan = nn.Sequential(ChannelNorm(width), vssm, DropPath(drop_path))
        self.local = nn.Sequential(
            ChannelNorm(width),
            create_conv(width, hidden_channels, 3),
            nn.GELU(),
            create_conv(hidden_channels, width, 3),
            SqueezeExcite(width, max(width // 30, 1)),
        )
        self.scan_skip = nn.Parameter(torch.ones(width))
        self.local_skip = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.scan(x).addcmul(x, self.scan_skip[:, None, None])
        return self.local(x).addcmul(x, self.local_skip[:, None, None])


@register_network("mambair")
class MambaIR(Network):
    """Residual groups of state-space blocks at low resolution, followed by a pixel-shuffle upsampler.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels; 180 in the MambaIR paper.
        groups: Number of residual groups; 6 in the MambaIR paper.
        depth: Number of state-space blocks per group.
        order: Scan order: `"stripe"`, `"window"` or `"global"`.
        drop_path: Stochastic depth rate of the last block's VSSM. The rate rises linearly from 0 at the first block.
    """

    def __init__(
        self,
        in_chans: int,
        scale: int,
        *,
        width: PositiveInt = 96,
        groups: PositiveInt = 4,
        depth: PositiveInt = 6,
        order: ScanOrder = "global",
        drop_path: Probability = 0.1,
    ) -> None:
        super().__init__(in_chans, scale)
        self.first = create_conv(in_chans, width, 3)
        drop_path_rates = torch.linspace(0, drop_path, groups * depth, device="cpu").view(groups, depth).tolist()
        residual_groups = []
        for group_rates in drop_path_rates:
            blocks = [StateSpaceBlock(width, order, rate) for rate in group_rates]
            residual_groups.append(Residual(*blocks, create_conv(width, width, 3)))
        self.body = Residual(ChannelNorm(width), *residual_groups, ChannelNorm(width), create_conv(width, width, 3))
        self.narrow = nn.Sequential(create_conv(width, UPSAMPLER_WIDTH, 3), nn.LeakyReLU(inplace=True))
        self.upsample = create_upsampler(UPSAMPLER_WIDTH, factorize_scale(scale))
        self.last = create_conv(UPSAMPLER_WIDTH, in_chans, 3)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        features = self.narrow(self.body(self.first(to_channels_last(x))))
        return match_memory_format(self.last(self.upsample(features)), x)
