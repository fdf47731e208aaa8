"""Bicubic upsampling with half-pixel centers, as in `F.interpolate(mode="bicubic", align_corners=False)`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hsrblocks.ops.bicubic.banded import upsample_and_sum_taps
from hsrblocks.ops.conv import Conv2d, conv2d_same, has_x86_kernels
from hsrblocks.ops.dispatch import has_gpu_kernels
from hsrblocks.ops.torch_private import has_module_hooks

MIN_FUSED_SCALE = 3


def upsample_bicubic(x: Tensor, scale: int, add: Tensor | None = None) -> Tensor:
    """Upsample an image bicubically, and optionally add a residual.

    Args:
        x: The low-resolution image, (B, C, H, W).
        scale: The upsampling factor.
        add: A residual with the shape of the output. The CPU kernel adds it without another pass over memory.

    Returns:
        The high-resolution image, (B, C, scale * H, scale * W).
    """
    if has_x86_kernels(x, add):
        return upsample_and_sum_taps(x, scale, kernel_size=1, addend=add)
    if has_gpu_kernels(x) and not (x.requires_grad and torch.is_grad_enabled()):
        from hsrblocks.ops.bicubic.triton_kernels import launch_bicubic

        high_res = launch_bicubic(x, scale)
    else:
        high_res = F.interpolate(x, scale_factor=scale, mode="bicubic")
    return high_res if add is None else high_res + add


def upsample_and_convolve(x: Tensor, scale: int, conv: nn.Module) -> Tensor:
    """Compute `conv(upsample_bicubic(x, scale))`, fused if the CPU kernels apply and `conv` has no hooks.

    Both operations are linear, so each tap of `conv` can mix the channels at low resolution, which divides its
    multiply-accumulates by `scale ** 2`.

    Args:
        x: The low-resolution image, (B, C_in, H, W).
        scale: The upsampling factor.
        conv: The convolution layer.

    Returns:
        The high-resolution features, (B, C_out, scale * H, scale * W).
    """
    if type(conv) is not Conv2d or not _should_fuse_conv(x, scale, conv):
        return conv(upsample_bicubic(x, scale))
    tap_weight = conv.weight.permute(3, 2, 0, 1).reshape(-1, x.shape[1], 1, 1)
    taps = conv2d_same(x, tap_weight, None)
    bias = None if conv.bias is None else conv.bias[:, None, None]
    return upsample_and_sum_taps(taps, scale, conv.kernel_size[0], bias)


def _should_fuse_conv(x: Tensor, scale: int, conv: Conv2d) -> bool:
    # The fused path does not call `conv`, so it would skip the hooks.
    if has_module_hooks(conv) or scale < MIN_FUSED_SCALE:
        return False
    return conv.groups == conv.dilation[0] == 1 and conv.can_use_fast_path(x, conv.weight, conv.bias)
