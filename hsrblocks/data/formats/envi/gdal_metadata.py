"""ENVI metadata that is converted by GDAL: the georeference, and the `.aux.xml` and `.msk` sidecars.

GDAL cannot open every header that `read_header` accepts, so it is given a one-pixel stub dataset instead of the file.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import gdal
from hsrblocks.data.formats.envi.entries import GEOREFERENCE_KEYS
from hsrblocks.data.formats.envi.header import parse_list, read_header, write_header
from hsrblocks.data.georeference import Georeference
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError

STUB_HEADER = {"samples": 1, "lines": 1, "data type": 1, "interleave": "bsq", "byte order": 0}
MAP_INFO_NUMBER_COUNT = 6  # x and y of the reference pixel, of its map position and of the pixel size
US_SURVEY_FOOT_WKT = ",0.3048006"  # its length in meters, as it appears in a WKT unit
UNKNOWN_CRS_WKT = 'LOCAL_CS["Arbitrary"'  # GDAL's placeholder for a missing projection
IDENTITY_TRANSFORM = (1, 0, 0, 0, 1, 0)
TRANSFORM_TOLERANCE_PIXELS = (1e-8, 1e-8, 1e-3)  # for the column step, the row step and the origin


@contextmanager
def open_stub_dataset(entries: Mapping[str, str], band_count: int = 1, sidecar: bytes = b"") -> Iterator[Any]:
    """Open a temporary one-pixel ENVI dataset with the header `entries` and the `.aux.xml` content `sidecar`."""
    with TemporaryDirectory() as directory:
        data_path = Path(directory) / "pixel.img"
        data_path.write_bytes(bytes(band_count + 1))  # GDAL rejects a one-byte file
        write_header(data_path.with_suffix(".hdr"), {**STUB_HEADER, "bands": band_count, **entries})
        if sidecar:
            Path(f"{data_path}.aux.xml").write_bytes(sidecar)
        with gdal.open_dataset(data_path, "ENVI") as dataset:
            yield dataset


def read_sidecar_wavelengths(data_path: Path, band_count: int) -> dict[str, Any]:
    """Return the spectral `Cube` fields that GDAL stores in `.aux.xml`, not in the header, when it converts a file."""
    sidecar_path = Path(f"{data_path}.aux.xml")
    sidecar = sidecar_path.read_bytes() if sidecar_path.is_file() else b""
    if sidecar.count(b"<PAMRasterBand") != band_count:  # missing, or left by an earlier file of the same name
        return {}
    with open_stub_dataset({}, band_count, sidecar) as dataset:
        fields = gdal.read_band_metadata(dataset)
    if "wavelengths" not in fields:
        return {}
    return {name: fields[name] for name in (*gdal.FIELD_BY_BAND_TAG.values(), "wavelength_units") if fields.get(name)}


@contextmanager
def apply_sidecar_mask(data_path: Path, cube: Cube) -> Iterator[Cube]:
    """Yield the lazy `cube` with NaN as nodata if GDAL has stored a mask for `data_path`, or else unchanged."""
    mask_path = Path(f"{data_path}.msk")
    if not mask_path.is_file():
        yield cube
        return
    with gdal.open_dataset(mask_path, "GTiff") as dataset:
        height, width, band_count = cube.data.shape
        if dataset.shape != (height, width) or dataset.count not in (1, band_count):
            raise InputError(f"expected {mask_path.name} to be a {height} x {width} mask; correct or remove it")

        def read_mask(window: gdal.Window) -> np.ndarray:
            mask = dataset.read(window=window)
            return np.broadcast_to(mask, (band_count, *mask.shape[1:]))

        mask = gdal.make_lazy_array(cube.data.shape, np.uint8, read_mask)
        data = LazyArray(
            cube.data.shape,
            np.promote_types(cube.data.dtype, np.float32),
            lambda slices: gdal.replace_invalid_with_nan(cube.data[slices], cube.nodata, mask[slices]),
        )
        yield replace(cube, data=cast(np.ndarray, data), nodata=np.nan)


def parse_georeference(header: Mapping[str, str]) -> Georeference | None:
    """Return the georeference that `header` describes, if any."""
    entries = {key: header[key] for key in GEOREFERENCE_KEYS if header.get(key, "").strip("{} ")}
    if not entries:
        return None
    if "map info" in entries:
        _check_map_info(entries["map info"])
    with open_stub_dataset(entries) as dataset:
        georeference = gdal.read_georeference(dataset)
    if georeference and (georeference.crs or "").startswith(UNKNOWN_CRS_WKT):
        return replace(georeference, crs=None)
    return georeference


def format_georeference(georeference: Georeference) -> dict[str, str]:
    """Return the header entries for `georeference`, or raise an `InputError` if they would not preserve it."""
    with TemporaryDirectory() as directory:
        data_path = Path(directory) / "map.img"
        with gdal.open_dataset(data_path, "ENVI", "w", width=1, height=1, count=1, dtype="uint8") as dataset:
            gdal.write_georeference(dataset, replace(georeference, rpcs=None))
        header = read_header(data_path.with_suffix(".hdr"))
    entries = {key: value for key, value in header.items() if key in GEOREFERENCE_KEYS}
    if georeference.transform is None:
        entries.pop("map info", None)
    elif "map info" in entries and US_SURVEY_FOOT_WKT in entries.get("coordinate system string", ""):
        # GDAL reads its own "Feet" as international feet, which shifts a state plane scene by meters.
        entries["map info"] = entries["map info"].replace("units=Feet", "units=US Feet")
    if georeference.rpcs or not _is_georeference_preserved(georeference, parse_georeference(entries) or Georeference()):
        raise InputError("ENVI does not support this georeference (such as a shear or RPCs); write a .tif instead")
    return entries


def _check_map_info(map_info: str) -> None:
    _, *values = parse_list(map_info)
    try:
        np.array(values[:MAP_INFO_NUMBER_COUNT], float).reshape(MAP_INFO_NUMBER_COUNT)
    except ValueError:
        raise InputError("expected 'map info' in the header to start with a projection name and six numbers") from None


def _is_georeference_preserved(expected: Georeference, actual: Georeference) -> bool:
    if expected.control_points:
        return len(actual.control_points) == len(expected.control_points) and bool(actual.crs) == bool(expected.crs)
    if expected.transform is None:
        return True
    expected_matrix = np.reshape(expected.transform, (2, 3))
    actual_matrix = np.reshape(actual.transform or IDENTITY_TRANSFORM, (2, 3))
    pixel_size = np.abs(expected_matrix[:, :2]).max()
    return bool((np.abs(expected_matrix - actual_matrix) <= pixel_size * np.array(TRANSFORM_TOLERANCE_PIXELS)).all())
