"""Conversion between a `Cube` and the named arrays of a MATLAB, NumPy or HDF5 file."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from enum import IntEnum
from pathlib import Path
from typing import Any, cast

import numpy as np

from hsrblocks.data.band_axis import find_band_axis, get_bands_last_axes
from hsrblocks.data.cube import MAX_BANDS, Cube, check_fits_in_memory, describe_array
from hsrblocks.data.formats import CubeSelector
from hsrblocks.data.georeference import Georeference
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError, make_unknown_name_error

Variables = Mapping[str, LazyArray]

CUBE_VARIABLE = "cube"
MAX_PREVIEW_BANDS = 4
MAX_LISTED_VARIABLES = 20
MAX_IMAGE_ASPECT_RATIO = 20  # a large matrix that is more elongated is taken to be a list of spectra
PER_BAND_VARIABLE_NAMES = {
    "wavelengths": ("wavelengths", "wavelength", "wl", "wvl", "wav", "lambda", "band_centers", "central_wavelength"),
    "fwhm": ("fwhm",),
    "good_bands": ("good_bands", "bbl", "good_wavelengths"),
    "scales": ("scales",),
    "offsets": ("offsets",),
    "band_names": ("band_names",),
}
SCALAR_FIELD_TYPES = {"wavelength_units": str, "units": str, "reflectance_scale": float, "nodata": float}
IMAGE_SHAPE_VARIABLE_NAMES = (("nRow", "nCol"), ("H", "W"), ("lines", "cols"))


class _CandidateScore(IntEnum):
    """Likelihood that a variable is the cube, in ascending order."""

    OTHER = 0
    SINGLE_BAND = 1
    FEW_BANDS = 2  # possibly the color preview of another variable
    CUBE = 3


def serialize_metadata(cube: Cube) -> dict[str, np.ndarray]:
    """Return the variables to store with the data of `cube`."""
    metadata = cube.metadata() | {"band_axis": 2}
    if cube.georeference:
        metadata["georeference"] = json.dumps(asdict(cube.georeference))
    return {name: np.asarray(value) for name, value in metadata.items()}


def select_cube_variable(variables: Variables, requested_name: str | None) -> str:
    """Return the name of the variable that contains the cube.

    Args:
        variables: The arrays of the file, by path.
        requested_name: Full path of the variable, or its trailing components. None selects the best candidate.

    Raises:
        InputError: If no variable matches, or several do.
    """
    if requested_name is not None:
        matches = [name for name in variables if name == requested_name.strip("/")]
        matches = matches or [name for name in variables if name.endswith(f"/{requested_name}")]
        if not matches:
            raise make_unknown_name_error("variable", requested_name, variables)
    else:
        scores = {name: _score_cube_candidate(array, variables) for name, array in variables.items()}
        # `write_cube` stores both of these variables, and its cube can have any shape.
        if CUBE_VARIABLE in scores and "band_axis" in scores and scores[CUBE_VARIABLE] < _CandidateScore.FEW_BANDS:
            return CUBE_VARIABLE
        best_score = max(scores.values(), default=_CandidateScore.OTHER)
        matches = [name for name, score in scores.items() if score == best_score > _CandidateScore.OTHER]
    if len(matches) == 1:
        return matches[0]

    listed_names = (matches or list(variables))[:MAX_LISTED_VARIABLES]
    listing = ", ".join(f"{name} ({describe_array(variables[name])})" for name in listed_names)
    if not matches:
        raise InputError(f"no variable is a cube; the file contains {listing or 'no arrays'}")
    raise InputError(f"several variables could be the cube: {listing}; select one with variable (CLI: --variable)")


def build_cube(
    variables: Variables,
    name: str,
    selector: CubeSelector,
    path: Path,
    *,
    band_axis: int | None = None,
    **format_fields: Any,
) -> Cube:
    """Build a lazy cube from one variable, with the metadata in the other variables.

    Args:
        variables: The arrays of the file, by path.
        name: Name of the variable that contains the cube.
        selector: The user's arguments. Its `band_axis` takes precedence over the file's.
        path: Path of the file, for log messages.
        band_axis: Band axis according to the format's own metadata.
        **format_fields: `Cube` fields from the format's own metadata. None values are ignored.
    """
    fields = _read_scalar_fields(variables)
    fields |= {field: value for field, value in format_fields.items() if value is not None}

    if selector.in_memory:
        check_fits_in_memory(variables[name])
    array, implied_band_axis = _reshape_to_3d(variables, name)
    band_axis_hints = [  # in order of precedence
        selector.band_axis,
        band_axis,
        implied_band_axis,
        _read_scalar(variables, "band_axis") if name == CUBE_VARIABLE else None,
        _find_wavelength_axis(array, variables),
    ]
    band_axis = next((int(hint) for hint in band_axis_hints if hint is not None), None)
    if band_axis is None:
        band_axis = find_band_axis(array, str(path), fields.get("nodata"))
    array = array.permute(get_bands_last_axes(band_axis))

    band_count = Cube(cast(np.ndarray, array)).data.shape[2]  # checks the size limits before any vector is read
    fields |= _read_per_band_fields(variables, band_count)
    for field in ("scales", "offsets"):
        if np.size(fields.get(field, ())) == 1:
            fields[field] = np.full(band_count, fields[field])
    return Cube(cast(np.ndarray, array), **fields)


def list_cube_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes of an array, without as many axes of length 1 as it has more than three."""
    dropped_axes = [axis for axis, size in enumerate(shape) if size == 1][: max(len(shape) - 3, 0)]
    return [axis for axis in range(len(shape)) if axis not in dropped_axes]


