"""File format backends. Each format is a module that is imported on first use.

A readable format defines:

- `open_file(path, selector)`: a context manager that yields a `Cube` with lazy data.

A writable format also defines:

- `create_file(*paths, template, storage)`: a context manager that yields a `TileWriter`.
- `compute_required_bytes(path, template, storage)`: returns the disk space that the write needs, or raises an
  `InputError` if the format cannot store the cube.
- `UNSUPPORTED_FIELDS`: the fields of `Cube` that are dropped with a warning.
- `STORES_ENVI_ENTRIES`, optional: if it is not set, `Cube.envi_entries` is dropped too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from hsrblocks.data.formats.envi import paths as envi_paths
from hsrblocks.errors import InputError, make_unknown_name_error

# write_tile(top, left, tile), called in row-major order with tiles of shape (rows, columns, bands).
TileWriter = Callable[[int, int, np.ndarray], None]

# Module name by suffix. A file with any other suffix is read as ENVI.
WRITABLE_FORMATS = {".tif": "geotiff", ".tiff": "geotiff", ".mat": "matlab", ".npy": "npy", ".npz": "npz"}
READABLE_FORMATS = WRITABLE_FORMATS | dict.fromkeys([".h5", ".hdf5", ".he5", ".hdf", ".nc", ".nc4"], "hdf5")
ENVI_FORMAT = "envi.dataset"
DIRECTORY_FORMAT = "directory"

BAND_IMAGE_DRIVER_BY_SUFFIX = {
    ".png": "PNG",
    ".tif": "GTiff",
    ".tiff": "GTiff",
    ".bmp": "BMP",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".pgm": "PNM",
    ".jp2": "JP2OpenJPEG",
}
CHUNK_SIZE = 256
STORAGE_CHOICES = {"interleave": ("bsq", "bil", "bip"), "byte_order": ("little", "big"), "mat_version": ("5", "7.3")}


class CubeSelector(NamedTuple):
    """The arguments of `read_cube` that locate the cube in a file."""

    variable: str | None = None
    band_axis: int | None = None
    in_memory: bool = False  # whether the whole cube will be read, so that a reader can reject a large one early

    def check_unset(self, format_description: str) -> None:
        """Raise an `InputError` if either argument is set. For formats with one cube and a fixed band axis."""
        if self.variable is not None or self.band_axis is not None:
            raise InputError(
                f"{format_description} contains one cube with a fixed band axis; "
                "omit variable and band_axis (CLI: --variable, --band-axis)"
            )

    def check_variable_unset(self, format_description: str) -> None:
        """Raise an `InputError` if `variable` is set. For formats with one array."""
        if self.variable is not None:
            raise InputError(f"{format_description} contains one array; omit variable (CLI: --variable)")


@dataclass(frozen=True)
class StorageOptions:
    """Format-specific output options. `write_cube` documents them."""

    interleave: str | None = None
    byte_order: str | None = None
    mat_version: str | None = None
    chunk_side: int = CHUNK_SIZE

    def __post_init__(self) -> None:
        for name, choices in STORAGE_CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise make_unknown_name_error(name, value, choices)
        if self.chunk_side <= 0 or self.chunk_side % 16:
            raise InputError(f"expected chunk_side to be a positive multiple of 16, got {self.chunk_side}")


def import_reader(path: Path) -> ModuleType:
    """Import the format module that reads `path`."""
    return import_module(f"{__name__}.{_get_input_format(path)}")


def import_writer(path: Path) -> ModuleType:
    """Import the format module that writes `path`."""
    return import_module(f"{__name__}.{_get_output_format(path)}")


def list_input_files(path: Path) -> list[Path]:
    """Return every file that belongs to the cube at `path`."""
    input_format = _get_input_format(path)
    if input_format == ENVI_FORMAT:
        return list(envi_paths.find_input_paths(path))
    if input_format == DIRECTORY_FORMAT:
        return list(path.rglob("*"))
    return [path]


def list_output_files(path: Path) -> list[Path]:
    """Return the files that writing a cube to `path` creates: the data file, then the header if there is one."""
    return list(envi_paths.get_output_paths(path)) if _get_output_format(path) == ENVI_FORMAT else [path]


def _get_input_format(path: Path) -> str:
    if not path.exists():
        raise InputError("no such file or directory")
    return DIRECTORY_FORMAT if path.is_dir() else READABLE_FORMATS.get(path.suffix.lower(), ENVI_FORMAT)


def _get_output_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in (*WRITABLE_FORMATS, *envi_paths.SUFFIXES):
        raise InputError(f"cannot write {suffix} files; expected the suffix .tif, .hdr (ENVI), .mat, .npy or .npz")
    return WRITABLE_FORMATS.get(suffix, ENVI_FORMAT)
