"""Uncompressed arrays at a byte offset in a file, as in ENVI data files and .npy files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from hsrblocks.data.formats import TileWriter
from hsrblocks.data.lazy import LazyArray, get_sliced_shape
from hsrblocks.errors import InputError

MAX_MAPPED_BYTES = 2**26  # mapped pages count toward resident memory, so the file is remapped for each chunk
MAX_STRIP_BYTES = 2**24


def open_raw_array(path: Path, shape: Sequence[int], dtype: np.dtype, byte_offset: int) -> LazyArray:
    """Open the C-order array that starts at `byte_offset` lazily."""
    plane_bytes = math.prod(shape[1:]) * dtype.itemsize
    expected_bytes = byte_offset + shape[0] * plane_bytes
    actual_bytes = path.stat().st_size
    if actual_bytes < expected_bytes:
        raise InputError(
            f"truncated, or the header is wrong: expected {expected_bytes:,} bytes in {path.name}, got {actual_bytes:,}"
        )

    def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
        values = np.empty(get_sliced_shape(slices), dtype.newbyteorder("="))
        planes_per_chunk = max(MAX_MAPPED_BYTES // (plane_bytes * slices[0].step), 1)
        for start in range(0, len(values), planes_per_chunk):
            mapped_array = np.memmap(path, dtype, "r", byte_offset, tuple(shape))
            values[start : start + planes_per_chunk] = mapped_array[slices][start : start + planes_per_chunk]
        return values

    return LazyArray(shape, dtype, read_slices)


@contextmanager
def open_raw_writer(
    path: Path, shape: Sequence[int], dtype: np.dtype, axes: Sequence[int], byte_offset: int = 0
) -> Iterator[TileWriter]:
    """Yield a `TileWriter` for an uncompressed cube.

    The file is not memory-mapped: on a full disk `write` raises an error, while a store to a mapped page is fatal.

    Args:
        path: File to write. It is created if it does not exist.
        shape: Shape (H, W, C) of the cube.
        dtype: Stored dtype, including the byte order.
        axes: Storage order of the axes of `shape`, slowest first.
        byte_offset: Position of the array in the file.
    """
    _, lines_per_plane, values_per_line = [shape[axis] for axis in axes]
    path.touch()
    with path.open("r+b") as file, TemporaryFile(dir=path.parent) as spool_file:

        def write_full_lines(top: int, left: int, tile: np.ndarray) -> None:
            """Write a tile that spans the fastest storage axis, so that each of its planes is contiguous on disk."""
            first_plane, first_line, _ = [(top, left, 0)[axis] for axis in axes]
            for plane_index, plane in enumerate(to_contiguous(tile.transpose(axes)), first_plane):
                file.seek(byte_offset + (plane_index * lines_per_plane + first_line) * values_per_line * dtype.itemsize)
                file.write(plane.astype(dtype, copy=False).data)

        is_bands_last = axes[-1] == 2
        yield write_full_lines if is_bands_last else _make_row_buffered_writer(write_full_lines, shape[1], spool_file)


def _make_row_buffered_writer(write_strip: TileWriter, width: int, spool_file: IO[bytes]) -> TileWriter:
    """Return a writer that buffers tiles in `spool_file`, and passes full-width strips to `write_strip`.

    Writing each tile directly would take one short write per row and band.
    """
    pending_tiles: list[tuple[int, int]] = []  # byte offset in spool_file, and tile width

    def write_tile(top: int, left: int, tile: np.ndarray) -> None:
        tile_height, tile_width, band_count = tile.shape
        if tile_width == width:
            write_strip(top, left, tile)
            return
        pixel_bytes = band_count * tile.itemsize
        pending_tiles.append((spool_file.seek(left * tile_height * pixel_bytes), tile_width))
        spool_file.write(to_contiguous(tile).data)
        if left + tile_width < width:
            return

        rows_per_strip = max(MAX_STRIP_BYTES // (width * pixel_bytes), 1)
        for start_row in range(0, tile_height, rows_per_strip):
            row_count = min(rows_per_strip, tile_height - start_row)
            segments = []
            for byte_offset, segment_width in pending_tiles:
                segment = np.empty((row_count, segment_width, band_count), tile.dtype)
                spool_file.seek(byte_offset + start_row * segment_width * pixel_bytes)
                spool_file.readinto(segment.data)  # type: ignore[attr-defined]
                segments.append(segment)
            write_strip(top + start_row, 0, np.concatenate(segments, axis=1))
        pending_tiles.clear()

    return write_tile


def to_contiguous(array: np.ndarray) -> np.ndarray:
    """Return `array` in C order. It is copied plane by plane, because one strided copy has poor cache locality."""
    if array.flags.c_contiguous:
        return array
    output = np.empty(array.shape, array.dtype)
    slowest_axis = int(np.argmax(array.strides[:2]))
    for source, destination in zip(array.swapaxes(0, slowest_axis), output.swapaxes(0, slowest_axis), strict=True):
        destination[:] = source
    return output
