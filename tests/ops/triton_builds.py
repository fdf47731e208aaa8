"""Compile the Triton kernels without a GPU, and print the ptxas statistics of each as JSON lines.

Usage: python -m tests.ops.triton_builds CAPABILITY DTYPE
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hsrblocks import StripeVSSM
from hsrblocks.ops import selective_scan
from hsrblocks.ops.bicubic import triton_kernels as bicubic
from hsrblocks.ops.scan import backends
from hsrblocks.ops.scan.triton_kernels import scan_backward_kernel, scan_forward_kernel, scan_summary_kernel
from hsrblocks.ops.wavelet import triton_kernels as haar
from tests.support import make_scan_operands

KERNELS = (scan_summary_kernel, scan_forward_kernel, scan_backward_kernel, haar._haar_kernel, bicubic._bicubic_kernel)


def get_ptxas_statistics(ptx):
    target = re.search(r"\.target (\w+)", ptx).group(1)
    command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx)
        report = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return {
        "target": target,
        "spilled_bytes": int(re.search(r"(\d+) bytes spill stores", report).group(1)),
        "register_count": int(re.search(r"(\d+) registers", report).group(1)),
    }


def patch_kernel_launch(kernel):
    """Make every launch of `kernel` compile it and print its statistics instead of running it."""
    original_run = kernel.run

    def compile_kernel(*arguments, grid, warmup, **options):
        ptx = original_run(*arguments, grid=grid, warmup=True, **options).asm["ptx"]
        print(json.dumps({"kernel": kernel.__name__, **get_ptxas_statistics(ptx)}))

    kernel.run = compile_kernel


def install_stub_driver(capability):
    target = GPUTarget("cuda", capability, warp_size=32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)


def main(capability, dtype):
    install_stub_driver(capability)
    for kernel in KERNELS:
        patch_kernel_launch(kernel)

    image = torch.empty(1, 8, 8, 16, dtype=dtype)
    bicubic.launch_bicubic(image, 4)
    for inverse in (False, True):
        haar.launch_haar(8, image, image, image, inverse)

    backends.get_unavailable_reason = lambda *_: None  # allow the Triton backend on CPU tensors
    operands = {name: operand.to(dtype).requires_grad_() for name, operand in make_scan_operands(1, 32, 128).items()}
    with backends.scan_backend("triton"):
        selective_scan(**operands, delta_softplus=True).sum().backward()
        StripeVSSM(16).to(dtype)(torch.randn(1, 16, 16, 16, dtype=dtype)).sum().backward()


if __name__ == "__main__":
    _, capability, dtype_name = sys.argv
    main(int(capability), getattr(torch, dtype_name))
