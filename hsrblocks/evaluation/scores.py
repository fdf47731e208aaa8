"""Scoring of models and bicubic baselines on evaluation samples."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from hsrblocks import metrics
from hsrblocks.data.cube import Cube
from hsrblocks.data.degradation import Degradation
from hsrblocks.data.samples import EvaluationSample, to_tensor
from hsrblocks.errors import InputError
from hsrblocks.inference import super_resolve
from hsrblocks.metrics import Convention
from hsrblocks.networks import Network
from hsrblocks.ops.bicubic import upsample_bicubic

METRICS = ("psnr", "ssim", "sam", "ergas")
BICUBIC = "Bicubic"
ALIGNED_BICUBIC = "Bicubic, grid-aligned"

Scores = dict[str, float]  # by metric name
Predictor = Callable[[EvaluationSample], Tensor]  # returns a prediction with the shape of the sample's target


def compute_scores(prediction: Tensor, sample: EvaluationSample, convention: Convention) -> Scores:
    """Compute each of `METRICS` against `sample.target`, on the device of `prediction`."""
    target = sample.target.to(prediction.device)
    return {
        "psnr": metrics.psnr(prediction, target, sample.data_range, convention=convention).item(),
        "ssim": metrics.ssim(prediction, target, sample.data_range, convention=convention).item(),
        "sam": metrics.sam(prediction, target).item(),
        "ergas": metrics.ergas(prediction, target, sample.scale, convention=convention).item(),
    }


def average_scores(all_scores: Sequence[Scores]) -> Scores:
    return {metric: fmean(scores[metric] for scores in all_scores) for metric in METRICS}


def evaluate_predictor(predictor: Predictor, samples: Sequence[EvaluationSample], convention: Convention) -> Scores:
    """Return the mean scores of `predictor` over `samples`."""
    return average_scores([compute_scores(predictor(sample), sample, convention) for sample in samples])


def make_baseline_predictors(degradation_phase: str, device: torch.device) -> dict[str, Predictor]:
    """Return bicubic upsampling and, if `degradation_phase` shifts the image, a variant that undoes the shift."""

    def predict_bicubic(sample: EvaluationSample) -> Tensor:
        return upsample_bicubic(sample.low_res.to(device), sample.scale)

    def predict_aligned_bicubic(sample: EvaluationSample) -> Tensor:
        return sample.degradation.upsample_aligned(sample.low_res.to(device), sample.scale)

    predictors: dict[str, Predictor] = {BICUBIC: predict_bicubic}
    if degradation_phase != "centre":
        predictors[ALIGNED_BICUBIC] = predict_aligned_bicubic
    return predictors


def make_predictor(model: Network, name: str = "the model", *, corrections: bool = True) -> Predictor:
    """Wrap `model` as a predictor that returns what `super_resolve` does for the sample's input.

    The model receives the sample's degradation as `blur` if it supports it. A sample with the corner phase goes to the
    network directly, as in the paper's protocol: `super_resolve` aligns its output with the pixel centers, and the
    target of such a sample is not aligned with them.

    Args:
        model: A network in eval mode.
        name: The model's name in error messages.
        corrections: As in `super_resolve`.
    """

    @torch.no_grad()
    def predict_sample(sample: EvaluationSample) -> Tensor:
        band_count = sample.low_res.shape[1]
        if model.in_chans not in (None, band_count):
            raise InputError(f"{sample.scene} has {band_count} bands, but {name} was trained on {model.in_chans}")
        device = next(model.parameters()).device
        options: dict[str, Any] = {"blur": sample.degradation} if model.supports_blur(sample.degradation) else {}
        if sample.degradation.phase == "corner":
            return model(sample.low_res.to(device), **options)
        # Nodata is already filled. Declaring NaN keeps a valid value from being detected as a fill value.
        low_res = Cube(sample.low_res[0].permute(1, 2, 0).numpy(force=True), nodata=math.nan)
        return to_tensor(super_resolve(low_res, model, corrections=corrections, **options).data).to(device)

    return predict_sample


def make_model_notes(model: Network, name: str, degradation: Degradation) -> list[str]:
    """Describe each mismatch between `model` and `degradation` that lowers the scores of `make_predictor`."""
    notes = []
    if degradation.phase == "corner" and (model.get_trained_degradation() or Degradation()).phase != "corner":
        notes.append(f"{name} was not trained on the corner phase, so its output is shifted and its scores are low.")
    if model.is_blur_conditioned and not model.supports_blur(degradation):
        notes.append(f"{name} does not support {degradation}, so it was not given the PSF and assumed its default.")
    return notes
