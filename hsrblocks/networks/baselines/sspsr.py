"""SSPSR (Jiang et al., Learning Spatial-Spectral Prior for Super-Resolution of Hyperspectral Imagery, TCI 2020)."""

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import create_conv, match_memory_format, to_channels_last
from hsrblocks.networks.base import Network, register_network
from hsrblocks.networks.baselines.band_groups import BandGroups
from hsrblocks.networks.baselines.layers import (
    Residual,
    create_spatial_block,
    create_spectral_block,
    create_upsampler,
    factorize_scale,
)
from hsrblocks.ops.bicubic import upsample_and_convolve


@register_network("sspsr")
class SSPSR(Network):
    """Progressive upsampling by a branch shared between band groups, followed by a trunk on all bands.

    The trunk upsamples by the smallest prime factor of `scale`, and the branch by the remaining factors.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels in the branch and in the trunk; 256 in the SSPSR paper.
        depth: Number of spatial-spectral blocks in the branch and in the trunk.
        group_size: Number of bands per group.
        group_overlap: Number of bands that adjacent groups have in common. It must be less than `group_size`.

    Raises:
        InputError: If `group_overlap` is not less than `group_size`.
    """

    def __init__(
        self,
        in_chans: int,
        scale: int,
        *,
        width: PositiveInt = 64,
        depth: PositiveInt = 3,
        group_size: PositiveInt = 8,
        group_overlap: NonNegativeInt = 2,
    ) -> None:
        super().__init__(in_chans, scale)
        self.groups = BandGroups(in_chans, group_size, group_overlap)
        factors = factorize_scale(scale)
        branch_bands = self.groups.group_size
        self.branch = _create_stage(branch_bands, width, depth, factors[1:])
        self.branch.append(create_conv(width, branch_bands, 3))
        self.trunk = _create_stage(in_chans, width, depth, factors[:1])
        self.skip = create_conv(in_chans, width, 3)
        self.last = create_conv(width, in_chans, 3)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        intermediate = self.groups.merge_groups(self.branch(to_channels_last(self.groups.split_bands(x))))
        features = self.trunk(to_channels_last(intermediate))
        output = self.last(features + upsample_and_convolve(to_channels_last(x), self.scale, self.skip))
        return match_memory_format(output, x)


def _create_stage(band_count: int, width: int, depth: int, factors: list[int]) -> nn.Sequential:
    input_conv = create_conv(band_count, width, 3)
    blocks = []
    for _ in range(depth):
        blocks += [create_spatial_block(width), create_spectral_block(width)]
    return nn.Sequential(input_conv, Residual(*blocks), create_upsampler(width, factors))
