import csv
import json

import numpy as np
import pytest
import torch

from hsrblocks import create_model, load_model, metrics, save_model, super_resolve
from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.training import run
from hsrblocks.training.loop import DivergedError
from hsrblocks.training.patches import PatchDataset
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.run import train
from hsrblocks.training.run_directory import load_state, plot_training_curves
from hsrblocks.training.trainer import Trainer
from tests.training.support import TINY_RECIPE, have_same_weights, load_weights, make_scene, run_cli, save_cube

TRAINING_SCORE_KEYS = [
    "model", "scale", "seed", "steps", "kept_step", "validation_gain", "train_seconds", "device", "parameters",
]  # fmt: skip
TEST_SCORE_KEYS = ["scene", "convention", "psnr", "ssim", "sam", "ergas", "baselines"]


@pytest.fixture(autouse=True)
def _disable_plots(monkeypatch):
    monkeypatch.setattr(run, "plot_training_curves", lambda *_: None)  # plotting takes most of a tiny run's time


def read_validation_gains(directory):
    with (directory / "log.csv").open() as file:
        return {int(row["step"]): float(row["gain"]) for row in csv.DictReader(file) if row["gain"]}


def save_tiny_x2_model(path):
    model = create_model("hsrmamba_lite_x2", **TINY_RECIPE["model_options"])
    save_model(model, path)
    return model


def test_train_command_beats_bicubic_and_writes_reproducible_run(tiny, cube, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "plot_training_curves", plot_training_curves)
    directory = tmp_path / "run"
    other_cube = save_cube(tmp_path / "other.npy", make_scene(1))
    arguments = ["--data", cube, other_cube, "--steps", 80, "--blur", "gaussian,fwhm=1", "--out", directory]
    stdout = run_cli("train", tiny, *arguments, "--set", "log_every=20", "--set", "data.batch=8").stdout
    expected_files = ["curve.png", "data.json", "log.csv", "model.safetensors", "recipe.yaml", "scores.json"]
    assert sorted(path.name for path in directory.iterdir()) == expected_files

    scores = json.loads((directory / "scores.json").read_text())
    assert (scores["model"], scores["scene"], scores["scale"]) == ("hsrmamba_lite_x4", "cube+other", 4)
    assert scores["psnr"] > scores["baselines"]["Bicubic"]["psnr"] + 0.1
    assert f"{scores['psnr']:.2f}" in stdout
    assert "step 80/80" in stdout

    model = load_model(directory)
    assert model.provenance["degradation"] == {"type": "gaussian", "fwhm": 1, "phase": "centre"}
    assert tmp_path.name not in json.dumps(model.provenance)
    target = torch.tensor(np.stack([make_scene(0), make_scene(1)])[:, 48:]).permute(0, 3, 1, 2)
    low_res = Degradation(type="gaussian", fwhm=1)(target, 4).permute(0, 2, 3, 1).numpy()  # not normalized
    prediction = torch.tensor(np.stack([super_resolve(image, model) for image in low_res])).permute(0, 3, 1, 2)
    assert metrics.sam(prediction, target).item() == pytest.approx(scores["sam"], rel=1e-5)

    train(directory / "recipe.yaml", [cube, other_cube], tmp_path / "repeat")
    assert have_same_weights(directory, tmp_path / "repeat")


@pytest.mark.parametrize(
    ("test_fraction", "expected_keys"), [(0.2, TRAINING_SCORE_KEYS + TEST_SCORE_KEYS), (0, TRAINING_SCORE_KEYS)]
)
def test_train_returns_contents_of_scores_file(tiny, cube, tmp_path, test_fraction, expected_keys):
    scores = train(read_recipe(tiny, {"data": {"test": test_fraction}}), cube, tmp_path / "run")
    assert list(scores) == expected_keys
    assert scores == json.loads((tmp_path / "run" / "scores.json").read_text())


@pytest.mark.parametrize("has_nodata", [False, True])
def test_test_split_does_not_leak_into_training_normalization_or_selection(tiny, tmp_path, has_nodata):
    scene = make_scene()
    scene[38:50, :4] = np.nan if has_nodata else 1  # nodata filling must not cross the split boundary either
    for name, rows in {"unchanged": slice(0), "test": slice(48, None), "training": slice(0, 1)}.items():
        perturbed = scene.copy()
        perturbed[rows] *= np.random.default_rng(0).uniform(-50, 50, perturbed[rows].shape)
        train(tiny, save_cube(tmp_path / f"{name}.npy", perturbed), tmp_path / name)
    expected = load_model(tmp_path / "unchanged")
    actual = load_model(tmp_path / "test")
    assert actual.provenance["data"]["test"][0]["region"] == [48, 0, 16, 40]
    assert have_same_weights(tmp_path / "unchanged", tmp_path / "test")
    assert read_validation_gains(tmp_path / "unchanged") == read_validation_gains(tmp_path / "test")
    assert actual.spec == expected.spec
    assert load_model(tmp_path / "training").spec["data_range"] != expected.spec["data_range"]


