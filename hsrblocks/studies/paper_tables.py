"""Tables II and III of the HSRMamba paper: the published counts, next to counts and latencies measured here.

The PSNR and SSIM columns are optional, and come from the scores.json files of finished runs.
"""

import statistics
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch

from hsrblocks.errors import InputError, UnavailableError, make_unknown_name_error
from hsrblocks.evaluation.complexity import count, describe_device, latency
from hsrblocks.evaluation.published import get_published_scores
from hsrblocks.evaluation.reports import (
    METRIC_DECIMAL_PLACES,
    METRIC_LABELS,
    Cell,
    Number,
    Table,
    render_markdown,
    render_terminal,
)
from hsrblocks.models import create_model
from hsrblocks.ops.devices import resolve_device
from hsrblocks.ops.scan import get_default_backend
from hsrblocks.training.run_directory import SCORES_FILENAME, RunScores, read_json

# The paper's setting: one LR patch of Pavia University at x4.
PAPER_SCENE = "paviau"
BAND_COUNT = 103
SCALE = 4
PATCH_SIZE = 16
INPUT_SHAPE = (1, BAND_COUNT, PATCH_SIZE, PATCH_SIZE)

MAX_LINE_CHARS = 118
# Other keys of a scores.json are not validated, and do not distinguish two copies of a run.
USED_SCORE_KEYS = ("model", "scene", "scale", "seed", "psnr", "ssim", "convention", "steps")

Row = dict[str, Cell]  # keyed by column heading


class PublishedCounts(NamedTuple):
    million_parameters: float
    gmacs: float  # the paper calls these FLOPs


BASELINE_COUNTS = {
    "dpir_x4": PublishedCounts(8.0297, 2.2649),
    "sspsr_x4": PublishedCounts(0.9795, 2.7620),
    "msdformer_x4": PublishedCounts(13.8936, 10.1776),
    "swinir_x4": PublishedCounts(1.8168, 0.4706),
    "essaformer_x4": PublishedCounts(0.8110, 3.3338),
    "mambair_x4": PublishedCounts(3.6529, 1.2752),
}
HSRMAMBA_COUNTS = {
    "hsrmamba_published_no_lfse_x4": PublishedCounts(2.4219, 1.6414),
    "hsrmamba_published_no_hfse_x4": PublishedCounts(2.8639, 1.6428),
    "hsrmamba_published_no_hlfd_x4": PublishedCounts(2.8668, 1.7066),
    "hsrmamba_published_no_blocks_x4": PublishedCounts(3.5916, 1.7463),
    "hsrmamba_published_x4": PublishedCounts(2.2805, 1.6223),
}
PUBLISHED_COUNTS = BASELINE_COUNTS | HSRMAMBA_COUNTS

TABLE_II_MODELS = [*BASELINE_COUNTS, "hsrmamba_published_x4", "hsrmamba_x4"]
TABLE_III_MODELS = [*HSRMAMBA_COUNTS, *(name.replace("_published", "") for name in HSRMAMBA_COUNTS)]


class EvaluatedRun(RunScores):
    """The scores of a run that has a test split."""

    scene: str
    psnr: float
    ssim: float


class SceneResults(NamedTuple):
    scene: str
    convention: str
    runs_by_model: dict[str, list[EvaluatedRun]]  # one run per seed


class PaperTables(NamedTuple):
    """The tables with their introduction and their column legend, both of which are Markdown."""

    introduction: str
    tables: list[Table]
    legend: list[str]

    def render_page(self, *, for_terminal: bool = False) -> str:
        """Render a Markdown page. With `for_terminal`, the tables are aligned plain text instead."""
        tables = render_terminal(self.tables, []).plain if for_terminal else render_markdown(self.tables, [])
        legend = "\n".join(_wrap_text(f"- {entry}", indent="  ") for entry in self.legend)
        sections = ["# Tables II and III", _wrap_text(self.introduction), tables.rstrip(), "## Columns", legend]
        return "\n\n".join(sections) + "\n"


