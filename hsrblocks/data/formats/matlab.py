"""MATLAB .mat files.

Version 5, which includes `-v6` and `-v7`, is handled by SciPy. Version 7.3 is HDF5 with reversed axes and a
`MATLAB_class` attribute on each dataset.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import CubeSelector, StorageOptions, TileWriter
from hsrblocks.data.formats.attributes import CHUNK_CACHE_BYTES
from hsrblocks.data.formats.hdf5 import find_datasets
from hsrblocks.data.formats.raw import to_contiguous
from hsrblocks.data.formats.variables import CUBE_VARIABLE, build_cube, select_cube_variable, serialize_metadata
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError

UNSUPPORTED_FIELDS = ()
MAX_V5_VARIABLE_BYTES = 2**31
MAX_DEFAULT_V5_BYTES = 2**28  # version 5 is assembled in memory, so a larger cube is streamed to version 7.3
MAX_TEXT_CHARS = 2**22  # a larger char matrix is not metadata, and is not decoded
V73_HEADER = b"MATLAB 7.3 MAT-file, written by hsrblocks. HDF5 schema 1.00 .".ljust(116) + bytes(8) + b"\x00\x02IM"
MATLAB_CLASS_BY_DTYPE = {"float64": "double", "float32": "single", "bool": "logical"}  # integer names are identical


@contextmanager
def open_file(path: Path, selector: CubeSelector) -> Iterator[Cube]:
    if not h5py.is_hdf5(path):
        variables = dict(_flatten_v5_variables(scipy.io.loadmat(path)))
        yield build_cube(variables, select_cube_variable(variables, selector.variable), selector, path)
        return
    with h5py.File(path, rdcc_nbytes=CHUNK_CACHE_BYTES) as file:
        variables = {
            name: _open_v73_variable(dataset)
            for name, dataset in find_datasets(file).items()
            if not name.startswith("#")  # MATLAB's internal groups, such as #refs#
            and not (_is_char_matrix(dataset) and dataset.size > MAX_TEXT_CHARS)
        }
        yield build_cube(variables, select_cube_variable(variables, selector.variable), selector, path)


def compute_required_bytes(path: Path, template: Cube, storage: StorageOptions) -> int:
    if template.data.dtype == np.float16:
        raise InputError("MATLAB files do not support float16; choose another dtype (CLI: --dtype)")
    if storage.mat_version == "5" and template.data.nbytes >= MAX_V5_VARIABLE_BYTES:
        raise InputError(
            f"MATLAB version 5 is limited to 2 GB per variable, got {template.data.nbytes / 1e9:,.1f} GB; "
            "pass mat_version='7.3' (CLI: --mat-version)"
        )
    return template.data.nbytes


@contextmanager
def create_file(path: Path, template: Cube, storage: StorageOptions) -> Iterator[TileWriter]:
    version = storage.mat_version or ("5" if template.data.nbytes <= MAX_DEFAULT_V5_BYTES else "7.3")
    file = _create_v5_file(path, template) if version == "5" else _create_v73_file(path, template, storage.chunk_side)
    with file as write_tile:
        yield write_tile


def _flatten_v5_variables(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, LazyArray]]:
    """Yield the name and value of each array. The fields of a struct are named `struct/field`."""
    for name, value in values.items():
        if not isinstance(value, np.ndarray) or name.startswith("__"):
            continue
        if value.dtype.names and value.size == 1:
            struct_fields = {field: value[field].item() for field in value.dtype.names}
            yield from _flatten_v5_variables(struct_fields, f"{prefix}{name}/")
        elif not value.dtype.hasobject:
            yield prefix + name, LazyArray.from_array(value)


@contextmanager
def _create_v5_file(path: Path, template: Cube) -> Iterator[TileWriter]:
    data = np.empty(template.data.shape, template.data.dtype, order="F")

    def write_tile(top: int, left: int, tile: np.ndarray) -> None:
        data[top : top + tile.shape[0], left : left + tile.shape[1]] = tile

    yield write_tile
    with path.open("wb") as file:
        scipy.io.savemat(file, {CUBE_VARIABLE: data} | serialize_metadata(template))


def _is_char_matrix(dataset: h5py.Dataset) -> bool:
    return dataset.attrs.get("MATLAB_class") == b"char" and dataset.ndim == 2


def _open_v73_variable(dataset: h5py.Dataset) -> LazyArray:
    """Return `dataset` in MATLAB's axis order. A char matrix is decoded to one string per row."""
    array = LazyArray.from_array(dataset).permute(range(dataset.ndim)[::-1])
    if _is_char_matrix(dataset):
        strings = [row.astype("<u2").tobytes().decode("utf-16-le", "replace") for row in array[:]]
        return LazyArray.from_array(np.array(strings))
    return array


@contextmanager
def _create_v73_file(path: Path, template: Cube, chunk_size: int) -> Iterator[TileWriter]:
    height, width, band_count = template.data.shape
    chunk_shape = (1, *(size if size <= 2 * chunk_size else chunk_size for size in (width, height)))
    with _DeferredErrorFile(path, "w+") as stream:
        with h5py.File(stream, "w", userblock_size=512) as file:
            for name, value in serialize_metadata(template).items():
                stored_value = np.atleast_2d(_encode_v73_value(value)).T
                _set_matlab_class(file.create_dataset(name, data=stored_value), value.dtype)
            dtype = template.data.dtype
            dataset = file.create_dataset(CUBE_VARIABLE, (band_count, width, height), dtype, chunks=chunk_shape)
            _set_matlab_class(dataset, dtype)

            def write_tile(top: int, left: int, tile: np.ndarray) -> None:
                dataset[:, left : left + tile.shape[1], top : top + tile.shape[0]] = to_contiguous(tile.T)
                stream.raise_deferred_error()

            yield write_tile
        stream.seek(0)
        stream.write(V73_HEADER)
        stream.raise_deferred_error()


def _encode_v73_value(value: np.ndarray) -> np.ndarray:
    """Convert booleans to uint8, and strings to a space-padded matrix of UTF-16 code units."""
    if value.dtype.kind != "U":
        return value.astype(np.uint8) if value.dtype == bool else value
    rows = [np.frombuffer(string.encode("utf-16-le"), "<u2") for string in value.ravel()]
    width = max(1, *map(len, rows))
    return np.array([np.pad(row, (0, width - len(row)), constant_values=ord(" ")) for row in rows])


def _set_matlab_class(dataset: h5py.Dataset, dtype: np.dtype) -> None:
    is_string = dtype.kind == "U"
    matlab_class = "char" if is_string else MATLAB_CLASS_BY_DTYPE.get(dtype.name, dtype.name)
    dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
    if is_string or dtype.kind == "b":
        dataset.attrs["MATLAB_int_decode"] = np.int32(2 if is_string else 1)


class _DeferredErrorFile(io.FileIO):
    """File that records write errors instead of raising them.

    HDF5 must not see a full disk, because it crashes the process after it fails to close a file.
    """

    deferred_error: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = memoryview(content).cast("B")
        byte_count = len(remaining)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.deferred_error = error
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.deferred_error = error
            return 0

    def raise_deferred_error(self) -> None:
        if self.deferred_error:
            raise self.deferred_error
