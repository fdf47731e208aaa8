"""Print the score table of weights.md and save its plot: `python docs/measure_weights.py TEST_CUBE_DIRECTORY`."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter
from torch import Tensor

from hsrblocks import Cube, create_model, list_models, metrics, super_resolve
from hsrblocks.data.degradation import Degradation
from hsrblocks.data.samples import EvaluationSample, make_samples, to_tensor
from hsrblocks.data.scenes import find_cubes
from hsrblocks.data.splits import ReadOptions
from hsrblocks.evaluation.complexity.timing import describe_device, latency
from hsrblocks.evaluation.scores import Predictor, make_predictor
from hsrblocks.networks import Network
from hsrblocks.ops.bicubic import upsample_bicubic
from hsrblocks.training.any_sensor.source import VALIDATION_DEFOCUS_SIGMA, VALIDATION_DEGRADATIONS

BACK_PROJECTION_ITERATIONS = 10
PLOT_SCALE = 4
PLOT_PATH = Path(__file__).parent / "assets" / "quality-and-time.png"


class Method(NamedTuple):
    forward: Callable[[Tensor], Tensor]  # the timed function
    predictor: Predictor  # the scored function
    scale: int


def back_project(low_res: Tensor, degradation: Degradation, scale: int) -> Tensor:
    """Upsample `low_res` by iterative back-projection with the true `degradation`, starting from bicubic."""
    high_res = upsample_bicubic(low_res, scale)
    for _ in range(BACK_PROJECTION_ITERATIONS):
        high_res = upsample_bicubic(low_res - degradation(high_res, scale), scale, add=high_res)
    return high_res


def predict_by_back_projection(sample: EvaluationSample) -> Tensor:
    return back_project(sample.low_res, sample.degradation, sample.scale)


def predict_without_psf(model: Network, sample: EvaluationSample) -> Tensor:
    return to_tensor(super_resolve(Cube(sample.low_res[0].permute(1, 2, 0).numpy()), model).data)


def score_scenes(
    method: Method, cube_paths: list[Path], degradation: Degradation, defocus_sigma: float = 0
) -> tuple[list[float], list[float]]:
    """Return the PSNR gain over bicubic in dB and the ratio of SAM to bicubic's SAM, for each scene.

    Files named NAME_1, NAME_2, ... are crops of one scene, and their scores are averaged. `defocus_sigma` blurs the
    target first, and is in LR pixels.
    """
    psnr_gains = defaultdict(list)
    sam_ratios = defaultdict(list)
    sigma = defocus_sigma * method.scale
    for path in cube_paths:
        (crop,) = ReadOptions().read(path)
        crop = crop._replace(values=gaussian_filter(crop.values, (sigma, sigma, 0)))
        (sample,) = make_samples([crop], degradation, method.scale)
        images = [method.predictor(sample), upsample_bicubic(sample.low_res, method.scale)]
        psnr, bicubic_psnr = (metrics.psnr(image, sample.target).item() for image in images)
        sam, bicubic_sam = (metrics.sam(image, sample.target).item() for image in images)
        scene_name = re.sub(r"_\d+$", "", path.stem)
        psnr_gains[scene_name].append(psnr - bicubic_psnr)
        sam_ratios[scene_name].append(sam / bicubic_sam)
    return [np.mean(gains) for gains in psnr_gains.values()], [np.mean(ratios) for ratios in sam_ratios.values()]


def save_plot(points: dict[str, tuple[float, float]]) -> None:
    """Save a scatter plot of `points`, which maps a method's name to (latency in ms, PSNR gain in dB)."""
    figure = Figure(figsize=(7.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, point in points.items():
        axes.plot(*point, "o")
        axes.annotate(name, point, (0, 7), textcoords="offset points", ha="center")
    axes.margins(0.16, 0.2)
    axes.set(xlabel="Milliseconds for 103 x 84 x 84", ylabel=f"dB over bicubic, x{PLOT_SCALE}")
    figure.savefig(PLOT_PATH, dpi=130)


def create_methods() -> dict[str, Method]:
    methods = {}
    for name in list_models(pretrained=True):
        model = create_model(name, pretrained=True)
        methods[name] = Method(model, partial(predict_without_psf, model), model.scale)
        if model.is_blur_conditioned:
            methods[f"{name}, PSF given"] = Method(partial(model, blur="bicubic"), make_predictor(model), model.scale)
    forward = partial(back_project, degradation=Degradation(), scale=PLOT_SCALE)
    methods["Back-projection, PSF given"] = Method(forward, predict_by_back_projection, PLOT_SCALE)
    return methods


def main(cube_directory: Path) -> None:
    cube_paths = find_cubes([cube_directory])
    timing_input = torch.einsum("ck,bkhw->bchw", torch.randn(103, 8), torch.rand(1, 8, 84, 84))
    points = {"Bicubic": (1e3 * latency(partial(upsample_bicubic, scale=PLOT_SCALE), timing_input), 0.0)}
    print(describe_device(torch.device("cpu")))
    for name, method in create_methods().items():
        results = [score_scenes(method, cube_paths, degradation) for degradation in VALIDATION_DEGRADATIONS]
        results.append(score_scenes(method, cube_paths, Degradation(), VALIDATION_DEFOCUS_SIGMA))
        psnr_gains, sam_ratios = zip(*results, strict=True)  # each is (degradation, scene)
        mean_gains = np.mean(psnr_gains, axis=1)
        latency_ms = 1e3 * latency(method.forward, timing_input, 2)
        cells = [f"{gain:+.2f}" for gain in (*mean_gains, np.min(psnr_gains))]
        print(f"| {name} | {' | '.join(cells)} | {np.max(sam_ratios):.2f} | {latency_ms:.0f} |")
        if method.scale == PLOT_SCALE and name.endswith("PSF given"):
            points[name] = (latency_ms, mean_gains[0])  # the first degradation is bicubic
    save_plot(points)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
