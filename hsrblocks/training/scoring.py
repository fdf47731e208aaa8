"""Checks of a run's test split, which are made before training, and its final scores."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hsrblocks import metrics
from hsrblocks.data.duplicates import overlaps_sketch
from hsrblocks.data.samples import EvaluationSample
from hsrblocks.data.splits import ReadOptions, SceneCrop
from hsrblocks.errors import InputError, ShapeError
from hsrblocks.evaluation.held_out import match_training_data
from hsrblocks.evaluation.scores import evaluate_predictor, make_baseline_predictors, make_predictor
from hsrblocks.metrics import Convention
from hsrblocks.networks import Network
from hsrblocks.training.model_inputs import CHECKPOINT_KEYS
from hsrblocks.training.recipe import Recipe
from hsrblocks.training.source import TrainingDataset

SKETCH_KEY = "window_hashes"  # in a checkpoint's provenance


def select_test_samples(
    recipe: Recipe, dataset: TrainingDataset, input_models: Mapping[str, Network]
) -> tuple[list[EvaluationSample], list[str]]:
    """Select the test samples that are also held out from the recipe's `start` and `teacher`.

    Args:
        recipe: The run's recipe.
        dataset: The dataset that `recipe.data` built.
        input_models: The result of `load_input_models`.

    Returns:
        The selected samples, and the reason for each exclusion.

    Raises:
        InputError: If SSIM is undefined on a selected sample.
    """
    samples = []
    exclusions = []
    for crop, sample in zip(dataset.get_crops("test"), dataset.get_test_samples(), strict=True):
        assert isinstance(recipe.data, ReadOptions)
        for key, model in input_models.items():
            if _was_used_by_model(crop, recipe.data, model):
                exclusions.append(
                    f"{key}={getattr(recipe, key)} was trained or validated on the test region of {crop.path}"
                )
                break
        else:
            _check_ssim_is_defined(sample, recipe.evaluation.convention, crop.path)
            samples.append(sample)
    return samples, exclusions


def evaluate_test_samples(
    model: Network, samples: Sequence[EvaluationSample], convention: Convention
) -> dict[str, Any]:
    """Return the test fields of `RunScores`, or no fields if `samples` is empty."""
    if not samples:
        return {}
    baselines = make_baseline_predictors(samples[0].degradation.phase, next(model.parameters()).device)
    return {
        "scene": "+".join(dict.fromkeys(sample.scene for sample in samples)),
        "convention": convention,
        **evaluate_predictor(make_predictor(model), samples, convention),
        "baselines": {name: evaluate_predictor(baseline, samples, convention) for name, baseline in baselines.items()},
    }


def _was_used_by_model(crop: SceneCrop, read_options: ReadOptions, model: Network) -> bool:
    """Return whether `model` or one of its ancestors was trained or validated on pixels of `crop`."""
    match = match_training_data(crop.path, crop.shape, read_options, [model])
    if any(crop.region.overlaps(region) for region in match.used_regions):
        return True
    return any(overlaps_sketch(crop.values, sketch) for sketch in _iterate_sketches(model.provenance))


def _iterate_sketches(provenance: Any) -> Iterator[str]:
    if isinstance(provenance, Mapping):
        if SKETCH_KEY in provenance:
            yield provenance[SKETCH_KEY]
        for key in CHECKPOINT_KEYS:
            yield from _iterate_sketches(provenance.get(key))


def _check_ssim_is_defined(sample: EvaluationSample, convention: Convention, path: Path) -> None:
    """Compute the SSIM of a single band with the size and the nodata pixels of `sample`, and raise if that fails."""
    is_valid = sample.target.isfinite().any(1, keepdim=True)
    image = torch.linspace(0, 1, is_valid.numel()).view(is_valid.shape)
    try:
        if metrics.ssim(image, image.where(is_valid, torch.nan), convention=convention).isfinite().all():
            return
        problem = "every SSIM window contains nodata"
    except ShapeError as error:
        problem = str(error)
    raise InputError(
        f"{path}: cannot score the test region at scale {sample.scale}: {problem}; "
        "hold out a larger region with data.test or data.test_files, or none with data.test=0"
    )
