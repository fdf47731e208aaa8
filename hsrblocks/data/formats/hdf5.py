"""HDF5, with the attributes of NEON reflectance files. A file with CF metadata is passed on to `netcdf`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from hsrblocks.data.cube import Cube
from hsrblocks.data.formats import CubeSelector, netcdf
from hsrblocks.data.formats.attributes import (
    CHUNK_CACHE_BYTES,
    add_wavelength_units,
    decode_value,
    find_band_dimension,
    get_dimension_role,
    read_value_fields,
)
from hsrblocks.data.formats.variables import build_cube, list_cube_axes, select_cube_variable
from hsrblocks.data.georeference import Georeference
from hsrblocks.data.lazy import LazyArray
from hsrblocks.errors import InputError

# The attributes that only the netCDF reader decodes. DIMENSION_LIST attaches coordinates to a dataset.
CF_ATTRIBUTES = ("DIMENSION_LIST", "_Unsigned", *netcdf.MASK_ATTRIBUTES)


@contextmanager
def open_file(path: Path, selector: CubeSelector) -> Iterator[Cube]:
    local_names = None
    if not netcdf.is_classic(path):
        if not h5py.is_hdf5(path):
            raise InputError("not an HDF5 or netCDF file; convert HDF4 with h4toh5")
        with h5py.File(path, rdcc_nbytes=CHUNK_CACHE_BYTES) as file:
            datasets = find_datasets(file)
            if not any(name in item.attrs for item in datasets.values() if item.ndim > 1 for name in CF_ATTRIBUTES):
                yield _open_cube(datasets, selector, path)
                return
        local_names = set(datasets)
    with netcdf.open_file(path, selector, local_names) as cube:
        yield cube


def find_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Return the datasets by path, except null, external and virtual ones, whose values are not in `file`."""
    datasets = {}

    def visit_item(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None and not item.external and not item.is_virtual:
            datasets[name] = item

    file.visititems(visit_item)
    return datasets


def _open_cube(datasets: Mapping[str, h5py.Dataset], selector: CubeSelector, path: Path) -> Cube:
    variables = {name: LazyArray.from_array(dataset) for name, dataset in datasets.items()}
    name = select_cube_variable(variables, selector.variable)
    dataset = datasets[name]
    roles = [get_dimension_role(dataset.dims[axis].label, {}) for axis in list_cube_axes(dataset.shape)]
    cube = build_cube(
        variables,
        name,
        selector,
        path,
        band_axis=find_band_dimension(roles),
        georeference=_read_neon_georeference(datasets),
        **read_value_fields(dataset.attrs),
    )
    return add_wavelength_units(cube, variables, {name: dataset.attrs for name, dataset in datasets.items()})


def _read_neon_georeference(datasets: Mapping[str, h5py.Dataset]) -> Georeference | None:
    """Parse the ENVI `map info` string and the EPSG code that NEON stores as datasets."""
    dataset_by_name = {path.split("/")[-1].lower(): dataset for path, dataset in datasets.items() if dataset.size == 1}
    if "map_info" not in dataset_by_name:
        return None
    from hsrblocks.data.formats.envi.gdal_metadata import parse_georeference  # deferred, because it loads GDAL

    map_info = decode_value(dataset_by_name["map_info"][()]).strip("{} ")
    georeference = parse_georeference({"map info": "{" + map_info + "}"})
    if georeference and "epsg code" in dataset_by_name:
        epsg_code = int(decode_value(dataset_by_name["epsg code"][()]))
        return replace(georeference, crs=f"EPSG:{epsg_code}")
    return georeference
