"""Hyperspectral cubes, file I/O, dataset splits and the degradation model."""

from hsrblocks.data.cube import Cube
from hsrblocks.data.reading import open_cube, read_cube
from hsrblocks.data.writing import write_cube

__all__ = ["Cube", "open_cube", "read_cube", "write_cube"]
