"""The bottleneck base class of LFSE, HFSE and HLFD, and the plain block that replaces them in ablations."""

from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import ChannelNorm, create_conv, match_memory_format, to_channels_last
from hsrblocks.blocks.registry import BlockFactory, register_block
from hsrblocks.blocks.vssm import StripeVSSM

MIN_HIDDEN_CHANNELS = 8  # a LayerNorm over fewer channels discards too much information


class Bottleneck(nn.Module):
    """Base class of blocks made of a 1x1 convolution (`head`), `refine`, and a 3x3 convolution (`tail`).

    A subclass implements `refine`, which receives `self.hidden` channels.

    Args:
        channels: Number of input channels.
        out_channels: Number of output channels. `None` means `channels`.
        reduction: Channel reduction ratio. `hidden` is `max(channels // reduction, 8)`.
        multiple: `hidden` is rounded down to a multiple of this value.

    Examples:
        >>> import torch
        >>> from hsrblocks.blocks.bottleneck import Bottleneck
        >>> class ReluBottleneck(Bottleneck):
        ...     def refine(self, x):
        ...         return x.relu()
        >>> ReluBottleneck(48, 96, reduction=4)(torch.rand(2, 48, 9, 7)).shape
        torch.Size([2, 96, 9, 7])
    """

    def __init__(self, channels: int, out_channels: int | None, reduction: int, multiple: int = 1) -> None:
        super().__init__()
        self.hidden = max(channels // reduction, MIN_HIDDEN_CHANNELS) // multiple * multiple
        self.head = create_conv(channels, self.hidden, 1)
        self.tail = create_conv(self.hidden, out_channels or channels, 3)

    def refine(self, x: Tensor) -> Tensor:
        """Transform the output of `head`.

        Args:
            x: Hidden features (B, hidden, H, W), in channels-last memory format.

        Returns:
            The input of `tail`, of the same shape as `x`.
        """
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.tail(match_memory_format(self.refine(to_channels_last(self.head(x))), x))


@register_block("vssm_bottleneck")
class VSSMBottleneck(Bottleneck):
    """Bottleneck around a single residual vision state-space module (VSSM).

    It is the replacement for LFSE, HFSE and HLFD that the text of the paper describes for the ablation in Table III.

    Maps (B, channels, H, W) to (B, out_channels, H, W). There is no skip connection from the input to the output; use
    `x + block(x)` where the input must be preserved.

    Args:
        channels: Number of input channels.
        out_channels: Number of output channels. `None` means `channels`.
        reduction: Channel reduction ratio. The block computes on `max(channels // reduction, 8)` hidden channels.
        mixer: Spatial mixing block after the LayerNorm, built as `mixer(hidden_channels)`. It must preserve the
            shape of its input. Use `functools.partial` to set its options.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import torch
        >>> from hsrblocks.blocks import VSSMBottleneck
        >>> x = torch.rand(2, 48, 9, 7)
        >>> VSSMBottleneck(48)(x).shape
        torch.Size([2, 48, 9, 7])
        >>> VSSMBottleneck(48, out_channels=96)(x).shape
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

    def refine(self, x: Tensor) -> Tensor:
        return x + self.mixer(self.norm(x))
