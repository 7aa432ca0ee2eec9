"""Reference queries: what the model asks of a chunk, and what the uncompressed cache answers.

They come from two passes. In one the model repeats the chunk, as in KVzip. In the other it reads
a few stock questions about snippets of the chunk, as a user's question will not be a repetition.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import ContextView, LayerView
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
LEAST_LOGIT = -30.0  # below the largest. Smaller weights lead to denormal floats, which are slow.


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
        at = replayed._cheap_positions
        reduced = replayed.keep((at < sinks) | chunk.holds(at) | (at >= seen))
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
        powers = logits.float().sub_(peaks).clamp_(min=LEAST_LOGIT).exp_().flatten(1, 2)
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
