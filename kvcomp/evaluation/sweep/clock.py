"""Reading the time when a model's devices have finished their work."""

import time
from collections.abc import Sequence
from typing import Any

import torch


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self.accelerators = accelerators
        self.arrivals: list[float] = []

    @classmethod
    def of(cls, model: torch.nn.Module) -> "Clock":
        devices = {weights.device for weights in model.parameters()}
        return cls([x for x in devices if x.type not in ("cpu", "meta")])

    def now(self) -> float:
        for device in self.accelerators:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def put(self, tokens: Any) -> None:
        if tokens.numel():  # the prompt comes first, and is empty
            self.arrivals.append(self.now())

    def end(self) -> None:
        pass
