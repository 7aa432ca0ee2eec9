"""CurDKV (arXiv 2509.15038)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._arguments import check_seed
from presses._maths import beside, generator

_TYPES = ("key", "value", "kv_avg", "kv_product")
_PROJECTED_SIZE = 20


@dataclass
class CURPress(ScorerPress):
    """Keep the tokens with the most leverage, as estimated by squared key and value norms.

    Args:
        num_sinks: The number of first tokens that are protected.
        leverage_type: Whose leverage counts: `"key"`, `"value"`, their mean `"kv_avg"`, or their
            product `"kv_product"`.
        use_random_leverage: Whether keys and values are first projected onto 20 random directions.
        use_local_approximation: Whether a token's leverage is taken as a share of its window's.
        local_window_size: The number of tokens in such a window.
    """

    num_sinks: int = 4
    leverage_type: str = "kv_product"
    use_random_leverage: bool = False
    use_local_approximation: bool = True
    local_window_size: int = 16
    seed: int | None = None
    _queries_read = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("num_sinks", self.num_sinks)
        check_count("local_window_size", self.local_window_size, least=1)
        check_seed(self.seed)
        if self.leverage_type not in _TYPES:
            raise ValueError(f"leverage_type must be one of {_TYPES}; got {self.leverage_type!r}.")

    @property
    def in_bulk(self) -> bool:  # type: ignore[override]
        return not self.use_random_leverage  # each layer draws directions of its own

    def score(self, layer: LayerView) -> Tensor:
        vectors = [layer.keys.float(), layer.values.float()]
        if self.use_random_leverage:
            noise = torch.randn(
                layer.keys.shape[2], _PROJECTED_SIZE, generator=generator(self.seed, layer)
            )
            vectors = [x @ beside(layer, noise) / _PROJECTED_SIZE**0.5 for x in vectors]
        key, value = (self._leverage(x) for x in vectors)
        combined = dict(zip(_TYPES, (key, value, (key + value) / 2, key * value), strict=True))
        return _shares(combined[self.leverage_type]).masked_fill(self.protected(layer) > 0, 1)

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(first=self.num_sinks)

    def _leverage(self, vectors: Tensor) -> Tensor:
        squares = vectors.square().sum(-1)
        if not self.use_local_approximation:
            return squares
        tokens, size = squares.shape[1], self.local_window_size
        blocks = F.pad(squares, (0, -tokens % size)).unflatten(1, (-1, size))
        return _shares(blocks).flatten(1)[:, :tokens]


def _shares(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
