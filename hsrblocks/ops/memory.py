"""A memory pool for large CPU buffers, and helpers for the channels-last layout that the image kernels use.

The system allocator returns a large freed block to the operating system, so a new allocation page-faults on first
access, which takes longer than most kernels. The pool caches such blocks instead.

The pool has no lock, because a finalizer can run at any time. Every update of `_cached_blocks` is a single atomic
dict operation.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsrblocks.ops.torch_private import is_eager

MAX_CACHED_BYTES = 2**28
MAX_CACHED_BYTES_ON_MISS = 2**26  # applied before a new allocation, so that unusable blocks add little to peak memory
MAX_OVERSIZE_RATIO = 1.5  # the size of a reused block over the requested size
MIN_POOLED_ELEMENTS = 2**18  # the system allocator already reuses smaller blocks
CACHE_LINE_BYTES = 64  # a vector access that crosses a cache line boundary costs twice as much

_cached_blocks: dict[int, np.ndarray] = {}  # keyed by id(block), oldest first


def release_memory() -> None:
    """Free the CPU memory that the kernels' buffer pool has cached, 256 MiB at most.

    Tensors that are still in use are not affected.

    Examples:
        >>> from hsrblocks.ops import release_memory
        >>> release_memory()
    """
    _cached_blocks.clear()


def allocate_pooled(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Allocate an uninitialized, cache-line-aligned array from the pool.

    Its block returns to the pool once the array and all its views have been garbage-collected.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    block = _pop_cached_block(byte_count + CACHE_LINE_BYTES)
    if block is None:
        _evict_oldest_blocks(MAX_CACHED_BYTES_ON_MISS)
        block = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    byte_offset = -block.ctypes.data % CACHE_LINE_BYTES
    # Without the memoryview, NumPy would make `block` the base of all views, and they could outlive `buffer_view`.
    buffer_view = np.frombuffer(block.data, np.uint8, byte_count, byte_offset)
    weakref.finalize(buffer_view, _cache_block, block).atexit = False
    return buffer_view.view(dtype).reshape(shape)


def _pop_cached_block(byte_count: int) -> np.ndarray | None:
    for key, block in reversed(_cached_blocks.copy().items()):  # newest first: it may still be in the CPU cache
        if byte_count <= len(block) <= MAX_OVERSIZE_RATIO * byte_count and _cached_blocks.pop(key, None) is not None:
            return block
    return None


def _cache_block(block: np.ndarray) -> None:
    if len(block) <= MAX_CACHED_BYTES:
        _cached_blocks[id(block)] = block
        _evict_oldest_blocks(MAX_CACHED_BYTES)


def _evict_oldest_blocks(max_bytes: int) -> None:
    snapshot = _cached_blocks.copy()
    total_bytes = sum(map(len, snapshot.values()))
    for key, block in snapshot.items():
        if total_bytes <= max_bytes:
            return
        _cached_blocks.pop(key, None)
        total_bytes -= len(block)


def allocate_buffer(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate an uninitialized tensor as `like.new_empty` does, but from the pool if it is large, float32 and CPU."""
    is_cpu_float32 = like.is_cpu and (dtype or like.dtype) is torch.float32
    if is_cpu_float32 and is_eager(like) and math.prod(shape) >= MIN_POOLED_ELEMENTS:
        return torch.from_numpy(allocate_pooled(shape, np.float32))
    return like.new_empty(shape, dtype=dtype)


def allocate_image(like: Tensor, batch_size: int, channels: int, height: int, width: int) -> Tensor:
    """Allocate an uninitialized channels-last (B, C, H, W) tensor with the dtype and device of `like`.

    The result is not an autograd view, so callers may modify it in place.
    """
    if batch_size * channels * height * width < MIN_POOLED_ELEMENTS:
        strides = (height * width * channels, 1, width * channels, channels)
        return like.new_empty_strided((batch_size, channels, height, width), strides)
    return allocate_buffer(like, batch_size, height, width, channels).permute(0, 3, 1, 2).detach()


def is_channels_last(x: Tensor) -> bool:
    """Return whether `x` (B, C, H, W) has more than one channel, and a channel stride of 1."""
    return x.stride(1) == 1 and x.shape[1] > 1


def to_contiguous_nhwc(x: Tensor) -> Tensor:
    """Permute `x` (B, C, H, W) to contiguous (B, H, W, C). The result is a view if `x` is dense and channels-last."""
    return x.permute(0, 2, 3, 1).contiguous()
