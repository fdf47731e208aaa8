"""Random degradation of training patches: defocus, a PSF, downsampling and noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hsrblocks.data.degradation import Degradation
from hsrblocks.networks.subspace.conditioning import BLUR_CODE_SIZE, MAX_FWHM, MIN_FWHM, encode_blur
from hsrblocks.training.any_sensor.random_sampler import RandomSampler

# Both lists are sampled uniformly, so the repeats set the probabilities.
UNKNOWN_PSFS = [
    *[Degradation()] * 9,
    *[Degradation(type="box")] * 4,
    *[Degradation(type="gaussian", fwhm=fwhm) for fwhm in (0.8, 1.0, 1.1, 1.2, 1.2, 1.3, 1.4)],
]
KNOWN_PSFS = [
    *[Degradation()] * 14,
    *[Degradation(type="box")] * 4,
    *[Degradation(type="gaussian", fwhm=fwhm) for fwhm in (MIN_FWHM, 0.4, 0.55, 0.7, 1.65, 1.8, MAX_FWHM)],
    *[Degradation(type="gaussian", fwhm=round(0.8 + 0.05 * index, 2)) for index in range(15)],
]
MARGIN_PIXELS = 2  # LR pixels around a patch that the PSF reads
# The sigma of a defocused target, in LR pixels.
MIN_DEFOCUS_SIGMA = 0.25
MAX_DEFOCUS_SIGMA = 1.0
NOISE_PROBABILITY = 0.25
# The noise std, relative to the band's std in the patch.
MIN_NOISE_LEVEL = 0.003
MAX_NOISE_LEVEL = 0.08


class RandomDegradation:
    """Degrades each patch of a batch with a random PSF, and returns the blur code that the network is given.

    Args:
        sizes: Every LR patch size that will be requested.
        scale: Downsampling factor.
        known_blur_fraction: Fraction of patches whose code states their PSF, which is from `KNOWN_PSFS`. The code of
            any other patch states bicubic with a random probability, and otherwise its PSF is from `UNKNOWN_PSFS`. If
            the fraction is 0, so is that probability.
        device: Device of the patches.
    """

    def __init__(self, sizes: list[int], scale: int, known_blur_fraction: float, device: torch.device) -> None:
        self.scale = scale
        self.known_blur_fraction = known_blur_fraction
        psfs = [*UNKNOWN_PSFS, *KNOWN_PSFS]
        self.bicubic_index = psfs.index(Degradation())
        self.blur_codes = torch.stack([encode_blur(psf, scale) for psf in psfs]).to(device)
        self.matrices = {
            size: torch.stack([_build_axis_matrices(psf, size, scale) for psf in psfs]).to(device) for size in sizes
        }

    def __call__(self, patches: Tensor, sampler: RandomSampler) -> tuple[Tensor, Tensor]:
        """Return the LR images (B, H, W, C) and blur codes (B, 4) of square HR `patches` that include margins."""
        batch_size, padded_size, _, _ = patches.shape
        low_res_size = padded_size // self.scale - 2 * MARGIN_PIXELS
        psf_indices, blur_codes = self._sample_psfs(batch_size, sampler)
        boundary_indices = sampler.randint(2, (2, batch_size))
        low_res = _apply_separable(patches, *self.matrices[low_res_size][psf_indices, boundary_indices])

        noise_levels = MIN_NOISE_LEVEL * (MAX_NOISE_LEVEL / MIN_NOISE_LEVEL) ** sampler.rand(batch_size, 1, 1, 1)
        noise_levels *= sampler.rand(batch_size, 1, 1, 1) < NOISE_PROBABILITY
        low_res += sampler.randn(*low_res.shape) * noise_levels * low_res.std((1, 2), correction=0, keepdim=True)
        return low_res, blur_codes

    def _sample_psfs(self, batch_size: int, sampler: RandomSampler) -> tuple[Tensor, Tensor]:
        """Return the index of each patch's true PSF, and its blur code."""
        unknown_indices = sampler.randint(len(UNKNOWN_PSFS), (batch_size,))
        if not self.known_blur_fraction:
            return unknown_indices, self.blur_codes.new_zeros(batch_size, BLUR_CODE_SIZE)
        is_known = sampler.rand(batch_size) < self.known_blur_fraction
        known_indices = len(UNKNOWN_PSFS) + sampler.randint(len(KNOWN_PSFS), (batch_size,))
        stated_indices = known_indices.where(is_known, self.bicubic_index)
        # A quarter of the uncertain codes are exactly 0, which is blur="auto".
        probabilities = (sampler.rand(batch_size) * 4 / 3 - 1 / 3).clamp(min=0).sqrt().where(~is_known, 1)
        psf_indices = stated_indices.where(sampler.rand(batch_size) < probabilities, unknown_indices)
        return psf_indices, self.blur_codes[stated_indices] * probabilities[:, None]


def defocus_patches(patches: Tensor, scale: int, sampler: RandomSampler) -> Tensor:
    """Blur each of the square `patches` (B, H, W, C) with a Gaussian of random width."""
    ratio = MAX_DEFOCUS_SIGMA / MIN_DEFOCUS_SIGMA
    return defocus(patches, scale * MIN_DEFOCUS_SIGMA * ratio ** sampler.rand(len(patches), 1, 1))


def defocus(images: Tensor, sigma: Tensor | float) -> Tensor:
    """Blur `images` (B, H, W, C) with a Gaussian whose `sigma`, in pixels, is a number or (B, 1, 1)."""

    def build_matrices(size: int) -> Tensor:
        indices = torch.arange(size, device=images.device)
        return (((indices[:, None] - indices) / sigma).square() / -2).softmax(-1).expand(len(images), -1, -1)

    _, height, width, _ = images.shape
    return _apply_separable(images, build_matrices(height), build_matrices(width))


def _apply_separable(images: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Multiply each of `images` (B, H, W, C) by its `vertical` (B, H', H) and `horizontal` (B, W', W) matrix."""
    return horizontal[:, None] @ (vertical @ images.flatten(2)).unflatten(2, images.shape[2:])


def _build_axis_matrices(psf: Degradation, low_res_size: int, scale: int) -> Tensor:
    """Return the matrices (2, LR size, HR size with margins) that degrade one axis of a patch.

    With the first, the image ends at the patch. With the second, it continues into the margins.
    """
    at_border = F.pad(psf.compute_matrix(low_res_size, scale), [MARGIN_PIXELS * scale] * 2)
    in_interior = psf.compute_matrix(low_res_size + 2 * MARGIN_PIXELS, scale)[MARGIN_PIXELS:-MARGIN_PIXELS]
    return torch.stack([at_border, in_interior])
