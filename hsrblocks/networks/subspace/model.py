"""Sensor-independent super-resolution: PCA gives the spectral basis, and the network learns only spatial detail."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from hsrblocks.blocks import BlockFactory
from hsrblocks.blocks.contract import Contract
from hsrblocks.blocks.layers import to_channels_last
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.networks.base import Network
from hsrblocks.networks.subspace.conditioning import (
    BLUR_CODE_SIZE,
    MAX_FWHM,
    MIN_FWHM,
    BlurEmbedding,
    encode_blur,
    encode_default_blur,
)
from hsrblocks.networks.subspace.consistency import enforce_consistency
from hsrblocks.networks.subspace.pca import compute_principal_components, normalize_local_contrast
from hsrblocks.networks.subspace.windows import Window, WindowGrid, crop_window
from hsrblocks.ops.bicubic import upsample_bicubic
from hsrblocks.ops.projection import add_projected_residual

SUBSPACE_CONTRACT = Contract("B C H W -> B C scale*H scale*W")

# Limits on one batch of windows. Feature pixels bound the memory of the network, and input values that of the PCA.
MAX_FEATURE_PIXELS_PER_BATCH = 2**16
MAX_FEATURE_PIXELS_PER_CUDA_BATCH = 2**22
MAX_INPUT_VALUES_PER_BATCH = 2**20
MAX_INPUT_VALUES_PER_CUDA_BATCH = 2**26


class SpectralSubspace(Network):
    """Wrapper that runs a network on principal components, so that it accepts any band count in any units.

    The wrapped network predicts a residual for each principal component of the high-pass filtered input. The residuals
    are projected back to the bands and added to the bicubic upsampling of the input. The PCA statistics must come from
    an area the size of a training patch, so a larger input is processed in overlapping windows that are blended.

    Args:
        network: Factory of the wrapped `Network`, called as `network(components, scale)`.
        scale: Upsampling factor.
        components: Number of principal components, which is the wrapped network's `in_chans`.
        window: Maximum height and width of a window, in low-resolution pixels. At least 4.
        overlap: Minimum overlap between adjacent windows, in low-resolution pixels. At most half of `window`.
        blur_conditioning: Whether the network receives the sensor's PSF as an input, so that `forward` accepts `blur`.

    Raises:
        InputError: If `overlap` exceeds half of `window`, or the wrapped network does not support `blur_conditioning`.

    Examples:
        >>> import torch
        >>> from hsrblocks.networks import CoarseGridNetwork, SpectralSubspace
        >>> model = SpectralSubspace(CoarseGridNetwork, scale=2)
        >>> model(torch.rand(1, 31, 4, 6)).shape
        torch.Size([1, 31, 8, 12])
        >>> model(torch.rand(1, 103, 4, 6)).shape
        torch.Size([1, 103, 8, 12])
    """

    def __init__(
        self,
        network: BlockFactory,
        scale: int,
        *,
        components: PositiveInt = 8,
        window: Annotated[int, Field(ge=4)] = 32,
        overlap: NonNegativeInt = 6,
        blur_conditioning: bool = False,
    ) -> None:
        super().__init__(None, scale)
        if 2 * overlap > window:
            raise InputError(f"subspace: overlap must be at most half of window ({window}), got {overlap}")
        self.components = components
        self.window = window
        self.overlap = overlap
        wrapped_network = network(components, scale)
        assert isinstance(wrapped_network, Network)
        self.network = wrapped_network
        self.network.start_near_bicubic()
        self.is_blur_conditioned = blur_conditioning
        self.blur_embedding: BlurEmbedding | None = None
        if blur_conditioning:
            if wrapped_network.conditioning_width is None:
                raise InputError(f"subspace: {type(wrapped_network).__name__} does not support blur_conditioning")
            self.blur_embedding = BlurEmbedding(wrapped_network.conditioning_width, scale)

    def supports_blur(self, degradation: Degradation) -> bool:
        return self._get_unsupported_blur_reason(degradation) is None

    def set_default_blur(self, degradation: Degradation | None) -> None:
        """Set the PSF that a blur-conditioned network assumes if `forward` is given none.

        Args:
            degradation: The degradation that the network is fine-tuned on, or `None` for the narrow default.
        """
        if self.blur_embedding is not None:
            self.blur_embedding.default_code.copy_(encode_default_blur(degradation, self.scale))

    def resolve_blur(self, blur: Degradation | str | None) -> tuple[Degradation | None, Tensor | None]:
        """Validate the `blur` argument of `forward`.

        Args:
            blur: As in `forward`.

        Returns:
            The degradation if `blur` states one, and the blur code (1, 4) if the network is conditioned.

        Raises:
            InputError: If `blur` is malformed, or the weights were not trained for it.
        """
        if blur is None:
            return None, None if self.blur_embedding is None else self.blur_embedding.default_code[None]
        if isinstance(blur, str) and blur.strip().lower() == "auto":
            return None, None if self.blur_embedding is None else torch.zeros(1, BLUR_CODE_SIZE)
        degradation = Degradation.parse(blur) if isinstance(blur, str) else blur
        if not isinstance(degradation, Degradation):
            raise InputError(f"blur: expected a Degradation, text such as 'gaussian,fwhm=1.2', or 'auto', got {blur!r}")
        if reason := self._get_unsupported_blur_reason(degradation):
            raise InputError(f"blur: {reason}")
        return degradation, encode_blur(degradation, self.scale)[None]

    def prepare(self, x: Tensor) -> tuple[Tensor, ...]:
        """Compute the PCA of `x` as a single window.

        Args:
            x: Low-resolution cube (B, C, H, W).

        Returns:
            Coefficients (B, H * W, components), basis (B, components, C) and, in eval mode only, confidence
            (B, C, H, W). Training omits the confidence because it is not an input of the wrapped network.
        """
        with torch.autocast(x.device.type, enabled=False):
            return compute_principal_components(
                _to_compute_format(x), self.components, return_confidence=not self.training
            )

    def forward(
        self, x: Tensor, *prepared: Tensor, blur: Degradation | str | None = None, blur_code: Tensor | None = None
    ) -> Tensor:
        """Super-resolve a batch of cubes.

        Args:
            x: Low-resolution cubes (B, C, H, W).
            *prepared: Empty, or the result of `prepare(x)` if `x` fits one window.
            blur: The sensor's PSF, as a `Degradation` or as text such as `"gaussian,fwhm=1.2"`. The output is then
                corrected so that this degradation maps it back to `x`. `None` assumes a narrow PSF, or the one that the
                weights were fine-tuned on. `"auto"` infers the PSF from `x`, and oversharpens defocused scenes.
            blur_code: Blur codes (B, 4) or (1, 4) in place of `blur`. They skip the consistency correction.

        Returns:
            High-resolution cubes (B, C, scale * H, scale * W).

        Raises:
            InputError: If `x` contains NaN or infinity, or `blur` is outside the range of the training PSFs.
        """
        SUBSPACE_CONTRACT.check(type(self).__name__, {}, [x])
        degradation = None
        if blur_code is None:
            degradation, blur_code = self.resolve_blur(blur)
        elif blur is not None:
            raise InputError("pass either blur or blur_code, not both")
        feature_bias = None if self.blur_embedding is None else self.blur_embedding(blur_code).expand(len(x), -1, 1, 1)
        batch_size, _, height, width = x.shape
        low_res = _to_compute_format(x)
        can_synchronize = not prepared and not torch.compiler.is_compiling()
        # The sum is the cheaper test, but it can overflow on finite values.
        if can_synchronize and not low_res.sum().isfinite() and not low_res.isfinite().all():
            raise InputError(
                "the input contains NaN or infinite values; fill them, or use hsrblocks.super_resolve, "
                "which fills nodata pixels"
            )
        windows = WindowGrid(height, width, self.window, self.overlap)
        if prepared and len(windows) > 1:
            raise InputError(
                f"CUDA graph capture requires an input of at most one window ({self.window}x{self.window} "
                f"low-resolution pixels), got {height}x{width}; use smaller patches, or set cuda_graph to false"
            )

        high_res = upsample_bicubic(low_res, self.scale)
        for window_batch in windows.iterate_batches(self._get_max_batch_pixels(x)):
            crops = torch.cat([crop_window(low_res, window) for window in window_batch])
            coefficients, basis, *optional_confidence = prepared or self.prepare(crops)
            coefficients = coefficients.unflatten(1, crops.shape[2:]).permute(0, 3, 1, 2)
            residual = self._predict_residual(coefficients, feature_bias, windows, window_batch).permute(0, 2, 3, 1)

            residuals = residual.split(batch_size)
            bases = basis.split(batch_size)
            confidences = optional_confidence[0].split(batch_size) if optional_confidence else None
            with torch.autocast(x.device.type, enabled=False):
                for index, window in enumerate(window_batch):
                    confidence = None if confidences is None else confidences[index]
                    add_projected_residual(
                        crop_window(high_res, window, self.scale), residuals[index], bases[index], confidence
                    )
        if degradation is not None:
            with torch.autocast(x.device.type, enabled=False):
                high_res = enforce_consistency(high_res, low_res, degradation)
        return high_res.to(x.dtype)

    def _get_unsupported_blur_reason(self, degradation: Degradation) -> str | None:
        if self.blur_embedding is None:
            return "these weights were trained without blur conditioning; omit blur, or use a pretrained model"
        trained = self.get_trained_degradation()
        if trained is not None and trained.model_dump(exclude={"snr"}) == degradation.model_dump(exclude={"snr"}):
            return None
        if trained is not None and trained.phase != "centre":
            return f"these weights were fine-tuned on {trained} and accept only that, got {degradation}"
        fwhm = degradation.get_fwhm(self.scale)
        if degradation.phase == "centre" and (fwhm is None or MIN_FWHM <= fwhm <= MAX_FWHM):
            return None
        return (
            f"expected phase centre and a bicubic, matlab or box PSF, or a gaussian with fwhm from {MIN_FWHM} to "
            f"{MAX_FWHM} low-resolution pixels, got {degradation}; fine-tune the weights for another PSF"
        )

    def _get_max_batch_pixels(self, x: Tensor) -> int:
        """Return the maximum total area of a batch of windows, in low-resolution pixels per sample of `x`."""
        batch_size, band_count = x.shape[:2]
        max_feature_pixels = MAX_FEATURE_PIXELS_PER_CUDA_BATCH if x.is_cuda else MAX_FEATURE_PIXELS_PER_BATCH
        max_input_values = MAX_INPUT_VALUES_PER_CUDA_BATCH if x.is_cuda else MAX_INPUT_VALUES_PER_BATCH
        return min(max_feature_pixels // self.network.footprint, max_input_values // band_count) // batch_size

    def _predict_residual(
        self, coefficients: Tensor, feature_bias: Tensor | None, windows: WindowGrid, window_batch: list[Window]
    ) -> Tensor:
        """Predict the high-resolution residual of `coefficients` (windows * B, K, H, W), weighted for blending."""
        normalized, contrast = normalize_local_contrast(coefficients)
        gain = F.interpolate(contrast, scale_factor=self.scale, mode="bilinear")
        if len(windows) > 1:
            batch_size = len(coefficients) // len(window_batch)
            weights = torch.stack([windows.compute_blend_weights(window, self.scale) for window in window_batch])
            gain = gain * weights.to(gain).repeat_interleave(batch_size, 0)[:, None]
        network_dtype = next(self.parameters()).dtype
        inputs = [to_channels_last(normalized).to(network_dtype)]
        if feature_bias is not None:
            inputs.append(feature_bias.repeat(len(window_batch), 1, 1, 1))
        residual = self.network.detail(*inputs)
        return residual.to(coefficients.dtype).mul_(gain)


def _to_compute_format(x: Tensor) -> Tensor:
    """Convert `x` to channels-last and to at least float32, because raw sensor counts overflow in half precision."""
    return to_channels_last(x.to(torch.promote_types(x.dtype, torch.float32)))
