"""The six baseline networks of the HSRMamba paper. The default arguments give the sizes in its Table II."""

from hsrblocks.networks.baselines.dpir import DPIR
from hsrblocks.networks.baselines.essaformer import ESSAformer
from hsrblocks.networks.baselines.mambair import MambaIR
from hsrblocks.networks.baselines.msdformer import MSDformer
from hsrblocks.networks.baselines.sspsr import SSPSR
from hsrblocks.networks.baselines.swinir import SwinIR

__all__ = ["DPIR", "SSPSR", "ESSAformer", "MSDformer", "MambaIR", "SwinIR"]
