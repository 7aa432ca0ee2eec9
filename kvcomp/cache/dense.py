"""Entries as `[H, T, ...]` tensors, and the way from segments to those and back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.coding import NO_CODES, Codes, CodeTable
from kvcomp.cache.gradients import is_tracked
from kvcomp.cache.layers import Slab
from kvcomp.cache.segment import SIDES, Segment, held_bytes, joined, narrow_positions
from kvcomp.cache.transfer import upload

Padded = tuple[Tensor, Tensor, Tensor]  # keys and values [H, T, D], and positions [H, T]


@dataclass(frozen=True, eq=False)
class DenseLayer:
    """Entries are decoded, and in position order. A shorter head begins with slots at -1."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    bias: Tensor | None = None
    notes: dict[str, Tensor] = field(default_factory=dict)
    key_codes: Codes = NO_CODES
    value_codes: Codes = NO_CODES
    channels: Tensor | None = None  # [H, D]: those to store, of the keys that have no code


def unpack(segments: Sequence[Segment], tail: Padded | None = None) -> DenseLayer:
    """All the entries of some segments, and then of a tail that is newer than they are."""
    sources = [segment.padded() for segment in segments] + ([] if tail is None else [tail])
    starts = [0, *accumulate(source[2].shape[1] for source in sources)]
    order = None
    if len(segments) > 1:  # a stable sort moves all the empty slots to the front
        longest = max(map(sum, zip(*(x.lengths for x in segments), strict=True)))
        order = torch.cat([source[2] for source in sources], dim=1).argsort(dim=1, stable=True)
        order = order[:, starts[len(segments)] - longest :]

    def in_order(tensor: Tensor) -> Tensor:
        if order is None:
            return tensor
        return tensor.take_along_dim(order if tensor.ndim == 2 else order[..., None], dim=1)

    def spread(columns: dict[int, Tensor], otherwise: float) -> Tensor:
        """`[H, T]` from a column `[N]` of some of the segments, by their number."""
        like = next(iter(columns.values()))
        parts = [
            segments[number].pad([columns[number]])[0]
            if number in columns
            else like.new_full(source[2].shape, otherwise)
            for number, source in enumerate(sources)
        ]
        return in_order(torch.cat(parts, dim=1))

    def codes_of(side: str) -> Codes:
        tables = []
        for number, segment in enumerate(segments):
            coding = segment.codings.get(side)
            if coding is not None and coding.codec is not None and len(segment.keys):
                lines = torch.arange(len(segment.keys), device=segment.keys.device)
                decoded = segment.unpad(sources[number][SIDES.index(side)])
                stored = segment.columns[side], segment.scales(side)
                tables.append(CodeTable(coding, *stored, decoded, spread({number: lines}, -1)))
        return Codes(tuple(tables))

    keys, values, positions = (
        in_order(torch.cat(own, dim=1) if len(own) > 1 else own[0])
        for own in zip(*sources, strict=True)
    )
    biases = {number: x.bias for number, x in enumerate(segments) if x.bias is not None}
    notes: dict[str, dict[int, Tensor]] = {}
    for number, segment in enumerate(segments):
        for name, note in segment.notes.items():
            notes.setdefault(name, {})[number] = note
    return DenseLayer(
        keys,
        values,
        positions,
        spread(biases, 0) if biases else None,
        {name: spread(columns, torch.nan) for name, columns in notes.items()},
        codes_of("keys"),
        codes_of("values"),
        _shared_channels(segments) if tail is None else None,
    )


class _Kind(NamedTuple):
    """The kept entries that have one pair of codings. A side with no table is plain."""

    keep_mask: Tensor | None  # [H, T]; None marks all
    lengths: Sequence[int]  # what it marks in each head
    keys: CodeTable | None = None
    values: CodeTable | None = None


