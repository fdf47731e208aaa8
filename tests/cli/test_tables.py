import sys

import pytest
from rich.console import Console
from typer.testing import CliRunner

from hsrblocks.cli import app
from hsrblocks.errors import InputError
from hsrblocks.studies import paper_tables
from tests.studies.support import parse_markdown_rows, write_scores


@pytest.fixture(autouse=True)
def _use_three_models_without_spandrel(monkeypatch):
    monkeypatch.setattr(paper_tables, "TABLE_II_MODELS", ["sspsr_x4", "swinir_x4"])
    monkeypatch.setattr(paper_tables, "TABLE_III_MODELS", ["essaformer_x4"])
    monkeypatch.setitem(sys.modules, "spandrel.architectures.SwinIR", None)


def run_tables(*arguments):
    return CliRunner().invoke(app, ["tables", *map(str, arguments)], catch_exceptions=False).stdout


def test_tables_adds_mean_scores_and_writes_printed_markdown(tmp_path):
    write_scores(tmp_path / "runs" / "0")
    write_scores(tmp_path / "runs" / "1", seed=1, psnr=31, ssim=0.9)
    stdout = run_tables("--results", tmp_path / "runs", "-o", tmp_path / "tables.md")
    assert (tmp_path / "tables.md").read_text("utf-8") == stdout
    rows = parse_markdown_rows(stdout)
    expected = {"PSNR": "30.50", "SSIM": "0.8500", "Seeds": "2", "Quoted PSNR / SSIM": "27.15 / 0.7323"}
    assert list(rows["sspsr_x4"].items())[-len(expected) :] == list(expected.items())
    assert rows["essaformer_x4"]["PSNR"] == "-"
    assert float(rows["sspsr_x4"]["ms"]) > 0


def test_tables_omits_published_scores_of_other_scene_and_counts_of_unavailable_model(tmp_path):
    write_scores(tmp_path / "0", scene="my_scene")
    stdout = run_tables("--results", tmp_path)
    assert "`my_scene`" in stdout
    assert "Quoted PSNR" not in stdout
    rows = parse_markdown_rows(stdout)
    assert rows["swinir_x4"]["Parameters"] == "-"
    assert rows["sspsr_x4"]["Parameters"] == "979,463"
    assert "'baselines' extra" in " ".join(stdout.split())


def test_tables_aligns_columns_in_terminal_and_still_writes_markdown(tmp_path, monkeypatch):
    monkeypatch.setattr(Console, "is_terminal", True)
    monkeypatch.setattr(paper_tables, "latency", lambda *_: 0.0123)
    lines = run_tables("-o", tmp_path / "tables.md").splitlines()
    (sspsr_line,) = (line for line in lines if line.startswith("sspsr_x4"))
    (swinir_line,) = (line for line in lines if line.startswith("swinir_x4"))
    assert sspsr_line.index("0.9795") == swinir_line.index("1.8168")
    assert parse_markdown_rows((tmp_path / "tables.md").read_text("utf-8"))["sspsr_x4"]["ms"] == "12.3"


def test_tables_rejects_scene_without_results():
    with pytest.raises(InputError, match=r"requires results_directory \(CLI: --scene, --results\)"):
        run_tables("--scene", "paviau")


def test_tables_does_not_replace_scores_of_run(tmp_path):
    scores_path = tmp_path / "run" / "scores.json"
    write_scores(scores_path.parent)
    original_bytes = scores_path.read_bytes()
    with pytest.raises(InputError, match=r"--output replaces only a file that ends in one of \.md"):
        run_tables("--results", tmp_path, "-o", scores_path)
    assert scores_path.read_bytes() == original_bytes
