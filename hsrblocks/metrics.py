"""Image quality metrics: PSNR, SSIM, SAM and ERGAS.

Each function takes two tensors (B, bands, H, W) or (bands, H, W), or two NumPy arrays (H, W, bands), and computes in
float64. Values where `truth` is NaN or infinite are nodata, and are excluded.

`convention="standard"` is what most of the literature reports. `convention="paper"` is the scoring used for the
tables of the HSRMamba paper.
"""

from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.errors import InputError, ShapeError, make_unknown_name_error

Image = Tensor | np.ndarray
Convention = Literal["standard", "paper"]

_VALUES_PER_CHUNK = {"cpu": 2**17, "cuda": 2**24}  # keeps the float64 copies in the cache
_DEFAULT_VALUES_PER_CHUNK = 2**20
_SSIM_WINDOW_SIZE = 7
_SSIM_GAUSSIAN_RADIUS = 5
_SSIM_GAUSSIAN_SIGMA = 1.5
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2
_PAPER_ERGAS_SCALE = 4


def psnr(prediction: Image, truth: Image, data_range: float = 1.0, *, convention: Convention = "standard") -> Tensor:
    """Compute the peak signal-to-noise ratio (PSNR) in dB. Higher is better.

    Args:
        prediction: The super-resolved image: a tensor (B, bands, H, W) or (bands, H, W), or an array (H, W, bands).
        truth: The ground truth, with the same shape.
        data_range: The peak value. The paper convention ignores it.
        convention: "standard" averages the PSNR of each band (MPSNR). "paper" computes one mean squared error over
            all bands, and uses the maximum of `truth` as the peak.

    Returns:
        The mean over the batch, as a float64 scalar.

    Raises:
        ShapeError: If the shapes differ or are not those of an image.
        InputError: If `data_range` is not positive and finite, or `convention` is unknown.

    Examples:
        >>> import torch
        >>> from hsrblocks import metrics
        >>> truth = torch.rand(1, 31, 16, 16)
        >>> round(metrics.psnr(truth + 0.01, truth).item(), 2)
        40.0
    """
    prediction, truth = _to_batch_pair(prediction, truth)
    squared_errors, _, pixel_counts = _compute_band_sums(prediction, truth)
    if not _is_paper_convention(convention):
        return _compute_masked_mean(_convert_mse_to_psnr(squared_errors / pixel_counts, data_range), pixel_counts > 0)
    peak = truth.where(truth.isfinite(), -torch.inf).amax((1, 2, 3)).double()
    return (10 * (peak.square() * pixel_counts.sum(1) / squared_errors.sum(1)).log10()).mean()


def band_psnr(prediction: Image, truth: Image, data_range: float = 1.0) -> Tensor:
    """Compute the PSNR of each band in dB.

    Args:
        prediction: The super-resolved image: a tensor (B, bands, H, W) or (bands, H, W), or an array (H, W, bands).
        truth: The ground truth, with the same shape.
        data_range: The peak value.

    Returns:
        A float64 tensor (B, bands), which is NaN for a band that contains only nodata.

    Raises:
        ShapeError: If the shapes differ or are not those of an image.
        InputError: If `data_range` is not positive and finite.

    Examples:
        >>> import torch
        >>> from hsrblocks import metrics
        >>> truth = torch.rand(1, 2, 16, 16)
        >>> error = torch.tensor([0.1, 0.01]).view(1, 2, 1, 1)
        >>> metrics.band_psnr(truth + error, truth).round().tolist()
        [[20.0, 40.0]]
    """
    squared_errors, _, pixel_counts = _compute_band_sums(*_to_batch_pair(prediction, truth))
    return _convert_mse_to_psnr(squared_errors / pixel_counts, data_range)


