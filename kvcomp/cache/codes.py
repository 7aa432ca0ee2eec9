"""The codes behind decoded keys or values, carried along so that no entry is rounded twice."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from kvcomp.cache.codecs.base import Codec
from kvcomp.cache.codecs.min_max import BalancedMinMaxCodec, codec_for_bits
from kvcomp.cache.coding import Coding, encode
from kvcomp.cache.gradients import is_tracked, link_to, rounds
from kvcomp.errors import UnsupportedError

_CODECS_OF_BITS = codec_for_bits(4), codec_for_bits(8)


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
