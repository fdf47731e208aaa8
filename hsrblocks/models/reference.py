"""Resolve a model reference: a zoo name, the path of a spec or the path of a checkpoint."""

import os
from enum import Flag, auto
from pathlib import Path
from typing import NamedTuple

from hsrblocks.config.yaml_loader import has_yaml_suffix
from hsrblocks.errors import make_unknown_name_error
from hsrblocks.models.zoo import ZooModel, get_zoo_models, get_zoo_specs


class ReferenceKind(Flag):
    """The kinds of model reference, in order of precedence."""

    ZOO_MODEL = auto()  # a zoo name with a scale, such as `hsrmamba_x4`
    ZOO_SPEC = auto()  # a zoo name without a scale, such as `hsrmamba`
    SPEC_FILE = auto()  # a path with a YAML suffix
    CHECKPOINT = auto()  # a path that has a suffix, has a parent directory or exists


class ModelReference(NamedTuple):
    """A resolved model reference.

    Attributes:
        kind: Which of the accepted kinds matched.
        path: The checkpoint file or directory for `CHECKPOINT`, and the spec file for every other kind.
        zoo_model: The zoo entry for `ZOO_MODEL`, and None for every other kind.
    """

    kind: ReferenceKind
    path: Path
    zoo_model: ZooModel | None = None


def resolve_model_reference(reference: str | os.PathLike, accepted_kinds: ReferenceKind) -> ModelReference:
    """Resolve `reference` as the first of `accepted_kinds` that it matches.

    No file is opened, and a returned path may not exist. A zoo name takes precedence over a directory of the same
    name, which the string `./name` selects instead.

    Args:
        reference: A zoo name or a path. A leading `~` is expanded.
        accepted_kinds: The kinds that the caller supports, combined with `|`.

    Returns:
        The kind and the path of the reference.

    Raises:
        UnknownNameError: If no accepted kind matches. The message suggests the closest accepted zoo name.
    """
    name = str(reference)
    zoo_models = get_zoo_models() if ReferenceKind.ZOO_MODEL in accepted_kinds else {}
    if name in zoo_models:
        return ModelReference(ReferenceKind.ZOO_MODEL, zoo_models[name].spec_path, zoo_models[name])
    zoo_specs = get_zoo_specs() if ReferenceKind.ZOO_SPEC in accepted_kinds else {}
    if name in zoo_specs:
        return ModelReference(ReferenceKind.ZOO_SPEC, zoo_specs[name])

    path = Path(os.path.expanduser(reference))  # noqa: PTH111 (Path.expanduser raises for an unknown `~user`)
    if ReferenceKind.SPEC_FILE in accepted_kinds and has_yaml_suffix(path):
        return ModelReference(ReferenceKind.SPEC_FILE, path)
    if ReferenceKind.CHECKPOINT in accepted_kinds and (path.suffix or len(path.parts) > 1 or path.exists()):
        return ModelReference(ReferenceKind.CHECKPOINT, path)
    raise make_unknown_name_error("model", name, [*zoo_models, *zoo_specs])
