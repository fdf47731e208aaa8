"""The private PyTorch functions that the operators depend on. Check this module first after a PyTorch upgrade."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _functorch, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)  # excludes subclasses such as FakeTensor

is_func_transform_active = _are_functorch_transforms_active  # `vmap`, `grad` or another of `torch.func`

Function = TypeVar("Function", bound=Callable)


def is_eager(x: Tensor) -> bool:
    """Return whether `x` is a plain tensor outside any compiler, tracer, transform, dispatch mode or forward-mode AD.

    Custom kernels are opaque to all of these.
    """
    return (
        not is_compiling()
        and not _is_tracing()
        and type(x) in PLAIN_TENSOR_TYPES
        and not is_func_transform_active()
        and not _len_torch_dispatch_stack()  # such as FlopCounterMode
        and forward_ad._current_level < 0
    )


def is_tracing_symbolically() -> bool:
    """Return whether new tensors are recorded by a compiler or tracer, or are fake tensors."""
    return is_compiling() or _is_tracing() or torch._guards.active_fake_mode() is not None


def is_forward_ad_active() -> bool:
    """Return whether a `forward_ad.dual_level` is open, as it is in `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def is_differentiating_functionally() -> bool:
    """Return whether forward-mode AD is active, or a `torch.func` transform is active in grad mode."""
    return is_forward_ad_active() or (is_func_transform_active() and torch.is_grad_enabled())


def is_batched_or_dual(gradient: Tensor) -> bool:
    """Return whether `gradient` has a `vmap` axis, as with `is_grads_batched=True`, or a forward-mode tangent."""
    return not is_compiling() and (
        _functorch.is_legacy_batchedtensor(gradient)
        or _functorch.is_functorch_wrapped_tensor(gradient)
        or (forward_ad._current_level >= 0 and forward_ad.unpack_dual(gradient).tangent is not None)
    )


def has_module_hooks(module: nn.Module) -> bool:
    """Return whether `module` has a forward or backward hook."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def assume_constant_result(function: Function) -> Function:
    """Mark `function` as `torch.compiler.assume_constant_result` does, without its slow import of `torch._dynamo`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def get_extension_path() -> str:
    """Return the path of PyTorch's extension module, which links its OpenMP runtime."""
    return torch._C.__file__