class _GroupedInteger(Number):
    """A numeric cell with thousands separators."""

    def __str__(self) -> str:
        return f"{self.value:,}"


def build_paper_tables(
    results_directory: Path | None = None, scene: str | None = None, device: str | None = None
) -> PaperTables:
    """Count and time every model of the two tables.

    Args:
        results_directory: Directory of finished runs, which adds the PSNR and SSIM columns.
        scene: Scene whose runs to use. Defaults to the only one in `results_directory`, or else to the paper's.
        device: Device on which to measure the latency.
    """
    if scene is not None and results_directory is None:
        raise InputError(
            "scene selects among finished runs, so it requires results_directory (CLI: --scene, --results)"
        )
    results = None if results_directory is None else read_results(results_directory, scene)
    resolved_device = resolve_device(device)
    rows = {}
    unavailable_notes = []
    for name in dict.fromkeys(TABLE_II_MODELS + TABLE_III_MODELS):
        row: Row = {"Model": name, "Quoted M / G": None}
        if name in PUBLISHED_COUNTS:
            row["Quoted M / G"] = _format_counts(*PUBLISHED_COUNTS[name])
        try:
            model = create_model(name, in_chans=BAND_COUNT)
        except UnavailableError as error:
            unavailable_notes.append(f"`{name}` is not measured: {error}")
        else:
            row |= _measure_model(model, resolved_device)
        if results:
            row |= _make_score_cells(name, results)
        rows[name] = row

    command = "hsrblocks tables --results DIR" if results else "hsrblocks tables"
    introduction = (
        f"Generated by `{command}`, for one {BAND_COUNT} x {PATCH_SIZE} x {PATCH_SIZE} input at x{SCALE}. `hsrmamba` "
        "follows the paper's text, and `hsrmamba_published` has the layer sizes that reproduce its published counts."
    )
    tables = [
        _make_table("Table II: efficiency", [rows[name] for name in TABLE_II_MODELS]),
        _make_table("Table III: block ablation", [rows[name] for name in TABLE_III_MODELS]),
    ]
    return PaperTables(introduction, tables, _make_legend(resolved_device, results) + unavailable_notes)


