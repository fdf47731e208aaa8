import pytest

from hsrblocks.data.degradation import Degradation
from hsrblocks.errors import InputError
from hsrblocks.paths import RECIPES_DIRECTORY
from hsrblocks.studies.config import read_study
from hsrblocks.training.initialization import find_spec_path
from hsrblocks.training.recipe import ScheduleOptions
from hsrblocks.training.recipe_files import get_bundled_recipes, parse_override, read_recipe
from tests.training.support import write_yaml

# Written when format 1 was released. Every later release must load it with the same meaning.
FORMAT_1_RECIPE = """
format: 1
description: Every key
model: hsrmamba
model_options: {width: 32}
scale: 2
any_bands: true
near_bicubic: true
start: null
seed: 3
data:
  type: scenes
  variable: cube
  band_axis: 0
  band_step: 2
  scene: null
  files: [a]
  validation_files: [b]
  test_files: [c]
  validation: 0.2
  test: 0.3
  degradation: {type: gaussian, sigma: null, fwhm: 1.2, size: 9, phase: corner, snr: 40}
  patch: 32
  stride: 4
  batch: 2
  augment: false
  data_range: 10000
loss: {l1: 1, sam: 0.1, gradient: 0.2, relative: 0.3}
optimizer: {name: lamb, lr: 1e-3, weight_decay: 0, clip: 1, options: {eps: 1e-7, betas: [0.9, 0.95]}}
schedule: {steps: 10, epochs: 2, warmup: 0.1, decay: linear, final: 0.1}
ema: 0.9
precision: 32
evaluation: {every: 5, keep: last, convention: paper}
log_every: 5
"""


def test_format_1_recipe_loads_and_round_trips(tmp_path):
    (tmp_path / "format_1.yaml").write_text(FORMAT_1_RECIPE)
    recipe = read_recipe(tmp_path / "format_1.yaml")
    assert recipe.optimizer.lr == 1e-3
    assert recipe.optimizer.options == {"eps": 1e-7, "betas": [0.9, 0.95]}
    assert recipe.data.degradation.fwhm == 1.2
    assert recipe.precision == "32"
    assert read_recipe(write_yaml(tmp_path / "dumped.yaml", recipe.model_dump(mode="json"))) == recipe


@pytest.mark.parametrize("name", ["default", "paper", "paviau", "chikusei", "houston"])
def test_bundled_recipe_combines_with_zoo_model(name):
    recipe = read_recipe(f"{name}/sspsr_x8")
    assert (recipe.model, recipe.scale) == ("sspsr", 8)
    assert recipe.data == read_recipe(name).data
    assert get_bundled_recipes()[name] == RECIPES_DIRECTORY / f"{name}.yaml"


def test_paper_study_follows_section_iii_for_every_model_scene_and_scale():
    runs = read_study("paper", only={"recipes": ["paviau", "chikusei", "houston"], "scales": [2, 4, 8]}).runs
    assert len(runs) == 14 * 3 * 3
    assert all(find_spec_path(model).is_file() for model in {recipe.model for recipe in runs.values()})
    for (scene, model_name, scale, _seed), recipe in runs.items():
        assert (recipe.data.scene, recipe.model, recipe.scale) == (scene, model_name, scale)
        assert recipe.data.degradation == Degradation(type="gaussian", sigma=0.5, size=3, phase="corner")
        assert (recipe.loss, recipe.optimizer.name, recipe.optimizer.lr) == ({"l1": 1}, "adamw", 1e-4)
        assert (recipe.data.batch, recipe.schedule.get_total_steps(steps_per_epoch=7)) == (8, 50 * 7)


def test_override_accepts_empty_description():
    assert read_recipe("paper", parse_override("description=")).description == ""


def test_overrides_set_nested_keys_and_preserve_siblings():
    overrides = ["optimizer.lr=3e-4", "data.degradation.snr=30", "loss.sam=0.1", "data.files=[a, b]", "scale=2"]
    recipe = read_recipe("paviau/hsrmamba_x4", *map(parse_override, overrides))
    assert (recipe.optimizer.lr, recipe.loss, recipe.scale) == (3e-4, {"l1": 1, "sam": 0.1}, 2)
    assert (recipe.data.degradation.snr, recipe.data.degradation.sigma, recipe.data.files) == (30, 0.5, ("a", "b"))


@pytest.mark.parametrize(
    ("text", "message"), [("seed", "expected KEY=VALUE"), ("=1", "expected KEY=VALUE"), ("seed=[", "a YAML value")]
)
def test_parse_override_rejects_malformed_text(text, message):
    with pytest.raises(InputError, match=message):
        parse_override(text)


