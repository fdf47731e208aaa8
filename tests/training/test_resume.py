import json
import subprocess
import time

import pytest
import torch

from hsrblocks.training import loop, run, run_directory
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.run import train
from tests.training.support import (
    CLI_COMMAND,
    TINY_RECIPE,
    have_same_weights,
    load_weights,
    make_subprocess_env,
    write_yaml,
)

NOISY_DATA = TINY_RECIPE["data"] | {"degradation": {"snr": 30}}


def test_killed_run_resumes_to_weights_of_uninterrupted_run(cube, tmp_path):
    overrides = {"data": NOISY_DATA, "schedule": {"steps": 120}, "evaluation": {"every": 10, "keep": "last"}}
    recipe = write_yaml(tmp_path / "recipe.yaml", TINY_RECIPE | overrides)
    directory = tmp_path / "killed"
    command = [*CLI_COMMAND, "train", recipe, "--data", cube, "--out", directory, "--device", "cpu"]
    with subprocess.Popen(command, env=make_subprocess_env()) as process:
        while not (directory / "state.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    resumed_steps = []
    train(recipe, cube, directory, device="cpu", progress=lambda step, *_: resumed_steps.append(step))
    assert 10 < resumed_steps[0] <= resumed_steps[-1] == 120
    train(recipe, cube, tmp_path / "uninterrupted", device="cpu")
    assert have_same_weights(directory, tmp_path / "uninterrupted")


def test_run_resumes_after_interrupt_between_any_two_writes(tiny, cube, tmp_path, monkeypatch):
    recipe = read_recipe(tiny, {"data": NOISY_DATA, "schedule": {"steps": 4}})
    monkeypatch.setattr(run, "plot_training_curves", lambda *_: None)
    expected = train(recipe, cube, tmp_path / "uninterrupted", device="cpu")
    remaining_writes = 0

    def inject_interrupt(write):
        def write_or_interrupt(*args, **kwargs):
            nonlocal remaining_writes
            remaining_writes -= 1
            if remaining_writes == -1:  # only once, so the resumed run is not interrupted
                raise KeyboardInterrupt
            return write(*args, **kwargs)

        return write_or_interrupt

    for module, name in ((run_directory, "write_atomically"), (loop, "save_model"), (loop, "save_state")):
        monkeypatch.setattr(module, name, inject_interrupt(getattr(module, name)))
    for write_count in range(8):
        remaining_writes = write_count
        directory = tmp_path / str(write_count)
        with pytest.raises(KeyboardInterrupt):
            train(recipe, cube, directory, device="cpu")
        actual = train(recipe, cube, directory, device="cpu")
        assert have_same_weights(directory, tmp_path / "uninterrupted")
        assert actual | {"train_seconds": 0} == expected | {"train_seconds": 0}


def test_two_processes_match_one_process_with_double_batch_size(cube, tmp_path):
    overrides = {
        "data": TINY_RECIPE["data"] | {"augment": False},
        "optimizer": {"name": "sgd", "lr": 0.3},
        "evaluation": {"keep": "last"},
    }
    recipe = write_yaml(tmp_path / "recipe.yaml", TINY_RECIPE | overrides)
    directory = tmp_path / "distributed"
    command = [*CLI_COMMAND, "train", recipe, "--data", cube, "--out", directory, "--device", "cpu", "--devices", "2"]
    stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout
    assert stdout.count("Kept step 6") == 1
    assert json.loads((directory / "data.json").read_text())["processes"] == 2
    for batch_size in (2, 4):
        train(
            read_recipe(recipe, {"data": {"batch": batch_size}}), cube, tmp_path / f"batch_{batch_size}", device="cpu"
        )
    actual = load_weights(directory)
    torch.testing.assert_close(actual, load_weights(tmp_path / "batch_4"), atol=1e-6, rtol=1e-5)
    assert (actual["last.bias"] - load_weights(tmp_path / "batch_2")["last.bias"]).abs().max() > 1e-4
