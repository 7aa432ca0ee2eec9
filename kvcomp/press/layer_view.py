"""What a press sees: one row of one layer, without padding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.attention.rule import TILE_ELEMENTS
from kvcomp.errors import UnsupportedError
from kvcomp.model.parts import output_projection
from kvcomp.model.tokens import Span
from kvcomp.press.entries import Entries

_CPU_TILE_ELEMENTS = 2**21  # stays in the processor's cache from one pass to the next


class LayerView(Entries):
    """H KV heads of T entries, and the Q newest queries. Each KV head serves G query heads.

    Fields, and the methods that choose or change entries, are those of `Entries`. The rest is
    worked out on demand. Never write to a tensor in place: other presses may share it.
    """

    @property
    def model(self) -> Any:
        return self._inputs.parts.root

    @property
    def num_layers(self) -> int:
        return self._inputs.parts.num_layers

    @property
    def new_tokens(self) -> int:
        """How many tokens this call fed."""
        return self._inputs.new

    @property
    def ends_turn(self) -> bool:
        """Whether this call is a conversation's whole turn, which stands for many calls."""
        return self._inputs.ends_turn

    @property
    def scale(self) -> float:
        """The model's factor on q·k, usually 1/√D."""
        return self._inputs.rule.scale

    @property
    def queries(self) -> Tensor:
        """`[H, G, Q, D]`, after RoPE, as the model passed them to attention."""
        return self._inputs.recent.queries[self.heads, :, self._rows]

    @property
    def query_positions(self) -> Tensor:
        """`[Q]`, consecutive. In a first prefill, every token has its query."""
        return self._unshared(self._inputs.recent.positions[self._rows])

    @property
    def hidden_states(self) -> Tensor:
        """`[Q, width]`: the attention module's input."""
        return self._inputs.recent.hidden_states[self._rows]

    @property
    def queries_before_rope(self) -> Tensor:
        """`[H, G, Q, D]`, after any bias and norm."""
        if not self._inputs.rope.exists:
            return self.queries
        return self._unshared(self._inputs.before_rope[0][self.heads, :, self._rows])

    @property
    def keys_before_rope(self) -> Tensor:
        """`[H, T, D]`, after any bias and norm."""
        if not self._inputs.rope.exists:
            return self.keys
        keys = self._inputs.before_rope[1][self.heads, self._rows]
        return keys.take_along_dim(self.query_columns()[..., None], dim=1)

    @property
    def output_projection(self) -> Tensor:
        """`[H, G, D, width]`: each query head's block of the output weight."""
        weight = output_projection(self._inputs.parts.layers[self.index].module)
        blocks = weight.unflatten(0, (-1, self._inputs.rule.group, self.values.shape[2]))
        return blocks[self.heads].clone()  # so that a press cannot write to the model

    def _unshared(self, tensor: Tensor) -> Tensor:
        """A copy where other cells read the tensor too, and the engine does not watch it."""
        return tensor if self._inputs.memo is None else tensor.clone()

    @property
    def token_ids(self) -> Tensor:
        """`[H, T]`; -1 for a token that was fed as an embedding."""
        return self._inputs.tokens.ids.to(self.positions.device)[self.positions]

    def span(self, name: str) -> Tensor:
        """`[H, T]`: which entries are "text", "template", "question", "answer", "image" or
        "embedding". Only the pipeline can tell a template, question or answer from text.
        """
        if name.upper() not in Span.__members__:
            raise ValueError(f"No span {name!r}; there are {[span.name.lower() for span in Span]}.")
        spans = self._inputs.tokens.spans.to(self.positions.device)
        return (spans[self.positions] == Span[name.upper()]) & (self.positions >= 0)

    def query_columns(self) -> Tensor:
        """`[H, T]`: where each entry's own token is among the Q queries and hidden states."""
        first = self.query_positions[0] if len(self.query_positions) else self.seen
        columns = self.positions - first
        if ((columns < 0) & (self.positions >= 0)).any():
            raise UnsupportedError(
                f"The press needs the input of every token in layer {self.index}, but some were "
                "cached by an earlier call. Use it on a first prefill only."
            )
        return columns.clamp(min=0)

    def section(self, start: int, stop: int) -> "LayerView":
        """The entries and queries at positions `start` up to `stop`, as if they were all."""
        view = self.keep((self.positions >= start) & (self.positions < stop))
        first = int(self._inputs.recent.positions[0])
        rows = slice(max(0, start - first), max(0, stop - first))
        return replace(view, length=min(stop, self.seen) - start, _rows=rows)

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[H, G, Q, T]` from any `[H, G, Q, D]` and `[H, T, D]`: scaled and capped, unmasked."""
        return self._inputs.rule.logits(queries, keys)

    def attention_logits(self, last: int | None = None) -> Iterator[Tensor]:
        """The model's own logits for the `last` queries, or all, in tiles `[H, G, queries, T]`.

        They are scaled, capped and biased, in float32, and -inf where the model's mask hides a key.
        """
        queries, count = self.queries, len(self.query_positions)
        offset = self._rows.start or 0
        elements = _CPU_TILE_ELEMENTS if queries.is_cpu else TILE_ELEMENTS
        tile = max(16, elements // max(1, queries.shape[1] * self.positions.numel()))
        keys = self.keys.to(torch.promote_types(self.keys.dtype, torch.float32))
        for start in range(0 if last is None else max(0, count - last), count, tile):
            stop = min(start + tile, count)
            logits = self.logits(queries[:, :, start:stop], keys)
            if self._bias is not None:
                logits += self._bias[:, None, None]
            self._inputs.hide(logits, slice(offset + start, offset + stop), self.positions)
            yield logits

    def attention_weights(self, last: int | None = None) -> Iterator[Tensor]:
        """The softmax of `attention_logits`, with the model's sink logits if it has any."""
        rule = self._inputs.rule
        if rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks[self.heads])
        for logits in self.attention_logits(last):
            weights = rule.weights(logits)
            blind = weights[..., :1].isnan().any()  # all that some query saw is evicted
            yield weights.nan_to_num_(0) if blind else weights

    @property
    def next_position_id(self) -> int:
        """Where RoPE will put the next token. It is `seen` unless images or a press moved it."""
        return self.seen + self._inputs.rope_offset

    def mean_rotation(self, position_ids: Tensor) -> Tensor:
        """`[D, D]`: `u @ matrix` applies the model's RoPE, its tables averaged over positions."""
        return self._inputs.rope.mean_rotation(position_ids.to(self.keys.device), self.keys)

    def rotated_keys(self, old: Tensor, new: Tensor) -> Tensor:
        """`[H, T, D]`: the keys, turned from position ids `old` to `new`, both `[H, T]`."""
        if self._inputs.parts.multi_axis_rope and (self._inputs.tokens.spans == Span.IMAGE).any():
            raise UnsupportedError("An image's keys lie on a grid, and cannot be moved.")
        return self._inputs.rope.move(self.keys, old, new)
