"""The single-level 2D discrete wavelet transform (DWT) and its inverse (IWT)."""

import torch.nn.functional as F
from torch import Tensor, nn

from hsrblocks.blocks.registry import register_block
from hsrblocks.errors import ShapeError
from hsrblocks.ops.wavelet import create_wavelet


@register_block("dwt", contract="B C H W -> B C H/2 W/2, B 3*C H/2 W/2")
class DWT(nn.Module):
    """Single-level 2D discrete wavelet transform.

    Maps (B, C, H, W) to a low-frequency sub-band (B, C, H/2, W/2) and the horizontal, vertical and diagonal
    high-frequency sub-bands, concatenated in that order as (B, 3 * C, H/2, W/2). An odd height or width is first padded
    by replicating the last row or column.

    Args:
        wave: Wavelet name, as in PyWavelets. Any other than `"haar"` requires the `wavelets` extra and uses periodic
            boundary conditions.

    Raises:
        InputError: If `wave` is not a discrete wavelet with an exact inverse.
        UnavailableError: If `wave` is not `"haar"` and the `wavelets` extra is not installed.

    Examples:
        >>> import torch
        >>> from hsrblocks import DWT
        >>> low, high = DWT()(torch.rand(2, 16, 9, 12))
        >>> low.shape, high.shape
        (torch.Size([2, 16, 5, 6]), torch.Size([2, 48, 5, 6]))
    """

    def __init__(self, wave: str = "haar") -> None:
        super().__init__()
        self.wavelet = create_wavelet(wave)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        height, width = x.shape[2:]
        if height % 2 or width % 2:
            x = F.pad(x, (0, width % 2, 0, height % 2), mode="replicate")
        return self.wavelet.decompose(x)


@register_block("iwt", contract="B C H W, B 3*C H W -> B C 2*H 2*W")
class IWT(nn.Module):
    """Inverse of `DWT`, with perfect reconstruction.

    `iwt(low, high)` maps the sub-bands (B, C, H, W) and (B, 3 * C, H, W) to (B, C, 2 * H, 2 * W).
    `iwt(low, high, size)` crops that to the original (height, width), removing the padding of an odd size.

    Args:
        wave: Wavelet name, the same as that of the `DWT`. Any other than `"haar"` requires the `wavelets` extra.

    Raises:
        InputError: If `wave` is not a discrete wavelet with an exact inverse.
        UnavailableError: If `wave` is not `"haar"` and the `wavelets` extra is not installed.

    Examples:
        >>> import torch
        >>> from hsrblocks import DWT, IWT
        >>> x = torch.rand(2, 16, 9, 12)
        >>> low, high = DWT()(x)
        >>> torch.allclose(IWT()(low, high, size=(9, 12)), x, atol=1e-6)
        True
    """

    def __init__(self, wave: str = "haar") -> None:
        super().__init__()
        self.wavelet = create_wavelet(wave)

    def forward(self, low: Tensor, high: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        """Reconstruct an image from its sub-bands.

        Args:
            low: Low-frequency sub-band (B, C, H, W).
            high: High-frequency sub-bands (B, 3 * C, H, W).
            size: Height and width of the image before the DWT. `None` means (2 * H, 2 * W).

        Returns:
            Image (B, C, height, width).

        Raises:
            ShapeError: If the shapes of `low` and `high` do not match, or if `size`, halved and rounded up, is not
                (H, W).
        """
        x = self.wavelet.reconstruct(low, high)
        if size is None or tuple(size) == tuple(x.shape[2:]):
            return x
        subband_size = tuple(low.shape[2:])
        if tuple((length + 1) // 2 for length in size) != subband_size:
            raise ShapeError(
                f"IWT: size, halved and rounded up, must equal the sub-band size {subband_size}, got {tuple(size)}"
            )
        height, width = size
        return x[:, :, :height, :width]
