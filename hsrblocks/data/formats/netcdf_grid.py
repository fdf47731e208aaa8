"""The georeference of a netCDF variable, which GDAL derives from its coordinates and its CF grid mapping.

GDAL expects a variable to end in (y, x) and its coordinates to be labeled. It is therefore given a stub file that
has this form, with the grid of the variable and none of its values.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from hsrblocks.data.formats.attributes import LONGITUDE_TERMS, DimensionRole, get_attribute, list_dimension_terms
from hsrblocks.data.georeference import Georeference

DEFAULT_GRID_MAPPING_NAMES = ("spatial_ref", "crs")
DEFAULT_GEOGRAPHIC_CRS = "EPSG:4326"
KILOMETER_UNITS = ("km", "kilometer", "kilometers", "kilometre", "kilometres")
PROJECTED_ATTRIBUTES = {
    "y": {"standard_name": "projection_y_coordinate"},
    "x": {"standard_name": "projection_x_coordinate"},
}
GEOGRAPHIC_ATTRIBUTES = {
    "y": {"standard_name": "latitude", "units": "degrees_north"},
    "x": {"standard_name": "longitude", "units": "degrees_east"},
}


def find_coordinate(dimension: Any) -> Any:
    """Return the numeric coordinate variable of a netCDF `dimension`, or None."""
    variable = dimension.group().variables.get(dimension.name)
    is_coordinate = variable is not None and variable.dimensions == (dimension.name,)
    return variable if is_coordinate and np.issubdtype(variable.dtype, np.number) else None


def read_grid(
    source: Any, dimension_by_role: Mapping[DimensionRole | None, Any], *, allow_flip: bool
) -> tuple[Georeference | None, bool]:
    """Read the georeference of a netCDF variable.

    Args:
        source: The variable.
        dimension_by_role: Its row dimension, then its column dimension.
        allow_flip: Whether to describe the rows in GDAL's order, which is north-up, instead of the stored order.

    Returns:
        The georeference or None, and whether it requires the stored rows to be reversed.
    """
    if dimension_by_role.keys() != {DimensionRole.X, DimensionRole.Y}:
        return None, False
    dimensions = {"y": dimension_by_role[DimensionRole.Y], "x": dimension_by_role[DimensionRole.X]}
    coordinates = {name: find_coordinate(dimension) for name, dimension in dimensions.items()}
    has_coordinates = None not in coordinates.values()
    grid_mapping = _find_grid_mapping(source)
    if not has_coordinates and grid_mapping is None:
        return None, allow_flip  # GDAL writes an image without coordinates bottom-up
    centers = {name: _read_even_centers(coordinate) for name, coordinate in coordinates.items() if has_coordinates}
    if any(values is None for values in centers.values()):
        return None, False

    x_terms = list_dimension_terms(dimensions["x"].name, vars(coordinates["x"]) if has_coordinates else {})
    is_geographic = any(term in LONGITUDE_TERMS for term in x_terms)
    georeference, is_bottom_up = _read_stub(dimensions, coordinates, centers, grid_mapping, is_geographic)
    is_flipped = is_bottom_up and allow_flip
    if georeference is None or georeference.transform is None:
        return georeference, is_flipped
    transform = np.reshape(georeference.transform, (2, 3))  # maps (column, row, 1) to (x, y)
    if is_bottom_up and has_coordinates and not allow_flip:
        transform = transform @ [[1, 0, 0], [0, -1, len(dimensions["y"])], [0, 0, 1]]
    if next(iter(dimension_by_role)) is DimensionRole.X:
        transform = transform[:, [1, 0, 2]]
    crs = georeference.crs or (DEFAULT_GEOGRAPHIC_CRS if is_geographic else None)
    return replace(georeference, transform=tuple(transform.ravel()), crs=crs), is_flipped


def _find_grid_mapping(source: Any) -> Any:
    """Return the grid mapping variable of `source`, which is in its group or in a parent, or None."""
    reference = get_attribute(vars(source), "grid_mapping")
    # The extended form of the attribute is "name: x y ...", and the name can be a path.
    names = [str(reference).split(":")[0].split("/")[-1].strip()] if reference else DEFAULT_GRID_MAPPING_NAMES
    group = source.group()
    while group is not None:
        for name in names:
            if name in group.variables:
                return group.variables[name]
        group = group.parent
    return None


def _read_even_centers(coordinate: Any) -> np.ndarray | None:
    """Return the pixel centers without rounding errors, or None if they are not evenly spaced."""
    centers = np.asarray(coordinate[:], float)
    even_centers, step = np.linspace(centers[0], centers[-1], len(centers), retstep=True)
    return even_centers if np.abs(centers - even_centers).max() < abs(step) / 2 else None


def _read_stub(
    dimensions: Mapping[str, Any],
    coordinates: Mapping[str, Any],
    centers: Mapping[str, Any],
    grid_mapping: Any,
    is_geographic: bool,
) -> tuple[Georeference | None, bool]:
    """Write the grid to a temporary file. Return GDAL's georeference, and whether GDAL reverses the rows."""
    import netCDF4

    from hsrblocks.data.formats import gdal

    default_attributes = GEOGRAPHIC_ATTRIBUTES if is_geographic else PROJECTED_ATTRIBUTES
    mapping_attributes = {} if grid_mapping is None else dict(vars(grid_mapping))
    mapping_attributes.pop("_FillValue", None)
    units = {name: get_attribute(vars(coordinates[name]), "units") for name in centers}
    if centers:
        mapping_attributes.pop("GeoTransform", None)  # a crop in xarray leaves it unchanged
    if units.get("x") in KILOMETER_UNITS and not {"crs_wkt", "spatial_ref"} & mapping_attributes.keys():
        # CF gives the false origin in the units of the coordinates, but GDAL takes it as meters.
        centers = {name: 1000 * values for name, values in centers.items()}
        units = dict.fromkeys(units, "m")
        for key in {"false_easting", "false_northing"} & mapping_attributes.keys():
            mapping_attributes[key] = 1000 * float(mapping_attributes[key])

    with TemporaryDirectory() as directory:
        path = Path(directory, "grid.nc")
        with netCDF4.Dataset(path, "w") as stub:
            stub.Conventions = "CF-1.8"
            for name, dimension in dimensions.items():
                stub.createDimension(name, len(dimension))
            for name, values in centers.items():
                coordinate = stub.createVariable(name, "f8", (name,))
                coordinate.setncatts(({"units": units[name]} if units[name] else {}) | default_attributes[name])
                coordinate[:] = values
            image = stub.createVariable("image", "u1", ("y", "x"), chunksizes=(1, len(dimensions["x"])), fill_value=0)
            image[0, 0] = 1  # marks the first stored row
            if grid_mapping is not None:
                stub.createVariable("crs", "i4").setncatts(mapping_attributes)
                image.grid_mapping = "crs"
        with gdal.open_dataset(path, "netCDF") as dataset:
            return gdal.read_georeference(dataset), not dataset.read(1, window=((0, 1), (0, 1))).item()
