"""Splitting of a dataset into disjoint training, validation and test crops."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, PositiveInt, field_validator

from hsrblocks.config.validation import Options
from hsrblocks.data.cube import Cube, check_fits_in_memory
from hsrblocks.data.duplicates import Thumbnail, find_copies, find_overlaps, make_thumbnail, sample_bands
from hsrblocks.data.nodata import compute_valid_mask, detect_fill_value
from hsrblocks.data.reading import open_cube
from hsrblocks.data.scenes import (
    PAPER_SCENES,
    Region,
    find_cubes,
    find_paper_scene,
    identify_paper_scene,
    select_cubes,
)
from hsrblocks.errors import InputError

Split = Literal["training", "validation", "test"]

MIN_FILES_FOR_FILE_SPLIT = 8  # with fewer files, a strip of each is held out instead of whole files
MIN_STRIP_PIXELS = 8


class SceneCrop(NamedTuple):
    """A rectangular region of one file, loaded into memory.

    Attributes:
        scene: Name of the scene: a key of `PAPER_SCENES`, or derived from the file name.
        file: Name of the file.
        shape: Shape (H, W, C) of the whole file.
        region: Position of the crop in the file.
        values: float32 array of shape (region.rows, region.columns, bands), with NaN at nodata.
        wavelengths: Center wavelength of each band of `values`, if known.
        path: Path of the file. It is empty for a crop that was not read from a file.
    """

    scene: str
    file: str
    shape: tuple[int, ...]
    region: Region
    values: np.ndarray
    wavelengths: np.ndarray | None
    path: Path = Path()

    def slice_axis(self, axis: int, start: int, stop: int) -> "SceneCrop":
        """Return the rows (`axis=0`) or columns (`axis=1`) from `start` to `stop`, relative to this crop."""
        if axis == 0:
            region = self.region._replace(top=self.region.top + start, rows=stop - start)
            return self._replace(region=region, values=self.values[start:stop])
        region = self.region._replace(left=self.region.left + start, columns=stop - start)
        return self._replace(region=region, values=self.values[:, start:stop])

    def compute_checksum(self) -> int:
        """Return the CRC-32 of `values`."""
        return zlib.crc32(np.ascontiguousarray(self.values).data)

    def describe(self) -> dict[str, Any]:
        """Return the JSON record that identifies this crop in `data.json` and in a checkpoint's provenance."""
        return {
            "file": self.file,
            "shape": list(self.shape),
            "region": list(self.region),
            "crc32": self.compute_checksum(),
        }


