"""Projection of PCA coefficients back to spectral bands."""

from hsrblocks.ops.projection.interface import add_projected_residual

__all__ = ["add_projected_residual"]
