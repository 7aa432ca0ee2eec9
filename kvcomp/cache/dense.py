"""One row of a layer as `[H, T, ...]` tensors, and the way from segments to that and back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from kvcomp.cache.codes import NO_CODES, Codes, CodeTable
from kvcomp.cache.gradients import is_tracked
from kvcomp.cache.segment import SIDES, Segment, Segments, joined, narrow_positions

Piece = tuple[Tensor, Tensor, Tensor]  # keys and values [H, T, D], and positions [H, T]
_LOST = -2  # among the numbers of the pairs of codings, where -1 is for no entry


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


def unpack(segments: Sequence[Segment], tail: Piece | None = None) -> DenseLayer:
    """All the entries of some segments, and then of a tail that is newer than they are."""
    pieces = [segment.padded() for segment in segments] + ([] if tail is None else [tail])
    starts = [0, *accumulate(piece[2].shape[1] for piece in pieces)]
    order = None
    if len(segments) > 1:  # a stable sort moves all the empty slots to the front
        longest = max(map(sum, zip(*(x.lengths for x in segments), strict=True)))
        order = torch.cat([piece[2] for piece in pieces], dim=1).argsort(dim=1, stable=True)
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
            else like.new_full(piece[2].shape, otherwise)
            for number, piece in enumerate(pieces)
        ]
        return in_order(torch.cat(parts, dim=1))

    def codes_of(side: str) -> Codes:
        tables = []
        for number, segment in enumerate(segments):
            coding = segment.codings.get(side)
            if coding is not None and coding.codec is not None and len(segment.keys):
                lines = torch.arange(len(segment.keys), device=segment.keys.device)
                decoded = segment.unpad(pieces[number][SIDES.index(side)])
                stored = segment.columns[side], segment.scales(side)
                tables.append(CodeTable(coding, *stored, decoded, spread({number: lines}, -1)))
        return Codes(tuple(tables))

    keys, values, positions = (
        in_order(torch.cat(own, dim=1) if len(own) > 1 else own[0])
        for own in zip(*pieces, strict=True)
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


def pack(
    layer: DenseLayer, keep_mask: Tensor | None, seen: int, lengths: Sequence[int] | None = None
) -> Segments:
    """A segment for each pair of codings among the entries that `keep_mask` marks, or all.

    `lengths`, what the mask marks in each head, may save a wait for the device.
    """
    positions = narrow_positions(layer.positions, seen)
    key_tables, value_tables = layer.key_codes.tables, layer.value_codes.tables

    def segment_of(
        mask: Tensor | None, keys: CodeTable | None, values: CodeTable | None
    ) -> Segment:
        # An encoded side is first packed as its line numbers, which then pick out the codes.
        segment = Segment.pack(
            layer.keys if keys is None else keys.lines,
            layer.values if values is None else values.lines,
            positions, mask, layer.notes, layer.bias, lengths if mask is keep_mask else None,
        )  # fmt: skip
        for side, table in zip(SIDES, (keys, values), strict=True):
            if table is not None:
                lines = segment.columns[side]
                scales = None if table.scales is None else table.scales.index_select(0, lines)
                codes = table.codes.index_select(0, lines)
                segment = segment.with_codes(side, table.coding, codes, scales)
                if is_tracked(vectors := getattr(layer, side)):
                    kept = vectors.flatten(0, 1) if mask is None else vectors[mask]
                    segment = segment.linked(side, kept)
        if keys is None and layer.channels is not None:
            return segment.narrowed(layer.channels)
        return segment

    if not (key_tables or value_tables):
        return (segment_of(keep_mask, None, None),)
    key_choices, value_choices = (None, *key_tables), (None, *value_tables)
    key_numbers = layer.key_codes.table_numbers(layer.keys)
    value_numbers = layer.value_codes.table_numbers(layer.values)
    pair_numbers = (key_numbers + 1) * len(value_choices) + value_numbers + 1
    lost = layer.key_codes.lost(key_numbers) | layer.value_codes.lost(value_numbers)
    if keep_mask is not None:
        pair_numbers.masked_fill_(~keep_mask, -1)
        lost &= keep_mask
    # One wait for the device tells which pairs there are, and whether any code was lost.
    found = torch.cat([pair_numbers, torch.where(lost, _LOST, -1)]).unique().tolist()
    if _LOST in found:
        warnings.warn(
            "A press edited keys or values that were already encoded, so they have lost their "
            "codes. Put the press that edits before the one that encodes.",
            stacklevel=1,
        )
    segments = []
    for number in [x for x in found if x >= 0] or [0]:
        keys, values = divmod(number, len(value_choices))
        segments.append(
            segment_of(pair_numbers == number, key_choices[keys], value_choices[values])
        )
    return joined(segments)


def _shared_channels(segments: Sequence[Segment]) -> Tensor | None:
    """Those that all keys without a code are narrowed to, if they are."""
    codings = [x.codings.get("keys") for x in segments]
    found = [None if x is None else x.channels for x in codings if x is None or x.codec is None]
    return found[0] if found and all(x is found[0] for x in found) else None