@dataclass(eq=False)
class KeptEntries:
    """The entries to store of some rows' `layers`, whose heads lie row after row."""

    entries: DenseLayer
    keep_mask: Tensor | None  # [H, T]; None keeps all
    known_lengths: Sequence[int] | None  # what it marks in each head, if the host knows
    layers: tuple[int, ...]
    rows: int
    seen: int

    @property
    def is_coded(self) -> bool:
        return bool(self.entries.key_codes.tables or self.entries.value_codes.tables)

    def packed(self) -> list[list[Slab]]:
        """For each row, a slab for each pair of codings. A row's slabs hold no other row alive."""
        positions = narrow_positions(self.entries.positions, self.seen)
        kinds, heads = self._kinds(), len(positions) // self.rows
        return [
            self._slabs(kinds, positions, slice(row * heads, (row + 1) * heads))
            for row in range(self.rows)
        ]

    def _kinds(self) -> list[_Kind]:
        """The plain entries come first. It takes at most one wait for the device."""
        entries, keep_mask = self.entries, self.keep_mask
        heads, slots = entries.positions.shape
        if not self.is_coded:
            if keep_mask is None:
                return [_Kind(None, [slots] * heads)]
            return [_Kind(keep_mask, self.known_lengths or keep_mask.sum(1).tolist())]
        key_choices = None, *entries.key_codes.tables
        value_choices = None, *entries.value_codes.tables
        key_numbers = entries.key_codes.table_numbers(entries.keys)
        value_numbers = entries.value_codes.table_numbers(entries.values)
        pairs = (key_numbers + 1) * len(value_choices) + value_numbers + 1
        lost = entries.key_codes.lost(key_numbers) | entries.value_codes.lost(value_numbers)
        evicted = len(key_choices) * len(value_choices)  # as one more pair
        if keep_mask is not None:
            pairs.masked_fill_(~keep_mask, evicted)
            lost &= keep_mask
        counts = pairs.new_zeros(heads, evicted + 1).scatter_add_(1, pairs, torch.ones_like(pairs))
        *by_pair, lost_by_head = torch.cat([counts.T[:evicted], lost.sum(1)[None]]).tolist()
        if any(lost_by_head):
            warnings.warn(
                "A press edited keys or values that were already encoded, so they have lost their "
                "codes. Put the press that edits before the one that encodes.",
                stacklevel=1,
            )
        kinds = []
        for pair, lengths in enumerate(by_pair):
            if pair == 0 or any(lengths):
                keys, values = divmod(pair, len(value_choices))
                kinds.append(
                    _Kind(pairs == pair, lengths, key_choices[keys], value_choices[values])
                )
        return kinds

    def _slabs(self, kinds: list[_Kind], positions: Tensor, heads: slice) -> list[Slab]:
        """Of one row. A layer gets the segments that it has entries in, or else an empty one."""

        @cache  # tables that two segments share stay shared
        def own_table(table: Tensor) -> Tensor:
            table = table if self.rows == 1 else table[heads]
            return table.clone() if held_bytes([table]) > table.nbytes else table

        def segment_of(kind: _Kind) -> Segment:
            layer, mask = self.entries, None if kind.keep_mask is None else kind.keep_mask[heads]
            # An encoded side is first packed as its line numbers, which then pick out the codes.
            segment = Segment.pack(
                (layer.keys if kind.keys is None else kind.keys.lines)[heads],
                (layer.values if kind.values is None else kind.values.lines)[heads],
                positions[heads],
                mask,
                {name: note[heads] for name, note in layer.notes.items()},
                None if layer.bias is None else layer.bias[heads],
                kind.lengths[heads],
                len(self.layers),
            )
            for side, table in zip(SIDES, (kind.keys, kind.values), strict=True):
                if table is not None:
                    lines = segment.columns[side]
                    scales = None if table.scales is None else table.scales.index_select(0, lines)
                    codes = table.codes.index_select(0, lines)
                    segment = segment.with_codes(side, table.coding.moved(own_table), codes, scales)
                    if is_tracked(vectors := getattr(layer, side)):
                        segment = segment.linked(side, vectors[heads][mask])
            if kind.keys is None and layer.channels is not None:
                return segment.narrowed(layer.channels)
            return segment

        if len(kinds) == 1:
            return [Slab(self.layers, segment_of(kinds[0]))]
        segments = joined([segment_of(kind) for kind in kinds if any(kind.lengths[heads])])
        slabs, empty = [], np.ones(len(self.layers), bool)
        for segment in segments:
            has_entries = np.reshape(segment.lengths, (len(self.layers), -1)).sum(1) > 0
            slabs.append(_of_layers(segment, self.layers, has_entries))
            empty &= ~has_entries
        if empty.any():
            nothing = torch.zeros_like(positions, dtype=torch.bool)
            slabs.append(
                _of_layers(segment_of(_Kind(nothing, [0] * len(nothing))), self.layers, empty)
            )
        return slabs


def _of_layers(segment: Segment, layers: tuple[int, ...], chosen: np.ndarray) -> Slab:
    """Without the layers that are not `chosen`, which have no entry, so as to free their tables."""
    if chosen.all():
        return Slab(layers, segment)
    heads = chosen.repeat(segment.heads // len(layers)).nonzero()[0]
    index = upload(heads, segment.keys.device)
    codings = {side: x.moved(lambda table: table[index]) for side, x in segment.codings.items()}
    lengths, own = [segment.lengths[head] for head in heads], tuple(compress(layers, chosen))
    return Slab(own, Segment.of(segment.columns, lengths, codings, len(own)))


def _shared_channels(segments: Sequence[Segment]) -> Tensor | None:
    """Those that all keys without a code are narrowed to, if they are."""
    codings = [x.codings.get("keys") for x in segments]
    found = [None if x is None else x.channels for x in codings if x is None or x.codec is None]
    return found[0] if found and all(x is found[0] for x in found) else None
