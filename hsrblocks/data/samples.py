"""Evaluation samples: pairs of an HR target and its degraded LR input."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsrblocks.data.cube import find_non_constant_bands
from hsrblocks.data.degradation import Degradation
from hsrblocks.data.nodata import fill_nan
from hsrblocks.data.splits import SceneCrop
from hsrblocks.errors import InputError


class EvaluationSample(NamedTuple):
    """An LR input and the HR target that a prediction is compared with.

    Attributes:
        scene: Name of the scene.
        target: Ground truth of shape (1, C, H, W). NaN marks the values that metrics ignore.
        low_res: Model input of shape (1, C, H // scale, W // scale), with nodata filled.
        degradation: The degradation that produced `low_res`.
        scale: Downsampling factor.
        data_range: Peak value for PSNR and SSIM.
        wavelengths: Center wavelength of each band, if known.
    """

    scene: str
    target: Tensor
    low_res: Tensor
    degradation: Degradation
    scale: int
    data_range: float
    wavelengths: np.ndarray | None


def make_samples(
    crops: Sequence[SceneCrop], degradation: Degradation, scale: int, data_range: float | None = None
) -> list[EvaluationSample]:
    """Create one evaluation sample per crop. The noise is seeded, so the samples are reproducible.

    Args:
        crops: HR crops. Each is trimmed to a multiple of `scale`.
        degradation: Produces the LR inputs.
        scale: Downsampling factor.
        data_range: Peak value for the metrics. Defaults to the largest scored magnitude in the crops of the same file.

    Returns:
        The samples, in the order of `crops`.

    Raises:
        InputError: If a crop is smaller than `scale`, or all of its bands are constant or nodata.
    """
    peak_by_file: dict[tuple[Path, str], float] = {}
    generator = torch.Generator().manual_seed(0)
    samples = []
    for crop in crops:
        height, width = crop.values.shape[:2]
        if min(height, width) < scale:
            raise InputError(f"{crop.file}: cannot downsample {height} x {width} pixels by scale={scale}")
        values = crop.values[: height // scale * scale, : width // scale * scale]
        # Every method reconstructs a constant band exactly, and its infinite PSNR would dominate the mean.
        is_non_constant = find_non_constant_bands(values)
        if not is_non_constant.any():
            raise InputError(f"{crop.file}: cannot compute metrics, every band is constant or nodata in {crop.region}")
        target = values if is_non_constant.all() else np.where(is_non_constant, values, np.float32("nan"))
        file_key = (crop.path, crop.file)
        peak_by_file[file_key] = max(peak_by_file.get(file_key, 0), compute_peak(target))
        samples.append(
            EvaluationSample(
                scene=crop.scene,
                target=to_tensor(target),
                low_res=degradation(to_filled_tensor(values), scale, generator),
                degradation=degradation,
                scale=scale,
                data_range=math.nan,  # set below, once the peak of the whole file is known
                wavelengths=crop.wavelengths,
            )
        )
    return [
        sample._replace(data_range=data_range or peak_by_file[crop.path, crop.file])
        for crop, sample in zip(crops, samples, strict=True)
    ]


def compute_peak(values: np.ndarray) -> float:
    """Return the largest magnitude in `values`, ignoring NaN, or 0 if all values are NaN."""
    return float(max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0)))


def to_tensor(values: np.ndarray) -> Tensor:
    """Return a (1, C, H, W) view of the (H, W, C) array `values`."""
    return torch.from_numpy(values)[None].permute(0, 3, 1, 2)


def to_filled_tensor(values: np.ndarray) -> Tensor:
    """Convert (H, W, C) `values` to a (1, C, H, W) tensor, and fill NaN as inference does."""
    return fill_nan(to_tensor(values))