def read_results(directory: Path, scene: str | None = None) -> SceneResults:
    """Search `directory` recursively for x4 runs of the tables' models on one scene.

    `scene` defaults to the only scene found, or else to the paper's.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    candidates = {}
    for path in sorted(directory.rglob(SCORES_FILENAME)):
        run = _read_evaluated_run(path)
        if run is not None and run.scale == SCALE and run.model in TABLE_II_MODELS + TABLE_III_MODELS:
            candidates[path] = run
    if not candidates:
        raise InputError(f"{directory}: no {SCORES_FILENAME} with test scores of a x{SCALE} model in the tables")
    scene = _select_scene(scene, {run.scene for run in candidates.values()}, directory)

    selected: dict[Path, EvaluatedRun] = {}
    for path, run in candidates.items():
        # A copy of a run must not count as another seed.
        if run.scene != scene or any(run.model_dump() == other.model_dump() for other in selected.values()):
            continue
        for other_path, other in selected.items():
            if conflict := _describe_conflict(other, run):
                raise InputError(f"{other_path} and {path} have {conflict}; choose a directory with only one of them")
        selected[path] = run
    runs = list(selected.values())
    runs_by_model: dict[str, list[EvaluatedRun]] = {}
    for run in runs:
        runs_by_model.setdefault(run.model, []).append(run)
    return SceneResults(scene, runs[0].convention, runs_by_model)


def _read_evaluated_run(path: Path) -> EvaluatedRun | None:
    """Read a scores.json, or return None if the run has no test split."""
    values = read_json(path)
    if isinstance(values, dict):
        if "scene" not in values:
            return None
        values = {key: values[key] for key in USED_SCORE_KEYS if key in values}
    return EvaluatedRun.from_json_value(values, path)


def _describe_conflict(first: EvaluatedRun, second: EvaluatedRun) -> str | None:
    """Return why two runs on one scene are not comparable in a table, or None if they are."""
    if first.convention != second.convention:
        return f"scores in different conventions, {first.convention} and {second.convention}"
    if first.model == second.model and first.steps != second.steps:
        return f"runs of {first.model} of different lengths, {first.steps} and {second.steps} steps"
    if first.model == second.model and first.seed == second.seed:
        return f"different scores for {first.model} with seed {first.seed}"
    return None


def _select_scene(requested: str | None, available: set[str], directory: Path) -> str:
    if requested is None and len(available) == 1:
        return next(iter(available))
    if requested is None and PAPER_SCENE not in available:
        names = ", ".join(sorted(available))
        raise InputError(f"{directory} contains runs on {names}; pass scene to select one (CLI: --scene)")
    scene = requested or PAPER_SCENE
    if scene not in available:
        raise make_unknown_name_error("scene", requested, available, str(directory))
    return scene


def _format_counts(million_parameters: float, gmacs: float) -> str:
    return f"{million_parameters:.4f} / {gmacs:.4f}"


def _measure_model(model: torch.nn.Module, device: torch.device) -> Row:
    cost = count(model, INPUT_SHAPE)
    seconds = latency(model.to(device).eval(), torch.rand(INPUT_SHAPE, device=device))
    return {
        "Paper convention M / G": _format_counts(cost.paper_parameters / 1e6, cost.paper_macs / 1e9),
        "Parameters": _GroupedInteger(cost.parameters, 0),
        "GMACs": Number(cost.macs / 1e9, 4),
        "ms": Number(seconds * 1e3, 1),
    }


def _make_score_cells(name: str, results: SceneResults) -> Row:
    runs = results.runs_by_model.get(name, [])
    row: Row = {}
    for metric in ("psnr", "ssim"):
        values = [getattr(run, metric) for run in runs]
        row[METRIC_LABELS[metric]] = Number(statistics.fmean(values), METRIC_DECIMAL_PLACES[metric]) if values else None
    row["Seeds"] = Number(len(runs), 0)
    if results.scene == PAPER_SCENE:
        scores = get_published_scores(PAPER_SCENE, SCALE, name) if name in PUBLISHED_COUNTS else {}
        row["Quoted PSNR / SSIM"] = f"{scores['psnr']:.2f} / {scores['ssim']:.4f}" if scores else None
    return row


def _make_table(title: str, rows: list[Row]) -> Table:
    columns = max((list(row) for row in rows), key=len)  # the row of an unavailable model has no measurements
    return Table(title, columns, [[row.get(column) for column in columns] for row in rows])


def _make_legend(device: torch.device, results: SceneResults | None) -> list[str]:
    legend = [
        "**Quoted**: the values published in the HSRMamba paper. M is millions of parameters, and G is billions of "
        "multiply-accumulates (MACs), which the paper calls FLOPs.",
        "**Paper convention**: this library's network in the published counting convention, which counts only "
        "convolutions and linear layers, without the scan's A and D. It reproduces the HSRMamba rows. The published "
        "counts of DPIR, SwinIR and MambaIR include further artifacts of the paper's counting tool; see "
        "[the differences](differences.md#counting).",
        "**Parameters** and **GMACs**: the complete counts, including the scan. fvcore counts the network as defined, "
        "so fast paths change neither.",
        f"**ms**: the median latency of a float32 forward pass on {describe_device(device)}, with torch "
        f"{torch.__version__} and the {get_default_backend(device)} scan backend.",
    ]
    if results:
        scene = " ".join(results.scene.replace("`", "'").split())  # a backtick or a newline would end the code span
        legend.append(
            f"**PSNR** (dB) and **SSIM**: the mean over the seeds of finished runs on `{scene}`, in the "
            f"{results.convention} convention."
        )
    return legend


def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(text, MAX_LINE_CHARS, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)
