"""Expected attention from stored query statistics (arXiv 2510.00636)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from kvcomp import LayerView, check_count
from presses._weights import (
    Method,
    Shape,
    Sizes,
    Weights,
    WeightsPath,
    from_hub,
    model_id,
    read_safetensors,
)
from presses.expected_attention import ExpectedAttentionPress

_NAMES = ("query_mean", "query_cov")


@dataclass
class ExpectedAttentionStatsPress(ExpectedAttentionPress):
    """Keep tokens by expected attention, with the queries' statistics measured beforehand.

    The other arguments are those of [`ExpectedAttentionPress`][presses.ExpectedAttentionPress].

    Args:
        sample_seq_len: Chooses the published statistics that come from samples of this length.
        num_samples: Chooses the published statistics that come from this many samples.
        dataset_name: Chooses the published statistics that come from this data set.
        stats_folder: Another name for `weights`.
    """

    sample_seq_len: int = 1000
    num_samples: int = 100
    dataset_name: str = "kmfoda/booksum"
    stats_folder: WeightsPath = None
    weights: WeightsPath = field(default=None, kw_only=True)
    _queries_read = 0
    in_bulk = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("sample_seq_len", self.sample_seq_len, least=1)
        check_count("num_samples", self.num_samples, least=1)
        if self.stats_folder is not None:
            if self.weights is not None:
                raise ValueError("Give stats_folder or weights, not both.")
            self.weights, self.stats_folder = self.stats_folder, None
        self.weights = QUERY_STATISTICS.checked_path(self.weights)

    def prepare(self, model: Any) -> None:
        QUERY_STATISTICS.check(self, model)

    def query_statistics(self, layer: LayerView) -> tuple[Tensor, Tensor]:
        stored = QUERY_STATISTICS.load(self, layer.model)
        mean, covariance = (stored.by_head(name, layer) for name in _NAMES)
        return mean, covariance


def _download(press: ExpectedAttentionStatsPress, model: Any) -> Path:
    source = f"{model_id(model)}_{press.dataset_name}".replace("/", "_")
    sizes = f"{press.num_samples}_{press.sample_seq_len}_{press.n_sink}"
    return from_hub(f"alessiodevoto/exp_att_stats_{source}_{sizes}", "model.safetensors")


def _read_published(path: Path) -> Weights:
    tensors = read_safetensors(path)
    return Weights({name: tensors[name] for name in _NAMES})


def _sizes(shape: Shape, tensors: Mapping[str, Tensor]) -> Sizes:
    mean = (shape.layers, shape.kv_heads * shape.group, shape.head_dim)
    return {"query_mean": mean, "query_cov": (*mean, shape.head_dim)}


QUERY_STATISTICS = Method("expected_attention_stats", _download, _read_published, _sizes)
