"""A directory with one image per band, as in the CAVE dataset."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np

from hsrblocks.data.band_axis import get_bands_last_axes
from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import BAND_IMAGE_DRIVER_BY_SUFFIX, CubeSelector, gdal
from hsrblocks.errors import InputError

NUMBER_PATTERN = re.compile(r"\d+(?:\.\d+)?")
MAX_LISTED_SEQUENCES = 5

logger = logging.getLogger(__name__)


@contextmanager
def open_file(path: Path, selector: CubeSelector) -> Iterator[Cube]:
    selector.check_unset("a directory of images")
    images = {file.stem: (file, BAND_IMAGE_DRIVER_BY_SUFFIX[file.suffix.lower()]) for file in _find_band_files(path)}
    stack, fields = gdal.open_image_stack(images)
    yield Cube(cast(np.ndarray, stack.permute(get_bands_last_axes(0))), band_names=tuple(images), **fields)


def _find_band_files(directory: Path) -> list[Path]:
    """Return the only sequence of images whose names differ just in their numbers, in numeric order."""
    entries = [entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    images = [entry for entry in entries if entry.suffix.lower() in BAND_IMAGE_DRIVER_BY_SUFFIX]
    subdirectories = [entry for entry in entries if entry.is_dir() and not entry.is_symlink()]
    if not images and len(subdirectories) == 1:  # an archive that was extracted into its own directory
        return _find_band_files(subdirectories[0])

    images_by_pattern = defaultdict(list)
    for image in images:
        images_by_pattern[NUMBER_PATTERN.sub("#", image.name.lower())].append(image)
    patterns = sorted(pattern for pattern, files in images_by_pattern.items() if len(files) > 1)
    if len(patterns) != 1:
        actual = f"several: {', '.join(patterns[:MAX_LISTED_SEQUENCES])}" if patterns else "none"
        raise InputError(f"expected one numbered sequence of images, such as band_01.png, found {actual}")

    band_files = images_by_pattern[patterns[0]]
    if ignored_names := sorted(image.name for image in set(images) - set(band_files)):
        logger.warning("%s: ignored images outside the band sequence: %s", directory, ", ".join(ignored_names))
    return sorted(band_files, key=lambda file: [float(number) for number in NUMBER_PATTERN.findall(file.stem)])
