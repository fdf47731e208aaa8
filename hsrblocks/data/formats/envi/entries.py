"""Selection of the ENVI header entries that `Cube.envi_entries` carries from an input file to an output file."""

import re
from collections.abc import Mapping

from hsrblocks.errors import InputError

GEOREFERENCE_KEYS = ("map info", "projection info", "coordinate system string", "geo points", "rpc info")
# Keys that are not carried, because a writer derives them from the cube or they would be false for its output.
RESERVED_KEYS = {
    *GEOREFERENCE_KEYS,
    # Layout of the data file.
    *("samples", "lines", "bands", "ns", "nl", "header offset", "file type", "data type", "interleave", "byte order"),
    *("file compression", "major frame offsets", "minor frame offsets", "read procedures", "data file"),
    # Other fields of `Cube`.
    *("wavelength", "wavelengths", "wavelength units", "wavelength unit", "wavelengths units", "fwhm", "bbl"),
    *("band names", "data gain values", "data offset values", "data ignore value", "data units"),
    "reflectance scale factor",
    # Rasters on the same pixel grid, and class labels, which interpolation mixes.
    *("dem file", "dem band", "classes", "class names", "class lookup", "class values"),
}
# Standard and vendor keys for the size, the origin and the spacing of the pixel grid.
GRID_KEY_PATTERN = re.compile(
    r"pixel ?(size|spacing)|\bgsd\b|ground sampl|(spatial|ground|pixel) resolution|^([xy] ?)?resolution$"
    r"|^[xy] ?start$|^start ?[xy]$|^(n|num |number of )?(rows|cols|columns|lines|samples)$"
)
PER_BAND_KEYS = ("data reflectance gain values", "data reflectance offset values", "solar irradiance")


def normalize_key(key: str) -> str:
    """Return the standard spelling of `key`: lowercase, with single spaces instead of underscores."""
    return " ".join(key.lower().replace("_", " ").split())


def is_reserved_key(key: str) -> bool:
    """Return whether `key` describes the file layout, the pixel grid or another field of `Cube`."""
    key = normalize_key(key)
    return key in RESERVED_KEYS or bool(GRID_KEY_PATTERN.search(key))


def select_entries(entries: Mapping[str, str], band_count: int) -> dict[str, str]:
    """Return the `entries` that are true for a cube of `band_count` bands at any resolution, each on one line.

    Raises:
        InputError: If an entry cannot be written in ENVI syntax.
    """
    selected = {}
    for raw_key, raw_value in entries.items():
        key = " ".join(raw_key.lower().split())
        value = " ".join(str(raw_value).split())
        if not key or not value or is_reserved_key(key):
            continue
        if "=" in key or (value.startswith("{") and "}" not in value):
            raise InputError(f"envi_entries: expected a key without '=' and a value with closed braces, got {key!r}")
        if normalize_key(key) not in PER_BAND_KEYS or len(value.strip("{}, ").split(",")) in (1, band_count):
            selected[key] = value
    return selected
