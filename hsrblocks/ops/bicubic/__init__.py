"""Bicubic upsampling."""

from hsrblocks.ops.bicubic.interface import upsample_and_convolve, upsample_bicubic

__all__ = ["upsample_and_convolve", "upsample_bicubic"]
