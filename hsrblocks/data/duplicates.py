"""Detection of cubes that show the same scene.

`find_copies` compares whole cubes, and tolerates resampling, noise and a gain. `find_overlaps` finds identical pixels
at any offset. Both tolerate flips and 90-degree rotations.
"""

import base64
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F

SAMPLED_BAND_COUNT = 8
THUMBNAIL_SIZE = 16
# Distinct scenes from one camera have equal sizes and can look alike, whereas resampling lowers the correlation.
MIN_SAME_SIZE_CORRELATION = 0.95
MIN_RESAMPLED_CORRELATION = 0.75
MIN_PAIRED_NAME_CORRELATION = 0.2  # a resampled copy of a few pixels is recognized by its name as well
PAIR_MARKER_PATTERN = re.compile(r"[\W_]|hr|lr|gt|lq|x\d+")
MIN_RESAMPLING_FACTOR = 1.4
MAX_ASPECT_RATIO_MISMATCH = 1.1

WINDOW_SIZE = 5
MAX_WINDOW_COUNT = 2**21  # a larger dataset is subsampled by hash value, which selects the same windows in each copy
MIN_SHARED_WINDOW_COUNT = 4
MIN_SHARED_WINDOW_FRACTION = 0.01
SKETCH_HASH_COUNT = 256
MIN_SHARED_SKETCH_HASH_COUNT = 2
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Thumbnail(NamedTuple):
    """A grayscale `image` of `THUMBNAIL_SIZE` x `THUMBNAIL_SIZE` pixels, with the path and size (H, W) of its cube."""

    path: Path
    image: np.ndarray
    size: tuple[int, ...]


