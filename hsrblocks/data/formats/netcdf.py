"""Classic netCDF and netCDF-4, with the CF conventions. netCDF4 decodes the values and the coordinates."""

import logging
import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from hsrblocks.data.cube import MAX_BANDS, Cube
from hsrblocks.data.formats import CubeSelector
from hsrblocks.data.formats.attributes import (
    ATTRIBUTE_NAMES_BY_FIELD,
    CHUNK_CACHE_BYTES,
    DimensionRole,
    add_wavelength_units,
    find_band_dimension,
    get_attribute,
    get_dimension_role,
    has_wavelengths,
    read_value_fields,
)
from hsrblocks.data.formats.netcdf_grid import find_coordinate, read_grid
from hsrblocks.data.formats.variables import build_cube, find_per_band_variable, list_cube_axes, select_cube_variable
from hsrblocks.data.lazy import LazyArray, get_sliced_shape
from hsrblocks.data.nodata import detect_fill_value, is_representable
from hsrblocks.errors import InputError

Variable = Any  # netCDF4.Variable. The package is imported only when a file needs it.

CLASSIC_SIGNATURES = (b"CDF\x01", b"CDF\x02")
CDF5_SIGNATURE = b"CDF\x05"
MASK_ATTRIBUTES = ("missing_value", "valid_range", "valid_min", "valid_max")
GDAL_BAND_PATTERN = re.compile(r"Band\d+")
GDAL_STACK_NAME = "Band1..N"
GDAL_DEFAULT_BAND_NAME = "GDAL Band Number"
FIELD_BY_GDAL_BAND_ATTRIBUTE = {"wavelength": "wavelengths", "fwhm": "fwhm", "bbl": "good_bands"}

logger = logging.getLogger(__name__)


def is_classic(path: Path) -> bool:
    """Return whether `path` is in one of the netCDF formats that are not HDF5."""
    return _read_signature(path) in (*CLASSIC_SIGNATURES, CDF5_SIGNATURE)


@contextmanager
def open_file(path: Path, selector: CubeSelector, local_names: Collection[str] | None = None) -> Iterator[Cube]:
    """Open a cube. Only the variables in `local_names`, if it is given, are read: others are stored in other files."""
    import netCDF4

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about skipped variables of other types
        file = netCDF4.Dataset(path.absolute())
    with file:
        file.set_auto_chartostring(False)
        sources = {name: source for name, source in _walk_variables(file) if local_names is None or name in local_names}
        if local_names is None:
            _check_complete(path, sources)
        yield _open_cube(sources, selector, path)


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(CDF5_SIGNATURE))


def _walk_variables(group: Any, prefix: str = "") -> Iterator[tuple[str, Variable]]:
    """Yield the path and the variable of each array of numbers or strings."""
    for name, source in group.variables.items():
        if isinstance(source.datatype, np.dtype) or (source.dtype is str and source.size <= MAX_BANDS):
            yield prefix + name, source
    for name, child in group.groups.items():
        yield from _walk_variables(child, f"{prefix}{name}/")


def _check_complete(path: Path, sources: Mapping[str, Variable]) -> None:
    """Raise an error if a classic file is truncated. The netCDF library would read the missing part as zeros."""
    expected_bytes = sum(math.prod(source.shape) * source.dtype.itemsize for source in sources.values())
    actual_bytes = path.stat().st_size
    if actual_bytes < expected_bytes:
        raise InputError(f"truncated: expected more than {expected_bytes:,} bytes, got {actual_bytes:,}")
    if _read_signature(path) in CLASSIC_SIGNATURES:
        from scipy.io import netcdf_file

        netcdf_file(path, mmap=True).close()  # maps each variable at its byte offset, which also counts the header


