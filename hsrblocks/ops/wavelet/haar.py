"""The orthonormal Haar wavelet transform of images with even height and width."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from hsrblocks.ops.dispatch import has_cpu_kernels, has_gpu_kernels, validate_kernel_gradients
from hsrblocks.ops.memory import allocate_image, is_channels_last, to_contiguous_nhwc


def apply_butterfly(top_left: Any, top_right: Any, bottom_left: Any, bottom_right: Any) -> tuple[Any, Any, Any, Any]:
    """Map the four pixels of a 2x2 block to its four subband coefficients, low-pass first.

    The map is its own inverse. The CPU kernel compiles this function, so it must also work on SIMD vectors.
    """
    top_low = (top_left + top_right) * 0.5
    bottom_low = (bottom_left + bottom_right) * 0.5
    top_high = (top_left - top_right) * 0.5
    bottom_high = (bottom_left - bottom_right) * 0.5
    return top_low + bottom_low, top_low - bottom_low, top_high + bottom_high, top_high - bottom_high


class Haar:
    """The Haar `Wavelet`, with CPU and GPU kernels for channels-last inputs."""

    def decompose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if _can_use_kernel(x):
            return _DecomposeFunction.apply(x)
        low, *high_subbands = apply_butterfly(
            x[..., ::2, ::2], x[..., ::2, 1::2], x[..., 1::2, ::2], x[..., 1::2, 1::2]
        )
        return low, torch.cat(high_subbands, 1)

    def reconstruct(self, low: Tensor, high: Tensor) -> Tensor:
        if _can_use_kernel(low) and (low.dtype, low.device) == (high.dtype, high.device):
            return _ReconstructFunction.apply(low, high)
        corners = apply_butterfly(low, *high.chunk(3, 1))
        if is_channels_last(low):
            blocks = torch.stack([corner.permute(0, 2, 3, 1) for corner in corners], 3)
            return rearrange(blocks, "b h w (i j) c -> b (h i) (w j) c", i=2).permute(0, 3, 1, 2)
        top_left, top_right, bottom_left, bottom_right = corners
        even_rows = torch.stack((top_left, top_right), 4).flatten(3)
        odd_rows = torch.stack((bottom_left, bottom_right), 4).flatten(3)
        return torch.stack([even_rows, odd_rows], 3).flatten(2, 3)


def _can_use_kernel(x: Tensor) -> bool:
    return (has_cpu_kernels(x) or has_gpu_kernels(x)) and is_channels_last(x)


def _launch_kernel(image: Tensor, low: Tensor, high: Tensor, inverse: bool) -> None:
    """Write `low` and `high` from `image` or, if `inverse`, write `image` from them."""
    if image.is_cpu:
        from hsrblocks.ops.wavelet.numba_kernels import launch_haar
    else:
        from hsrblocks.ops.wavelet.triton_kernels import launch_haar

    batch_size, _, height, _ = low.shape
    row_count = batch_size * height
    launch_haar(row_count, to_contiguous_nhwc(image), to_contiguous_nhwc(low), to_contiguous_nhwc(high), inverse)


class _DecomposeFunction(torch.autograd.Function):
    """The forward transform. It is orthonormal, so its backward pass is the inverse transform, and vice versa."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, channels, height, width = x.shape
        low = allocate_image(x, batch_size, channels, height // 2, width // 2)
        high = allocate_image(x, batch_size, 3 * channels, height // 2, width // 2)
        _launch_kernel(x, low, high, inverse=False)
        return low, high

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Tensor:
        validate_kernel_gradients(*grad_outputs)
        return _ReconstructFunction.apply(*grad_outputs)


class _ReconstructFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, low: Tensor, high: Tensor) -> Tensor:
        batch_size, channels, height, width = low.shape
        image = allocate_image(low, batch_size, channels, 2 * height, 2 * width)
        _launch_kernel(image, low, high, inverse=True)
        return image

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
        validate_kernel_gradients(*grad_outputs)
        return _DecomposeFunction.apply(*grad_outputs)