@pytest.mark.parametrize("fault", ["loss", "weights"])
def test_divergence_raises_and_keeps_last_finite_checkpoint(tiny, cube, tmp_path, monkeypatch, fault):
    original_batch = PatchDataset.batch
    original_train_step = Trainer.train_step

    def make_nan_batch(self, step, rank):
        batch = original_batch(self, step, rank)
        return batch._replace(target=batch.target * (torch.nan if step == 4 else 1))

    def train_to_infinity(self, step, load_batch):
        loss = original_train_step(self, step, load_batch)
        self.parameters[0].data *= torch.inf if step == 5 else 1
        return loss

    if fault == "loss":
        monkeypatch.setattr(PatchDataset, "batch", make_nan_batch)
    else:
        monkeypatch.setattr(Trainer, "train_step", train_to_infinity)
    with pytest.raises(DivergedError, match=r"by step 6; the last finite checkpoint is .*model\.safetensors"):
        train(read_recipe(tiny, {"evaluation": {"keep": "last"}}), cube, tmp_path / "run")
    assert load_model(tmp_path / "run").provenance["step"] == 4
    state = load_state(tmp_path / "run" / "state.safetensors")["learner"]
    assert all(x.isfinite().all() for x in [*load_weights(tmp_path / "run").values(), *state["model"].values()])


@pytest.mark.parametrize(("lr", "expect_initial_weights"), [(3e-3, False), (0.5, True)])
def test_fine_tuning_keeps_initial_weights_unless_validation_improves(tmp_path, lr, expect_initial_weights):
    start_path = tmp_path / "start.safetensors"
    save_tiny_x2_model(start_path)
    cube = save_cube(tmp_path / "cube.npy", make_scene(0, 120, 100))
    arguments = [f"--set={text}" for text in (f"optimizer.lr={lr}", "data.patch=16", "data.batch=8", "log_every=20")]
    arguments += ["--start", start_path, "--blur", "box", "--steps", 60]
    run_cli("train", "adapt", "--data", cube, *arguments, "--out", tmp_path / "run")
    model = load_model(tmp_path / "run")
    gains = read_validation_gains(tmp_path / "run")
    assert (model.scale, model.in_chans) == (2, None)
    assert model.provenance["gain"] == max(gains.values())
    assert all(map(torch.equal, model.parameters(), load_model(start_path).parameters())) == expect_initial_weights
    assert (model.provenance["gain"] == gains[0]) == expect_initial_weights
    assert model.provenance["degradation"] == (None if expect_initial_weights else {"type": "box", "phase": "centre"})


def test_start_of_other_scale_loads_matching_tensors_and_logs_the_rest(tiny, cube, tmp_path, caplog):
    start_path = tmp_path / "x2.safetensors"
    initial_model = save_tiny_x2_model(start_path)
    train(read_recipe(tiny, {"start": start_path, "optimizer": {"lr": 1e-9}}), cube, tmp_path / "x4")
    torch.testing.assert_close(load_model(tmp_path / "x4").network.first.weight, initial_model.network.first.weight)
    assert "start untrained: network.last.weight, network.last.bias" in caplog.text


def test_super_resolve_corrects_shift_of_corner_phase_model(tiny, tmp_path):
    rows, columns = np.indices((96, 64))
    target = np.stack([np.sin(rows / 5 + band) * np.cos(columns / 6 - band) for band in range(3)], -1) + 2
    overrides = {
        "data": {"degradation": {"type": "gaussian", "sigma": 0.5, "phase": "corner"}, "patch": 32},
        "schedule": {"steps": 150},
        "log_every": 50,
        "optimizer": {"lr": 0.01},
    }
    train(read_recipe(tiny, overrides), save_cube(tmp_path / "waves.npy", target), tmp_path / "run")
    model = load_model(tmp_path / "run")
    low_res = target.reshape(24, 4, 16, 4, 3).mean((1, 3)).astype(np.float32)
    uncorrected = model(torch.tensor(low_res).permute(2, 0, 1)[None])[0].permute(1, 2, 0).detach().numpy()

    def compute_interior_error(prediction):
        return np.abs(prediction - target)[8:-8, 8:-8].mean()

    assert compute_interior_error(super_resolve(low_res, model)) < compute_interior_error(uncorrected) / 2


