"""How the keys, or the values, of one segment are stored where that is not as the model does.

A `Coding` is a codec with the tables that it made. `Codes` go along with decoded keys or values, so
that no entry is rounded twice.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress

import torch
from torch import Tensor

from kvcomp.cache.codecs import BalancedMinMaxCodec, Codec, Encoded, codec_for_bits, settings_of
from kvcomp.cache.gradients import differentiable, is_tracked, link_to, rounds
from kvcomp.errors import UnsupportedError

_CODECS_OF_BITS = codec_for_bits(4), codec_for_bits(8)


@dataclass(frozen=True, eq=False)
class Coding:
    """Vectors lose all but their `channels`, if those are given, and then go through the codec."""

    size: int  # of a vector that has been narrowed, and not yet encoded
    dtype: torch.dtype  # the model's
    codec: Codec | None = None
    tables: Mapping[str, Tensor] = field(default_factory=dict)  # see `Encoded`
    channels: Tensor | None = None  # [H, D] bool, with `size` marked in each head

    @property
    def full_size(self) -> int:
        return self.size if self.channels is None else self.channels.shape[1]

    def tensors(self) -> Iterator[Tensor]:
        yield from self.tables.values()
        if self.channels is not None:
            yield self.channels

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Coding":
        tables = {name: move(table) for name, table in self.tables.items()}
        channels = None if self.channels is None else move(self.channels)
        return replace(self, tables=tables, channels=channels)

    def decode(self, codes: Tensor, scales: Tensor | None, positions: Tensor) -> Tensor:
        """`[H, T, D]` in the model's dtype, with zeros in any channels that were removed."""
        vectors = codes
        if self.codec is not None:
            with torch.autocast(codes.device.type, enabled=False):
                encoded = Encoded(codes, scales, self.tables)
                vectors = self.codec.decode(encoded, positions, self.size).to(self.dtype)
        if self.channels is None:
            return vectors
        wide = vectors.new_zeros(*vectors.shape[:2], self.full_size)
        return wide.scatter_(2, _marked(self.channels, self.size).expand_as(vectors), vectors)


def encode(
    codec: Codec, vectors: Tensor, positions: Tensor, channels: Tensor | None = None
) -> tuple[Coding, Encoded]:
    """Encode `[H, T, D]`. The coding keeps nothing alive whose bytes are not counted."""
    if channels is not None:
        vectors = vectors.take_along_dim(_marked(channels, int(channels[0].sum())), dim=2)
    with torch.autocast(vectors.device.type, enabled=False):
        encoded = codec.encode(vectors.detach(), positions)
    if not isinstance(encoded, Encoded):
        raise TypeError(
            f"{type(codec).__name__}.encode must give a kvcomp.Encoded; "
            f"got {type(encoded).__name__}."
        )
    for name, lines in (("codes", encoded.codes), ("scales", encoded.scales)):
        if lines is not None and lines.shape[:2] != positions.shape:
            raise ValueError(
                f"{type(codec).__name__}'s {name} must begin with [kv_heads, tokens] = "
                f"{list(positions.shape)}; got {list(lines.shape)}."
            )
    encoded = differentiable(codec, encoded, vectors, positions)
    layout = torch.contiguous_format
    tables = {name: x.clone(memory_format=layout) for name, x in encoded.tables.items()}
    decoder = type(codec)(**settings_of(codec))
    return Coding(vectors.shape[2], vectors.dtype, decoder, tables, channels), encoded


def likeness(coding: Coding | None) -> Hashable:
    """Entries can lie in one segment if this is equal for their codings."""
    if coding is None:
        return None
    joins = coding.codec is not None and coding.codec._joins_tables
    return coding.codec, id(coding.channels), *(() if joins else map(id, coding.tables.values()))


def _marked(channels: Tensor, count: int) -> Tensor:
    """`[H, 1, count]`: the indices of each head's channels."""
    return (~channels).argsort(dim=1, stable=True)[:, None, :count]


@dataclass(frozen=True, eq=False)
class CodeTable:
    """Vectors in one coding, a line each, and the line of each entry of a dense layer."""

    coding: Coding
    codes: Tensor  # [lines, ...]
    scales: Tensor | None
    decoded: Tensor  # [lines, D], which no press can write to
    lines: Tensor  # [H, T]; -1 for an entry that has none here


