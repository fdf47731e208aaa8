"""The registry that maps names to module classes and enforces each class's shape contract."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_origin, overload

from torch import nn

from hsrblocks.blocks.contract import Contract
from hsrblocks.config.validation import validate_value
from hsrblocks.errors import InputError, make_unknown_name_error

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])
BlockFactory = Callable[..., nn.Module]
"""A callable that builds a block, called as `factory(channels)` or `factory(channels, out_channels=n)`.

It is usually a block class or a `functools.partial` of one. A constructor argument with this annotation is a slot: a
spec can set it to a registered block that preserves the height and width.
"""

CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclass(frozen=True)
class RegistryEntry:
    """A registered module class with its name and its contract."""

    name: str
    module_class: type[nn.Module]
    contract: Contract

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.module_class)

    def resolve_sizes(self, *args: Any, **kwargs: Any) -> dict[str, int]:
        """Return the values of the contract's lower-case names for a module built with these arguments."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        sizes = {name: bound.arguments[name] for name in self.contract.argument_names}
        if "out_channels" in sizes and sizes["out_channels"] is None:
            sizes["out_channels"] = sizes["channels"]
        return sizes


class Registry(dict[str, RegistryEntry]):
    """Entries by lower-case name. `kind` is the noun used in error messages, such as `"block"`."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def get_entry(self, name: object, key_path: str = "") -> RegistryEntry:
        """Return the entry for `name`, ignoring case, or raise an `InputError` prefixed with `key_path`."""
        key = str(name).lower()
        if key not in self:
            raise make_unknown_name_error(self.kind, name, self, key_path)
        return self[key]

    def get_name(self, module: object) -> str | None:
        """Return the name of the class `module`, or `None` if it is not registered."""
        return next((name for name, entry in self.items() if entry.module_class is module), None)

    def add(self, name: str, module: type[nn.Module], contract: Contract) -> None:
        """Register the class `module` as `name`, and patch it in place to enforce `contract`."""
        entry = RegistryEntry(name.lower(), module, contract)
        if entry.name in self:
            # Compare by qualified name, so that re-running a notebook cell can redefine its class.
            existing_class_name = _get_qualified_name(self[entry.name].module_class)
            if existing_class_name != _get_qualified_name(module):
                raise InputError(f"the {self.kind} name {name!r} is already registered to {existing_class_name}")
        for argument in contract.argument_names:
            if argument not in entry.signature.parameters:
                raise InputError(
                    f"the contract '{contract}' refers to {argument!r}, "
                    f"which is not a constructor argument of {module.__name__}"
                )
        _install_checks(entry)
        self[entry.name] = entry


BLOCKS = Registry("block")


@overload
def register_block(name: ModuleClass, /) -> ModuleClass: ...
@overload
def register_block(name: str | None = None, *, contract: str | None = None) -> Callable[[ModuleClass], ModuleClass]: ...
def register_block(name: Any = None, *, contract: str | None = None) -> Any:
    """Register a block class for `create_block` and for specs. Use it as a decorator, with or without arguments.

    The decorator wraps the class's `__init__` and `forward` in place, to validate the constructor arguments and to
    check the input of every call against the contract.

    Args:
        name: Registry name, case-insensitive. Defaults to the class name in snake case.
        contract: Input and output shapes. Defaults to `"B channels H W -> B out_channels H W"` if the constructor has
            an `out_channels` argument, and to `"B channels H W -> B channels H W"` otherwise.

    Returns:
        The class when used as `@register_block`, or a class decorator when used as `@register_block(...)`.

    Raises:
        InputError: If `name` is registered to another class, or if `contract` is malformed or refers to an argument
            that the constructor does not have.

    Examples:
        >>> from torch import nn
        >>> from hsrblocks import list_blocks, register_block
        >>> @register_block
        ... class PointwiseConv(nn.Module):
        ...     def __init__(self, channels):
        ...         super().__init__()
        ...         self.conv = nn.Conv2d(channels, channels, 1)
        ...     def forward(self, x):
        ...         return self.conv(x)
        >>> "pointwise_conv" in list_blocks()
        True
    """
    if isinstance(name, type):
        return register_block()(name)

    def register_class(block_class: ModuleClass) -> ModuleClass:
        has_out_channels = "out_channels" in inspect.signature(block_class).parameters
        output_axis = "out_channels" if has_out_channels else "channels"
        default_contract = f"B channels H W -> B {output_axis} H W"
        default_name = CAMEL_CASE_BOUNDARY.sub("_", block_class.__name__)
        BLOCKS.add(name or default_name, block_class, Contract(contract or default_contract))
        return block_class

    return register_class


def list_blocks() -> list[str]:
    """List the registered blocks.

    Returns:
        The names that `create_block` accepts, sorted.

    Examples:
        >>> from hsrblocks import list_blocks
        >>> "hfse" in list_blocks()
        True
    """
    return sorted(BLOCKS)


def create_block(name: str, *args: Any, **options: Any) -> nn.Module:
    """Build a registered block by name.

    Args:
        name: A name from `list_blocks()`, case-insensitive.
        *args: Positional constructor arguments, usually `channels` and `out_channels`.
        **options: Keyword constructor arguments.

    Returns:
        A newly initialized block.

    Raises:
        InputError: If `name` or an option is unknown, or if an argument is out of range.

    Examples:
        >>> import torch
        >>> from hsrblocks import create_block
        >>> block = create_block("hfse", 48, out_channels=96, reduction=4)
        >>> block(torch.rand(2, 48, 9, 7)).shape
        torch.Size([2, 96, 9, 7])
    """
    entry = BLOCKS.get_entry(name)
    parameters = entry.signature.parameters
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for option in options:
        if option not in parameters and not accepts_any_keyword:
            raise make_unknown_name_error("option", option, parameters, entry.name)
    return entry.module_class(*args, **options)


def _get_qualified_name(module_class: type) -> str:
    return f"{module_class.__module__}.{module_class.__qualname__}"


def _validate_option(value: Any, annotation: Any, key_path: str) -> Any:
    # Annotated and Literal declare a range, which is enforced. A plain type is only a hint.
    if get_origin(annotation) in (Annotated, Literal):
        return validate_value(value, annotation, key_path)
    if annotation == BlockFactory and not callable(value):
        raise InputError(f"{key_path}: expected a block class or a functools.partial of one, got {value!r}")
    return value


def _install_checks(entry: RegistryEntry) -> None:
    """Wrap the class's `__init__` to validate and store its sizes, and its `forward` to check the input shapes."""
    original_init = entry.module_class.__init__
    original_forward = entry.module_class.forward
    contract = entry.contract
    sizes_attribute = f"_sizes_of_{entry.name}"
    input_count = len(contract.inputs)
    input_names = list(inspect.signature(original_forward).parameters)[1 : input_count + 1]  # skips `self`

    @functools.wraps(original_init)
    def init_with_checks(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        class_name = type(self).__name__
        sizes = entry.resolve_sizes(*args, **kwargs)
        for name, size in sizes.items():
            if not hasattr(size, "__index__") or size < 1:
                raise InputError(f"{class_name}: {name} must be a positive integer, got {size!r}")
        parameters = entry.signature.parameters
        for name in kwargs.keys() & parameters.keys():
            kwargs[name] = _validate_option(kwargs[name], parameters[name].annotation, f"{class_name}: {name}")
        original_init(self, *args, **kwargs)
        setattr(self, sizes_attribute, sizes)

    @functools.wraps(original_forward)
    def forward_with_checks(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        keyword_inputs = [kwargs.get(name) for name in input_names[len(args) :]]
        contract.check(type(self).__name__, getattr(self, sizes_attribute), [*args[:input_count], *keyword_inputs])
        return original_forward(self, *args, **kwargs)

    # torch.compile counts recompilations per code object, so each class needs its own.
    function: Any = forward_with_checks
    function.__code__ = function.__code__.replace(co_name=f"{entry.name}_forward")
    entry.module_class.__init__ = init_with_checks  # type: ignore[method-assign]
    entry.module_class.forward = forward_with_checks
