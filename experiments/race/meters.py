"""Time and peak memory, on a CPU or a GPU."""

import importlib.util
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

# By its path: importing kvcomp would take the pipeline's task name from kvpress.
_PATH = Path(__file__).parents[2] / "kvcomp" / "evaluation" / "sweep" / "memory.py"
_spec: Any = importlib.util.spec_from_file_location("memory", _PATH)
_memory = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_memory)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Seconds, and the peak of memory above what was in use at the start."""
    result: dict[str, float] = {}
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    with _memory.peak_memory(device) as peak:
        start = now()
        yield result
        result["seconds"] = now() - start
    result["megabytes"] = peak.bytes / 1e6