class ReadOptions(Options):
    """Options for loading crops from a file.

    Args:
        variable: Name of the array to read, as in `read_cube`.
        band_axis: Band axis of the stored array, as in `read_cube`.
        band_step: Stride along the band axis.
        nodata: Stored value that marks missing data. Defaults to the value that the file declares, or else to a
            conventional fill value that `detect_fill_value` finds.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    variable: str | None = None
    band_axis: int | None = None
    band_step: PositiveInt = 1
    nodata: Annotated[float, Field(allow_inf_nan=True)] | None = None

    @field_validator("nodata")
    @classmethod
    def _replace_nan(cls, nodata: float | None) -> float | None:
        """Replace NaN, which would make equal options compare unequal. NaN and infinity are both always nodata."""
        return math.inf if nodata is not None and math.isnan(nodata) else nodata

    def identify_scene(self, path: Path) -> tuple[str | None, tuple[int, ...]]:
        """Return the key of the file in `PAPER_SCENES` (None for any other scene), and its shape (H, W, C)."""
        with open_cube(path, variable=self.variable, band_axis=self.band_axis) as cube:
            return identify_paper_scene(path, cube.data.shape), tuple(cube.data.shape)

    def read(self, path: Path, regions: Sequence[Region] | None = None, scene: str | None = None) -> list[SceneCrop]:
        """Load crops from a file.

        Args:
            path: The cube to read.
            regions: Regions to load. Defaults to the whole cube.
            scene: Key of the scene in `PAPER_SCENES` whose shape the cube must have.

        Returns:
            One crop per region.

        Raises:
            InputError: If the file is unreadable, exceeds the memory limit or does not have the shape of `scene`.
        """
        with open_cube(path, variable=self.variable, band_axis=self.band_axis) as cube:
            shape = tuple(cube.data.shape)
            if scene and shape != (expected := PAPER_SCENES[scene]).shape:
                raise InputError(
                    f"{path}: expected shape {expected.shape} for {expected.title}, got {shape}. "
                    f"Download {expected.file} from {expected.publisher}"
                )
            if regions is None:
                check_fits_in_memory(cube.data)
                cube = replace(cube, data=cube.data[:])  # so that fill detection does not read the file again
            cube = replace(cube, nodata=self._resolve_nodata(cube, path))
            # Keep the suffix if the stem alone would be mistaken for one of the paper's scenes.
            scene_name = scene or (path.name if path.stem in PAPER_SCENES else path.stem)
            wavelengths = None if cube.wavelengths is None else cube.wavelengths[:: self.band_step]
            return [
                SceneCrop(scene_name, path.name, shape, region, self._read_region(cube, region), wavelengths, path)
                for region in regions or [Region(0, 0, *shape[:2])]
            ]

    def _resolve_nodata(self, cube: Cube, path: Path) -> float | None:
        if self.nodata is not None:
            return self.nodata
        try:
            return detect_fill_value(cube) if cube.nodata is None else cube.nodata
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def _read_region(self, cube: Cube, region: Region) -> np.ndarray:
        stored_values = cube.data[region.to_slices()][..., :: self.band_step]
        values = stored_values.astype(np.float32, order="C")
        values[~compute_valid_mask(stored_values, cube.nodata)] = np.nan
        return values


class SplitOptions(ReadOptions):
    """Options for the training, validation and test split, in addition to those of `ReadOptions`.

    Args:
        scene: One of the paper's scenes, to locate in the data paths and split as the paper does.
        files: Names of the training cubes, with or without the suffix. Defaults to all that are not held out.
        validation_files: Names of the cubes to hold out for validation.
        test_files: Names of the cubes to hold out for testing.
        validation: Fraction to hold out for validation if `validation_files` is empty.
        test: Fraction to hold out for testing if `test_files` is empty.
        allow_duplicates: Whether to accept files that show the same scene in different splits.
    """

    scene: Literal["paviau", "chikusei", "houston"] | None = None
    files: tuple[str, ...] = ()
    validation_files: tuple[str, ...] = ()
    test_files: tuple[str, ...] = ()
    validation: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    test: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    allow_duplicates: bool = False

    def split(self, paths: Sequence[Path], scale: int) -> dict[Split, list[SceneCrop]]:
        """Load the cubes at `paths` and split them.

        Args:
            paths: Cubes, or directories of cubes.
            scale: Scale factor. The width of each held-out strip is a multiple of it.

        Returns:
            The crops of each split.

        Raises:
            InputError: If the file lists are inconsistent, a cube is too small, the band counts differ, or
                two files would put one scene in different splits.
        """
        crops_by_split: dict[Split, list[SceneCrop]] = {"training": [], "validation": [], "test": []}
        for split, crop in self._iterate_crops(paths, scale):
            crops_by_split[split].append(crop)
        file_by_band_count = {crop.values.shape[2]: crop.file for crops in crops_by_split.values() for crop in crops}
        if len(file_by_band_count) > 1:
            listing = ", ".join(f"{file} has {band_count}" for band_count, file in file_by_band_count.items())
            raise InputError(f"all cubes must have the same band count, but {listing}; select a subset with data.files")
        if not self.allow_duplicates and (leak := next(_find_leaks(crops_by_split), None)):
            raise InputError(
                f"{leak}, so held-out pixels would be trained on. Pass each scene once, at its highest resolution "
                "(training generates the LR inputs), or select files with data.files and data.test_files. "
                "If they are distinct scenes, set data.allow_duplicates=true"
            )
        return crops_by_split

    def _iterate_crops(self, paths: Sequence[Path], scale: int) -> Iterator[tuple[Split, SceneCrop]]:
        cube_paths = [find_paper_scene(self.scene, paths)] if self.scene else find_cubes(paths)
        training_paths, validation_paths, test_paths = self._split_files(cube_paths)
        for path in validation_paths:
            yield "validation", self.read(path)[0]
        for path in test_paths:
            yield "test", self.read(path)[0]
        for path in training_paths:
            scene: str | None = self.scene
            if scene is None:
                scene, _ = self.identify_scene(path)
            if scene:
                regions = [PAPER_SCENES[scene].training, *PAPER_SCENES[scene].test]
                training_crop, *test_crops = self.read(path, regions, scene)
                for test_crop in test_crops:
                    yield "test", test_crop
            else:
                (training_crop,) = self.read(path)
                if self.test and not test_paths:
                    training_crop, test_crop = _split_off_strip(training_crop, self.test, scale)
                    yield "test", test_crop
            if not validation_paths:
                training_crop, validation_crop = _split_off_strip(training_crop, self.validation, scale)
                yield "validation", validation_crop
            yield "training", training_crop

    def _split_files(self, cube_paths: list[Path]) -> tuple[list[Path], list[Path], list[Path]]:
        """Return the training files, and the files that are held out whole for validation and for testing."""
        test = select_cubes(cube_paths, self.test_files, "data.test_files")
        validation = select_cubes(cube_paths, self.validation_files, "data.validation_files")
        training = select_cubes(cube_paths, self.files, "data.files")
        selected = test + validation + training
        for path in cube_paths:
            if selected.count(path) > 1:
                raise InputError(
                    f"{path.name} is in more than one of data.files, data.validation_files and data.test_files"
                )
        training = training or [path for path in cube_paths if path not in selected]
        if not training:
            raise InputError("no training data: every cube is in data.validation_files or data.test_files")
        if len(training) >= MIN_FILES_FOR_FILE_SPLIT:
            if not test:
                training, test = _split_off_files(training, self.test)
            if not validation:
                training, validation = _split_off_files(training, self.validation)
        return training, validation, test


def _find_leaks(crops_by_split: Mapping[Split, Sequence[SceneCrop]]) -> Iterator[str]:
    """Describe each pair of files that are copies in different splits, or that share a region with the test split."""
    crops_by_path: dict[Path, list[SceneCrop]] = defaultdict(list)
    splits_by_path: dict[Path, set[Split]] = defaultdict(set)
    for split, crops in crops_by_split.items():
        for crop in crops:
            crops_by_path[crop.path].append(crop)
            splits_by_path[crop.path].add(split)
    if len(crops_by_path) < 2:
        return
    for first_path, second_path in find_copies([_make_file_thumbnail(crops) for crops in crops_by_path.values()]):
        if len(splits_by_path[first_path] | splits_by_path[second_path]) > 1:
            yield f"{first_path} and {second_path} are copies of one scene"

    if test_crops := crops_by_split["test"]:
        crops = [*test_crops, *crops_by_split["training"], *crops_by_split["validation"]]
        for first, second in find_overlaps([crop.values for crop in crops]):
            if first < len(test_crops) <= second and crops[first].path != crops[second].path:
                yield f"the test region of {crops[first].path} has pixels in common with {crops[second].path}"


def _make_file_thumbnail(crops: Sequence[SceneCrop]) -> Thumbnail:
    """Create the thumbnail of a file from its crops. The pixels outside of them count as nodata."""
    height, width, _ = crops[0].shape
    values = np.full((height, width, sample_bands(crops[0].values).shape[2]), np.nan, np.float32)
    for crop in crops:
        values[crop.region.to_slices()] = sample_bands(crop.values)
    return make_thumbnail(crops[0].path, values)


def _split_off_files(paths: list[Path], fraction: float) -> tuple[list[Path], list[Path]]:
    """Return the remaining paths and the last `fraction` of `paths`, rounded up."""
    split_index = len(paths) - math.ceil(fraction * len(paths))
    return paths[:split_index], paths[split_index:]


def _split_off_strip(crop: SceneCrop, fraction: float, scale: int) -> tuple[SceneCrop, SceneCrop]:
    """Return the remainder of `crop`, and a strip at the end of its longer axis with `fraction` of the valid pixels."""
    height, width = crop.values.shape[:2]
    axis = 1 if width > height else 0
    length = crop.values.shape[axis]
    min_size = max(MIN_STRIP_PIXELS, 2 * scale)

    valid_counts_from_end = np.isfinite(crop.values).any(2).sum(1 - axis)[::-1].cumsum()
    valid_count = valid_counts_from_end[-1]
    if not valid_count:
        raise InputError(f"{crop.file} contains only nodata")
    strip_size = max(int(valid_counts_from_end.searchsorted(fraction * valid_count)) + 1, min_size)
    split_index = length - math.ceil(strip_size / scale) * scale
    if min(split_index, height, width) < min_size:
        raise InputError(
            f"{crop.file}: {crop.shape[0]} x {crop.shape[1]} pixels are too few to split at scale {scale}; "
            "hold out whole files with data.validation_files and data.test_files"
        )
    return crop.slice_axis(axis, 0, split_index), crop.slice_axis(axis, split_index, length)