def ssim(prediction: Image, truth: Image, data_range: float = 1.0, *, convention: Convention = "standard") -> Tensor:
    """Compute the structural similarity index (SSIM), averaged over windows and bands. Higher is better.

    Windows that contain nodata are excluded.

    Args:
        prediction: The super-resolved image: a tensor (B, bands, H, W) or (bands, H, W), or an array (H, W, bands).
        truth: The ground truth, with the same shape.
        data_range: The dynamic range of the values. The paper convention ignores it.
        convention: "standard" uses 7x7 uniform windows, like scikit-image. "paper" uses the defaults of torchmetrics:
            11x11 Gaussian windows, and a dynamic range computed from the data.

    Returns:
        The mean over the batch, as a float64 scalar.

    Raises:
        ShapeError: If the shapes differ or are not those of an image, or the image is smaller than 7x7.
        InputError: If `data_range` is not positive and finite, or `convention` is unknown.

    Examples:
        >>> import torch
        >>> from hsrblocks import metrics
        >>> truth = torch.rand(1, 31, 16, 16)
        >>> round(metrics.ssim(truth, truth).item(), 4)
        1.0
    """
    prediction, truth = _to_batch_pair(prediction, truth)
    is_paper = _is_paper_convention(convention)
    height, width = truth.shape[2:]
    if min(height, width) < _SSIM_WINDOW_SIZE:
        raise ShapeError(f"SSIM needs at least {_SSIM_WINDOW_SIZE}x{_SSIM_WINDOW_SIZE} pixels, got {height}x{width}")

    value_range: Tensor | float
    if is_paper:
        offsets = torch.arange(-_SSIM_GAUSSIAN_RADIUS, _SSIM_GAUSSIAN_RADIUS + 1, dtype=torch.float64)
        gaussian = (-0.5 * (offsets / _SSIM_GAUSSIAN_SIGMA).square()).exp()
        kernel = (gaussian / gaussian.sum()).tolist()
        padding = [_SSIM_GAUSSIAN_RADIUS] * 4
        bessel_correction = 1.0
        valid = truth.isfinite()
        sample_ranges = torch.maximum(_compute_value_range(prediction, valid), _compute_value_range(truth, valid))
        value_range = sample_ranges.double()[:, None, None, None]
    else:
        kernel = [1 / _SSIM_WINDOW_SIZE] * _SSIM_WINDOW_SIZE
        padding = [0] * 4
        bessel_correction = _SSIM_WINDOW_SIZE**2 / (_SSIM_WINDOW_SIZE**2 - 1)
        value_range = _validate_data_range(data_range)

    band_means = []
    window_counts = []
    for x, y in _iterate_chunks(prediction, truth, dim=1):
        x = F.pad(x.contiguous() / value_range, padding, mode="reflect")
        y = F.pad(y.contiguous() / value_range, padding, mode="reflect")
        mean_x = _filter_separable(x, kernel)
        mean_y = _filter_separable(y, kernel)
        mean_product = mean_x * mean_y
        squared_mean_sum = mean_x.square() + mean_y.square()
        variance_sum = _filter_separable(x * x + y * y, kernel) - squared_mean_sum
        covariance = _filter_separable(x * y, kernel) - mean_product
        contrast_structure = (2 * bessel_correction * covariance + _SSIM_C2) / (
            bessel_correction * variance_sum + _SSIM_C2
        )
        ssim_map = contrast_structure * (2 * mean_product + _SSIM_C1) / (squared_mean_sum + _SSIM_C1)
        valid_windows = mean_y.isfinite()
        window_count = valid_windows.sum((2, 3))
        band_means.append(ssim_map.where(valid_windows, 0).sum((2, 3)) / window_count)
        window_counts.append(window_count)
    return _compute_masked_mean(torch.cat(band_means, 1), torch.cat(window_counts, 1) > 0)


