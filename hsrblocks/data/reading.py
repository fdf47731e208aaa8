"""Reading cubes from files, eagerly (`read_cube`) or lazily (`open_cube`)."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from hsrblocks.data.cube import Cube, check_fits_in_memory
from hsrblocks.data.formats import CubeSelector, import_reader
from hsrblocks.data.lazy import LazyArray, wrap_read_errors


def read_cube(path: str | os.PathLike, *, variable: str | None = None, band_axis: int | None = None) -> Cube:
    """Read a cube from an ENVI, GeoTIFF, MATLAB, NumPy, HDF5 or netCDF file, or from a directory of band images.

    Args:
        path: File or directory. The suffix determines the format. For ENVI, pass the header or the data file.
        variable: Name of the array to read from a .mat, .npz, HDF5 or netCDF file. Required only if several arrays
            could be the cube.
        band_axis: Band axis of the stored array, for formats that do not fix it. By default it is taken from the
            file's metadata, or else inferred from the shape and the values. If that leaves doubt, it is required.

    Returns:
        The cube, with `data` in memory as a C-contiguous array of shape (H, W, C) in the stored dtype.

    Raises:
        InputError: If the file is missing, corrupt or larger than 32 GB, or the variable or band axis is ambiguous.

    Examples:
        >>> import numpy as np
        >>> from hsrblocks import read_cube
        >>> np.savez("scene.npz", radiance=np.zeros((3, 20, 30), np.uint16), wavelengths=[450, 550, 650])
        >>> read_cube("scene.npz", variable="radiance", band_axis=0)
        Cube(20 x 30 x 3 uint16, wavelengths)
    """
    with _open_selected_cube(path, CubeSelector(variable, band_axis, in_memory=True)) as cube:
        with wrap_read_errors(Path(path)):
            check_fits_in_memory(cube.data)
        return replace(cube, data=np.require(cube.data[:], requirements=["C", "W"]))


@contextmanager
def open_cube(path: str | os.PathLike, *, variable: str | None = None, band_axis: int | None = None) -> Iterator[Cube]:
    """Open a cube lazily as a context manager, for files that are too large for `read_cube`.

    Args:
        path: File or directory, as in `read_cube`.
        variable: Name of the array to read, as in `read_cube`.
        band_axis: Band axis of the stored array, as in `read_cube`.

    Yields:
        A cube whose `data` has `shape` and `dtype` but stays on disk. `Cube.window` reads a part of it.

    Raises:
        InputError: If the file is missing or corrupt, or the variable or band axis is ambiguous.

    Examples:
        >>> import numpy as np
        >>> from hsrblocks.data import open_cube, write_cube
        >>> write_cube("scene.npy", np.zeros((20, 30, 3), np.uint16))
        >>> with open_cube("scene.npy") as cube:
        ...     cube.window(slice(0, 8), slice(10, 18))
        Cube(8 x 8 x 3 uint16)
    """
    with _open_selected_cube(path, CubeSelector(variable, band_axis)) as cube:
        yield cube


@contextmanager
def _open_selected_cube(path: str | os.PathLike, selector: CubeSelector) -> Iterator[Cube]:
    input_path = Path(path).expanduser()
    with ExitStack() as stack:
        with wrap_read_errors(input_path):
            reader = import_reader(input_path)
            cube = stack.enter_context(reader.open_file(input_path, selector))

        def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
            with wrap_read_errors(input_path):
                return cube.data[slices]

        yield replace(cube, data=cast(np.ndarray, LazyArray(cube.data.shape, cube.data.dtype, read_slices)))
