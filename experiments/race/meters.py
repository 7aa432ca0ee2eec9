"""Time and peak memory, on a CPU or a GPU."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Seconds, and the peak of memory above what was in use at the start."""
    result, process, done = {"megabytes": 0.0}, psutil.Process(), threading.Event()
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    read = torch.cuda.max_memory_allocated if on_gpu else lambda: process.memory_info().rss
    floor = read()

    def sample() -> None:
        while not done.wait(0.02):
            result["megabytes"] = max(result["megabytes"], (read() - floor) / 1e6)

    sampler, start = threading.Thread(target=sample, daemon=True), now()
    sampler.start()
    yield result
    result["seconds"] = now() - start
    done.set()
    sampler.join()
