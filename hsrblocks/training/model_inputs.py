"""The spec and the checkpoints that a recipe refers to by name, whose contents can change while the recipe does not."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hsrblocks.models.factory import load_trained_model
from hsrblocks.models.reference import ReferenceKind, resolve_model_reference
from hsrblocks.models.spec import COMMON_FIELDS, Spec, merge_spec, read_spec
from hsrblocks.networks import Network
from hsrblocks.training.initialization import find_spec_path
from hsrblocks.training.recipe import Recipe

CHECKPOINT_KEYS = ("start", "teacher")


def load_input_models(recipe: Recipe) -> dict[str, Network]:
    """Load the checkpoints of `recipe`, by recipe key."""
    return {key: load_trained_model(reference) for key in CHECKPOINT_KEYS if (reference := getattr(recipe, key))}


def find_checkpoint_paths(recipe: Recipe) -> dict[str, Path]:
    """Return the resolved path of each checkpoint of `recipe` that is not a zoo name, by recipe key."""
    accepted_kinds = ReferenceKind.ZOO_MODEL | ReferenceKind.CHECKPOINT
    references = {
        key: resolve_model_reference(reference, accepted_kinds)
        for key in CHECKPOINT_KEYS
        if (reference := getattr(recipe, key))
    }
    return {key: reference.path.resolve() for key, reference in references.items() if reference.zoo_model is None}


def describe_model_inputs(recipe: Recipe, input_models: Mapping[str, Network]) -> dict[str, Any]:
    """Return the `model_inputs` entry of data.json: the spec of `recipe.model`, and each checkpoint's spec and CRC."""
    description: dict[str, Any] = {}
    if recipe.model:
        spec = merge_spec(read_spec(find_spec_path(recipe.model)), recipe.model_options, "overrides")
        description["model"] = {"spec": normalize_spec(spec)}
    for key, model in input_models.items():
        checksum = 0
        for _, tensor in sorted(model.state_dict().items()):
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
        description[key] = {"spec": normalize_spec(model.spec), "weights_crc32": checksum}
    return description


def normalize_spec(spec: Spec) -> Spec:
    """Return `spec` as JSON values with the current defaults, without the description and the keys that a run sets."""
    resolved = merge_spec({}, spec, "spec")
    return json.loads(json.dumps({key: value for key, value in resolved.items() if key not in COMMON_FIELDS}))
