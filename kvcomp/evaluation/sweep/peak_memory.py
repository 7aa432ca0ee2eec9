"""The peak of memory in a block of work, whatever ran before it."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import psutil
import torch

_SAMPLE_SECONDS = 0.02


@dataclass
class Peak:
    bytes: int = 0  # above what was in use when the block began


@contextmanager
def peak_memory(*devices: torch.device) -> Iterator[Peak]:
    """Exact on a GPU. Elsewhere the resident size is sampled, as its peak cannot be reset."""
    peak = Peak()
    if gpus := [device for device in devices if device.type == "cuda"]:
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        start = sum(map(torch.cuda.memory_allocated, gpus))
        yield peak
        peak.bytes = sum(map(torch.cuda.max_memory_allocated, gpus)) - start
        return

    _glibc("malloc_trim", 0)  # reusing what earlier work freed would not show as a peak
    process, finished = psutil.Process(), threading.Event()
    start = process.memory_info().rss

    def sample() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            peak.bytes = max(peak.bytes, process.memory_info().rss - start)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        finished.set()
        sampler.join()


def peak_tensor_bytes(work: Callable[[], object]) -> int:
    """The most that `work` holds at once from torch's CPU allocator.

    The resident size would not do: it hides whatever reuses memory that earlier work freed.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.autograd._enable_record_function(False)  # operators would far outnumber allocations
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    results: Any = profile.kineto_results
    changes = [event for event in results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((int(event.nbytes()) for event in changes), initial=0))


def _glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
