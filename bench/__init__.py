"""Benchmark of the extension and its baselines, measured in one run on one machine."""
