"""Find a recipe by name or path, and merge it with its ancestors and with overrides."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from hsrblocks.config.yaml_loader import YAML_SUFFIXES, find_bundled_configs, merge_config, read_config_sources
from hsrblocks.errors import InputError, UnknownNameError, make_unknown_name_error
from hsrblocks.models.factory import load_trained_model
from hsrblocks.models.reference import ReferenceKind, resolve_model_reference
from hsrblocks.models.zoo import get_zoo_models, get_zoo_specs
from hsrblocks.paths import RECIPES_DIRECTORY
from hsrblocks.training.recipe import DEFAULT_DATASET_TYPE, FORMAT_VERSION, Recipe

ConfigSource = tuple[str, Mapping[str, Any]]  # the source's name for error messages, and its values

# The recipe keys whose value is a model reference, and the kinds that each accepts.
REFERENCE_KINDS_BY_KEY = {
    "model": ReferenceKind.ZOO_MODEL | ReferenceKind.ZOO_SPEC | ReferenceKind.SPEC_FILE,
    "start": ReferenceKind.ZOO_MODEL | ReferenceKind.CHECKPOINT,
    "teacher": ReferenceKind.ZOO_MODEL | ReferenceKind.CHECKPOINT,
}


def read_recipe(reference: str | os.PathLike, *changes: Mapping[str, Any]) -> Recipe:
    """Read a training recipe, and merge overrides into it.

    Args:
        reference: The path of a recipe, a bundled recipe (`adapt`), or a bundled recipe with a zoo model
            (`paviau/sspsr_x8`). A zoo model alone (`hsrmamba_x4`), or the path of a spec, uses the `default` recipe.
        *changes: Nested mappings of overrides, merged in order. Their paths are relative to the working directory.

    Returns:
        The validated recipe, with every default applied and every model or checkpoint path absolute.

    Raises:
        InputError: If `reference` is unknown, or a file or an override is invalid. The message names the source
            and the key.

    Examples:
        >>> from hsrblocks.training.recipe_files import read_recipe
        >>> recipe = read_recipe("paviau/sspsr_x8", {"optimizer": {"lr": 3e-4}})
        >>> recipe.model, recipe.scale, recipe.optimizer.lr
        ('sspsr', 8, 0.0003)
    """
    sources = read_recipe_sources(str(reference))
    sources += [("overrides", resolve_relative_paths(overrides, Path())) for overrides in changes]
    return resolve_recipe(sources)


def resolve_recipe(sources: Iterable[ConfigSource]) -> Recipe:
    """Merge `sources` in order. The result is validated after each one, so that errors name the faulty source."""
    merged: dict[str, Any] = {"data": {"type": DEFAULT_DATASET_TYPE}}
    for source, values in sources:
        check_format_version(values, source)
        merged["description"] = ""  # a description is not inherited
        merged = merge_config(merged, _split_model_scale(values, source))
        Recipe.from_mapping(merged, source)
    if merged.get("start") and not merged.get("model") and "scale" not in merged:
        merged["scale"] = load_trained_model(merged["start"]).scale
    return Recipe.from_mapping(merged, "recipe")


def read_recipe_sources(reference: str) -> list[ConfigSource]:
    """Return the config sources for `reference`, as `read_recipe` defines it, in merge order."""
    bundled_recipes = get_bundled_recipes()
    path = bundled_recipes.get(reference, Path(reference).expanduser())
    if path.suffix.lower() in YAML_SUFFIXES:
        if _is_spec_file(path):
            return [*read_recipe_sources("default"), (reference, resolve_relative_paths({"model": str(path)}, Path()))]
        return [
            (str(source_path), resolve_relative_paths(values, source_path.parent))
            for source_path, values in read_config_sources(path, RECIPES_DIRECTORY)
        ]

    recipe_name, _, model_name = reference.rpartition("/")
    if recipe_name and recipe_name not in bundled_recipes:
        # In `pretrained/NAME`, the prefix is a directory of recipes, so the whole reference is the recipe's name.
        is_directory = any(name.startswith(f"{recipe_name}/") for name in bundled_recipes)
        raise make_unknown_name_error("recipe", reference if is_directory else recipe_name, bundled_recipes)
    zoo_names = [*get_zoo_models(), *get_zoo_specs()]
    if model_name not in zoo_names:
        if recipe_name:
            raise make_unknown_name_error("model", model_name, zoo_names)
        raise make_unknown_name_error("recipe or model", model_name, [*zoo_names, *bundled_recipes])
    return [*read_recipe_sources(recipe_name or "default"), (reference, {"model": model_name})]


def get_bundled_recipes() -> dict[str, Path]:
    """Return the paths of the bundled recipes, keyed by name."""
    configs = find_bundled_configs(RECIPES_DIRECTORY)
    return {name: path for name, path in configs.items() if not name.startswith("studies/")}


def parse_override(text: str) -> dict[str, Any]:
    """Parse `KEY=VALUE`, with a dotted key and a YAML value: `schedule.steps=9` gives `{"schedule": {"steps": 9}}`."""
    key_path, separator, value_text = text.partition("=")
    if not separator or not key_path.strip():
        raise InputError(f"expected KEY=VALUE, such as optimizer.lr=3e-4, got {text!r}")
    try:
        nested = yaml.safe_load(value_text)
    except yaml.YAMLError as error:
        raise InputError(f"{key_path}: expected a YAML value, got {value_text!r}") from error
    for key in reversed(key_path.split(".")):
        nested = {key.strip(): nested}
    return nested


def make_read_overrides(variable: str | None, band_axis: int | None, nodata: float | None) -> list[dict[str, Any]]:
    """Return one override of the `data` section for each argument that is not None."""
    values = {"variable": variable, "band_axis": band_axis, "nodata": nodata}
    return [{"data": {key: value}} for key, value in values.items() if value is not None]


def check_format_version(values: Mapping[str, Any], source: str) -> None:
    """Reject an unsupported `format` version, before a later release's keys are reported as misspellings."""
    version = str(values.get("format", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise InputError(f"{source}: unsupported format {version}, expected {FORMAT_VERSION}; upgrade hsrblocks")


def resolve_relative_paths(values: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return a copy of `values` whose `model`, `start` and `teacher` paths are resolved against `base_directory`."""
    resolved = dict(values)
    for key, accepted_kinds in REFERENCE_KINDS_BY_KEY.items():
        reference = values.get(key)
        if isinstance(reference, str | Path) and _is_path_reference(reference, accepted_kinds):
            resolved[key] = str((base_directory / Path(reference).expanduser()).resolve())
    return resolved


def _is_path_reference(reference: str | Path, accepted_kinds: ReferenceKind) -> bool:
    try:
        kind = resolve_model_reference(reference, accepted_kinds).kind
    except UnknownNameError:
        # A bare name can be a run directory that is not in the working directory, or that does not exist yet.
        return ReferenceKind.CHECKPOINT in accepted_kinds
    return kind in (ReferenceKind.SPEC_FILE, ReferenceKind.CHECKPOINT)


def _split_model_scale(values: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    """Expand `model: hsrmamba_x8` to `model: hsrmamba` and `scale: 8`."""
    zoo_model = get_zoo_models().get(str(values.get("model")))
    if zoo_model is None:
        return values
    if values.get("scale", zoo_model.scale) != zoo_model.scale:
        raise InputError(f"{source}: {values['model']} is a x{zoo_model.scale} model, got scale={values['scale']!r}")
    return {**values, "model": zoo_model.spec_path.stem, "scale": zoo_model.scale}


def _is_spec_file(path: Path) -> bool:
    """Return whether `path` is a spec, not a recipe: its root ancestor is a zoo spec or sets a network `type`."""
    try:
        sources = read_config_sources(path, RECIPES_DIRECTORY)
    except UnknownNameError as error:  # `extends` names something other than a bundled recipe
        return error.name in get_zoo_specs()
    _, root_values = sources[0]
    return "type" in root_values
