"""What a press sees: one row of one layer, without padding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.attention import scores
from kvcomp.attention.gpu import fused_scores
from kvcomp.attention.scores import ScoreInput
from kvcomp.cache.gradients import recomputed
from kvcomp.cache.transfer import upload
from kvcomp.errors import UnsupportedError
from kvcomp.model.projections import output_projection
from kvcomp.model.rope import Rope
from kvcomp.model.tokens import Span
from kvcomp.press.entries import Entries
from kvcomp.press.roles import role_named, roles_and_turns


class LayerView(Entries):
    """One row of one layer, without padding, as a press sees it.

    It has H KV heads of T entries each, and the Q newest queries. Each KV head serves G query
    heads, D is the size of a head, and `width` is the model's hidden size.

    The stored tensors, and the methods that choose or change entries, come from `Entries`. The rest
    is worked out on demand. Never write to a tensor in place: other presses may share it.

    For a press that runs [`in_bulk`][kvcomp.Press.in_bulk], the H heads may be those of several
    layers and rows, which `indices` lists.
    """

    @property
    def model(self) -> Any:
        """This is the transformers model whose cache is being compressed."""
        return self._inputs.parts.root

    @property
    def num_layers(self) -> int:
        """The model has this many layers, counting any that have no attention.

        Layers at the model's end that only read another layer's cache are not counted.
        """
        return self._inputs.parts.num_layers

    @property
    def new_tokens(self) -> int:
        """The current forward call fed this many tokens to the row."""
        return self._inputs.new

    @property
    def ends_turn(self) -> bool:
        """This is true if the call stands for many, as a conversation's whole turn does."""
        return self._inputs.ends_turn

    @property
    def scale(self) -> float:
        """The model multiplies each q·k by this factor, which is usually 1/√D."""
        return self._inputs.rule.scale

    @property
    def sink_logits(self) -> Tensor | None:
        """These logits `[H, G]` join each query head's softmax, and have no value, as in gpt-oss.

        For a model without them, this is `None`.
        """
        sinks = self._inputs.rule.sinks
        return None if sinks is None else sinks[self._own_heads].clone()

    @property
    def queries(self) -> Tensor:
        """These are the newest queries `[H, G, Q, D]` after RoPE, as attention was given them.

        Those of earlier calls are turned to follow the keys, if a press has re-rotated these since.
        """
        return self._inputs.recent.queries()[self._own_heads, :, self._rows]

    @property
    def query_positions(self) -> Tensor:
        """These are the queries' positions `[Q]` in the original text, which are consecutive.

        In a first prefill, every token has its query. Once the cache has a past, Q is less than T.
        """
        first, count = self._first_query, len(self._query_range)
        return torch.arange(first, first + count, device=self.positions.device)

    @property
    def hidden_states(self) -> Tensor:
        """This is the attention module's input `[Q, width]`, with a line for each query."""
        self._check_is_one_layer("hidden_states")
        return self._inputs.recent.hidden_states()[0, self._rows]

    @property
    def queries_before_rope(self) -> Tensor:
        """These are the queries `[H, G, Q, D]` before RoPE, but after any bias and norm."""
        if not self._inputs.rope.may_turn:
            return self.queries
        return self._unshared(self._inputs.before_rope[0][self._own_heads, :, self._rows])

    @property
    def keys_before_rope(self) -> Tensor:
        """These are the keys `[H, T, D]` before RoPE, but after any bias and norm.

        They are computed from `hidden_states`, so every entry's token must be among the Q newest.
        """
        if not self._inputs.rope.exists:
            return self.keys
        keys = self._inputs.before_rope[1][self._own_heads, self._rows]
        return keys.take_along_dim(self.query_columns()[..., None], dim=1)

    @property
    def output_projection(self) -> Tensor:
        """This is a copy of the output weight, cut into query heads: `[H, G, D, width]`.

        An adapted or quantised layer is run on the identity matrix to get it, at each read.
        """
        self._check_is_one_layer("output_projection")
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
        """These are the entries' token ids `[H, T]`, with -1 for a token fed as an embedding.

        They are known in a prefill, and not while decoding.
        """
        return self._at_positions([tokens.ids for tokens in self._inputs.tokens_by_row])

    def span(self, name: str) -> Tensor:
        """Return a boolean mask `[H, T]` of the entries that belong to one kind of input.

        `name` is "text", "template", "question", "answer", "image" or "embedding". Only the
        pipeline can tell a template, a question or an answer from text. Spans are known in a
        prefill, and not while decoding.
        """
        if name.upper() not in Span.__members__:
            raise ValueError(f"No span {name!r}; there are {[span.name.lower() for span in Span]}.")
        spans = self._at_positions([tokens.spans for tokens in self._inputs.tokens_by_row])
        return (spans == Span[name.upper()]) & (self.positions >= 0)

    def role(self, name: str) -> Tensor:
        """Return a boolean mask `[H, T]` of the entries in the messages of one role.

        `name` is "system", "user", "assistant" or "tool". The tools' schemas count as "system", and
        the answer that is being written as "assistant". Roles are known in the pipeline, in chats
        and in sweeps, also while decoding. Where only ids were given, asking is an error.
        """
        return (role_named(name) == self._roles_and_turns()[0]) & (self.positions >= 0)

    @property
    def turns(self) -> Tensor:
        """Each entry's turn `[H, T]`, from 0. A turn ends with its reply. An empty slot has -1.

        Turns are known where roles are.
        """
        return self._roles_and_turns()[1].masked_fill(self.positions < 0, -1)

    def _roles_and_turns(self) -> tuple[Tensor, Tensor]:
        return roles_and_turns([row.roles for row in self._inputs.rows], self.positions)

    @property
    def written(self) -> Tensor:
        """A mask `[H, T]` of the entries of the answer that is being written, if there is one.

        In your own model calls, that is all since the last call that fed more than one token.
        """
        starts = [x.seen if x.prompt_length is None else x.prompt_length for x in self._inputs.rows]
        by_row = self.positions.reshape(len(starts), -1)
        return (by_row >= upload(starts, by_row.device)[:, None]).view(self.positions.shape)

    def _at_positions(self, by_row: list[Tensor]) -> Tensor:
        """`[H, T]`, from a number for each token of each row."""
        table = upload(torch.stack([own[: self.seen] for own in by_row]), self.positions.device)
        positions = self.positions.clamp(min=0).reshape(len(table), -1)
        return table.gather(1, positions).view(self.positions.shape)

    def query_columns(self) -> Tensor:
        """Return the index `[H, T]` of each entry's token among the Q queries and hidden states.

        It raises an `UnsupportedError` if an entry was cached by an earlier call.
        """
        columns = self.positions - self._first_query
        if self._first_query:
            self._check(
                (columns < 0) & (self.positions >= 0),
                "The press needs the input of every token in layer {layer}, but some were cached "
                "by an earlier call. Use it on a first prefill only.",
                UnsupportedError,
            )
        return columns.clamp(min=0)

    def section(self, start: int, stop: int) -> "LayerView":
        """Return a view of the entries and queries at positions from `start` up to `stop`.

        Its `length` is that of the section, so an inner press takes its ratio of that alone.
        """
        view = self.keep_sections((start, stop))
        first = self.seen - self._inputs.recent.count
        rows = slice(max(0, start - first), max(0, stop - first))
        protection = self._protection and self._protection.of_part(start, stop)
        length = min(stop, self.seen) - start - (0 if protection is None else protection.count)
        return replace(view, length=length, _rows=rows, _protection=protection)

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the logits `[H, G, Q, T]` of any queries `[H, G, Q, D]` and keys `[H, T, D]`.

        They are scaled and capped as the model's are, but neither masked nor biased.
        """
        return self._inputs.rule.logits(queries, keys)

    def attention_logits(self, last: int | None = None) -> Iterator[Tensor]:
        """Yield the model's logits for the `last` queries, or all, in tiles `[H, G, queries, T]`.

        They are scaled, capped and biased, in float32, and -inf where the model's mask hides a key.
        """
        return scores.logit_tiles(self._score_input(last))

    def attention_weights(self, last: int | None = None) -> Iterator[Tensor]:
        """Yield the softmax of `attention_logits`, in the same tiles `[H, G, queries, T]`.

        If the model has `sink_logits`, they take a share, and the weights sum to less than 1.
        """
        return scores.weight_tiles(self._score_input(last))

    def attention_sums(
        self, last: int | None = None, query_weights: Tensor | None = None
    ) -> Tensor:
        """Return each entry's attention weights `[H, G, T]`, summed over the `last` queries or all.

        The weights are in float32, over the entries that the view holds, and with their bias. If Q
        is less than `last`, as in a short last chunk, all Q queries are used. `query_weights`, of
        shape `[queries]`, has one factor for each of those queries, with the oldest first. On a GPU
        no tile is built, so prefer this to summing the tiles of `attention_weights`.
        """
        return self._over_queries(last, query_weights, peaks=False)

    def attention_peaks(
        self, last: int | None = None, query_weights: Tensor | None = None
    ) -> Tensor:
        """Return each entry's largest attention weight `[H, G, T]` from the `last` queries, or all.

        The arguments are those of `attention_sums`. A peak is never below 0.
        """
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
        return recomputed(scores.over_queries, inputs, query_weights, peaks)  # no tile is saved

    def _score_input(self, last: int | None) -> ScoreInput:
        rule, future_mask = self._inputs.rule, self._inputs.future_mask
        if rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks[self._own_heads])
        if future_mask is not None:
            future_mask = future_mask[self._rows]
        entries = self.keys, self._aligned_positions, rule, self._bias
        return ScoreInput(self.queries, self._first_query, *entries, future_mask).newest(last)

    @property
    def _aligned_positions(self) -> Tensor:
        """`positions`, with each row's moved up so that its newest token is at `seen - 1`."""
        lags = [self.seen - row.seen for row in self._inputs.rows]
        if not any(lags):
            return self.positions
        by_row = self.positions.unflatten(0, (len(lags), -1))
        moved = by_row + upload(lags, by_row.device)[:, None, None]
        return (moved if self._is_even else moved.where(by_row >= 0, -1)).flatten(0, 1)

    @property
    def _query_range(self) -> range:
        """The queries' positions, which are known without asking the device."""
        return range(self.seen - self._inputs.recent.count, self.seen)[self._rows]

    @property
    def _first_query(self) -> int:
        """Its position. With no query, it is `seen`."""
        return next(iter(self._query_range), self.seen)

    @property
    def next_position_id(self) -> int:
        """RoPE will put the next token here. It is `seen`, unless images or a press moved it."""
        return self.seen + self._inputs.rope_offset

    def mean_rotation(self, position_ids: Tensor) -> Tensor:
        """Return a matrix `[D, D]` with the layer's RoPE, averaged over some `position_ids` `[N]`.

        `vector @ matrix` is the mean of the vector's rotations to those positions.
        """
        rope = self._inputs.common_rope(self.keys)
        return rope.mean_rotation(position_ids.to(self.keys.device), self.keys)

    def rotated_keys(self, old: Tensor, new: Tensor, *, repeated: bool = False) -> Tensor:
        """Return the keys `[H, T, D]`, turned from position ids `old` to `new`, both `[H, T]`.

        Set `repeated` if the same keys are turned round after round. In 16 bits they are then
        rounded a little more coarsely, in a way that does not add up over the rounds.
        """
        self._check_keys_can_move()
        rope = self._inputs.common_rope(self.keys)
        if repeated and self.keys.dtype.itemsize <= 2:
            keys = _turned_again(rope, self.keys, old, new)
        else:
            keys = rope.move(self.keys, old, new)
        if self._protection is not None:
            self._protection.rotated_keys = keys
        return keys

    def _check_keys_can_move(self) -> None:
        if not self._inputs.parts.multi_axis_rope:
            return
        if any(row.tokens is None for row in self._inputs.rows):
            raise UnsupportedError(
                "This model lays an image's keys on a grid, and while decoding there is no telling "
                "which keys are an image's. So its keys can be re-rotated in a prefill only."
            )
        if any((tokens.spans == Span.IMAGE).any() for tokens in self._inputs.tokens_by_row):
            raise UnsupportedError("An image's keys lie on a grid, and cannot be moved.")


