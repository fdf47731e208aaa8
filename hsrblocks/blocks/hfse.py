"""The high-frequency spatial encoder (section II-D of the paper)."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.bottleneck import Bottleneck
from hsrblocks.blocks.layers import ChannelNorm, create_conv, create_depthwise_conv
from hsrblocks.blocks.registry import BlockFactory, register_block
from hsrblocks.blocks.vssm import StripeVSSM


@register_block("hfse")
class HFSE(Bottleneck):
    """High-frequency spatial encoder: a state-space branch gates a learned blend of two local scales.

    Maps (B, channels, H, W) to (B, out_channels, H, W). There is no skip connection from the input to the output; use
    `x + block(x)` where the input must be preserved.

    Args:
        channels: Number of input channels.
        out_channels: Number of output channels. `None` means `channels`.
        reduction: Channel reduction ratio. The block computes on `max(channels // reduction, 8)` hidden channels.
        global_kernel: Kernel size of the convolution before the mixer: 1, 3, 5 or 7.
        local_kernel: Kernel size of the first depthwise convolution of the local branch: 1, 3, 5 or 7.
        mixer: Spatial mixing block of the global branch, built as `mixer(hidden_channels)`. It must preserve the
            shape of its input. Use `functools.partial` to set its options.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import torch
        >>> from hsrblocks import HFSE
        >>> x = torch.rand(2, 48, 9, 7)
        >>> HFSE(48)(x).shape
        torch.Size([2, 48, 9, 7])
        >>> HFSE(48, out_channels=96)(x).shape
        torch.Size([2, 96, 9, 7])
    """

    def __init__(
        self,
        channels: int,
        out_channels: int | None = None,
        *,
        reduction: PositiveInt = 8,
        global_kernel: Literal[1, 3, 5, 7] = 3,
        local_kernel: Literal[1, 3, 5, 7] = 5,
        mixer: BlockFactory = StripeVSSM,
    ) -> None:
        super().__init__(channels, out_channels, reduction)
        self.global_conv = create_conv(self.hidden, self.hidden, global_kernel)
        self.norm = ChannelNorm(self.hidden)
        self.mixer = mixer(self.hidden)
        self.local_conv = create_depthwise_conv(self.hidden, local_kernel)
        self.fine = create_depthwise_conv(self.hidden, 3)
        self.dilated = create_depthwise_conv(self.hidden, 3, dilation=2)
        self.alpha = nn.Parameter(torch.tensor(0.5))

    def refine(self, x: Tensor) -> Tensor:
        local = self.local_conv(x)
        undilated = self.fine(local)
        dilated = self.dilated(local)
        undilated_weight = (2 * self.alpha - 1).sigmoid()  # Eq. 1: e^a / (e^a + e^(1 - a))
        blend = dilated.lerp(undilated, undilated_weight.to(undilated.dtype))
        return x.addcmul(self.mixer(self.norm(self.global_conv(x))), blend)
