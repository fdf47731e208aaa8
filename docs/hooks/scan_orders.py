"""The figure of the scan orders, drawn from the indices that `scan_order` returns."""

import itertools
from typing import get_args

from hsrblocks.ops.scan.orders import ScanOrder, scan_order

ROW_COUNT = 8
COLUMN_COUNT = 12
CELL_SIZE_PIXELS = 18


def render_scan_orders() -> str:
    return f'<div class="orders">{"".join(map(_render_panel, get_args(ScanOrder)))}</div>'


def _render_panel(order: ScanOrder) -> str:
    """Render the first direction of `order` as an SVG figure."""
    size = CELL_SIZE_PIXELS
    pixel_indices = scan_order(ROW_COUNT, COLUMN_COUNT, order)[0].tolist()
    positions = [divmod(index, COLUMN_COUNT) for index in pixel_indices]
    elements = [
        f'<rect x="{column * size}" y="{row * size}" width="{size}" height="{size}" '
        f'fill-opacity="{0.05 + 0.5 * step / len(positions):.2f}"/>'
        for step, (row, column) in enumerate(positions)
    ]
    centers = [((column + 0.5) * size, (row + 0.5) * size) for row, column in positions]
    for (start_x, start_y), (end_x, end_y) in itertools.pairwise(centers):
        is_adjacent = abs(end_x - start_x) + abs(end_y - start_y) == size
        css_class = "step" if is_adjacent else "jump"
        elements.append(f'<path class="{css_class}" d="M{start_x} {start_y}L{end_x} {end_y}"/>')
    elements.append('<circle cx="{}" cy="{}" r="4"/>'.format(*centers[0]))
    return (
        f'<figure><svg viewBox="0 0 {COLUMN_COUNT * size} {ROW_COUNT * size}" role="img" '
        f'aria-label="The {order} order">{"".join(elements)}</svg>'
        f"<figcaption><code>{order}</code></figcaption></figure>"
    )
