"""Backend for mambapy's parallel scan, the baseline of the CPU benchmarks. It stores the states of all steps."""

from torch import Tensor

from hsrblocks.errors import import_optional
from hsrblocks.ops.scan import reference
from hsrblocks.ops.scan.derivatives import reject_second_derivatives
from hsrblocks.ops.scan.inputs import ScanInputs


def compute_scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    return reference.compute_scan(inputs, compute_recurrence)


def compute_recurrence(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the output, without the skip term, and the last state with `mambapy.pscan`."""
    pscan = import_optional("mambapy.pscan", "benchmark").pscan
    decay = (dt[..., None] * A).exp()
    increment = (dt * u)[..., None] * B[:, :, :, None]
    states = pscan(decay.flatten(2, 3), increment.flatten(2, 3)).view_as(decay)
    reject_second_derivatives("mambapy", states)
    return (states @ C[..., None])[..., 0], states[:, -1]
