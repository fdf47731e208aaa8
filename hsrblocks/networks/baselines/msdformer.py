"""MSDformer (Chen et al., Multiscale Deformable Transformer for Hyperspectral Image Super-Resolution, TGRS 2023)."""

import functools

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import ChannelNorm, create_conv, match_memory_format, to_channels_last
from hsrblocks.blocks.matching_attention import apply_channel_attention
from hsrblocks.errors import InputError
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

TAP_COUNT = 9  # sampling positions of a 3x3 kernel


class DeformableConv(nn.Module):
    """3x3 deformable convolution with learned offsets, bilinear sampling and zero padding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offsets = create_conv(width, 2 * TAP_COUNT, 3)  # all row offsets, then all column offsets
        self.mix = nn.Conv1d(width * TAP_COUNT, width, 1, bias=False)  # Conv2d would copy its input to channels-last
        nn.init.zeros_(self.offsets.weight)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        grid_dtype = torch.promote_types(x.dtype, torch.float32)  # half precision cannot index a large image
        row_offsets, column_offsets = self.offsets(x).to(grid_dtype).chunk(2, 1)
        tap_indices = torch.arange(TAP_COUNT, device=x.device)[:, None, None]
        rows = row_offsets + (tap_indices // 3 - 1 + torch.arange(height, device=x.device)[:, None])
        columns = column_offsets + (tap_indices % 3 - 1 + torch.arange(width, device=x.device))
        grid = torch.stack([(2 * columns + 1) / width, (2 * rows + 1) / height], 4) - 1
        samples = F.grid_sample(x.to(grid_dtype).contiguous(), grid.flatten(1, 2), align_corners=False)
        return self.mix(samples.to(x.dtype).reshape(batch_size, -1, height * width)).unflatten(2, (height, width))


class DeformableAttention(nn.Module):
    """Attention across channels, with queries from a deformable convolution."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query = DeformableConv(width)
        # The query third is unused, as in the original. It is kept because all published parameter counts include it.
        self.qkv = create_conv(width, 3 * width, 1, bias=False)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.out = create_conv(width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        _, k, v = self.qkv(x).chunk(3, 1)
        return self.out(apply_channel_attention(self.query(x), k, v, self.temperature))


class GroupEncoder(nn.Module):
    """Encodes each band group with shared dilated convolutions, followed by per-group spectral attention."""

    def __init__(self, groups: BandGroups, width: int) -> None:
        super().__init__()
        self.groups = groups
        self.dilated = nn.ModuleList(
            create_conv(groups.group_size, width, 3, dilation=dilation) for dilation in (1, 3, 5)
        )
        self.activation = nn.PReLU()
        self.spatial = create_spatial_block(width)
        self.spectral = create_spectral_block(width, groups.group_count)
        self.to_bands = create_conv(
            groups.group_count * width, groups.group_count * groups.group_size, 1, groups=groups.group_count
        )
        self.out = create_conv(groups.band_count, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = to_channels_last(self.groups.split_bands(x))
        branches = [self.activation(conv(x)) for conv in self.dilated]
        x = self.spatial(functools.reduce(torch.add, branches))
        x = rearrange(x, "(b g) c h w -> b h w (g c)", g=self.groups.group_count).permute(0, 3, 1, 2)
        return self.out(to_channels_last(self.groups.merge_groups(self.to_bands(self.spectral(x)))))


@register_network("msdformer")
class MSDformer(Network):
    """Band-group encoder and deformable transformer at low resolution, followed by a pixel-shuffle upsampler.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels. It must be a multiple of `heads`.
        depth: Number of transformer blocks. Each except the first is followed by a 3x3 convolution.
        heads: Number of attention heads.
        group_size: Number of bands per group.
        group_overlap: Number of bands that adjacent groups have in common. It must be less than `group_size`.

    Raises:
        InputError: If `width` is not a multiple of `heads`, or `group_overlap` is not less than `group_size`.
    """

    def __init__(
        self,
        in_chans: int,
        scale: int,
        *,
        width: PositiveInt = 240,
        depth: PositiveInt = 4,
        heads: PositiveInt = 6,
        group_size: PositiveInt = 8,
        group_overlap: NonNegativeInt = 0,
    ) -> None:
        super().__init__(in_chans, scale)
        if width % heads:
            raise InputError(f"msdformer: width must be a multiple of heads ({heads}), got {width}")
        self.encoder = GroupEncoder(BandGroups(in_chans, group_size, group_overlap), width)
        layers: list[nn.Module] = [_create_transformer_block(width, heads)]
        for _ in range(depth - 1):
            layers += [_create_transformer_block(width, heads), create_conv(width, width, 3)]
        self.body = Residual(*layers)
        self.upsample = create_upsampler(width, factorize_scale(scale))
        self.skip = create_conv(in_chans, width, 3)
        self.last = create_conv(width, in_chans, 3)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        features = self.upsample(self.body(self.encoder(x)))
        output = self.last(features + upsample_and_convolve(to_channels_last(x), self.scale, self.skip))
        return match_memory_format(output, x)


def _create_transformer_block(width: int, heads: int) -> nn.Sequential:
    return nn.Sequential(
        Residual(ChannelNorm(width), DeformableAttention(width, heads)),
        Residual(ChannelNorm(width), create_conv(width, 4 * width, 1), nn.GELU(), create_conv(4 * width, width, 1)),
    )
