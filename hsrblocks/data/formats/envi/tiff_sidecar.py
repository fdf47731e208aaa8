"""Metadata in the ENVI header that accompanies a TIFF, as ENVI and some sensor products write it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats.envi.entries import GEOREFERENCE_KEYS
from hsrblocks.data.formats.envi.gdal_metadata import parse_georeference
from hsrblocks.data.formats.envi.header import get_shape, parse_list, parse_metadata, read_header
from hsrblocks.data.formats.envi.paths import find_tiff_header, is_tiff_header
from hsrblocks.errors import InputError

NON_BAND_LIST_KEYS = ("description", "default bands", "z plot range", "z plot titles")
SPECTRAL_FIELDS = ("wavelengths", "wavelength_units", "fwhm")  # they share a unit, so they have one source


def apply_tiff_header(tiff_path: Path, cube: Cube, alpha_numbers: Sequence[int] = ()) -> Cube:
    """Return `cube` with the fields that it lacks taken from the ENVI header of `tiff_path`, if there is one.

    Args:
        tiff_path: Path of the TIFF.
        cube: Content of the TIFF, without its alpha bands.
        alpha_numbers: Numbers of the TIFF's alpha bands, from 1. The header may or may not count them.

    Raises:
        InputError: If the header is explicitly the TIFF's, but has another shape.
    """
    header_path = find_tiff_header(tiff_path)
    if header_path is None:
        return cube
    header = read_header(header_path)
    shape = get_shape(header)
    height, width, band_count = cube.data.shape
    if alpha_numbers and shape == (height, width, band_count + len(alpha_numbers)):
        for key in header.keys() - {*GEOREFERENCE_KEYS, *NON_BAND_LIST_KEYS}:
            header[key] = _remove_list_items(header[key], alpha_numbers, shape[2])
        header["bands"] = str(band_count)
    elif shape != cube.data.shape:
        if not is_tiff_header(header_path):
            return cube
        raise InputError(
            f"{header_path.name} describes a TIFF of shape {shape}, got {cube.data.shape}; correct or remove the header"
        )

    fields = parse_metadata(header)
    if cube.wavelengths is not None and cube.wavelengths.tolist() != fields.get("wavelengths"):
        fields |= dict.fromkeys(SPECTRAL_FIELDS)
    fields |= cube.metadata()
    if cube.georeference is None:
        fields["georeference"] = parse_georeference(header)
    return replace(cube, **fields)


def _remove_list_items(value: str, numbers: Sequence[int], item_count: int) -> str:
    """Remove the items at `numbers` (from 1) if `value` is a list of `item_count` items."""
    items = parse_list(value)
    if len(items) != item_count:
        return value
    return "{" + ", ".join(item for number, item in enumerate(items, 1) if number not in numbers) + "}"
