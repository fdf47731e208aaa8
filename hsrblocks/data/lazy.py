"""Lazy arrays, which read from disk when they are sliced."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hsrblocks.errors import InputError

MAX_CAUSE_CHARS = 200


class LazyArray:
    """Read-only array proxy. Indexing it with slices returns a NumPy array in native byte order.

    Args:
        shape: Shape of the array.
        dtype: Stored dtype. Booleans are exposed as uint8.
        read_slices: Reads the values, given one slice per axis with explicit start, stop and step.
    """

    def __init__(
        self, shape: Sequence[int], dtype: Any, read_slices: Callable[[tuple[slice, ...]], np.ndarray]
    ) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(np.uint8) if np.dtype(dtype).kind == "b" else np.dtype(dtype).newbyteorder("=")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._read_slices = read_slices

    @classmethod
    def from_array(cls, array: Any) -> "LazyArray":
        """Wrap an object that has `shape`, `dtype` and `__getitem__`, such as an HDF5 dataset."""
        return cls(array.shape, array.dtype, array.__getitem__)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (len(self.shape) - len(key))
        slices = tuple(slice(*axis_slice.indices(size)) for axis_slice, size in zip(key, self.shape, strict=True))
        return np.asarray(self._read_slices(slices), self.dtype)

    def permute(self, axes: Sequence[int | None]) -> "LazyArray":
        """Return a lazy view with the given `axes`. None inserts an axis, and an axis of length 1 can be omitted."""
        source_axes = range(len(self.shape))
        kept_axes = [axis for axis in axes if axis is not None]
        dropped_axes = [axis for axis in source_axes if axis not in kept_axes]

        def read_slices(slices: tuple[slice, ...]) -> np.ndarray:
            slice_by_axis = dict(zip(axes, slices, strict=True))
            values = self[tuple(slice_by_axis.get(axis, slice(None)) for axis in source_axes)]
            shape = [1 if axis is None else values.shape[axis] for axis in axes]
            return values.transpose(kept_axes + dropped_axes).reshape(shape)

        return LazyArray([1 if axis is None else self.shape[axis] for axis in axes], self.dtype, read_slices)


def get_sliced_shape(slices: Sequence[slice]) -> list[int]:
    """Return the shape that `slices` select. Each must have an explicit start, stop and step."""
    return [len(range(axis_slice.start, axis_slice.stop, axis_slice.step)) for axis_slice in slices]


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Re-raise exceptions as an `InputError` that names `path`, except `PermissionError` and `MemoryError`.

    The catch is broad because each I/O library raises its own exception types for a corrupt file.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:MAX_CAUSE_CHARS] or type(error).__name__
        raise InputError(f"{path}: truncated, corrupt or not in the format of its suffix ({cause})") from error
