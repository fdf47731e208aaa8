"""Basic layers and memory-format helpers shared by blocks and networks."""

import torch
from torch import Tensor, nn

from hsrblocks.ops.conv import Conv2d
from hsrblocks.ops.memory import is_channels_last
from hsrblocks.ops.torch_private import is_func_transform_active


def create_conv(
    in_channels: int, out_channels: int, kernel_size: int, *, groups: int = 1, dilation: int = 1, bias: bool = True
) -> nn.Conv2d:
    """Create a zero-padded convolution that preserves the height and width. `kernel_size` must be odd."""
    padding = dilation * (kernel_size // 2)
    return Conv2d(in_channels, out_channels, kernel_size, padding=padding, dilation=dilation, groups=groups, bias=bias)


def create_depthwise_conv(channels: int, kernel_size: int, *, dilation: int = 1) -> nn.Conv2d:
    return create_conv(channels, channels, kernel_size, groups=channels, dilation=dilation)


def to_channels_last(x: Tensor) -> Tensor:
    # vmap does not support this memory format, and no kernel that requires it runs inside a transform.
    return x if is_func_transform_active() else x.contiguous(memory_format=torch.channels_last)


def match_memory_format(x: Tensor, reference: Tensor) -> Tensor:
    """Make `x` contiguous unless `reference` is channels-last.

    Blocks compute in channels-last format, but a caller that passes a contiguous tensor may call `.view` on the result.
    """
    return x if is_channels_last(reference) else x.contiguous()


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channel axis of (B, C, H, W)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation channel attention on (B, groups * channels, H, W).

    Args:
        channels: Number of channels per group.
        hidden_channels: Number of hidden units per group.
        groups: Number of channel groups, each gated independently with its own weights.
        bias: Whether the two 1x1 convolutions have a bias.
        activation: Class of the activation between them.
    """

    def __init__(
        self,
        channels: int,
        hidden_channels: int,
        groups: int = 1,
        *,
        bias: bool = True,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        self.fc1 = create_conv(groups * channels, groups * hidden_channels, 1, groups=groups, bias=bias)
        self.activation = activation()
        self.fc2 = create_conv(groups * hidden_channels, groups * channels, 1, groups=groups, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        channel_means = x.mean((2, 3), keepdim=True)
        return x * self.fc2(self.activation(self.fc1(channel_means))).sigmoid()
