"""Helpers for the tests of `hsrblocks tables`."""

import json


def write_scores(directory, **overrides):
    """Write a partial scores.json, like a hand-written one."""
    scores = {"model": "sspsr_x4", "scene": "paviau", "scale": 4, "seed": 0, "psnr": 30.0, "ssim": 0.8, "sam": 5.0}
    directory.mkdir(parents=True)
    (directory / "scores.json").write_text(json.dumps(scores | overrides))


def parse_markdown_rows(text):
    """Return the rows of Markdown tables that share one header, as {first cell: {heading: cell}}."""
    lines = [line for line in text.splitlines() if line.startswith("|") and "---" not in line]
    header, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows if row != header}
