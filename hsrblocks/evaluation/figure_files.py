"""The paths of evaluation figures, and the checks that keep them from replacing other files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from hsrblocks.errors import InputError
from hsrblocks.paths import check_output_path

FIGURE_METADATA = {"Software": "hsrblocks"}  # a PNG text chunk that marks a figure as replaceable
_OTHER_DIRECTORY_HINT = "choose another figure_directory (CLI: --figures)"


class FigurePaths(NamedTuple):
    """The figures of one scene at one scale. Each field name is the end of its file's stem."""

    maps: Path
    bands: Path
    spectra: Path


def make_figure_paths(directory: Path, label: str, scale: int) -> FigurePaths:
    """Return the paths in `directory` for the scene `label`."""
    return FigurePaths(*(directory / f"{label.replace('/', '_')}_x{scale}_{kind}.png" for kind in FigurePaths._fields))


def check_figure_paths(directory: Path, label_by_cube: Mapping[Path, str], scales: Sequence[int]) -> None:
    """Raise an `InputError` if a figure would modify a cube, or replace anything but a figure of an earlier call."""
    cube_by_name: dict[str, Path] = {}
    for cube_path, label in label_by_cube.items():
        if directory.resolve().is_relative_to(cube_path.resolve()):
            raise InputError(f"{directory} is part of the cube {cube_path}; {_OTHER_DIRECTORY_HINT}")
        for path in (path for scale in scales for path in make_figure_paths(directory, label, scale)):
            other_cube_path = cube_by_name.setdefault(path.name, cube_path)
            if other_cube_path != cube_path:
                raise InputError(f"{other_cube_path} and {cube_path} would both be drawn to {path}; rename one")
            check_output_path(path)
            if os.path.lexists(path) and not _is_figure(path):
                raise InputError(f"{path} exists and is not an hsrblocks figure; delete it, or {_OTHER_DIRECTORY_HINT}")


def _is_figure(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return FIGURE_METADATA.items() <= image.info.items()
    except (OSError, Image.DecompressionBombError):
        return False
