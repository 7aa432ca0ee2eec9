"""The methods that need only the model's queries."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from kvcomp import LayerView
from presses._weights import Weights
from presses.calibration.job import Job
from presses.expected_attention_stats import ExpectedAttentionStatsPress
from presses.qfilter import QFilterPress
from presses.tri_attention import TriAttentionPress, magnitudes, rope_frequencies

_QUERIES = 3000


def fit_qfilter(press: QFilterPress, job: Job) -> Weights:
    """Minus the group's mean of each query head's main direction, after RoPE."""
    seen: dict[int, list[Tensor]] = defaultdict(list)

    def collect(layer: LayerView) -> None:
        rows = job.choose(math.ceil(_QUERIES / len(job.samples)), layer.seen)
        seen[layer.index].append(layer.queries[:, :, rows].cpu())

    for sample in job.each_sample():
        job.watch(sample.content, collect, chat=False)
    filters = {}
    for index, parts in seen.items():
        queries = torch.cat(parts, dim=2).double()
        main = torch.linalg.eigh(queries.mT @ queries).eigenvectors[..., -1:]
        votes = (queries @ main).sign().sum(2)
        filters[index] = -(main[..., 0] * torch.where(votes < 0, -1, 1)).mean(1)
    return Weights({"q_filters": job.stacked(filters)})


def fit_query_statistics(press: ExpectedAttentionStatsPress, job: Job) -> Weights:
    """The mean and covariance of each query head before RoPE, without the sinks' queries."""
    totals: dict[int, list[Any]] = defaultdict(lambda: [0, 0, 0])

    def collect(layer: LayerView) -> None:
        queries = layer.queries_before_rope[:, :, press.n_sink :].flatten(0, 1).cpu().double()
        moments = queries.shape[1], queries.sum(1), queries.mT @ queries
        totals[layer.index] = [a + b for a, b in zip(totals[layer.index], moments, strict=True)]

    for sample in job.each_sample():
        job.watch(sample.content, collect, chat=False)
    layers = {}
    for index, (count, total, products) in totals.items():
        mean = total / count
        covariance = (products - total[..., None] * mean[:, None]) / (count - 1)
        layers[index] = {"query_mean": mean, "query_cov": covariance}
    return Weights(job.tables(layers), {"n_sink": press.n_sink})


def fit_tri_attention(press: TriAttentionPress, job: Job) -> Weights:
    """Each query head's mean before RoPE, and its mean magnitude at each of RoPE's frequencies."""
    sums: dict[int, Any] = defaultdict(int)
    counts: dict[int, int] = defaultdict(int)

    def collect(layer: LayerView) -> None:
        queries = layer.queries_before_rope.flatten(0, 1).float()
        both = torch.stack([queries, magnitudes(queries, rope_frequencies(layer).pairs)])
        sums[layer.index] += both.cpu().double().sum(2)
        counts[layer.index] += queries.shape[1]

    for sample in job.each_sample():
        job.watch(sample.content, collect, chat=False)
    means = job.stacked({index: total / counts[index] for index, total in sums.items()})
    return Weights({"query_mean": means[:, 0].clone(), "query_magnitude": means[:, 1].clone()})
