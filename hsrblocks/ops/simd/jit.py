"""Decorators that compile numba kernels, and a parallel loop that runs on torch's OpenMP thread pool.

numba's `parallel=True` ignores `torch.set_num_threads` and terminates forked workers, and a second thread pool would
compete for cores with OpenMP's spin-waiting threads. Kernels therefore submit their tasks to torch's own pool.
"""

import contextlib
import ctypes
import functools
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hsrblocks.ops.torch_private import get_extension_path

Array = np.ndarray

_CACHE_LINE_BYTES = 64
_FLOAT_BYTES = 4
_CACHE_LINE_FLOATS = _CACHE_LINE_BYTES // _FLOAT_BYTES
_NATIVE_ARGUMENT_TYPES = frozenset({int, bool, np.ndarray})  # passed to a kernel without conversion
_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# A thread context is the int64 array [next task index, address of GOMP_parallel or 0, thread count].
_GOMP_PARALLEL_FIELD = 1
_THREAD_COUNT_FIELD = 2

# Decorators for functions that only kernels call.
inline = numba.njit(forceinline=True, _nrt=False, **_JIT_OPTIONS)  # always inlined; cannot allocate
subroutine = numba.njit(_nrt=False, **_JIT_OPTIONS)  # cannot allocate, and so has no reference counting
task = numba.njit(_nrt=True, **_JIT_OPTIONS)  # can allocate


def _find_gomp_parallel() -> int:
    """Return the address of GOMP_parallel in torch's OpenMP runtime, or 0 if there is none, as on Windows."""
    function = getattr(ctypes.CDLL(get_extension_path()), "GOMP_parallel", None)
    if function is None:
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_GOMP_PARALLEL_ADDRESS = _find_gomp_parallel()
_IMPORT_PID = os.getpid()


def strided_array(ndim: int) -> types.Array:
    """Return the numba type of a float32 array with arbitrary strides."""
    return types.Array(types.float32, ndim, "A")


def contiguous_array(ndim: int, dtype: types.Type = types.float32) -> types.Array:
    """Return the numba type of a C-contiguous array."""
    return types.Array(dtype, ndim, "C")


def kernel(*argument_types: Any) -> Callable[[Callable], Callable[..., None]]:
    """Return a decorator that defines a kernel's entry point, which is compiled on the first call.

    The decorated function takes `(thread_context, task_count, arguments)` and calls `parallel_for`. The result is
    called as `(task_count, *arguments)`.

    Args:
        *argument_types: The numba type of each argument: an int, a bool, an array or tensor, or a tuple of these.
            For speed, calls are not checked against these types.
    """

    def decorate(function: Callable) -> Callable[..., None]:
        @functools.cache
        def compile_entry_point() -> Callable[..., None]:
            thread_context_type = contiguous_array(1, types.int64)
            signature = types.void(thread_context_type, types.int64, _to_numba_type(argument_types))
            return _compile_with_cache(function, signature)

        @functools.wraps(function)
        def launch_kernel(task_count: int, *arguments: Any) -> None:
            entry_point = compile_entry_point()
            arguments = _convert_arguments(arguments)
            thread_count = torch.get_num_threads()
            is_serial = thread_count == 1 or task_count <= 1
            # OpenMP's threads do not exist in a forked child process.
            gomp_parallel_address = 0 if is_serial or os.getpid() != _IMPORT_PID else _GOMP_PARALLEL_ADDRESS
            thread_context = np.array([0, gomp_parallel_address, thread_count], np.int64)
            if gomp_parallel_address or is_serial:
                entry_point(thread_context, task_count, arguments)
                return
            with ThreadPoolExecutor(thread_count) as executor:
                worker_count = min(thread_count, task_count)
                futures = [
                    executor.submit(entry_point, thread_context, task_count, arguments) for _ in range(worker_count)
                ]
                for future in futures:
                    future.result()

        return launch_kernel

    return decorate


def _compile_with_cache(function: Callable, signature: Any) -> Callable[..., None]:
    """Compile `function`, using numba's disk cache as far as it can be read and written."""
    create_dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    dispatcher = create_dispatcher(function)
    with contextlib.suppress(RuntimeError):  # raised if the package and home directories are both read-only
        dispatcher.enable_caching()
    try:
        return dispatcher.compile(signature)
    except (OSError, EOFError, pickle.UnpicklingError):
        if dispatcher.stats.cache_path is None:
            raise
        # numba writes the index before the data, so the index can now refer to the code of an older version.
        index_pattern = f"{Path(function.__code__.co_filename).stem}.{function.__name__}-*.nbi"
        with contextlib.suppress(OSError):
            for index_path in Path(dispatcher.stats.cache_path).glob(index_pattern):
                index_path.unlink()
    if not dispatcher.signatures:  # reading failed; after a failed write, the compiled code is still in memory
        dispatcher = create_dispatcher(function)
    return dispatcher.compile(signature)


def _to_numba_type(argument_type: Any) -> types.Type:
    if isinstance(argument_type, tuple):
        return types.Tuple([_to_numba_type(item) for item in argument_type])
    return argument_type


