"""Fast KVzip (arXiv 2601.17668)."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import ContextView, LayerView, ScorerPress, check_count
from presses._across_layers import has_work, keep_best
from presses._arguments import check_range
from presses._maths import decimal
from presses._weights import Method, Shape, Sizes, Weights, WeightsPath, from_hub, model_name

GATE_SIZE = ANCHORS = 16
_LONG_CONTEXT = 32000


@dataclass
class FastKVzipPress(ScorerPress):
    """Predict KVzip's scores with a small gate on each hidden state.

    All layers and heads share one budget. Inside another press it is a plain scorer, and that press
    shares out the budget.

    Args:
        layerwise: Whether each layer has an equal budget, for which only its own heads compete.
        n_sink: The number of first tokens that are protected.
        window_size: The number of newest tokens that are protected, from 32,000 tokens on.
        window_ratio: The share of newest tokens that are protected in a shorter context.
    """

    layerwise: bool = False
    n_sink: int = 4
    window_size: int = 4096
    window_ratio: float = 0.02
    weights: WeightsPath = field(default=None, kw_only=True)
    per_token = True
    plain_when_wrapped = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_sink", self.n_sink)
        check_count("window_size", self.window_size)
        check_range("window_ratio", self.window_ratio, 0, 1)
        self.weights = FAST_KVZIP.checked_path(self.weights)

    def prepare(self, model: Any) -> None:
        FAST_KVZIP.check(self, model)

    def score(self, layer: LayerView) -> Tensor:
        gate = FAST_KVZIP.load(self, layer.model).at(layer)
        scores = predict(gate, layer.hidden_states.float())
        return scores.T[layer.heads].gather(1, layer.query_columns())

    def protected(self, layer: LayerView) -> Tensor:
        at, window = layer.positions, self.window_size
        if layer.seen < _LONG_CONTEXT:
            window = max(1, int(layer.seen * decimal(self.window_ratio)))
        return torch.where(at < self.n_sink, 2**31 - at, (at + 1) * (at >= layer.seen - window))

    def compress(self, layer: LayerView) -> LayerView:
        return self.unpruned(layer)

    def finish(self, context: ContextView) -> None:
        if has_work(self, context):
            scores = {index: self.scores(layer) for index, layer in context.layers.items()}
            priorities = {index: self.priorities(layer) for index, layer in context.layers.items()}
            keep_best(self, context, scores, priorities, self.layerwise)


def predict(gate: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """`[Q, H]` from `[Q, width]`: the attention that a token pays itself, beside learned keys."""
    heads, _, _, size = gate["k_base"].shape
    queries = F.linear(inputs, gate["q_proj.weight"], gate["q_proj.bias"])
    queries = queries.view(len(inputs), heads, -1, size).permute(1, 2, 0, 3)  # [H, G, Q, size]
    keys = F.linear(inputs, gate["k_proj.weight"]).view(-1, heads, 1, size).permute(1, 2, 0, 3)
    queries = F.rms_norm(queries, (size,), gate["q_norm.weight"], 1e-6) / size**0.5
    keys = F.rms_norm(keys, (size,), gate["k_norm.weight"], 1e-6)
    own = (queries * keys).sum(-1) + gate["b"].mT
    return (own - (queries @ gate["k_base"].mT).logsumexp(-1)).sigmoid().mean(1).T


def gate_sizes(shape: Shape, size: int = GATE_SIZE, anchors: int = ANCHORS) -> Sizes:
    heads, group = shape.kv_heads, shape.group
    return {
        "q_proj.weight": (heads * group * size, shape.width),
        "q_proj.bias": (heads * group * size,),
        "k_proj.weight": (heads * size, shape.width),
        "q_norm.weight": (size,),
        "k_norm.weight": (size,),
        "k_base": (heads, 1, anchors, size),
        "b": (heads, 1, group),
    }


def _sizes(shape: Shape, tensors: Mapping[str, Tensor]) -> Sizes:
    anchors, size = tensors["k_base"].shape[-2:]
    return {name: (shape.layers, *x) for name, x in gate_sizes(shape, size, anchors).items()}


def _download(press: FastKVzipPress, model: Any) -> Path:
    file = f"q{Shape.of(model).group}_dim{GATE_SIZE}_sink{ANCHORS}.pt"
    return from_hub("Jang-Hyun/Fast-KVzip", f"{model_name(model).lower()}/{file}")


def _read_published(path: Path) -> Weights:
    """The authors' pickle also holds NumPy numbers. Nothing but those and tensors is built."""
    builders: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(x)) for x in "?bBhilqefd"}]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        allowed += [(builder, f"{module}.{builder.__name__}") for builder in builders]
    try:
        with torch.serialization.safe_globals(allowed):
            gates = torch.load(path, map_location="cpu", weights_only=True)["module"]
    except pickle.UnpicklingError:
        raise ValueError("it is damaged, or holds more than tensors and numbers.") from None
    return Weights({name: torch.stack([x[name].detach() for x in gates]) for name in gates[0]})


FAST_KVZIP = Method("fast_kvzip", _download, _read_published, _sizes)
