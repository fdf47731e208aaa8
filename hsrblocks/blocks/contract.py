"""Shape contracts: one-line declarations of a module's input and output shapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from hsrblocks.errors import InputError, ShapeError

Sizes = Mapping[str, int]
Shape = tuple[int, ...]

AXIS_PATTERN = re.compile(r"(?:(?P<factor>\w+)\*)?(?P<name>\w+)(?:/(?P<divisor>[1-9]\d*))?")


@dataclass(frozen=True)
class Axis:
    """One axis of a contract, of size `ceil(factor * name / divisor)`. `factor` and `name` are names or integers."""

    text: str
    factor: str
    name: str
    divisor: int

    @classmethod
    def parse(cls, text: str) -> "Axis":
        match = AXIS_PATTERN.fullmatch(text)
        if match is None:
            raise InputError(f"contract: expected an axis such as C, 3*C or H/2, got {text!r}")
        return cls(text, match["factor"] or "1", match["name"], int(match["divisor"] or 1))

    def compute_size(self, sizes: Sizes) -> int:
        """Evaluate the axis, given the `sizes` of the names in it."""
        if self.text in sizes:
            return sizes[self.text]
        product = _evaluate_term(self.factor, sizes) * _evaluate_term(self.name, sizes)
        return (product + self.divisor - 1) // self.divisor

    def infer_name_size(self, axis_size: int, sizes: Sizes) -> int:
        """Invert `compute_size`: return the size of `name` for which the axis has size `axis_size`."""
        if self.text == self.name:
            return axis_size
        return axis_size * self.divisor // self.compute_size({**sizes, self.name: self.divisor})


class Contract:
    """The shapes of a module's inputs and outputs.

    Args:
        declaration: Shapes such as `"B channels H W -> B out_channels H W"`. Lower-case names are constructor
            arguments. An upper-case name matches any positive size, which must be equal at every occurrence. An axis
            may be scaled, as in `3*C` or `H/2` (rounded up). Commas separate tensors.

    Attributes:
        inputs: Axes of each input tensor.
        outputs: Axes of each output tensor.
        arguments: Lower-case names, sorted.
        free: Upper-case names, sorted.

    Raises:
        InputError: If `declaration` is malformed.
    """

    def __init__(self, declaration: str) -> None:
        parts = [_parse_shapes(text) for text in declaration.split("->")]
        if len(parts) != 2 or not all(shape for shapes in parts for shape in shapes):
            raise InputError(
                f"contract: expected a declaration such as 'B channels H W -> B channels H W', got {declaration!r}"
            )
        self.declaration = declaration
        self.inputs, self.outputs = parts
        terms = {term for shape in self.inputs + self.outputs for axis in shape for term in (axis.factor, axis.name)}
        self.argument_names = sorted(term for term in terms if term.islower())
        self.free_names = sorted(term for term in terms if not term.islower() and not term.isdigit())

    def __str__(self) -> str:
        return self.declaration

    def compute_shapes(self, sizes: Sizes) -> tuple[list[Shape], list[Shape]]:
        """Return the input shapes and the output shapes, given the `sizes` of all names."""
        input_shapes = [tuple(axis.compute_size(sizes) for axis in shape) for shape in self.inputs]
        output_shapes = [tuple(axis.compute_size(sizes) for axis in shape) for shape in self.outputs]
        return input_shapes, output_shapes

    def check(self, module_name: str, argument_sizes: Sizes, inputs: Sequence[object]) -> None:
        """Raise a `ShapeError` naming `module_name` unless `inputs` are floating-point tensors of the input shapes."""
        if not self._matches_inputs(dict(argument_sizes), inputs):
            expected = " and ".join(_format_shape(shape, argument_sizes) for shape in self.inputs)
            actual = " and ".join(_describe_input(value) for value in inputs)
            raise ShapeError(f"{module_name} expects floating-point input of shape {expected}, got {actual}")

    def _matches_inputs(self, sizes: dict[str, int], inputs: Sequence[object]) -> bool:
        """Match `inputs` against the contract, binding each free name in `sizes` at its first occurrence."""
        for shape, value in zip(self.inputs, inputs, strict=True):
            if not isinstance(value, Tensor) or value.dim() != len(shape) or not value.is_floating_point():
                return False
            for axis, size in zip(shape, value.shape, strict=True):
                if axis.name not in sizes and not axis.name.isdigit():
                    sizes[axis.name] = axis.infer_name_size(size, sizes)
                if size < 1 or size != axis.compute_size(sizes):
                    return False
        return True


def _parse_shapes(text: str) -> list[tuple[Axis, ...]]:
    return [tuple(map(Axis.parse, shape.split())) for shape in text.split(",")]


def _evaluate_term(term: str, sizes: Sizes) -> int:
    return int(term) if term.isdigit() else sizes[term]


def _format_shape(shape: Sequence[Axis], sizes: Sizes) -> str:
    return "(" + ", ".join(str(sizes.get(axis.text, axis.text)) for axis in shape) + ")"


def _describe_input(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} of {value.dtype}"
    return f"a {type(value).__module__}.{type(value).__name__}, not a tensor"
