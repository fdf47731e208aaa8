"""Access to GDAL through rasterio: lazy pixel reads, georeferences and band metadata."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetReader, MemoryFile
from rasterio.rpc import RPC

from hsrblocks.data.cube import Cube
from hsrblocks.data.georeference import Georeference
from hsrblocks.data.lazy import LazyArray, get_sliced_shape
from hsrblocks.data.nodata import compute_valid_mask
from hsrblocks.errors import InputError

Window = tuple[tuple[int, int], tuple[int, int]]  # (start, stop) of the rows and of the columns

CACHE_BYTES = 2**27  # GDAL's default is 5% of the physical memory
MASK_ROWS_PER_CHUNK = 256

# The `Cube` field for each tag or dataset attribute that GDAL and QGIS use.
FIELD_BY_BAND_TAG = {"wavelength": "wavelengths", "fwhm": "fwhm", "bbl": "good_bands"}
FIELD_BY_IMAGERY_TAG = {"CENTRAL_WAVELENGTH_UM": "wavelengths", "FWHM_UM": "fwhm"}
FIELD_BY_ATTRIBUTE = {"descriptions": "band_names", "scales": "scales", "offsets": "offsets"}
REFLECTANCE_SCALE_TAG = "reflectance_scale_factor"
MICROMETERS_PER_UNIT = {
    **dict.fromkeys(["nm", "nanometers", "nanometres", "nanometer"], 1e-3),
    **dict.fromkeys(["um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m"], 1.0),
    **dict.fromkeys(["microns", "micron", "micrometers", "micrometres", "micrometer"], 1.0),
}


class _DatasetReader(DatasetReader):
    """A reader whose `read` takes linear time in the band count. rasterio builds and searches `indexes` per band."""

    @property
    def indexes(self) -> range:
        return range(1, self.count + 1)


@contextmanager
def open_dataset(path: Path | str | MemoryFile, driver: str, mode: str = "r", **profile: Any) -> Iterator[Any]:
    """Open a rasterio dataset. `driver` is required because some drivers follow links to other files and hosts."""
    if isinstance(path, Path):
        check_utf8_path(path)
        path = str(path.absolute())
    # By default GDAL lists the directory to find sidecars, which takes quadratic time over all of its files.
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN=True):
        with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            if mode == "r":
                dataset = _DatasetReader(path, driver=driver, **profile)
            elif isinstance(path, MemoryFile):
                dataset = path.open(driver, **profile)
            else:
                dataset = rasterio.open(path, mode, driver, **profile)
        with dataset:
            yield dataset


def check_utf8_path(path: Path) -> None:
    """Raise an `InputError` if the absolute form of `path` is not valid UTF-8, because GDAL cannot open it."""
    for name in path.absolute().parts:
        try:
            name.encode()
        except UnicodeEncodeError:
            raise InputError(f"GDAL requires a UTF-8 path, got the name {os.fsencode(name)!r}; rename it") from None


def make_lazy_array(shape: Sequence[int], dtype: Any, read_window: Callable[[Window], np.ndarray]) -> LazyArray:
    """Return a lazy (H, W, C) array, given a function that reads a window as (C, rows, columns)."""

    def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
        rows, columns, bands = slices
        values = np.asarray(read_window(_make_window(rows, columns))).transpose(1, 2, 0)
        return values[:: rows.step, :: columns.step, bands]

    return LazyArray(shape, dtype, read_slices)


def open_image_stack(images: Mapping[str, tuple[Path | str, str]]) -> tuple[LazyArray, dict[str, Any]]:
    """Open grayscale images, such as the files of a directory or the pages of a TIFF, as one array.

    Args:
        images: Path and GDAL driver of each image, by the name to use in error messages.

    Returns:
        A lazy array of shape (images, H, W), and the `Cube` fields that apply if each image is a band. If an
            alpha channel or a mask hides any pixel, the array is floating point with NaN as nodata.

    Raises:
        InputError: If the images differ in size, dtype, nodata value or georeference.
    """
    profiles = {}
    scales = []
    offsets = []
    is_masked = False
    for name, (path, driver) in images.items():
        with open_dataset(path, driver) as dataset:
            nodata = dataset.nodata
            # Compare nodata as a string, because NaN does not equal itself.
            profiles[name] = (dataset.shape, dataset.dtypes[0], str(nodata), read_georeference(dataset))
            scales.append(dataset.scales[0])
            offsets.append(dataset.offsets[0])
            is_masked = is_masked or _has_masked_pixels(dataset)
    first_name, first_profile = next(iter(profiles.items()))
    for name, profile in profiles.items():
        if profile != first_profile:
            raise InputError(f"{name} differs from {first_name} in size, dtype, nodata value or georeference")
    image_shape, dtype, _, georeference = first_profile
    dtype = np.promote_types(dtype, np.float32) if is_masked else dtype

    def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
        image_slice, rows, columns = slices
        values = np.empty(get_sliced_shape(slices), dtype)
        # Reopen each image for each read, because there can be more images than file descriptors.
        for plane, name in zip(values, list(images)[image_slice], strict=True):
            path, driver = images[name]
            with open_dataset(path, driver) as dataset:
                image = _read_grayscale(name, dataset, _make_window(rows, columns), is_masked)
            plane[:] = image[:: rows.step, :: columns.step]
        return values

    fields = {
        "scales": np.array(scales) if set(scales) != {1} else None,
        "offsets": np.array(offsets) if any(offsets) else None,
        "nodata": np.nan if is_masked else nodata,
        "georeference": georeference,
    }
    return LazyArray((len(images), *image_shape), dtype, read_slices), fields


def replace_invalid_with_nan(values: np.ndarray, nodata: float | None, mask: np.ndarray) -> np.ndarray:
    """Return `values` as floating point, with NaN at `nodata` and where the GDAL `mask` is zero."""
    valid = compute_valid_mask(values, nodata) & (mask != 0)
    return np.where(valid, values, np.promote_types(values.dtype, np.float32).type(np.nan))


def read_georeference(dataset: Any) -> Georeference | None:
    """Return the georeference of `dataset`, or None if it has none."""
    control_points, control_point_crs = dataset.gcps
    crs = dataset.crs or control_point_crs
    georeference = Georeference(
        transform=None if dataset.transform.is_identity else dataset.transform,
        crs=crs.to_wkt() if crs else None,
        control_points=tuple((point.row, point.col, point.x, point.y, point.z or 0.0) for point in control_points),
        rpcs=dataset.rpcs.to_dict() if dataset.rpcs else None,
    )
    return None if georeference == Georeference() else georeference


def write_georeference(dataset: Any, georeference: Georeference) -> None:
    """Store `georeference` in `dataset`. A transform takes precedence over control points."""
    crs = rasterio.CRS.from_user_input(georeference.crs) if georeference.crs else rasterio.CRS()
    if georeference.control_points and not georeference.transform:
        dataset.gcps = [GroundControlPoint(*point) for point in georeference.control_points], crs
    elif crs:
        dataset.crs = crs
    if georeference.transform:
        with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            dataset.transform = rasterio.Affine(*georeference.transform)
    if georeference.rpcs:
        dataset.rpcs = RPC(**georeference.rpcs)


def read_band_metadata(dataset: Any, band_numbers: Sequence[int] | None = None) -> dict[str, Any]:
    """Return the spectral and radiometric `Cube` fields of the bands `band_numbers` (from 1; by default all)."""
    band_numbers = band_numbers or dataset.indexes
    band_tags = [{key.lower(): value for key, value in dataset.tags(number).items()} for number in band_numbers]
    global_tags = {key.lower(): value for key, value in dataset.tags().items()} | band_tags[0]
    fields = _parse_band_tags(band_tags, FIELD_BY_BAND_TAG)
    fields["wavelength_units"] = global_tags.get("wavelength_units")

    imagery_tags = [dataset.tags(number, ns="IMAGERY") for number in band_numbers]
    imagery_fields = _parse_band_tags(imagery_tags, FIELD_BY_IMAGERY_TAG)
    micrometers_per_unit = MICROMETERS_PER_UNIT.get(str(fields["wavelength_units"]).lower())
    if "wavelengths" not in fields and imagery_fields:
        fields |= imagery_fields | {"wavelength_units": "Micrometers"}
    elif "fwhm" in imagery_fields and micrometers_per_unit:
        fields.setdefault("fwhm", [fwhm_um / micrometers_per_unit for fwhm_um in imagery_fields["fwhm"]])

    reflectance_scale = global_tags.get(REFLECTANCE_SCALE_TAG)
    names, scales, offsets, units = (
        [values[number - 1] for number in band_numbers]
        for values in (dataset.descriptions, dataset.scales, dataset.offsets, dataset.units)
    )
    return fields | {
        "band_names": [name or "" for name in names] if any(names) else None,
        "scales": scales if set(scales) != {1} else None,
        "offsets": offsets if any(offsets) else None,
        "units": (units[0] or None) if len(set(units)) == 1 else None,
        "reflectance_scale": None if reflectance_scale is None else float(reflectance_scale),
    }


def write_band_metadata(dataset: Any, cube: Cube) -> None:
    """Store the spectral and radiometric fields of `cube` in the tags and attributes of `dataset`."""
    metadata = cube.metadata()
    micrometers_per_unit = MICROMETERS_PER_UNIT.get(str(cube.wavelength_units).lower())
    unit_tags = {"wavelength_units": cube.wavelength_units} if cube.wavelength_units else {}
    for band_index in range(dataset.count):
        band_tags = {
            tag: repr(float(metadata[field][band_index])).removesuffix(".0")
            for tag, field in FIELD_BY_BAND_TAG.items()
            if field in metadata
        }
        dataset.update_tags(band_index + 1, **band_tags, **unit_tags)
        if micrometers_per_unit:
            imagery_tags = {
                tag: f"{metadata[field][band_index] * micrometers_per_unit:.10g}"
                for tag, field in FIELD_BY_IMAGERY_TAG.items()
                if field in metadata
            }
            dataset.update_tags(band_index + 1, ns="IMAGERY", **imagery_tags)

    reflectance_tags = {REFLECTANCE_SCALE_TAG: cube.reflectance_scale} if cube.reflectance_scale else {}
    dataset.update_tags(**unit_tags, **reflectance_tags)
    for attribute, field in FIELD_BY_ATTRIBUTE.items():
        if field in metadata:
            setattr(dataset, attribute, tuple(metadata[field]))
    if cube.units:
        dataset.units = [cube.units] * dataset.count


def _make_window(rows: slice, columns: slice) -> Window:
    return (rows.start, rows.stop), (columns.start, columns.stop)


def _has_masked_pixels(dataset: Any) -> bool:
    """Return whether an alpha channel or a mask hides any pixel of the image `dataset`."""
    return MaskFlags.per_dataset in dataset.mask_flag_enums[0] and not all(
        dataset.read_masks(1, window=((top, top + MASK_ROWS_PER_CHUNK), (0, dataset.width))).all()
        for top in range(0, dataset.height, MASK_ROWS_PER_CHUNK)
    )


def _read_grayscale(name: str, dataset: Any, window: Window, is_masked: bool) -> np.ndarray:
    """Read a window of a grayscale image, which may be stored as RGB or RGBA with equal color channels."""
    channels = dataset.read(window=window)
    if len(channels) > 2 and not (channels[:3] == channels[0]).all():
        raise InputError(f"{name} is a color image; expected one grayscale image per band")
    if is_masked:
        return replace_invalid_with_nan(channels[0], dataset.nodata, dataset.read_masks(1, window=window))
    return channels[0]


def _parse_band_tags(band_tags: list[dict[str, str]], field_by_tag: dict[str, str]) -> dict[str, Any]:
    """Parse the numeric tags that every band has, ignoring a unit after the number."""
    return {
        field: [float(tags[tag].split()[0]) for tags in band_tags]
        for tag, field in field_by_tag.items()
        if all(tags.get(tag) for tags in band_tags)
    }
