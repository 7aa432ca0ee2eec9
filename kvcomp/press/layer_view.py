"""What a press sees: one row of one layer, without padding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from kvcomp.attention import scores
from kvcomp.attention.gpu import fused_scores
from kvcomp.attention.scores import ScoreInput
from kvcomp.cache.transfer import upload
from kvcomp.errors import UnsupportedError
from kvcomp.model.projections import output_projection
from kvcomp.model.tokens import Span
from kvcomp.press.entries import Entries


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
    def sink_logits(self) -> Tensor | None:
        """`[H, G]`, if the model has them: logits that join each softmax, and have no value."""
        sinks = self._inputs.rule.sinks
        return None if sinks is None else sinks[self.heads].detach().clone()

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
        spec, rule = self._inputs.parts.layers[self.index], self._inputs.rule
        size = self.values.shape[2] if rule.latent is None else rule.latent.to_values.shape[2]
        weight = output_projection(spec.module, spec.kv_heads * rule.group * size, self.values)
        blocks = weight.unflatten(0, (-1, rule.group, size))
        if rule.latent is not None:
            return rule.latent.to_values @ blocks
        return blocks[self.heads].clone()  # so that a press cannot write to the model

    def _unshared(self, tensor: Tensor) -> Tensor:
        """A copy where other cells read the tensor too, and the engine does not watch it."""
        return tensor if self._inputs.memo is None else tensor.clone()

    @property
    def token_ids(self) -> Tensor:
        """`[H, T]`; -1 for a token that was fed as an embedding."""
        return upload(self._inputs.tokens.ids, self.positions.device)[self.positions]

    def span(self, name: str) -> Tensor:
        """`[H, T]`: which entries are "text", "template", "question", "answer", "image" or
        "embedding". Only the pipeline can tell a template, question or answer from text.
        """
        if name.upper() not in Span.__members__:
            raise ValueError(f"No span {name!r}; there are {[span.name.lower() for span in Span]}.")
        spans = upload(self._inputs.tokens.spans, self.positions.device)
        return (spans[self.positions] == Span[name.upper()]) & (self.positions >= 0)

    def query_columns(self) -> Tensor:
        """`[H, T]`: where each entry's own token is among the Q queries and hidden states."""
        columns = self.positions - self._first_query
        if self._first_query and self._inputs.checks.fails((columns < 0) & (self.positions >= 0)):
            raise UnsupportedError(
                f"The press needs the input of every token in layer {self.index}, but some were "
                "cached by an earlier call. Use it on a first prefill only."
            )
        return columns.clamp(min=0)

    def section(self, start: int, stop: int) -> "LayerView":
        """The entries and queries at positions `start` up to `stop`, as if they were all."""
        view = self.keep((self.positions >= start) & (self.positions < stop))
        first = self.seen - len(self._inputs.recent.positions)
        rows = slice(max(0, start - first), max(0, stop - first))
        return replace(view, length=min(stop, self.seen) - start, _rows=rows)

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[H, G, Q, T]` from any `[H, G, Q, D]` and `[H, T, D]`: scaled and capped, unmasked."""
        return self._inputs.rule.logits(queries, keys)

    def attention_logits(self, last: int | None = None) -> Iterator[Tensor]:
        """The model's own logits for the `last` queries, or all, in tiles `[H, G, queries, T]`.

        They are scaled, capped and biased, in float32, and -inf where the model's mask hides a key.
        """
        return scores.logit_tiles(self._score_input(last))

    def attention_weights(self, last: int | None = None) -> Iterator[Tensor]:
        """The softmax of `attention_logits`, with the model's sink logits if it has any."""
        return scores.weight_tiles(self._score_input(last))

    def attention_sums(
        self, last: int | None = None, query_weights: Tensor | None = None
    ) -> Tensor:
        """`[H, G, T]`: each entry's `attention_weights`, summed over the `last` queries, or all.

        `query_weights` has one factor for each of those queries. On a GPU no tile is built, so
        this is much faster than summing the tiles.
        """
        return self._over_queries(last, query_weights, peaks=False)

    def attention_peaks(
        self, last: int | None = None, query_weights: Tensor | None = None
    ) -> Tensor:
        """`[H, G, T]`: as `attention_sums`, but the largest term, which is at least 0."""
        return self._over_queries(last, query_weights, peaks=True)

    def _over_queries(self, last: int | None, query_weights: Tensor | None, peaks: bool) -> Tensor:
        inputs = self._score_input(last)
        if query_weights is not None:
            if not isinstance(query_weights, Tensor) or query_weights.shape != (inputs.count,):
                got = getattr(query_weights, "shape", type(query_weights).__name__)
                raise ValueError(
                    "query_weights must be a tensor with one number for each query, of shape "
                    f"[{inputs.count}]; got {got}."
                )
            query_weights = upload(query_weights, self.keys.device, query_weights.dtype)
        may_fuse = self._inputs.backend not in ("eager", "sdpa")
        if may_fuse and fused_scores.handles(inputs, query_weights, peaks):
            return fused_scores.over_queries(inputs, query_weights, peaks)
        return scores.over_queries(inputs, query_weights, peaks)

    def _score_input(self, last: int | None) -> ScoreInput:
        rule, future_mask = self._inputs.rule, self._inputs.future_mask
        if rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks[self.heads])
        if future_mask is not None:
            future_mask = future_mask[self._rows]
        entries = self.keys, self.positions, rule, self._bias
        return ScoreInput(self.queries, self._first_query, *entries, future_mask).newest(last)

    @property
    def _first_query(self) -> int:
        """Its position, known without asking the device. With no query, it is `seen`."""
        own = range(self.seen - len(self._inputs.recent.positions), self.seen)[self._rows]
        return own[0] if own else self.seen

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