def sample_bands(values: np.ndarray) -> np.ndarray:
    """Return a view of `values` (H, W, C) with at most `SAMPLED_BAND_COUNT` evenly spaced bands."""
    step = math.ceil(values.shape[2] / SAMPLED_BAND_COUNT)
    return values[..., step // 2 :: step]


def make_thumbnail(path: Path, values: np.ndarray) -> Thumbnail:
    """Create the thumbnail of the cube at `path` from its float32 `values` (H, W, C), with NaN at nodata."""
    bands = torch.tensor(sample_bands(values))
    # Nodata is set to the band's mean, so that a border that two scenes have in common is not compared.
    image = (bands - bands.nanmean((0, 1))).nan_to_num_().mean(2)
    resized = F.interpolate(image[None, None], THUMBNAIL_SIZE, mode="bilinear", antialias=True)
    return Thumbnail(path, resized[0, 0].double().numpy(), values.shape[:2])


def find_copies(thumbnails: Sequence[Thumbnail]) -> Iterator[tuple[Path, Path]]:
    """Yield the paths of each pair of cubes that are copies of one scene, possibly resampled."""
    if len(thumbnails) < 2:
        return
    images = np.stack([thumbnail.image for thumbnail in thumbnails])
    features = _compute_edge_features(images)
    log_sizes = np.log([sorted(thumbnail.size) for thumbnail in thumbnails])
    names = np.array([PAIR_MARKER_PATTERN.sub("", thumbnail.path.stem.lower()) for thumbnail in thumbnails])
    for index, image in enumerate(images):
        orientations = np.stack([np.rot90(flipped, count) for flipped in (image, image.T) for count in range(4)])
        correlations = features[:index] @ _compute_edge_features(orientations).T
        short_ratios, long_ratios = (log_sizes[:index] - log_sizes[index]).T
        has_same_aspect_ratio = np.abs(short_ratios - long_ratios) < math.log(MAX_ASPECT_RATIO_MISMATCH)
        is_resampled = has_same_aspect_ratio & (np.abs(long_ratios) > math.log(MIN_RESAMPLING_FACTOR))
        thresholds = np.where(is_resampled, MIN_RESAMPLED_CORRELATION, MIN_SAME_SIZE_CORRELATION)
        has_paired_name = is_resampled & (names[:index] == names[index])
        is_copy = correlations.max(1) >= thresholds
        is_copy |= has_paired_name & (correlations[:, 0] >= MIN_PAIRED_NAME_CORRELATION)
        for other_index in np.flatnonzero(is_copy).tolist():
            yield thumbnails[other_index].path, thumbnails[index].path


def find_overlaps(cubes: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs (i, j), with i < j, of the float32 `cubes` (H, W, C) that have a region in common."""
    distinctive_hashes, window_counts = _sample_window_hashes(cubes)
    _, hash_indices = np.unique(np.concatenate(distinctive_hashes), return_inverse=True)
    if not len(hash_indices):
        return
    row_offsets = np.cumsum([0, *map(len, distinctive_hashes)])
    incidence = scipy.sparse.csr_array((np.ones(len(hash_indices), np.int32), hash_indices, row_offsets))
    shared = scipy.sparse.triu(incidence @ incidence.T, 1)
    for first, second, shared_count in zip(shared.row, shared.col, shared.data, strict=True):
        window_count = min(window_counts[first], window_counts[second])
        if shared_count >= max(MIN_SHARED_WINDOW_COUNT, MIN_SHARED_WINDOW_FRACTION * window_count):
            yield int(first), int(second)


def make_sketch(cubes: Sequence[np.ndarray]) -> str:
    """Return the smallest window hashes of the float32 `cubes` (H, W, C) in base64: a MinHash sketch of the pixels."""
    distinctive_hashes, _ = _sample_window_hashes(cubes)
    smallest_hashes = np.unique(np.concatenate(distinctive_hashes))[:SKETCH_HASH_COUNT]
    return base64.b64encode(smallest_hashes.astype("<u8").tobytes()).decode()


def overlaps_sketch(cube: np.ndarray, sketch: str) -> bool:
    """Return whether the float32 `cube` (H, W, C) has a region in common with the cubes of a `make_sketch` result."""
    (hashes,), _ = _sample_window_hashes([cube])
    return bool(np.isin(np.frombuffer(base64.b64decode(sketch), "<u8"), hashes).sum() >= MIN_SHARED_SKETCH_HASH_COUNT)


def _sample_window_hashes(cubes: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[int]]:
    """Return for each cube the sampled window hashes that occur once in it, and the number of sampled windows."""
    stride = math.ceil(sum(cube.shape[0] * cube.shape[1] for cube in cubes) / MAX_WINDOW_COUNT)
    distinctive_hashes = []
    window_counts = []
    for cube in cubes:
        hashes = _hash_windows(cube)
        hashes, counts = np.unique(hashes[hashes <= np.iinfo(np.uint64).max // stride], return_counts=True)
        distinctive_hashes.append(hashes[counts == 1])  # uniform regions recur in unrelated scenes
        window_counts.append(counts.sum())
    return distinctive_hashes, window_counts


def _compute_edge_features(images: np.ndarray) -> np.ndarray:
    """Return the gradients of `images` (N, H, W) as unit vectors, whose dot product is their correlation.

    The median gradient is removed and the rest is compressed, so that one ramp or strong edge cannot dominate.
    """
    gradients = np.stack(np.gradient(images, axis=(1, 2)), 1)
    gradients -= np.median(gradients, (2, 3), keepdims=True)
    features = (np.sign(gradients) * np.sqrt(np.abs(gradients))).reshape(len(images), -1)
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    return (features / np.where(norms > 0, norms, 1)).astype(np.float32)


def _hash_windows(values: np.ndarray) -> np.ndarray:
    """Return a hash of each `WINDOW_SIZE` x `WINDOW_SIZE` window that does not depend on the order of its pixels.

    Checkpoints store these hashes, so the function must not change.
    """
    pixel_hashes = np.zeros(values.shape[:2], np.uint64)
    for band in np.moveaxis(np.ascontiguousarray(sample_bands(values)).view(np.uint32), 2, 0):
        pixel_hashes += band
        pixel_hashes *= _HASH_MULTIPLIER
        pixel_hashes ^= pixel_hashes >> np.uint64(32)
    table = np.pad(pixel_hashes.cumsum(0).cumsum(1), (1, 0))  # summed-area table, modulo 2**64
    strip_sums = table[WINDOW_SIZE:] - table[:-WINDOW_SIZE]
    return (strip_sums[:, WINDOW_SIZE:] - strip_sums[:, :-WINDOW_SIZE]).ravel()
