import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of real cubes, which contains train/, test/ and files/. Skip the test if it is not set."""
    if not os.environ.get("HSRBLOCKS_TEST_DATA"):
        pytest.skip("HSRBLOCKS_TEST_DATA is not set")
    return Path(os.environ["HSRBLOCKS_TEST_DATA"])
