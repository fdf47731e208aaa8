"""Tests of the memory pool for large CPU buffers."""

import gc
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hsrblocks.ops import memory, release_memory

MEGABYTE = 10**6


@pytest.fixture(autouse=True)
def _clear_pool():
    gc.collect()  # otherwise garbage from earlier tests could return blocks to the pool during this one
    release_memory()


@pytest.fixture
def _trace_allocations():
    tracemalloc.start()
    yield
    tracemalloc.stop()


@pytest.mark.parametrize(
    "make_view",
    [lambda x: x, lambda x: x[3:].T, lambda x: torch.from_numpy(x)[1].detach()],
    ids=["array", "numpy_view", "torch_view"],
)
def test_allocate_pooled_reuses_block_only_after_last_view_is_deleted(make_view):
    array = memory.allocate_pooled((100, 50), np.float32)
    address = array.ctypes.data
    view = make_view(array)
    del array
    second_array = memory.allocate_pooled((100, 50), np.float32)
    assert second_array.ctypes.data != address
    assert not memory._cached_blocks
    del view
    assert len(memory._cached_blocks) == 1  # the system allocator could also return the same address
    assert memory.allocate_pooled((99, 100), np.int16).ctypes.data == address


def test_allocate_pooled_aligns_to_cache_line():
    arrays = [memory.allocate_pooled((size,), np.uint8) for size in range(1000, 1016)]
    assert all(array.ctypes.data % 64 == 0 for array in arrays)


@pytest.mark.usefixtures("_trace_allocations")
def test_pool_limits_cached_bytes_and_release_memory_frees_them(monkeypatch):
    monkeypatch.setattr(memory, "MAX_CACHED_BYTES", 10 * MEGABYTE)
    arrays = [memory.allocate_pooled((size * MEGABYTE,), np.uint8) for size in (11, 1, 2, 3, 4, 5)]
    del arrays
    cached_bytes, _ = tracemalloc.get_traced_memory()
    assert MEGABYTE < cached_bytes < 10.1 * MEGABYTE
    release_memory()
    remaining_bytes, _ = tracemalloc.get_traced_memory()
    assert remaining_bytes < 0.1 * MEGABYTE


@pytest.mark.usefixtures("_trace_allocations")
def test_pool_evicts_cached_blocks_before_new_allocation(monkeypatch):
    monkeypatch.setattr(memory, "MAX_CACHED_BYTES_ON_MISS", MEGABYTE)
    for size in (1, 2, 4, 8):
        memory.allocate_pooled((size * MEGABYTE,), np.uint8)
    _, peak_bytes = tracemalloc.get_traced_memory()
    assert peak_bytes < 9 * MEGABYTE


def test_allocate_pooled_is_thread_safe():
    def write_and_verify(value):
        array = memory.allocate_pooled((20_000,), np.int64)
        array[:] = value
        time.sleep(0)  # release the GIL, so that other threads allocate while this block is in use
        return (array == value).all()

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(write_and_verify, range(2000)))
