"""Scan orders: permutations that turn the pixels of an image into sequences."""

import functools
from typing import Literal, get_args

import torch
from torch import Tensor

from hsrblocks.errors import InputError, make_unknown_name_error
from hsrblocks.ops.torch_private import is_tracing_symbolically

ScanOrder = Literal["stripe", "window", "global"]
DIRECTION_COUNT = 4


def scan_order(
    height: int, width: int, order: ScanOrder = "stripe", stripe_length: int = 4, device: torch.device | str = "cpu"
) -> Tensor:
    """Return the row-major indices of an image's pixels in scan order, for each of the four scan directions.

    Args:
        height: Image height in pixels.
        width: Image width in pixels.
        order: `"stripe"` scans vertical stripes from left to right, and `"window"` scans square windows in row-major
            order; each stripe or window is scanned row by row. `"global"` scans the whole image row by row.
        stripe_length: Width of a stripe, or size of a window, in pixels.
        device: Device of the result.

    Returns:
        An int64 tensor of shape (4, height * width). Its rows are the order on the image, the order on the transposed
            image, and the reverse of each. The tensor is cached, so do not modify it in place.

    Raises:
        InputError: If `order` is unknown or `stripe_length` is less than 1.

    Examples:
        >>> from hsrblocks.ops import scan_order
        >>> scan_order(2, 4, "stripe", stripe_length=2)
        tensor([[0, 1, 4, 5, 2, 3, 6, 7],
                [0, 4, 1, 5, 2, 6, 3, 7],
                [7, 6, 3, 2, 5, 4, 1, 0],
                [7, 3, 6, 2, 5, 1, 4, 0]])
    """
    return get_scan_indices(height, width, order, stripe_length, device)


def get_scan_indices(
    height: int,
    width: int,
    order: ScanOrder,
    stripe_length: int,
    device: torch.device | str,
    captured_indices: dict[int, Tensor] | None = None,
) -> Tensor:
    """Return `scan_order`, and store it in `captured_indices` by address if a CUDA graph is being captured.

    A graph stores only the addresses of its inputs, so a cached tensor needs an owner that outlives the graph. Without
    `captured_indices`, the indices are computed inside the graph.
    """
    if is_tracing_symbolically():
        return _compute_indices(height, width, order, stripe_length, device)
    if not _is_capturing_graph():
        return _get_cached_indices(height, width, order, stripe_length, device)
    if captured_indices is None:
        return _compute_indices(height, width, order, stripe_length, device)
    indices = _get_cached_indices(height, width, order, stripe_length, device)
    captured_indices[indices.data_ptr()] = indices
    return indices


def _is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=64)
def _get_cached_indices(
    height: int, width: int, order: ScanOrder, stripe_length: int, device: torch.device | str
) -> Tensor:
    with torch.inference_mode(False):  # a later training step may save the cached tensor for its backward pass
        return _compute_indices(height, width, order, stripe_length, device)


def _compute_indices(
    height: int, width: int, order: ScanOrder, stripe_length: int, device: torch.device | str
) -> Tensor:
    if order not in get_args(ScanOrder):
        raise make_unknown_name_error("scan order", order, get_args(ScanOrder))
    if stripe_length < 1:
        raise InputError(f"stripe_length must be at least 1, got {stripe_length}")
    grid = torch.arange(height * width, device=device).view(height, width)
    indices = torch.stack([_flatten_grid(grid, order, stripe_length), _flatten_grid(grid.T, order, stripe_length)])
    return torch.cat([indices, indices.flip(1)])


def _flatten_grid(grid: Tensor, order: ScanOrder, stripe_length: int) -> Tensor:
    """Flatten `grid` cell by cell, in row-major order both across cells and within each cell."""
    height, width = grid.shape
    cell_sizes = {
        "stripe": (height, stripe_length),
        "window": (stripe_length, stripe_length),
        "global": (height, width),
    }
    max_cell_height, max_cell_width = cell_sizes[order]
    row = torch.arange(height, device=grid.device)[:, None]
    column = torch.arange(width, device=grid.device)
    top = row // max_cell_height * max_cell_height
    left = column // max_cell_width * max_cell_width
    cell_height = (height - top).clamp(max=max_cell_height)
    cell_width = (width - left).clamp(max=max_cell_width)
    step_index = top * width + left * cell_height + (row - top) * cell_width + (column - left)
    return torch.zeros_like(grid.flatten()).scatter(0, step_index.flatten(), grid.flatten())
