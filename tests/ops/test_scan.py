import ast
import importlib.util
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import einops
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hsrblocks.errors import InputError, ShapeError, UnavailableError
from hsrblocks.ops import scan_backend, scan_order, selective_scan
from hsrblocks.ops.scan import ScanInputs, get_default_backend, run_scan
from tests.support import assert_scans_agree, compute_relative_error, make_scan_operands, run_scan_with_gradients

CPU_BACKENDS = ["numba", "chunked"]


def compute_closed_form(operands):
    """Compute the scan in NumPy as a sum over all previous steps, sharing no code or recurrence with the library."""
    arrays = {name: operand.double().numpy() for name, operand in operands.items()}
    u = arrays["u"]
    z = arrays["z"]
    _, dim, length = u.shape
    B = np.repeat(arrays["B"], dim // arrays["B"].shape[1], axis=1)
    C = np.repeat(arrays["C"], dim // arrays["C"].shape[1], axis=1)
    dt = np.logaddexp(0, arrays["delta"] + arrays["delta_bias"][:, None])
    cumulative_delta = dt.cumsum(2)
    interval = cumulative_delta[..., :, None] - cumulative_delta[..., None, :]
    decay = np.exp(np.maximum(interval, 0)[:, :, None] * arrays["A"][:, :, None, None]) * np.tri(length)
    output = np.einsum("bdnt,bdnts,bdns,bds->bdt", C, decay, B, dt * u) + arrays["D"][:, None] * u
    return torch.from_numpy(output * z / (1 + np.exp(-z)))


def load_mamba_ssm_reference():
    """Extract `selective_scan_ref` from mamba-ssm's source, because importing the package requires its CUDA kernel."""
    spec = importlib.util.find_spec("mamba_ssm")
    if spec is None:
        pytest.skip("mamba-ssm is not installed")
    source_path = Path(spec.origin).parent / "ops" / "selective_scan_interface.py"
    nodes = ast.parse(source_path.read_bytes()).body
    definitions = [node for node in nodes if getattr(node, "name", "") == "selective_scan_ref"]
    namespace = {"torch": torch, "F": torch.nn.functional, "rearrange": einops.rearrange, "repeat": einops.repeat}
    exec(compile(ast.Module(definitions, []), source_path, "exec"), namespace)
    return namespace["selective_scan_ref"]


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "reference"])
def test_selective_scan_matches_closed_form(backend):
    operands = make_scan_operands(2, 6, 37, state=5, groups=3)
    output = selective_scan(**operands, delta_softplus=True, backend=backend)
    assert output.is_contiguous()
    assert compute_relative_error(output, compute_closed_form(operands)) < 1e-6


