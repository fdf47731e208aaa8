"""The benchmark harness, on small cases. No test asserts a latency."""

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from hsrblocks.benchmark import cases, runner
from hsrblocks.cli import app
from hsrblocks.ops import scan_backend, selective_scan
from tests.support import compute_relative_error, make_scan_operands

pytest.importorskip("mambapy")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _use_small_cases(monkeypatch):
    monkeypatch.setattr(cases, "SCAN_SHAPES", [cases.ScanShape(2, 8, 33, 2)])
    monkeypatch.setattr(cases, "BLOCK_CHANNELS", {"hfse": 4})


def test_benchmark_command_prints_one_row_per_case():
    arguments = ["benchmark", "scan", "blocks", "--seconds", "0", "--markdown", "--device", "cpu"]
    lines = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.splitlines()
    header, *rows = [line.strip("| ").split(" | ") for line in lines if "|" in line]
    assert header == ["Case", "ms", "mambapy ms", "Ratio", "MB", "mambapy MB", "Error"]
    records = [dict(zip(header, row, strict=True)) for row in rows if "," in row[0]]
    assert [record["Case"] for record in records] == ["2x8x33, float32", "hfse, forward", "hfse, training"]
    scan_record, forward_record, training_record = records
    assert 0 < float(scan_record["Error"]) < cases.SCAN_TOLERANCE
    assert 0 < float(forward_record["Error"]) < cases.MODULE_TOLERANCE
    assert training_record["Error"] == "-"


def test_mambapy_workload_matches_hsrblocks_workload():
    (case,) = cases.iterate_scan_cases(CPU)
    expected_output, _, _, expected_grad_A, _, _ = case.make_workload(cases.HSRBLOCKS)()
    actual_output, _, _, actual_grad_A, _, _ = case.make_workload("mambapy")()
    assert compute_relative_error(actual_output.flatten(2).mT, expected_output) < 1e-5
    assert compute_relative_error(actual_grad_A.flatten(0, 1), expected_grad_A) < 1e-5


def test_mambapy_backend_matches_reference_backend():
    operands = make_scan_operands(2, 6, 21, groups=3) | {"delta_softplus": True}
    with scan_backend("mambapy"):
        actual = selective_scan(**operands)
        expected = selective_scan(**operands, backend="reference")
    assert compute_relative_error(actual, expected) < 1e-5


def test_benchmark_raises_if_error_exceeds_tolerance(monkeypatch):
    def run_inaccurate_scan(u, *operands):
        gain = 1 if u.dtype == torch.float64 else 1.001
        return gain * selective_scan(u, *operands)

    monkeypatch.setattr(cases, "selective_scan", run_inaccurate_scan)
    with pytest.raises(runner.ToleranceExceededError, match=r"2x8x33, float32: .* below 1e-04 .* got 1\.0e-03"):
        runner.run_benchmark_group("scan", CPU, [], 0)


@pytest.mark.parametrize(
    "allocate_8_mb", [lambda: torch.empty(2_000_000), lambda: np.empty(1_000_000)], ids=["torch", "numpy"]
)
def test_measure_peak_bytes_tracks_torch_and_numpy_allocations(allocate_8_mb):
    def allocate_and_free():
        for _ in range(3):
            allocate_8_mb()

    assert runner.measure_peak_bytes(allocate_and_free, CPU) == pytest.approx(8e6, rel=0.02)
