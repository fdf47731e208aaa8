"""The selective scan: a common interface over several backends."""

from hsrblocks.ops.scan.backends import BACKENDS, get_default_backend, get_unavailable_reason, run_scan, scan_backend
from hsrblocks.ops.scan.inputs import ScanInputs
from hsrblocks.ops.scan.interface import selective_scan

__all__ = [
    "BACKENDS",
    "ScanInputs",
    "get_default_backend",
    "get_unavailable_reason",
    "run_scan",
    "scan_backend",
    "selective_scan",
]
