"""Read a study file, and expand its grid of recipes, models, scales and seeds into resolved recipes."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, JsonValue

from hsrblocks.config.validation import Options
from hsrblocks.config.yaml_loader import (
    YAML_SUFFIXES,
    find_bundled_configs,
    has_yaml_suffix,
    merge_config,
    read_config_sources,
)
from hsrblocks.errors import InputError, make_unknown_name_error
from hsrblocks.paths import RECIPES_DIRECTORY
from hsrblocks.studies.tables import TableLayout
from hsrblocks.training.recipe import FORMAT_VERSION, Recipe
from hsrblocks.training.recipe_files import (
    check_format_version,
    read_recipe_sources,
    resolve_recipe,
    resolve_relative_paths,
)

STUDIES_DIRECTORY = RECIPES_DIRECTORY / "studies"
NameList = Annotated[list[str], Field(min_length=1)]
IntegerList = Annotated[list[Annotated[int, Field(strict=True)]], Field(min_length=1)]


class TableOptions(Options):
    """One entry of a study's `tables`. `recipes`, `scales` and `seeds` default to the study's."""

    title: str = ""
    models: NameList
    recipes: NameList | None = None
    scales: IntegerList | None = None
    seeds: IntegerList | None = None
    figure: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None


class StudyOptions(Options):
    """The contents of a study file. docs/recipes.md describes the keys."""

    format: int = FORMAT_VERSION
    description: str = ""
    recipes: NameList = Field(default_factory=lambda: ["default"])
    set: dict[str, JsonValue] = Field(default_factory=dict)
    scales: IntegerList = Field(default_factory=lambda: [4])
    seeds: IntegerList = Field(default_factory=lambda: [0])
    tables: dict[str, TableOptions | None] = Field(default_factory=dict)


class RunKey(NamedTuple):
    """Identifies one run of the grid. `name` is the model's. The field names are keys in results.json."""

    recipe: str
    name: str
    scale: int
    seed: int

    def __str__(self) -> str:
        return f"{self.recipe}/{self.name}_x{self.scale}/seed{self.seed}"


class Study(NamedTuple):
    """A study with the recipe of every run resolved. `figures` maps each figure's file stem to the runs it shows."""

    description: str
    tables: list[TableLayout]
    runs: dict[RunKey, Recipe]
    figures: dict[str, list[RunKey]]


def read_study(
    reference: str | os.PathLike, *overrides: Mapping[str, Any], only: Mapping[str, Any] | None = None
) -> Study:
    """Read a study and resolve the recipe of each run.

    Args:
        reference: The name of a bundled study, or the path of a YAML file.
        *overrides: Nested mappings that are merged into every recipe, in order.
        only: Lists of `tables`, `recipes`, `scales` or `seeds` that replace those in the file.
    """
    source = str(reference)
    only = only or {}
    options = _read_study_options(source)
    tables = {key: table for key, table in options.tables.items() if table}
    table_keys = only.get("tables") or list(tables)
    for table_key in table_keys:
        if table_key not in tables:
            raise make_unknown_name_error("table", table_key, tables)
    shared_sources = [
        (f"{source}: set", options.set),
        *(("overrides", resolve_relative_paths(values, Path())) for values in overrides),
    ]

    study = Study(options.description, tables=[], runs={}, figures={})
    for table_key in table_keys:
        table = tables[table_key]
        recipes = only.get("recipes") or table.recipes or options.recipes
        scales = only.get("scales") or table.scales or options.scales
        seeds = only.get("seeds") or table.seeds or options.seeds
        model_names = [Path(model).stem for model in table.models]
        for recipe, scale in itertools.product(recipes, scales):
            recipe_name = Path(recipe).stem
            base_sources = [*read_recipe_sources(recipe), *shared_sources]
            for model, seed in itertools.product(table.models, seeds):
                key = RunKey(recipe_name, Path(model).stem, scale, seed)
                run_source = (f"{source}: tables.{table_key}", {"model": model, "scale": scale, "seed": seed})
                resolved = resolve_recipe([*base_sources, run_source])
                if study.runs.setdefault(key, resolved) != resolved:
                    raise InputError(f"{source}: two different runs are named {key}; rename a model or recipe file")
            if table.figure:
                suffix = f"_{recipe_name}_x{scale}" if len(recipes) * len(scales) > 1 else ""
                figure_runs = [RunKey(recipe_name, name, scale, seeds[0]) for name in model_names]
                study.figures[table.figure + suffix] = figure_runs
        recipe_names = [Path(recipe).stem for recipe in recipes]
        layout = TableLayout(title=table.title or table_key, recipes=recipe_names, scales=scales, models=model_names)
        study.tables.append(layout)
    if not study.runs:
        raise InputError(f"{source}: tables: expected at least one entry, got none")
    return study


def _read_study_options(reference: str) -> StudyOptions:
    """Merge a study file with its ancestors, validating after each so that errors name the faulty file."""
    path = Path(reference).expanduser()
    if not has_yaml_suffix(path):
        bundled_studies = find_bundled_configs(STUDIES_DIRECTORY)
        name = reference.removeprefix("studies/")
        if name not in bundled_studies:
            raise make_unknown_name_error("study", name, bundled_studies)
        path = bundled_studies[name]
    merged: dict[str, Any] = {}
    for source_path, values in read_config_sources(path, STUDIES_DIRECTORY):
        check_format_version(values, str(source_path))
        merged = merge_config(merged, _resolve_study_paths(values, source_path.parent))
        options = StudyOptions.from_mapping(merged, str(source_path))
    return options


def _resolve_study_paths(value: Any, base_directory: Path, key: str = "") -> Any:
    """Resolve the recipe, spec and checkpoint paths in `value`, which the study file has under `key`."""
    if isinstance(value, dict):
        values = {str(name): _resolve_study_paths(item, base_directory, name) for name, item in value.items()}
        return resolve_relative_paths(values, base_directory) if key == "set" else values
    if isinstance(value, list) and key in ("recipes", "models"):
        return [
            str((base_directory / item).resolve()) if str(item).lower().endswith(YAML_SUFFIXES) else item
            for item in value
        ]
    return value
