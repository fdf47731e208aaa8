"""Evaluation of trained models against the bicubic baseline on arbitrary cubes."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from hsrblocks.data.degradation import Degradation
from hsrblocks.data.samples import EvaluationSample, make_samples
from hsrblocks.data.scenes import PAPER_SCENES, find_cubes
from hsrblocks.data.splits import ReadOptions, SceneCrop
from hsrblocks.errors import InputError, import_optional
from hsrblocks.evaluation.copies import find_redundant_cubes
from hsrblocks.evaluation.figure_files import FigurePaths, check_figure_paths, make_figure_paths
from hsrblocks.evaluation.held_out import iterate_training_data, read_held_out_crops
from hsrblocks.evaluation.published import get_published_scores
from hsrblocks.evaluation.results import Comparison, SceneResult
from hsrblocks.evaluation.scores import (
    BICUBIC,
    Predictor,
    Scores,
    average_scores,
    compute_scores,
    make_baseline_predictors,
    make_model_notes,
    make_predictor,
)
from hsrblocks.metrics import Convention
from hsrblocks.networks import Network
from hsrblocks.ops.devices import resolve_device


def compare_models(
    models: Mapping[str, Network],
    data: Sequence[Path],
    *,
    degradation: Degradation | None = None,
    read_options: ReadOptions | None = None,
    convention: Convention = "standard",
    data_range: float | None = None,
    whole: bool = False,
    corrections: bool = True,
    allow_duplicates: bool = False,
    figure_directory: Path | None = None,
    device: str | torch.device | None = None,
) -> Comparison:
    """Degrade each cube, super-resolve it with each model and with bicubic, and score the predictions.

    Args:
        models: Trained models by name. They are moved to `device` and set to eval mode.
        data: Ground-truth cubes, or directories of them.
        degradation: Defaults to the degradation that the models were trained with, or else to bicubic.
        read_options: How to read each file. `band_step` defaults to the value that the models were trained with.
        convention: The convention of the metrics.
        data_range: The peak for PSNR and SSIM. Defaults to the largest magnitude among each file's scored values.
        whole: Whether to score every pixel, including those that a model was trained on.
        corrections: As in `super_resolve`. They never apply to a degradation with the corner phase.
        allow_duplicates: Whether to score every file, including copies of one scene such as an HR and an LR version.
        figure_directory: Where to save each scene's SAM maps, per-band PSNR and spectra. None saves no figures.
        device: Defaults to the accelerator if one is available.

    Returns:
        One result per scale and scene, followed by the mean of each scale that has several scenes.

    Raises:
        InputError: If `data` has no held-out pixels, a model does not accept a cube's band count, a figure
            would replace another file, or `degradation` is None and the models of one scale were trained with
            different degradations.
    """
    device = resolve_device(device)
    scales = sorted({model.scale for model in models.values()})
    cube_paths = find_cubes(data)
    read_options = _inherit_band_step(read_options or ReadOptions(), models)
    comparison = Comparison(convention)
    if not allow_duplicates:
        preferred_by_path = find_redundant_cubes(cube_paths, read_options, [] if whole else list(models.values()))
        cube_paths = [path for path in cube_paths if path not in preferred_by_path]
        comparison.notes += [
            f"{path} is skipped as a copy of {preferred_path}; --allow-duplicates scores both."
            for path, preferred_path in preferred_by_path.items()
        ]
    label_by_path = dict(zip(cube_paths, _make_labels(cube_paths), strict=True))
    if figure_directory:
        import_optional("matplotlib", "train")
        check_figure_paths(figure_directory, label_by_path, scales)

    for scale in scales:
        scale_models = {name: model.to(device).eval() for name, model in models.items() if model.scale == scale}
        scale_degradation = degradation or _get_common_degradation(scale_models)
        predictors = make_baseline_predictors(scale_degradation.phase, device)
        for name, model in scale_models.items():
            predictors[name] = make_predictor(model, name, corrections=corrections)
            comparison.notes += make_model_notes(model, name, scale_degradation)
        if corrections and scale_degradation.phase == "corner":
            comparison.notes.append(f"The corner phase at x{scale} is scored without the corrections of upscale.")

        results = []
        for path, label in label_by_path.items():
            if whole:
                crops = read_options.read(path)
            else:
                crops = read_held_out_crops(path, read_options, list(scale_models.values()))
            if not crops:
                comparison.notes.append(f"{label} is skipped at x{scale}: a model was trained or validated on it.")
                continue
            samples = make_samples(crops, scale_degradation, scale, data_range)
            figure_paths = make_figure_paths(figure_directory, label, scale) if figure_directory else None
            scene = crops[0].scene
            results.append(
                SceneResult(
                    scene=scene if scene in PAPER_SCENES else label,
                    scale=scale,
                    degradation=scale_degradation,
                    region_description=_describe_regions(crops),
                    data_range=samples[0].data_range,
                    scores=_evaluate_scene(predictors, samples, convention, figure_paths),
                    published_scores=_collect_published_scores(scene, scale, scale_models),
                )
            )
        if len(results) > 1:
            mean_scores = {name: average_scores([result.scores[name] for result in results]) for name in predictors}
            results.append(
                SceneResult("Mean", scale, scale_degradation, f"{len(results)} scenes", None, mean_scores, {})
            )
        comparison.results += results

    if not comparison.results:
        raise InputError(
            "data has no held-out pixels, because a model was trained or validated on it; "
            "pass other data, or whole=True to score it anyway (CLI: --whole)"
        )
    return comparison


def _evaluate_scene(
    predictors: Mapping[str, Predictor],
    samples: Sequence[EvaluationSample],
    convention: Convention,
    figure_paths: FigurePaths | None,
) -> dict[str, Scores]:
    """Return each predictor's mean scores. If `figure_paths` is set, also save figures of the first sample."""
    if figure_paths:
        from hsrblocks.evaluation import figures
    scores = {}
    figure_data = {}
    for name, predictor in predictors.items():
        sample_scores = []
        for index, sample in enumerate(samples):
            prediction = predictor(sample)
            sample_scores.append(compute_scores(prediction, sample, convention))
            if figure_paths and index == 0:
                figure_data[name] = figures.compute_figure_data(prediction, sample)
        scores[name] = average_scores(sample_scores)
    if figure_paths:
        figures.draw_maps(figure_data, samples[0], figure_paths.maps)
        figures.draw_band_psnr(figure_data, samples[0], figure_paths.bands)
        figures.draw_spectra(figure_data, samples[0], figure_paths.spectra)
    return scores


