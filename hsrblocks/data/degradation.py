"""Degradation model from high resolution (HR) to low resolution (LR): PSF blur, downsampling and noise."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from hsrblocks.config.validation import Options
from hsrblocks.errors import InputError, ShapeError

SIGMAS_PER_FWHM = 2 * math.sqrt(2 * math.log(2))


class Degradation(Options):
    """Sensor model `low_res = downsample(psf * high_res) + noise`, with one point spread function (PSF) for all bands.

    Args:
        type: The PSF. `bicubic` equals `F.interpolate(mode="bicubic", antialias=True)`. `matlab` is MATLAB's
            `imresize`, which has the same kernel with symmetric padding. `box` is average pooling. `gaussian`
            requires either `sigma` or `fwhm`.
        sigma: Standard deviation of the Gaussian PSF, in HR pixels.
        fwhm: Full width at half maximum of the Gaussian PSF, in LR pixels, as in sensor data sheets.
        size: Size of the Gaussian kernel in HR pixels, plus one if symmetry requires it. Defaults to `8 * sigma`.
        phase: Sampling phase. `centre` samples the center of each HR block, and `corner` its first pixel.
        snr: Signal-to-noise ratio of additive white Gaussian noise, in dB relative to the mean square of each band.
            `None` adds no noise.

    Raises:
        ValueError: If a value is out of range, or `sigma`, `fwhm` and `size` are inconsistent with `type`.

    Examples:
        >>> import torch
        >>> from hsrblocks.data.degradation import Degradation
        >>> Degradation(type="box")(torch.arange(4.0).expand(1, 1, 2, 4), scale=2)
        tensor([[[[0.5000, 2.5000]]]])
    """

    type: Literal["bicubic", "matlab", "box", "gaussian"] = "bicubic"
    sigma: Annotated[float, Field(ge=0.05, le=64)] | None = None
    fwhm: Annotated[float, Field(ge=0.1, le=8)] | None = None
    size: Annotated[int, Field(ge=1, le=513)] | None = None
    phase: Literal["centre", "corner"] = "centre"
    snr: Annotated[float, Field(ge=-20, le=200)] | None = None

    @model_validator(mode="after")
    def _check_gaussian_parameters(self) -> Self:
        if self.type == "gaussian" and (self.sigma is None) == (self.fwhm is None):
            raise InputError(
                "type 'gaussian' requires either sigma (in HR pixels) or fwhm (in LR pixels), "
                f"got sigma={self.sigma} and fwhm={self.fwhm}"
            )
        if self.type != "gaussian" and (self.sigma or self.fwhm or self.size):
            raise InputError(f"sigma, fwhm and size require type 'gaussian', got type {self.type!r}")
        return self

    @classmethod
    def parse(cls, text: str, source: str = "blur") -> Self:
        """Parse a PSF type followed by comma-separated options, such as `"gaussian,fwhm=1.2"`.

        Args:
            text: The type and the `key=value` options. Case and spaces are ignored.
            source: Name of the parameter or flag that `text` came from, for error messages.

        Returns:
            The degradation that `text` describes.

        Raises:
            InputError: If the type, a key or a value is invalid.
        """
        psf_type, *options = text.lower().replace(" ", "").split(",")
        return cls.from_mapping({"type": psf_type} | dict(option.partition("=")[::2] for option in options), source)

    def __call__(self, high_res: Tensor, scale: int, generator: torch.Generator | None = None) -> Tensor:
        """Blur and downsample a batch of images, then add noise.

        Args:
            high_res: HR images of shape (B, C, H, W).
            scale: Downsampling factor.
            generator: Random number generator for the noise, on the device of `high_res`.

        Returns:
            LR images of shape (B, C, H // scale, W // scale), in float32 or a wider input dtype.

        Raises:
            ShapeError: If `high_res` is not 4-D, or `scale` is not between 1 and `min(H, W)`.
        """
        if high_res.ndim != 4 or not 1 <= scale <= min(high_res.shape[2:]):
            raise ShapeError(
                "expected high_res of shape (B, C, H, W) with 1 <= scale <= min(H, W), "
                f"got shape {tuple(high_res.shape)} and scale={scale}"
            )
        image = high_res.permute(0, 2, 3, 1).to(torch.promote_types(high_res.dtype, torch.float32))
        for dim in (1, 2):
            # Accumulate tap by tap: a convolution or matmul could lose precision to TF32 or autocast.
            indices, weights = _compute_filter_taps(self, image.shape[dim], scale, image.device, image.dtype)
            windows = image.index_select(dim, indices).movedim(dim, 2).unfold(2, len(weights), scale)
            image = windows[..., 0] * weights[0]
            for tap_index in range(1, len(weights)):
                image.addcmul_(windows[..., tap_index], weights[tap_index])
            image = image.movedim(2, dim)
        if self.snr is not None:
            noise = torch.randn(image.shape, generator=generator, device=image.device, dtype=image.dtype)
            band_rms = image.square().mean((1, 2), keepdim=True).sqrt()
            image = image + noise * band_rms * 10 ** (-self.snr / 20)
        return image.contiguous().permute(0, 3, 1, 2)

    def upsample_aligned(self, low_res: Tensor, scale: int) -> Tensor:
        """Upsample by bicubic interpolation on a grid that is aligned with the sampling `phase`.

        Args:
            low_res: LR images of shape (B, C, H, W).
            scale: Upsampling factor.

        Returns:
            Images of shape (B, C, scale * H, scale * W).
        """

        def make_grid_coordinates(size: int) -> Tensor:
            positions = torch.arange(size * scale).to(low_res) - self.get_sample_offset(scale)
            return (2 * positions / scale + 1) / size - 1

        height, width = low_res.shape[2:]
        coordinates = torch.meshgrid(make_grid_coordinates(width), make_grid_coordinates(height), indexing="xy")
        grid = torch.stack(coordinates, -1).expand(len(low_res), -1, -1, -1)
        return F.grid_sample(low_res, grid, "bicubic", "border", align_corners=False)

    def compute_matrix(self, size: int, scale: int) -> Tensor:
        """Return the matrix (size, scale * size) that blurs and downsamples one axis, without noise."""
        indices, weights = _compute_filter_taps(self, size * scale, scale, torch.device("cpu"), torch.float32)
        columns = indices.unfold(0, len(weights), scale)
        return weights.new_zeros(size, size * scale).scatter_add_(1, columns, weights[..., 0].T)

    def compute_mtf(self, frequencies: Sequence[float], scale: int) -> Tensor:
        """Return the signed modulation transfer function of the PSF at `frequencies`, in cycles per LR pixel."""
        kernel, first_index = _compute_psf(self, scale)
        offsets = (torch.arange(len(kernel), dtype=kernel.dtype) + first_index - self.get_sample_offset(scale)) / scale
        return torch.outer(kernel.new_tensor(frequencies), 2 * math.pi * offsets).cos() @ kernel / kernel.sum()

    def get_fwhm(self, scale: int) -> float | None:
        """Return the full width at half maximum of a Gaussian PSF in LR pixels, or `None` for another type."""
        return self.sigma * SIGMAS_PER_FWHM / scale if self.sigma else self.fwhm

    def get_sample_offset(self, scale: int) -> float:
        """Return the position of the first LR sample, in HR pixels."""
        return (scale - 1) / 2 if self.phase == "centre" else 0.0

    def __str__(self) -> str:
        parameters = self.model_dump(exclude={"type"}, exclude_defaults=True)
        return ", ".join([f"{self.type} blur", *(f"{key} {value}" for key, value in parameters.items())])


def _compute_psf(degradation: Degradation, scale: int) -> tuple[Tensor, int]:
    """Return the unnormalized 1-D PSF of the first LR sample, and the HR index of its first tap."""
    sigma = degradation.sigma or (degradation.fwhm or 0) * scale / SIGMAS_PER_FWHM
    if degradation.type == "gaussian":
        radius = (degradation.size or max(8 * sigma, 1)) / 2
    elif degradation.type == "box":
        radius = scale / 2
    else:
        radius = 2 * scale - 0.5
    offset = degradation.get_sample_offset(scale)
    first_index = math.ceil(offset - radius)
    last_index = math.floor(offset + radius)
    distance = (torch.arange(first_index, last_index + 1, dtype=torch.float64) - offset).abs()

    if degradation.type == "gaussian":
        kernel = (-0.5 * (distance / sigma).square()).exp()
    elif degradation.type == "box":
        kernel = (scale / 2 + 0.5 - distance).clamp(max=1)
    else:
        x = distance / scale  # Keys' cubic kernel with a = -1/2
        kernel = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return kernel, first_index


@functools.lru_cache(maxsize=256)
def _compute_filter_taps(
    degradation: Degradation, size: int, scale: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the source indices that pad an axis of `size` pixels, and the filter weights (taps, size // scale, 1)."""
    with torch.inference_mode(False):  # cached inference tensors could not be used by autograd later
        kernel, first_index = _compute_psf(degradation, scale)
        indices = torch.arange(first_index, first_index + (size // scale - 1) * scale + len(kernel))

        # PyTorch's bicubic drops the taps outside the image and renormalizes. The other types pad by reflection.
        is_used = ((indices >= 0) & (indices < size)) | (degradation.type != "bicubic")
        weights = is_used.unfold(0, len(kernel), scale) * kernel
        weights = weights / weights.sum(1, keepdim=True)

        border_repeats = int(degradation.type == "matlab" or size == 1)  # symmetric padding repeats the border pixel
        period = 2 * (size - 1 + border_repeats)
        wrapped_indices = indices % period
        reflected_indices = wrapped_indices.minimum(period - border_repeats - wrapped_indices)
        return reflected_indices.to(device), weights.T[..., None].to(device, dtype).contiguous()
