"""The benchmark cases. Each builds its workload for any implementation: hsrblocks, a baseline or the reference."""

import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hsrblocks.blocks import create_block
from hsrblocks.models import create_model, list_models
from hsrblocks.ops import fast_paths, scan_backend, selective_scan
from hsrblocks.ops.scan import mambapy

Workload = Callable[[], Sequence[Tensor]]  # returns the tensors to compare with the reference


class ScanShape(NamedTuple):
    batch_size: int
    channel_count: int
    length: int
    group_count: int


class BenchmarkCase(NamedTuple):
    """One row of a benchmark table.

    Attributes:
        make_workload: Builds the workload for the name of an implementation.
        tolerance: The bound on the relative error against the reference, or None to skip the comparison.
        supports_cuda_graph: Whether the workload can also be timed as a CUDA graph.
    """

    name: str
    make_workload: Callable[[str], Workload]
    tolerance: float | None = None
    supports_cuda_graph: bool = False


class BenchmarkGroup(NamedTuple):
    title: str
    iterate_cases: Callable[[torch.device], Iterator[BenchmarkCase]]


# Implementation names. A baseline has the name of its scan backend.
HSRBLOCKS = "hsrblocks"
REFERENCE = "float64"

STATE_SIZE = 16
SCAN_TOLERANCE = 1e-4
MODULE_TOLERANCE = 1e-5

TRAINING_SCAN_SHAPE = ScanShape(8, 64, 1024, 4)
SCAN_SHAPES = [
    ScanShape(32, 32, 1024, 1),  # a large batch
    TRAINING_SCAN_SHAPE,  # the first level of HSRMamba in training
    ScanShape(1, 64, 28224, 4),  # the same level on a whole scene
]
# The CPU baseline would need too much memory for these.
CUDA_SCAN_SHAPES = [ScanShape(64, 64, 1024, 4), ScanShape(8, 768, 3136, 4)]
BLOCK_CHANNELS = {"stripe_vssm": 32, "lfse": 128, "hfse": 128, "hlfd": 128}
MODEL_INPUT_SHAPES = [
    ("hsrmamba_x4", (103, 16, 16)),
    ("hsrmamba_x4", (103, 84, 84)),
    ("hsrmamba_x4", (31, 57, 43)),
    ("hsrmamba_x4", (224, 25, 30)),
    ("hsrmamba_x4", (425, 25, 30)),
    ("hsrmamba_x2", (103, 75, 75)),
    ("hsrmamba_x8", (103, 21, 21)),
]


def iterate_scan_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    is_cuda = device.type == "cuda"
    shapes = SCAN_SHAPES + CUDA_SCAN_SHAPES if is_cuda else SCAN_SHAPES
    for shape in shapes:
        dtypes = [torch.float32]
        if is_cuda:
            dtypes.append(torch.bfloat16)
            if shape == TRAINING_SCAN_SHAPE:
                dtypes.append(torch.float16)
        for dtype in dtypes:
            yield BenchmarkCase(
                f"{shape.batch_size}x{shape.channel_count}x{shape.length}, {str(dtype).removeprefix('torch.')}",
                partial(_make_scan_workload, shape, dtype, device),
                tolerance=max(SCAN_TOLERANCE, torch.finfo(dtype).eps),
                supports_cuda_graph=True,
            )


def iterate_block_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    for name, channel_count in BLOCK_CHANNELS.items():
        block = create_block(name, channel_count).to(device)
        x = torch.randn(2, channel_count, 50, 60, device=device)
        yield BenchmarkCase(f"{name}, forward", partial(_make_forward_workload, block, x), MODULE_TOLERANCE)
        yield BenchmarkCase(f"{name}, training", partial(_make_training_workload, block, x))


def iterate_model_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    for name, (band_count, height, width) in MODEL_INPUT_SHAPES:
        model = create_model(name, in_chans=band_count).to(device)
        x = torch.rand(1, band_count, height, width, device=device)
        yield BenchmarkCase(
            f"{name}, {band_count}x{height}x{width}", partial(_make_forward_workload, model, x), MODULE_TOLERANCE
        )
    # Real cubes are approximately low rank, so the pretrained models get a rank-8 input.
    coefficients = torch.rand(1, 8, 84, 84, device=device) * 0.6 ** torch.arange(8.0, device=device)[:, None, None]
    x = F.conv2d(coefficients, torch.randn(103, 8, 1, 1, device=device))
    for name in list_models("*_x4", pretrained=True):
        model = create_model(name, pretrained=True).to(device)
        yield BenchmarkCase(f"{name}, pretrained, 103x84x84", partial(_make_forward_workload, model, x))


