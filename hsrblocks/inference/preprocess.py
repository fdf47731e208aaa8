"""Stage 2: fill the nodata pixels of a scene, and remove its hot pixels and noisy bands.

Hot pixels and noisy bands are sensor faults that the metadata does not flag. Left in the model's input, they would
degrade its prediction for the other pixels and bands.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsrblocks.data.cube import Cube
from hsrblocks.data.nodata import LOCAL_FILL_BLOCK_PIXELS, LOCAL_FILL_MARGIN_PIXELS, fill_nodata
from hsrblocks.inference.tiling import Region, to_hwc, to_nchw

# The scene is analyzed in cells whose size depends only on its shape.
MAX_VALUES_PER_CELL = 2**21
MIN_CELL_SIZE_PIXELS = 32
MAX_CELL_SIZE_PIXELS = 128
MIN_DETECTION_PIXELS = 64  # smaller scenes are not searched for faults

# Hot pixels. A band's inlier range excludes TAIL_FRACTION of a sample of its pixels at each end.
RANGE_SAMPLE_PIXELS = 512
TAIL_FRACTION = 0.02
OUTLIER_THRESHOLD = 2.0  # distance from the inlier range, in multiples of its width
MULTIBAND_OUTLIER_THRESHOLD = 8.0  # applies if an adjacent band is also an outlier, as for a small bright object
MIN_NEIGHBOR_RATIO = 0.05  # the PSF spreads at least this fraction of a real point source into adjacent pixels
NEIGHBOR_OFFSETS = [(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column]

# Noisy bands. The autocorrelation is spatial, at a lag of one pixel.
MIN_MEDIAN_AUTOCORRELATION = 0.3  # below this, a cell has too little spatial structure to compare bands against
MIN_AUTOCORRELATION_RATIO = 0.25  # of a clean band, relative to the median over bands
MIN_BAND_CORRELATION = 0.5  # between two bands that contain the same structure


class PreprocessedTile(NamedTuple):
    """The result of `Preprocessor.read_tile`. The arrays have shape (H, W, bands).

    Attributes:
        region: The extent of the tile in the scene.
        cube: The input values.
        valid: The result of `cube.valid()`.
        filled: The values in float32, with nodata filled.
        filtered: The model's input: `filled` without hot pixels and noisy bands.
    """

    region: Region
    cube: Cube
    valid: np.ndarray
    filled: Tensor
    filtered: Tensor

    def crop(self, region: Region) -> "PreprocessedTile":
        """Return a view of `region`, which is in scene coordinates."""
        index = region.get_slices(self.region)
        return PreprocessedTile(
            region, self.cube.window(*index), self.valid[index], self.filled[index], self.filtered[index]
        )


class Preprocessor:
    """Analyzes a whole scene once, so that the model's input at a pixel does not depend on the tile that reads it.

    Args:
        cube: The LR scene (H, W, bands), which may be lazy.
        device: The device of the returned tensors.
        band_agnostic: Whether the model accepts any set of bands. If so, bad and noisy bands are set to zero. A
            fixed-band model receives them, because it was trained on all bands.
        detect_faults: Whether to search for hot pixels and noisy bands.

    Attributes:
        predicted_bands: False for the constant, all-nodata and bad bands, which are copied from the input.
        noisy_bands: True for the bands that are noisy in most of the scene.
        hot_indices: The (row, column, band) of each hot value (N, 3), sorted by row.
    """

    def __init__(self, cube: Cube, device: torch.device, *, band_agnostic: bool, detect_faults: bool) -> None:
        height, width, band_count = cube.data.shape
        self.cube = cube
        self.device = device
        self.scene = Region(0, 0, height, width)
        good_bands = np.ones(band_count, bool) if cube.good_bands is None else cube.good_bands
        self.input_bands = good_bands if band_agnostic else np.ones(band_count, bool)

        minimums = np.full(band_count, np.inf)
        maximums = np.full(band_count, -np.inf)
        sums = np.zeros(band_count)
        valid_counts = np.zeros(band_count)
        noisy_counts = np.zeros(band_count)
        hot_indices = [np.empty((0, 3), int)]
        for cell in _split_into_cells(height, width, band_count):
            region = cell.expand(1, self.scene)  # a hot pixel is compared with its neighbors
            _, values, valid = self._read_values(region)
            mask = valid & self.input_bands
            index = cell.get_slices(region)
            where = True if mask.all() else mask[index]  # NumPy is faster without a mask
            minimums = np.minimum(minimums, values[index].min((0, 1), initial=np.inf, where=where))
            maximums = np.maximum(maximums, values[index].max((0, 1), initial=-np.inf, where=where))
            sums += values[index].sum((0, 1), dtype=float, where=where)
            cell_counts = mask[index].sum((0, 1))
            valid_counts += cell_counts
            if detect_faults and mask.any():
                indices, is_noisy = self._detect_faults(values, mask, band_agnostic)
                indices[:, :2] += region.top, region.left
                hot_indices.append(indices[cell.contains(indices[:, 0], indices[:, 1])])
                noisy_counts += is_noisy * cell_counts

        self.input_bands = valid_counts > 0
        self.predicted_bands = good_bands & (maximums > minimums)
        self.noisy_bands = noisy_counts > valid_counts / 2
        self.band_means = torch.from_numpy(sums / valid_counts.clip(min=1)).float().to(device)
        unsorted_indices = np.concatenate(hot_indices)
        self.hot_indices = np.asfortranarray(unsorted_indices[unsorted_indices[:, 0].argsort()])

    def read_tile(self, region: Region) -> PreprocessedTile:
        """Read `region` and convert it to the model's input."""
        cube, values, valid = self._read_values(region)
        if (valid | ~self.input_bands).all() and not len(self._get_hot_indices(region)):
            values[..., ~self.input_bands] = 0
            filled = torch.from_numpy(values).to(self.device)
            return PreprocessedTile(region, cube, valid, filled, self._remove_noisy_bands(filled))

        context = region.expand(LOCAL_FILL_MARGIN_PIXELS, self.scene, LOCAL_FILL_BLOCK_PIXELS)
        if context != region:
            cube, values, valid = self._read_values(context)
        mask = valid & self.input_bands
        filled = filtered = self._fill_masked_values(values, mask)
        if len(hot_indices := self._get_hot_indices(context)):
            mask[tuple(hot_indices.T)] = False
            filtered = self._fill_masked_values(values, mask)
        return PreprocessedTile(context, cube, valid, filled, self._remove_noisy_bands(filtered)).crop(region)

    def _read_values(self, region: Region) -> tuple[Cube, np.ndarray, np.ndarray]:
        """Return the window `region`, a float32 copy of its data, and its mask of valid values."""
        cube = self.cube.window(*region.get_slices(self.scene))
        with np.errstate(over="ignore", invalid="ignore"):
            return cube, cube.data.astype(np.float32, order="C"), cube.valid()

    def _detect_faults(self, values: np.ndarray, mask: np.ndarray, find_noisy: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices (N, 3) of the hot values of one cell, and its mask (bands,) of noisy bands."""
        image = torch.from_numpy(values).to(self.device)
        valid = None if mask.all() else torch.from_numpy(mask).to(self.device)
        indices = detect_hot_pixels(image, valid)
        if not find_noisy:
            return indices.cpu().numpy(), np.zeros(values.shape[2], bool)
        if len(indices):
            valid = torch.tensor(mask, device=self.device)
            valid[tuple(indices.T)] = False
        return indices.cpu().numpy(), detect_noisy_bands(_fill_with_band_means(image, valid)).cpu().numpy()

    def _get_hot_indices(self, region: Region) -> np.ndarray:
        """Return the indices (N, 3) of the hot values in `region`, relative to its origin."""
        start, stop = self.hot_indices[:, 0].searchsorted([region.top, region.bottom])
        indices = self.hot_indices[start:stop]
        return indices[region.contains(indices[:, 0], indices[:, 1])] - (region.top, region.left, 0)

    def _fill_masked_values(self, values: np.ndarray, mask: np.ndarray) -> Tensor:
        """Move `values` (H, W, bands) to the device, and interpolate the entries where `mask` is false."""
        image = torch.from_numpy(values).to(self.device)
        if mask.all():
            return image
        return to_hwc(fill_nodata(to_nchw(image), to_nchw(torch.from_numpy(mask).to(self.device)), self.band_means))

    def _remove_noisy_bands(self, image: Tensor) -> Tensor:
        if not self.noisy_bands.any():
            return image
        return image.masked_fill(torch.from_numpy(self.noisy_bands).to(self.device), 0)


def detect_hot_pixels(image: Tensor, valid: Tensor | None = None) -> Tensor:
    """Find the extreme outliers in `image` (H, W, bands) that are spatially isolated, singly or in pairs.

    Args:
        image: The values to search.
        valid: A mask of the same shape that is false at nodata values, or None if there are none.

    Returns:
        Indices (N, 3), with one (row, column, band) per hot value.
    """
    height, width, band_count = image.shape
    image = _fill_with_band_means(image, valid)
    spectra = image.flatten(0, 1) if valid is None else image[valid.any(2)]
    if len(spectra) < MIN_DETECTION_PIXELS:
        return image.new_empty((0, 3), dtype=torch.long)

    sample_stride = math.ceil(len(spectra) / RANGE_SAMPLE_PIXELS) | 1
    sample = spectra[::sample_stride].T.contiguous()
    tail_rank = math.ceil(TAIL_FRACTION * sample.shape[1]) + 1
    lower_bound = sample.topk(tail_rank, largest=False).values[:, -1]
    upper_bound = sample.topk(tail_rank, largest=True).values[:, -1]
    center = lower_bound / 2 + upper_bound / 2
    radius = upper_bound / 2 - lower_bound / 2
    distance = (image - center).abs_().sub_(radius)  # from the inlier range; negative inside it

    candidates = (distance > 2 * OUTLIER_THRESHOLD * radius).nonzero()
    rows, columns, bands = candidates.T[..., None]  # each (N, 1)
    candidate_distance = distance[rows, columns, bands]

    row_offsets, column_offsets = torch.tensor(NEIGHBOR_OFFSETS, device=image.device).T
    neighbor_rows = rows + row_offsets
    neighbor_columns = columns + column_offsets
    in_bounds = (neighbor_rows >= 0) & (neighbor_rows < height) & (neighbor_columns >= 0) & (neighbor_columns < width)
    neighbor_distance = distance[neighbor_rows.where(in_bounds, 0), neighbor_columns.where(in_bounds, 0), bands]
    # Use the second largest neighbor, so that a pair of hot pixels counts as isolated.
    second_neighbor_distance = neighbor_distance.where(in_bounds, -torch.inf).topk(2).values[:, 1:]
    is_isolated = second_neighbor_distance < MIN_NEIGHBOR_RATIO * candidate_distance

    adjacent_bands = torch.cat([bands - 1, bands + 1], 1).clamp(0, band_count - 1)
    is_adjacent_outlier = distance[rows, columns, adjacent_bands] > OUTLIER_THRESHOLD * radius[adjacent_bands]
    is_multiband = (is_adjacent_outlier & (adjacent_bands != bands)).any(1, keepdim=True)
    exceeds_multiband_threshold = candidate_distance > 2 * MULTIBAND_OUTLIER_THRESHOLD * radius[bands]

    is_hot = is_isolated & (~is_multiband | exceeds_multiband_threshold)
    if valid is not None:  # the inlier range of a band that is mostly filled is too narrow
        is_hot &= valid[rows, columns, bands] & (2 * valid.sum((0, 1)) > len(spectra))[bands]
    return candidates[is_hot.squeeze(1)]


def detect_noisy_bands(image: Tensor) -> Tensor:
    """Find the bands of `image` (H, W, bands) that contain only noise or stripes, while other bands have structure.

    Returns:
        A boolean mask (bands,).
    """
    is_noisy = torch.zeros(image.shape[2], dtype=torch.bool, device=image.device)
    if min(image.shape[:2]) ** 2 < MIN_DETECTION_PIXELS:
        return is_noisy
    centered = image - image.mean((0, 1))
    variance = centered.square().mean((0, 1))
    for lines in (centered, centered.transpose(0, 1)):
        autocorrelation = (lines[1:] * lines[:-1]).mean((0, 1)) / variance  # NaN for a constant band
        median = autocorrelation.nanmedian()
        is_noisy |= (median > MIN_MEDIAN_AUTOCORRELATION) & (autocorrelation < MIN_AUTOCORRELATION_RATIO * median)
    if is_noisy.any():  # high-frequency texture also has low autocorrelation, but it correlates with clean bands
        standardized = (centered / variance.sqrt()).flatten(0, 1).nan_to_num()
        products = standardized[:, is_noisy].T @ standardized.where(~is_noisy, 0)
        max_correlation = products.abs().amax(1) / len(standardized)
        is_noisy[is_noisy.clone()] = max_correlation < MIN_BAND_CORRELATION
    return is_noisy


def _fill_with_band_means(image: Tensor, valid: Tensor | None) -> Tensor:
    """Replace the values of `image` (H, W, bands) where `valid` is false by the mean of the others in their band."""
    if valid is None:
        return image
    return image.where(valid, image.where(valid, 0).sum((0, 1)) / valid.sum((0, 1)).clamp(min=1))


def _split_into_cells(height: int, width: int, band_count: int) -> list[Region]:
    """Partition a scene into cells of nearly equal size."""
    max_size = min(max(math.sqrt(MAX_VALUES_PER_CELL / band_count), MIN_CELL_SIZE_PIXELS), MAX_CELL_SIZE_PIXELS)
    row_edges, column_edges = (
        np.linspace(0, length, math.ceil(length / max_size) + 1).round().astype(int).tolist()
        for length in (height, width)
    )
    return Region.from_edges(row_edges, column_edges)
