import json
import statistics

import pytest
from PIL import Image

from hsrblocks.errors import InputError
from hsrblocks.studies import runner
from hsrblocks.studies.config import read_study
from tests.training.support import TINY_RECIPE, make_scene, run_cli, save_cube, write_yaml


@pytest.fixture
def cube(tmp_path):
    return save_cube(tmp_path / "cube.npy", make_scene())


@pytest.fixture
def study(tmp_path):
    write_yaml(tmp_path / "small.yaml", {"extends": "hsrmamba_lite", **TINY_RECIPE["model_options"]})
    write_yaml(tmp_path / "deeper.yaml", {"extends": "small.yaml", "depth": 2})
    tables = {
        "I": {"title": "Sizes", "models": ["small.yaml", "deeper.yaml"], "figure": "maps"},
        "II": {"models": ["small.yaml"], "seeds": [0, 1]},
    }
    overrides = {"data": TINY_RECIPE["data"], "schedule": {"steps": 2}}
    return write_yaml(tmp_path / "study.yaml", {"recipes": ["paper"], "set": overrides, "tables": tables})


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def test_study_runs_in_parallel_skips_finished_runs_and_rebuilds_tables(study, cube, tmp_path, monkeypatch):
    directory = tmp_path / "out"
    arguments = ["study", study, "--data", cube, "--out", directory]
    assert run_cli(*arguments, "--jobs", 2).exit_code == 0
    run_scores = [read_json(directory / f"runs/paper/small_x4/seed{seed}/scores.json") for seed in (0, 1)]
    psnrs = [scores["psnr"] for scores in run_scores]
    markdown = (directory / "tables.md").read_text("utf-8")
    assert markdown.count(f"{statistics.mean(psnrs):.2f} ± {statistics.stdev(psnrs):.2f}") == 2
    assert markdown.count("| Bicubic, grid-aligned |") == markdown.count("| Bicubic |") == 2
    assert "## Sizes (cube, x4, 2 steps)" in markdown
    assert "up to 2 runs at once" in markdown
    assert read_json(directory / "results.json")["runs"][0] == run_scores[0] | {"recipe": "paper", "name": "small"}
    assert tmp_path.name not in (directory / "results.json").read_text("utf-8")
    assert len(Image.open(directory / "maps.png").getcolors(2**24)) > 500

    monkeypatch.setattr(runner, "train", lambda *_, **__: pytest.fail("trained again"))
    assert "3 runs, of which 3 are finished" in run_cli(*arguments).stdout
    run_cli("study", (directory / "results.json").rename(tmp_path / "moved.json"), "--out", tmp_path / "rebuilt")
    assert (tmp_path / "rebuilt" / "tables.md").read_text("utf-8") == markdown
    with pytest.raises(InputError, match=r"schedule\.steps was 2, and is now 3"):
        run_cli(*arguments, "--steps", 3)


def test_study_reports_failed_run_and_finishes_the_others(study, cube, tmp_path, monkeypatch):
    original_train = runner.train

    def train_or_fail(recipe, *args, **kwargs):
        if "deeper" in recipe.model:
            raise RuntimeError("out of memory\nsecond line")
        return original_train(recipe, *args, **kwargs)

    monkeypatch.setattr(runner, "train", train_or_fail)
    assert run_cli("study", study, "--data", cube, "--out", tmp_path / "out", "--seed", 5).exit_code == 1
    results = read_json(tmp_path / "out" / "results.json")
    assert [(run["name"], run["seed"]) for run in results["runs"]] == [("small", 5)]
    assert results["unfinished"] == {"paper/deeper_x4/seed5": "out of memory"}
    assert "| deeper | - |" in (tmp_path / "out" / "tables.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tables": {"I": {"models": ["hsrmamba", "swinr"]}}}, "Did you mean 'swinir'"),
        ({"tables": {"I": {"model": []}}}, r"tables\.I: unknown key 'model'"),
        ({"tables": {"I": {"models": ["dpir"]}}, "set": {"data": {"test": 0}}}, "default has no test split"),
        ({"tables": {"I": {"models": ["dpir"]}}, "recipes": ["houston"]}, "CASI.tif"),
        ({"seeds": [0]}, "tables: expected at least one entry"),
    ],
)
def test_invalid_study_raises_before_training(tmp_path, cube, values, message):
    with pytest.raises(InputError, match=message):
        run_cli("study", write_yaml(tmp_path / "invalid.yaml", values), "--data", cube, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_invalid_results_file_raises_with_path_and_key(tmp_path):
    (tmp_path / "results.json").write_text('{"tables": []}')
    with pytest.raises(InputError, match=r"results\.json: invalid study results: runs: Field required"):
        run_cli("study", tmp_path / "results.json", "--out", tmp_path / "out")


def test_abu_study_has_19_runs_that_differ_only_in_model_and_seed():
    runs = read_study("abu").runs
    assert len(runs) == 19
    assert len({key.name for key in runs}) == 13
    assert len({recipe.model_dump_json(exclude={"model", "seed"}) for recipe in runs.values()}) == 1


def write_edited_spec(directory):
    write_yaml(directory / "small.yaml", {"extends": "hsrmamba_lite", **TINY_RECIPE["model_options"], "width": 16})


def test_study_rejects_spec_edited_between_invocations(study, cube, tmp_path):
    arguments = ["study", study, "--data", cube, "--out", tmp_path / "out", "--table", "II", "--seed", 0]
    run_cli(*arguments)
    write_edited_spec(tmp_path)
    with pytest.raises(InputError, match=r"model\.spec\.width was 8, and is now 16"):
        run_cli(*arguments, "--seed", 1)


def test_study_does_not_average_spec_edited_between_its_runs(study, cube, tmp_path):
    def edit_after_first_run(line):
        if "seed0" in line:
            write_edited_spec(tmp_path)

    resolved_study = read_study(study, only={"tables": ["II"]})
    results = runner.run_study(resolved_study, [cube], tmp_path / "out", report=edit_after_first_run)
    assert [run.seed for run in results.runs] == [0]
    assert "model.spec.width" in results.unfinished["paper/small_x4/seed1"]


@pytest.mark.parametrize("filename", ["results.json", "tables.md", "tables.tex", "maps.png"])
def test_study_does_not_replace_unrelated_file(study, cube, tmp_path, filename):
    (tmp_path / filename).write_text("user content")
    with pytest.raises(InputError, match=f"{filename} would be replaced"):
        run_cli("study", study, "--data", cube, "--out", tmp_path / "missing" / "..")
    assert (tmp_path / filename).read_text() == "user content"
    assert not (tmp_path / "runs").exists()


def test_study_of_results_file_replaces_only_its_own_tables(tmp_path):
    (tmp_path / "in.json").write_text('{"tables": [], "runs": [], "unfinished": {"first": "not run yet"}}')
    arguments = ["study", tmp_path / "in.json", "--out", tmp_path]
    run_cli(*arguments)
    run_cli(*arguments)
    (tmp_path / "tables.tex").write_text("user content")
    with pytest.raises(InputError, match=r"tables\.tex would be replaced"):
        run_cli(*arguments)


def test_study_rejects_output_directory_of_active_study(study, cube, tmp_path):
    def start_second_study(_):
        run_cli("study", study, "--data", cube, "--out", tmp_path / "out")

    with pytest.raises(InputError, match="in use by an active"):
        runner.run_study(read_study(study), [cube], tmp_path / "out", report=start_second_study)