def test_saved_ema_follows_warmup_schedule(tiny, cube, tmp_path, monkeypatch):
    biases = []
    original_update = Trainer._update_weights

    def update_and_record(self, lr_factor):
        original_update(self, lr_factor)
        biases.append(self.model.last.bias.clone())

    monkeypatch.setattr(Trainer, "_update_weights", update_and_record)
    train(read_recipe(tiny, {"ema": 0.2, "evaluation": {"keep": "last"}}), cube, tmp_path / "run")
    expected = torch.zeros_like(biases[0])
    for decay, bias in zip([0, 1 / 10, 2 / 11, 0.2, 0.2, 0.2], biases, strict=True):
        expected = decay * expected + (1 - decay) * bias
    torch.testing.assert_close(load_model(tmp_path / "run").last.bias, expected, rtol=1e-5, atol=1e-8)


def test_mixed_precision_stays_close_to_float32(tiny, cube, tmp_path):
    overrides = {"ema": 0.2, "evaluation": {"keep": "last"}, "loss": {"sam": 0.1, "gradient": 0.1}}
    expected = train(read_recipe(tiny, overrides), cube, tmp_path / "float32")
    actual = train(read_recipe(tiny, overrides, {"precision": "bf16-mixed"}), cube, tmp_path / "mixed")
    assert 0 < abs(actual["psnr"] - expected["psnr"]) < 0.05


def test_existing_run_is_preserved_unless_overwritten(tiny, cube, tmp_path):
    directory = tmp_path / "run"
    scores = train(tiny, cube, directory)
    assert train(tiny, cube, directory, progress=lambda *_: pytest.fail("trained again")) == scores
    with pytest.raises(InputError, match=r"optimizer\.lr was 0\.003, and is now 0\.1"):
        train(read_recipe(tiny, {"optimizer": {"lr": 0.1}}), cube, directory)
    with pytest.raises(InputError, match=r"contains a different run: data\."):
        train(tiny, save_cube(cube, make_scene(1)), directory)
    with pytest.raises(InputError, match="would delete the initial checkpoint"):
        train(read_recipe(tiny, {"start": directory}), cube, directory, overwrite=True)
    assert train(tiny, cube, directory, overwrite=True)["psnr"] != scores["psnr"]
    (directory / "recipe.yaml").unlink()
    with pytest.raises(InputError, match="already contains a checkpoint"):
        train(tiny, cube, directory)


def test_train_does_not_replace_user_recipe_file(tiny, cube, tmp_path):
    recipe_path = tiny.rename(tmp_path / "recipe.yaml")
    expected = recipe_path.read_text()
    with pytest.raises(InputError, match="would be replaced"):
        train(recipe_path, cube, tmp_path)
    assert recipe_path.read_text() == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": {"name": "adamww"}}, "Did you mean 'adamw'"),
        ({"optimizer": {"options": {"beta": 1}}}, r"optimizer\.options: .*beta"),
        ({"model": "hsrmambo"}, "Did you mean 'hsrmamba'"),
        ({"model": None}, "names no model"),
        ({"model_options": {"in_chans": 3}}, r"model_options\.in_chans"),
        ({"schedule": {"steps": None}}, "how long to train"),
    ],
)
def test_invalid_recipe_raises_before_writing_files(tiny, cube, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(read_recipe(tiny, overrides), cube, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "filename", ["salton_sea_roi.mat", "corn-kernel-hyperspectral.hdr", "SJER_052_hyperspectral.tif", "RGB.byte.tif"]
)
def test_train_gives_finite_scores_on_real_files(real_data, tiny, tmp_path, filename):
    recipe = read_recipe(tiny, {"data": {"patch": None}, "schedule": {"steps": 2}})
    scores = train(recipe, real_data / "files" / filename, tmp_path / "run")
    assert np.isfinite([scores[key] for key in ("psnr", "ssim", "sam", "ergas", "validation_gain")]).all()


@pytest.mark.parametrize("lr", [1e-3, 1e-12], ids=["trained", "negligible_update"])
def test_fine_tuned_model_assumes_its_psf_by_default(cube, tmp_path, lr):
    degradation = Degradation(type="gaussian", fwhm=2.5)
    data = {"patch": 16, "batch": 2, "degradation": degradation.model_dump()}
    train(
        read_recipe("adapt", {"data": data, "optimizer": {"lr": lr}, "schedule": {"steps": 2}}), cube, tmp_path / "run"
    )
    model = load_model(tmp_path / "run")
    low_res = torch.rand(1, 5, 6, 6)
    assert model.get_trained_degradation() == degradation
    assert torch.equal(model(low_res), model(low_res, blur_code=model.resolve_blur(degradation)[1]))
