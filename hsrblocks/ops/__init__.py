"""Operators. Each has a plain PyTorch reference implementation and faster CPU (numba) or GPU (Triton) kernels."""

from hsrblocks.ops.dispatch import fast_paths
from hsrblocks.ops.memory import release_memory
from hsrblocks.ops.scan import scan_backend, selective_scan
from hsrblocks.ops.scan.orders import scan_order

__all__ = ["fast_paths", "release_memory", "scan_backend", "scan_order", "selective_scan"]
