"""Q-Filters (arXiv 2503.02812)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from kvcomp import LayerView, ScorerPress
from presses._weights import Method, Weights, WeightsPath, from_hub, model_name, read_safetensors


@dataclass
class QFilterPress(ScorerPress):
    """Keep the keys that lie furthest along the direction in which a head's queries point."""

    weights: WeightsPath = field(default=None, kw_only=True)
    _queries_read = 0
    in_bulk = True
    takes_any_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weights = QFILTER.checked_path(self.weights)

    def prepare(self, model: Any) -> None:
        QFILTER.check(self, model)

    def score(self, layer: LayerView) -> Tensor:
        filters = QFILTER.load(self, layer.model).by_head("q_filters", layer)
        return -(layer.keys.float() @ filters.mT)[..., 0]  # they point away from queries


def _download(press: QFilterPress, model: Any) -> Path:
    name = model_name(model)
    if not name.startswith("Meta-Llama-3.1-405B"):
        name = name.replace("Meta-Llama", "Llama")
    return from_hub(f"nthngdy/{name}_qfilt", "model.safetensors")


QFILTER = Method(
    "qfilter",
    _download,
    lambda path: Weights({"q_filters": read_safetensors(path)["q_filters"]}),
    lambda shape, _: {"q_filters": (shape.layers, shape.kv_heads, shape.head_dim)},
)
