"""The peak memory of a block of work, whatever ran before it in the process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

_SAMPLE_SECONDS = 0.02


@dataclass
class Peak:
    bytes: int = 0  # above what was in use when the block began


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """Exact on a GPU. Elsewhere the resident size is sampled, as its peak cannot be reset."""
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - start
        return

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
