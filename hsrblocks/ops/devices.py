"""Device selection and CUDA graph capture."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hsrblocks.errors import UnavailableError

GRAPH_WARMUP_RUNS = 2  # kernel compilation and cache initialization cannot be captured, so they must happen first
MAX_REASON_CHARACTERS = 160

Output = TypeVar("Output")


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`, after checking that a tensor can be allocated on it.

    Args:
        name: A device such as `"cpu"` or `"cuda:1"`. `None` and `"auto"` select the accelerator if one is available,
            and the CPU otherwise.

    Raises:
        UnavailableError: If `name` is invalid or the device is unavailable.
    """
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:MAX_REASON_CHARACTERS]
        raise UnavailableError(f"cannot use the device {str(name)!r}: {reason}") from error


def capture_cuda_graph(function: Callable[[], Output], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Output]:
    """Warm up `function`, then capture one call in a CUDA graph.

    Args:
        function: The work to capture. It must not synchronize with the host.
        pool: The handle of a memory pool shared with other graphs.

    Returns:
        The graph and the output of `function`, whose tensors every replay overwrites.
    """
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.random.fork_rng([torch.cuda.current_device()]):
        for _ in range(GRAPH_WARMUP_RUNS):
            function()
    with torch.cuda.graph(graph, pool, stream):
        return graph, function()
