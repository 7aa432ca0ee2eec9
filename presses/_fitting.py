"""The steps that `CondensePress` and `FitPress` share. docs/condense.md has the formulas.

1. `measure` finds a chunk's reference queries, and what the uncompressed cache answers them. They
   come from two passes. In one the model repeats the chunk, as in KVzip. In the other it reads a
   few stock questions about snippets of the chunk, as a user's question will not be a repetition.
2. A `Draft` is one layer on its way to being stored, as its chunks are chosen from in turn.
3. `fit_chunk` fits a bias and values, so that a chunk's kept entries answer as the whole chunk did.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import ContextView, HalfCodec, LayerView, RotatedCodec
from presses._maths import head_tiles, solve_positive_definite
from presses.kvzip import repetitions

# What stands before a snippet, what follows it, and how the answer begins.
_QUESTIONS = (
    ("\n\nWhat does the text say about", "?", "The text says that"),
    ("\n\nWho or what is meant by", "? Answer briefly.", "It refers to"),
    ("\n\nQuestion: When and where was", "?\nAnswer:", "According to the passage,"),
    ("\n\nWhich number or name goes with", "?", "The answer is"),
    ("\n\nWhy is it that", ", and how?", "This is because"),
    ("\n\nSummarise the document, with attention to", ".", "The document is about"),
)
_SNIPPET_TOKENS, _ANSWER_TOKENS = 8, 12
_QUESTION_WEIGHT = 2.0  # against 1 for a query of the repetition
_SINKS = 4
_LEAST_LOGIT = -30.0  # below the largest. Smaller weights lead to denormal floats, which are slow.
_FACTOR_BOUNDS = (0.2, 20.0)
_RIDGE = 0.05  # as a share of each entry's own term on the diagonal
_BIAS_FLOOR, _VALUE_FLOOR = 0.001, 0.1  # as shares of the diagonal's median
_HELD_BACK = 8  # one position in so many tests the fit, and takes no part in it
_LEAST_WEIGHT = 1e-7
_TINY = 1e-12


class Chunk(NamedTuple):
    """The positions from `first` up to `stop`, and the ids of each pass, with its weight."""

    first: int
    stop: int
    passes: list[tuple[Tensor, float]]

    def holds(self, positions: Tensor) -> Tensor:
        return (positions >= self.first) & (positions < self.stop)


class References(NamedTuple):
    """Each field is `[H, G, Q, ...]`. "The rest" is all that a query sees besides the chunk."""

    queries: Tensor
    weights: Tensor  # how much each query counts
    oldest: Tensor  # the first position that it sees
    log_sums: Tensor  # of exp(logit), over all that it sees
    shares: Tensor  # of its attention, that go to the chunk
    outputs: Tensor
    rest_outputs: Tensor  # the part of the output that the rest gives


def chunks(context: ContextView, chunk_size: int, questions: bool) -> Iterator[Chunk]:
    """They cover the context. The chat template's opening belongs to the first."""
    ids, first = context.token_ids, 0
    for repetition in repetitions(context, chunk_size):
        passes = [(repetition.inputs, 1.0)]
        if questions:
            text = ids[repetition.first : repetition.stop]
            passes.append((_question_ids(context, text), _QUESTION_WEIGHT))
        yield Chunk(first, repetition.stop, passes)
        first = repetition.stop
    if not first:  # the context is the opening alone
        yield Chunk(0, len(ids), [(context.suffix_ids, 1.0)])


def replays(context: ContextView, chunk_size: int, questions: bool) -> list[Tensor]:
    """The ids of all passes of all the chunks."""
    return [ids for chunk in chunks(context, chunk_size, questions) for ids, _ in chunk.passes]


