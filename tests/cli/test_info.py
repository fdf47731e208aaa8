import re

import pytest
import torch
from typer.testing import CliRunner

from hsrblocks import create_model, list_models, save_model
from hsrblocks.cli import app
from hsrblocks.errors import InputError
from hsrblocks.ops import scan_backend


def run_info(*arguments):
    """Run `hsrblocks info`, and return its stdout with consecutive spaces collapsed."""
    result = CliRunner().invoke(app, ["info", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return re.sub(r" +", " ", result.stdout)


def test_info_without_name_describes_installation():
    with scan_backend("chunked"):
        stdout = run_info()
    assert f"torch {torch.__version__.partition('+')[0]}" in stdout
    assert "Scan backend chunked" in stdout


def test_info_counts_fixed_band_model():
    stdout = run_info("hsrmamba_published_x4", "--in-chans", 103)
    assert "Parameters 2,311,610" in stdout
    assert "Weights untrained" in stdout
    assert "Provenance" not in stdout
    assert f"first {103 * 25 * 64 + 64:,} {64 * 64 * 103 * 25 * 64:,}" in stdout
    assert "high.2" in stdout


def test_info_builds_pretrained_name_untrained_with_in_chans():
    stdout = run_info("hsrmamba_lite_x2", "--in-chans", 5, "--size", 4)
    assert "Bands 5\n" in stdout
    assert "Weights untrained" in stdout


def test_info_counts_block_with_two_inputs():
    stdout = run_info("iwt", "--in-chans", 5, "--size", 3)
    assert "Input 1 x 5 x 3 x 3, 1 x 15 x 3 x 3" in stdout
    assert "Scan backend no scan" in stdout


def test_info_prints_spec_description_without_rendering_markup(tmp_path):
    spec_path = tmp_path / "spec.yaml"
    spec_path.write_text("description: '[bold]mine[/] :smile:'\nextends: dpir\nwidth: 4\nscale: 2\nin_chans: 7")
    stdout = run_info(spec_path, "--depth", 0)
    assert "[bold]mine[/] :smile:" in stdout
    assert "Input 1 x 7 x 16 x 16" in stdout
    assert "Module" not in stdout


def test_info_prints_checkpoint_provenance(tmp_path):
    save_model(create_model("dpir_x2", in_chans=7, width=4), tmp_path, provenance={"scene": "Zürich", "steps": 12})
    assert re.search(r"Provenance scene: Zürich\s+steps: 12", run_info(tmp_path))


def test_info_reports_missing_provenance(tmp_path):
    save_model(create_model("dpir_x2", in_chans=7, width=4), tmp_path)
    assert "Weights loaded\nProvenance not recorded\n" in run_info(tmp_path)


def test_info_rejects_in_chans_that_differs_from_checkpoint(tmp_path):
    save_model(create_model("dpir_x2", in_chans=7, width=4), tmp_path)
    with pytest.raises(InputError, match=r"for 7 bands, got in_chans=9 \(CLI: --in-chans\)"):
        run_info(tmp_path / "model.safetensors", "--in-chans", 9)


@pytest.mark.parametrize("name", list_models("*_x4", pretrained=True))
def test_info_prints_provenance_of_bundled_checkpoint(name):
    provenance = create_model(name, pretrained=True).provenance
    stdout = run_info(name)
    assert "Weights loaded\nProvenance recipe:\n" in stdout
    assert f"step: {provenance['step']}\n" in stdout
    assert provenance["data"]["training"]
    for scene in provenance["data"]["training"]:
        assert f"file: {scene['file']}\n" in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hsrmamba"], "unknown model or block 'hsrmamba'. Did you mean 'hsrmamba_x"),
        (["hfsee"], "Did you mean 'hfse'"),
        (["missing.safetensors"], "missing.safetensors: no such checkpoint"),
        (["--in-chans", 3], "--in-chans requires NAME"),
    ],
)
def test_info_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        run_info(*arguments)


def test_info_counts_blur_embedding(tmp_path):
    save_model(create_model("hsrmamba_lite_x2", width=8, subspace={"blur_conditioning": True}), tmp_path)
    weight_count = 4 * 32 + 32 * 8
    activation_count = 32
    assert f"blur_embedding {weight_count} {weight_count + activation_count} " in run_info(tmp_path, "--size", 4)
