"""Read, merge and build specs. A spec is a mapping that selects a network, its options and a block for each slot."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt

from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.config.validation import validate_value
from hsrblocks.config.yaml_loader import merge_config, read_config_sources
from hsrblocks.errors import InputError, find_closest_name, make_unknown_name_error
from hsrblocks.models.schema import get_option_parameters, make_constructor_kwargs, resolve_options
from hsrblocks.networks import NETWORKS, Network, SpectralSubspace
from hsrblocks.paths import ZOO_DIRECTORY

Spec = dict[str, Any]


class SpecField(NamedTuple):
    annotation: Any
    default: Any


MAX_SCALE = 32
SELECTOR_KEYS = ("extends", "type")  # either one selects the network
COMMON_FIELDS = {  # valid for every network, as is `subspace`
    "description": SpecField(str, ""),
    "scale": SpecField(Annotated[int, Field(ge=1, le=MAX_SCALE)], 4),
    "in_chans": SpecField(PositiveInt | None, None),
    "data_range": SpecField(Annotated[float, Field(gt=0, allow_inf_nan=False)], 1.0),
}


def read_spec(path: Path) -> Spec:
    """Read and resolve a spec file. Each ancestor is validated as it is merged, so errors name the faulty file."""
    spec: Spec = {}
    for source_path, values in read_config_sources(path, ZOO_DIRECTORY):
        spec = merge_spec(spec | {"description": ""}, values, str(source_path))  # a description is not inherited
    return spec


def merge_spec(spec: Spec, overrides: Mapping[str, Any], source: str) -> Spec:
    """Merge `overrides` into a copy of `spec`, validate the result and apply every default.

    Overriding `type` with another network discards the options of the previous one. `source` prefixes error messages.
    """
    if overrides.get("type", spec.get("type")) != spec.get("type"):
        spec = {key: value for key, value in spec.items() if key in COMMON_FIELDS or key == "subspace"}
    values = merge_config(spec, _normalize_block_names(spec, overrides))
    if "type" not in values:
        raise _make_missing_type_error(values, source)

    key_prefix = f"{source}: "
    entry = NETWORKS.get_entry(values.pop("type"), key_prefix + "type")
    valid_keys = [*get_option_parameters(entry.module_class), *COMMON_FIELDS, "subspace", *SELECTOR_KEYS]
    for key in values:
        if key not in valid_keys:
            raise make_unknown_name_error("key", key, valid_keys, source)

    if values.get("description") is None:  # YAML parses an empty value as null
        values["description"] = ""
    common_values = {
        key: validate_value(values.pop(key, field.default), field.annotation, key_prefix + key)
        for key, field in COMMON_FIELDS.items()
    }
    subspace_values = validate_value(values.pop("subspace", {}), dict, key_prefix + "subspace")
    return {
        "type": entry.name,
        **common_values,
        "subspace": resolve_options(SpectralSubspace, subspace_values, key_prefix + "subspace."),
        **resolve_options(entry.module_class, values, key_prefix),
    }


def build_network(spec: Spec, source: str) -> Network:
    """Build the untrained network of a resolved spec. Without `in_chans`, wrap it in `SpectralSubspace`."""
    network_class = NETWORKS[spec["type"]].module_class
    create_network = partial(network_class, **make_constructor_kwargs(network_class, spec, f"{source}: "))
    if spec["in_chans"] is None:
        network: Any = SpectralSubspace(create_network, spec["scale"], **spec["subspace"])
    else:
        network = create_network(spec["in_chans"], spec["scale"])
        network.work_in_units_of(spec["data_range"])
    network.spec = spec
    return network


def _normalize_block_names(spec: Mapping[str, Any], overrides: Mapping[str, Any]) -> Spec:
    """Expand the shorthands `high: hfse` and `high=HFSE` to `high: {type: hfse}`, so that all three merge alike."""
    normalized = {}
    for key, value in overrides.items():
        inherited = spec.get(key)
        if isinstance(inherited, Mapping) and "type" in inherited:
            value = _normalize_block_names(inherited, value if isinstance(value, Mapping) else {"type": value})
        if key == "type":
            value = str(BLOCKS.get_name(value) or value).lower()
        normalized[key] = value
    return normalized


def _make_missing_type_error(values: Mapping[str, Any], source: str) -> InputError:
    """Report a key that resembles `extends` or `type` as a misspelling, and otherwise report both as missing."""
    for key in values:
        if key not in COMMON_FIELDS and find_closest_name(key, SELECTOR_KEYS) is not None:
            return make_unknown_name_error("key", key, SELECTOR_KEYS, source)
    return InputError(f"{source}: a spec requires `extends: <spec>` or `type: <network>`")
