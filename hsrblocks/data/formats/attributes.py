"""The attributes and dimension names that HDF5 and netCDF files share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats.variables import PER_BAND_VARIABLE_NAMES, Variables, find_per_band_variable

Attributes = Mapping[str, Any]

CHUNK_CACHE_BYTES = 2**27  # so that adjacent tiles do not decompress the same chunks again
ATTRIBUTE_NAMES_BY_FIELD = {
    "nodata": ("_FillValue", "Data_Ignore_Value", "nodata"),
    "scales": ("scale_factor",),
    "offsets": ("add_offset",),
    "reflectance_scale": ("Scale_Factor",),
    "units": ("units", "Units"),
}
WAVELENGTH_STANDARD_NAMES = ("radiation_wavelength", "sensor_band_central_radiation_wavelength")
WAVELENGTH_UNITS = (
    *("nm", "nanometer", "nanometers", "nanometre", "nanometres"),
    *("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "micron", "microns"),
    *("micrometer", "micrometers", "micrometre", "micrometres"),
)


class DimensionRole(Enum):
    """What a dimension indexes."""

    X = auto()
    Y = auto()
    BAND = auto()


# Lowercase dimension names, and values of the CF attributes `axis`, `standard_name` and `units`.
LONGITUDE_TERMS = ("lon", "longitude", "degrees_east", "degree_east")
TERMS_BY_ROLE = {
    DimensionRole.X: ("x", "easting", "projection_x_coordinate", "grid_longitude", *LONGITUDE_TERMS),
    DimensionRole.Y: ("y", "northing", "projection_y_coordinate", "grid_latitude", "lat", "latitude", "degrees_north"),
    DimensionRole.BAND: ("band", "bands", "channel", "channels", *PER_BAND_VARIABLE_NAMES["wavelengths"]),
}


def get_attribute(attributes: Attributes, *names: str) -> Any:
    """Return the first of the attributes `names` that exists, or None."""
    return next((decode_value(attributes[name]) for name in names if name in attributes), None)


def decode_value(stored_value: Any) -> Any:
    """Convert a one-element array to a Python scalar, and bytes to a string."""
    value = np.asarray(stored_value).item() if np.size(stored_value) == 1 else stored_value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_value_fields(attributes: Attributes) -> dict[str, Any]:
    """Return the `Cube` fields that describe the values of a variable. A missing field is None."""
    return {field: get_attribute(attributes, *names) for field, names in ATTRIBUTE_NAMES_BY_FIELD.items()}


def add_wavelength_units(cube: Cube, variables: Variables, attributes_by_name: Mapping[str, Attributes]) -> Cube:
    """Return `cube` with the units of its wavelength variable, if it has one."""
    name = find_per_band_variable(variables, "wavelengths", cube.data.shape[2])
    units = name and get_attribute(attributes_by_name[name], "units", "Units")
    return replace(cube, wavelength_units=units) if units else cube


def list_dimension_terms(name: str, coordinate_attributes: Attributes) -> list[str]:
    """Return the lowercase strings that describe a dimension, the most reliable first."""
    values = [get_attribute(coordinate_attributes, key) for key in ("axis", "standard_name", "units")]
    return [str(term).lower() for term in (*values, name)]


def has_wavelengths(attributes: Attributes) -> bool:
    """Return whether the units or the standard name of a variable are those of a wavelength."""
    return any(term in WAVELENGTH_UNITS + WAVELENGTH_STANDARD_NAMES for term in list_dimension_terms("", attributes))


def get_dimension_role(name: str, coordinate_attributes: Attributes) -> DimensionRole | None:
    """Return the role that the name of a dimension or the attributes of its coordinate variable indicate."""
    for term in list_dimension_terms(name, coordinate_attributes):
        for role, role_terms in TERMS_BY_ROLE.items():
            if term in role_terms:
                return role
    return None


def find_band_dimension(roles: Sequence[DimensionRole | None]) -> int | None:
    """Return the band axis if the `roles` of the dimensions determine it."""
    if DimensionRole.BAND in roles:
        return roles.index(DimensionRole.BAND)
    return roles.index(None) if len(roles) == 3 and roles.count(None) == 1 else None
