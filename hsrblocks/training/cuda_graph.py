"""Replay of a training step as a CUDA graph, because launching its many small kernels takes longer than they run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hsrblocks.ops.devices import GRAPH_WARMUP_RUNS


@dataclass
class _Capture:
    """The static tensors and the graph for one set of input shapes."""

    inputs: list[Tensor]
    outputs: list[Tensor | None] = field(default_factory=list)
    graph: torch.cuda.CUDAGraph | None = None
    eager_call_count: int = 0


class GraphedStep:
    """Calls `function(*inputs)` by replaying one CUDA graph per set of input shapes.

    `function` may have side effects, such as an optimizer step, and runs exactly once per call: the first calls with
    each shape run eagerly and serve as the warmup. The next call overwrites the outputs.
    """

    def __init__(self, function: Callable[..., list[Tensor | None]]) -> None:
        self.function = function
        self.captures: dict[tuple[torch.Size, ...], _Capture] = {}
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.capture_stream = torch.cuda.Stream()
        self.input_stream = torch.cuda.Stream()
        self.inputs_copied = torch.cuda.current_stream().record_event()

    @contextmanager
    def overlap_with_replay(self) -> Iterator[None]:
        """Compute the next inputs on a second stream, where a host synchronization does not wait for a replay."""
        self.input_stream.wait_event(self.inputs_copied)  # the allocator may reuse the previous inputs' memory
        with torch.cuda.stream(self.input_stream):
            yield
        torch.cuda.current_stream().wait_stream(self.input_stream)

    def __call__(self, *inputs: Tensor) -> list[Tensor | None]:
        shapes = tuple(x.shape for x in inputs)
        if shapes not in self.captures:
            self.captures[shapes] = _Capture([torch.empty_like(x) for x in inputs])
        capture = self.captures[shapes]
        for static_input, x in zip(capture.inputs, inputs, strict=True):
            static_input.copy_(x)
        self.inputs_copied.record()

        if capture.eager_call_count < GRAPH_WARMUP_RUNS:
            capture.eager_call_count += 1
            self.capture_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.capture_stream):
                outputs = self.function(*capture.inputs)
            torch.cuda.current_stream().wait_stream(self.capture_stream)
            return outputs
        if capture.graph is None:
            capture.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(capture.graph, self.memory_pool, self.capture_stream):
                capture.outputs = self.function(*capture.inputs)
        capture.graph.replay()
        return capture.outputs
