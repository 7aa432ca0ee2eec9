"""Layers that have attended in a call, and the `LayerView` that a press gets of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionRule
from kvcomp.cache.dense import Padded, unpack
from kvcomp.cache.segment import Segment
from kvcomp.cache.transfer import upload
from kvcomp.engine.rows import Lookback, TokenInputs
from kvcomp.model.projections import joined_keys
from kvcomp.press.base import Press
from kvcomp.press.gradients import in_present_mode
from kvcomp.press.layer_inputs import LayerInputs, RecentTokens
from kvcomp.press.layer_view import LayerView


@dataclass(frozen=True, eq=False)
class AttendedLayer:
    """One layer of a call, for all its rows. A `Place` says which parts are one row's."""

    index: int
    rule: AttentionRule
    new: TokenInputs  # of the call's tokens
    entries: tuple[Tensor, Tensor] | None  # their keys and values [tokens, H, D]
    tails: tuple[Tensor, Tensor] | None = None  # keys and values [slots, H, room, D]
    future_mask: Tensor | None = None  # [B, Q, Q], where the call's tokens are B rows of Q
    presses: Sequence[Press | None] | None = None  # what a `forward_hook` asked to run instead

    @property
    def nbytes(self) -> int:
        """What holding it keeps alive, with the call's keys and values wherever they lie."""
        queries, hidden_states = self.new
        return queries.nbytes + 2 * queries.nbytes // self.rule.group + hidden_states.nbytes


class Place(NamedTuple):
    """Where one row lies in a call. Padding is left out."""

    tokens: Sequence[int]  # among the call's
    slot: int | None = None  # among the tails. With none, the row's tail is just those tokens.
    columns: Sequence[int] = ()  # of that slot: all its entries that are in no segment yet

    @property
    def tail_length(self) -> int:
        return len(self.tokens if self.slot is None else self.columns)


def attended_view(
    inputs: LayerInputs,
    past: Sequence[Segment],
    layers: Sequence[AttendedLayer],
    places: Sequence[Place],
    lookbacks: Sequence[Lookback] = (),
    is_whole: bool = False,
    with_tail: bool = True,
) -> LayerView:
    """The view of rows that lie at `places`: their `past`, and then their tails.

    The rows have equally many tokens in each of these. With one row and layer, only the past is
    copied.
    """
    future_mask = layers[0].future_mask
    if future_mask is not None:
        rows, asked = np.divmod(places[0].tokens, future_mask.shape[1])
        own = _index(asked, future_mask.device)
        future_mask = future_mask[int(rows[0])][own][:, own]
    recent = _recent_tokens(layers, places, lookbacks)
    inputs = replace(inputs, known_recent=recent, future_mask=future_mask)
    return view_of(inputs, past, _tail(inputs, layers, places) if with_tail else None, is_whole)


