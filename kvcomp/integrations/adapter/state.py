"""What the layers of one compressed cache share: its rows, and the tokens that it has seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.aging import NO_ROUNDING, AnswerRounding, interval_of
from kvcomp.cache.layers import Layers
from kvcomp.cache.reads import Reads
from kvcomp.cache.recent import Lookback
from kvcomp.cache.stack import SegmentStack
from kvcomp.model.tokens import EMBEDDED

PADDING = -2  # in place of a token id: padding, or a slot not yet used
_UNKNOWN = -1
_PRIME = 2**31 - 1


@dataclass(frozen=True, eq=False)
class CacheRow:
    """Beams and repeated rows are the same object, so they share their entries."""

    stacks: tuple[SegmentStack, ...] = ()  # one, once the cache is compressed
    lookback: Lookback = field(default_factory=Lookback)
    calls: int = 0  # since the press last ran on it
    tokens: int = 0  # fed by those calls
    prompt_length: int = 0  # its tokens up to the last call that fed several
    answer_rounding: AnswerRounding = NO_ROUNDING
    seen_when_rounded: int = 0

    def with_layers(self, layers: Layers) -> "CacheRow":
        old = self.stacks[0].layers if self.stacks else Layers()
        return replace(self, stacks=(SegmentStack(old.updated(layers)),))


class CacheState:
    """Slots are columns of the batch; positions count a row's tokens, padding left out.

    The compressed past is summed up in a few numbers per row. Only the tail is held by slot.
    Only a static tail's `ids` and `cursor` are written in place, as a CUDA graph needs.
    """

    def __init__(self, counts: Tensor, start: int = 0, capacity: int | None = None) -> None:
        self.start = start  # the slot at which the tail begins
        self.capacity = capacity  # the most slots that the cache may see
        self.pressed_by: tuple[str, dict[str, Any]] | None = None  # see `settings_of`
        self.evicts_while_decoding = False  # whether a decoding press has run on it
        self.has_graph = False  # whether anything that it holds needs a gradient
        self.lost_graph = False  # whether a call without gradients has come since
        self.bits: int | None = None  # that kept entries are stored in, if not the model's
        self.counts = counts  # [B] tokens before the tail
        self.digests = torch.where(counts > 0, _UNKNOWN, 0)  # [B] checksum of those tokens
        # RoPE position id = token position + model_rope_offset + press_rope_offset. Both are [B].
        self.model_rope_offsets = torch.zeros_like(counts)  # from images, or the caller's ids
        self.press_rope_offsets = torch.zeros_like(counts)  # from a press that re-rotates keys
        self.ids = counts.new_empty(len(counts), 0)  # [B, T] the tail's tokens
        self.cursor: Tensor | None = None  # the tail's used slots, once its shape is fixed
        self.call: Any = None  # the forward call in progress
        self.set_rows([CacheRow()] * len(counts))

    def set_rows(self, rows: Sequence[CacheRow]) -> None:
        self.rows, self.reads = tuple(rows), Reads([row.stacks for row in rows])

    @property
    def rounding_interval(self) -> int | None:
        """The fewest tokens between two roundings of a row. None if nothing rounds any."""
        intervals = [interval_of(row.answer_rounding, self.bits) for row in self.rows]
        return min([x for x in intervals if x is not None], default=None)

    @property
    def may_round(self) -> bool:
        """Whether a static tail has room for more tokens than a row's entries stay unrounded."""
        interval = self.rounding_interval
        return interval is not None and self.ids.shape[1] > interval

    @property
    def used(self) -> int:
        return self.ids.shape[1] if self.cursor is None else int(self.cursor)

    @property
    def seen(self) -> int:
        return self.start + self.used

    def totals(self) -> Tensor:
        """`[B]`: the tokens seen."""
        return self.counts + (self.ids != PADDING).sum(1)

    def positions(self) -> Tensor:
        """`[B, T]`: the position in each slot of the tail, or -1."""
        real = self.ids != PADDING
        return torch.where(real, self.counts[:, None] + real.cumsum(1) - 1, -1)

    def append(self, ids: Tensor) -> Tensor:
        """Record new tokens, and return their slots in the tail."""
        slots = torch.arange(ids.shape[1], device=ids.device)
        if self.cursor is None:
            slots += self.ids.shape[1]
            self.ids = torch.cat([self.ids, ids], dim=1)
        else:
            slots = slots + self.cursor
            self.ids.index_copy_(1, slots, ids)
            self.cursor.add_(ids.shape[1])
        return slots

    def fold(self) -> None:
        """Count the tail as part of the compressed past."""
        self.digests = _extended(self.digests, self.ids, self.positions())
        self.start, self.counts = self.seen, self.totals()
        room = 0 if self.capacity is None else self.capacity - self.start
        with torch.inference_mode(False):  # they may be written outside it
            self.ids = self.counts.new_full((len(self.rows), room), PADDING)
            self.cursor = None if self.capacity is None else self.counts.new_zeros(())

    def crop(self, count: int) -> None:
        """Forget the tail's newest slots."""
        used = self.used - count
        self._forget_newest((self.ids[:, used:] != PADDING).sum(1))
        if self.cursor is None:
            self.ids = self.ids[:, :used]
        else:
            self.ids[:, used:] = PADDING
            self.cursor.sub_(count)

    def select_rows(self, rows: Tensor) -> None:
        for name in ("counts", "digests", "model_rope_offsets", "press_rope_offsets", "ids"):
            setattr(self, name, getattr(self, name)[rows.to(self.ids.device)])
        self.set_rows([self.rows[row] for row in rows.tolist()])

    def _forget_newest(self, counts: Tensor) -> None:
        """Take tokens that the cache no longer holds out of each row's lookback."""
        if any(row.lookback.tokens for row in self.rows):
            pairs = zip(self.rows, counts.tolist(), strict=True)
            self.set_rows([replace(x, lookback=x.lookback.without_newest(n)) for x, n in pairs])

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that puts everything back, at the same addresses."""
        state = dict(vars(self))
        written = [] if self.cursor is None else [(x, x.clone()) for x in (self.ids, self.cursor)]

        def restore() -> None:
            self.__dict__ = state
            for tensor, saved in written:
                tensor.copy_(saved)

        return restore

    def follow_mask(self, real: Tensor, can_hide: bool) -> None:
        """Check a caller's mask `[B, seen]` of the cached slots against what was fed.

        `generate` feeds padding to a row that has finished, and the caller's next mask hides
        it. So a row's last tokens may be hidden after the fact; nothing else may change.
        """
        fed = self.ids[:, : self.used] != PADDING
        tail = real[:, self.start :]
        followed = tail.flip(1).cumsum(1).flip(1) > 0
        wrong = (tail != fed) & followed if can_hide else tail != fed
        rows = wrong.any(1) | (real[:, : self.start].sum(1) != self.counts)
        if rows.any():
            row = int(rows.nonzero()[0])
            raise ValueError(
                f"attention_mask marks {int(real[row].sum())} cached tokens in row {row}, which "
                f"are not the {int(self.totals()[row])} that the cache was fed. "
                "Pass the earlier mask, extended by the new tokens."
            )
        if (tail != fed).any():
            self._forget_newest((fed & ~tail).sum(1))
            self.ids = self.ids.clone()
            self.ids[:, : self.used].masked_fill_(~tail, PADDING)

    def forget_ids(self) -> None:
        """Accept any ids as those of the compressed past."""
        self.digests = torch.full_like(self.digests, _UNKNOWN)

    def was_fed(self, ids: Tensor, real: Tensor) -> bool:
        """Whether `ids` `[B, seen]` are the cached tokens, as far as those were fed as ids."""
        ids = ids.masked_fill(~real, PADDING)
        past, tail = ids[:, : self.start], ids[:, self.start :]
        positions = real[:, : self.start].cumsum(1) - 1
        digests = _extended(torch.zeros_like(self.digests), past, positions)
        fed = self.ids[:, : self.used]
        same_past = (digests == self.digests) | (self.digests == _UNKNOWN)
        return bool(same_past.all() and ((tail == fed) | (fed < 0) | (tail < 0)).all())


def digest_of(ids: Tensor) -> Tensor:
    """`[1]`: the checksum of one row's tokens."""
    return _extended(ids.new_zeros(1), ids[None], torch.arange(len(ids), device=ids.device))


def _extended(digests: Tensor, ids: Tensor, positions: Tensor) -> Tensor:
    """Add tokens `[B, T]` to each row's checksum, which padding does not affect."""
    mixed = (ids * 1_000_003 + positions * 7_368_787 + 1) % _PRIME
    terms = torch.where(ids >= 0, mixed * mixed % _PRIME, 0)
    unknown = (digests == _UNKNOWN) | (ids == EMBEDDED).any(1)
    return torch.where(unknown, _UNKNOWN, (digests + terms.sum(1)) % _PRIME)
