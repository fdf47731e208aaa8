"""Evaluation figures: SAM error maps (Fig. 5 of the HSRMamba paper), per-band PSNR and sample spectra."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text
from torch import Tensor

from hsrblocks import metrics
from hsrblocks.data.preview import render_false_color
from hsrblocks.data.samples import EvaluationSample
from hsrblocks.evaluation.figure_files import FIGURE_METADATA
from hsrblocks.paths import write_atomically
from hsrblocks.terminal import escape_control_characters

PAVIA_BAND_COUNT = 103
PAVIA_RGB_BANDS = [20, 30, 40]  # as in Fig. 5 of the paper
MAX_PANELS_PER_ROW = 5
PANEL_WIDTH_INCHES = 2.4
BRIGHTNESS_QUANTILES = (0.1, 0.5, 0.98)  # select the pixels whose spectra are plotted
TARGET_LABEL = "Ground truth"


class FigureData(NamedTuple):
    """The data that the figures need from one prediction, which is much smaller than the prediction itself."""

    rgb_image: np.ndarray  # (H, W, 3)
    sam_map: np.ndarray  # (H, W)
    band_psnr: np.ndarray  # (bands,)
    spectra: np.ndarray  # (len(BRIGHTNESS_QUANTILES), bands)


def compute_figure_data(prediction: Tensor, sample: EvaluationSample) -> FigureData:
    """Reduce `prediction` (1, bands, H, W) to the data that the `draw_*` functions plot."""
    prediction = prediction.cpu().where(sample.target.isfinite(), np.nan)
    image = prediction[0].permute(1, 2, 0).numpy()
    target = sample.target[0].permute(1, 2, 0).numpy()
    if sample.scene == "paviau" and target.shape[2] == PAVIA_BAND_COUNT:
        rgb_image = render_false_color(image[..., PAVIA_RGB_BANDS], reference=target[..., PAVIA_RGB_BANDS])
    else:
        rgb_image = render_false_color(image, sample.wavelengths, reference=target)
    return FigureData(
        rgb_image=rgb_image,
        sam_map=metrics.sam_map(prediction, sample.target)[0].numpy(),
        band_psnr=metrics.band_psnr(prediction, sample.target, sample.data_range)[0].numpy(),
        spectra=image[_select_spectrum_pixels(sample)],
    )


def draw_maps(data_by_method: Mapping[str, FigureData], sample: EvaluationSample, path: Path) -> None:
    """Save each method's false-color image above its SAM map, on one color scale. The ground truth is last."""
    # The median keeps one failed method from dominating the color scale.
    max_angle = np.median([np.nanpercentile(data.sam_map, 99) for data in data_by_method.values()])
    panels = [*data_by_method.items(), (TARGET_LABEL, compute_figure_data(sample.target, sample))]
    row_count = math.ceil(len(panels) / MAX_PANELS_PER_ROW)
    column_count = math.ceil(len(panels) / row_count)
    height, width = sample.target.shape[2:]
    panel_height = PANEL_WIDTH_INCHES * np.clip(height / width, 0.25, 2)
    figure_size = (PANEL_WIDTH_INCHES * column_count + 0.9, 2 * row_count * (panel_height + 0.3) + 0.3)
    with _write_figure(path, figure_size, sample) as figure:
        axes_grid = figure.subplots(2 * row_count, column_count, squeeze=False)
        for index, (name, data) in enumerate(panels):
            row, column = divmod(index, column_count)
            image_axes = axes_grid[2 * row, column]
            image_axes.imshow(data.rgb_image, interpolation="nearest")
            image_axes.set_title(name, fontsize=10)
            if index < len(data_by_method):
                sam_axes = axes_grid[2 * row + 1, column]
                heatmap = sam_axes.imshow(data.sam_map, cmap="inferno", vmin=0, vmax=max_angle, interpolation="nearest")
                sam_axes.set_title(f"SAM {np.nanmean(data.sam_map):.3f}°", fontsize=10)
        for axes in axes_grid.flat:
            axes.set_axis_off()
        figure.colorbar(heatmap, ax=axes_grid, label="Spectral angle (degrees)", extend="max", shrink=0.8, aspect=30)


def draw_band_psnr(data_by_method: Mapping[str, FigureData], sample: EvaluationSample, path: Path) -> None:
    """Save a plot of each method's per-band PSNR, and of its gain over the first method."""
    baseline_name, baseline = next(iter(data_by_method.items()))
    x_values, x_label = _get_spectral_axis(sample)
    with _write_figure(path, (9, 5.5), sample) as figure:
        psnr_axes, gain_axes = figure.subplots(2, sharex=True)
        lines = []
        for data in data_by_method.values():
            lines += psnr_axes.plot(x_values, data.band_psnr, linewidth=1)
            gain_axes.plot(x_values, data.band_psnr - baseline.band_psnr, linewidth=1)
        psnr_axes.set_ylabel("PSNR (dB)")
        gain_axes.set(xlabel=x_label, ylabel=f"Gain over {baseline_name.lower()} (dB)")
        figure.legend(lines, list(data_by_method), loc="outside right center")


def draw_spectra(data_by_method: Mapping[str, FigureData], sample: EvaluationSample, path: Path) -> None:
    """Save a plot of the spectra of a dark, a median and a bright pixel."""
    target_spectra = compute_figure_data(sample.target, sample).spectra
    rows, columns = _select_spectrum_pixels(sample)
    x_values, x_label = _get_spectral_axis(sample)
    with _write_figure(path, (13, 3.6), sample) as figure:
        for index, axes in enumerate(figure.subplots(1, len(BRIGHTNESS_QUANTILES))):
            lines = []
            for data in data_by_method.values():
                lines += axes.plot(x_values, data.spectra[index], linewidth=1)
            lines += axes.plot(x_values, target_spectra[index], "k--", linewidth=1)
            axes.set(title=f"Row {rows[index]}, column {columns[index]} of the scored region", xlabel=x_label)
        figure.legend(lines, [*data_by_method, TARGET_LABEL], loc="outside right center")


def _select_spectrum_pixels(sample: EvaluationSample) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of the valid pixels at `BRIGHTNESS_QUANTILES`."""
    valid = sample.target[0].isfinite().any(0).numpy()
    brightness_order = sample.target[0].nansum(0).numpy()[valid].argsort()
    indices = brightness_order[(np.array(BRIGHTNESS_QUANTILES) * len(brightness_order)).astype(int)]
    rows, columns = valid.nonzero()
    return rows[indices], columns[indices]


def _get_spectral_axis(sample: EvaluationSample) -> tuple[np.ndarray, str]:
    """Return the x values and their label: wavelengths if they are strictly increasing, and otherwise band numbers."""
    if sample.wavelengths is None or (np.diff(sample.wavelengths) <= 0).any():
        return np.arange(1, sample.target.shape[1] + 1), "Band"
    return sample.wavelengths, "Wavelength"


@contextmanager
def _write_figure(path: Path, size_inches: tuple[float, float], sample: EvaluationSample) -> Iterator[Any]:
    """Yield a titled figure, and save it to `path` on exit."""
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # names may contain "$"
        figure = Figure(figsize=size_inches, layout="constrained")
        figure.suptitle(f"{sample.scene}, x{sample.scale}, {sample.degradation}")
        yield figure
        for text in figure.findobj(Text):  # FreeType raises an error for a name that is not valid UTF-8
            text.set_text(escape_control_characters(text.get_text()))
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=110, metadata=FIGURE_METADATA)
