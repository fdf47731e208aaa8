"""Accuracy, latency and memory benchmarks of the scan, the blocks and the models against installed baselines."""
