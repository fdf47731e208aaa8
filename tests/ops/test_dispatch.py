"""Per-thread settings, the kernel cache, and fallbacks for an incomplete installation."""

import errno
import importlib.util
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import pytest
import torch
from numba.core.caching import IndexDataCacheFile
from torch.utils.checkpoint import checkpoint

from hsrblocks import StripeVSSM
from hsrblocks.ops import dispatch, fast_paths, scan_backend, scan_order, selective_scan
from hsrblocks.ops.scan import get_default_backend, get_unavailable_reason, orders
from hsrblocks.ops.simd.jit import _compile_with_cache
from tests.support import make_scan_operands

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
TIMEOUT_SECONDS = 30


def test_scan_backend_is_thread_local_when_blocks_overlap():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def get_backend_in_block(name):
        with scan_backend(name):
            barrier.wait()
            actual = get_default_backend(CPU)
            barrier.wait()
        return actual, get_default_backend(CPU)

    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(get_backend_in_block, ["reference", "chunked", None]))
    assert results == [("reference", "numba"), ("chunked", "numba"), ("numba", "numba")]


def test_compiled_scan_follows_backend_of_calling_thread():
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph.code)
        return graph

    operands = make_scan_operands(1, 2, 2)
    compiled = torch.compile(lambda: selective_scan(**operands), fullgraph=True, backend=record_graph)
    with scan_backend("reference"), ThreadPoolExecutor(1) as executor:
        expected = compiled()
        torch.testing.assert_close(executor.submit(compiled).result(), expected)
    compiled()
    assert ["hsrblocks.selective_scan" in code for code in graphs] == [False, True]


def test_scan_backend_compiles_inside_function():
    operands = make_scan_operands(1, 2, 2)

    def run_reference_scan():
        with scan_backend("reference"):
            return selective_scan(**operands)

    assert torch.equal(torch.compile(run_reference_scan, fullgraph=True, backend="eager")(), run_reference_scan())
    assert get_default_backend(CPU) == "numba"


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("create_context", [lambda: scan_backend("chunked"), lambda: fast_paths(False)])
def test_settings_apply_to_checkpoint_recomputation(create_context, use_reentrant):
    block = StripeVSSM(8)
    x = torch.rand(1, 8, 4, 4, requires_grad=True)
    with create_context():
        assert not torch.autograd.is_multithreading_enabled()  # otherwise, CUDA recomputes in a worker thread
        (expected,) = torch.autograd.grad(block(x).sum(), x)
        checkpoint(block, x, use_reentrant=use_reentrant).sum().backward()
    assert torch.equal(x.grad, expected)
    assert torch.autograd.is_multithreading_enabled()


def test_captured_scan_indices_live_as_long_as_their_block(monkeypatch):
    monkeypatch.setattr(orders, "_is_capturing_graph", lambda: True)
    block = StripeVSSM(8)
    block(torch.rand(1, 8, 3, 5))
    assert scan_order(3, 5) is not scan_order(3, 5)  # without an owner, the graph computes its own
    indices = weakref.ref(orders._get_cached_indices(3, 5, "stripe", 4, CPU))
    orders._get_cached_indices.cache_clear()
    assert indices() is not None
    del block
    assert indices() is None


@pytest.fixture
def compile_constant(tmp_path, monkeypatch):
    """Return a function that writes a module whose function returns `value`, compiles it and calls it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compile_and_call(value):
        path = tmp_path / "constant_kernel.py"
        path.write_text(f"def get_constant():\n    return {value}\n")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return _compile_with_cache(module.get_constant, numba.int64())()

    return compile_and_call


@pytest.mark.parametrize("failing_method", ["_save_index", "_save_data"])
def test_kernel_cache_write_failure_is_not_fatal_and_leaves_no_stale_code(compile_constant, failing_method):
    assert compile_constant(1) == 1
    with mock.patch.object(IndexDataCacheFile, failing_method, side_effect=OSError(errno.ENOSPC, "disk full")):
        assert compile_constant(22) == 22
    assert compile_constant(22) == 22


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_kernel_cache_ignores_truncated_file(compile_constant, tmp_path, suffix):
    compile_constant(1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:10])
    assert compile_constant(1) == 1


@pytest.fixture
def mock_toolchain(monkeypatch):
    """Return a function that sets `CC` and the programs on the path, on a machine with Triton and no CUDA device."""
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CC", raising=False)

    def set_toolchain(compiler_variable, programs):
        if compiler_variable is not None:
            monkeypatch.setenv("CC", compiler_variable)
        monkeypatch.setattr(shutil, "which", lambda name, **_: name if name in programs else None)

    dispatch._check_triton_toolchain.cache_clear()
    yield set_toolchain
    dispatch._check_triton_toolchain.cache_clear()


@pytest.mark.parametrize(
    ("compiler_variable", "programs", "is_available"),
    [
        (None, [], False),
        (None, ["gcc"], True),
        (None, ["clang"], True),
        ("icx", ["icx"], True),
        ("icx", ["gcc"], False),
    ],
)
def test_cuda_falls_back_and_warns_once_without_c_compiler(
    mock_toolchain, monkeypatch, caplog, compiler_variable, programs, is_available
):
    mock_toolchain(compiler_variable, programs)
    monkeypatch.setattr(dispatch, "is_eager", lambda _: True)
    for _ in range(2):
        assert get_default_backend(CUDA) == ("triton" if is_available else "chunked")
        assert dispatch.has_gpu_kernels(mock.Mock(is_cuda=True, dtype=torch.float32)) == is_available
    assert caplog.text.count("requires a C compiler") == (0 if is_available else 1)


def test_cuda_falls_back_if_triton_driver_does_not_build(mock_toolchain, monkeypatch):
    mock_toolchain(None, ["gcc"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    driver = mock.Mock()
    driver.active.get_current_target.side_effect = PermissionError
    monkeypatch.setattr(sys.modules["triton.runtime"], "driver", driver)
    assert get_default_backend(CUDA) == "chunked"
    assert "Python.h" in get_unavailable_reason("triton", CUDA)


def test_triton_toolchain_check_compiles_without_graph_break(mock_toolchain):
    mock_toolchain(None, [])
    function = torch.compile(lambda x: x + len(get_default_backend(CUDA)), fullgraph=True, backend="eager")
    assert function(torch.zeros(())) == len("chunked")


def test_mamba_ssm_backend_lists_build_requirements(monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm", None)
    reason = get_unavailable_reason("mamba_ssm", CUDA)
    for requirement in ("torch 2.9", "--no-build-isolation", "MAMBA_KEEP_CUDA_BUILD=TRUE"):
        assert requirement in reason
