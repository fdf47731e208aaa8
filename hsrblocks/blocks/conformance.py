"""Conformance checks for registered blocks, both built-in and user-defined."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from hsrblocks.blocks.contract import Shape
from hsrblocks.blocks.registry import BLOCKS, RegistryEntry
from hsrblocks.errors import make_unknown_name_error

# Relative L2 errors.
MAX_FLOAT32_GRADIENT_ERROR = 1e-4
MAX_AUTOCAST_OUTPUT_ERROR = 0.05


class BlockExample(NamedTuple):
    """A newly initialized block, random inputs for it, and the output shapes that its contract declares."""

    block: nn.Module
    inputs: list[Tensor]
    output_shapes: list[Shape]


@dataclass(frozen=True)
class BlockTestCase:
    """A registered block and the constructor options to test it with."""

    entry: RegistryEntry
    options: dict[str, Any]

    def create_example(self, height: int = 6, width: int = 10, channels: int = 24) -> BlockExample:
        contract = self.entry.contract
        options = dict(self.options)
        if "channels" in contract.argument_names:
            options.setdefault("channels", channels)
        sizes = dict.fromkeys(contract.free_names, channels) | {"B": 2, "H": height, "W": width}
        input_shapes, output_shapes = contract.compute_shapes(sizes | self.entry.resolve_sizes(**options))
        block = self.entry.module_class(**options)
        return BlockExample(block, [torch.randn(shape) for shape in input_shapes], output_shapes)

    def assert_true(self, condition: object, message: str) -> None:
        if not condition:
            raise AssertionError(f"block {self.entry.name!r}: {message}")


def _run_forward(block: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    outputs = block(*inputs)
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _run_backward(outputs: list[Tensor]) -> None:
    torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


def _compute_flat_gradient(block: nn.Module, inputs: list[Tensor]) -> Tensor:
    """Return the gradients of a fixed scalar loss with respect to the inputs and parameters, concatenated."""
    loss = torch.stack([output.sin().sum() for output in _run_forward(block, inputs)]).sum()
    leaves = inputs + [parameter for parameter in block.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, leaves, materialize_grads=True)])


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def _check_shapes(case: BlockTestCase) -> None:
    for height, width, channels in [(8, 8, 48), (5, 7, 13), (1, 1, 24), (2, 19, 1)]:
        block, inputs, expected = case.create_example(height, width, channels)
        actual = [tuple(output.shape) for output in _run_forward(block, inputs)]
        case.assert_true(actual == expected, f"expected output shapes {expected} from the contract, got {actual}")


def _check_no_dead_parameter(case: BlockTestCase) -> None:
    block, inputs, _ = case.create_example()
    with torch.no_grad():
        # Perturb the parameters, because a zero-initialized layer blocks the gradient of all earlier layers.
        for parameter in block.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    _run_backward(_run_forward(block, [x.requires_grad_() for x in inputs]))
    dead_names = [
        name
        for name, parameter in block.named_parameters()
        if parameter.requires_grad and (parameter.grad is None or not parameter.grad.any())
    ]
    case.assert_true(not dead_names, f"parameters with a missing or all-zero gradient: {', '.join(dead_names)}")


def _check_gradients(case: BlockTestCase) -> None:
    block, inputs, _ = case.create_example(height=3, width=5)
    float64_block = copy.deepcopy(block).double().eval()
    float64_inputs = [x.double().requires_grad_() for x in inputs]
    passed = torch.autograd.gradcheck(float64_block, float64_inputs, fast_mode=True, raise_exception=False)
    case.assert_true(passed, "the analytical gradients do not match finite differences")
    actual = _compute_flat_gradient(block.eval(), [x.requires_grad_() for x in inputs])
    expected = _compute_flat_gradient(float64_block, float64_inputs)
    error = _compute_relative_error(actual, expected)
    case.assert_true(
        error < MAX_FLOAT32_GRADIENT_ERROR,
        f"expected float32 gradients within a relative error of {MAX_FLOAT32_GRADIENT_ERROR:.0e} of float64, "
        f"got {error:.1e}",
    )


def _check_autocast(case: BlockTestCase) -> None:
    block, inputs, _ = case.create_example()
    expected_outputs = _run_forward(block.eval(), inputs)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = _run_forward(block, [x.requires_grad_() for x in inputs])
    _run_backward(outputs)
    error = max(
        _compute_relative_error(actual, expected) for actual, expected in zip(outputs, expected_outputs, strict=True)
    )
    case.assert_true(
        error < MAX_AUTOCAST_OUTPUT_ERROR,
        f"expected bfloat16 autocast to change the output by less than {MAX_AUTOCAST_OUTPUT_ERROR:.0%}, "
        f"got {error:.0%}",
    )
    gradients = [leaf.grad for leaf in [*inputs, *block.parameters()] if leaf.grad is not None]
    case.assert_true(
        all(gradient.isfinite().all() for gradient in gradients), "the gradients under bfloat16 autocast are not finite"
    )


def _check_save_and_load(case: BlockTestCase) -> None:
    block, inputs, _ = case.create_example()
    loaded_block = case.create_example().block
    serialized = safetensors.torch.save({key: value.contiguous() for key, value in block.state_dict().items()})
    loaded_block.load_state_dict(safetensors.torch.load(serialized))
    expected = _run_forward(block.eval(), inputs)
    actual = _run_forward(loaded_block.eval(), inputs)
    case.assert_true(
        all(map(torch.equal, actual, expected)), "the output changes when the state_dict is loaded into a new instance"
    )


CHECKS: dict[str, Callable[[BlockTestCase], None]] = {
    "shapes": _check_shapes,
    "no_dead_parameter": _check_no_dead_parameter,
    "gradients": _check_gradients,
    "autocast": _check_autocast,
    "save_and_load": _check_save_and_load,
}


def check_block(name: str, only: str | None = None, **options: Any) -> None:
    """Run the conformance checks that every built-in block passes on a registered block.

    The checks run on the CPU with a fixed seed, and restore the state of the global random number generator.

    Args:
        name: A name from `list_blocks()`.
        only: A single check to run: `"shapes"`, `"no_dead_parameter"`, `"gradients"`, `"autocast"` or
            `"save_and_load"`. `None` runs all five.
        **options: Constructor arguments. Several channel counts are tested unless `channels` is given.

    Raises:
        AssertionError: If a check fails. The message names the block and the failure.
        InputError: If `name` or `only` is unknown.

    Examples:
        >>> from hsrblocks import check_block
        >>> check_block("hfse", only="shapes", reduction=4)
    """
    if only is not None and only not in CHECKS:
        raise make_unknown_name_error("check", only, CHECKS)
    case = BlockTestCase(BLOCKS.get_entry(name), options)
    check_names = list(CHECKS) if only is None else [only]
    for check_name in check_names:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            CHECKS[check_name](case)
