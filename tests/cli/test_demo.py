"""The `hsrblocks demo` and `hsrblocks list` commands."""

import re

import pytest
from PIL import Image
from typer.testing import CliRunner

from hsrblocks.cli import app
from hsrblocks.errors import InputError
from hsrblocks.evaluation import demo
from hsrblocks.evaluation.reports import Table


def run_command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


def parse_psnr(stdout, method):
    return float(re.search(rf"{method} +(?P<psnr>[\d.]+)", stdout)["psnr"])


def test_demo_exceeds_bicubic_psnr_and_saves_image(tmp_path, monkeypatch):
    pytest.importorskip("tensorly")
    monkeypatch.chdir(tmp_path)
    stdout = run_command("demo")
    assert parse_psnr(stdout, "hsrmamba_x4") > parse_psnr(stdout, "Bicubic") + 0.5
    with Image.open("hsrblocks-demo.png") as image:
        assert image.width > 3 * image.height
        assert len(image.getcolors(2**24)) > 1000


def test_demo_does_not_replace_file_at_default_output_path(tmp_path, monkeypatch):
    def write_image(model_name, model, image_path):
        image_path.write_text("image")
        return Table("", [], []), []

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "run_demo", write_image)
    (tmp_path / "hsrblocks-demo.png").write_text("user content")
    assert "hsrblocks-demo-2.png" in run_command("demo", "--model", "hsrmamba_lite_x4")
    assert (tmp_path / "hsrblocks-demo.png").read_text() == "user content"
    assert (tmp_path / "hsrblocks-demo-2.png").read_text() == "image"


def test_demo_rejects_non_png_output():
    with pytest.raises(InputError, match=r"--output must end in \.png, got scene\.npy"):
        run_command("demo", "-o", "scene.npy")


def test_list_prints_models_blocks_and_scan_backend():
    stdout = run_command("list")
    for text in ("hsrmamba_no_lfse_x*", "stripe_vssm", "in use"):
        assert text in stdout


def test_list_filters_by_pattern():
    stdout = run_command("list", "hf*")
    assert "hfse" in stdout
    assert "hsrmamba" not in stdout
    with pytest.raises(InputError, match="Did you mean 'hfse'"):
        run_command("list", "hfsee")
