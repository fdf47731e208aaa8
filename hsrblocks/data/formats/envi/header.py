"""Parser and writer for ENVI headers.

GDAL's parser is not used, because it silently skips the lines that it cannot parse and so loses wavelengths.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats.envi.entries import is_reserved_key, normalize_key, select_entries
from hsrblocks.errors import InputError

MAX_HEADER_BYTES = 16_000_000
MAX_QUOTED_CHARS = 40
MAX_LINE_CHARS = 1000  # GDAL limits the line length
SHAPE_KEYS = ("lines", "samples", "bands")

# The `Cube` field for each header key, by type of value.
FIELD_BY_LIST_KEY = {
    "wavelength": "wavelengths",
    "fwhm": "fwhm",
    "bbl": "good_bands",
    "data gain values": "scales",
    "data offset values": "offsets",
}
FIELD_BY_NUMBER_KEY = {"data ignore value": "nodata", "reflectance scale factor": "reflectance_scale"}
FIELD_BY_STRING_KEY = {"wavelength units": "wavelength_units", "data units": "units"}
KEY_BY_ALIAS = {
    "wavelengths": "wavelength",
    "wavelength unit": "wavelength units",
    "wavelengths units": "wavelength units",
}

WAVELENGTH_NAME_PATTERN = re.compile(
    r"(?:.*\()?(?P<value>\d+(?:\.\d*)?) ?(?P<unit>nanometers|micrometers|nm|um|\N{MICRO SIGN}m)\)?", re.IGNORECASE
)
# ENVI has no escape syntax, so its delimiters are replaced in strings.
DELIMITER_REPLACEMENTS = str.maketrans({",": ";", "{": "(", "}": ")", "\n": " ", "\r": " "})
# A byte that is not UTF-8, such as the micro sign that Windows software writes, is a Windows-1252 character.
CHARACTER_BY_ESCAPED_BYTE = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


def has_envi_signature(path: Path) -> bool:
    """Return whether `path` starts like an ENVI header. Other formats, such as ESRI's BIL, also use `.hdr`."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_LINE_CHARS).lstrip().upper().startswith("ENVI")


def read_header(path: Path) -> dict[str, str]:
    """Return the unparsed values of a header, including their braces, by lowercase key."""
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise InputError(f"{path.name} exceeds the limit of {MAX_HEADER_BYTES:,} bytes for a header")
    if not has_envi_signature(path):
        raise InputError(f"{path.name} is not an ENVI header; expected UTF-8 text that starts with 'ENVI'")
    text = path.read_text("utf-8-sig", "surrogateescape").translate(CHARACTER_BY_ESCAPED_BYTE)
    lines = iter(text.strip().split("\n")[1:])
    header: dict[str, str] = {}
    key = ""
    for line in lines:
        if line.lstrip().startswith("{") and header.get(key) == "":  # a list that starts on the line after its key
            del header[key]
            line = f"{key} = {line}"
        if "=" not in line or line.lstrip().startswith(";"):
            continue
        key, _, value = line.partition("=")
        key = normalize_key(key) if is_reserved_key(key) else " ".join(key.lower().split())
        value_lines = [value.strip()]
        while value_lines[0].startswith("{") and "}" not in value_lines[-1]:
            next_line = next(lines, None)
            if next_line is None or ("{" in next_line and "=" in next_line):
                raise InputError(f"unclosed brace in the value of {key!r} in {path.name}")
            value_lines.append(next_line.strip())
        # Normalize whitespace, because GDAL parses a number after a no-break space as zero.
        value = " ".join(" ".join(value_lines).split())
        if header.setdefault(key, value) != value and key != "description":
            raise InputError(f"duplicate key {key!r} with different values in {path.name}")
    return header


def write_header(path: Path, header: Mapping[str, Any]) -> None:
    """Write `header`, whose values are already in ENVI syntax."""
    path.write_text("ENVI\n" + "".join(f"{key} = {value}\n" for key, value in header.items()), "utf-8")


def parse_list(value: str) -> list[str]:
    """Split a value of the form `{a, b, c}` into its items."""
    content, _, _ = value.partition("}")
    return [item.strip() for item in content.strip("{ ,\t").split(",")]