def view_of(
    inputs: LayerInputs,
    segments: Sequence[Segment],
    tail: Padded | None = None,
    is_whole: bool = False,
) -> LayerView:
    """The entries of the segments, and then of the tail.

    If it `is_whole`, no press has evicted or added one, though a window may have left some.
    """
    layer = unpack(segments, tail)
    if not (is_even := all(x.is_even for x in segments)):
        is_even = len({sum(own) for own in zip(*(x.lengths for x in segments), strict=True)}) == 1
    is_whole &= layer.keys.shape[1] == inputs.seen
    return LayerView(
        inputs.layers[0],
        layer.keys if inputs.rule.latent is None else joined_keys(layer.keys, layer.values),
        layer.values,
        layer.positions,
        inputs.seen,
        slice(0, len(layer.keys) // inputs.members),
        layer.notes,
        inputs,
        _channels=layer.channels,
        _even_positions=layer.positions if is_even else None,
        _whole_positions=layer.positions if is_whole else None,
        _bias=layer.bias,
        _key_codes=layer.key_codes,
        _value_codes=layer.value_codes,
    )._marked_unedited()


def stacked_rule(rules: Sequence[AttentionRule], rows: int) -> AttentionRule:
    """Of layers whose rules differ in nothing but their sinks."""
    sinks = [rule.sinks for rule in rules if rule.sinks is not None] * rows
    return rules[0] if len(sinks) <= 1 else replace(rules[0], sinks=torch.cat(sinks))


def _tail(inputs: LayerInputs, layers: Sequence[AttendedLayer], places: Sequence[Place]) -> Padded:
    device, length = layers[0].new.queries.device, places[0].tail_length
    if places[0].slot is None:
        pick = _picker([place.tokens for place in places], device)
        sides = [[pick(x).transpose(1, 2) for x in layer.entries or ()] for layer in layers]
    else:
        slots, columns = [x.slot for x in places], places[0].columns
        if columns == range(length) and all(x.columns == columns for x in places):
            own = _index(slots, device), slice(None), slice(length)
            sides = [[x[own] for x in layer.tails or ()] for layer in layers]
        else:
            spots = np.array([slots]).T, [list(place.columns) for place in places]
            at, among = (upload(x, device) for x in spots)
            sides = [
                [x[at, :, among].transpose(1, 2) for x in layer.tails or ()] for layer in layers
            ]
    keys, values = (_side_by_side(own, 1).flatten(0, 2) for own in zip(*sides, strict=True))
    if len(layers) == 1 and inputs.parts.layers[layers[0].index].readers:
        keys, values = keys.clone(), values.clone()  # they are yet to read these, press or none
    positions = torch.arange(inputs.seen - length, inputs.seen, device=device)
    if any(lags := [inputs.seen - row.seen for row in inputs.rows]):
        by_row = positions - upload(lags, device)[:, None]
        return keys, values, by_row.repeat_interleave(len(keys) // len(lags), dim=0)
    return keys, values, positions.expand(len(keys), -1)


def _recent_tokens(
    layers: Sequence[AttendedLayer], places: Sequence[Place], lookbacks: Sequence[Lookback]
) -> RecentTokens:
    """The rows' lookbacks have ranges of equal lengths."""
    indices, latent = [layer.index for layer in layers], layers[0].rule.latent
    new, device = [layer.new for layer in layers], layers[0].new.queries.device

    def gathered(field: int) -> Tensor:
        """`[rows, Q, layers, ...]`."""
        pieces = []
        for ranges in zip(*(lookback.ranges for lookback in lookbacks), strict=True):
            by_record = []
            for record, own in groupby(ranges, key=lambda pair: pair[0]):
                part, wanted = record.part_with(indices)
                picked = _picker([tokens for _, tokens in own], device)(part[field])
                by_record.append(picked[:, :, _index(wanted, device)])
            pieces.append(_joined(by_record, 0))
        pick = _picker([place.tokens for place in places], device)
        return _joined([*pieces, _side_by_side([pick(x[field]) for x in new], 2)], 1)

    def queries() -> Tensor:
        by_head = gathered(0).movedim(1, 4).flatten(0, 2)
        return by_head if latent is None else latent.absorbed(by_head)

    def hidden_states() -> Tensor:
        return gathered(1).movedim(1, 2).flatten(0, 1)

    count = len(places[0].tokens) + (lookbacks[0].tokens if lookbacks else 0)
    return RecentTokens(count, *(cache(in_present_mode(x)) for x in (queries, hidden_states)))


def with_earlier_queries_moved(view: LayerView) -> LayerView:
    """With the queries of earlier calls at the position ids that lead up to this call's own.

    They were stored after RoPE, at ids that a re-rotation has since given to other tokens. Each is
    computed again from its hidden state, as turning it at every step would add up its roundings.
    """
    inputs, rope = view._inputs, view._inputs.rope
    count = inputs.recent.count - inputs.new
    if count <= 0 or not rope.may_turn:
        return view
    ids = view.query_positions[:count] + inputs.rope_offset  # below 0 if few entries are kept
    unturned = rope.before_rope(view.hidden_states[:count], ids.clamp(min=0))[0]  # [H, G, Q, D]
    heads = unturned.flatten(0, 1).float()
    at_zero = heads @ rope.mean_rotation(ids.new_zeros(1), heads)  # YaRN also scales a vector
    ids = ids.expand(len(heads), -1)
    earlier = rope.move(at_zero, torch.zeros_like(ids), ids).view_as(unturned)
    queries = torch.cat([earlier.to(view.queries.dtype), view.queries[:, :, count:]], dim=2)
    recent = replace(inputs.recent, queries=lambda: queries)
    return replace(view, _inputs=replace(inputs, known_recent=recent))


def _picker(by_row: Sequence[Sequence[int]], device: torch.device) -> Callable[[Tensor], Tensor]:
    """Takes `[rows, tokens, ...]` out of a tensor with a line for each token of a call."""
    shape = len(by_row), len(by_row[0])
    ranges = [np.arange(x.start, x.stop) if isinstance(x, range) else x for x in by_row]
    index = _index(np.concatenate(ranges), device)
    return lambda tensor: tensor[index].unflatten(0, shape)


def _index(numbers: Sequence[int | None] | np.ndarray, device: torch.device) -> slice | Tensor:
    """Picks these lines of a tensor, without a copy if they follow each other."""
    array = np.asarray(numbers, np.int64)
    if (np.diff(array) == 1).all():
        return slice(int(array[0]), int(array[-1]) + 1) if len(array) else slice(0)
    return upload(array, device)


def _side_by_side(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0].unsqueeze(axis) if len(tensors) == 1 else torch.stack(list(tensors), axis)


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)
