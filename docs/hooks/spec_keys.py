"""The table of every spec key, generated from the constructor signatures and the Args sections of their docstrings."""

import json
from typing import Any

import griffe
from listings import render_table

from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.models.schema import get_option_parameters
from hsrblocks.models.spec import COMMON_FIELDS
from hsrblocks.networks import NETWORKS, SpectralSubspace

COMMON_KEY_MEANINGS = {
    "extends": "The parent spec: a [zoo](zoo.md) name without a scale, or a `.yaml` path relative to this file.",
    "type": "The network: [`wavelet_unet`, `coarse_grid`](networks.md) or a [baseline](baselines.md). "
    "Required without `extends`. In a slot, the name of a [block](blocks/index.md).",
    "description": "A one-line description. Not inherited.",
    "scale": "The upscaling factor, from 1 to 32. A model name such as `hsrmamba_x8` sets it.",
    "in_chans": "The number of bands. If null, the model accepts [any band count](any-band.md).",
    "data_range": "With `in_chans`, the model divides its input by this value and multiplies its output by it. "
    "Training sets it.",
    "subspace": "Without `in_chans`, a mapping with the [PCA and window options](any-band.md#windows) below.",
}

Row = tuple[str, str, str, str]


def render_spec_keys() -> str:
    rows = _make_common_rows() + _make_module_rows("subspace", SpectralSubspace)
    # The library's own networks come before the baselines.
    for entry in sorted(NETWORKS.values(), key=lambda entry: ".baselines." in entry.module_class.__module__):
        rows += _make_module_rows(entry.name, entry.module_class)
    for entry in BLOCKS.values():
        if "channels" in entry.contract.argument_names:  # only these blocks can fill a slot
            rows += _make_module_rows(entry.name, entry.module_class)
    return render_table(["Key", "Applies to", "Default", "Meaning"], rows)


def _make_common_rows() -> list[Row]:
    defaults = {key: _format_default(field.default) for key, field in COMMON_FIELDS.items()}
    return [(f"`{key}`", "Every spec", defaults.get(key, ""), meaning) for key, meaning in COMMON_KEY_MEANINGS.items()]


def _make_module_rows(type_name: str, module: type) -> list[Row]:
    meanings = _parse_argument_descriptions(module)
    return [
        (f"`{name}`", f"`{type_name}`", _format_default(parameter.default), meanings.get(name, ""))
        for name, parameter in get_option_parameters(module).items()
    ]


def _parse_argument_descriptions(module: type) -> dict[str, str]:
    sections = griffe.Docstring(module.__doc__ or "").parse("google", warnings=False)
    return {
        parameter.name: " ".join(parameter.description.split())
        for section in sections
        if section.kind is griffe.DocstringSectionKind.parameters
        for parameter in section.value
    }


def _format_default(value: Any) -> str:
    """Format a default as it is written in YAML. The default of a slot is the name of its block."""
    if isinstance(value, type):
        value = BLOCKS.get_name(value)
    return f"`{value if isinstance(value, str) and value else json.dumps(value)}`"
