"""Files of format version 1 keep opening. Commit 557fbe6 wrote everything in `format_1/`: never regenerate it."""

import csv
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from hsrblocks import create_model, load_model
from hsrblocks.cli import app
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.run import train
from tests.compatibility.inputs import compute_golden_residual, make_cube
from tests.support import compute_relative_error

STORED = Path(__file__).with_name("format_1")
STATE_DICT_CHECKSUMS = json.loads((STORED / "state_dict_checksums.json").read_text())


def assert_contains(actual, expected):
    """Assert that `actual` has every nested key of `expected` with the same value. Later releases may add keys."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_contains(actual[key], value)
        else:
            assert actual[key] == value, key


def resume_run(name, tmp_path):
    """Finish a copy of the stored run `name`, and return its directory and the steps that were executed."""
    directory, steps = shutil.copytree(STORED / name, tmp_path / name), []
    paths = [tmp_path / "first.npy", tmp_path / "second.npy"]
    for seed, path in enumerate(paths):
        np.save(path, make_cube(seed))
    train(directory / "recipe.yaml", paths, directory, device="cpu", progress=lambda step, *_: steps.append(step))
    return directory, steps


def read_losses(path):
    with path.open(newline="") as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", ["any_bands", "fixed_bands"])
def test_checkpoint_reproduces_stored_output(name):
    model = load_model(STORED / f"{name}.safetensors")
    assert model.provenance == {"note": name}
    assert (
        compute_relative_error(compute_golden_residual(model), load_file(STORED / "outputs.safetensors")[name]) < 1e-3
    )


@pytest.mark.parametrize("name", STATE_DICT_CHECKSUMS)
def test_zoo_architecture_keeps_state_dict_keys_and_shapes(name):
    if name.startswith("swinir"):
        pytest.importorskip("spandrel")
    state_dict = create_model(name, in_chans=16).state_dict()
    shapes = sorted((key, list(value.shape)) for key, value in state_dict.items())
    assert zlib.crc32(json.dumps(shapes).encode()) == STATE_DICT_CHECKSUMS[name]


def test_spec_resolves_to_stored_values():
    assert_contains(create_model(STORED / "spec.yaml").spec, json.loads((STORED / "spec.json").read_text()))


def test_recipe_resolves_to_stored_values():
    recipe = read_recipe(STORED / "recipe.yaml")
    assert_contains(recipe.model_dump(mode="json"), json.loads((STORED / "recipe.json").read_text()))


def test_interrupted_run_resumes_to_stored_weights(tmp_path):
    directory, steps = resume_run("scenes_run", tmp_path)
    assert steps == [5, 6, 7, 8]
    expected = load_file(STORED / "scenes_run_final.safetensors")
    torch.testing.assert_close(load_file(directory / "model.safetensors"), expected, rtol=1e-3, atol=1e-5)


def test_interrupted_any_sensor_run_resumes_with_stored_losses(tmp_path):
    directory, steps = resume_run("any_sensor_run", tmp_path)
    assert steps == [5, 6, 7, 8]
    # Muon iterates in bfloat16 on some CPUs, so the weights are not portable.
    expected = read_losses(STORED / "any_sensor_run_final.csv")
    assert read_losses(directory / "log.csv") == pytest.approx(expected, rel=2e-3)


def test_study_results_render_stored_scores(tmp_path):
    arguments = ["study", str(STORED / "study_results.json"), "--out", str(tmp_path)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    (run,) = json.loads((STORED / "study_results.json").read_text())["runs"]
    (row,) = (line for line in (tmp_path / "tables.md").read_text("utf-8").splitlines() if "| hsrmamba_lite |" in line)
    assert f"{run['psnr']:.2f}" in row