def _convert_arguments(arguments: tuple) -> tuple:
    """Replace each tensor, also in nested tuples, with a NumPy view."""
    converted = []
    for argument in arguments:
        if type(argument) in _NATIVE_ARGUMENT_TYPES:
            converted.append(argument)
        elif type(argument) is tuple:
            converted.append(_convert_arguments(argument))
        else:
            converted.append(argument.numpy(force=True))
    return tuple(converted)


@intrinsic
def to_float_pointer(_: Any, address: Any) -> Any:
    """Cast an integer address to a float32 pointer for `numba.carray`.

    Passing an address saves the microseconds that creating a NumPy array takes, which matters for small inputs.
    """
    pointer_type = types.CPointer(types.float32)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        (address_value,) = values
        return builder.inttoptr(address_value, context.get_value_type(pointer_type))

    return pointer_type(address), codegen


@intrinsic
def _fetch_next_task_index(_: Any, thread_context: Any) -> Any:
    """Atomically increment the task counter of `thread_context`, and return its previous value."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        (thread_context_value,) = values
        counter = context.make_array(thread_context)(context, builder, thread_context_value).data
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(thread_context), codegen


@subroutine
def _run_worker(thread_context: Array, task_count: int, body: Any, arguments: tuple) -> None:
    while True:
        task_index = _fetch_next_task_index(thread_context)
        if task_index >= task_count:
            return
        body(task_index, *arguments)


@intrinsic
def parallel_for(typing_context: Any, thread_context: Any, task_count: Any, body: Any, arguments: Any) -> Any:
    """Call `body(task_index, *arguments)` for each `task_index` in `range(task_count)`.

    The tasks run on OpenMP's threads if `thread_context` has the address of GOMP_parallel, and otherwise on the
    calling thread.
    """
    argument_types = (thread_context, task_count, body, arguments)
    worker_signature = typing_context.resolve_value_type(_run_worker).get_call_type(typing_context, argument_types, {})

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        thread_context_value, task_count_value, _, arguments_value = values
        void_pointer = cgutils.voidptr_t
        int32 = ir.IntType(32)

        # The type of `body` identifies it, so pass null: its address would prevent numba from caching the kernel.
        closure = cgutils.make_anonymous_struct(
            builder, [thread_context_value, task_count_value, context.get_constant_null(body), arguments_value]
        )

        # Define `void thread_main(closure *)`, which unpacks the closure and calls `_run_worker`.
        thread_main_type = ir.FunctionType(ir.VoidType(), [closure.type.as_pointer()])
        thread_main = ir.Function(builder.module, thread_main_type, builder.module.get_unique_name("thread_main"))
        thread_main.linkage = "internal"
        thread_builder = ir.IRBuilder(thread_main.append_basic_block())
        worker = _run_worker.overloads[worker_signature.args]
        context.add_linking_libs([worker.library])
        loaded_closure = thread_builder.load(thread_main.args[0], typ=closure.type)
        worker_arguments = cgutils.unpack_tuple(thread_builder, loaded_closure, len(argument_types))
        context.call_internal_no_propagate(thread_builder, worker.fndesc, worker_signature, worker_arguments)
        thread_builder.ret_void()

        fields = context.make_array(thread_context)(context, builder, thread_context_value).data
        gomp_parallel_address = builder.load(builder.gep(fields, [int32(_GOMP_PARALLEL_FIELD)]))
        thread_count = builder.load(builder.gep(fields, [int32(_THREAD_COUNT_FIELD)]))
        closure_pointer = cgutils.alloca_once_value(builder, closure)
        with builder.if_else(cgutils.is_not_null(builder, gomp_parallel_address)) as (parallel_branch, serial_branch):
            with parallel_branch:
                # void GOMP_parallel(void (*function)(void *), void *data, unsigned thread_count, unsigned flags)
                gomp_parallel_type = ir.FunctionType(ir.VoidType(), [void_pointer, void_pointer, int32, int32])
                function = builder.bitcast(thread_main, void_pointer)
                data = builder.bitcast(closure_pointer, void_pointer)
                gomp_parallel = builder.inttoptr(gomp_parallel_address, gomp_parallel_type.as_pointer())
                builder.call(gomp_parallel, [function, data, builder.trunc(thread_count, int32), int32(0)])
            with serial_branch:
                builder.call(thread_main, [closure_pointer])

    return types.void(*argument_types), codegen


@task
def allocate_workspace(shape: tuple, zeroed: bool = True) -> Array:
    """Allocate a float32 array aligned to a cache line, since a vector access across two lines costs twice as much."""
    element_count = 1
    for size in shape:
        element_count *= size
    padded_count = element_count + _CACHE_LINE_FLOATS
    buffer = np.zeros(padded_count, np.float32) if zeroed else np.empty(padded_count, np.float32)
    misalignment = np.int64(buffer.ctypes.data % np.uint64(_CACHE_LINE_BYTES)) // _FLOAT_BYTES
    start = _CACHE_LINE_FLOATS - misalignment
    return buffer[start : start + element_count].reshape(shape)