def _get_common_degradation(models: Mapping[str, Network]) -> Degradation:
    """Return the degradation that the models were trained with, or bicubic if none of them records one."""
    name_by_degradation = {}
    for name, model in models.items():
        if degradation := model.get_trained_degradation():
            name_by_degradation[degradation] = name
    if len(name_by_degradation) > 1:
        details = "; ".join(f"{name} on {degradation}" for degradation, name in name_by_degradation.items())
        raise InputError(
            f"the models were trained on different degradations ({details}); pass degradation (CLI: --blur)"
        )
    return next(iter(name_by_degradation), Degradation())


def _inherit_band_step(read_options: ReadOptions, models: Mapping[str, Network]) -> ReadOptions:
    """Use the `band_step` that the models were trained with, if they agree and `read_options` does not set it."""
    band_steps = set()
    for model in models.values():
        if training_data := next(iterate_training_data(model.provenance), None):
            band_steps.add(training_data.band_step)
    if len(band_steps) == 1 and "band_step" not in read_options.model_fields_set:
        return read_options.model_copy(update={"band_step": band_steps.pop()})
    return read_options


def _collect_published_scores(scene: str, scale: int, models: Mapping[str, Network]) -> dict[str, Scores]:
    """Return the paper's scores for bicubic, for the architectures of `models` and for HSRMamba."""
    architectures = [str(model.provenance.get("recipe", {}).get("model")) for model in models.values()]
    names = dict.fromkeys([BICUBIC, *(name.replace("_published", "") for name in architectures), "hsrmamba"])
    return {name: scores for name in names if (scores := get_published_scores(scene, scale, name))}


def _make_labels(paths: Sequence[Path]) -> list[str]:
    """Label each path with its stem, or else with the shortest tail of its path that is unique among equal stems."""
    # Path.resolve() would replace the name of a symbolic link with that of its target.
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    parts_by_stem = defaultdict(list)
    for path in absolute_paths:
        parts_by_stem[path.stem].append(path.parts)
    labels = []
    for path in absolute_paths:
        other_parts = [parts for parts in parts_by_stem[path.stem] if parts != path.parts]
        part_count = 2
        while any(parts[-part_count:] == path.parts[-part_count:] for parts in other_parts):
            part_count += 1
        labels.append(Path(*path.parts[-part_count:]).as_posix() if other_parts else path.stem)
    return labels


def _describe_regions(crops: Sequence[SceneCrop]) -> str:
    if len(crops) > 1:
        return f"{len(crops)} test regions"
    top, left, height, width = crops[0].region
    if (height, width) == crops[0].shape[:2]:
        return "whole"
    return f"test region [{top}:{top + height}, {left}:{left + width}]"
