"""Benchmarks, sweeps and their results."""
