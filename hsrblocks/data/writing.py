"""Writing cubes to files, at once (`write_cube`) or tile by tile (`create_cube`)."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import StorageOptions, TileWriter, import_writer, list_output_files
from hsrblocks.data.formats.envi.paths import TIFF_SUFFIXES, check_output_pair, find_tiff_header, is_tiff_header
from hsrblocks.errors import InputError
from hsrblocks.paths import check_output_path, write_atomically

TILE_SIZE_PIXELS = 512
GDAL_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk")

logger = logging.getLogger(__name__)


def write_cube(path: str | os.PathLike, cube: Cube | np.ndarray, *, overwrite: bool = False, **storage: Any) -> None:
    """Write a cube to an ENVI, GeoTIFF, MATLAB or NumPy file.

    The write is atomic: the file appears at `path` only when it is complete.

    Args:
        path: Output path. Its suffix selects the format: .tif, .mat, .npy or .npz, or for ENVI .hdr, .img, .dat,
            .raw, .bsq, .bil, .bip or none.
        cube: A `Cube`, or an array of shape (H, W, C).
        overwrite: Whether to replace an existing file or ENVI header.
        **storage: Format options. ENVI takes `interleave` ("bsq", "bil" or "bip") and `byte_order` ("little" or
            "big"). MATLAB takes `mat_version` ("5" or "7.3"). `chunk_side` (default 256) is the size in pixels of
            GeoTIFF tiles and MATLAB 7.3 chunks.

    Raises:
        InputError: If the file exists and `overwrite` is False, the format does not support the dtype or the
            georeference, or there is not enough disk space.
        OSError: If the write fails.

    Examples:
        >>> import numpy as np
        >>> from hsrblocks import Cube, read_cube, write_cube
        >>> cube = Cube(np.ones((20, 30, 3), np.int16), wavelengths=[450, 550, 650])
        >>> write_cube("scene.hdr", cube, interleave="bsq")
        >>> read_cube("scene.img")
        Cube(20 x 30 x 3 int16, wavelengths)
    """
    cube = cube if isinstance(cube, Cube) else Cube(cube)
    height, width, _ = cube.data.shape
    with create_cube(Path(path).expanduser(), cube, StorageOptions(**storage), overwrite) as write_tile:
        for top in range(0, height, TILE_SIZE_PIXELS):
            for left in range(0, width, TILE_SIZE_PIXELS):
                write_tile(top, left, cube.data[top : top + TILE_SIZE_PIXELS, left : left + TILE_SIZE_PIXELS])


@contextmanager
def create_cube(path: Path, template: Cube, storage: StorageOptions, overwrite: bool = False) -> Iterator[TileWriter]:
    """Create a file atomically, and yield a function `write_tile(top, left, tile)` that fills it in row-major order.

    Args:
        path: Output path, whose suffix selects the format.
        template: Provides the shape, dtype and metadata. Its values are not read.
        storage: Format options.
        overwrite: Whether to replace existing files.
    """
    check_output(path, template, storage, overwrite)
    writer = import_writer(path)
    output_paths = list_output_files(path)
    unsupported_fields = writer.UNSUPPORTED_FIELDS
    if not getattr(writer, "STORES_ENVI_ENTRIES", False):
        unsupported_fields = (*unsupported_fields, "envi_entries")
    if dropped_fields := [name for name in template.metadata() if name in unsupported_fields]:
        cleared_fields: dict[str, Any] = dict.fromkeys(dropped_fields)
        template = replace(template, **cleared_fields)
        logger.warning("%s: this format does not store %s; write a .tif to keep them", path, ", ".join(dropped_fields))
    try:
        with ExitStack() as stack:
            # The stack unwinds in reverse, so the data file is renamed before its header.
            temporary_paths = [stack.enter_context(write_atomically(file)) for file in reversed(output_paths)]
            with writer.create_file(*reversed(temporary_paths), template, storage) as write_tile:
                yield write_tile
            for output_path in output_paths:
                check_writable(output_path, overwrite)  # check again, because writing can take hours
            _remove_stale_sidecars(*output_paths)
    except OSError as error:
        raise OSError(f"{path}: cannot be written: {error.strerror or error.__cause__ or error}") from error


def check_output(path: Path, template: Cube, storage: StorageOptions, overwrite: bool, reserved_bytes: int = 0) -> None:
    """Raise an `InputError` if `create_cube` would fail. `reserved_bytes` is the disk space that other outputs need."""
    try:
        required_bytes = reserved_bytes + import_writer(path).compute_required_bytes(path, template, storage)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    data_path, *header_paths = list_output_files(path)
    for output_path in (data_path, *header_paths):
        check_writable(output_path, overwrite)
    if header_paths:
        check_output_pair(data_path, *header_paths)
    elif (header_path := _find_tiff_sidecar(path)) and not (path.exists() and is_tiff_header(header_path)):
        raise InputError(f"{path}: {header_path.name} would be read as its header; remove it or choose another name")
    free_bytes = shutil.disk_usage(_find_existing_parent(path)).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{path}: not enough disk space: {required_bytes / 1e9:,.2f} GB required, {free_bytes / 1e9:,.2f} GB free"
        )


def check_writable(path: Path, overwrite: bool) -> None:
    """Raise an `InputError` if a file cannot be created at `path`, or one exists and `overwrite` is False."""
    check_output_path(path)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; choose another path, or pass overwrite=True (CLI: --overwrite)")
    parent = _find_existing_parent(path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{path}: cannot be written: {parent} is not a writable directory")


def _remove_stale_sidecars(data_path: Path, *header_paths: Path) -> None:
    """Delete old metadata that would be applied to the new data. GDAL's sidecars take precedence over the file."""
    if (tiff_header_path := _find_tiff_sidecar(data_path)) and is_tiff_header(tiff_header_path):
        tiff_header_path.unlink()
    for path in (*header_paths, *(Path(f"{data_path}{suffix}") for suffix in GDAL_SIDECAR_SUFFIXES)):
        path.unlink(missing_ok=True)


def _find_tiff_sidecar(path: Path) -> Path | None:
    return find_tiff_header(path) if path.suffix.lower() in TIFF_SUFFIXES else None


def _find_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if parent.exists())
