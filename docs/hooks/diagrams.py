"""Flow diagrams as inline SVG that inherits its colors from the page.

The source of a diagram is a grid of labels with `|` between columns, a blank line, and paths such as
`Head -> + -> Tail`. A lower-case label is a tensor, `+` and `*` are operators, and `.` is an invisible waypoint.
Trailing apostrophes distinguish nodes with the same label, and are not rendered.
"""

import html
import itertools
from typing import NamedTuple

ROW_SPACING_PIXELS = 48
NODE_HEIGHT_PIXELS = 26
COLUMN_GAP_PIXELS = 14
CHARACTER_WIDTH_PIXELS = 7
LABEL_PADDING_PIXELS = 16
WAYPOINT = "."
OPERATOR_SYMBOLS = {"+": "+", "*": "\N{MULTIPLICATION SIGN}"}
ARROWHEAD_MARKER = (
    '<marker id="arrowhead" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">'
    '<path d="M0 0L8 4L0 8z"/></marker>'
)


class Node(NamedTuple):
    """A label and the coordinates of its center."""

    label: str
    x: float
    y: float

    @property
    def width(self) -> int:
        return _compute_label_width(self.label)

    @property
    def height(self) -> int:
        return 0 if self.label == WAYPOINT else NODE_HEIGHT_PIXELS


def render_diagram(source: str) -> str:
    grid_source, paths_source = source.strip("\n").split("\n\n")
    rows = [[cell.strip() for cell in line.split("|")] for line in grid_source.splitlines()]
    column_widths = [
        max(map(_compute_label_width, column)) + COLUMN_GAP_PIXELS
        for column in itertools.zip_longest(*rows, fillvalue="")
    ]
    nodes = _position_nodes(rows, column_widths)
    paths = [[nodes[name.strip()] for name in line.split("->")] for line in paths_source.splitlines()]

    main_column_x = next(iter(nodes.values())).x
    elements = [_render_arrow(start, end, main_column_x) for path in paths for start, end in itertools.pairwise(path)]
    elements += [_render_node(node) for node in nodes.values() if node.label != WAYPOINT]
    alt_text = "; ".join(" to ".join(node.label for node in path if node.label != WAYPOINT) for path in paths)
    width = sum(column_widths)
    height = (len(rows) - 1) * ROW_SPACING_PIXELS + NODE_HEIGHT_PIXELS + 2
    return (
        f'<div class="diagram"><svg viewBox="0 0 {width} {height}" width="{width}" role="img" '
        f'aria-label="{html.escape(alt_text)}">{ARROWHEAD_MARKER}{"".join(elements)}</svg></div>'
    )


def _position_nodes(rows: list[list[str]], column_widths: list[int]) -> dict[str, Node]:
    nodes = {}
    for row_index, names in enumerate(rows):
        y = row_index * ROW_SPACING_PIXELS + NODE_HEIGHT_PIXELS / 2 + 1
        for column_index, name in enumerate(names):
            if name:
                x = sum(column_widths[:column_index]) + column_widths[column_index] / 2
                nodes[name] = Node(name.rstrip("'"), x, y)
    return nodes


def _compute_label_width(label: str) -> int:
    label = label.rstrip("'")
    if label in ("", WAYPOINT):
        return 0
    if label in OPERATOR_SYMBOLS:
        return NODE_HEIGHT_PIXELS
    return CHARACTER_WIDTH_PIXELS * len(label) + LABEL_PADDING_PIXELS


def _render_node(node: Node) -> str:
    if node.label in OPERATOR_SYMBOLS:
        css_class = "operator"
        corner_radius = node.height / 2
    else:
        css_class = "tensor" if node.label.islower() else "layer"
        corner_radius = 4
    return (
        f'<rect class="{css_class}" x="{node.x - node.width / 2}" y="{node.y - node.height / 2}" '
        f'width="{node.width}" height="{node.height}" rx="{corner_radius}"/>'
        f'<text x="{node.x}" y="{node.y}">{html.escape(OPERATOR_SYMBOLS.get(node.label, node.label))}</text>'
    )


def _render_arrow(start: Node, end: Node, main_column_x: float) -> str:
    """Route an arrow horizontally first if it leads away from the main column, and vertically first otherwise."""
    direction = 1 if end.x > start.x else -1
    start_bottom = start.y + start.height / 2
    start_edge = start.x + direction * start.width / 2
    end_top = end.y - end.height / 2
    end_edge = end.x - direction * end.width / 2
    if start.x == end.x:
        route = f"M{start.x} {start_bottom}V{end_top}"
    elif start.y == end.y:
        route = f"M{start_edge} {start.y}H{end_edge}"
    elif abs(end.x - main_column_x) > abs(start.x - main_column_x):
        route = f"M{start_edge} {start.y}H{end.x}V{end_top}"
    else:
        route = f"M{start.x} {start_bottom}V{end.y}H{end_edge}"
    marker = "" if end.label == WAYPOINT else ' marker-end="url(#arrowhead)"'
    return f'<path class="arrow" d="{route}"{marker}/>'
