"""Attention Matching (arXiv 2602.16284), with keys chosen by their attention."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from math import exp
from operator import sub
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import ContextView, LayerView, SizedPress, check_count
from presses._maths import solve_positive_definite
from presses._weights import Method, Shape, WeightsPath
from presses.kvzip import Repetition, repetitions

SIZES = tuple(2.0**x for x in range(-8, 0))  # the mean share in each row of a table of head budgets
_LARGEST_BIAS = 3
_GRADIENT_STEPS = 2
_RIDGE = 1e-4  # as a share of the mean of the diagonal of XᵀX


@dataclass
class AttentionMatchingPress(SizedPress):
    """Keep a few keys, and fit a bias and new values so that they act as all the keys did.

    Each `chunk_size` tokens are fitted alone, to the queries of the model as it repeats them.

    Args:
        chunk_size: The number of tokens that are fitted together.
        weights: A file from `kvcomp-calibrate attention_matching`, which gives each head its own
            share of the entries. Without one, all heads keep equally many, which is far weaker.
        protect_prefix: Whether the chat template's opening stays as it is, and counts towards the
            size. Otherwise only its first token does, which is stronger on a short context.
    """

    chunk_size: int = 4096
    weights: WeightsPath = field(default=None, kw_only=True)
    protect_prefix: bool = field(default=True, kw_only=True)
    prefill_only = True
    edits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("chunk_size", self.chunk_size, least=1)
        self.weights = ATTENTION_MATCHING.checked_path(self.weights)

    @property
    def differs_from_paper(self) -> str:  # type: ignore[override]
        return "no pursuit or head budgets" if self.weights is None else "no pursuit"

    def prepare(self, model: Any) -> None:
        if self.weights is None:
            return
        table = ATTENTION_MATCHING.check(self, model)
        if table.settings and table.settings != {"protect_prefix": self.protect_prefix}:
            raise ValueError(
                f"The table in {self.weights} was fitted for {table.settings}, and this press has "
                f"protect_prefix={self.protect_prefix}. Set that, or calibrate another."
            )
        shares = table.tensors["shares"].double()
        means = shares[:, Shape.of(model).attending].mean((1, 2))
        if shares.min() < 0 or shares.max() > 1 or not means.allclose(means.new_tensor(SIZES)):
            raise ValueError(
                f"The shares in {self.weights} must be from 0 to 1, with a mean of 1/256 in the "
                f"first row, and twice as much in each next. The means are {means.tolist()}."
            )

    def compress(self, layer: LayerView) -> LayerView:
        return layer

    def finish(self, context: ContextView) -> None:
        chunks = chunks_of(context, self.chunk_size, self.protect_prefix)
        template = chunks[0].first if chunks else context.prefix_length  # the tokens that stay
        quotas = self._head_quotas(context, template)
        drafts = {
            index: _Draft(layer, quotas[index], template, chunks)
            for index, layer in context.layers.items()
            if not layer.fits_in(min(quotas[index]))
        }
        if not drafts:
            return

        def observe(number: int, replayed: LayerView) -> None:
            if replayed.index in drafts:
                drafts[replayed.index].fit_chunk(number, replayed)

        with torch.no_grad():
            for number, chunk in enumerate(chunks):
                context.replay(chunk.inputs, partial(observe, number))
        for index in list(drafts):
            context.layers[index] = drafts.pop(index).result()

    def _head_quotas(self, context: ContextView, template: int) -> dict[int, list[int]]:
        """Every head keeps the protected tokens, or else one entry. A table shares the rest."""
        layers = context.layers
        if self.weights is None:
            return {index: [self.quota(layer)] * len(layer.keys) for index, layer in layers.items()}
        table, wanted = ATTENTION_MATCHING.load(self, context.model).tensors["shares"], []
        for index, layer in layers.items():
            least = min(self.quota(layer), max(1, template))
            rest = max(1, layer.length - least)
            shares = _interpolated(table, (self.quota(layer) - least) / rest)
            wanted.append(least + rest * shares[index])
        totals = (torch.cat(wanted).cumsum(0) + 0.5).long()  # rounded so that the sum stays
        quotas = totals.diff(prepend=totals.new_zeros(1)).view(len(layers), -1)
        return dict(zip(layers, quotas.tolist(), strict=True))


def chunks_of(context: ContextView, chunk_size: int, protect_prefix: bool) -> list[Repetition]:
    """An opening that is not protected joins the first chunk, but is not repeated."""
    chunks = list(repetitions(context, chunk_size))
    if chunks and not protect_prefix:
        chunks[0] = chunks[0]._replace(first=min(1, chunks[0].first))
    return chunks


def _interpolated(table: Tensor, size: float) -> Tensor:
    """`[L, H]`: each head's share of the tokens, where the mean share is `size`."""
    rows = torch.cat([torch.zeros_like(table[:1]), table, torch.ones_like(table[:1])]).double()
    sizes = 0, *SIZES, 1
    upper = max(1, bisect_left(sizes, size))
    step = (size - sizes[upper - 1]) / (sizes[upper] - sizes[upper - 1])
    return rows[upper - 1].lerp(rows[upper], step)


