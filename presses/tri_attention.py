"""TriAttention (arXiv 2604.04921)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._weights import Method, Shape, Sizes, WeightsPath

_NAMES = ("query_mean", "query_magnitude")
_DISTANCES = 17  # 1, 2, 4, ..., 65,536 tokens ahead


@dataclass
class TriAttentionPress(ScorerPress):
    """Keep the keys that a mean query will favour, at many distances ahead.

    At a frequency of RoPE where queries stray from their mean, a key's magnitude counts too. The
    press needs `weights` from [`calibrate`][presses.calibrate], and downloads none.

    While decoding, it evicts only what the model has written, as long as the budget has room for
    the prompt beside the protected tokens.

    Args:
        window_size: The number of last tokens that are protected.
        n_sink: The number of first tokens that are protected.
        normalize_scores: Whether each query head's scores are standardised, before the largest
            among a KV head's query heads is taken.
    """

    window_size: int = 128
    n_sink: int = 4
    normalize_scores: bool = True
    weights: WeightsPath = field(default=None, kw_only=True)
    _queries_read = 0
    in_bulk = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window_size", self.window_size)
        check_count("n_sink", self.n_sink)
        self.weights = TRI_ATTENTION.checked_path(self.weights)

    def prepare(self, model: Any) -> None:
        TRI_ATTENTION.check(self, model)

    def score(self, layer: LayerView) -> Tensor:
        stored = TRI_ATTENTION.load(self, layer.model)
        mean, magnitude = (stored.by_head(name, layer) for name in _NAMES)
        keys, (pairs, scale) = layer.keys.float(), rope_frequencies(layer)

        ahead = layer.next_position_id - 1 + 2 ** torch.arange(_DISTANCES, device=keys.device)
        scores = mean @ layer.mean_rotation(ahead) @ keys.mT  # [H, G, T]
        spread = (magnitude - magnitudes(mean, pairs)) * scale / pairs.sum(0)  # once for a pair
        scores += spread @ magnitudes(keys, pairs).mT
        if self.normalize_scores:
            deviation, centre = torch.std_mean(scores, dim=2, correction=0, keepdim=True)
            scores = (scores - centre) / deviation.clamp(min=1e-6)
        return scores.amax(1)

    def protected(self, layer: LayerView) -> Tensor:
        edges = layer.edges(first=self.n_sink, last=self.window_size)
        written = layer.written
        in_prompt = ~written & written.any(1, keepdim=True)  # with no answer, only scores decide
        return torch.where(edges > 0, edges + 1, in_prompt.long())


class Frequencies(NamedTuple):
    pairs: Tensor  # [D, D]: 1 where two channels turn together. One that does not turn is alone.
    scale: Tensor  # [D]: by which some kinds of RoPE, such as YaRN, also lengthen a vector


def rope_frequencies(layer: LayerView) -> Frequencies:
    """Read from the layer's own rotation, as models pair their channels in different ways."""
    rotation = layer.mean_rotation(torch.ones(1, dtype=torch.long, device=layer.keys.device))
    return Frequencies((rotation != 0).float(), rotation.norm(dim=0))


def magnitudes(vectors: Tensor, pairs: Tensor) -> Tensor:
    """`[..., D]`: for each channel, the length of the vectors in its pair of channels."""
    return (vectors.square() @ pairs).sqrt()


def _only_calibrated(*_: Any) -> NoReturn:
    raise ValueError("only files from `kvcomp-calibrate tri_attention` are read, not the authors'.")


def _sizes(shape: Shape, tensors: Mapping[str, Tensor]) -> Sizes:
    return dict.fromkeys(_NAMES, (shape.layers, shape.kv_heads * shape.group, shape.head_dim))


TRI_ATTENTION = Method("tri_attention", _only_calibrated, _only_calibrated, _sizes)
