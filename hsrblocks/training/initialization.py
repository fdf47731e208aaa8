"""Create the initial model of a training run."""

import logging
from pathlib import Path

import torch

from hsrblocks.errors import InputError
from hsrblocks.models.factory import create_model, load_trained_model
from hsrblocks.models.reference import ReferenceKind, resolve_model_reference
from hsrblocks.networks import Network
from hsrblocks.training.recipe import Recipe
from hsrblocks.training.source import TrainingDataset

# Arguments of create_model that are derived from the recipe and the dataset.
RESERVED_MODEL_OPTIONS = ("scale", "in_chans", "data_range", "pretrained", "name")

logger = logging.getLogger(__name__)


def create_initial_model(recipe: Recipe, dataset: TrainingDataset) -> Network:
    """Create `recipe.model`, or load the initial checkpoint `recipe.start`.

    If both are set, the model is created and then loads every checkpoint tensor that matches in name and shape.
    """
    if recipe.model is None:
        return _load_model_for_fine_tuning(recipe, dataset)
    for key in RESERVED_MODEL_OPTIONS:
        if key in recipe.model_options:
            raise InputError(
                f"model_options.{key}: this value is derived from the recipe and the dataset; "
                "use the recipe keys scale, any_bands and start"
            )
    checkpoint_model = None if recipe.start is None else load_trained_model(recipe.start)
    has_any_band_checkpoint = checkpoint_model is not None and checkpoint_model.in_chans is None
    has_fixed_bands = dataset.bands is not None and not recipe.any_bands and not has_any_band_checkpoint
    if has_fixed_bands:
        input_options = {"in_chans": dataset.bands, "data_range": dataset.data_range}
    else:
        input_options = {"in_chans": None}

    torch.default_generator.manual_seed(recipe.seed)  # torch.manual_seed would reseed every accelerator as well
    spec_path = find_spec_path(recipe.model)
    model = create_model(spec_path, pretrained=False, scale=recipe.scale, **input_options, **recipe.model_options)
    if recipe.near_bicubic and has_fixed_bands:  # an any-band model is always initialized this way
        model.start_near_bicubic()
    if checkpoint_model is not None:
        _copy_matching_weights(model, checkpoint_model, str(recipe.start))
    return model


def find_spec_path(model: str) -> Path:
    """Return the spec file for a resolved recipe's `model`: a zoo name without a scale, or a YAML path."""
    return resolve_model_reference(model, ReferenceKind.ZOO_SPEC | ReferenceKind.SPEC_FILE).path


def _load_model_for_fine_tuning(recipe: Recipe, dataset: TrainingDataset) -> Network:
    if recipe.start is None:
        raise InputError("the recipe names no model; set `model` or `start`, or use a name such as paviau/hsrmamba_x4")
    model = load_trained_model(recipe.start, **recipe.model_options)
    if model.scale != recipe.scale:
        raise InputError(f"{recipe.start} is a x{model.scale} model, but the recipe's scale is {recipe.scale}")
    if model.in_chans not in (None, dataset.bands):
        raise InputError(
            f"{recipe.start} expects {model.in_chans} bands, but the dataset has {dataset.bands or 'a variable number'}"
        )
    return model


def _copy_matching_weights(model: Network, checkpoint_model: Network, checkpoint_name: str) -> None:
    model_state = model.state_dict()
    matching_state = {
        key: tensor
        for key, tensor in checkpoint_model.state_dict().items()
        if key in model_state and model_state[key].shape == tensor.shape
    }
    if not matching_state:
        raise InputError(
            f"no tensor in {checkpoint_name} matches the model in name and shape; "
            f"omit `model` to fine-tune {checkpoint_name} with its own architecture"
        )
    if missing_keys := model.load_state_dict(matching_state, strict=False).missing_keys:
        logger.warning(
            "%d of %d tensors have no match in %s, and start untrained: %s",
            len(missing_keys),
            len(model_state),
            checkpoint_name,
            ", ".join(missing_keys),
        )
    model.provenance = checkpoint_model.provenance
