"""Validate spec options against a constructor's signature, which serves as the schema.

A slot is a constructor parameter annotated as `BlockFactory`. Its value in a spec names a registered block and gives
that block's options. `key_prefix` is the text that precedes a key in error messages, such as `"spec.yaml: low."`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hsrblocks.blocks.registry import BLOCKS, BlockFactory, RegistryEntry
from hsrblocks.config.validation import validate_value
from hsrblocks.errors import InputError, make_unknown_name_error

# The enclosing module passes these, so they are not options.
RESERVED_PARAMETERS = ("channels", "out_channels", "in_chans", "scale", "network")
PROBE_CHANNELS = 24  # an arbitrary width at which to evaluate a shape contract


def get_option_parameters(constructor: Callable) -> dict[str, inspect.Parameter]:
    """Return the parameters of `constructor` that a spec may set."""
    return {
        name: parameter
        for name, parameter in inspect.signature(constructor, eval_str=True).parameters.items()
        if name not in RESERVED_PARAMETERS and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def resolve_options(constructor: Callable, values: Mapping[str, Any], key_prefix: str) -> dict[str, Any]:
    """Validate `values`, and return every option of `constructor` with defaults applied and slots resolved."""
    parameters = get_option_parameters(constructor)
    for key in values:
        if key not in parameters:
            raise make_unknown_name_error("key", key, parameters, key_prefix.rstrip(".: "))
    options = {}
    for name, parameter in parameters.items():
        value = values.get(name, parameter.default)
        key_path = key_prefix + name
        if value is parameter.empty:
            raise InputError(f"{key_path}: this key is required")
        if parameter.annotation == BlockFactory:
            options[name] = _resolve_slot(value, parameter.default, key_path)
        else:
            options[name] = validate_value(value, parameter.annotation, key_path)
    return options


def make_constructor_kwargs(constructor: Callable, options: Mapping[str, Any], key_prefix: str) -> dict[str, Any]:
    """Convert resolved `options` to keyword arguments for `constructor`, with a block factory for each slot."""
    kwargs = {}
    for name, parameter in get_option_parameters(constructor).items():
        if parameter.annotation == BlockFactory:
            kwargs[name] = _make_block_factory(options[name], key_prefix + name)
        else:
            kwargs[name] = options[name]
    return kwargs


def _resolve_slot(value: Any, default_block: Any, key_path: str) -> dict[str, Any]:
    values = dict(value) if isinstance(value, Mapping) else {"type": value}
    block = values.pop("type", default_block)
    entry = BLOCKS.get_entry(BLOCKS.get_name(block) or block, key_path)
    if "channels" not in entry.contract.argument_names or not _matches_slot_shapes(
        entry, PROBE_CHANNELS, PROBE_CHANNELS
    ):
        raise InputError(
            f"{key_path}: a slot requires a block that takes `channels` and preserves the height and width, "
            f"but {entry.name!r} has the contract '{entry.contract}'"
        )
    return {"type": entry.name, **resolve_options(entry.module_class, values, f"{key_path}.")}


def _matches_slot_shapes(entry: RegistryEntry, channels: int, out_channels: int) -> bool:
    """Return whether the block's contract maps (B, channels, H, W) to (B, out_channels, H, W)."""
    sizes = dict.fromkeys(entry.contract.argument_names + entry.contract.free_names, 1)
    sizes |= {"B": 2, "channels": channels, "out_channels": out_channels, "H": 5, "W": 7}
    input_shapes, output_shapes = entry.contract.compute_shapes(sizes)
    return input_shapes == [(2, channels, 5, 7)] and output_shapes == [(2, out_channels, 5, 7)]


def _make_block_factory(options: Mapping[str, Any], key_path: str) -> BlockFactory:
    entry = BLOCKS[options["type"]]

    def build_block(channels: int, out_channels: int | None = None) -> nn.Module:
        sizes = {"channels": channels, "out_channels": out_channels or channels}
        if not _matches_slot_shapes(entry, **sizes):
            raise InputError(
                f"{key_path}: this slot maps {channels} channels to {out_channels}, but {entry.name!r} has the "
                f"contract '{entry.contract}'. Add an `out_channels` parameter to the block"
            )
        size_kwargs = {name: size for name, size in sizes.items() if name in entry.contract.argument_names}
        return entry.module_class(**size_kwargs, **make_constructor_kwargs(entry.module_class, options, f"{key_path}."))

    return build_block
