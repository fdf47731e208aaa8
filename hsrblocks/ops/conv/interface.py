"""Convolution with "same" padding on the CPU: the layers, the choice of algorithm and the backward pass."""

import functools
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hsrblocks.ops.conv import winograd
from hsrblocks.ops.dispatch import has_cpu_kernels
from hsrblocks.ops.memory import allocate_buffer, allocate_image, is_channels_last, to_contiguous_nhwc
from hsrblocks.ops.torch_private import is_batched_or_dual

MIN_MACS_PER_THREAD = 2**20
MIN_COST_CHANNELS = 8  # the MAC estimate counts at least this many input channels per group
HAS_MASKED_LOADS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def has_x86_kernels(x: Tensor, *other_operands: Tensor | None) -> bool:
    """Return whether the CPU kernels that depend on masked loads (AVX2 or AVX-512) apply to `x` (B, C, H, W)."""
    return HAS_MASKED_LOADS and has_cpu_kernels(x, *other_operands) and x.dim() == 4 and x.numel() > 0


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` with faster CPU kernels for channels-last inputs, stride 1 and "same" zero padding."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        bias = self.bias
        if self.can_use_fast_path(x, weight, bias) and is_channels_last(x):
            return conv2d_same(x, weight, bias, self.dilation[0])
        return self._conv_forward(x, weight, bias)

    def can_use_fast_path(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Return whether `conv2d_same` supports these operands and this layer's configuration."""
        if not has_x86_kernels(x, weight, bias):
            return False
        out_channels, group_channels, kernel_size, kernel_width = weight.shape
        if x.shape[1] != group_channels * self.groups or (bias is not None and bias.shape != (out_channels,)):
            return False
        dilation = self.dilation[0]
        padding = dilation * (kernel_size // 2)
        has_supported_geometry = (
            kernel_width == kernel_size
            and kernel_size % 2 == 1
            and self.stride == (1, 1)
            and self.dilation[1] == dilation
            and self.padding == (padding, padding)
            and self.padding_mode == "zeros"
        )
        is_dense = self.groups == dilation == 1
        is_depthwise = group_channels == 1 and self.groups == out_channels
        return has_supported_geometry and (is_dense or is_depthwise)


class Linear(nn.Linear):
    """`nn.Linear` that uses the convolution kernels for (B, L, C) inputs if it has no bias."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight) if self.bias is None else super().forward(x)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear(x, weight)`, as a 1x1 convolution if `x` is (B, L, C) and the CPU kernels apply."""
    if x.dim() != 3 or x.shape[2] != weight.shape[1] or not has_x86_kernels(x[None], weight):
        return F.linear(x, weight)
    output = conv2d_same(x.mT[..., None], weight[..., None, None], None)
    return output.squeeze(3).mT  # unlike squeeze, indexing would copy the gradient


def conv2d_same(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int = 1) -> Tensor:
    """Compute `F.conv2d` with "same" zero padding on the CPU kernels. The caller must check `has_x86_kernels`.

    Args:
        x: The input, (B, C_in, H, W).
        weight: Dense, (C_out, C_in, K, K), or depthwise, (C_in, 1, K, K). K must be odd.
        bias: (C_out,), or None.
        dilation: Must be 1 unless the convolution is depthwise.

    Returns:
        The channels-last output, (B, C_out, H, W).
    """
    if torch.is_grad_enabled():
        return _Conv2dFunction.apply(x, weight, bias, dilation)
    return _conv2d_forward(x, weight, bias, dilation)


class _Conv2dFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        return _conv2d_forward(x, weight, bias, dilation)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = grad_outputs
        is_plain = not is_batched_or_dual(grad_output)
        if is_plain:
            grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        x, weight = ctx.saved_tensors
        needs_grad_input, needs_grad_weight, needs_grad_bias, _ = ctx.needs_input_grad
        _, group_channels, kernel_size, _ = weight.shape

        is_dense = x.shape[1] == group_channels and ctx.dilation == 1
        if not is_dense or not is_plain or not has_x86_kernels(grad_output) or torch.is_grad_enabled():
            output_mask = [needs_grad_input, needs_grad_weight, needs_grad_bias]
            return *_aten_backward(grad_output, x, weight, ctx.dilation, output_mask), None

        use_winograd = _should_use_winograd(x, weight, dilation=1)
        grad_input = grad_weight = grad_bias = None
        if needs_grad_input:
            if kernel_size == 1 or use_winograd:
                grad_input = _conv2d_forward(grad_output, weight.transpose(0, 1).flip(2, 3), None, dilation=1)
            else:  # the image is so small that transposing and flipping the weight would take longer than convolving
                grad_input, _, _ = _aten_backward(grad_output, x, weight, ctx.dilation, [True, False, False])
        if needs_grad_weight:
            compute_grad_weight = winograd.compute_grad_weight if use_winograd else _compute_grad_weight_direct
            grad_weight = compute_grad_weight(x, grad_output, kernel_size)
        if needs_grad_bias:
            grad_bias = grad_output.sum((0, 2, 3))
        return grad_input, grad_weight, grad_bias, None


def _should_use_winograd(x: Tensor, weight: Tensor, dilation: int) -> bool:
    _, group_channels, kernel_size, _ = weight.shape
    is_dense = x.shape[1] == group_channels and dilation == 1
    return kernel_size > 1 and is_dense and winograd.is_cheaper_than_direct(x, weight)


@functools.cache
def _import_direct_kernels() -> ModuleType:
    """Import numba on first use. A cached call is cheaper than an import statement in every convolution."""
    from hsrblocks.ops.conv import numba_direct

    return numba_direct


def _conv2d_forward(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    if _should_use_winograd(x, weight, dilation):
        return winograd.conv2d_forward(x, weight, bias)
    batch_size, in_channels, height, width = x.shape
    out_channels, group_channels, kernel_size, _ = weight.shape
    x = x.contiguous(memory_format=torch.channels_last)
    weight = weight.contiguous(memory_format=torch.channels_last)
    bias = None if bias is None else bias.contiguous()
    output = allocate_image(x, batch_size, out_channels, height, width)
    mac_count = batch_size * height * width * out_channels * max(group_channels, MIN_COST_CHANNELS) * kernel_size**2
    task_count = min(mac_count // MIN_MACS_PER_THREAD + 1, torch.get_num_threads())
    _import_direct_kernels().conv2d_forward(
        task_count,
        x.data_ptr(),
        weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        output.data_ptr(),
        batch_size,
        in_channels,
        height,
        width,
        out_channels,
        group_channels,
        kernel_size,
        dilation,
    )
    return output


def _aten_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, dilation: int, output_mask: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the input, weight and bias gradients that `output_mask` selects with PyTorch's own kernel."""
    out_channels, group_channels, kernel_size, _ = weight.shape
    padding = dilation * (kernel_size // 2)
    return torch.ops.aten.convolution_backward(
        grad_output,
        x,
        weight,
        bias_sizes=[out_channels],
        stride=[1, 1],
        padding=[padding, padding],
        dilation=[dilation, dilation],
        transposed=False,
        output_padding=[0, 0],
        groups=x.shape[1] // group_channels,
        output_mask=output_mask,
    )


def _compute_grad_weight_direct(x: Tensor, grad_output: Tensor, kernel_size: int) -> Tensor:
    in_channels = x.shape[1]
    out_channels = grad_output.shape[1]
    grad_pixels = to_contiguous_nhwc(grad_output).flatten(0, 2)
    thread_count = torch.get_num_threads()
    # Each pixel partition needs its own copy of the gradient, so a large weight is partitioned by channel instead.
    if len(grad_pixels) >= thread_count * out_channels:
        pixel_partitions = thread_count
        channel_partitions = 1
    else:
        pixel_partitions = 1
        channel_partitions = min(thread_count, out_channels)
    partial_sums = allocate_buffer(x, pixel_partitions, out_channels, kernel_size**2 * in_channels)
    task_count = pixel_partitions * channel_partitions
    _import_direct_kernels().compute_grad_weight(
        task_count, channel_partitions, to_contiguous_nhwc(x), grad_pixels, kernel_size, partial_sums
    )
    grad_weight = partial_sums[0] if pixel_partitions == 1 else partial_sums.sum(0)
    return grad_weight.view(out_channels, kernel_size, kernel_size, in_channels).permute(0, 3, 1, 2)
