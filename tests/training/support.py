"""Helpers for training tests, with a scene and a recipe that train in a fraction of a second."""

import os
import sys

import numpy as np
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

from hsrblocks.cli import app

CLI_COMMAND = [sys.executable, "-m", "hsrblocks"]
TINY_RECIPE = {
    "extends": "default",
    "model": "hsrmamba_lite_x4",
    "model_options": {"width": 8, "stages": 1, "depth": 1},
    "data": {"patch": 16, "batch": 2},
    "optimizer": {"lr": 3e-3},
    "schedule": {"steps": 6},
    "log_every": 2,
}


def make_scene(seed=0, rows=64, columns=40, bands=5):
    """Return 5 x 5 squares of random spectra in digital numbers. Their edges are not aligned with the LR grid."""
    squares = np.random.default_rng(seed).uniform(200, 4000, (rows // 5 + 1, columns // 5 + 1, bands))
    return squares.repeat(5, 0).repeat(5, 1)[:rows, :columns].astype(np.float32)


def save_cube(path, cube):
    np.save(path, cube)
    return path


def write_yaml(path, values):
    path.write_text(yaml.safe_dump(values), encoding="utf-8")
    return path


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def have_same_weights(first_directory, second_directory):
    first = load_weights(first_directory)
    second = load_weights(second_directory)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def make_subprocess_env():
    """Return an environment with this process's thread count, on which the rounding of reductions depends."""
    return os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
