"""A user's own presses and benchmark, found through --config-dir."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

import kvcomp
from kvcomp.evaluation.benchmarks.base import Benchmark, Sample


@dataclass
class Listed(Benchmark):
    """The samples in a JSON file, scored by whether a reference is in the prediction."""

    name = "needle"
    path: str

    def check(self):
        Path(self.path).read_text()

    def samples(self, tokenizer, max_length=None, limit=None, seed=0, query_aware=False):
        rows = json.loads(Path(self.path).read_text())[:limit]
        return [
            Sample(**row | {"history": [tuple(turn) for turn in row.get("history", ())]})
            for row in rows
        ]


@dataclass
class ChannelPress(kvcomp.ScorerPress):
    """Keeps the keys that are largest in the channel that a file names."""

    path: str = ""

    def score(self, layer):
        return layer.keys[..., int(Path(self.path).read_text())]


@dataclass
class BrokenPress(kvcomp.ScorerPress):
    def score(self, layer):
        raise RuntimeError("this press is broken")


class HalvingPress(kvcomp.Press):
    """Has no ratio."""

    def compress(self, layer):
        return layer.keep(layer.positions % 2 == 0)


@dataclass
class HungryPress(kvcomp.ScorerPress):
    """Holds a known amount of memory for a moment."""

    megabytes: int = 0

    def score(self, layer):
        torch.empty(self.megabytes * 10**6, dtype=torch.uint8, device=layer.keys.device)
        return layer.positions.float()


@dataclass
class SelfSizedPress(kvcomp.Press):
    """Keeps the newest tokens: `spends` times its byte fraction of them."""

    byte_fraction: float | None = 1 / 4
    spends: float = 0.8

    def compress(self, layer):
        count = int(layer.length * self.spends * (self.byte_fraction or 1 / 4))
        return layer.keep(layer.positions >= layer.seen - count)
