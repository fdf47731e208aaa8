"""Measure latency, and describe the device that it was measured on."""

import platform
import statistics
import time
from collections.abc import Callable, Collection

import torch
from torch import Tensor

WARMUP_REPEATS = 2
MIN_REPEATS = 3


@torch.no_grad()
def latency(module: Callable[[Tensor], object], x: Tensor, seconds: float = 0.5) -> float:
    """Measure the median latency of `module(x)`, with gradients disabled and after a warmup.

    Args:
        module: A module or any other callable. Its training mode is not changed.
        x: The input. If it is on an accelerator, that device is synchronized after each call.
        seconds: The approximate duration of the measurement. At least three calls are timed.

    Returns:
        The median duration of one call, in seconds.

    Examples:
        >>> import torch
        >>> from hsrblocks.evaluation.complexity import latency
        >>> latency(torch.nn.Conv2d(3, 8, 3), torch.rand(1, 3, 16, 16), seconds=0.01) > 0
        True
    """
    (median_seconds,) = measure_median_seconds([lambda: module(x)], x.device, seconds)
    return median_seconds


def measure_median_seconds(
    functions: Collection[Callable[[], object]], device: torch.device, seconds: float
) -> list[float]:
    """Return the median duration of each function, measured for about `seconds` in total.

    The calls are interleaved, so that background load affects all functions equally.
    """
    for _ in range(WARMUP_REPEATS):
        for function in functions:
            _time_call(function, device)
    repeats: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(repeats) < MIN_REPEATS or time.perf_counter() < deadline:
        repeats.append([_time_call(function, device) for function in functions])
    return [statistics.median(durations) for durations in zip(*repeats, strict=True)]


def describe_device(device: torch.device) -> str:
    """Return the hardware name of `device`, such as "NVIDIA H100" or "AMD EPYC, 2 threads"."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    cpu_name = torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None
    thread_count = torch.get_num_threads()
    unit = "threads" if thread_count > 1 else "thread"
    return f"{cpu_name or platform.processor() or platform.machine()}, {thread_count} {unit}"


def _time_call(function: Callable[[], object], device: torch.device) -> float:
    start_time = time.perf_counter()
    function()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start_time
