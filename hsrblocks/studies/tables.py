"""The schema of a study's results.json, and the tables that are computed from it."""

import codecs
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from hsrblocks.config.validation import make_validation_error
from hsrblocks.evaluation import published
from hsrblocks.evaluation.reports import (
    METRIC_DECIMAL_PLACES,
    METRIC_LABELS,
    Cell,
    Number,
    Table,
    mark_best,
    render_latex,
    render_markdown,
)
from hsrblocks.evaluation.scores import METRICS, Scores
from hsrblocks.paths import write_atomically
from hsrblocks.training.run_directory import RunScores, check_absent

RESULTS_FILENAME = "results.json"
TABLE_RENDERERS = {"tables.md": render_markdown, "tables.tex": render_latex}
# Every report has one of these footnotes, which distinguishes its files from unrelated ones.
SCORES_NOTE_PREFIX = "Scores are the mean"
UNFINISHED_NOTE_PREFIX = "Unfinished:"


class StudyRun(RunScores):
    """The scores of one run, with the names of its recipe and its model in the study."""

    recipe: str
    name: str
    # Optional in `RunScores`, and required by the tables.
    steps: int
    train_seconds: float
    device: str
    parameters: int
    scene: str
    psnr: float
    ssim: float
    sam: float
    ergas: float
    baselines: dict[str, Scores]


class TableLayout(BaseModel):
    """Selects the runs of a table. Each combination of recipe and scale is rendered separately."""

    title: str
    recipes: list[str]
    scales: list[int]
    models: list[str]


class StudyResults(BaseModel, ser_json_inf_nan="constants"):
    """The contents of results.json, whose keys are the field names.

    `settings` has the recipe values and the data description shared by the runs of each recipe and scale.
    `unfinished` maps each run without scores to the reason. `figures` lists the file stems of the figures that any
    study has reserved in the directory, and is None in files from releases that did not record them.
    """

    format: Literal[1] = 1
    description: str = ""
    tables: list[TableLayout]
    settings: dict[str, Any] = {}
    runs: list[StudyRun]
    unfinished: dict[str, str] = {}
    figures: list[str] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise make_validation_error(error, f"{path}: invalid study results") from None

    def write(self, directory: Path) -> None:
        """Write results.json and the tables."""
        with write_atomically(directory / RESULTS_FILENAME) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
        self.write_tables(directory)

    def write_tables(self, directory: Path) -> None:
        """Write tables.md and tables.tex, unless that would replace a file that no study wrote."""
        check_tables_replaceable(directory)
        tables, notes = self.make_report()
        for filename, render in TABLE_RENDERERS.items():
            with write_atomically(directory / filename) as temporary_path:
                temporary_path.write_text(render(tables, notes), encoding="utf-8")

    def make_report(self) -> tuple[list[Table], list[str]]:
        """Return one table per layout, recipe and scale that has a finished run, and the footnotes."""
        tables = []
        for layout in self.tables:
            layout_runs = [run for run in self.runs if run.name in layout.models]
            for recipe, scale in itertools.product(layout.recipes, layout.scales):
                if runs := [run for run in layout_runs if run.recipe == recipe and run.scale == scale]:
                    tables.append(_make_table(layout, runs))
        notes = [self._describe_measurements()] if tables else []
        if any("Quoted PSNR" in table.columns for table in tables):
            notes.append(published.PUBLISHED_SCORES_NOTE)
        notes += [f"{UNFINISHED_NOTE_PREFIX} {name} ({reason})." for name, reason in self.unfinished.items()]
        return tables, notes

    def _describe_measurements(self) -> str:
        conventions = " and ".join(sorted({run.convention for run in self.runs}))
        devices = " and ".join(sorted({run.device for run in self.runs}))
        max_jobs = max(run.jobs for run in self.runs)
        concurrency = f", with up to {max_jobs} runs at once" if max_jobs > 1 else ""
        return (
            f"{SCORES_NOTE_PREFIX} ± the standard deviation over seeds, in the {conventions} convention. "
            f"Seconds are one run's training steps on {devices}{concurrency}."
        )


def check_tables_replaceable(directory: Path) -> None:
    """Raise an `InputError` if `directory` has a tables.md or tables.tex that no study wrote."""
    for filename in TABLE_RENDERERS:
        path = directory.resolve() / filename
        text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
        if SCORES_NOTE_PREFIX not in text and UNFINISHED_NOTE_PREFIX not in text:
            check_absent(path, "a study")


def _make_table(layout: TableLayout, runs: Sequence[StudyRun]) -> Table:
    """Build the table of `runs`, which share a recipe and a scale: the bicubic baselines, then one row per model."""
    first_run = runs[0]
    runs_by_model = {name: [run for run in runs if run.name == name] for name in layout.models}
    scores_by_method = {name: [scores] for name, scores in first_run.baselines.items()}
    scores_by_method |= {name: [run.to_dict() for run in group] for name, group in runs_by_model.items()}
    methods = list(scores_by_method)

    columns: dict[str, Sequence[Cell]] = {"Method": methods}
    for metric in METRICS:
        cells = [
            _aggregate_seeds([scores[metric] for scores in scores_by_method[name]], METRIC_DECIMAL_PLACES[metric])
            for name in methods
        ]
        columns[METRIC_LABELS[metric]] = mark_best(metric, cells)

    run_groups = [runs_by_model.get(name) for name in methods]  # None for a baseline, empty for an unfinished model
    columns["Seeds"] = [Number(len(group), 0) if group else None for group in run_groups]
    columns["Parameters (M)"] = [Number(group[0].parameters / 1e6, 3) if group else None for group in run_groups]
    columns["Seconds"] = [
        Number(statistics.fmean(run.train_seconds for run in group), 0) if group else None for group in run_groups
    ]

    published_scores = [published.get_published_scores(first_run.scene, first_run.scale, name) for name in methods]
    for metric in METRICS:
        if any(metric in scores for scores in published_scores):
            columns[f"Quoted {METRIC_LABELS[metric]}"] = [
                Number(scores[metric], METRIC_DECIMAL_PLACES[metric]) if metric in scores else None
                for scores in published_scores
            ]

    title = f"{layout.title} ({first_run.scene}, x{first_run.scale}, {first_run.steps:,} steps)"
    return Table(title, list(columns), list(zip(*columns.values(), strict=True)))


def _aggregate_seeds(values: list[float], digits: int) -> Number | None:
    """Return the mean of `values`, with the sample standard deviation if there are several."""
    if not values:
        return None
    std = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Number(statistics.fmean(values), digits, std)
