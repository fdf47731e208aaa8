"""Reader and writer for ENVI datasets, each a data file and a header."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from hsrblocks.data.cube import Cube, describe_array
from hsrblocks.data.formats import CubeSelector, StorageOptions, TileWriter, import_reader
from hsrblocks.data.formats.envi.gdal_metadata import (
    apply_sidecar_mask,
    format_georeference,
    parse_georeference,
    read_sidecar_wavelengths,
)
from hsrblocks.data.formats.envi.header import (
    SHAPE_KEYS,
    format_metadata,
    get_number,
    get_shape,
    parse_metadata,
    parse_scalar,
    read_header,
    write_header,
)
from hsrblocks.data.formats.envi.paths import TIFF_SUFFIXES, find_input_paths
from hsrblocks.data.formats.raw import open_raw_array, open_raw_writer
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError, make_unknown_name_error

UNSUPPORTED_FIELDS = ()
STORES_ENVI_ENTRIES = True
DTYPE_BY_CODE = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
BYTE_ORDER_BY_CODE = {0: "<", 1: ">"}
AXES_BY_INTERLEAVE = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}  # storage order of the axes (H, W, C)
MAX_CHECKED_PADDING_BYTES = 4096


@contextmanager
def open_file(path: Path, selector: CubeSelector) -> Iterator[Cube]:
    data_path, header_path = find_input_paths(path)
    if data_path.suffix.lower() in TIFF_SUFFIXES:
        with import_reader(data_path).open_file(data_path, selector) as cube:
            yield cube
        return
    selector.check_unset("an ENVI file")
    header = read_header(header_path)
    array = _open_array(data_path, header)
    georeference = parse_georeference(header)
    fields = parse_metadata(header)
    if "wavelengths" not in fields:
        fields |= read_sidecar_wavelengths(data_path, array.shape[2])
    with apply_sidecar_mask(data_path, Cube(cast(np.ndarray, array), georeference=georeference, **fields)) as cube:
        yield cube


def compute_required_bytes(path: Path, template: Cube, storage: StorageOptions) -> int:
    _build_header(path, template, storage)  # raises if ENVI cannot represent the dtype or the georeference
    return template.data.nbytes


@contextmanager
def create_file(data_path: Path, header_path: Path, template: Cube, storage: StorageOptions) -> Iterator[TileWriter]:
    header = _build_header(data_path, template, storage)
    write_header(header_path, header)
    dtype = template.data.dtype.newbyteorder(">" if header["byte order"] else "<")
    with open_raw_writer(data_path, template.data.shape, dtype, AXES_BY_INTERLEAVE[header["interleave"]]) as write_tile:
        yield write_tile


def _open_array(data_path: Path, header: dict[str, str]) -> LazyArray:
    """Validate the layout that `header` describes, and return the data as a lazy (H, W, C) array."""
    shape = get_shape(header)
    byte_offset = get_number(header, "header offset", int, default=0)
    dtype_code = get_number(header, "data type", int)
    byte_order = get_number(header, "byte order", int, default=0)
    interleave = parse_scalar(header.get("interleave", "bsq" if shape[2] == 1 else "")).lower()
    if min(shape) < 1:
        raise InputError(f"expected 'lines', 'samples' and 'bands' to be at least 1, got {shape}")
    if byte_offset < 0:
        raise InputError(f"expected 'header offset' to be at least 0, got {byte_offset}")
    if byte_order not in BYTE_ORDER_BY_CODE:
        raise InputError(f"expected 'byte order' to be 0 or 1, got {byte_order}")
    if dtype_code not in DTYPE_BY_CODE:
        raise InputError(
            f"unsupported data type {dtype_code}; "
            f"expected an integer or real type, one of {', '.join(map(str, DTYPE_BY_CODE))}"
        )
    if interleave not in AXES_BY_INTERLEAVE:
        raise make_unknown_name_error("interleave", interleave, AXES_BY_INTERLEAVE)
    if get_number(header, "file compression", int, default=0):
        raise InputError(f"{data_path.name} is compressed; gunzip it, and remove 'file compression' from the header")

    dtype = np.dtype(BYTE_ORDER_BY_CODE[byte_order] + DTYPE_BY_CODE[dtype_code])
    axes = AXES_BY_INTERLEAVE[interleave]
    stored_array = open_raw_array(data_path, [shape[axis] for axis in axes], dtype, byte_offset)
    array = stored_array.permute([axes.index(axis) for axis in range(3)])
    _check_trailing_bytes(data_path, byte_offset, array)
    return array


def _check_trailing_bytes(data_path: Path, byte_offset: int, array: LazyArray) -> None:
    """Reject trailing bytes other than short padding, because they indicate a wrong shape, dtype or offset."""
    expected_bytes = byte_offset + array.nbytes
    actual_bytes = data_path.stat().st_size
    with data_path.open("rb") as file:
        file.seek(expected_bytes)
        padding = file.read(MAX_CHECKED_PADDING_BYTES)
    smallest_plane_bytes = array.nbytes // max(array.shape)
    if actual_bytes - expected_bytes >= max(smallest_plane_bytes, 3) or padding.strip(b"\0\r\n"):
        raise InputError(
            f"the header does not match the data: expected {expected_bytes:,} bytes in {data_path.name} "
            f"for {describe_array(array)}, got {actual_bytes:,}"
        )


def _build_header(path: Path, template: Cube, storage: StorageOptions) -> dict[str, Any]:
    dtype = template.data.dtype
    dtype_code = next((code for code, name in DTYPE_BY_CODE.items() if dtype == np.dtype(name)), None)
    if dtype_code is None:
        raise InputError(f"ENVI does not support {dtype.name}; choose another dtype (CLI: --dtype)")
    extension = path.suffix.lower().lstrip(".")
    return {
        **dict(zip(SHAPE_KEYS, template.data.shape, strict=True)),
        "header offset": 0,
        "file type": "ENVI Standard",
        "data type": dtype_code,
        "interleave": storage.interleave or (extension if extension in AXES_BY_INTERLEAVE else "bip"),
        "byte order": int(storage.byte_order == "big"),
        **(format_georeference(template.georeference) if template.georeference else {}),
        **format_metadata(template),
    }
