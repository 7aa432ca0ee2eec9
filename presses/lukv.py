"""LU-KV (arXiv 2602.08585)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress, SizedPress, check_count
from presses._maths import decimal
from presses._weights import Method, Shape, Weights, WeightsPath, from_url, model_name
from presses._wrappers import check_scorer
from presses.expected_attention import ExpectedAttentionPress

RATIOS = 99  # row j of a table is for a ratio of j + 1 per cent
_URL = (
    "https://raw.githubusercontent.com/baidu-baige/LU-KV/main/evaluation/curve_data/"
    "llama-3.1-8b/ea_0.02_sink4_win1_llama_avg_ratio.npy"
)


@dataclass(init=False)
class LUKVPress(SizedPress):
    """Give each head the share that a table found best for this ratio, and fill it by a scorer.

    A table holds for one model, scorer, `sink` and `window`.

    Args:
        press: The scorer, whose own ratio is not used. By default it is
            `ExpectedAttentionPress(epsilon=0.02)`.
        sink: The number of first tokens that are protected.
        window: The number of last tokens that are protected.
    """

    press: ScorerPress = field(default_factory=lambda: ExpectedAttentionPress(epsilon=2e-2))
    sink: int = 4
    window: int = 1
    weights: WeightsPath = None
    in_bulk = True
    _queries_read = 0

    def __init__(
        self,
        press: ScorerPress | None = None,
        compression_ratio: float = 0.0,
        sink: int = 4,
        window: int = 1,
        *,
        budget: int | None = None,
        weights: WeightsPath = None,
    ) -> None:
        super().__init__(compression_ratio, budget=budget)
        self.press = ExpectedAttentionPress(epsilon=2e-2) if press is None else press
        check_scorer(self, self.press)
        check_count("sink", sink)
        check_count("window", window)
        self.sink, self.window, self.weights = sink, window, LUKV.checked_path(weights)
        if self.weights is not None:
            self._check_settings(LUKV.read(Path(self.weights)))

    def prepare(self, model: Any) -> None:
        self._check_settings(LUKV.check(self, model))

    def compress(self, layer: LayerView) -> LayerView:
        if self.quota(layer) >= layer.length:
            return self.press.unpruned(layer)
        return layer.keep_top(ranks_of(self, layer), self._head_quotas(layer))

    def _head_quotas(self, layer: LayerView) -> Tensor:
        """`[H]`: the table's shares of the tokens, rounded by largest remainder."""
        table, tokens = LUKV.load(self, layer.model).tensors["removed"], layer.length
        ratio = decimal(self.compression_ratio) if self.budget is None else 1 - self.budget / tokens
        shares = (1 - table[min(max(round(100 * ratio) - 1, 0), RATIOS - 1)].double()).clamp(0, 1)
        if self.budget is not None:  # which may lie between two rows, or beyond the last
            mean = shares[Shape.of(layer.model).attending].mean().clamp(min=1e-9)
            shares = (shares * self.budget / (tokens * mean)).clamp(max=1)
        by_layer = {index: _whole_numbers(tokens * shares[index]) for index in set(layer.indices)}
        return torch.cat([by_layer[index] for index in layer.indices]).clamp(1, tokens)

    def _check_settings(self, weights: Weights) -> None:
        if weights.settings and weights.settings != settings_of(self):
            raise ValueError(
                f"The table in {self.weights} was fitted for {weights.settings}, and this "
                f"LUKVPress has {settings_of(self)}. Calibrate another."
            )


def _whole_numbers(wanted: Tensor) -> Tensor:
    """A layer's quotas `[H]`, rounded so that their sum stays: the largest remainders go up."""
    total, quotas = max(round(float(wanted.sum())), len(wanted)), wanted.floor().long()
    order = (wanted - quotas).argsort(descending=True, stable=True)
    quotas[order[: total - int(quotas.sum())]] += 1
    return quotas


def ranks_of(press: LUKVPress, layer: LayerView) -> Tensor:
    """`[H, T]`: the sinks and the window, and then the scorer's own order."""
    edges = layer.edges(press.sink, press.window)
    priorities = torch.where(edges > 0, edges + 2**32, press.press.priorities(layer))
    return layer.rank(press.press.scores(layer), priorities)


def settings_of(press: LUKVPress) -> dict[str, Any]:
    return {"scorer": type(press.press).__name__, "sink": press.sink, "window": press.window}


def _download(press: LUKVPress, model: Any) -> Path:
    usual = (press.press.resized(), press.sink, press.window) == (LUKVPress().press, 4, 1)
    if model_name(model).removeprefix("Meta-") != "Llama-3.1-8B-Instruct" or not usual:
        raise FileNotFoundError(
            "the one published table is for Llama-3.1-8B-Instruct, with the default scorer, "
            "sink and window."
        )
    return from_url(_URL)


def _read_published(path: Path) -> Weights:
    with path.open("rb") as file:
        table = np.lib.format.read_array(file, allow_pickle=False).astype(np.float64)
    if table.min() < -0.01 or table.max() > 1.01:
        raise ValueError(f"shares are from 0 to 1, and these from {table.min()} to {table.max()}.")
    return Weights({"removed": torch.from_numpy(table)})


LUKV = Method(
    "lukv",
    _download,
    _read_published,
    lambda shape, _: {"removed": (RATIOS, shape.layers, shape.kv_heads)},
)
