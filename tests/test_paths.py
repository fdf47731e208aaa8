import errno
import os
import runpy
import shutil
import stat

import pytest

from hsrblocks import paths
from hsrblocks.errors import InputError

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX file semantics")


@pytest.mark.parametrize("data_parent", ["hsrblocks", "."], ids=["wheel", "checkout"])
def test_bundled_directories_are_found_in_wheel_and_checkout(tmp_path, data_parent):
    (tmp_path / "hsrblocks").mkdir()
    (tmp_path / data_parent / "zoo").mkdir()
    namespace = runpy.run_path(shutil.copy(paths.__file__, tmp_path / "hsrblocks"))
    assert namespace["ZOO_DIRECTORY"] == tmp_path / data_parent / "zoo"
    assert namespace["RECIPES_DIRECTORY"] == tmp_path / data_parent / "recipes"


def write_text(path, text):
    with paths.write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


@requires_posix
def test_write_atomically_rejects_existing_file_behind_missing_directory(tmp_path):
    (tmp_path / "scene.txt").write_text("old")
    with pytest.raises(InputError, match="through a directory that does not exist"):
        write_text(tmp_path / "missing" / ".." / "scene.txt", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"scene.txt": "old"}

    write_text(tmp_path / "missing" / ".." / "other.txt", "new")
    assert (tmp_path / "other.txt").read_text() == "new"


@requires_posix
def test_write_atomically_preserves_target_of_symbolic_link(tmp_path):
    (tmp_path / "target.txt").write_text("old")
    (tmp_path / "link.txt").symlink_to("target.txt")
    write_text(tmp_path / "link.txt", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"target.txt": "old", "link.txt": "new"}


@requires_posix
def test_write_atomically_rejects_special_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe is not a regular file"):
        write_text(tmp_path / "pipe", "new")
    assert (tmp_path / "pipe").is_fifo()


@requires_posix
def test_write_atomically_preserves_permissions(tmp_path):
    (tmp_path / "private.txt").touch(0o600)
    write_text(tmp_path / "private.txt", "new")
    assert stat.S_IMODE((tmp_path / "private.txt").stat().st_mode) == 0o600


def test_write_atomically_names_output_if_disk_is_full(tmp_path):
    with pytest.raises(OSError, match="No space left") as caught, paths.write_atomically(tmp_path / "out.txt"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.filename == str(tmp_path / "out.txt")
    assert not list(tmp_path.iterdir())
