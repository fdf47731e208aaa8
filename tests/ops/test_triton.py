"""Tests of the Triton kernels. Each uses a subprocess, because Triton selects its interpreter or compiler on import."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
KERNEL_NAMES = {"scan_summary_kernel", "scan_forward_kernel", "scan_backward_kernel", "_haar_kernel", "_bicubic_kernel"}


def run_python(*arguments, **environment_variables):
    environment = os.environ | environment_variables
    process = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def test_triton_kernels_match_reference():
    use_interpreter = "0" if torch.cuda.is_available() else "1"
    stdout = run_python("-m", "pytest", "-q", "tests/ops/triton_checks.py", TRITON_INTERPRET=use_interpreter)
    assert " passed" in stdout
    assert " skipped" not in stdout


@pytest.mark.parametrize(("capability", "dtype"), [("80", "float32"), ("80", "float16"), ("90", "bfloat16")])
def test_triton_kernels_compile_without_register_spills(capability, dtype, tmp_path):
    stdout = run_python("-m", "tests.ops.triton_builds", capability, dtype, TRITON_CACHE_DIR=str(tmp_path))
    builds = [json.loads(line) for line in stdout.splitlines()]
    assert {build["kernel"] for build in builds} == KERNEL_NAMES
    for build in builds:
        assert build["target"].startswith(f"sm_{capability}"), build
        assert build["spilled_bytes"] == 0, build
