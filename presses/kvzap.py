"""KVzap (arXiv 2601.07891)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, ScorerPress
from presses._weights import (
    Method,
    Shape,
    Sizes,
    Weights,
    WeightsPath,
    from_hub,
    model_name,
    read_safetensors,
)


@dataclass
class KVzapPress(ScorerPress):
    """Predict the logarithm of a token's KVzip+ score from its hidden state alone.

    Args:
        model_type: The kind of predictor that the weights hold: `"mlp"` or `"linear"`.
    """

    model_type: str = "mlp"
    weights: WeightsPath = field(default=None, kw_only=True)
    per_token = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_type not in ("linear", "mlp"):
            raise ValueError(f"model_type must be 'linear' or 'mlp'; got {self.model_type!r}.")
        self.weights = KVZAP.checked_path(self.weights)
        if self.weights is not None:
            self._check_type(KVZAP.read(Path(self.weights)))

    def prepare(self, model: Any) -> None:
        self._check_type(KVZAP.check(self, model))

    def score(self, layer: LayerView) -> Tensor:
        scores = predict(KVZAP.load(self, layer.model).at(layer), layer.hidden_states.float())
        return scores.T[layer.heads].gather(1, layer.query_columns())

    def _check_type(self, weights: Weights) -> None:
        found = "mlp" if "hidden.weight" in weights.tensors else "linear"
        if found != self.model_type:
            raise ValueError(f"The weights in {self.weights} need model_type={found!r}.")


def predict(maps: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """`[Q, H]` from `[Q, width]`."""
    if "hidden.weight" in maps:
        inputs = F.gelu(F.linear(inputs, maps["hidden.weight"], maps["hidden.bias"]))
    return F.linear(inputs, maps["output.weight"], maps["output.bias"])


def _download(press: KVzapPress, model: Any) -> Path:
    return from_hub(f"nvidia/KVzap-{press.model_type}-{model_name(model)}", "model.safetensors")


def _read_published(path: Path) -> Weights:
    stored = read_safetensors(path)
    maps = {"hidden": ".0", "output": ".2"} if "layers.0.0.weight" in stored else {"output": ""}
    layers = range(max(1, len(stored) // (2 * len(maps))))
    return Weights(
        {
            f"{name}.{part}": torch.stack([stored[f"layers.{i}{place}.{part}"] for i in layers])
            for name, place in maps.items()
            for part in ("weight", "bias")
        }
    )


def _sizes(shape: Shape, tensors: Mapping[str, Tensor]) -> Sizes:
    sizes: dict[str, tuple[int, ...]] = {}
    width = shape.width
    if "hidden.weight" in tensors:
        width = tensors["hidden.weight"].shape[1]
        sizes["hidden.weight"] = (shape.layers, width, shape.width)
        sizes["hidden.bias"] = (shape.layers, width)
    heads = (shape.layers, shape.kv_heads)
    return sizes | {"output.weight": (*heads, width), "output.bias": heads}


KVZAP = Method("kvzap", _download, _read_published, _sizes)
