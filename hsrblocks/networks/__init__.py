"""Super-resolution networks. Importing a network's module registers it as a spec `type`."""

from hsrblocks.networks import baselines
from hsrblocks.networks.base import NETWORKS, Network, register_network
from hsrblocks.networks.coarse_grid import CoarseGridNetwork
from hsrblocks.networks.subspace import SpectralSubspace
from hsrblocks.networks.wavelet_unet import WaveletUNet

__all__ = [
    "NETWORKS",
    "CoarseGridNetwork",
    "Network",
    "SpectralSubspace",
    "WaveletUNet",
    "baselines",
    "register_network",
]
