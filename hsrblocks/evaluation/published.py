"""The scores published in Tables I, III and IV of the HSRMamba paper."""

import csv
import functools
from importlib.resources import files

from hsrblocks.data.degradation import Degradation
from hsrblocks.evaluation.scores import METRICS, Scores

DEGRADATION = Degradation(type="gaussian", sigma=0.5, size=3, phase="corner")
PUBLISHED_SCORES_NOTE = (
    "Quoted scores are the values published in the HSRMamba paper, and were not measured here. They are comparable "
    f"to scores in the paper convention with the degradation {DEGRADATION}."
)


def get_published_scores(scene: str, scale: int, model: str) -> Scores:
    """Return the paper's scores for a `model` name such as `sspsr`, `sspsr_x4` or `Bicubic`, or {} if it has none."""
    architecture = model.lower().removesuffix(f"_x{scale}").replace("_published", "")
    row = _load_published_rows().get((scene, scale, architecture), {})
    return {metric: float(row[metric]) for metric in METRICS if row.get(metric)}


@functools.cache
def _load_published_rows() -> dict[tuple[str, int, str], dict[str, str]]:
    lines = files(__package__).joinpath("published.csv").read_text("utf-8").splitlines()
    return {(row["scene"], int(row["scale"]), row["model"]): row for row in csv.DictReader(lines)}
