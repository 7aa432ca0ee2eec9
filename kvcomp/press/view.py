"""What a press sees: one row of one layer, without padding."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvcomp.attention.problem import TILE_ELEMENTS
from kvcomp.errors import UnsupportedError
from kvcomp.press.source import Source
from kvcomp.tokens import Span


@dataclass(frozen=True, eq=False)
class LayerView:
    """H KV heads of T entries in position order, and the Q queries that just read them.

    Each KV head serves G query heads. After an earlier eviction heads may differ in length:
    the shorter ones then begin with empty slots, at position -1. `score` never sees those.
    """

    index: int
    keys: Tensor = field(repr=False)  # [H, T, D], after RoPE
    values: Tensor = field(repr=False)  # [H, T, D]
    positions: Tensor = field(repr=False)  # [H, T] in the original text
    length: int  # the tokens that a ratio is a share of: all that the row has seen
    heads: slice  # which of the layer's KV heads these are
    _source: Source = field(repr=False)

    @property
    def num_layers(self) -> int:
        return self._source.num_layers

    @property
    def queries(self) -> Tensor:
        """`[H, G, Q, D]`, after RoPE, as the model passed them to attention."""
        return self._source.queries[self.heads]

    @property
    def query_positions(self) -> Tensor:
        """`[Q]`. In a first prefill, every token has its query."""
        return self._source.query_positions

    @property
    def queries_before_rope(self) -> Tensor:
        """`[H, G, Q, D]`, after any bias and norm."""
        return self._source.before_rope[0][self.heads]

    @property
    def keys_before_rope(self) -> Tensor:
        """`[H, T, D]`, after any bias and norm."""
        columns = self.query_columns()[..., None]
        return self._source.before_rope[1][self.heads].take_along_dim(columns, dim=1)

    @property
    def hidden_states(self) -> Tensor:
        """`[Q, width]`: the attention module's input."""
        return self._source.hidden_states

    @property
    def output_projection(self) -> Tensor:
        """`[H, G, D, width]`: each query head's block of the output weight."""
        return self._source.output_projection[self.heads]

    @property
    def token_ids(self) -> Tensor:
        """`[H, T]`; -1 for a token that was fed as an embedding."""
        return self._source.tokens.ids.to(self.positions.device)[self.positions]

    def span(self, name: str) -> Tensor:
        """`[H, T]`: which entries are "text", "template", "question", "answer", "image" or
        "embedding". Only the pipeline can tell a template, question or answer from text.
        """
        if name.upper() not in Span.__members__:
            raise ValueError(f"No span {name!r}; there are {[span.name.lower() for span in Span]}.")
        spans = self._source.tokens.spans.to(self.positions.device)
        return (spans[self.positions] == Span[name.upper()]) & (self.positions >= 0)

    def query_columns(self) -> Tensor:
        """`[H, T]`: where each entry's own token is among the Q queries and hidden states."""
        columns = self.positions - self.query_positions[0]
        if ((columns < 0) & (self.positions >= 0)).any():
            raise UnsupportedError(
                f"The press needs the input of every token in layer {self.index}, but some were "
                "cached by an earlier call. Use it on a first prefill only."
            )
        return columns.clamp(min=0)

    def attention_logits(self, last: int | None = None) -> Iterator[Tensor]:
        """The model's own logits for the `last` queries, or all, in tiles `[H, G, queries, T]`.

        They are scaled and capped, in float32, and -inf where the model's mask hides a key.
        """
        queries, count = self.queries, len(self.query_positions)
        tile = max(1, TILE_ELEMENTS // (queries.shape[1] * self.positions.numel()))
        for start in range(0 if last is None else max(0, count - last), count, tile):
            rows = slice(start, start + tile)
            hidden = ~self._source.visible(rows, self.positions)[:, None]
            logits = self._source.rule.logits(queries[:, :, rows], self.keys)
            yield logits.masked_fill_(hidden, -torch.inf)

    def attention_weights(self, last: int | None = None) -> Iterator[Tensor]:
        """The softmax of `attention_logits`, with the model's sink logits if it has any."""
        rule = self._source.rule
        if rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks[self.heads])
        for logits in self.attention_logits(last):
            blind = logits.amax(-1, keepdim=True) == -torch.inf  # all it could see is evicted
            yield rule.weights(logits).masked_fill_(blind, 0)

    def edges(self, first: int = 0, last: int = 0) -> Tensor:
        """`[H, T]` priorities that protect the `first` entries, then the `last`, newest first."""
        slots = (self.positions >= 0).cumsum(1)  # from 1
        total = slots[:, -1:]
        priorities = torch.where(slots > total - last, slots, 0)
        priorities = torch.where(slots <= first, 2**31 - slots, priorities)
        return priorities.masked_fill(self.positions < 0, 0)

    @property
    def reachable(self) -> Tensor:
        """`[H, T]`: the entries that the next token can see. A sliding window has left the rest."""
        following = self.query_positions[-1:] + 1
        return self._source.rule.visible(following, self.positions)[:, 0]

    def rank(self, scores: Tensor, priorities: Tensor | None = None) -> Tensor:
        """`[H, T]` distinct ranks across all heads; higher is kept.

        Unreachable entries come last. Then priority counts, then score, and a tie goes to the
        lower head and the earlier position.
        """
        order = torch.arange(scores.numel(), device=scores.device).flip(0)
        for key in (scores, priorities, self.reachable):
            if key is not None:
                order = order[key.expand_as(scores).flatten()[order].argsort(stable=True)]
        return order.argsort().view(scores.shape)

    def top(self, ranks: Tensor, count: int | Tensor) -> Tensor:
        """`[H, T]`: each head's `count` highest ranks. `count` is one number, or one per head."""
        places = ranks.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return places < torch.as_tensor(count, device=ranks.device).view(-1, 1)

    def keep_top(self, ranks: Tensor, count: int | Tensor) -> "LayerView":
        return self.keep(self.top(ranks, count))

    def keep(self, mask: Tensor) -> "LayerView":
        """The view of the entries that a boolean `[H, T]` or `[T]` mask marks."""
        shape = self.positions.shape
        if mask.dtype != torch.bool or mask.shape not in (shape, shape[1:]):
            raise ValueError(
                f"keep() takes a boolean mask of shape {list(shape)}; "
                f"got {mask.dtype} of shape {list(mask.shape)}."
            )
        mask = mask.to(self.positions.device) & (self.positions >= 0)
        slots = mask.argsort(dim=1, stable=True)[:, shape[1] - int(mask.sum(1).max()) :]
        heads = torch.arange(shape[0], device=slots.device)[:, None]
        return replace(
            self,
            keys=self.keys[heads, slots],
            values=self.values[heads, slots],
            positions=self.positions.masked_fill(~mask, -1)[heads, slots],
        )

    def even_parts(self) -> Iterator[tuple[tuple[slice, slice], "LayerView"]]:
        """Views with no empty slot, and where they lie in this one: the whole, or head by head."""
        empty = (self.positions < 0).sum(1).tolist()
        places = [(slice(head, head + 1), slice(count, None)) for head, count in enumerate(empty)]
        if len(set(empty)) == 1:
            places = [(slice(0, len(empty)), slice(empty[0], None))]
        for place in places:
            if self.positions[place].numel():
                yield (
                    place,
                    replace(
                        self,
                        keys=self.keys[place],
                        values=self.values[place],
                        positions=self.positions[place],
                        heads=slice(
                            self.heads.start + place[0].start, self.heads.start + place[0].stop
                        ),
                    ),
                )
