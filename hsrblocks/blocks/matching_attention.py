"""The block that replaces LFSE, HFSE and HLFD in the published ablation results (Table III of the paper).

It is the high-frequency block of Wave-Mamba (Zou et al., ACM Multimedia 2024), with its own input as the guide.
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.bottleneck import Bottleneck
from hsrblocks.blocks.layers import ChannelNorm, create_conv, create_depthwise_conv, to_channels_last
from hsrblocks.blocks.registry import register_block


def apply_channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    """Apply multi-head attention across channels, with the cosine similarity over pixels as the logit.

    `q`, `k`, `v` and the result are (B, C, H, W). `temperature` (heads, 1, 1) multiplies the logits.
    """
    head_shape = (temperature.shape[0], -1)
    queries = q.flatten(2).unflatten(1, head_shape)
    keys = k.flatten(2).unflatten(1, head_shape)
    values = v.flatten(2).unflatten(1, head_shape)
    similarity = F.normalize(queries, dim=3) @ F.normalize(keys, dim=3).mT
    return to_channels_last(((similarity * temperature).softmax(3) @ values).reshape(v.shape))


def gather_nearest_channels(x: Tensor, guide: Tensor) -> Tensor:
    """Return, for each channel of `x`, the channel of `guide` nearest in L2 distance. All are (B, C, H, W)."""
    compute_dtype = torch.promote_types(x.dtype, torch.float32)  # half-precision rounding would change the argmin
    with torch.autocast(x.device.type, enabled=False):
        queries = x.detach().flatten(2).to(compute_dtype)
        candidates = guide.detach().flatten(2).to(compute_dtype)
        # The squared distance without the query's norm, which does not affect the argmin.
        indices = (candidates.square().sum(2)[:, None] - 2 * queries @ candidates.mT).argmin(2)
    pixels = guide.permute(0, 2, 3, 1)
    return pixels.gather(3, indices[:, None, None].expand_as(pixels)).permute(0, 3, 1, 2)


class ChannelMatching(nn.Module):
    """Gated convolutions over the input concatenated with its nearest channels in a guide tensor."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = create_conv(2 * channels, 2 * channels, 1)
        self.value = create_conv(2 * channels, 2 * channels, 3, bias=False)
        self.out = create_conv(2 * channels, channels, 3, bias=False)

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        concatenated = torch.cat([x, gather_nearest_channels(x, guide).to(x.dtype)], 1)
        return self.out(self.value(concatenated) * self.gate(concatenated).sigmoid())


@register_block("matching_attention")
class MatchingAttention(Bottleneck):
    """Bottleneck around channel attention and a feed-forward layer, each with nearest-channel matching.

    The attention queries and the feed-forward features are each fused with their nearest channels in the normalized
    hidden input.

    Maps (B, channels, H, W) to (B, out_channels, H, W). There is no skip connection from the input to the output; use
    `x + block(x)` where the input must be preserved.

    Args:
        channels: Number of input channels.
        out_channels: Number of output channels. `None` means `channels`.
        reduction: Channel reduction ratio. The block computes on `max(channels // reduction, 8)` hidden channels.
        residual: Whether to add the output of the 1x1 head once more before the 3x3 tail, as the published model does
            where this block replaces HFSE.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import torch
        >>> from hsrblocks.blocks import MatchingAttention
        >>> x = torch.rand(2, 48, 9, 7)
        >>> MatchingAttention(48)(x).shape
        torch.Size([2, 48, 9, 7])
        >>> MatchingAttention(48, out_channels=96)(x).shape
        torch.Size([2, 96, 9, 7])
    """

    def __init__(
        self, channels: int, out_channels: int | None = None, *, reduction: PositiveInt = 8, residual: bool = False
    ) -> None:
        super().__init__(channels, out_channels, reduction)
        hidden = self.hidden
        self.residual = residual
        self.guide_norm = ChannelNorm(hidden, eps=1e-6)
        self.attention_norm = ChannelNorm(hidden, eps=1e-6)
        self.feed_norm = ChannelNorm(hidden, eps=1e-6)
        self.qkv = nn.Sequential(create_conv(hidden, 3 * hidden, 1), create_depthwise_conv(3 * hidden, 3))
        self.query_match = ChannelMatching(hidden)
        self.temperature = nn.Parameter(torch.ones(1, 1, 1))
        self.attention_out = create_conv(hidden, hidden, 1)
        self.feed_in = nn.Sequential(create_conv(hidden, hidden, 1), create_depthwise_conv(hidden, 3))
        self.feed_match = ChannelMatching(hidden)
        self.feed_out = nn.Sequential(create_depthwise_conv(hidden, 3), nn.GELU(), create_conv(hidden, hidden, 1))

    def refine(self, x: Tensor) -> Tensor:
        guide = self.guide_norm(x)
        q, k, v = self.qkv(self.attention_norm(x)).chunk(3, 1)
        y = x + self.attention_out(apply_channel_attention(self.query_match(q, guide), k, v, self.temperature))
        y = y + self.feed_out(self.feed_match(self.feed_in(self.feed_norm(y)), guide))
        return x + y if self.residual else y