def parse_scalar(value: str) -> str:
    """Remove the braces and any trailing comment from a value."""
    content, _, _ = value.partition(";")
    return content.strip("{} ")


def get_number(
    header: Mapping[str, str], key: str, number_type: Callable[[str], Any] = float, default: Any = None
) -> Any:
    """Return the value of `key` as `number_type`. The key is required unless `default` is given."""
    if not header.get(key):
        if default is None:
            raise InputError(f"missing key {key!r} in the header")
        return default
    return _parse_number(parse_scalar(header[key]), key, number_type)


def get_shape(header: Mapping[str, str]) -> tuple[int, ...]:
    """Return the shape (H, W, C) that `header` declares."""
    return tuple(get_number(header, key, int) for key in SHAPE_KEYS)


def parse_metadata(header: Mapping[str, str]) -> dict[str, Any]:
    """Return the `Cube` fields in `header`, except the georeference."""
    entries = {key: value for key, value in header.items() if value.strip("{} ")}
    entries = {key: entries[alias] for alias, key in KEY_BY_ALIAS.items() if alias in entries} | entries
    band_count = get_number(header, "bands", int)
    fields = {field: get_number(entries, key) for key, field in FIELD_BY_NUMBER_KEY.items() if key in entries}
    fields |= {field: entries[key].strip("{} ") for key, field in FIELD_BY_STRING_KEY.items() if key in entries}
    for key, field in FIELD_BY_LIST_KEY.items():
        if key in entries:
            fields[field] = [_parse_number(item, key, float) for item in parse_list(entries[key])]
    if "band names" in entries:
        band_names = _parse_band_names(entries["band names"], band_count)
        fields["band_names"] = band_names
        # GDAL writes wavelengths as band names.
        matches = [match for name in band_names if (match := WAVELENGTH_NAME_PATTERN.fullmatch(name))]
        if "wavelengths" not in fields and len(matches) == len(band_names):
            fields["wavelengths"] = [float(match["value"]) for match in matches]
            fields["wavelength_units"] = matches[0]["unit"]
    return fields | {"envi_entries": select_entries(entries, band_count) or None}


def format_metadata(cube: Cube) -> dict[str, str]:
    """Return the header entries for the fields of `cube`, except the georeference."""
    metadata = cube.metadata()
    entries = {}
    for key, field in FIELD_BY_NUMBER_KEY.items():
        if field in metadata:
            entries[key] = _format_number(metadata[field])
    for key, field in FIELD_BY_STRING_KEY.items():
        if field in metadata:
            entries[key] = metadata[field].translate(DELIMITER_REPLACEMENTS)
    for key, field in FIELD_BY_LIST_KEY.items():
        if field in metadata:
            entries[key] = _format_list([_format_number(value) for value in metadata[field]])
    if cube.band_names:
        entries["band names"] = _format_list([name.translate(DELIMITER_REPLACEMENTS) for name in cube.band_names])
    for key, value in select_entries(cube.envi_entries or {}, cube.data.shape[2]).items():
        is_long_list = value.startswith("{") and len(value) > MAX_LINE_CHARS
        entries[key] = value.replace(", ", ",").replace(",", ",\n") if is_long_list else value
    return entries


def _parse_number(text: str, key: str, number_type: Callable[[str], Any]) -> Any:
    try:
        return number_type(text)
    except ValueError:
        raise InputError(f"expected a number for {key!r} in the header, got {text[:MAX_QUOTED_CHARS]!r}") from None


def _parse_band_names(value: str, band_count: int) -> list[str]:
    """Split a list whose items can be empty. An empty item beyond `band_count` is a trailing comma."""
    content, _, _ = value.partition("}")
    names = [name.strip() for name in content.lstrip("{").split(",")]
    return names[:-1] if len(names) > band_count and not names[-1] else names


def _format_number(value: float | np.bool_) -> str:
    return repr(float(value)).removesuffix(".0")


def _format_list(items: list[str]) -> str:
    return "{\n" + ",\n".join(items) + "}"  # one item per line, because GDAL limits the line length