def sam(prediction: Image, truth: Image) -> Tensor:
    """Compute the spectral angle mapper (SAM): the mean angle between spectra, in degrees. Lower is better.

    Pixels where either spectrum is zero are excluded, because their angle is undefined.

    Args:
        prediction: The super-resolved image: a tensor (B, bands, H, W) or (bands, H, W), or an array (H, W, bands).
        truth: The ground truth, with the same shape.

    Returns:
        The mean over the batch, as a float64 scalar.

    Raises:
        ShapeError: If the shapes differ or are not those of an image.

    Examples:
        >>> import numpy as np
        >>> from hsrblocks import metrics
        >>> round(metrics.sam(np.full((4, 4, 2), [1.0, 0.0]), np.ones((4, 4, 2))).item(), 2)
        45.0
    """
    angles, valid = _compute_spectral_angles(*_to_batch_pair(prediction, truth))
    return _compute_masked_mean(angles.flatten(1), valid.flatten(1))


def sam_map(prediction: Image, truth: Image) -> Tensor:
    """Compute the spectral angle of each pixel, in degrees.

    Args:
        prediction: The super-resolved image: a tensor (B, bands, H, W) or (bands, H, W), or an array (H, W, bands).
        truth: The ground truth, with the same shape.

    Returns:
        A float64 tensor (B, H, W), which is NaN for the pixels that `sam` excludes.

    Raises:
        ShapeError: If the shapes differ or are not those of an image.

    Examples:
        >>> import torch
        >>> from hsrblocks import metrics
        >>> metrics.sam_map(torch.rand(2, 31, 16, 20), torch.rand(2, 31, 16, 20)).shape
        torch.Size([2, 16, 20])
    """
    angles, valid = _compute_spectral_angles(*_to_batch_pair(prediction, truth))
    return angles.where(valid, torch.nan)


def ergas(prediction: Image, truth: Image, scale: float = 4, *, convention: Convention = "standard") -> Tensor:
    """Compute the relative dimensionless global error in synthesis (ERGAS). Lower is better.

    ERGAS is `100 / scale` times the root mean square, over bands, of each band's RMSE divided by its mean in `truth`.
    Bands with a mean of zero are excluded.

    Args:
        prediction: The super-resolved image: a tensor (B, bands, H, W) or (bands, H, W), or an array (H, W, bands).
        truth: The ground truth, with the same shape.
        scale: The upsampling factor.
        convention: "standard" divides by `scale`. "paper" divides by 4 at every scale.

    Returns:
        The mean over the batch, as a float64 scalar.

    Raises:
        ShapeError: If the shapes differ or are not those of an image.
        InputError: If `scale` is not positive, or `convention` is unknown.

    Examples:
        >>> import torch
        >>> from hsrblocks import metrics
        >>> truth = torch.ones(1, 31, 16, 16)
        >>> round(metrics.ergas(1.1 * truth, truth, scale=4).item(), 2)
        2.5
    """
    if not scale > 0:
        raise InputError(f"scale must be positive, got {scale!r}")
    squared_errors, truth_sums, pixel_counts = _compute_band_sums(*_to_batch_pair(prediction, truth))
    valid_bands = truth_sums != 0
    relative_mse = squared_errors * pixel_counts / truth_sums.square()
    mean_relative_mse = relative_mse.where(valid_bands, 0).sum(1) / valid_bands.sum(1)
    if _is_paper_convention(convention):
        scale = _PAPER_ERGAS_SCALE
    return 100 / scale * mean_relative_mse.sqrt().mean()


def _validate_data_range(data_range: float) -> float:
    if not 0 < data_range < torch.inf:
        raise InputError(f"data_range must be positive and finite, got {data_range!r}")
    return float(data_range)


def _is_paper_convention(convention: str) -> bool:
    if convention not in get_args(Convention):
        raise make_unknown_name_error("convention", convention, get_args(Convention))
    return convention == "paper"


def _to_batch_pair(prediction: Image, truth: Image) -> tuple[Tensor, Tensor]:
    """Convert both images to floating-point tensors (B, bands, H, W) on the device of `prediction`."""
    prediction_batch = _to_batch(prediction)
    truth_batch = _to_batch(truth)
    if prediction_batch.shape != truth_batch.shape or prediction_batch.ndim != 4 or not prediction_batch.numel():
        raise ShapeError(
            "prediction and truth must be non-empty tensors (B, bands, H, W) or arrays (H, W, bands) of the same "
            f"shape, got {tuple(prediction.shape)} and {tuple(truth.shape)}"
        )
    return prediction_batch, truth_batch.to(prediction_batch.device)