def iterate_training_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    batch_sizes = [8, 64] if device.type == "cuda" else [8]
    for batch_size in batch_sizes:
        model = create_model("hsrmamba_x4", in_chans=103).to(device)
        x = torch.rand(batch_size, 103, 16, 16, device=device)
        yield BenchmarkCase(
            f"hsrmamba_x4, batch {batch_size}", partial(_make_training_workload, model, x), supports_cuda_graph=True
        )


BENCHMARK_GROUPS = {
    "scan": BenchmarkGroup("The scan, forward and backward (batch x channels x length)", iterate_scan_cases),
    "blocks": BenchmarkGroup("Blocks on 2 images of 50x60", iterate_block_cases),
    "models": BenchmarkGroup("Models, forward (bands x rows x columns)", iterate_model_cases),
    "training": BenchmarkGroup("A training step on 103x16x16 patches, with AdamW", iterate_training_cases),
}


def _make_scan_workload(shape: ScanShape, dtype: torch.dtype, device: torch.device, implementation: str) -> Workload:
    """Build a forward and backward pass that calls `implementation` directly, in its native memory layout."""
    batch_size, channel_count, length, group_count = shape
    generator = torch.Generator(device).manual_seed(0)
    sample_normal = partial(torch.randn, generator=generator, device=device)
    u, delta, grad_output = sample_normal(3, batch_size, channel_count, length).to(dtype)
    B, C = sample_normal(2, batch_size, group_count, STATE_SIZE, length).to(dtype)
    delta = delta.abs() / STATE_SIZE
    A = -torch.arange(1.0, STATE_SIZE + 1, device=device).repeat(channel_count, 1)
    operands = [u, delta, A, B, C]

    def to_mambapy_layout(x: Tensor) -> Tensor:
        return x.float().view(batch_size, group_count, -1, length).permute(0, 3, 1, 2).contiguous()

    scan: Callable = selective_scan
    if implementation == REFERENCE:
        operands = [operand.double() for operand in operands]
        grad_output = grad_output.double()
    elif implementation == "mamba_ssm":
        scan = importlib.import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
    elif implementation == "mambapy":
        scan = _run_mambapy_scan
        operands = [
            to_mambapy_layout(u),
            to_mambapy_layout(delta),
            A.view(group_count, -1, STATE_SIZE),
            to_mambapy_layout(B),
            to_mambapy_layout(C),
        ]
        grad_output = to_mambapy_layout(grad_output)
    leaves = [operand.detach().requires_grad_() for operand in operands]

    def run_scan() -> list[Tensor]:
        output = scan(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad_output)]

    return run_scan


def _run_mambapy_scan(*operands: Tensor) -> Tensor:
    output, _ = mambapy.compute_recurrence(*operands)
    return output


def _make_forward_workload(module: nn.Module, x: Tensor, implementation: str) -> Workload:
    if implementation == REFERENCE:
        module = copy.deepcopy(module).double()
        x = x.double()
    module.eval()

    def run_forward() -> list[Tensor]:
        with torch.no_grad(), _use_implementation(implementation):
            return [module(x)]

    return run_forward


def _make_training_workload(module: nn.Module, x: Tensor, implementation: str) -> Workload:
    (output,) = _make_forward_workload(module, x, HSRBLOCKS)()
    target = torch.rand_like(output)
    module = copy.deepcopy(module).train()
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, fused=True, capturable=x.is_cuda)

    def run_training_step() -> list[Tensor]:
        with _use_implementation(implementation):
            F.l1_loss(module(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        return []

    return run_training_step


def _use_implementation(implementation: str) -> ExitStack:
    """Select `implementation` for modules. A baseline is the same module with its scan backend and no fast paths."""
    stack = ExitStack()
    stack.enter_context(fast_paths(implementation == HSRBLOCKS))
    stack.enter_context(scan_backend(None if implementation in (HSRBLOCKS, REFERENCE) else implementation))
    return stack
