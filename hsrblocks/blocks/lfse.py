"""The low-frequency spectral encoder (section II-C of the paper)."""

from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.bottleneck import Bottleneck
from hsrblocks.blocks.layers import ChannelNorm, SqueezeExcite
from hsrblocks.blocks.registry import BlockFactory, register_block
from hsrblocks.blocks.vssm import StripeVSSM


@register_block("lfse")
class LFSE(Bottleneck):
    """Low-frequency spectral encoder: a state-space branch and channel attention gate each other.

    Maps (B, channels, H, W) to (B, out_channels, H, W). There is no skip connection from the input to the output; use
    `x + block(x)` where the input must be preserved.

    Args:
        channels: Number of input channels.
        out_channels: Number of output channels. `None` means `channels`.
        reduction: Channel reduction ratio. The block computes on `max(channels // reduction, 8)` hidden channels.
        mixer: Spatial mixing block of the global branch, built as `mixer(hidden_channels)`. It must preserve the
            shape of its input. Use `functools.partial` to set its options.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import torch
        >>> from hsrblocks import LFSE
        >>> x = torch.rand(2, 48, 9, 7)
        >>> LFSE(48)(x).shape
        torch.Size([2, 48, 9, 7])
        >>> LFSE(48, out_channels=96)(x).shape
        torch.Size([2, 96, 9, 7])
    """

    def __init__(
        self,
        channels: int,
        out_channels: int | None = None,
        *,
        reduction: PositiveInt = 8,
        mixer: BlockFactory = StripeVSSM,
    ) -> None:
        super().__init__(channels, out_channels, reduction)
        self.norm = ChannelNorm(self.hidden)
        self.mixer = mixer(self.hidden)
        # SiLU, because with as few as 4 hidden units every ReLU can become permanently inactive.
        self.attention = SqueezeExcite(self.hidden, max(self.hidden // 16, 4), bias=False, activation=nn.SiLU)

    def refine(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        return x.addcmul(self.mixer(normalized).sigmoid(), self.attention(normalized).sigmoid())