def _to_batch(image: Image) -> Tensor:
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(np.ma.filled(image.astype(np.result_type(image, np.float32), order="C"), np.nan))
        if image.ndim > 2:
            image = image.movedim(-1, -3)
    if image.is_mps:  # MPS does not support float64
        image = image.cpu()
    if not image.is_floating_point():
        image = image.double()
    return image[None] if image.ndim == 3 else image


def _iterate_chunks(prediction: Tensor, truth: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Split both tensors along `dim`, and yield the pairs of chunks in float64."""
    values_per_chunk = _VALUES_PER_CHUNK.get(truth.device.type, _DEFAULT_VALUES_PER_CHUNK)
    chunk_size = max(values_per_chunk * truth.shape[dim] // truth.numel(), 1)
    for x, y in zip(prediction.split(chunk_size, dim), truth.split(chunk_size, dim), strict=True):
        yield x.double(), y.double()


def _zero_nodata(prediction: Tensor, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return both tensors with zeros where `truth` is nodata, and the valid pixel count of each band (B, bands)."""
    if truth.sum().isfinite():
        return prediction, truth, truth.new_full(truth.shape[:2], truth[0, 0].numel())
    valid = truth.isfinite()
    return prediction.where(valid, 0), truth.where(valid, 0), valid.sum((2, 3)).to(truth)


def _compute_band_sums(prediction: Tensor, truth: Tensor) -> Tensor:
    """Return the sum of squared errors, the sum of `truth` and the count of valid pixels, stacked as (3, B, bands)."""
    sums = truth.new_zeros(3, *truth.shape[:2], dtype=torch.float64)
    for x, y in _iterate_chunks(prediction, truth, dim=2):
        x, y, pixel_counts = _zero_nodata(x, y)
        error = x - y
        sums = sums + torch.stack([(error * error).sum((2, 3)), y.sum((2, 3)), pixel_counts])
    return sums


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average `values` (B, N) over the true entries of `mask` within each sample, and then over the batch."""
    return (values.where(mask, 0).sum(1) / mask.sum(1)).mean()


def _convert_mse_to_psnr(mse: Tensor, data_range: float) -> Tensor:
    return 10 * (_validate_data_range(data_range) ** 2 / mse).log10()


def _compute_spectral_angles(prediction: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return the angles in degrees (B, H, W), and a mask of the pixels where both spectra are nonzero."""
    angles = []
    masks = []
    for x, y in _iterate_chunks(prediction, truth, dim=2):
        x, y, _ = _zero_nodata(x, y)
        x_norm = _compute_l2_norm(x)
        y_norm = _compute_l2_norm(y)
        x = x * y_norm[:, None]
        y = y * x_norm[:, None]
        # acos of the cosine similarity would lose half of the significant digits near zero.
        angles.append(2 * torch.atan2(_compute_l2_norm(x - y), _compute_l2_norm(x + y)))
        masks.append((x_norm != 0) & (y_norm != 0))
    return torch.cat(angles, 1).rad2deg(), torch.cat(masks, 1)


def _compute_l2_norm(spectra: Tensor) -> Tensor:
    return spectra.square().sum(1).sqrt()


def _filter_separable(image: Tensor, kernel: list[float]) -> Tensor:
    """Correlate `image` (B, bands, H, W) with the 1-D `kernel` along both spatial axes, without padding."""
    for dim in (2, 3):
        windows = image.unfold(dim, len(kernel), 1)
        image = windows[..., 0] * kernel[0]
        for index, weight in enumerate(kernel[1:], 1):
            image.add_(windows[..., index], alpha=weight)
    return image


def _compute_value_range(image: Tensor, valid: Tensor) -> Tensor:
    """Return the maximum minus the minimum of the valid values of each sample (B,)."""
    return image.where(valid, -torch.inf).amax((1, 2, 3)) - image.where(valid, torch.inf).amin((1, 2, 3))
