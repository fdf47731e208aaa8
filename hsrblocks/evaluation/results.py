"""The results of `compare_models`, and their serialization."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hsrblocks.data.degradation import Degradation
from hsrblocks.evaluation import published, reports
from hsrblocks.evaluation.scores import METRICS, Scores
from hsrblocks.metrics import Convention


class SceneResult(NamedTuple):
    """The scores of each method on one scene, at one scale and with one degradation.

    Attributes:
        region_description: Which pixels were scored, such as "whole" or "4 test regions".
        data_range: The peak for PSNR and SSIM, or None for a mean over scenes.
        scores: The measured scores by method name.
        published_scores: The paper's scores by method name. Empty unless the scene is one of the paper's.
    """

    scene: str
    scale: int
    degradation: Degradation
    region_description: str
    data_range: float | None
    scores: dict[str, Scores]
    published_scores: dict[str, Scores]


@dataclass
class Comparison:
    """The results of `compare_models`, with notes on skipped scenes and mismatched models."""

    convention: Convention
    results: list[SceneResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def make_report(self) -> tuple[list[reports.Table], list[str]]:
        """Return one table per result, and the notes to print below the tables."""
        tables = [self._make_table(result) for result in self.results]
        notes = [f"Metrics follow the {self.convention} convention. PSNR is in dB, and SAM in degrees.", *self.notes]
        if any(result.published_scores for result in self.results):
            notes.append(published.PUBLISHED_SCORES_NOTE)
        return tables, notes

    def to_records(self) -> list[dict[str, Any]]:
        """Return one flat record per table row, at full precision. A missing or non-finite score is None."""
        records = []
        for result in self.results:
            measured_fields = {
                "quoted": False,
                "degradation": str(result.degradation),
                "convention": self.convention,
                "data_range": None if self.convention == "paper" else result.data_range,
            }
            published_fields = {
                "quoted": True,
                "degradation": str(published.DEGRADATION),
                "convention": "paper",
                "data_range": None,
            }
            for method, scores in result.scores.items():
                records.append(_make_record(result, method, scores) | measured_fields)
            for method, scores in result.published_scores.items():
                records.append(_make_record(result, method, scores) | published_fields)
        return records

    def render(self, output_format: str) -> str:
        """Render the scores in `output_format`: "table" (plain text), "markdown", "latex", "csv" or "json"."""
        if output_format == "csv":
            return reports.render_csv(self.to_records())
        if output_format == "json":
            return json.dumps(self.to_records(), indent=1) + "\n"
        if output_format == "table":
            return reports.render_terminal(*self.make_report()).plain + "\n"
        renderers = {"markdown": reports.render_markdown, "latex": reports.render_latex}
        return renderers[output_format](*self.make_report())

    def _make_table(self, result: SceneResult) -> reports.Table:
        """Tabulate the measured scores, followed by the published ones, which are never marked as best."""
        title = f"{result.scene}, {result.region_description}; x{result.scale}, {result.degradation}"
        if result.data_range and self.convention == "standard":
            title += f"; peak {result.data_range:g}"
        table = reports.make_score_table(title, result.scores)
        rows = list(table.rows)
        for method, scores in result.published_scores.items():
            cells = [
                reports.Number(scores[metric], digits) if metric in scores else None
                for metric, digits in reports.METRIC_DECIMAL_PLACES.items()
            ]
            rows.append([f"{method} (quoted)", *cells])
        return table._replace(rows=rows)


def _make_record(result: SceneResult, method: str, scores: Scores) -> dict[str, Any]:
    record: dict[str, Any] = {
        "scene": result.scene,
        "pixels": result.region_description,
        "scale": result.scale,
        "method": method,
    }
    for metric in METRICS:
        value = scores.get(metric, math.nan)
        record[metric] = value if math.isfinite(value) else None
    return record
