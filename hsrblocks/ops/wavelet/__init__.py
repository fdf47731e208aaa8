"""The discrete wavelet transform and its inverse."""

from hsrblocks.ops.wavelet.interface import create_wavelet

__all__ = ["create_wavelet"]
