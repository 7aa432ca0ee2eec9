"""The count of what a cache has seen, shared by its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

EMBEDDED = -1  # in place of a token id: fed as an embedding
PADDING = -2  # in place of a token id: padding, or a slot not yet used
_UNKNOWN = -1
_PRIME = 2**31 - 1


class Ledger:
    """Slots are columns of the batch; positions count a row's tokens, padding left out.

    The compressed past is summed up in a few numbers per row. Only the tail is held by slot.
    Only a fixed tail's `ids` and `cursor` are written in place, as a CUDA graph needs.
    """

    def __init__(self, counts: Tensor, start: int = 0, capacity: int | None = None) -> None:
        self.start = start  # the slot at which the tail begins
        self.capacity = capacity  # the most slots that the cache may see
        self.pressed_by: str | None = None
        self.bits: int | None = None  # that kept entries are stored in, if not the model's
        self.counts = counts  # [B] tokens before the tail
        self.digests = torch.where(counts > 0, _UNKNOWN, 0)  # [B] checksum of those tokens
        self.shifts = torch.zeros_like(counts)  # [B] the model's position id, less the position
        self.moves = torch.zeros_like(counts)  # [B] what a press has added to that
        self.calls = torch.zeros_like(counts)  # [B] since the press last ran on a row
        self.fed = torch.zeros_like(counts)  # [B] tokens in those calls
        self.ids = counts.new_empty(len(counts), 0)  # [B, T] the tail's tokens
        self.cursor: Tensor | None = None  # the tail's used slots, once its shape is fixed
        self.step: Any = None  # the forward call in progress

    @property
    def rows(self) -> int:
        return self.ids.shape[0]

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
            self.ids = self.counts.new_full((self.rows, room), PADDING)
            self.cursor = None if self.capacity is None else self.counts.new_zeros(())

    def crop(self, count: int) -> None:
        """Forget the tail's newest slots."""
        used = self.used - count
        if self.cursor is None:
            self.ids = self.ids[:, :used]
        else:
            self.ids[:, used:] = PADDING
            self.cursor.sub_(count)

    def select_rows(self, rows: Tensor) -> None:
        for name in ("counts", "digests", "shifts", "moves", "calls", "fed", "ids"):
            setattr(self, name, getattr(self, name)[rows.to(self.ids.device)])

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
