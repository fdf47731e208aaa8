"""Count parameters and multiply-accumulate operations (MACs) by tracing a module with fvcore."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hsrblocks.errors import InputError, UnavailableError
from hsrblocks.ops import fast_paths, scan_backend

# The counting convention of the HSRMamba paper.
PAPER_MAC_KINDS = ("convolution", "linear")
PAPER_EXCLUDED_PARAMETERS = ("A_log", "D")


@dataclass(frozen=True)
class Cost:
    """The parameter and MAC counts of a module, including its submodules. `count` returns one.

    Attributes:
        parameters: The number of parameters. A shared parameter is counted once.
        paper_parameters: The number by the HSRMamba paper's convention, which excludes the scan's A and D.
        macs_by_kind: The MACs of each kind of operator, such as `"convolution"` or `"scan"`.
        children: The cost of each direct submodule, by name.

    Examples:
        >>> from torch import nn
        >>> from hsrblocks.evaluation.complexity import count
        >>> cost = count(nn.Sequential(nn.Linear(4, 2), nn.Tanh()), (1, 4))
        >>> cost.parameters, cost.macs, cost.paper_macs
        (10, 10, 8)
    """

    parameters: int
    paper_parameters: int
    macs_by_kind: dict[str, int]
    children: dict[str, "Cost"] = field(repr=False)

    @property
    def macs(self) -> int:
        """The total MACs of all kinds."""
        return sum(self.macs_by_kind.values())

    @property
    def paper_macs(self) -> int:
        """The MACs of convolutions and linear layers, which the paper reports as FLOPs."""
        return sum(self.macs_by_kind.get(kind, 0) for kind in PAPER_MAC_KINDS)

    def breakdown(self, depth: int = 1) -> Iterator[tuple[str, "Cost"]]:
        """Iterate in pre-order over the submodules that have parameters or MACs.

        Args:
            depth: The number of levels to descend. 1 selects the direct submodules.

        Yields:
            The dotted name of a submodule, and its cost.

        Examples:
            >>> from torch import nn
            >>> from hsrblocks.evaluation.complexity import count
            >>> cost = count(nn.Sequential(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 1)), (1, 4))
            >>> [(name, layer_cost.macs) for name, layer_cost in cost.breakdown()]
            [('0', 8), ('2', 2)]
        """
        if depth <= 0:
            return
        for name, child in self.children.items():
            if child.parameters or child.macs:
                yield name, child
                for descendant_name, descendant in child.breakdown(depth - 1):
                    yield f"{name}.{descendant_name}", descendant


def count(module: nn.Module, *shapes: Sequence[int], handlers: Mapping[str, Callable | None] | None = None) -> Cost:
    """Count the parameters of `module`, and the MACs of one forward pass in eval mode.

    A float32 copy is traced on the CPU with the fast paths disabled. The result is therefore independent of the
    device, the precision and the scan backend, and `module` is not modified.

    Args:
        module: Any module, optionally wrapped by `torch.compile`.
        *shapes: The shape of each input, including the batch axis, such as `(1, 103, 16, 16)`.
        handlers: Additional fvcore handlers, by operator name. A handler takes the operator's traced inputs and
            outputs, and returns its MACs. None marks an operator that performs no arithmetic.

    Returns:
        The counts for the module and for each submodule.

    Raises:
        InputError: If `shapes` is empty, or contains something other than shapes.
        ShapeError: If a shape violates the module's shape contract.
        UnavailableError: If the module calls an operator that has no handler.

    Examples:
        >>> from torch import nn
        >>> from hsrblocks.evaluation.complexity import count
        >>> cost = count(nn.Conv2d(3, 8, 3, padding=1), (1, 3, 16, 16))
        >>> cost.parameters, cost.macs_by_kind
        (224, {'convolution': 55296})
    """
    from hsrblocks.evaluation.complexity.operators import create_analysis

    if not shapes or not all(isinstance(shape, Sequence) for shape in shapes):
        actual = ", ".join(type(shape).__name__ for shape in shapes) or "none"
        raise InputError(f"count expects a shape for each input, as in count(model, (1, 103, 16, 16)), got {actual}")
    module = getattr(module, "_orig_mod", module)  # unwrap torch.compile
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    inputs = tuple(torch.rand(shape, generator=generator, dtype=torch.float32) for shape in shapes)
    analysis = create_analysis(module, inputs, dict(handlers or {}))
    with torch.no_grad(), torch.autocast("cpu", enabled=False), fast_paths(False), scan_backend("numba"):
        analysis.total()  # fvcore traces lazily, on the first query
    if unsupported_operators := analysis.unsupported_ops():
        raise UnavailableError(
            f"cannot count {type(module).__name__}: no handler for {', '.join(sorted(unsupported_operators))}. "
            "Pass one to count() in `handlers`"
        )
    return _collect_cost(module, "", analysis)


def _collect_cost(module: nn.Module, module_path: str, analysis: Any) -> Cost:
    parameter_count = 0
    paper_parameter_count = 0
    for name, parameter in module.named_parameters():
        parameter_count += parameter.numel()
        if name.split(".")[-1] not in PAPER_EXCLUDED_PARAMETERS:
            paper_parameter_count += parameter.numel()
    return Cost(
        parameters=parameter_count,
        paper_parameters=paper_parameter_count,
        macs_by_kind={kind: int(macs) for kind, macs in analysis.by_operator(module_path).most_common() if macs},
        children={
            name: _collect_cost(child, f"{module_path}.{name}".lstrip("."), analysis)
            for name, child in module.named_children()
        },
    )
