"""Registry of the scan backends, and selection of the backend for a given input."""

import importlib.util
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from hsrblocks.errors import UnavailableError, make_unknown_name_error
from hsrblocks.ops.dispatch import HAS_TRITON, get_triton_toolchain_error, keep_backward_in_thread
from hsrblocks.ops.scan import chunked, fused, mamba_ssm, mambapy, reference
from hsrblocks.ops.scan.inputs import ScanInputs

BACKENDS: dict[str, Callable[[ScanInputs], tuple[Tensor, Tensor]]] = {
    "numba": partial(fused.compute_scan, "numba"),
    "triton": partial(fused.compute_scan, "triton"),
    "chunked": chunked.compute_scan,
    "mamba_ssm": mamba_ssm.compute_scan,
    "mambapy": mambapy.compute_scan,
    "reference": reference.compute_scan,
}
DEFAULT_BACKEND_BY_DEVICE = {"cpu": "numba", "meta": "numba", "cuda": "triton"}
FALLBACK_BACKEND = "chunked"
MAX_GPU_STATE_SIZE = 256


class _ThreadSettings(threading.local):
    """Per-thread settings. Unlike a `ContextVar`, `torch.compile` can also trace an assignment to these."""

    def __init__(self) -> None:
        self.backend_override: str | None = None


_settings = _ThreadSettings()


@contextmanager
def scan_backend(name: str | None) -> Iterator[None]:
    """Set the default scan backend in the current thread, for the duration of a `with` block.

    The setting applies to every scan that does not pass `backend`, including those in a model. With activation
    checkpointing, run the backward pass inside the block too, because it repeats the forward pass.

    Args:
        name: `"numba"`, `"triton"`, `"chunked"`, `"mamba_ssm"`, `"mambapy"` or `"reference"`. `None` selects the
            fastest backend for each input.

    Raises:
        InputError: If `name` is not a known backend.

    Examples:
        >>> import torch
        >>> from hsrblocks import StripeVSSM
        >>> from hsrblocks.ops import scan_backend
        >>> with scan_backend("reference"):
        ...     output = StripeVSSM(8)(torch.randn(1, 8, 4, 4))
        >>> output.shape
        torch.Size([1, 8, 4, 4])
    """
    if name is not None and name not in BACKENDS:
        raise make_unknown_name_error("scan backend", name, BACKENDS)
    previous_override = _settings.backend_override
    _settings.backend_override = name
    try:
        with keep_backward_in_thread(name is not None):
            yield
    finally:
        _settings.backend_override = previous_override


def get_default_backend(device: torch.device, dtype: torch.dtype = torch.float32, state_size: int = 16) -> str:
    """Return the backend set by `scan_backend`, or else the fastest one that supports the input."""
    if _settings.backend_override is not None:
        return _settings.backend_override
    name = DEFAULT_BACKEND_BY_DEVICE.get(device.type, FALLBACK_BACKEND)
    return FALLBACK_BACKEND if get_unavailable_reason(name, device, dtype, state_size) else name


def get_unavailable_reason(
    name: str, device: torch.device, dtype: torch.dtype = torch.float32, state_size: int = 16
) -> str | None:
    """Return the reason why backend `name` does not support the input, or None if it does."""
    if name not in BACKENDS:
        raise make_unknown_name_error("scan backend", name, BACKENDS)
    if name in ("chunked", "reference"):
        return None
    if name == "mambapy":
        return None if importlib.util.find_spec(name) else "mambapy is not installed; see the 'benchmark' extra"
    if dtype is torch.float64:
        return "it computes in float32, but the input is float64"
    if name == "numba":
        return None if device.type in ("cpu", "meta") else f"it requires the CPU, but the input is on {device}"
    if state_size > MAX_GPU_STATE_SIZE:
        return f"it supports a state size of at most {MAX_GPU_STATE_SIZE}, got {state_size}"
    if name == "triton" and not HAS_TRITON:
        return "Triton is not installed"
    if device.type != "cuda" and not (name == "triton" and _is_triton_interpreter_enabled()):
        return f"it requires a CUDA device, but the input is on {device}"
    if name == "mamba_ssm":
        return mamba_ssm.get_installation_error()
    return get_triton_toolchain_error()


def _is_triton_interpreter_enabled() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def run_scan(inputs: ScanInputs, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Run the scan on `backend`, or on the default backend, and return the output and the last state."""
    device = inputs.u.device
    dtype = inputs.u.dtype
    _, _, state_size = inputs.A.shape
    name = backend or get_default_backend(device, dtype, state_size)
    if reason := get_unavailable_reason(name, device, dtype, state_size):
        raise UnavailableError(f"scan backend {name!r} is unavailable: {reason}")
    return BACKENDS[name](inputs)
