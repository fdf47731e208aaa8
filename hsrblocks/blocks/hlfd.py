"""The high- and low-frequency fusion decoder (section II-E of the paper)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.bottleneck import Bottleneck
from hsrblocks.blocks.layers import create_conv, create_depthwise_conv, to_channels_last
from hsrblocks.blocks.registry import BlockFactory, register_block
from hsrblocks.blocks.vssm import StripeVSSM


@register_block("hlfd")
class HLFD(Bottleneck):
    """High- and low-frequency fusion decoder: parallel state-space and separable-convolution branches.

    Each branch processes half of the hidden channels, and a 3x3 convolution fuses their outputs.

    Maps (B, channels, H, W) to (B, out_channels, H, W). There is no skip connection from the input to the output; use
    `x + block(x)` where the input must be preserved.

    Args:
        channels: Number of input channels.
        out_channels: Number of output channels. `None` means `channels`.
        reduction: Channel reduction ratio. The block computes on `max(channels // reduction, 8)` hidden channels,
            rounded down to an even number.
        mixer: Spatial mixing block of the global branch, built as `mixer(hidden_channels // 2)`. It must preserve the
            shape of its input. Use `functools.partial` to set its options.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import torch
        >>> from hsrblocks import HLFD
        >>> x = torch.rand(2, 48, 9, 7)
        >>> HLFD(48)(x).shape
        torch.Size([2, 48, 9, 7])
        >>> HLFD(48, out_channels=96)(x).shape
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
        super().__init__(channels, out_channels, reduction, multiple=2)
        branch_channels = self.hidden // 2
        self.mixer = mixer(branch_channels)
        self.local = nn.Sequential(
            create_depthwise_conv(branch_channels, 3), create_conv(branch_channels, branch_channels, 1)
        )
        self.join = create_conv(self.hidden, self.hidden, 3)

    def refine(self, x: Tensor) -> Tensor:
        global_input, local_input = x.chunk(2, 1)
        return x + self.join(torch.cat([self.mixer(global_input), self.local(to_channels_last(local_input))], 1))
