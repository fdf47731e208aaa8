from pathlib import Path

import pytest

from hsrblocks import create_model
from hsrblocks.errors import InputError
from hsrblocks.evaluation.complexity import count
from hsrblocks.studies import paper_tables
from hsrblocks.studies.paper_tables import (
    HSRMAMBA_COUNTS,
    PUBLISHED_COUNTS,
    TABLE_II_MODELS,
    TABLE_III_MODELS,
    build_paper_tables,
    read_results,
)
from tests.studies.support import parse_markdown_rows, write_scores

CONVENTION_COLUMN = "Paper convention M / G"
# Counted on the authors' implementations, for 103 bands at x4.
REFERENCE_PARAMETER_COUNTS = {
    "dpir_x4": 8_029_671,
    "sspsr_x4": 979_463,
    "msdformer_x4": 14_412_259 - 518_640,  # minus a convolution that it never calls
    "swinir_x4": 1_849_228,
    "essaformer_x4": 810_951,
    "mambair_x4": 4_800_271,
    "hsrmamba_published_no_lfse_x4": 2_445_277,
    "hsrmamba_published_no_blocks_x4": 3_593_272,
    # The authors' squeeze-and-excitation layers are narrower than this library's minimum of four units.
    "hsrmamba_published_x4": 2_311_322 + 288,
    "hsrmamba_published_no_hfse_x4": 2_879_946 + 288,
    "hsrmamba_published_no_hlfd_x4": 2_890_693 + 288,
}


@pytest.fixture(scope="module")
def measured_rows():
    pytest.importorskip("spandrel")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(paper_tables, "latency", lambda *_: 0.0123)
        return parse_markdown_rows(build_paper_tables(device="cpu").render_page())


def read_sspsr_psnrs(directory, scene=None):
    return [run.psnr for run in read_results(directory, scene).runs_by_model["sspsr_x4"]]


@pytest.mark.parametrize("name", REFERENCE_PARAMETER_COUNTS)
def test_parameter_count_matches_reference_implementation(measured_rows, name):
    assert measured_rows[name]["Parameters"] == f"{REFERENCE_PARAMETER_COUNTS[name]:,}"


@pytest.mark.parametrize("name", [*HSRMAMBA_COUNTS, "sspsr_x4", "msdformer_x4", "essaformer_x4"])
def test_published_convention_reproduces_published_counts(measured_rows, name):
    million_parameters, gmacs = map(float, measured_rows[name][CONVENTION_COLUMN].split("/"))
    assert million_parameters == pytest.approx(PUBLISHED_COUNTS[name].million_parameters, rel=0.001)
    assert gmacs == pytest.approx(PUBLISHED_COUNTS[name].gmacs, rel=0.005)


def test_documented_counts_match_measured_counts(measured_rows):
    documented_rows = parse_markdown_rows((Path(__file__).parents[2] / "docs" / "tables.md").read_text("utf-8"))
    assert documented_rows.keys() == measured_rows.keys() == {*TABLE_II_MODELS, *TABLE_III_MODELS}
    for column in ("Quoted M / G", CONVENTION_COLUMN, "Parameters", "GMACs"):
        assert [row[column] for row in documented_rows.values()] == [row[column] for row in measured_rows.values()]


def test_tables_have_no_score_columns_without_results(measured_rows):
    assert measured_rows["hsrmamba_x4"]["ms"] == "12.3"
    assert not [column for column in measured_rows["hsrmamba_x4"] if "PSNR" in column or "SSIM" in column]


def test_dpir_published_macs_count_transposed_convolutions_four_times():
    cost = count(create_model("dpir_x4", in_chans=103), (1, 103, 16, 16))
    transposed_macs = sum(level.children["0"].macs for level in cost.children["up"].children.values())
    assert (cost.paper_macs + 3 * transposed_macs) / 1e9 == pytest.approx(PUBLISHED_COUNTS["dpir_x4"].gmacs, rel=0.001)


def test_mambair_published_parameters_omit_those_outside_layers():
    omitted_suffixes = ("bc_proj.weight", "dt_down", "dt_up", "dt_bias", "A_log", ".D", "_skip")
    parameters = create_model("mambair_x4", in_chans=103).named_parameters()
    parameter_count = sum(parameter.numel() for name, parameter in parameters if not name.endswith(omitted_suffixes))
    assert round(parameter_count / 1e6, 4) == PUBLISHED_COUNTS["mambair_x4"].million_parameters


def test_read_results_selects_one_scene_at_x4_and_skips_duplicates(tmp_path):
    write_scores(tmp_path / "a")
    write_scores(tmp_path / "copy of a")
    write_scores(tmp_path / "copy of a from a study", jobs=2, train_seconds=9.5, convention="standard")
    write_scores(tmp_path / "nested" / "b", seed=1, psnr=31)
    write_scores(tmp_path / "c", scene="chikusei", psnr=40)
    write_scores(tmp_path / "d", model="sspsr_x2", scale=2, psnr=50)
    (tmp_path / "scores.json").write_text('{"model": "sspsr_x4", "scale": 4, "seed": 5}')  # a run without a test split
    assert read_sspsr_psnrs(tmp_path) == [30, 31]
    assert read_sspsr_psnrs(tmp_path, "chikusei") == [40]


def test_read_results_ignores_unused_keys_and_unrelated_files(tmp_path):
    write_scores(tmp_path / "a", sam="n/a", parameters="0.98 M", device=0, baselines=[])
    (tmp_path / "scores.json").write_text('{"accuracy": 0.9}')
    assert read_sspsr_psnrs(tmp_path) == [30]


@pytest.mark.parametrize(
    ("runs", "scene", "message"),
    [
        ([], None, "no scores.json"),
        ([{}, {"psnr": 20}], None, "different scores for sspsr_x4 with seed 0"),
        ([{}, {"model": "dpir_x4", "convention": "paper"}], None, "different conventions"),
        ([{"steps": 10}, {"seed": 1, "steps": 999}], None, "10 and 999 steps"),
        ([{"scene": "a"}, {"scene": "b"}], None, r"runs on a, b; pass scene to select one \(CLI: --scene\)"),
        ([{}], "pavia", "Did you mean 'paviau'"),
        ([{"psnr": "high"}], None, "scores.json: psnr"),
        ([{"ssim": None}], None, "scores.json: ssim"),
    ],
)
def test_read_results_raises_on_invalid_or_conflicting_runs(tmp_path, runs, scene, message):
    for index, overrides in enumerate(runs):
        write_scores(tmp_path / str(index), **overrides)
    with pytest.raises(InputError, match=message):
        read_results(tmp_path, scene)