@pytest.mark.parametrize("shape", [(2, 6, 37, 5, 3), (1, 50, 301, 16, 1)], ids=str)
def test_selective_scan_matches_mamba_ssm_reference(shape):
    arguments = make_scan_operands(*shape) | {"delta_softplus": True, "return_last_state": True}
    expected_output, expected_state = load_mamba_ssm_reference()(**arguments)
    output, last_state = selective_scan(**arguments)
    assert compute_relative_error(output, expected_output) < 1e-5
    assert compute_relative_error(last_state, expected_state) < 1e-5


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@settings(max_examples=40)
@given(
    batch_size=st.integers(1, 3),
    group_count=st.integers(1, 3),
    channel_count=st.sampled_from([1, 2, 15, 16, 17, 50]),
    length=st.sampled_from([1, 2, 15, 16, 17, 33, 130]),
    state_size=st.sampled_from([1, 3, 16, 17, 40]),
    omitted=st.sets(st.sampled_from(["D", "z", "delta_bias"])),
    transposed=st.sets(st.sampled_from(["u", "delta", "B", "C"])),
)
def test_selective_scan_gradients_match_float64(
    backend, batch_size, group_count, channel_count, length, state_size, omitted, transposed
):
    operands = make_scan_operands(batch_size, group_count * channel_count, length, state_size, group_count)
    for name in transposed:
        operands[name] = operands[name].mT.contiguous().mT
    for name in omitted:
        del operands[name]
    assert_scans_agree(operands, backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_selective_scan_is_accurate_on_long_sequence_with_slow_decay(backend):
    operands = make_scan_operands(1, 40, 3001)
    assert_scans_agree(operands | {"delta": operands["delta"] - 7}, backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_selective_scan_is_accurate_with_extreme_step_sizes(backend):
    operands = make_scan_operands(2, 8, 40)
    assert_scans_agree(operands | {"delta": operands["delta"] * 60}, backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_selective_scan_without_softplus_supports_decaying_and_growing_states(backend):
    operands = make_scan_operands(2, 8, 40)
    del operands["delta_bias"]
    decaying = {"delta": operands["delta"].abs()}
    growing = {"delta": operands["delta"].abs() / 50, "A": -operands["A"] / 8}
    assert_scans_agree(operands | decaying, backend, delta_softplus=False)
    assert_scans_agree(operands | growing, backend, delta_softplus=False)


@pytest.mark.parametrize("name", ["B", "C"])
@pytest.mark.parametrize("shape", [(2, 4, 9), (2, 2, 4, 9), (6, 4)], ids=["ungrouped", "grouped", "constant"])
def test_selective_scan_accepts_different_shapes_for_b_and_c(name, shape):
    matrix = torch.randn(shape)
    operands = make_scan_operands(2, 6, 9, state=4, groups=3) | {name: matrix}
    grouped_matrix = matrix[None, :, :, None].expand(2, 6, 4, 9) if matrix.ndim == 2 else matrix.view(2, -1, 4, 9)
    output = selective_scan(**operands, delta_softplus=True)
    assert compute_relative_error(output, compute_closed_form(operands | {name: grouped_matrix})) < 1e-6
    assert_scans_agree(operands, "numba")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_run_scan_with_order_matches_scan_of_permuted_sequence(backend):
    order = scan_order(5, 7)
    u = torch.randn(2, 35, 1, 20)
    delta = torch.randn(2, 35, 4, 20)
    B, C = torch.randn(2, 2, 35, 4, 16)
    A = -torch.rand(4, 20, 16)
    D, bias = torch.randn(2, 4, 20)
    output, last_state = run_scan(ScanInputs(u.expand_as(delta), delta, A, B, C, D, bias, order, True), backend)
    for group_index, indices in enumerate(order):
        expected_output, expected_state = selective_scan(
            u=u[:, indices, 0].mT,
            delta=delta[:, indices, group_index].mT,
            A=A[group_index],
            B=B[:, indices, group_index].mT,
            C=C[:, indices, group_index].mT,
            D=D[group_index],
            delta_bias=bias[group_index],
            delta_softplus=True,
            return_last_state=True,
            backend="reference",
        )
        assert compute_relative_error(output[:, indices, group_index].mT, expected_output) < 1e-5
        assert compute_relative_error(last_state[:, group_index], expected_state) < 1e-5


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "reference"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_selective_scan_keeps_float32_state_under_autocast(backend, dtype):
    operands = make_scan_operands(1, 4, 600)
    for name in ("u", "delta", "z", "B", "C"):
        operands[name] = operands[name].to(dtype)
    with torch.autocast("cpu", dtype):
        output, last_state = selective_scan(**operands, delta_softplus=True, return_last_state=True, backend=backend)
    float64_operands = {name: operand.double() for name, operand in operands.items()}
    _, expected_state = selective_scan(
        **float64_operands, delta_softplus=True, return_last_state=True, backend="reference"
    )
    assert output.dtype == dtype
    assert last_state.dtype == torch.float32
    assert compute_relative_error(last_state, expected_state) < 1e-5


def test_selective_scan_propagates_nan_only_to_later_steps_of_same_channel():
    operands = make_scan_operands(1, 4, 20)
    operands["delta"][0, 2, 10] = torch.nan
    expected = torch.zeros(1, 4, 20, dtype=torch.bool)
    expected[0, 2, 10:] = True
    assert torch.equal(selective_scan(**operands, delta_softplus=True).isnan(), expected)


def test_selective_scan_supports_empty_batch():
    results = run_scan_with_gradients(make_scan_operands(0, 4, 9), "numba")
    assert results["output"].shape == (0, 4, 9)
    assert results["last_state"].shape == (0, 4, 16)
    assert torch.equal(results["grad_A"], torch.zeros(4, 16))


def test_get_default_backend_depends_on_device_and_dtype():
    assert get_default_backend(torch.device("cpu")) == "numba"
    assert get_default_backend(torch.device("cpu"), torch.float64) == "chunked"
    assert get_default_backend(torch.device("mps")) == "chunked"


def test_scan_backend_overrides_and_restores_default():
    with scan_backend("reference"):
        assert get_default_backend(torch.device("cpu")) == "reference"
    assert get_default_backend(torch.device("cpu")) == "numba"


@pytest.mark.parametrize("backend", ["triton", "mamba_ssm"])
def test_selective_scan_rejects_gpu_backend_for_cpu_input(backend):
    with pytest.raises(UnavailableError, match=rf"'{backend}' is unavailable: .*(CUDA|not installed)"):
        selective_scan(**make_scan_operands(1, 4, 9), backend=backend)


def test_selective_scan_rejects_numba_backend_for_float64_input():
    operands = {name: operand.double() for name, operand in make_scan_operands(1, 4, 9).items()}
    with pytest.raises(UnavailableError, match=r"'numba' is unavailable: .*the input is float64"):
        selective_scan(**operands, backend="numba")


def test_selective_scan_suggests_nearest_backend_name():
    with pytest.raises(InputError, match="Did you mean 'numba'"):
        selective_scan(**make_scan_operands(1, 4, 9), backend="nunba")


@pytest.mark.parametrize(
    ("name", "shape"), [("delta", (1, 4, 8)), ("A", (3, 16)), ("B", (1, 3, 16, 9)), ("C", (1, 9, 16)), ("D", (5,))]
)
def test_selective_scan_reports_operand_with_invalid_shape(name, shape):
    with pytest.raises(ShapeError, match=f"expects {name} of shape") as error:
        selective_scan(**make_scan_operands(1, 4, 9) | {name: torch.ones(shape)})
    assert f"got {shape}" in str(error.value)


def test_selective_scan_rejects_complex_a():
    with pytest.raises(InputError, match=r"expects A to be a real floating-point tensor, got torch\.complex64"):
        selective_scan(**make_scan_operands(1, 4, 9) | {"A": torch.ones(4, 16, dtype=torch.complex64)})


def test_selective_scan_rejects_operand_on_other_device():
    with pytest.raises(InputError, match=r"expects D on the device of u \(cpu\), got meta"):
        selective_scan(**make_scan_operands(1, 4, 9) | {"D": torch.ones(4, device="meta")})


@pytest.mark.parametrize("thread_count", [1, 3, 8])
def test_numba_backend_matches_reference_for_any_thread_count(thread_count):
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        assert_scans_agree(make_scan_operands(1, 70, 50), "numba")
    finally:
        torch.set_num_threads(previous_thread_count)


def test_numba_backend_is_thread_safe():
    operand_sets = [make_scan_operands(2, 20, 100 + index) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda operands: run_scan_with_gradients(operands, "numba"), operand_sets))
    for operands, actual in zip(operand_sets, results, strict=True):
        torch.testing.assert_close(actual, run_scan_with_gradients(operands, "numba"))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="requires fork")
def test_numba_backend_runs_in_forked_data_loader_worker():
    arguments = make_scan_operands(4, 20, 100) | {"delta_softplus": True}
    expected = selective_scan(**arguments)
    loader = torch.utils.data.DataLoader(
        [0], collate_fn=lambda _: selective_scan(**arguments), num_workers=1, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(next(iter(loader)), expected)


def test_numba_backend_runs_without_writable_cache_directory():
    script = """
import numba.core.caching
import torch
from hsrblocks.ops import selective_scan

def raise_read_only_error(locator):
    raise OSError("read-only file system")

numba.core.caching._CacheLocator.ensure_cache_path = raise_read_only_error
ones = torch.ones(1, 1, 3)
print(selective_scan(u=ones, delta=ones, A=torch.zeros(1, 1), B=ones, C=ones, backend="numba").tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[[[1.0, 2.0, 3.0]]]"
