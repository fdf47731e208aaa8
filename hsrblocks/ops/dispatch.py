"""Dispatch between an operator's custom kernels and its plain PyTorch implementation."""

import functools
import importlib.util
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor

from hsrblocks.errors import UnavailableError
from hsrblocks.ops.torch_private import PLAIN_TENSOR_TYPES, assume_constant_result, is_batched_or_dual, is_eager

HAS_TRITON = importlib.util.find_spec("triton") is not None

logger = logging.getLogger(__name__)
_fast_paths_enabled = ContextVar("fast_paths", default=True)


@contextmanager
def fast_paths(enabled: bool) -> Iterator[None]:
    """Enable or disable the custom kernels in the current thread, for the duration of a `with` block.

    The kernels are enabled by default. When they are disabled, every layer except the selective scan runs as plain
    PyTorch. Select the scan's implementation with `scan_backend`.

    Args:
        enabled: Whether operators may use their numba and Triton kernels.

    Returns:
        A context manager that restores the previous setting on exit.

    Examples:
        >>> import torch
        >>> from hsrblocks import DWT
        >>> from hsrblocks.ops import fast_paths
        >>> x = torch.rand(1, 8, 16, 16).to(memory_format=torch.channels_last)
        >>> with fast_paths(False):
        ...     low, high = DWT()(x)
        >>> low.shape
        torch.Size([1, 8, 8, 8])
    """
    token = _fast_paths_enabled.set(enabled)
    try:
        with keep_backward_in_thread(not enabled):
            yield
    finally:
        _fast_paths_enabled.reset(token)


def keep_backward_in_thread(enabled: bool) -> AbstractContextManager:
    """Return a context in which, if `enabled`, backward passes run in the calling thread.

    Activation checkpointing repeats the forward pass during the backward pass. For CUDA tensors, autograd would do so
    in a worker thread, which does not have the per-thread settings of the first forward pass.
    """
    if enabled and not torch.compiler.is_compiling():
        return torch.autograd.set_multithreading_enabled(False)
    return nullcontext()


def has_cpu_kernels(x: Tensor, *other_operands: Tensor | None) -> bool:
    """Return whether the numba kernels apply: float32 CPU operands in eager mode, without autocast."""
    if not is_eager(x) or not _fast_paths_enabled.get() or torch.is_autocast_enabled("cpu"):
        return False
    for operand in (x, *other_operands):
        if operand is None:
            continue
        if not (type(operand) in PLAIN_TENSOR_TYPES and operand.is_cpu and operand.dtype is torch.float32):
            return False
    return True


def has_gpu_kernels(x: Tensor) -> bool:
    """Return whether the Triton kernels apply: a CUDA tensor other than float64, in eager mode."""
    return (
        is_eager(x)
        and x.is_cuda
        and _fast_paths_enabled.get()
        and HAS_TRITON
        and x.dtype is not torch.float64
        and _check_triton_toolchain() is None
    )


def validate_kernel_gradients(*gradients: Tensor) -> None:
    """Raise an `UnavailableError` if a backward kernel receives a batched or dual gradient, which it cannot read."""
    for gradient in gradients:
        if is_batched_or_dual(gradient):
            raise UnavailableError(
                "the Haar and bicubic kernels do not support batched or dual gradients, as with vectorize=True; "
                "run the forward pass inside `with hsrblocks.ops.fast_paths(False)`"
            )


@assume_constant_result
def get_triton_toolchain_error() -> str | None:
    """Return the reason why the installed Triton cannot build its kernels, or None if it can."""
    return _check_triton_toolchain()


@functools.cache
def _check_triton_toolchain() -> str | None:
    reason = _find_triton_toolchain_error()
    if reason is not None:
        logger.warning("Triton is unavailable, so CUDA tensors use PyTorch's slower operators: %s", reason)
    return reason


def _find_triton_toolchain_error() -> str | None:
    import triton

    if triton.knobs.runtime.interpret:
        return None
    # The search order of `triton.runtime.build`. A cached driver module does not prove that a compiler exists.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
        names = " or ".join(map(repr, compilers))
        return f"it requires a C compiler, but {names} was not found; install one, or set CC to its path"
    if torch.cuda.is_available():
        try:
            triton.runtime.driver.active.get_current_target()  # builds the driver module
        except Exception as error:  # the type depends on the step that failed and on the Triton version
            return (
                f"building its driver module failed with {type(error).__name__}; it requires a working C compiler, "
                "Python.h, libcuda and a writable TRITON_CACHE_DIR"
            )
    return None
