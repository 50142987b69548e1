"""Timings of whole optimizer steps. Run `python -m benchmarks --help`."""
