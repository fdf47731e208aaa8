"""Score tables, rendered for a terminal or as Markdown, LaTeX or CSV.

Model and scene names are user input, so each renderer escapes the special characters of its format.
"""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from hsrblocks.terminal import escape_control_characters

METRIC_LABELS = {"psnr": "PSNR", "ssim": "SSIM", "sam": "SAM", "ergas": "ERGAS"}
METRIC_DECIMAL_PLACES = {"psnr": 2, "ssim": 4, "sam": 3, "ergas": 3}
HIGHER_IS_BETTER = ("psnr", "ssim")

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, "[" and "*" would be parsed as arguments of the preceding line break
    "*": "{*}",
    "±": r"$\pm$",
}
# An underscore inside a word, which is common in model names, does not start emphasis and needs no escape.
_MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]{}|#]|(?<![^\W_])_|_(?![^\W_])")
_SPREADSHEET_FORMULA_PATTERN = re.compile(r"\s*[-=+@]")


class Number(NamedTuple):
    """A numeric table cell with `digits` decimal places and an optional standard deviation."""

    value: float
    digits: int
    std: float | None = None
    is_best: bool = False

    def __str__(self) -> str:
        text = f"{self.value:.{self.digits}f}"
        return text if self.std is None else f"{text} ± {self.std:.{self.digits}f}"


Cell = str | Number | None


class Table(NamedTuple):
    """A table that is independent of the output format. A cell of None is rendered as a dash."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def get_numeric_mask(self) -> list[bool]:
        """Return, for each column, whether it has no text cells. Such columns are right-aligned."""
        return [not any(isinstance(cell, str) for cell in column) for column in zip(*self.rows, strict=True)]


def make_score_table(title: str, scores: Mapping[str, Mapping[str, float]]) -> Table:
    """Build a table with one row per method, and mark the best value of each metric. Missing metrics are None."""
    columns = [
        mark_best(metric, [Number(row[metric], digits) if metric in row else None for row in scores.values()])
        for metric, digits in METRIC_DECIMAL_PLACES.items()
    ]
    return Table(title, ["Method", *METRIC_LABELS.values()], list(zip(scores, *columns, strict=True)))


def mark_best(metric: str, column: Sequence[Number | None]) -> list[Number | None]:
    """Return `column` with `is_best` set on the cells that have the best value of `metric`, ignoring NaN."""
    values = [number.value for number in column if number is not None and not math.isnan(number.value)]
    best_value = max(values, default=None) if metric in HIGHER_IS_BETTER else min(values, default=None)
    return [None if number is None else number._replace(is_best=number.value == best_value) for number in column]


def render_terminal(tables: Sequence[Table], notes: Sequence[str]) -> Text:
    """Render aligned columns with the best scores in bold. `rich.Table` would truncate digits in a narrow terminal."""
    lines = []
    for table in tables:
        rows = [table.columns, *table.rows]
        widths = [max(cell_len(_format_plain(cell)) for cell in column) for column in zip(*rows, strict=True)]
        lines.append(Text(_format_plain(table.title), "bold"))
        for row in rows:
            cells = [Text(_format_plain(cell), "bold" if _is_best(cell) else "") for cell in row]
            for cell, width, is_numeric in zip(cells, widths, table.get_numeric_mask(), strict=True):
                cell.align("right" if is_numeric else "left", width)
            lines.append(Text("  ").join(cells))
        lines.append(Text())
    lines += [Text(_format_plain(note)) for note in notes]
    return Text("\n").join(lines)


def render_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Render each table under a second-level heading, followed by the notes as paragraphs."""
    paragraphs = []
    for table in tables:
        delimiter_row = ["---:" if is_numeric else "---" for is_numeric in table.get_numeric_mask()]
        body_rows = [[_format_markdown(cell) for cell in row] for row in table.rows]
        lines = [f"| {' | '.join(row)} |" for row in (table.columns, delimiter_row, *body_rows)]
        paragraphs += [f"## {_format_markdown(table.title)}", "\n".join(lines)]
    paragraphs += [_format_markdown(note) for note in notes]
    return "\n\n".join(paragraphs) + "\n"


def render_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Render each table as a `table` environment with booktabs rules, followed by the notes as comments."""
    lines = []
    for table in tables:
        alignment = "".join("r" if is_numeric else "l" for is_numeric in table.get_numeric_mask())
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_format_latex(table.title)}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            _format_latex_row(table.columns),
            r"\midrule",
            *(_format_latex_row(row) for row in table.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    lines += [f"% {_format_plain(note)}" for note in notes]
    return "\n".join(lines) + "\n"


def render_csv(records: Sequence[dict[str, object]]) -> str:
    """Render a header and one line per record."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(records[0]), lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({key: _format_csv(value) for key, value in record.items()})
    return buffer.getvalue()


def _is_best(cell: Cell) -> bool:
    return isinstance(cell, Number) and cell.is_best


def _format_plain(cell: Cell) -> str:
    return "-" if cell is None else escape_control_characters(str(cell))


def _format_markdown(cell: Cell) -> str:
    if _is_best(cell):
        return f"**{cell}**"
    escaped = _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", _format_plain(cell))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def _format_latex(cell: Cell) -> str:
    escaped = _format_plain(cell).translate(str.maketrans(_LATEX_ESCAPES))
    return rf"\textbf{{{escaped}}}" if _is_best(cell) else escaped


def _format_latex_row(row: Sequence[Cell]) -> str:
    return " & ".join(_format_latex(cell) for cell in row) + r" \\"


def _format_csv(value: object) -> object:
    """Escape a string's control characters, and prefix an apostrophe if a spreadsheet would evaluate it."""
    if not isinstance(value, str):
        return value
    text = _format_plain(value)
    return f"'{text}" if _SPREADSHEET_FORMULA_PATTERN.match(text) else text