def _open_cube(sources: Mapping[str, Variable], selector: CubeSelector, path: Path) -> Cube:
    variables = {name: _open_values(source) for name, source in sources.items()}
    attributes_by_name = {name: vars(source) for name, source in sources.items()}
    band_names = sorted(filter(GDAL_BAND_PATTERN.fullmatch, sources), key=lambda name: int(name.removeprefix("Band")))
    if len(band_names) > 1 and sources[band_names[0]].ndim == 2:
        variables[GDAL_STACK_NAME] = _stack_bands([variables[name] for name in band_names])
    name = select_cube_variable(variables, selector.variable)

    band_sources = [sources[name] for name in (band_names if name == GDAL_STACK_NAME else [name])]
    for source in band_sources:
        _prepare_reading(source, CHUNK_CACHE_BYTES // len(band_sources), path)
    source = band_sources[0]
    dimensions = [source.get_dims()[axis] for axis in list_cube_axes(source.shape)]
    coordinates = [find_coordinate(dimension) for dimension in dimensions]
    roles = [
        _get_role(dimension.name, coordinate) for dimension, coordinate in zip(dimensions, coordinates, strict=True)
    ]
    band_axis = find_band_dimension(roles)
    fields = read_value_fields(vars(source)) | {"nodata": _select_nodata(source)}
    if name == GDAL_STACK_NAME:
        selector.check_unset("a netCDF file with one variable per band")
        band_axis = 2
        fields |= _read_gdal_band_fields(band_sources)
    elif band_axis is not None and not find_per_band_variable(variables, "wavelengths", len(dimensions[band_axis])):
        wavelength_name = _find_wavelength_variable(sources, dimensions[band_axis])
        if wavelength_name:
            group_path, separator, _ = wavelength_name.rpartition("/")
            conventional_name = f"{group_path}{separator}wavelengths"
            variables[conventional_name] = variables[wavelength_name]
            attributes_by_name[conventional_name] = attributes_by_name[wavelength_name]

    cube = build_cube(variables, name, selector, path, band_axis=band_axis, **fields)
    cube = add_wavelength_units(cube, variables, attributes_by_name)
    if _has_undeclared_fill(cube, source):
        cube = replace(cube, nodata=None)  # a declared value would turn off `detect_fill_value`
    is_gdal_band = name in (GDAL_STACK_NAME, *band_names) and "GDAL" in source.group().ncattrs()
    if selector.band_axis is not None and len(dimensions) == 3:
        band_axis = selector.band_axis % 3
    spatial_axes = [axis for axis in range(len(dimensions)) if axis != band_axis]
    georeference, is_flipped = read_grid(
        source, {roles[axis]: dimensions[axis] for axis in spatial_axes}, allow_flip=is_gdal_band
    )
    data = cast(np.ndarray, _flip_rows(cube.data)) if is_flipped else cube.data
    return replace(cube, data=data, georeference=georeference or cube.georeference)


def _get_role(dimension_name: str, coordinate: Variable | None) -> DimensionRole | None:
    attributes = {} if coordinate is None else vars(coordinate)
    role = get_dimension_role(dimension_name, attributes)
    # A spatial axis of a microscope image can be in micrometers too.
    is_spectral = role is None and has_wavelengths(attributes) and str(attributes.get("units")).lower().startswith("n")
    return DimensionRole.BAND if is_spectral else role


def _find_wavelength_variable(sources: Mapping[str, Variable], dimension: Any) -> str | None:
    """Return the vector along `dimension` that has the attributes of wavelengths and is not a band width."""
    auxiliary_names = []
    for name, source in sources.items():
        if source.dimensions == (dimension.name,) and has_wavelengths(vars(source)):
            if source.name == dimension.name:
                return name
            if "wavelength" in str(vars(source).get("standard_name")):
                auxiliary_names.append(name)
    return auxiliary_names[0] if len(auxiliary_names) == 1 else None


def _is_unsigned(source: Variable) -> bool:
    return source.dtype.kind == "i" and vars(source).get("_Unsigned") in ("true", "True")


def _get_stored_dtype(source: Variable) -> np.dtype:
    return np.dtype(source.dtype.str.replace("i", "u")) if _is_unsigned(source) else source.dtype


def _select_nodata(source: Variable) -> float | None:
    """Return the one stored value that stands for all missing values of `source`, or None if it needs none."""
    import netCDF4

    attributes = vars(source)
    dtype = _get_stored_dtype(source)
    declared_values = [*np.ravel(attributes.get("_FillValue", [])), *np.ravel(attributes.get("missing_value", []))]
    declared_values += [get_attribute(attributes, "Data_Ignore_Value", "nodata")]
    for value in declared_values:
        if value is None or isinstance(value, str):
            continue
        value = _decode_stored_value(value, source)
        if is_representable(dtype, value):
            return value
    if dtype.kind not in "iu":
        return None  # masked values become NaN, and `Cube` recognizes the default fill value by its magnitude
    limits = np.iinfo(dtype)
    valid_range = [attributes.get("valid_min", limits.min), attributes.get("valid_max", limits.max)]
    valid_min, valid_max = [_decode_stored_value(value, source) for value in attributes.get("valid_range", valid_range)]
    default_value = _decode_stored_value(netCDF4.default_fillvals[source.dtype.str[1:]], source)
    has_default = dtype.itemsize > 1  # every value of a byte can be valid
    if has_default and not valid_min <= default_value <= valid_max:
        return default_value
    if valid_max < limits.max:
        return limits.max
    if valid_min > limits.min:
        return limits.min
    return default_value if has_default else None


def _has_undeclared_fill(cube: Cube, source: Variable) -> bool:
    """Return whether a corner of `cube` has a conventional fill value, and `nodata` is only netCDF's default."""
    if cube.nodata is None or {*MASK_ATTRIBUTES, *ATTRIBUTE_NAMES_BY_FIELD["nodata"]} & set(source.ncattrs()):
        return False
    ends = (slice(0, 1), slice(-1, None))
    corners = [Cube(cube.data[rows, columns]) for rows in ends for columns in ends]
    return any(np.ptp(corner.data) == 0 and detect_fill_value(corner) not in (None, cube.nodata) for corner in corners)


def _decode_stored_value(value: Any, source: Variable) -> float:
    """Return the attribute `value` as a Python number, reinterpreted as unsigned if `source` is."""
    number = np.asarray(value).item()
    return number % 2 ** (8 * source.dtype.itemsize) if _is_unsigned(source) else number


def _open_values(source: Variable) -> LazyArray:
    """Return the stored values of an image with `_select_nodata` at missing ones, or the decoded values of a vector."""
    if source.dtype is str:
        return LazyArray.from_array(np.array(source[...], str))
    if source.ndim < 2 and source.dtype.kind in "iuf":
        is_packed = "scale_factor" in source.ncattrs() or "add_offset" in source.ncattrs()
        source.set_auto_mask(False)
        return LazyArray(source.shape, float if is_packed else _get_stored_dtype(source), source.__getitem__)

    dtype = _get_stored_dtype(source)
    nodata = _select_nodata(source) if dtype.kind in "iuf" else None
    # Without these attributes, `nodata` is the only missing value and needs no replacement.
    needs_mask = any(name in source.ncattrs() for name in MASK_ATTRIBUTES) and (nodata is not None or dtype.kind == "f")

    def read(slices: tuple[slice, ...], *, mask: bool, scale: bool) -> Any:
        source.set_auto_mask(mask)
        source.set_auto_scale(scale)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # `_prepare_reading` logs them once
            return source[slices]

    def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
        if not needs_mask:
            return np.asarray(read(slices, mask=False, scale=False)).view(dtype)
        # netCDF4 applies `_Unsigned` only together with the scale, so the stored values take a second read.
        masked = read(slices, mask=True, scale=_is_unsigned(source))
        values = read(slices, mask=False, scale=False).view(dtype) if _is_unsigned(source) else masked.data
        np.copyto(values, np.nan if nodata is None else nodata, "unsafe", where=np.ma.getmask(masked))
        return values

    return LazyArray(source.shape, dtype, read_slices)


def _prepare_reading(source: Variable, cache_bytes: int, path: Path) -> None:
    """Set the chunk cache of `source`, and log the missing-data attributes that netCDF4 cannot apply."""
    if isinstance(source.chunking(), list):
        source.set_var_chunk_cache(size=cache_bytes)
    if source.dtype is str or not any(name in source.ncattrs() for name in MASK_ATTRIBUTES):
        return
    if _is_unsigned(source) and np.array_equal(vars(source).get("valid_range", ()), [0, 255]):
        return  # GDAL's way to declare unsigned bytes
    source.set_auto_maskandscale(True)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as records:
        source[(slice(0, 1),) * source.ndim]
    for message in dict.fromkeys(" ".join(str(record.message).split()) for record in records):
        logger.warning("%s: %s: %s", path, source.name, message.removeprefix("WARNING: "))


def _stack_bands(bands: Sequence[LazyArray]) -> LazyArray:
    """Return the images `bands` as one array of shape (H, W, C)."""
    dtype = np.result_type(*{band.dtype for band in bands})

    def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
        rows, columns, band_slice = slices
        planes = np.empty(get_sliced_shape([band_slice, rows, columns]), dtype)
        for plane, band in zip(planes, bands[band_slice], strict=True):
            plane[:] = band[rows, columns]
        return planes.transpose(1, 2, 0)

    return LazyArray((*bands[0].shape, len(bands)), dtype, read_slices)


def _read_gdal_band_fields(sources: Sequence[Variable]) -> dict[str, Any]:
    """Return the per-band `Cube` fields from the attributes of the variables Band1 to BandN."""
    profiles = [(source.dimensions, source.dtype, str(_select_nodata(source))) for source in sources]
    for source, profile in zip(sources, profiles, strict=True):
        if profile != profiles[0]:
            raise InputError(f"{source.name} differs from {sources[0].name} in dimensions, dtype or nodata value")
    band_attributes = [vars(source) for source in sources]
    fields: dict[str, Any] = {
        field: [float(str(attributes[name]).split()[0]) for attributes in band_attributes]
        for name, field in FIELD_BY_GDAL_BAND_ATTRIBUTE.items()
        if all(name in attributes for attributes in band_attributes)
    }
    for name, field, default in (("scale_factor", "scales", 1), ("add_offset", "offsets", 0)):
        if any(name in attributes for attributes in band_attributes):
            fields[field] = [attributes.get(name, default) for attributes in band_attributes]
    long_names = [str(attributes.get("long_name", GDAL_DEFAULT_BAND_NAME)) for attributes in band_attributes]
    if not any(name.startswith(GDAL_DEFAULT_BAND_NAME) for name in long_names):
        fields["band_names"] = long_names
    return fields | {"wavelength_units": get_attribute(band_attributes[0], "wavelength_units")}


def _flip_rows(array: Any) -> LazyArray:
    """Return a lazy view of `array` with its rows in reverse order."""
    last_row = array.shape[0] - 1

    def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
        rows = range(last_row, -1, -1)[slices[0]][::-1]
        return array[slice(rows.start, rows.stop, rows.step), *slices[1:]][::-1]

    return LazyArray(array.shape, array.dtype, read_slices)
