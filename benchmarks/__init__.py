"""Benchmarks of gpudcis on generated slides: `python -m benchmarks --help`."""
