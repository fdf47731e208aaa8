"""Selection of held-out regions, so that a model is not scored on its training or validation pixels."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import AliasPath, BaseModel, Field, ValidationError

from hsrblocks.data.scenes import PAPER_SCENES, Region
from hsrblocks.data.splits import ReadOptions, SceneCrop
from hsrblocks.errors import InputError
from hsrblocks.networks import Network


class CropRecord(BaseModel):
    """The record of one `SceneCrop` in a checkpoint's provenance."""

    file: str
    shape: tuple[int, ...]
    region: Region
    crc32: int


class TrainingData(BaseModel):
    """The `data` entry of a checkpoint's provenance, which lists the crops of each split, with the recipe's nodata."""

    band_step: int = 1
    training: list[CropRecord]
    validation: list[CropRecord]
    test: list[CropRecord] = []
    nodata: float | None = Field(None, validation_alias=AliasPath("recipe", "data", "nodata"))


@dataclass
class TrainingMatch:
    """The regions of one file that models were trained or validated on, those runs' test regions, and their nodata."""

    used_regions: list[Region] = field(default_factory=list)
    test_regions: list[Region] = field(default_factory=list)
    nodata: float | None = None


def iterate_training_data(provenance: Mapping[str, Any]) -> Iterator[TrainingData]:
    """Yield the training data of a model, and then that of each checkpoint that it was fine-tuned or distilled from."""
    data = provenance.get("data")
    if isinstance(data, Mapping):
        with suppress(ValidationError):
            yield TrainingData.model_validate({**data, "recipe": provenance.get("recipe")})
    for key in ("start", "teacher"):
        if isinstance(ancestor := provenance.get(key), Mapping):
            yield from iterate_training_data(ancestor)


def match_training_data(
    path: Path, shape: tuple[int, ...], read_options: ReadOptions, models: Sequence[Network]
) -> TrainingMatch:
    """Find the regions of the cube at `path`, of shape `shape`, in the training data of `models`.

    Files are identified by a checksum of their pixels, so renaming a file has no effect.
    """

    @functools.cache
    def compute_checksums(region: Region, band_step: int, nodata: float | None) -> set[int]:
        try:
            (crop,) = read_options.model_copy(update={"band_step": band_step, "nodata": nodata}).read(path, [region])
        except InputError:
            if nodata is not None:
                raise
            return compute_checksums(region, band_step, math.inf)  # the fill value is ambiguous; inf skips detection
        checksums = {crop.compute_checksum()}
        if nodata is None and np.isnan(crop.values).any():  # an older checkpoint's checksum includes undeclared fill
            checksums |= compute_checksums(region, band_step, math.inf)
        return checksums

    def find_matching_regions(records: Sequence[CropRecord], data: TrainingData) -> list[Region]:
        return [
            record.region
            for record in records
            if record.shape == shape
            and any(
                record.crc32 in compute_checksums(record.region, data.band_step, nodata)
                for nodata in (data.nodata, read_options.nodata)
            )
        ]

    match = TrainingMatch()
    for model in models:
        for data in iterate_training_data(model.provenance):
            if regions := find_matching_regions(data.training + data.validation, data):
                match.used_regions += regions
                match.test_regions += find_matching_regions(data.test, data)
                if match.nodata is None:
                    match.nodata = data.nodata
    return match


def read_held_out_crops(path: Path, read_options: ReadOptions, models: Sequence[Network]) -> list[SceneCrop]:
    """Read the regions of `path` that none of `models` was trained or validated on.

    If a model was trained on the file, `read_options.nodata` defaults to the value of that run.

    Returns:
        The test regions if `path` is one of the paper's scenes or a model was trained on it, and otherwise the whole
        file. The list is empty if no test region is held out from every model.
    """
    paper_scene, shape = read_options.identify_scene(path)
    match = match_training_data(path, shape, read_options, models)
    if not paper_scene and not match.used_regions:
        return read_options.read(path)
    if read_options.nodata is None:
        read_options = read_options.model_copy(update={"nodata": match.nodata})

    held_out_regions: list[Region] = []
    for region in PAPER_SCENES[paper_scene].test if paper_scene else match.test_regions:
        if not any(region.overlaps(other) for other in match.used_regions + held_out_regions):
            held_out_regions.append(region)
    return read_options.read(path, held_out_regions, paper_scene) if held_out_regions else []
