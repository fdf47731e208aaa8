"""Measurement of the error, latency and peak memory of each benchmark case."""

import os
import tracemalloc
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from hsrblocks.benchmark.cases import BENCHMARK_GROUPS, HSRBLOCKS, REFERENCE, BenchmarkCase, Workload
from hsrblocks.errors import HsrblocksError
from hsrblocks.evaluation.complexity.timing import measure_median_seconds
from hsrblocks.evaluation.reports import Cell, Number, Table
from hsrblocks.ops.devices import capture_cuda_graph
from hsrblocks.ops.memory import release_memory
from hsrblocks.ops.scan import get_unavailable_reason

BASELINES = ("mamba_ssm", "mambapy")


class ToleranceExceededError(HsrblocksError):
    """A result differs from the float64 reference by more than the tolerance of its case."""


def list_available_baselines(device: torch.device) -> list[str]:
    return [baseline for baseline in BASELINES if get_unavailable_reason(baseline, device) is None]


def run_benchmark_group(group_name: str, device: torch.device, baselines: Sequence[str], seconds: float) -> Table:
    """Run the cases of one group, and return a table with one row per case.

    Args:
        group_name: A key of `BENCHMARK_GROUPS`.
        device: The device to run on.
        baselines: The members of `BASELINES` to compare with.
        seconds: The approximate time spent timing each case. Each implementation runs at least three times.

    Raises:
        ToleranceExceededError: If a result of hsrblocks does not match the reference.
    """
    group = BENCHMARK_GROUPS[group_name]
    rows: list[list[Cell]] = []
    torch.manual_seed(0)
    for case in group.iterate_cases(device):
        workloads = [case.make_workload(implementation) for implementation in (HSRBLOCKS, *baselines)]
        error_cell = _check_relative_error(case, workloads[0])
        latency_cells = _measure_latency_cells(workloads, device, seconds)
        memory_cells = [Number(measure_peak_bytes(workload, device) / 1e6, 0) for workload in workloads]
        rows.append([case.name, *latency_cells, *memory_cells, error_cell])
        if case.supports_cuda_graph and device.type == "cuda":
            graphs = [graph for graph, _ in map(capture_cuda_graph, workloads)]
            latency_cells = _measure_latency_cells([graph.replay for graph in graphs], device, seconds)
            empty_cells = [None] * (len(memory_cells) + 1)  # memory and error
            rows.append([f"{case.name}, as a CUDA graph", *latency_cells, *empty_cells])
    latency_columns = ["ms", *(f"{baseline} ms" for baseline in baselines), "Ratio"]
    memory_columns = ["MB", *(f"{baseline} MB" for baseline in baselines)]
    return Table(group.title, ["Case", *latency_columns, *memory_columns, "Error"], rows)


def measure_peak_bytes(workload: Callable[[], object], device: torch.device) -> int:
    """Measure the peak memory that `workload` allocates. On a CPU, add PyTorch's peak to that of NumPy and numba."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        workload()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    release_memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # suppresses the profiler's start and stop messages
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        tracemalloc.start()
        workload()
        _, traced_peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    byte_deltas = [event.nbytes() for event in events if event.name() == "[memory]"]
    return traced_peak_bytes + max(accumulate(byte_deltas, initial=0))


def _check_relative_error(case: BenchmarkCase, workload: Workload) -> str | None:
    """Check the outputs of `workload` against the reference, and return the largest relative error as text."""
    if case.tolerance is None:
        return None
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pairs = zip(workload(), case.make_workload(REFERENCE)(), strict=True)
        error = torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
    if not error < case.tolerance:  # also true for NaN
        raise ToleranceExceededError(
            f"{case.name}: expected a relative error below {case.tolerance:.0e} against float64, got {error:.1e}"
        )
    return f"{error:.0e}"


def _measure_latency_cells(
    workloads: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> list[Cell]:
    """Return each workload's median latency in ms, then the speedup of the first over the fastest of the others."""
    latencies_ms = [1e3 * median for median in measure_median_seconds(workloads, device, seconds)]
    hsrblocks_ms, *baselines_ms = latencies_ms
    digits = 3 if hsrblocks_ms < 1 else 1
    speedup = Number(min(baselines_ms) / hsrblocks_ms, 1) if baselines_ms else None
    return [*(Number(latency_ms, digits) for latency_ms in latencies_ms), speedup]
