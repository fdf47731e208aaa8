"""Multi-page TIFF. Each page is a band, or a row if the file was saved from a bands-last array."""

from pathlib import Path
from typing import Any, cast

import numpy as np
from tifffile import TiffFile, TiffPage

from hsrblocks.data.band_axis import find_tiff_band_axis, get_bands_last_axes
from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import CubeSelector, gdal
from hsrblocks.data.formats.raw import open_raw_array
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError

GDAL_TAGS = ("GDAL_METADATA", "GDAL_NODATA", "GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag")


def open_multipage_tiff(path: Path, selector: CubeSelector) -> Cube | None:
    """Return the pages as a cube with lazy data, or None if the file has a single page."""
    with TiffFile(path) as tiff:
        pages, fields = _open_page_stack(path, tiff)
        is_saved_array = tiff.is_shaped
    if pages is None:
        return None
    selector.check_variable_unset("a TIFF")
    band_axis = selector.band_axis
    if any(fields.get(name) is not None for name in ("georeference", "scales", "offsets")):
        selector.check_unset("a multi-page TIFF with a georeference, scales or offsets")
        band_axis = 0
    elif band_axis is None:
        band_axis = find_tiff_band_axis(pages, str(path), fields.get("nodata"), is_saved_array=is_saved_array)
    return Cube(cast(np.ndarray, pages.permute(get_bands_last_axes(band_axis))), **fields)


def _open_page_stack(path: Path, tiff: TiffFile) -> tuple[LazyArray | None, dict[str, Any]]:
    """Return a lazy array of shape (pages, H, W), or None for a single page, and the `Cube` fields."""
    pages = _list_image_pages(tiff)
    first_page = pages[0]
    page_count = len(pages)
    if _is_contiguous_array(pages):
        if page_count == 1 and tiff.imagej_metadata:  # above 4 GB, ImageJ indexes only the first page
            page_count = tiff.imagej_metadata.get("images", 1)
        elif page_count == 1 and tiff.is_shaped:  # so does tifffile with truncate=True
            page_count = tiff.series[0].size // first_page.size
        if page_count > 1:
            dtype = np.dtype(first_page.dtype).newbyteorder(tiff.byteorder)
            return open_raw_array(path, (page_count, *first_page.shape), dtype, first_page.dataoffsets[0]), {}
    if page_count == 1:
        return None, {}
    # GDAL opens a page much faster by byte offset than by page number.
    images = {
        f"page {number}": (f"GTIFF_DIR:off:{page.offset}:{path.absolute()}", "GTiff")
        for number, page in enumerate(pages, 1)
    }
    return gdal.open_image_stack(images)


def _is_contiguous_array(pages: list[TiffPage]) -> bool:
    """Return whether the pages form one uncompressed array and have no tags that require GDAL."""
    first_page = pages[0]
    return first_page.ndim == 2 and all(
        page.is_final
        and (page.shape, page.dtype) == (first_page.shape, first_page.dtype)
        and page.dataoffsets[0] == first_page.dataoffsets[0] + index * first_page.nbytes
        and not any(tag in page.tags for tag in GDAL_TAGS)
        for index, page in enumerate(pages)
    )


def _list_image_pages(tiff: TiffFile) -> list[TiffPage]:
    """Return the first page, and every later page that is neither an overview nor a mask."""
    page_by_offset = {}
    for page in tiff.pages:
        if page.offset in page_by_offset:
            raise InputError("corrupt: the chain of TIFF pages contains a cycle")
        page_by_offset[page.offset] = page.aspage()
    # A complete chain ends with a zero offset. tifffile only logs a broken one.
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise InputError(f"truncated or corrupt: the chain of TIFF pages is broken after page {len(page_by_offset)}")
    first_page, *later_pages = page_by_offset.values()
    return [first_page, *(page for page in later_pages if not (page.is_reduced or page.is_mask))]