@dataclass(frozen=True, eq=False)
class Codes:
    """Of one side of a dense layer: its keys or its values."""

    tables: tuple[CodeTable, ...] = ()

    def each_entry(self, change: Callable[[Tensor], Tensor]) -> "Codes":
        """After the layer's entries were chosen, reordered or added to in the same way."""
        if not self.tables:
            return self
        return Codes(tuple(replace(x, lines=change(x.lines)) for x in self.tables))

    def table_numbers(self, vectors: Tensor) -> Tensor:
        """`[H, T]`: the table that holds each of the vectors `[H, T, D]`, or -1.

        A vector that differs from what its code decodes to has been edited, and is a new one.
        """
        numbers = torch.full(vectors.shape[:2], -1, device=vectors.device)
        for number, table in enumerate(self.tables):
            unchanged = (table.decoded[table.lines] == vectors).all(-1) & (table.lines >= 0)
            numbers.masked_fill_(unchanged, number)
        return numbers

    def lost(self, table_numbers: Tensor) -> Tensor:
        """`[H, T]`: the vectors that were edited after a press had encoded them.

        Those in the codes of `bits` do not count, as `bits` encodes them again.
        """
        had_code = torch.zeros_like(table_numbers, dtype=torch.bool)
        for table in self.tables:
            codec = table.coding.codec
            if not isinstance(codec, BalancedMinMaxCodec) and codec not in _CODECS_OF_BITS:
                had_code |= table.lines >= 0
        return had_code & (table_numbers < 0)

    def extended(
        self,
        codec: Codec,
        vectors: Tensor,
        positions: Tensor,
        chosen: Tensor,
        what: str,
        check: Callable[[Tensor, str], None],
        channels: Tensor | None = None,
    ) -> tuple["Codes", Tensor]:
        """With codes for the `chosen` vectors that have none, and the vectors as they then read.

        `check(faults, message)` raises the message, now or later, if `[H, T]` marks any entry.
        """
        if not isinstance(codec, Codec):
            raise TypeError(f"To encode {what}, give a kvcomp.Codec; got {codec!r}.")
        numbers = self.table_numbers(vectors)
        others = {i: x.coding.codec for i, x in enumerate(self.tables) if x.coding.codec != codec}
        twice = [(chosen & (numbers == number)).sum() for number in others]
        chosen = chosen & (numbers < 0)
        longest, *counts = torch.stack([chosen.sum(1).max(), *twice]).tolist()  # the one wait
        for other in compress(others.values(), counts):
            raise UnsupportedError(
                f"Some {what} are stored by {other}, and {codec} would round them a second time. "
                "They were encoded by an earlier press, or by `bits` in an earlier turn. Leave "
                "them out, with where=~layer.encoded."
            )
        if not longest:
            return self, vectors
        # A codec gets only the entries that it is to store, with the empty slots in front.
        order = chosen.argsort(dim=1, stable=True)[:, -longest:]
        present = chosen.gather(1, order)
        own_positions = positions.gather(1, order).masked_fill(~present, -1)
        own = vectors.take_along_dim(order[..., None], dim=1).masked_fill(~present[..., None], 0)
        coding, encoded = encode(codec, own, own_positions, channels)
        decoded = coding.decode(encoded.codes, encoded.scales, own_positions)
        wrong = (
            f"{codec} must decode the {what} to finite numbers of shape {list(own.shape)}; "
            f"got {list(decoded.shape)}. Are they too large for it, or is a balance 0?"
        )
        if decoded.shape != own.shape:
            raise ValueError(wrong)
        check(~decoded.isfinite().all(-1) & present, wrong)
        lines = torch.arange(order.numel(), device=order.device).view_as(order)
        lines = torch.full_like(positions, -1).scatter(1, order, lines).masked_fill(~chosen, -1)
        scales = None if encoded.scales is None else encoded.scales.flatten(0, 1)
        table = CodeTable(coding, encoded.codes.flatten(0, 1), scales, decoded.flatten(0, 1), lines)
        read = table.decoded[lines]
        if is_tracked(vectors) and rounds(codec, encoded.codes):
            read = read + link_to(vectors)
        return Codes((*self.tables, table)), read.where(chosen[..., None], vectors)


NO_CODES = Codes()
