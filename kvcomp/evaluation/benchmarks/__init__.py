"""The benchmarks that `configs/benchmark` names, one to a module."""
