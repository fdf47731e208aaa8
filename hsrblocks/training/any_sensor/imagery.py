"""Collections of real images that add spatial variety to pretraining. Each is an .npz file with one array per image."""

import zipfile
import zlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from hsrblocks.errors import InputError

ImageryKind = Literal["aerial", "multispectral", "hyperspectral", "photograph"]
MIN_BAND_COUNT = 3


class ImageCollection(NamedTuple):
    """The images (H, W, C) of one file, by array name."""

    kind: ImageryKind
    file: str
    training: dict[str, np.ndarray]
    validation: dict[str, np.ndarray]

    def describe(self) -> dict[str, Any]:
        checksum = 0
        for image in [*self.training.values(), *self.validation.values()]:
            checksum = zlib.crc32(np.ascontiguousarray(image).data, checksum)
        return {"file": self.file, "training": len(self.training), "validation": [*self.validation], "crc32": checksum}


def read_collection(path: Path, kind: ImageryKind, validation_patterns: Sequence[str]) -> ImageCollection:
    """Read the images in `path`, and hold out those whose names match one of `validation_patterns`."""
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        raise InputError(f"data.imagery: expected an .npz file with one array per image, got {path}")
    collection = ImageCollection(kind, path.name, training={}, validation={})
    with np.load(path) as archive:
        for name, image in archive.items():
            if image.ndim != 3 or image.shape[2] < MIN_BAND_COUNT or not np.isfinite(image).all() or image.max() <= 0:
                raise InputError(
                    f"{path}: {name}: expected rows x columns x bands with at least {MIN_BAND_COUNT} bands, finite "
                    f"values and a positive maximum, got an array of shape {image.shape}"
                )
            is_held_out = any(fnmatchcase(name, pattern) for pattern in validation_patterns)
            (collection.validation if is_held_out else collection.training)[name] = image
    return collection
