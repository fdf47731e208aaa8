"""Load YAML configuration files (specs, recipes and studies) that inherit from a parent through `extends`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hsrblocks.errors import InputError, make_unknown_name_error

YAML_SUFFIXES = (".yaml", ".yml")
MAX_FILE_BYTES = 256_000
MAX_NESTING_DEPTH = 32
MAX_NODE_COUNT = 20_000  # after alias expansion


def has_yaml_suffix(path: Path) -> bool:
    """Return whether `path` ends in `.yaml` or `.yml`, ignoring case."""
    return path.suffix.lower() in YAML_SUFFIXES


def find_bundled_configs(directory: Path) -> dict[str, Path]:
    """Return the YAML files under `directory`, keyed by relative path without the suffix."""
    return {path.relative_to(directory).with_suffix("").as_posix(): path for path in sorted(directory.rglob("*.yaml"))}


def read_config_sources(path: Path, bundled_directory: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Read `path` and its ancestors, and return their (path, values) pairs from the root ancestor to `path`.

    The value of `extends` is a YAML path relative to the child, or the name of a file in `bundled_directory`.

    Raises:
        UnknownNameError: If `extends` is a name that is not in `bundled_directory`.
        InputError: If a file is missing or invalid, or the inheritance is circular.
    """
    sources: list[tuple[Path, dict[str, Any]]] = []
    child_paths: list[Path] = []
    while True:
        if any(path.resolve() == child_path.resolve() for child_path in child_paths):
            raise InputError(f"{path}: extends itself, through {child_paths[-1].name}")
        values = _read_mapping(path)
        parent = values.pop("extends", None)
        sources.insert(0, (path, values))
        if parent is None:
            return sources
        child_paths.append(path)
        path = _find_parent_path(str(parent), path, bundled_directory)


def merge_config(parent: Mapping[str, Any], child: Mapping[str, Any]) -> dict[str, Any]:
    """Recursively merge `child` into a copy of `parent`.

    A nested mapping whose `type` differs from the parent's replaces the parent's mapping instead of merging with it.
    """
    merged = dict(parent)
    for key, value in child.items():
        inherited = merged.get(key)
        if (
            isinstance(inherited, Mapping)
            and isinstance(value, Mapping)
            and value.get("type") in (None, inherited.get("type"))
        ):
            merged[key] = merge_config(inherited, value)
        else:
            merged[key] = value
    return merged


def _find_parent_path(parent: str, child_path: Path, bundled_directory: Path) -> Path:
    if has_yaml_suffix(Path(parent)):
        return child_path.parent / parent
    bundled_configs = find_bundled_configs(bundled_directory)
    if parent not in bundled_configs:
        raise make_unknown_name_error("parent", parent, bundled_configs, f"{child_path}: extends")
    return bundled_configs[parent]


def _read_mapping(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path}: file size of {byte_count:,} bytes exceeds the limit of {MAX_FILE_BYTES:,} bytes")
    content = path.read_bytes()
    try:
        _check_nodes(yaml.compose(content, yaml.SafeLoader), path)
        values = yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: not UTF-8 text: {error.reason} at position {error.position}") from error
    except RecursionError as error:
        raise _make_depth_error(path) from error
    if not isinstance(values, dict):
        actual = "an empty document" if values is None else type(values).__name__
        raise InputError(f"{path}: expected a mapping of 'key: value' lines, got {actual}")
    return values


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Reject unbounded alias expansion, and duplicate keys, of which PyYAML would silently keep the last."""
    stack = [(root, 0)]
    for _ in range(MAX_NODE_COUNT):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > MAX_NESTING_DEPTH:
            raise _make_depth_error(path)
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, value in node.value:
                location = f"{path}, line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(f"{location}: expected a scalar key, got a {key.id}")
                if key.value in seen_keys:
                    raise InputError(f"{location}: duplicate key {key.value!r}")
                seen_keys.add(key.value)
                stack.append((value, depth + 1))
    raise InputError(f"{path}: exceeds the limit of {MAX_NODE_COUNT:,} values after expanding aliases")


def _make_depth_error(path: Path) -> InputError:
    return InputError(f"{path}: nesting depth exceeds the limit of {MAX_NESTING_DEPTH}")
