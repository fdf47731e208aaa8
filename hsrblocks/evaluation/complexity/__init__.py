"""Model complexity: parameter counts, multiply-accumulate operations (MACs) and latency."""

from hsrblocks.evaluation.complexity.counting import Cost, count
from hsrblocks.evaluation.complexity.timing import describe_device, latency

__all__ = ["Cost", "count", "describe_device", "latency"]
