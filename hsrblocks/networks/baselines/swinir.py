"""SwinIR (Liang et al., Image Restoration Using Swin Transformer, ICCV Workshops 2021), with spandrel's layers."""

import warnings
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from hsrblocks.blocks.layers import match_memory_format, to_channels_last
from hsrblocks.errors import InputError, import_optional
from hsrblocks.networks.base import Network, register_network
from hsrblocks.networks.baselines.layers import Probability

MASKED_LOGIT = -100.0  # added to masked attention logits, as in the original


@register_network("swinir")
class SwinIR(Network):
    """Residual groups of shifted-window attention at low resolution, followed by a pixel-shuffle upsampler.

    Requires the `baselines` extra. The layers come from spandrel, but the forward pass is reimplemented: spandrel's
    builds a mask on the CPU in every layer, cannot pad an image smaller than half a window, and treats any three-band
    input as RGB.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor.
        width: Number of feature channels; 180 in the classical SwinIR. It must be a multiple of `heads`.
        groups: Number of residual groups; 6 in the classical SwinIR.
        depth: Number of attention layers per group.
        heads: Number of attention heads.
        window: Height and width of an attention window, in low-resolution pixels, from 2 to 64.
        mlp_ratio: Hidden width of each MLP, as a multiple of `width`.
        upsampler: `"pixelshuffledirect"` for one convolution and one pixel shuffle, or `"pixelshuffle"` for the
            classical SwinIR's multi-stage upsampler, which requires `scale` to be 3 or a power of 2.
        drop_path: Stochastic depth rate of the last layer. The rate rises linearly from 0 at the first layer.

    Raises:
        InputError: If `width` is not a multiple of `heads`, or `upsampler` does not support `scale`.
        UnavailableError: If spandrel is not installed.
    """

    def __init__(
        self,
        in_chans: int,
        scale: int,
        *,
        width: PositiveInt = 60,
        groups: PositiveInt = 4,
        depth: PositiveInt = 6,
        heads: PositiveInt = 6,
        window: Annotated[int, Field(ge=2, le=64)] = 8,
        mlp_ratio: PositiveFloat = 2.0,
        upsampler: Literal["pixelshuffledirect", "pixelshuffle"] = "pixelshuffledirect",
        drop_path: Probability = 0.1,
    ) -> None:
        super().__init__(in_chans, scale)
        if width % heads:
            raise InputError(f"swinir: width must be a multiple of heads ({heads}), got {width}")
        if upsampler == "pixelshuffle" and scale != 3 and scale.bit_count() > 1:
            raise InputError(f"swinir: scale must be 3 or a power of 2 with upsampler='pixelshuffle', got {scale}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # spandrel calls deprecated torch functions
            source = import_optional("spandrel.architectures.SwinIR", "baselines").SwinIR(
                img_size=2 * window,  # spandrel disables window shifting for small images
                in_chans=in_chans,
                embed_dim=width,
                depths=[depth] * groups,
                num_heads=[heads] * groups,
                window_size=window,
                mlp_ratio=mlp_ratio,
                drop_path_rate=drop_path,
                upscale=scale,
                upsampler=upsampler,
            )
        self.window = window
        self.first = source.conv_first
        self.first_norm = source.patch_embed.norm
        self.groups = source.layers
        self.last_norm = source.norm
        self.join = source.conv_after_body
        if upsampler == "pixelshuffle":
            self.upsample = nn.Sequential(source.conv_before_upsample, source.upsample, source.conv_last)
        else:
            self.upsample = source.upsample
        for group in self.groups:
            for layer in group.residual_group.blocks:
                layer.attn_mask = None  # this buffer is specific to img_size, and would be saved in the state_dict
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        pad_bottom = -height % self.window
        pad_right = -width % self.window
        padded = x
        if pad_bottom or pad_right:
            can_reflect = pad_bottom < height and pad_right < width
            padded = F.pad(x, (0, pad_right, 0, pad_bottom), "reflect" if can_reflect else "replicate")
        shallow_features = self.first(to_channels_last(padded))
        high_res = self.upsample(shallow_features + self._extract_deep_features(shallow_features))
        return match_memory_format(high_res[:, :, : height * self.scale, : width * self.scale], x)

    def _extract_deep_features(self, shallow_features: Tensor) -> Tensor:
        x = self.first_norm(shallow_features.permute(0, 2, 3, 1))
        mask = self._create_shift_mask(x)
        for group in self.groups:
            features = x
            for layer in group.residual_group.blocks:
                features = features + layer.drop_path(self._apply_attention(layer, layer.norm1(features), mask))
                features = features + layer.drop_path(layer.mlp(layer.norm2(features)))
            x = x + group.conv(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.join(self.last_norm(x).permute(0, 3, 1, 2))

    def _apply_attention(self, layer: Any, x: Tensor, mask: Tensor) -> Tensor:
        """Apply the (shifted) window attention of `layer` to `x` (B, H, W, C)."""
        shift = layer.shift_size
        row_count = x.shape[1] // self.window
        column_count = x.shape[2] // self.window
        windows = self._partition_windows(x.roll((-shift, -shift), (1, 2)) if shift else x)
        windows = layer.attn(windows, mask if shift else None)
        x = rearrange(windows, "(b h w) (i j) c -> b (h i) (w j) c", h=row_count, w=column_count, i=self.window)
        return x.roll((shift, shift), (1, 2)) if shift else x

    def _partition_windows(self, x: Tensor) -> Tensor:
        return rearrange(x, "b (h i) (w j) c -> (b h w) (i j) c", i=self.window, j=self.window)

    def _create_shift_mask(self, x: Tensor) -> Tensor:
        """Create the mask that blocks attention between pixels that are adjacent only after the cyclic shift."""
        _, height, width, _ = x.shape
        shift = self.window // 2
        is_wrapped_row = torch.arange(height, device=x.device) >= height - shift
        is_wrapped_column = torch.arange(width, device=x.device) >= width - shift
        region_ids = self._partition_windows((2 * is_wrapped_row[:, None] + is_wrapped_column)[None, :, :, None])
        return (region_ids != region_ids.mT).to(x.dtype) * MASKED_LOGIT
