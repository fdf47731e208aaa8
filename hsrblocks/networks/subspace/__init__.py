"""A wrapper that runs a network on principal components, so that it accepts any band count."""

from hsrblocks.networks.subspace.model import SUBSPACE_CONTRACT, SpectralSubspace

__all__ = ["SUBSPACE_CONTRACT", "SpectralSubspace"]