def test_model_path_is_relative_to_file_that_sets_it(tmp_path):
    spec_path = write_yaml(tmp_path / "narrow.yaml", {"extends": "hsrmamba", "width": 16})
    write_yaml(tmp_path / "parent.yaml", {"extends": "paper", "model": "narrow.yaml"})
    (tmp_path / "nested").mkdir()
    child_path = write_yaml(tmp_path / "nested" / "child.yaml", {"extends": "../parent.yaml"})
    assert read_recipe(child_path).model == str(spec_path.resolve())


@pytest.mark.parametrize("key", ["start", "teacher"])
@pytest.mark.parametrize("reference", ["run", "runs/first", "weights.safetensors", "hsrmamba", "./hsrmamba_x4"])
def test_checkpoint_path_is_relative_to_recipe_file(tmp_path, key, reference):
    recipe = read_recipe(write_yaml(tmp_path / "recipe.yaml", {"model": "dpir", key: reference}))
    assert getattr(recipe, key) == str(tmp_path.resolve() / reference)


def test_zoo_names_are_not_resolved_as_paths(tmp_path):
    values = {"model": "dpir", "start": "hsrmamba_x4", "teacher": "hsrmamba_lite_x4"}
    recipe = read_recipe(write_yaml(tmp_path / "recipe.yaml", values))
    assert recipe.model_dump(include=set(values)) == values


@pytest.mark.parametrize(
    "values",
    [{"extends": "hsrmamba", "width": 16}, {"type": "wavelet_unet"}, {"extends": "base.yaml"}],
    ids=["zoo_parent", "network_type", "zoo_grandparent"],
)
def test_spec_file_uses_default_recipe(tmp_path, values):
    write_yaml(tmp_path / "base.yaml", {"extends": "dpir"})
    spec_path = write_yaml(tmp_path / "spec.yaml", values)
    recipe = read_recipe(spec_path)
    assert recipe.model == str(spec_path.resolve())
    assert recipe.optimizer == read_recipe("default").optimizer
    assert recipe.schedule == read_recipe("default").schedule


def test_unknown_parent_suggests_closest_recipe(tmp_path):
    with pytest.raises(InputError, match=r"recipe\.yaml: extends: unknown parent 'papre'\. Did you mean 'paper'"):
        read_recipe(write_yaml(tmp_path / "recipe.yaml", {"extends": "papre"}))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optimiser": {}}, "unknown key 'optimiser'. Did you mean 'optimizer'"),
        ({"data": {"degradation": {"sigm": 1}}}, "data.degradation: unknown key 'sigm'. Did you mean 'sigma'"),
        ({"data": {"type": "scene"}}, "data: unknown type 'scene'. Did you mean 'scenes'"),
        ({"data": 3}, "data: Input should be"),
        ({"loss": {"l2": 1}}, "loss: unknown loss 'l2'"),
        ({"loss": {"l1": 0}}, "loss: at least one loss must have a positive weight"),
        ({"optimizer": {"lr": "fast"}}, "optimizer.lr: Input should be a valid number.*'fast'"),
        ({"ema": True}, "ema: expected float or null, got the boolean True"),
        ({"model": "hsrmamba_x2", "scale": 4}, "is a x2 model, got scale=4"),
        ({"format": 2, "new_key": 1}, "unsupported format 2, expected 1"),
    ],
)
def test_invalid_recipe_error_names_source_file_and_key(tmp_path, values, message):
    write_yaml(tmp_path / "parent.yaml", values)
    with pytest.raises(InputError, match=rf"parent\.yaml: .*{message}"):
        read_recipe(write_yaml(tmp_path / "child.yaml", {"extends": "parent.yaml"}))


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("hsrmamba_4", "hsrmamba_x4"),
        ("pavia/dpir", "paviau"),
        ("adpat", "adapt"),
        ("pretrained/fromscratch", "pretrained/from_scratch"),
    ],
)
def test_misspelled_recipe_name_suggests_closest_match(name, suggestion):
    with pytest.raises(InputError, match=f"Did you mean '{suggestion}'"):
        read_recipe(name)


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.8, 0.6, 0.4]), ("cosine", [1, 0.88284, 0.6, 0.31716])],
)
def test_schedule_warms_up_then_decays(decay, expected):
    schedule = ScheduleOptions(warmup=0.34, decay=decay, final=0.2)
    assert [schedule.get_lr_factor(step, 6) for step in range(6)] == pytest.approx([0.5, 1, *expected], abs=1e-5)
