"""Principal component analysis (PCA) of a cube's high-frequency content.

The coefficients are normalized in scale, sign and local contrast, so that a network receives the same input
distribution from any sensor. In shapes, C is the band count, K the component count and P = H * W the pixel count.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

# A band is constant up to rounding error if its high-pass peak is below this fraction of its value.
CONSTANT_BAND_TOLERANCE = 1e-6
# Added to a pixel's contrast, relative to the window's RMS contrast, to bound the pixel's weight in the covariance.
CONTRAST_EPSILON = 0.003
# Below this variance, relative to the first component's, a component is rounding error with an arbitrary direction.
MIN_RELATIVE_VARIANCE = 1e-6
# Below this standard deviation, relative to the first component's, a component is not amplified further.
MIN_RELATIVE_STD = 0.02
# Weight of an eigenvector's brightness term relative to the skewness of its coefficients, when choosing its sign.
BRIGHTNESS_WEIGHT = 1.0
# Added to the local contrast, relative to the first component's RMS, to bound the gain of the contrast normalization.
NORMALIZATION_EPSILON = 0.01
# Added to the local power, relative to a band's peak, so that rounding noise in a constant region gets no confidence.
CONFIDENCE_EPSILON = 1e-10

# Subspace iteration tracks this many additional vectors, so that the last requested ones converge too.
OVERSAMPLING_COUNT = 8
SUBSPACE_ITERATION_COUNT = 2
SKETCH_PRIME = 8191


def compute_principal_components(x: Tensor, component_count: int, return_confidence: bool) -> tuple[Tensor, ...]:
    """Decompose the high-pass of `x` into principal components, so that it is approximately `coefficients @ basis`.

    Gradients reach `x` through the coefficients; the PCA statistics are treated as constants.

    Args:
        x: Cube (B, C, H, W).
        component_count: Number of components K. Those beyond the rank of the data are zero.
        return_confidence: Whether to also return the confidence.

    Returns:
        Coefficients (B, P, K), basis (B, K, C) and, if `return_confidence`, the confidence (B, C, H, W) in [0, 1] that
        the components describe each value of `x`.
    """
    height = x.shape[2]
    high_pass, band_peaks = _compute_high_pass(x)
    with torch.no_grad():
        pixel_weights, band_rms = _compute_covariance_weights(high_pass.square(), height)
        variances, eigenvectors = compute_leading_eigenvectors(
            (high_pass * pixel_weights).div_(band_rms), component_count
        )
        # The first variance is at least 1 unless every band is constant.
        relative_variances = variances / variances[..., :1].clamp(min=1)
        # Ramp linearly from 0 at MIN_RELATIVE_VARIANCE to 1 at ten times that value.
        eigenvectors = eigenvectors * (relative_variances / MIN_RELATIVE_VARIANCE - 1).div(9).clamp(0, 1)
    coefficients = high_pass @ (eigenvectors / band_rms.mT)
    with torch.no_grad():
        # Partial whitening: divide by the first component's RMS and by the square root of each relative std.
        first_rms = _to_safe_divisor(coefficients[..., :1].square().mean(1, keepdim=True)).sqrt()
        scales = first_rms * relative_variances.clamp(min=MIN_RELATIVE_STD**2) ** 0.25
        scales = scales * _compute_signs(coefficients / scales, eigenvectors)
        basis = (eigenvectors * scales).mT * band_rms
    coefficients = coefficients / scales

    padding = component_count - eigenvectors.shape[2]
    padded_coefficients = F.pad(coefficients, (0, padding))
    padded_basis = F.pad(basis * band_peaks, (0, 0, 0, padding))
    if return_confidence:
        return padded_coefficients, padded_basis, _compute_confidence(high_pass, coefficients @ basis, height)
    return padded_coefficients, padded_basis


def normalize_local_contrast(coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Divide `coefficients` (B, K, H, W) by their local contrast; return the result and the contrast (B, 1, H, W).

    A network's error is proportional to the amplitude of its input, so a low-contrast region next to a high-contrast
    one, such as water next to a bright shore, needs its own scale.
    """
    energy = compute_local_mean(coefficients.square().sum(1, keepdim=True))
    contrast = energy.clamp(min=torch.finfo(coefficients.dtype).tiny).sqrt()
    return coefficients / (contrast + NORMALIZATION_EPSILON), contrast


def compute_leading_eigenvectors(samples: Tensor, component_count: int) -> tuple[Tensor, Tensor]:
    """Compute the largest eigenvalues and their eigenvectors of the uncentered covariance of `samples`.

    If C exceeds `2 * (component_count + OVERSAMPLING_COUNT)`, subspace iteration avoids the O(C^3) cost of a full
    eigendecomposition. An eigenvector's accuracy then increases with the gap to the discarded eigenvalues.

    Args:
        samples: Data matrix (B, P, C).
        component_count: Maximum number of eigenvectors.

    Returns:
        Eigenvalues (B, 1, K) in descending order and unit eigenvectors (B, C, K), where K <= `component_count`.
    """
    x = samples.cpu() if samples.is_mps else samples  # MPS has no float64
    _, sample_count, band_count = x.shape
    rank = component_count + OVERSAMPLING_COUNT
    subspace = _estimate_dominant_subspace(x, rank) if band_count > 2 * rank else None
    # The Gram matrix squares the condition number, so in float32 the weak components would lose half their digits.
    projected = (x if subspace is None else x @ subspace).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(projected.mT @ projected)
    eigenvalues = eigenvalues.flip(1)[:, None, :component_count].to(x)
    eigenvectors = eigenvectors.flip(2)[..., :component_count].to(x)
    if subspace is not None:
        eigenvectors = subspace @ eigenvectors
    return eigenvalues.clamp(min=0).to(samples) / sample_count, eigenvectors.to(samples)


