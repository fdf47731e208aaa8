"""Locations of the bundled data files, and atomic file writes."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from hsrblocks.errors import InputError

_PACKAGE_DIRECTORY = Path(__file__).parent
# The data directories are inside the package in a wheel, and next to it in a source checkout.
_DATA_DIRECTORY = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "zoo").is_dir() else _PACKAGE_DIRECTORY.parent

ZOO_DIRECTORY = _DATA_DIRECTORY / "zoo"
RECIPES_DIRECTORY = _DATA_DIRECTORY / "recipes"

_TEMPORARY_PREFIX = ".partial-"
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output_path(path: Path) -> None:
    """Raise an `InputError` if writing to `path` would replace something other than the regular file that it names."""
    # The caller's own checks see no file at `missing/../name`, but it resolves to `name` once `missing` is created.
    resolved_path = Path(os.path.realpath(path.parent), path.name)
    if os.path.lexists(resolved_path) and not os.path.lexists(path):
        raise InputError(f"{path} resolves to the existing {resolved_path} through a directory that does not exist")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a directory" if path.is_dir() else f"{path} is not a regular file")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the `with` block exits without an exception.

    A replaced file keeps its permissions. If `path` is a symbolic link, the link is replaced and its target is not.
    """
    check_output_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=path.parent, prefix=_TEMPORARY_PREFIX) as directory:
            temporary_path = Path(directory) / path.name
            yield temporary_path
            with suppress(OSError):  # `path` is new, or its file system has no permissions
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
    except OSError as error:
        names_no_file = error.filename is None and error.errno in _NO_SPACE_ERRNOS
        if names_no_file or _TEMPORARY_PREFIX in str(error.filename):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