def _turned_again(rope: Rope, keys: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Turn `[H, T, D]` from position ids `old` to `new`. What does not move keeps its bits.

    A turn by one position changes most channels by less than 16 bits can show, so it would be lost
    every time: after 1,000 steps, a slow channel would not have turned at all. Instead, a key is
    turned back to position 0 and put on a grid that is coarser than any one rounding. Every later
    round finds the same point of the grid again, and turns that. No second copy is stored.
    """
    zero = torch.zeros_like(old)
    unturned = rope.move(keys.float(), old, zero)
    one_step = rope.mean_rotation(old.new_ones(1), keys)
    mixing, partners = one_step.abs().fill_diagonal_(0).max(1)  # [D]: the channel it turns with
    on_grid = _on_grid(unturned, partners, torch.finfo(keys.dtype).eps)
    moves = (old != new)[..., None] & (mixing > 0)
    return rope.move(on_grid, zero, new).to(keys.dtype).where(moves, keys)


def _on_grid(keys: Tensor, partners: Tensor, eps: float) -> Tensor:
    """The grid's spacing is twice the dtype's own at the length of each pair of channels.

    Rounding moves either channel by at most half of the dtype's spacing. After any rotation that
    comes to at most 0.71 of it in one channel, which is less than half of the grid's.
    """
    with torch.no_grad():  # a gradient passes through unchanged
        _, exponents = torch.frexp(torch.hypot(keys, keys[..., partners]).clamp(min=1e-30))
        spacing = torch.ldexp(torch.full_like(keys, eps), exponents)
        change = (keys / spacing).round() * spacing - keys
    return keys + change
