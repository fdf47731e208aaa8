"""Projection of a high-resolution residual from PCA coefficients back to spectral bands."""

import torch
from einops import rearrange
from torch import Tensor

from hsrblocks.ops.conv import has_x86_kernels
from hsrblocks.ops.memory import is_channels_last, to_contiguous_nhwc

HR_BLOCK_PATTERN = "b c (h i) (w j) -> b h i w j c"  # a view in which (i, j) indexes the HR block of LR pixel (h, w)


def add_projected_residual(image: Tensor, coefficients: Tensor, basis: Tensor, confidence: Tensor | None) -> None:
    """Add the residual `coefficients @ basis` to `image` in place.

    Args:
        image: The high-resolution image or a window of it, (B, C, scale * H, scale * W).
        coefficients: The residual's PCA coefficients, (B, scale * H, scale * W, K).
        basis: The PCA basis, (B, K, C).
        confidence: A factor on the residual for each band and low-resolution pixel, (B, C, H, W). None means 1.
    """
    if confidence is None:
        residual = coefficients.flatten(1, 2) @ basis
        image += residual.unflatten(1, image.shape[2:]).permute(0, 3, 1, 2)
    elif (
        has_x86_kernels(image, coefficients, basis, confidence)
        and is_channels_last(image)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in (image, coefficients, basis, confidence)))
    ):
        from hsrblocks.ops.projection.numba_kernels import add_projection

        task_count = torch.get_num_threads()
        add_projection(
            task_count,
            task_count,
            coefficients.contiguous(),
            basis.contiguous(),
            to_contiguous_nhwc(confidence),
            image.permute(0, 2, 3, 1),
        )
    else:
        scale = image.shape[2] // confidence.shape[2]
        blocks = rearrange(image, HR_BLOCK_PATTERN, i=scale, j=scale)
        residual = coefficients.flatten(1, 2) @ basis
        blocks.addcmul_(residual.view(blocks.shape), rearrange(confidence, HR_BLOCK_PATTERN, i=1, j=1))
