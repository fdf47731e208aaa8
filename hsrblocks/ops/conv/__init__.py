"""Convolution and linear layers with custom CPU kernels."""

from hsrblocks.ops.conv.interface import Conv2d, Linear, conv2d_same, has_x86_kernels, linear

__all__ = ["Conv2d", "Linear", "conv2d_same", "has_x86_kernels", "linear"]
