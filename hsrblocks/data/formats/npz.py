"""NumPy .npz files: zip archives of named arrays."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile, ZipInfo

import numpy as np

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import CubeSelector, StorageOptions, TileWriter, npy
from hsrblocks.data.formats.variables import CUBE_VARIABLE, build_cube, select_cube_variable, serialize_metadata
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError

UNSUPPORTED_FIELDS = ()
MAX_IN_MEMORY_MEMBER_BYTES = 2**28  # a larger array is extracted to a temporary file


@contextmanager
def open_file(path: Path, selector: CubeSelector) -> Iterator[Cube]:
    with ZipFile(path) as archive, TemporaryDirectory() as temporary_directory:
        arrays = {
            member.filename.removesuffix(".npy"): _open_member(archive, member, Path(temporary_directory))
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        variables = {name: array for name, array in arrays.items() if not array.dtype.hasobject}
        yield build_cube(variables, select_cube_variable(variables, selector.variable), selector, path)


def compute_required_bytes(path: Path, template: Cube, storage: StorageOptions) -> int:
    # A zip member does not support random writes, so a temporary .npy file is written and then archived.
    return 2 * template.data.nbytes


@contextmanager
def create_file(path: Path, template: Cube, storage: StorageOptions) -> Iterator[TileWriter]:
    npy_path = path.with_suffix(".npy")
    with npy.create_file(npy_path, template, storage) as write_tile:
        yield write_tile
    with ZipFile(path, "w") as archive:
        archive.write(npy_path, f"{CUBE_VARIABLE}.npy")
        for name, value in serialize_metadata(template).items():
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, value, allow_pickle=False)


def _open_member(archive: ZipFile, member: ZipInfo, temporary_directory: Path) -> LazyArray:
    """Return a lazy array that extracts `member` on first access."""
    with archive.open(member) as file:
        shape, _, dtype = npy.read_header(file)

    @cache
    def extract_array() -> np.ndarray | LazyArray:
        if array.nbytes > member.file_size:
            raise InputError(
                f"truncated: expected at least {array.nbytes:,} bytes in {member.filename}, got {member.file_size:,}"
            )
        if member.file_size <= MAX_IN_MEMORY_MEMBER_BYTES:
            with archive.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        if member.file_size > shutil.disk_usage(temporary_directory).free:
            raise InputError(
                f"not enough disk space in {temporary_directory.parent} to extract {member.filename} "
                f"({member.file_size / 1e9:,.1f} GB)"
            )
        return npy.open_array(Path(archive.extract(member, temporary_directory)))

    array = LazyArray(shape, dtype, lambda slices: extract_array()[slices])
    return array
