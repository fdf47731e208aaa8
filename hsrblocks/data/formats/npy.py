"""NumPy .npy files, which store one array and no metadata."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import CubeSelector, StorageOptions, TileWriter
from hsrblocks.data.formats.raw import open_raw_array, open_raw_writer
from hsrblocks.data.formats.variables import CUBE_VARIABLE, build_cube
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError

UNSUPPORTED_FIELDS = tuple(field.name for field in fields(Cube))


@contextmanager
def open_file(path: Path, selector: CubeSelector) -> Iterator[Cube]:
    selector.check_variable_unset("a .npy file")
    yield build_cube({CUBE_VARIABLE: open_array(path)}, CUBE_VARIABLE, selector, path)


def open_array(path: Path) -> LazyArray:
    """Open the array in a .npy file lazily."""
    with path.open("rb") as file:
        shape, fortran_order, dtype = read_header(file)
        byte_offset = file.tell()
    if dtype.hasobject:
        raise InputError("pickled Python objects are never loaded; save a numeric array")
    if len(shape) < 2:
        raise InputError(f"expected an array with 3 axes, or 2 for a single band, got shape {shape}")
    if fortran_order:
        return open_raw_array(path, shape[::-1], dtype, byte_offset).permute(range(len(shape))[::-1])
    return open_raw_array(path, shape, dtype, byte_offset)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, Fortran-order flag and dtype, and leave `file` at the start of the data."""
    if npy_format.read_magic(file) == (1, 0):
        return npy_format.read_array_header_1_0(file)
    return npy_format.read_array_header_2_0(file)


def compute_required_bytes(path: Path, template: Cube, storage: StorageOptions) -> int:
    return template.data.nbytes


@contextmanager
def create_file(path: Path, template: Cube, storage: StorageOptions) -> Iterator[TileWriter]:
    shape = template.data.shape
    dtype = template.data.dtype
    with path.open("wb") as file:
        npy_format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    with open_raw_writer(path, shape, dtype, axes=(0, 1, 2), byte_offset=path.stat().st_size) as write_tile:
        yield write_tile