def _estimate_dominant_subspace(x: Tensor, rank: int) -> Tensor:
    """Return an orthonormal basis (B, C, rank) of the dominant row space of `x` (B, P, C), by subspace iteration."""
    # Quadratic residues replace a random sketch matrix, so that the result is deterministic.
    residues = torch.arange(x.shape[1] * rank, device=x.device).square().remainder(SKETCH_PRIME).view(-1, rank)
    sketch = residues.T.to(x.dtype) / SKETCH_PRIME - 0.5
    subspace = torch.linalg.qr((sketch @ x).mT).Q
    for _ in range(SUBSPACE_ITERATION_COUNT):
        subspace = torch.linalg.qr(((x @ subspace).mT @ x).mT).Q
    return subspace


def _compute_high_pass(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` minus its 3x3 mean, divided by each band's peak (B, P, C), and those peaks (B, 1, C).

    The division prevents overflow when raw values are squared. Both outputs are zero for a constant band.
    """
    first_pixel = x[..., :1, :1]
    centered = x - first_pixel  # exactly zero for a constant band, unlike subtracting the mean
    high_pass = compute_local_mean(centered).neg_().add_(centered).flatten(2).mT
    with torch.no_grad():
        peaks = high_pass.amax(1, keepdim=True).maximum(-high_pass.amin(1, keepdim=True))
        tolerance = CONSTANT_BAND_TOLERANCE * first_pixel.flatten(2).mT.abs()
        is_nonconstant = peaks > tolerance.clamp(min=torch.finfo(x.dtype).tiny)
    return high_pass.div_(peaks.where(is_nonconstant, torch.inf)), peaks * is_nonconstant


def _compute_covariance_weights(squared_high_pass: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Return inverse-contrast pixel weights (B, P, 1) and the weighted RMS of each band (B, 1, C).

    They stop strong edges and high-variance bands from dominating the PCA.
    """
    pixel_count = squared_high_pass.shape[1]
    band_variances = _to_safe_divisor(squared_high_pass.mean(1, keepdim=True))
    energy = _smooth_pixels(squared_high_pass @ band_variances.reciprocal().mT, height).flatten(2).mT
    relative_contrast = (energy / _to_safe_divisor(energy.mean(1, keepdim=True))).sqrt()
    pixel_weights = relative_contrast.add(CONTRAST_EPSILON).reciprocal()
    band_rms = _to_safe_divisor(pixel_weights.square().mT @ squared_high_pass / pixel_count).sqrt()
    return pixel_weights, band_rms


def _compute_signs(coefficients: Tensor, eigenvectors: Tensor) -> Tensor:
    """Return the signs (B, 1, K) that orient each eigenvector toward positive skewness and increasing brightness.

    An eigenvector's sign is arbitrary, but the network depends on a consistent one. The two criteria are summed because
    each alone is often near zero. A ramp over the pixel index breaks exact ties.
    """
    pixel_count = coefficients.shape[1]
    ramp = torch.linspace(1, 1.1, pixel_count, device=coefficients.device, dtype=coefficients.dtype).square()[:, None]
    third_moment = (coefficients.pow(3) * ramp).mean(1, keepdim=True)
    skewness = third_moment / _to_safe_divisor(coefficients.square().mean(1, keepdim=True) ** 1.5)
    brightness = eigenvectors.sum(1, keepdim=True) / _to_safe_divisor(eigenvectors.abs().sum(1, keepdim=True))
    return torch.where(skewness + BRIGHTNESS_WEIGHT * brightness < 0, -1, 1)


@torch.no_grad()
def _compute_confidence(high_pass: Tensor, reconstruction: Tensor, height: int) -> Tensor:
    """Return the squared local regression slope of `high_pass` on its PCA `reconstruction`, as (B, C, H, W) in [0, 1].

    It is below 1 where a band varies less than its reconstruction, or is uncorrelated with it. The components may fit
    only a band's high-variance region, and would otherwise add detail to its constant or dark regions.
    """
    covariance = _smooth_pixels(high_pass * reconstruction, height)
    slope = covariance.div_(_smooth_pixels(reconstruction.square(), height).add_(CONFIDENCE_EPSILON))
    return slope.nan_to_num_(0).clamp_(0, 1).square_()


def _smooth_pixels(pixels: Tensor, height: int) -> Tensor:
    """Reshape `pixels` (B, P, C) to (B, C, H, W) and return its 3x3 mean."""
    return compute_local_mean(rearrange(pixels, "b (h w) c -> b c h w", h=height))


def compute_local_mean(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, kernel_size=3, stride=1, padding=1, count_include_pad=False)


def _to_safe_divisor(x: Tensor) -> Tensor:
    """Replace the zeros of a non-negative tensor by 1."""
    return x.where(x > 0, 1)
