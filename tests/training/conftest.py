import pytest

from tests.training.support import TINY_RECIPE, make_scene, save_cube, write_yaml


@pytest.fixture
def cube(tmp_path):
    return save_cube(tmp_path / "cube.npy", make_scene())


@pytest.fixture
def tiny(tmp_path):
    return write_yaml(tmp_path / "tiny.yaml", TINY_RECIPE)
