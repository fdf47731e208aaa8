"""The demo, which downsamples and super-resolves the Indian Pines scene."""

from pathlib import Path

import numpy as np
from torch import Tensor

from hsrblocks.data.degradation import Degradation
from hsrblocks.data.preview import render_false_color, save_panels
from hsrblocks.data.samples import make_samples
from hsrblocks.data.scenes import Region
from hsrblocks.data.splits import SceneCrop
from hsrblocks.errors import import_optional
from hsrblocks.evaluation.reports import Table, make_score_table
from hsrblocks.evaluation.scores import compute_scores, make_baseline_predictors, make_model_notes, make_predictor
from hsrblocks.networks import Network

COLOR_INFRARED_BANDS = [47, 26, 16]  # near 850, 650 and 550 nm, which separates vegetation from bare soil


def run_demo(model_name: str, model: Network, image_path: Path) -> tuple[Table, list[str]]:
    """Save the input, bicubic, the prediction and the ground truth side by side, and return the scores and notes."""
    values = np.asarray(import_optional("tensorly.datasets", "demo").load_indian_pines().tensor, np.float32)
    height, width, band_count = values.shape
    crop = SceneCrop("indian_pines", "Indian Pines", values.shape, Region(0, 0, height, width), values, None)
    (sample,) = make_samples([crop], Degradation(), model.scale)
    predictors = make_baseline_predictors("centre", next(model.parameters()).device)
    predictors[model_name] = make_predictor(model, model_name)

    scores = {}
    images = {"Input": _select_color_bands(sample.low_res)}
    for name, predictor in predictors.items():
        prediction = predictor(sample).cpu()
        scores[name] = compute_scores(prediction, sample, "standard")
        images[f"{name}, {scores[name]['psnr']:.2f} dB"] = _select_color_bands(prediction)
    target = _select_color_bands(sample.target)
    images["Ground truth"] = target
    save_panels(image_path, {label: render_false_color(image, reference=target) for label, image in images.items()})
    table = make_score_table(f"Indian Pines, {band_count} bands, x{model.scale}", scores)
    return table, make_model_notes(model, model_name, sample.degradation)


def _select_color_bands(image: Tensor) -> np.ndarray:
    """Convert (1, bands, H, W) to a color-infrared composite (H, W, 3)."""
    return image[0, COLOR_INFRARED_BANDS].permute(1, 2, 0).numpy()
