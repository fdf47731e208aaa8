"""GeoTIFF and plain TIFF. Large outputs are written as BigTIFF."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import MemoryFile
from tifffile import DATATYPE, TiffFile

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import CubeSelector, StorageOptions, TileWriter, gdal
from hsrblocks.data.formats.envi.entries import select_entries
from hsrblocks.data.formats.envi.tiff_sidecar import apply_tiff_header
from hsrblocks.data.formats.raw import to_contiguous
from hsrblocks.data.formats.tiff_pages import open_multipage_tiff
from hsrblocks.data.nodata import is_representable
from hsrblocks.errors import InputError

UNSUPPORTED_FIELDS = ()
STORES_ENVI_ENTRIES = True
ENVI_TAG_DOMAIN = "ENVI"
DEFAULT_ALPHA_BAND_NUMBER = 4
ALPHA_SAMPLE_SIZE = 256
MAX_CLASSIC_TIFF_BYTES = 4 * 10**9  # leaves space for the tags below the format's limit of 2**32
BLOCK_ALIGNMENT_BYTES = 16


@contextmanager
def open_file(path: Path, selector: CubeSelector) -> Iterator[Cube]:
    with gdal.open_dataset(path, "GTiff") as dataset:
        with _suppress_nodata_warning():
            cube = open_multipage_tiff(path, selector) if dataset.count == 1 or dataset.subdatasets else None
        if cube:
            yield apply_tiff_header(path, cube)
            return
        selector.check_unset("a single-page TIFF")
        expected_bytes = _get_last_block_end(dataset)
        actual_bytes = path.stat().st_size
        if actual_bytes < expected_bytes:
            raise InputError(f"truncated: expected at least {expected_bytes:,} bytes, got {actual_bytes:,}")
        alpha_numbers = _find_alpha_bands(dataset)
        yield apply_tiff_header(path, _build_cube(dataset, alpha_numbers), alpha_numbers)


def compute_required_bytes(path: Path, template: Cube, storage: StorageOptions) -> int:
    gdal.check_utf8_path(path)
    dtype = template.data.dtype
    if dtype == np.float16:
        raise InputError("GeoTIFF does not support float16; choose another dtype (CLI: --dtype)")
    if template.nodata is not None and not is_representable(dtype, template.nodata):
        raise InputError(f"GeoTIFF requires a nodata value that {dtype.name} can represent, got {template.nodata:g}")
    height, width, band_count = template.data.shape
    tile_height = _choose_tile_size(height, storage.chunk_side)
    tile_width = _choose_tile_size(width, storage.chunk_side)
    tile_count = math.ceil(height / tile_height) * math.ceil(width / tile_width)
    return tile_count * tile_height * tile_width * band_count * dtype.itemsize


@contextmanager
def create_file(path: Path, template: Cube, storage: StorageOptions) -> Iterator[TileWriter]:
    """Yield a `TileWriter` for a tiled GeoTIFF. Its TIFF tiles are called blocks here, as in GDAL.

    GDAL only encodes the header, in memory. When it writes to disk, a failure on close raises no exception, and
    libtiff prints each failure to standard error.
    """
    height, width, band_count = template.data.shape
    dtype = template.data.dtype
    block_height = _choose_tile_size(height, storage.chunk_side)
    block_width = _choose_tile_size(width, storage.chunk_side)
    block_bytes = block_height * block_width * dtype.itemsize
    data_bytes = compute_required_bytes(path, template, storage)
    header = _encode_header(template, block_height, block_width, is_bigtiff=data_bytes > MAX_CLASSIC_TIFF_BYTES)
    data_offset = math.ceil(len(header) / BLOCK_ALIGNMENT_BYTES) * BLOCK_ALIGNMENT_BYTES
    block_offsets = np.arange(data_offset, data_offset + data_bytes, block_bytes)
    offset_grid = block_offsets.reshape(band_count, math.ceil(height / block_height), -1)

    with path.open("w+b") as file:
        file.write(header)
        file.truncate(data_offset + data_bytes)
        _write_block_index(file, block_offsets, block_bytes)

        def write_tile(top: int, left: int, tile: np.ndarray) -> None:
            row_spans = _split_at_blocks(top, tile.shape[0], block_height)
            column_spans = _split_at_blocks(left, tile.shape[1], block_width)
            planes = to_contiguous(tile.transpose(2, 0, 1))
            for row_span, column_span in itertools.product(row_spans, column_spans):
                block_row, rows, tile_rows = row_span
                block_column, columns, tile_columns = column_span
                lines = np.zeros((rows.stop - rows.start, block_width), dtype)
                for plane, block_offset in zip(planes, offset_grid[:, block_row, block_column], strict=True):
                    byte_offset = block_offset + rows.start * block_width * dtype.itemsize
                    if columns.start > 0:  # keep the columns that the previous tile wrote
                        file.seek(byte_offset)
                        file.readinto(lines.data)
                    lines[:, columns] = plane[tile_rows, tile_columns]
                    file.seek(byte_offset)
                    file.write(lines.data)

        yield write_tile


def _build_cube(dataset: Any, alpha_numbers: list[int]) -> Cube:
    """Return the bands other than `alpha_numbers` as a lazy cube. With alpha bands or masks, NaN is its nodata."""
    band_numbers = sorted(set(dataset.indexes) - set(alpha_numbers))
    mask_flags = dataset.mask_flag_enums
    has_shared_mask = MaskFlags.per_dataset in mask_flags[0] and MaskFlags.alpha not in mask_flags[0]
    has_band_masks = not all(mask_flags)  # GDAL sets no flag for a mask of one band
    is_masked = bool(alpha_numbers) or has_shared_mask or has_band_masks

    def read_window(window: gdal.Window) -> np.ndarray:
        values = dataset.read(band_numbers, window=window)
        if not is_masked:
            return values
        mask = np.ones(values.shape[1:], bool)
        if alpha_numbers:
            mask &= (dataset.read(alpha_numbers, window=window) > 0).all(0)
        if has_shared_mask or has_band_masks:
            mask = mask & (dataset.read_masks(band_numbers if has_band_masks else 1, window=window) > 0)
        return gdal.replace_invalid_with_nan(values, dataset.nodata, mask)

    dtype = np.promote_types(dataset.dtypes[0], np.float32) if is_masked else dataset.dtypes[0]
    return Cube(
        cast(np.ndarray, gdal.make_lazy_array((*dataset.shape, len(band_numbers)), dtype, read_window)),
        nodata=np.nan if is_masked else dataset.nodata,
        georeference=gdal.read_georeference(dataset),
        envi_entries=select_entries(dataset.tags(ns=ENVI_TAG_DOMAIN), len(band_numbers)) or None,
        **gdal.read_band_metadata(dataset, band_numbers),
    )


def _find_alpha_bands(dataset: Any) -> list[int]:
    """Return the numbers of the bands that are labeled alpha.

    GDAL and tifffile give the fourth of four bands that label by default, even if it is near infrared, and copies of
    such a file keep it. So band 4 must also be fully opaque at most of its nonzero pixels.
    """
    numbers = [number for number, label in enumerate(dataset.colorinterp, 1) if label == ColorInterp.alpha]
    if DEFAULT_ALPHA_BAND_NUMBER in numbers:
        sample_shape = tuple(min(size, ALPHA_SAMPLE_SIZE) for size in dataset.shape)
        sample = dataset.read(DEFAULT_ALPHA_BAND_NUMBER, out_shape=sample_shape)
        opaque_values = (255, 1 if sample.dtype.kind == "f" else np.iinfo(sample.dtype).max)
        if 2 * np.isin(sample, opaque_values).sum() <= np.count_nonzero(sample > 0):
            numbers.remove(DEFAULT_ALPHA_BAND_NUMBER)
    return numbers if len(numbers) < dataset.count else []


def _encode_header(template: Cube, block_height: int, block_width: int, is_bigtiff: bool) -> bytes:
    """Return a sparse GeoTIFF that has the layout and the metadata of `template`, and no blocks."""
    height, width, band_count = template.data.shape
    profile: dict[str, Any] = {
        "dtype": template.data.dtype,
        "nodata": template.nodata,
        "height": height,
        "width": width,
        "count": band_count,
        "tiled": True,
        "blockysize": block_height,
        "blockxsize": block_width,
        "interleave": "band",
        "photometric": "minisblack",
        "bigtiff": "yes" if is_bigtiff else "no",
        "sparse_ok": True,
    }
    with MemoryFile() as memory_file:
        with gdal.open_dataset(memory_file, "GTiff", "w", **profile) as dataset:
            gdal.write_band_metadata(dataset, template)
            entries = select_entries(template.envi_entries or {}, band_count)
            # GDAL ends the name of a tag at a colon.
            dataset.update_tags(ns=ENVI_TAG_DOMAIN, **{key.replace(":", "_"): value for key, value in entries.items()})
            if template.georeference:
                gdal.write_georeference(dataset, template.georeference)
        return memory_file.read()


def _write_block_index(file: IO[bytes], block_offsets: np.ndarray, block_bytes: int) -> None:
    """Store the offset and the size of each block in the tags of the sparse TIFF `file`."""
    with _suppress_nodata_warning(), TiffFile(file, offset=0) as tiff:
        tags = tiff.pages.first.tags
        tag_type = DATATYPE.LONG8 if tiff.is_bigtiff else DATATYPE.LONG
        tags["TileOffsets"].overwrite(block_offsets.tolist(), dtype=tag_type)
        tags["TileByteCounts"].overwrite([block_bytes] * len(block_offsets), dtype=tag_type)


def _split_at_blocks(start: int, size: int, block_size: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield the index of each block that one axis of a tile overlaps, and the overlap's slice in block and tile."""
    for block_index in range(start // block_size, math.ceil((start + size) / block_size)):
        block_start = block_index * block_size
        first = max(start, block_start)
        stop = min(start + size, block_start + block_size)
        yield block_index, slice(first - block_start, stop - block_start), slice(first - start, stop - start)


@contextmanager
def _suppress_nodata_warning() -> Iterator[None]:
    """Suppress tifffile's warning about valid nodata values, such as 32767 in int16. Only GDAL's value is used."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "GDAL_NODATA" not in record.getMessage()

    tifffile_logger = logging.getLogger("tifffile")
    tifffile_logger.addFilter(is_relevant)
    try:
        yield
    finally:
        tifffile_logger.removeFilter(is_relevant)


def _get_last_block_end(dataset: Any) -> int:
    """Return the byte offset at which the bottom right TIFF block of the first or last band ends."""
    block_height, block_width = dataset.block_shapes[0]
    block_name = f"{(dataset.width - 1) // block_width}_{(dataset.height - 1) // block_height}"
    end_offsets = []
    for band_number in {1, dataset.count}:
        byte_offset = int(dataset.get_tag_item(f"BLOCK_OFFSET_{block_name}", "TIFF", band_number) or 0)
        byte_count = int(dataset.get_tag_item(f"BLOCK_SIZE_{block_name}", "TIFF", band_number) or 0)
        end_offsets.append(byte_offset + byte_count)
    return max(end_offsets)


def _choose_tile_size(image_size: int, chunk_size: int) -> int:
    """Return `chunk_size`, or one tile for a short axis. TIFF requires a multiple of 16."""
    return chunk_size if image_size > 2 * chunk_size else math.ceil(image_size / 16) * 16
