"""Fixtures of the inference tests."""

import pytest

from hsrblocks.inference import tiling


@pytest.fixture
def small_default_tiles(monkeypatch):
    """Reduce the default stride to its minimum, which is 16 pixels for a model without windows."""
    monkeypatch.setattr(tiling, "MAX_TILE_VALUES", 1)
