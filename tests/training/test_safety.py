"""`train` does not reuse a stale run, score seen pixels, replace unrelated files or change the caller's state."""

import json
import resource
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from hsrblocks import create_model, load_model, save_model
from hsrblocks.errors import InputError
from hsrblocks.training import run
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.run import train
from hsrblocks.training.run_directory import save_state
from tests.training.support import TINY_RECIPE, make_scene, run_cli, save_cube, write_yaml

OUTPUT_FILENAMES = ["data.json", "log.csv", "curve.png", "scores.json", "model.safetensors", "state.safetensors"]


@pytest.fixture(autouse=True)
def _disable_plots(monkeypatch):
    monkeypatch.setattr(run, "plot_training_curves", lambda *_: None)


def save_random_model(path):
    save_model(create_model("hsrmamba_lite_x4", in_chans=5, **TINY_RECIPE["model_options"]), path)


def remove_model_inputs(directory):
    """Convert data.json to the form that the first release wrote."""
    description = json.loads((directory / "data.json").read_text())
    del description["model_inputs"]
    (directory / "data.json").write_text(json.dumps(description))


@pytest.mark.parametrize("has_model_inputs", [True, False])
def test_train_rejects_run_of_edited_parent_spec(tiny, cube, tmp_path, has_model_inputs):
    write_yaml(tmp_path / "parent.yaml", {"extends": "hsrmamba_lite", "depth": 1})
    spec_path = write_yaml(tmp_path / "child.yaml", {"extends": "parent.yaml"})
    recipe = read_recipe(tiny, {"model": spec_path})
    scores = train(recipe, cube, tmp_path / "run")
    if not has_model_inputs:
        remove_model_inputs(tmp_path / "run")
    write_yaml(spec_path, {"extends": "parent.yaml", "description": "does not affect the model"})
    assert train(recipe, cube, tmp_path / "run") == scores
    write_yaml(tmp_path / "parent.yaml", {"extends": "hsrmamba_lite", "block": {"mixer": {"order": "window"}}})
    with pytest.raises(InputError, match=r"model\.spec\.block\.mixer\.order was '\w+', and is now 'window'"):
        train(recipe, cube, tmp_path / "run")


@pytest.mark.parametrize("key", ["start", "teacher"])
def test_train_rejects_run_of_replaced_checkpoint(tiny, cube, tmp_path, key):
    save_random_model(tmp_path / "weights.safetensors")
    recipe = read_recipe(tiny, {key: tmp_path / "weights.safetensors"})
    assert train(recipe, cube, tmp_path / "run") == train(recipe, cube, tmp_path / "run")
    save_random_model(tmp_path / "weights.safetensors")
    with pytest.raises(InputError, match=rf"{key}\.weights_crc32 was"):
        train(recipe, cube, tmp_path / "run")


@pytest.mark.parametrize("key", ["start", "teacher"])
@pytest.mark.parametrize(("test_fraction", "expected_scene"), [(0, "unseen"), (0.2, "renamed+unseen")])
def test_train_scores_only_regions_held_out_from_input_models(
    tiny, cube, tmp_path, caplog, key, test_fraction, expected_scene
):
    train(read_recipe(tiny, {"data": {"test": test_fraction}}), cube, tmp_path / "first")
    paths = [cube.rename(tmp_path / "renamed.npy"), save_cube(tmp_path / "unseen.npy", make_scene(1))]
    scores = train(read_recipe(tiny, {key: tmp_path / "first"}), paths, tmp_path / "second")
    assert scores["scene"] == expected_scene
    assert ("was trained or validated on the test region" in caplog.text) == (test_fraction == 0)
    assert load_model(tmp_path / "second").provenance[key] == load_model(tmp_path / "first").provenance


