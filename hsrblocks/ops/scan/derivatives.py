"""Higher derivatives for the backends whose own backward pass is not differentiable."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hsrblocks.errors import UnavailableError
from hsrblocks.ops.scan import chunked
from hsrblocks.ops.scan.inputs import ScanInputs
from hsrblocks.ops.torch_private import is_eager


def compute_differentiable_gradients(
    inputs: ScanInputs, needs_grad: Sequence[bool], grad_output: Tensor, grad_last_state: Tensor | None
) -> list[Tensor | None]:
    """Repeat the scan on the chunked backend, and return the gradient of each field of `inputs` that `needs_grad`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiate views, because an operand can be identical to another, or computed from another.
        fields: list = list(inputs)
        views = {index: fields[index].view_as(fields[index]) for index in range(len(fields)) if needs_grad[index]}
        output, last_state = chunked.compute_scan(ScanInputs._make(map(views.get, range(len(fields)), fields)))
    outputs = [output]
    grad_outputs = [grad_output]
    if grad_last_state is not None and last_state.requires_grad:
        outputs.append(last_state)
        grad_outputs.append(grad_last_state)
    gradients = torch.autograd.grad(outputs, list(views.values()), grad_outputs, create_graph=create_graph)
    gradient_by_index = dict(zip(views, gradients, strict=True))
    return [gradient_by_index.get(index) for index in range(len(fields))]


def reject_second_derivatives(backend: str, output: Tensor) -> None:
    """Make a backward pass through `output` raise an `UnavailableError` if it has `create_graph=True`."""

    def check_grad_mode(_grad_output: Tensor) -> None:
        if torch.is_grad_enabled():
            raise UnavailableError(
                f"scan backend {backend!r} does not support create_graph=True; use scan_backend('chunked')"
            )

    if output.requires_grad and is_eager(output):
        output.register_hook(check_grad_mode)