def find_per_band_variable(variables: Variables, field: str, band_count: int) -> str | None:
    """Return the name of the first vector that has `band_count` values and a conventional name for `field`."""
    for name, array in variables.items():
        is_vector = math.prod(array.shape) == max(array.shape, default=1) == band_count
        has_expected_dtype = array.dtype.kind in ("SU" if field == "band_names" else "iuf")
        if is_vector and has_expected_dtype and name.split("/")[-1].lower() in PER_BAND_VARIABLE_NAMES[field]:
            return name
    return None


def _read_scalar(variables: Variables, name: str) -> Any:
    return variables[name][()].item() if name in variables and math.prod(variables[name].shape) == 1 else None


def _read_scalar_fields(variables: Variables) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, field_type in SCALAR_FIELD_TYPES.items():
        if (value := _read_scalar(variables, field)) is not None:
            fields[field] = field_type(value)
    if georeference_json := _read_scalar(variables, "georeference"):
        arguments = json.loads(georeference_json)
        arguments["control_points"] = tuple(map(tuple, arguments["control_points"]))
        fields["georeference"] = Georeference(**arguments)
    return fields


def _read_per_band_fields(variables: Variables, band_count: int) -> dict[str, np.ndarray]:
    wavelength_name = find_per_band_variable(variables, "wavelengths", band_count) or ""
    fields = {}
    for field in PER_BAND_VARIABLE_NAMES:
        name = find_per_band_variable(variables, field, band_count)
        if not name:
            continue
        if field == "fwhm" and _get_group_path(name) != _get_group_path(wavelength_name):
            continue  # it may be in other units than the wavelengths
        values = variables[name][:].ravel()
        fields[field] = np.char.rstrip(values.astype(str)) if field == "band_names" else values
    return fields


def _get_group_path(name: str) -> str:
    group_path, _, _ = name.rpartition("/")
    return group_path


def _find_wavelength_axis(array: LazyArray, variables: Variables) -> int | None:
    """Return the axis whose length equals that of a wavelength vector, if there is exactly one."""
    axes = [axis for axis, size in enumerate(array.shape) if find_per_band_variable(variables, "wavelengths", size)]
    return axes[0] if len(axes) == 1 else None


def _find_image_shape(array: LazyArray, variables: Variables) -> tuple[int, int] | None:
    """Return (H, W) if `array` is a matrix with one spectrum per pixel, as in the unmixing benchmarks."""
    for height_name, width_name in IMAGE_SHAPE_VARIABLE_NAMES:
        height = _read_scalar(variables, height_name)
        width = _read_scalar(variables, width_name)
        if height and width and len(array.shape) == 2 and int(height) * int(width) in array.shape:
            return int(height), int(width)
    return None


def _score_cube_candidate(array: LazyArray, variables: Variables) -> _CandidateScore:
    squeezed_shape = [size for size in array.shape if size != 1]
    if array.dtype.kind not in "iuf" or 0 in squeezed_shape:
        return _CandidateScore.OTHER
    if len(squeezed_shape) == 3 or (len(squeezed_shape) == 2 and _find_image_shape(array, variables)):
        return _CandidateScore.CUBE if min(squeezed_shape) > MAX_PREVIEW_BANDS else _CandidateScore.FEW_BANDS
    if len(squeezed_shape) == 2 or len(array.shape) == 3:
        return _CandidateScore.SINGLE_BAND
    return _CandidateScore.OTHER


def _reshape_to_3d(variables: Variables, name: str) -> tuple[LazyArray, int | None]:
    """Return the variable `name` with exactly three axes, and its band axis if the reshaping implies one."""
    array = variables[name]
    if image_shape := _find_image_shape(array, variables):
        check_fits_in_memory(array)
        spectra = array[:].T if array.shape[1] == math.prod(image_shape) else array[:]  # (pixels, bands)
        return LazyArray.from_array(spectra.reshape((*image_shape, -1), order="F")), 2

    axes = list_cube_axes(array.shape)
    if len(axes) == 3:
        return array.permute(axes), None
    if len(axes) != 2:
        raise InputError(f"expected {name} to have 3 axes, or 2 for a single band, got {describe_array(array)}")
    if max(array.shape) > MAX_BANDS and min(array.shape) * MAX_IMAGE_ASPECT_RATIO < max(array.shape):
        raise InputError(
            f"{name} ({describe_array(array)}) appears to be a list of spectra; "
            "store the image shape in the variables nRow and nCol"
        )
    return array.permute([*axes, None]), 2