def _question_ids(context: ContextView, text: Tensor) -> Tensor:
    """Each answer goes on with the text where its question's snippet ends."""
    pieces = []
    for number, (before, after, answer) in enumerate(_QUESTIONS):
        later = text[len(text) * (2 * number + 1) // (2 * len(_QUESTIONS)) :]
        snippet, following = later[:_SNIPPET_TOKENS], later[_SNIPPET_TOKENS:][:_ANSWER_TOKENS]
        pieces += [context.encode(before), snippet, context.encode(after), context.suffix_ids]
        pieces += [context.encode(answer), following]
    return torch.cat(pieces)


@torch.no_grad()
def measure(context: ContextView, chunk: Chunk) -> tuple[dict[int, References], dict[int, Tensor]]:
    """By layer: the references, and each entry's sum of squared attention weights `[H, T]`.

    As in KVzip, the softmax spans the sinks, the chunk and the pass itself, so that the work is
    linear in the context.
    """
    seen, sinks = len(context.token_ids), max(_SINKS, context.prefix_length)
    tiles: dict[int, list[References]] = {index: [] for index in context.layers}
    # By position, after one column for the empty slots.
    tables = {
        index: torch.zeros(len(layer.keys), seen + 1, device=layer.keys.device)
        for index, layer in context.layers.items()
    }

    def observe(weight: float, replayed: LayerView) -> None:
        sections = (0, sinks), (chunk.first, chunk.stop), (seen, replayed.seen)
        reduced = replayed.keep_sections(*sections)
        found, squares = _attend(reduced, chunk, weight)
        tiles[reduced.index] += found
        tables[reduced.index].scatter_add_(1, reduced.positions[:, : squares.shape[1]] + 1, squares)

    for ids, weight in chunk.passes:
        context.replay(ids, partial(observe, weight))
    references = {
        index: References(*(torch.cat(x, dim=2) for x in zip(*tiles.pop(index), strict=True)))
        for index in context.layers
    }
    return references, {i: tables[i].gather(1, x.positions + 1) for i, x in context.layers.items()}


def _attend(layer: LayerView, chunk: Chunk, weight: float) -> tuple[list[References], Tensor]:
    """The references in tiles, and the sums of squares of the entries before the pass's own."""
    cached = layer.keys.shape[1] - layer.queries.shape[2]
    values = F.pad(layer.values.float(), (0, 1), value=1)  # the ones add up the weights
    own_values = (values * chunk.holds(layer.positions)[..., None])[:, :cached]
    sink_values = values[:, :cached] - own_values  # the first chunk holds the sinks itself
    tiles, squares, done = [], torch.zeros_like(own_values[..., 0]), 0
    for logits in layer.attention_logits():
        grid, stop = logits.shape[1:3], done + logits.shape[2]
        logits = logits[..., : cached + stop]  # no query of the tile sees a later token
        oldest = layer.positions.gather(1, logits[:, 0].isneginf().byte().argmin(2))
        peaks = logits.amax(3, keepdim=True)
        powers = logits.float().sub_(peaks).clamp_(min=_LEAST_LOGIT).exp_().flatten(1, 2)
        own = powers[..., :cached] @ own_values
        rest = powers[..., cached:] @ values[:, cached : cached + stop]
        if chunk.first:
            rest += powers[..., :cached] @ sink_values
        own, rest = own.unflatten(1, grid), rest.unflatten(1, grid)
        totals = own[..., -1:] + rest[..., -1:]
        if layer.sink_logits is not None:
            totals += (layer.sink_logits[..., None, None] - peaks).exp()
        squares += ((weight / totals**2).flatten(1)[:, None] @ powers[..., :cached].square_())[:, 0]
        tiles.append(
            References(
                queries=layer.queries[:, :, done:stop],
                weights=torch.full_like(totals, weight),
                oldest=oldest[:, None, :, None].expand_as(totals),
                log_sums=peaks + totals.log(),
                shares=own[..., -1:] / totals,
                outputs=(own + rest)[..., :-1] / totals,
                rest_outputs=rest[..., :-1] / totals,
            )
        )
        done = stop
    return tiles, squares


class Draft:
    def __init__(self, layer: LayerView, key_bits: int | None, value_bits: int | None) -> None:
        """A side without bits stays as it is. Keys are coded first, so that the fit sees that."""
        self._layer, self._value_bits = _coded(layer, "keys", key_bits), value_bits
        self._keep_mask = torch.zeros_like(layer.positions, dtype=torch.bool)
        # Of each fit: the heads, the slots, the bias to add, and the values.
        self._fits: list[tuple[slice, Tensor, Tensor, Tensor]] = []

    def keep(self, mask: Tensor) -> None:
        self._keep_mask |= mask

    def fit(self, mask: Tensor, counts: Sequence[int], references: References) -> None:
        """Fit the entries that `mask` marks, of which each head has `counts`."""
        layer, marked_first = self._layer, (~mask).argsort(dim=1, stable=True)
        queries, bias = references.queries.shape[1:3].numel(), layer.bias
        for heads in head_tiles(len(mask), queries * max(counts), mask.device):
            if not (longest := max(counts[heads])):
                continue
            slots, own = marked_first[heads, :longest], References(*(x[heads] for x in references))
            present = mask[heads].gather(1, slots)
            keys, values = (
                x[heads].take_along_dim(slots[..., None], 1) for x in (layer.keys, layer.values)
            )
            positions = layer.positions[heads].gather(1, slots).where(present, -1)[:, None, None]
            logits = layer.logits(own.queries, keys) + bias[heads].gather(1, slots)[:, None, None]
            logits = logits.float().masked_fill_(positions < own.oldest, -torch.inf)
            added_bias, values = fitted(own, logits, values)
            slots = slots.where(present, mask.shape[1])
            self._fits.append((heads, slots, added_bias, values.to(keys.dtype)))

    def result(self) -> LayerView:
        layer = self._layer
        # One more slot takes what was fitted for no entry.
        bias, values = F.pad(layer.bias.float(), (0, 1)), F.pad(layer.values, (0, 0, 0, 1))
        for heads, slots, added_bias, own in self._fits:
            bias[heads].scatter_add_(1, slots, added_bias)
            values[heads].scatter_(1, slots[..., None].expand_as(own), own)
        values, bias = values[:, :-1], bias[:, :-1].half()
        # A fit has no gradient. Storing it without one has a backward pass through it refused.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._fits):
            values, bias = (x.detach() if self._fits else x for x in (values, bias))
            layer = layer.edit(values=values, bias=bias)
        return _coded(layer.keep(self._keep_mask), "values", self._value_bits)


@torch.no_grad()
def fit_chunk(
    drafts: Mapping[int, Draft], masks: Mapping[int, Tensor], references: Mapping[int, References]
) -> None:
    """Fit the entries that `masks` mark in each layer, with one wait for the device."""
    sums = [masks[index].sum(1) for index in drafts]
    counts = iter(torch.cat([own.to(sums[0].device) for own in sums]).tolist())
    for index, draft in drafts.items():
        draft.fit(masks[index], list(islice(counts, len(masks[index]))), references[index])


def check_bits(**widths: int | None) -> None:
    for name, bits in widths.items():
        if bits is not None and (type(bits) is not int or not 2 <= bits <= 8):
            raise ValueError(f"{name} must be None, or a whole number from 2 to 8; got {bits!r}.")


def _coded(layer: LayerView, side: str, bits: int | None) -> LayerView:
    """The first token takes so much attention that it stays in 16 bits."""
    if bits is None:
        return layer
    layer = layer.encode(**{side: HalfCodec()}, where=layer.positions == 0)
    return layer.encode(**{side: RotatedCodec(bits)}, where=layer.positions > 0)


class _Rows(NamedTuple):
    """A row for each query, `[H, rows, ...]`. The letters are those of docs/condense.md."""

    attention: Tensor  # X: a kept entry's weight, with the uncompressed softmax's denominator
    importance: Tensor  # √w
    shares: Tensor  # m
    outputs: Tensor  # o
    rest_outputs: Tensor  # r

    def weights_and_targets(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """A and b, times √w: with these factors t, values V give the error `A @ V - b`."""
        totals = (self.attention @ factors + 1 - self.shares).clamp(min=_LEAST_WEIGHT)  # Z
        weights = (self.attention * factors.mT).mul_(self.importance / totals)
        return weights, self.importance * (self.outputs - self.rest_outputs / totals)

    def error(self, factors: Tensor, values: Tensor) -> Tensor:
        """`[H, 1, 1]`: the squared error of the attention outputs."""
        weights, targets = self.weights_and_targets(factors)
        return (weights @ values - targets).square().sum((1, 2), keepdim=True)


@torch.no_grad()
def fitted(references: References, logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """A bias `[H, J]` to add and new values `[H, J, D]`, from the kept entries' logits
    `[H, G, Q, J]`, as they will be stored, and their values.

    A logit is -inf where a query sees no such entry. A head keeps its values, and gets no bias,
    unless the fit lowers its error on the queries that were held back.
    """
    attention = (logits - references.log_sums).clamp_(_LEAST_LOGIT, -_LEAST_LOGIT / 2).exp_()
    attention.masked_fill_(attention < _LEAST_WEIGHT, 0)
    importance = references.weights.sqrt()
    fields = attention, importance, references.shares, references.outputs, references.rest_outputs
    held_back = _Rows(*(x[:, :, ::_HELD_BACK].flatten(1, 2) for x in fields))
    is_fitted = torch.arange(attention.shape[2], device=attention.device) % _HELD_BACK != 0
    rows = _Rows(*(x.flatten(1, 2) for x in fields))
    rows = rows._replace(importance=(importance * is_fitted[:, None]).flatten(1, 2))

    values, ones = values.float(), torch.ones_like(attention[:, 0, 0, :, None])
    scaled = rows.attention * rows.importance
    factors = _ridge(scaled, rows.shares * rows.importance, ones, _BIAS_FLOOR)
    factors = factors.clamp(*_FACTOR_BOUNDS)
    new_values = _ridge(*rows.weights_and_targets(factors), values, _VALUE_FLOOR)

    helps = held_back.error(factors, new_values) < held_back.error(ones, values)  # not if NaN
    return factors.where(helps, 1).log()[..., 0], new_values.where(helps, values)


def _ridge(inputs: Tensor, targets: Tensor, start: Tensor, floor: float) -> Tensor:
    """The solution of `inputs @ x = targets`, shrunk towards `start`."""
    gram = inputs.mT @ inputs
    diagonal = gram.diagonal(dim1=1, dim2=2)
    median = diagonal.where(diagonal > 0, torch.nan).nanmedian(1, keepdim=True).values
    diagonal += _RIDGE * diagonal + floor * median.nan_to_num(0) + _TINY
    return start + solve_positive_definite(gram, inputs.mT @ (targets - inputs @ start))