def test_train_does_not_score_cropped_and_flipped_copy_of_ancestor_training_data(tiny, cube, tmp_path):
    scene = np.random.default_rng(0).random((120, 60, 5))
    train(tiny, save_cube(tmp_path / "scene.npy", scene), tmp_path / "first")
    train(read_recipe(tiny, {"teacher": tmp_path / "first"}), cube, tmp_path / "second")
    copy_path = save_cube(tmp_path / "copy.npy", scene[:64, 50:10:-1])
    assert "psnr" not in train(read_recipe(tiny, {"start": tmp_path / "second"}), copy_path, tmp_path / "third")


def test_train_restores_global_generator(tiny, cube, tmp_path):
    expected = torch.get_rng_state()
    train(tiny, cube, tmp_path / "run")
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("filename", OUTPUT_FILENAMES)
def test_train_does_not_replace_unrelated_file(tiny, cube, tmp_path, filename, overwrite):
    (tmp_path / filename).write_text('{"user": "content"}')
    expected_paths = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=f"{filename} would be replaced"):
        train(tiny, cube, tmp_path / "missing" / "..", overwrite=overwrite)
    assert set(tmp_path.iterdir()) == expected_paths
    assert (tmp_path / filename).read_text() == '{"user": "content"}'


def test_train_does_not_overwrite_its_teacher(tiny, cube, tmp_path):
    train(tiny, cube, tmp_path / "run")
    with pytest.raises(InputError, match="would delete the teacher checkpoint"):
        train(read_recipe(tiny, {"teacher": tmp_path / "run"}), cube, tmp_path / "run", overwrite=True)


def test_train_rejects_band_directory_as_output_directory(tiny, tmp_path):
    Image.new("L", (64, 64)).save(tmp_path / "band_0.png")
    with pytest.raises(InputError, match="is also an input cube"):
        train(tiny, tmp_path, tmp_path)


def test_train_rejects_directory_of_active_run(tiny, cube, tmp_path):
    def start_second_run(*_):
        for overwrite in (False, True):
            with pytest.raises(InputError, match="in use by an active training run"):
                train(tiny, cube, tmp_path / "run", overwrite=overwrite)

    assert train(tiny, cube, tmp_path / "run", progress=start_second_run)["steps"] == 6


def test_save_state_raises_os_error_if_write_fails(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"state\.safetensors"):
            save_state(torch.zeros(2**20), tmp_path / "state.safetensors")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("size", "message"), [(7, "at least 7x7 pixels, got 4x4"), (16, "window contains nodata")])
def test_train_rejects_test_region_without_ssim_before_training(tiny, cube, tmp_path, size, message):
    test_cube = make_scene(1)[2 : size + 2, 2 : size + 2]
    test_cube[5::5] = np.nan
    paths = [cube, save_cube(tmp_path / "small.npy", test_cube)]
    with pytest.raises(InputError, match=rf"small\.npy: .*{message}"):
        train(read_recipe(tiny, {"data": {"test_files": ["small"], "band_axis": 2}}), paths, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_train_on_one_device_ignores_slurm_variables(tiny, cube, tmp_path, monkeypatch):
    for name, value in {"NTASKS": "4", "NNODES": "2", "PROCID": "3", "LOCALID": "1", "JOB_NAME": "job"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert train(tiny, cube, tmp_path / "run", device="cpu")["steps"] == 6


def test_train_command_passes_read_options_to_recipe(tiny, tmp_path):
    scene = make_scene()
    scene[-4:] = 1e6
    np.savez(tmp_path / "cube.npz", first=scene.transpose(2, 0, 1), second=scene.transpose(2, 0, 1) + 1)
    options = ["--variable", "first", "--band-axis", 0, "--nodata", 1e6]
    run_cli("train", tiny, "--data", tmp_path / "cube.npz", *options, "--out", tmp_path / "run")
    data = load_model(tmp_path / "run").provenance["data"]
    assert data["test"][0]["region"] == [48, 0, 16, 40]
    assert data["test"][0]["crc32"] == zlib.crc32(np.where(scene == 1e6, np.float32("nan"), scene)[48:])