class _Draft:
    """One layer, as its chunks are fitted in turn."""

    def __init__(
        self, layer: LayerView, quotas: list[int], template: int, chunks: list[Repetition]
    ) -> None:
        self._layer, self._chunks = layer, chunks
        # An entry's bias costs as many bytes as one of its channels.
        dtype = torch.float16 if layer.values.element_size() == 2 else torch.float32
        self._bias, self._values = layer.bias.detach().to(dtype), layer.values.detach().clone()
        positions = layer.positions.masked_fill(layer.protected, -1)
        opening = (positions >= 0) & (positions < template)
        self._keep_mask = opening & (opening.cumsum(1) <= min(quotas))
        # The chunks share the rest by how many entries they hold: a window may have left some.
        held = [(positions >= x.first) & (positions < x.stop) for x in chunks]
        fixed, *sizes = torch.stack([self._keep_mask, *held]).sum(2).amax(1).tolist()
        bounds = [
            [(quota - fixed) * x // max(1, sum(sizes)) for quota in quotas]
            for x in accumulate(sizes, initial=0)
        ]
        self._counts = [list(map(sub, stops, starts)) for starts, stops in pairwise(bounds)]

    def fit_chunk(self, number: int, replayed: LayerView) -> None:
        chunk, counts = self._chunks[number], self._counts[number]
        if not any(counts):
            return
        protected = F.pad(self._layer.protected, (0, replayed.new_tokens))
        block = replayed.keep(
            (replayed.positions >= chunk.first) & (replayed.positions < chunk.stop) & ~protected
        )
        for (heads, _), part in block.even_parts():
            stored = self._layer.positions, self._keep_mask, self._bias, self._values
            for own, kept, bias, values in _matched(part, counts[heads]):
                positions, keep_mask, all_bias, all_values = (x[heads][own] for x in stored)
                slots = torch.searchsorted(positions.contiguous(), kept.positions.contiguous())
                keep_mask.scatter_(1, slots, True)
                all_bias.scatter_(1, slots, bias.to(all_bias))
                all_values.scatter_(1, slots[..., None].expand_as(values), values.to(all_values))

    def result(self) -> LayerView:
        with torch.no_grad():  # the fit has no gradient, so a backward pass through it is refused
            edited = self._layer.edit(values=self._values, bias=self._bias)
        return edited.keep(self._keep_mask)


class _Targets(NamedTuple):
    """What a block gives each query, `[H, G, Q, ...]`: zeros, if a window hides all of it."""

    peaks: Tensor  # the largest logit
    masses: Tensor  # the sum of exp(logit - peak)
    outputs: Tensor


def _matched(
    block: LayerView, counts: list[int]
) -> Iterator[tuple[slice, LayerView, Tensor, Tensor]]:
    """For heads that keep equally many of a block: their entries, with a bias and values."""
    if min(counts) >= block.keys.shape[1]:
        yield slice(None), block, block.bias, block.values
        return
    scores, targets = measured(block)
    count = counts[0] if len(set(counts)) == 1 else torch.tensor(counts, device="cpu")
    # Not by `rank`, as the replay has moved any window on.
    for (heads, _), kept in block.keep_top(scores, count).even_parts():
        if kept.keys.shape[1] == block.keys.shape[1]:
            yield heads, kept, kept.bias, kept.values
        else:
            yield heads, kept, *fitted(kept, _Targets(*(x[heads] for x in targets)))


def fitted(kept: LayerView, targets: _Targets) -> tuple[Tensor, Tensor]:
    """The bias and the values with which the `kept` entries stand in for their block."""
    added_bias = _mass_factors(kept, targets).log()
    return kept.bias + added_bias, _values(kept, added_bias, targets)


def measured(block: LayerView) -> tuple[Tensor, _Targets]:
    """Each entry's sum of squared weights `[H, T]`, in a softmax over the block alone."""
    values, tiles = block.values.float(), []
    scores = torch.zeros_like(values[..., 0])
    for logits in block.attention_logits():
        peaks = logits.amax(3, keepdim=True).nan_to_num(neginf=0)
        powers = (logits - peaks).exp()
        masses = powers.sum(3, keepdim=True)
        weights = powers / masses.clamp(min=1)  # a mass is at least 1, or else 0
        scores += weights.square().sum((1, 2))
        tiles.append((peaks, masses, weights @ values[:, None]))
    return scores, _Targets(*(torch.cat(parts, dim=2) for parts in zip(*tiles, strict=True)))


def _mass_factors(kept: LayerView, targets: _Targets) -> Tensor:
    """`[H, J]`: the w, within bounds, for which exp(logits - peak) @ w is nearest to the mass."""
    gram, moments = _normal_equations(
        ((logits - own.peaks).exp(), own.masses) for logits, own in _tiles(kept, targets)
    )
    bounds = exp(-_LARGEST_BIAS), exp(_LARGEST_BIAS)
    factors = _solved(gram, moments, torch.ones_like(moments)).clamp(*bounds)
    # No eigenvalue exceeds the largest sum of a row, so each step goes downhill.
    curvature = gram.sum(2, keepdim=True).amax(1, keepdim=True).clamp(min=1e-30)
    for _ in range(_GRADIENT_STEPS):
        factors = (factors - (gram @ factors - moments) / curvature).clamp(*bounds)
    return factors[..., 0].float()


def _values(kept: LayerView, added_bias: Tensor, targets: _Targets) -> Tensor:
    """`[H, J, D]`: the C for which softmax(logits + bias) @ C is nearest to the outputs."""
    gram, moments = _normal_equations(
        ((logits + added_bias[:, None, None]).softmax(3).nan_to_num(0), own.outputs)
        for logits, own in _tiles(kept, targets)
    )
    return _solved(gram, moments, kept.values.double())


def _tiles(kept: LayerView, targets: _Targets) -> Iterator[tuple[Tensor, _Targets]]:
    """The logits of a few queries at a time, with those queries' targets."""
    done = 0
    for logits in kept.attention_logits():
        yield logits, _Targets(*(x[:, :, done : done + logits.shape[2]] for x in targets))
        done += logits.shape[2]


def _normal_equations(tiles: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """XᵀX and XᵀY for each head, in float64, from tiles `[H, G, queries, ...]` of X and Y."""
    gram = moments = torch.zeros((), dtype=torch.float64)
    for tile in tiles:
        inputs, wanted = (x.flatten(1, 2).double() for x in tile)
        gram, moments = gram + inputs.mT @ inputs, moments + inputs.mT @ wanted
    return gram, moments


def _solved(gram: Tensor, moments: Tensor, unfitted: Tensor) -> Tensor:
    """Least squares. What the queries leave open, as with twin keys, stays near `unfitted`."""
    ridge = _RIDGE * gram.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    shrunk = gram + ridge[:, None, None] * identity
    return unfitted + solve_positive_definite(shrunk, moments - gram @ unfitted)


def _not_published(*_: Any) -> NoReturn:
    raise ValueError("only the tables of `kvcomp-calibrate attention_matching` can be read.")


ATTENTION_MATCHING = Method(
    "attention_matching",
    _not_published,
    _not_published,
    lambda shape, _: {"shares": (len(SIZES), shape.layers, shape.kv_heads)},
)
