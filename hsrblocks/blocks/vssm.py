"""The vision state-space module (VSSM) with stripe scanning (section II-B of the paper)."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import create_conv, create_depthwise_conv, match_memory_format, to_channels_last
from hsrblocks.blocks.registry import register_block
from hsrblocks.ops.conv import Linear, linear
from hsrblocks.ops.dispatch import has_cpu_kernels, has_gpu_kernels
from hsrblocks.ops.scan import ScanInputs, run_scan
from hsrblocks.ops.scan.orders import DIRECTION_COUNT, ScanOrder, get_scan_indices

# The initial step size delta is log-uniform in this range.
MIN_INITIAL_DELTA = 0.001
MAX_INITIAL_DELTA = 0.1
MIN_INNER_CHANNELS = 4  # a LayerNorm over two channels outputs only +1 and -1
# Up to this width, one full-rank matrix product is faster on the CPU than two products of very low rank.
MAX_CPU_MERGED_PROJECTION_CHANNELS = 64


@register_block("stripe_vssm")
class StripeVSSM(nn.Module):
    """MambaIR's gated vision state-space module, with a selective scan in four directions of a configurable order.

    Maps (B, channels, H, W) to (B, out_channels, H, W). There is no skip connection from the input to the output; use
    `x + block(x)` where the input must be preserved.

    Args:
        channels: Number of input channels.
        out_channels: Number of output channels. `None` means `channels`.
        order: Scan order: `"stripe"`, `"window"` or `"global"`. See `hsrblocks.ops.scan_order`.
        stripe_length: Width of a stripe, or height and width of a window, in pixels. Unused by the `"global"` order.
        state: State dimension per channel (Mamba's `d_state`).
        expand: Channel count of the scan branch and of the gate, as a multiple of `channels`. The count is at least 4.
        bias: Whether the input projection has a bias.

    Raises:
        InputError: If an argument is out of range.

    Examples:
        >>> import torch
        >>> from hsrblocks import StripeVSSM
        >>> x = torch.rand(2, 48, 9, 7)
        >>> StripeVSSM(48)(x).shape
        torch.Size([2, 48, 9, 7])
        >>> StripeVSSM(48, out_channels=96)(x).shape
        torch.Size([2, 96, 9, 7])
    """

    def __init__(
        self,
        channels: int,
        out_channels: int | None = None,
        *,
        order: ScanOrder = "stripe",
        stripe_length: PositiveInt = 4,
        state: PositiveInt = 16,
        expand: PositiveFloat = 2.0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.order = order
        self.stripe_length = stripe_length
        self.state = state
        self._captured_indices: dict[int, Tensor] = {}  # like the weights, these must outlive a CUDA graph
        inner_channels = max(int(expand * channels), MIN_INNER_CHANNELS)
        dt_rank = math.ceil(channels / 16)
        self.in_proj = create_conv(channels, 2 * inner_channels, 1, bias=bias)
        self.local = create_depthwise_conv(inner_channels, 3)
        self.bc_proj = Linear(inner_channels, DIRECTION_COUNT * 2 * state, bias=False)
        self.dt_down = _create_uniform_parameter(DIRECTION_COUNT, dt_rank, inner_channels)
        self.dt_up = _create_uniform_parameter(DIRECTION_COUNT, inner_channels, dt_rank)
        log_delta = torch.empty(DIRECTION_COUNT, inner_channels)
        log_delta.uniform_(math.log(MIN_INITIAL_DELTA), math.log(MAX_INITIAL_DELTA))
        self.dt_bias = nn.Parameter(log_delta.exp().expm1().log())  # softplus(dt_bias) is the initial delta
        self.A_log = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(DIRECTION_COUNT, inner_channels, 1))
        self.D = nn.Parameter(torch.ones(DIRECTION_COUNT, inner_channels))
        self.norm = nn.LayerNorm(inner_channels)
        self.out_proj = create_conv(inner_channels, out_channels or channels, 1, bias=False)

    def no_weight_decay(self) -> set[str]:
        """Return the names of the state-space parameters, which are excluded from weight decay."""
        return {"A_log", "D", "dt_bias"}

    def extra_repr(self) -> str:
        return f"order={self.order!r}, stripe_length={self.stripe_length}, state={self.state}"

    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        branch, gate = self.in_proj(to_channels_last(x)).chunk(2, 1)
        pixels = F.silu(self.local(to_channels_last(branch))).permute(0, 2, 3, 1)
        pixels = pixels.reshape(batch_size, height * width, -1)
        delta = self._project_delta(pixels)
        B, C = self.bc_proj(pixels).unflatten(2, (DIRECTION_COUNT, -1)).chunk(2, 3)
        order = get_scan_indices(height, width, self.order, self.stripe_length, x.device, self._captured_indices)
        u = pixels[:, :, None].expand_as(delta)
        inputs = ScanInputs(u, delta, -self.A_log.exp(), B, C, self.D, self.dt_bias, order, softplus=True)
        scanned = run_scan(inputs)[0].sum(2).view(batch_size, height, width, -1)  # sums the directions
        return match_memory_format(self.out_proj(self.norm(scanned).permute(0, 3, 1, 2) * F.silu(gate)), x)

    def _project_delta(self, pixels: Tensor) -> Tensor:
        """Project `pixels` (B, H * W, C) to step sizes (B, H * W, directions, C), before the bias and the softplus."""
        is_narrow = pixels.shape[2] <= MAX_CPU_MERGED_PROJECTION_CHANNELS
        if (is_narrow and has_cpu_kernels(pixels)) or has_gpu_kernels(pixels):
            merged_weight = torch.bmm(self.dt_up, self.dt_down).flatten(0, 1)
            return linear(pixels, merged_weight).unflatten(2, (DIRECTION_COUNT, -1))
        low_rank = F.linear(pixels, self.dt_down.flatten(0, 1)).unflatten(2, (DIRECTION_COUNT, -1))
        return torch.einsum("blgr,gdr->blgd", low_rank, self.dt_up)


def _create_uniform_parameter(*shape: int) -> nn.Parameter:
    """Initialize as `nn.Linear` does, with the last axis as the fan-in."""
    bound = shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
