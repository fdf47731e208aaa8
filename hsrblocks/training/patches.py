"""The `scenes` dataset: patches of the user's cubes, cropped and degraded on the training device."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from hsrblocks.data.degradation import Degradation
from hsrblocks.data.samples import EvaluationSample, compute_peak, make_samples, to_filled_tensor
from hsrblocks.data.splits import SceneCrop, Split, SplitOptions
from hsrblocks.errors import InputError
from hsrblocks.networks.subspace.conditioning import encode_blur
from hsrblocks.training.source import Batch, DatasetOptions, Setting, TrainingDataset, derive_seed

MAX_NODATA_FRACTION = 0.01  # of the values in a patch; they are filled by interpolation
MAX_PATCH_COUNT = 2**20  # the default stride is the smallest that stays within this count
# An orientation is a bit mask of these three operations.
FLIP_VERTICAL = 1
FLIP_HORIZONTAL = 2
TRANSPOSE = 4
ORIENTATION_COUNT = 8


class PatchOptions(SplitOptions, DatasetOptions):
    """The `data` section of a recipe with `type: scenes`. docs/recipes.md describes the keys."""

    type: str = "scenes"
    degradation: Degradation = Degradation()
    patch: PositiveInt | None = None
    stride: PositiveInt | None = None
    batch: PositiveInt = 8
    augment: bool = True
    data_range: PositiveFloat | None = None

    def build(self, setting: Setting) -> TrainingDataset:
        return PatchDataset(self, setting)


class PatchDataset(TrainingDataset):
    """Patches on a regular grid over the training crops. Each epoch visits every patch once, in shuffled order."""

    def __init__(self, options: PatchOptions, setting: Setting) -> None:
        self.options = options
        self.setting = setting
        self.splits = options.split(setting.paths, setting.scale)
        crops = self.splits["training"]
        self.patch_size, self.patch_origins = _build_patch_grid(crops, options, setting.scale)
        self.images = [to_filled_tensor(crop.values)[0].permute(1, 2, 0).to(setting.device) for crop in crops]
        self.bands = crops[0].values.shape[2]
        self.data_range = options.data_range or max(compute_peak(crop.values) for crop in crops) or 1.0
        self.steps_per_epoch = math.ceil(len(self.patch_origins) / (options.batch * setting.processes))
        self.degradation = options.degradation
        self.blur_code = encode_blur(options.degradation, setting.scale)[None].to(setting.device)
        self.noise_generator = torch.Generator(setting.device)
        self.test_samples = make_samples(self.splits["test"], options.degradation, setting.scale, options.data_range)
        # Two entries, because a batch can span an epoch boundary.
        self._get_epoch_permutation = functools.lru_cache(maxsize=2)(self._make_epoch_permutation)

    def batch(self, step: int, rank: int) -> Batch:
        batch_size = self.options.batch
        seed = derive_seed(self.setting.seed, step, rank)
        orientation_count = ORIENTATION_COUNT if self.options.augment else 1
        orientations = np.random.default_rng(seed).integers(orientation_count, size=batch_size)
        first_index = (step * self.setting.processes + rank) * batch_size
        patches = [self._crop_patch(index, orientation) for index, orientation in enumerate(orientations, first_index)]
        target = torch.stack(patches).permute(0, 3, 1, 2)
        low_res = self.options.degradation(target, self.setting.scale, self.noise_generator.manual_seed(seed))
        return Batch(low_res, target, self.blur_code)

    def get_validation_batches(self) -> list[Batch]:
        device = self.setting.device
        samples = make_samples(self.splits["validation"], self.options.degradation, self.setting.scale)
        return [Batch(sample.low_res.to(device), sample.target.to(device), self.blur_code) for sample in samples]

    def get_test_samples(self) -> list[EvaluationSample]:
        return self.test_samples

    def get_crops(self, split: Split) -> list[SceneCrop]:
        return self.splits[split]

    def describe(self) -> dict[str, Any]:
        return self._description

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        return {
            "degradation": self.options.degradation.model_dump(exclude_none=True),
            "band_step": self.options.band_step,
            "data_range": self.data_range,
            "patch": self.patch_size,
            "patches": len(self.patch_origins),
        } | {split: [crop.describe() for crop in crops] for split, crops in self.splits.items()}

    def _make_epoch_permutation(self, epoch: int) -> np.ndarray:
        return np.random.default_rng(derive_seed(self.setting.seed, epoch)).permutation(len(self.patch_origins))

    def _crop_patch(self, sample_index: int, orientation: int) -> Tensor:
        """Return the patch (H, W, C) at `sample_index`, which counts from the start of the run."""
        epoch, index_in_epoch = divmod(sample_index, len(self.patch_origins))
        image_index, top, left = self.patch_origins[self._get_epoch_permutation(epoch)[index_in_epoch]].tolist()
        patch = self.images[image_index][top : top + self.patch_size, left : left + self.patch_size]
        if orientation & TRANSPOSE:
            patch = patch.transpose(0, 1)
        flip_dims = [dim for dim, flag in enumerate((FLIP_VERTICAL, FLIP_HORIZONTAL)) if orientation & flag]
        return patch.flip(flip_dims) if flip_dims else patch


def _build_patch_grid(crops: Sequence[SceneCrop], options: PatchOptions, scale: int) -> tuple[int, np.ndarray]:
    """Return the patch size, and an (N, 3) array of each patch's crop index, top and left.

    The default size is the largest that fits in every crop, up to the HSRMamba paper's.
    """
    if options.patch and options.patch % scale:
        raise InputError(f"data.patch: expected a multiple of the scale {scale}, got {options.patch}")
    pixel_count = sum(crop.region.rows * crop.region.columns for crop in crops)
    stride = options.stride or math.ceil((pixel_count / MAX_PATCH_COUNT) ** 0.5)
    nodata_tables = [_compute_nodata_table(crop.values) for crop in crops]
    paper_size = max(64 // scale, 16) * scale
    for size in [options.patch] if options.patch else range(paper_size, 2 * scale - 1, -scale):
        grids = [_find_patch_origins(table, size, stride) for table in nodata_tables]
        if all(len(grid) for grid in grids):
            return size, np.concatenate([np.insert(grid, 0, index, axis=1) for index, grid in enumerate(grids)])
    crop = next(crop for crop, grid in zip(crops, grids, strict=True) if not len(grid))
    raise InputError(
        f"{crop.file}: no {size} x {size} patch with at most {MAX_NODATA_FRACTION:.0%} nodata fits in the "
        f"{crop.region.rows} x {crop.region.columns} training region; lower data.patch, or exclude the file"
    )


def _compute_nodata_table(values: np.ndarray) -> np.ndarray:
    """Return the summed-area table (H + 1, W + 1) of each pixel's nodata fraction, ignoring all-nodata bands."""
    height, width, band_count = values.shape
    nodata = np.isnan(values)
    empty_band_count = nodata.all((0, 1)).sum()
    if empty_band_count < band_count:
        fraction = (nodata.sum(2) - empty_band_count) / (band_count - empty_band_count)
    else:
        fraction = np.ones((height, width))
    return np.pad(fraction.cumsum(0).cumsum(1), (1, 0))


def _find_patch_origins(nodata_table: np.ndarray, size: int, stride: int) -> np.ndarray:
    """Return the top-left corners (N, 2) of the usable patches. The grid's last row and column touch the edges."""
    max_top = nodata_table.shape[0] - 1 - size
    max_left = nodata_table.shape[1] - 1 - size
    if max_top < 0 or max_left < 0:
        return np.empty((0, 2), int)
    tops = np.union1d(np.arange(0, max_top + 1, stride), [max_top])
    lefts = np.union1d(np.arange(0, max_left + 1, stride), [max_left])
    strip_sums = nodata_table[tops + size] - nodata_table[tops]
    patch_sums = strip_sums[:, lefts + size] - strip_sums[:, lefts]
    row_indices, column_indices = np.nonzero(patch_sums <= MAX_NODATA_FRACTION * size**2)
    return np.stack([tops[row_indices], lefts[column_indices]], 1)
