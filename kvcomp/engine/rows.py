"""The rows of a batch: the segments that each one reads, its tail, and its press's state.

The engine holds its rows in a `RowTable`. The adapter holds the caller's in the cache. Both keep a
`PressState` for each, which alone says when a decoding press is due and when entries are rounded.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention.plan import EMPTY_PLAN, AttentionPlan
from kvcomp.cache.aging import NO_ROUNDING, AnswerRounding, interval_of
from kvcomp.cache.segment import TAIL_LIMIT
from kvcomp.cache.stack import SegmentStack
from kvcomp.cache.transfer import upload
from kvcomp.engine.selection.index import Selector
from kvcomp.engine.selection.lanes import Lane, LaneTable, SelectingRow
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press, Progress
from kvcomp.press.roles import NO_ROLES, RowRoles

_LEAST_ROOM = 16


Tails = dict[int, tuple[Tensor, Tensor]]  # by layer: keys and values [slots, H, room, D]
Key = TypeVar("Key")


class TokenInputs(NamedTuple):
    """What some tokens brought to one layer."""

    queries: Tensor  # [tokens, H, G, D], after RoPE
    hidden_states: Tensor  # [tokens, width]


@dataclass(frozen=True, eq=False)
class InputRecord:
    """What some tokens brought to all layers. One forward call makes one record for all its rows.

    Layers of one shape and device lie side by side, so that one copy takes them all.
    """

    parts: dict[tuple[int, ...], TokenInputs]  # by their layers; each is [tokens, layers, ...]

    @classmethod
    def of(cls, by_layer: Mapping[int, TokenInputs]) -> "InputRecord":
        alike: dict[Hashable, list[int]] = {}
        for layer, inputs in by_layer.items():
            kind = tuple((x.shape, x.dtype, x.device) for x in inputs)
            alike.setdefault(kind, []).append(layer)
        parts = {}
        for layers in alike.values():
            tensors = zip(*(by_layer[layer] for layer in layers), strict=True)
            parts[tuple(layers)] = TokenInputs(*(torch.stack(own, dim=1) for own in tensors))
        return cls(parts)

    def select(self, tokens: Sequence[int] | np.ndarray) -> "InputRecord":
        """A copy with only these tokens."""
        parts = {}
        for layers, inputs in self.parts.items():
            index = upload(tokens, inputs.queries.device)
            parts[layers] = TokenInputs(*(x.index_select(0, index) for x in inputs))
        return InputRecord(parts)

    def by_layer(self) -> dict[int, TokenInputs]:
        """The inverse of `of`, without a copy."""
        return {
            layer: TokenInputs(*inputs)
            for layers, part in self.parts.items()
            for layer, *inputs in zip(layers, *(x.unbind(1) for x in part), strict=True)
        }

    def part_with(self, layers: Sequence[int]) -> tuple[TokenInputs, list[int]]:
        """The part that holds these layers, which are alike, and their places in it."""
        own = next(own for own in self.parts if layers[0] in own)
        return self.parts[own], [own.index(layer) for layer in layers]

    def tensors(self) -> list[Tensor]:
        return [tensor for inputs in self.parts.values() for tensor in inputs]

    @cached_property
    def bytes_per_token(self) -> int:
        return sum(x[0].nbytes for x in self.tensors())


class Remembered(NamedTuple):
    """What one call adds to one row's lookback."""

    record: InputRecord
    tokens: range  # in the record
    limit: int | None  # of the tokens in the whole lookback

    def copied_out(self) -> "Remembered":
        """With a record of its own, which keeps no other row's tokens alive."""
        return Remembered(self.record.select(self.tokens), range(len(self.tokens)), self.limit)


@dataclass(frozen=True, eq=False)
class Lookback:
    """One row's newest tokens, as ranges of records. A record is freed once no row looks at it."""

    ranges: tuple[tuple[InputRecord, range], ...] = ()
    tokens: int = 0
    bytes_per_token: int = 0  # in all layers

    def plus(self, remembered: Remembered) -> "Lookback":
        """With more tokens at the end, and without the oldest that then pass the limit."""
        record, new, limit = remembered
        ranges, tokens = [*self.ranges, (record, new)], self.tokens + len(new)
        while limit is not None and tokens > limit:
            oldest, places = ranges.pop(0)
            dropped = min(len(places), tokens - limit)
            if dropped < len(places):
                ranges.insert(0, (oldest, places[dropped:]))
            tokens -= dropped
        return Lookback(tuple(ranges), tokens, self.bytes_per_token or record.bytes_per_token)

    def without_newest(self, count: int) -> "Lookback":
        ranges, tokens = list(self.ranges), max(0, self.tokens - count)
        while count and ranges:
            newest, places = ranges.pop()
            if len(places) > count:
                ranges.append((newest, places[:-count]))
            count -= min(count, len(places))
        return Lookback(tuple(ranges), tokens, self.bytes_per_token)

    @property
    def nbytes(self) -> int:
        return self.tokens * self.bytes_per_token

    def tensors(self) -> list[Tensor]:
        return [tensor for record, _ in self.ranges for tensor in record.tensors()]


def lookback_limit(lookback: int | None, is_due: bool) -> int | None:
    """How many tokens a row remembers after a call, under a press with this `lookback`.

    None is all of them, which such a press wants only until it has run.
    """
    return 0 if is_due and lookback is None else lookback


class LookbackRecorder(Generic[Key]):
    """Takes out of one forward call the tokens that its rows remember.

    Rows that look back equally far share a record, so that they let go of it together.
    """

    def __init__(self, rows: Iterable[tuple[Key, Sequence[int], int | None]]) -> None:
        """Each row that looks back comes with its tokens among the call's, and its limit."""
        self.tokens: dict[int | None, list[int]] = {}  # by limit
        self._places: dict[Key, tuple[range, int | None]] = {}
        for key, tokens, limit in rows:
            own = self.tokens.setdefault(limit, [])
            newest = tokens if limit is None else tokens[-limit:]
            self._places[key] = range(len(own), len(own) + len(newest)), limit
            own += newest
        self._indices: dict[tuple[int | None, torch.device], Tensor] = {}
        self._layers: dict[int | None, dict[int, TokenInputs]] = {x: {} for x in self.tokens}

    def add_layer(self, layer: int, new: TokenInputs) -> None:
        for limit, tokens in self.tokens.items():
            own = new
            if len(tokens) < len(new.queries):
                own = TokenInputs(*(x.index_select(0, self._index(limit, x.device)) for x in new))
            self._layers[limit][layer] = own

    def _index(self, limit: int | None, device: torch.device) -> Tensor:
        if (limit, device) not in self._indices:
            self._indices[limit, device] = upload(self.tokens[limit], device)
        return self._indices[limit, device]

    def remembered(
        self, records: Mapping[int | None, InputRecord] | None = None
    ) -> dict[Key, Remembered]:
        """Ask once, after the call. With no layer added, give a record of each of `tokens`."""
        if records is None:
            records = {limit: InputRecord.of(self._layers.pop(limit)) for limit in self.tokens}
        places = self._places.items()
        return {key: Remembered(records[limit], own, limit) for key, (own, limit) in places}


@dataclass(frozen=True, eq=False)
class PressState:
    """What a row carries from call to call, for a decoding press and for rounding its answer.

    It is replaced and never written, so a call that fails leaves no trace, and beams can share it.
    Wherever a method takes `seen`, that counts the row's tokens with those of the call.
    """

    rounding: AnswerRounding = NO_ROUNDING
    bits: int | None = None  # that the row's entries are stored in, if not the model's
    seen_when_rounded: int = 0
    prompt_length: int | None = None  # the tokens before its answer; None while it has no answer
    calls: int = 0  # since the press last ran
    tokens: int = 0  # fed by those calls
    lookback: Lookback = Lookback()
    selector: Selector | None = None
    roles: RowRoles = NO_ROLES

    def is_due(self, press: Press, new: int, seen: int) -> bool:
        """Whether the press is to run after a call that feeds `new` tokens."""
        return press.due(Progress(self.calls + 1, self.tokens + new, new, seen))

    def after_call(
        self, new: int, seen: int, was_pressed: bool, remembered: Remembered | None
    ) -> "PressState":
        """Under a decoding press. Whenever that runs, the entries are stored in `bits`."""
        return PressState(
            self.rounding,
            self.bits,
            seen if was_pressed and self.bits else self.seen_when_rounded,
            self.prompt_length,
            0 if was_pressed else self.calls + 1,
            0 if was_pressed else self.tokens + new,
            Lookback() if remembered is None else self.lookback.plus(remembered),
            replace(self.selector, index=None) if was_pressed and self.selector else self.selector,
            self.roles,
        )

    def selects(self, is_question: bool) -> bool:
        return self.selector is not None and not (
            is_question and self.selector.press.dense_question
        )

    @property
    def rounding_interval(self) -> int | None:
        """The tokens between two roundings. None if nothing rounds the row's entries."""
        return interval_of(self.rounding, self.bits)

    def is_rounding_due(self, seen: int) -> bool:
        interval = self.rounding_interval
        return interval is not None and seen - self.seen_when_rounded >= interval

    def after_rounding(self, seen: int) -> "PressState":
        return replace(self, seen_when_rounded=seen)


@dataclass(eq=False)
class Row:
    """One sequence. It only refers to its stacks, so making or dropping it copies no entry."""

    stacks: tuple[SegmentStack, ...] = ()
    seen: int = 0  # tokens so far, evicted ones included
    # RoPE position id = token position + model_rope_offset + press_rope_offset.
    model_rope_offset: int = 0  # from image grids
    press_rope_offset: int = 0  # from a press that re-rotates keys
    recurrent_states: RecurrentStates = field(default_factory=dict)
    tail_length: int = 0  # its newest tokens, which lie in the table's tails
    press_state: PressState = PressState()
    slot: int = -1  # its place in the table, while it has one

    @property
    def rope_offset(self) -> int:
        return self.model_rope_offset + self.press_rope_offset


class RowTable:
    """Holds the tails of all rows, as one buffer `[slots, H, room, D]` of keys and one of values
    for each layer.

    An ordinary call wants the rows in the first slots, so that it reads their tails without a
    copy. A CUDA graph skips free slots. So while graphs hold the buffers, a row that leaves costs
    the device nothing, and the next one takes its slot.
    """

    def __init__(self, counts_reads: bool = False) -> None:
        self.lanes = LaneTable(counts_reads)  # of the rows that select what they read
        self.slots: list[Row | None] = []  # up to the last that has a row
        self.newest_ids: Tensor | None = None  # what the last step chose, on the device
        self._tails: Tails = {}
        self._fixed = False  # if so, the buffers do not shrink
        self._stale: set[int] = set()  # slots that may still hold entries of a row that has left
        self._attention_plan = EMPTY_PLAN

    def __len__(self) -> int:
        return len(self.slots) - self.slots.count(None)

    def add(self, row: Row) -> None:
        if None not in self.slots:
            self.slots.append(None)
        row.slot = self.slots.index(None)
        self.slots[row.slot] = row

    def remove(self, leaving: Iterable[Row]) -> None:
        """Those that have left already are passed over."""
        for row in leaving:
            if row.slot >= 0:
                self._stale.add(row.slot)
                self.lanes.release(id(row))
                self.slots[row.slot], row.slot, self._attention_plan = None, -1, EMPTY_PLAN
        while self.slots and self.slots[-1] is None:
            self.slots.pop()
        if not self._fixed:
            with suppress(torch.OutOfMemoryError):  # the next call will try again
                self.compact()

    def compact(self) -> None:
        """Move the last rows into the free slots, and clear what other rows have left behind.

        If memory runs out, every row still has its tail, and this can be called again.
        """
        if not self._stale:
            return
        with torch.inference_mode():
            self._fill_free_slots()
            self._clear_stale_slots()
            for layer, (keys, values) in self._tails.items():
                if (count := len(self.slots)) <= len(keys) // 2 and not self._fixed:
                    with suppress(torch.OutOfMemoryError):  # the larger buffer serves as well
                        self._tails[layer] = keys[:count].clone(), values[:count].clone()

    def _fill_free_slots(self) -> None:
        count = len(self)
        free = [slot for slot, row in enumerate(self.slots[:count]) if row is None]
        moves = dict(zip(filter(None, self.slots[count:]), free, strict=True))
        # A row that has not run yet may lie beyond the buffers.
        if copies := [(row.slot, slot) for row, slot in moves.items() if row.tail_length]:
            indices = cache(lambda device: upload(np.transpose(copies), device).unbind())
            for tail in chain(*self._tails.values()):
                sources, targets = indices(tail.device)
                tail.index_copy_(0, targets, tail.index_select(0, sources))
        for row, slot in moves.items():
            self._stale.add(row.slot)
            self.slots[slot], row.slot = row, slot
        del self.slots[count:]

    def _clear_stale_slots(self) -> None:
        """Unused columns are masked, but a zero weight does not cancel a NaN that a row left."""
        used = {row.slot: row.tail_length for row in self.slots if row is not None}

        @cache
        def unused(slots: int, room: int, device: torch.device) -> tuple[Tensor, ...]:
            stale = np.array([slot for slot in self._stale if slot < slots], np.int64)
            lengths = np.array([used.get(slot, 0) for slot in stale.tolist()], np.int64)
            lines, columns = (np.arange(room) >= lengths[:, None]).nonzero()
            return upload(np.stack([stale[lines], columns]), device).unbind()

        zero = cache(lambda dtype, device: torch.zeros((), dtype=dtype, device=device))
        for tail in chain(*self._tails.values()):
            slots, columns = unused(len(tail), tail.shape[2], tail.device)
            tail[slots, :, columns] = zero(tail.dtype, tail.device)
        self._stale.clear()

    def attention_plan(self, rows: Sequence[Row | None]) -> AttentionPlan:
        """The same object from one step to the next, until a row or its stacks change."""
        stacks = [() if row is None else row.stacks for row in rows]
        if stacks != self._attention_plan.stacks:
            self._attention_plan = AttentionPlan(stacks)
        return self._attention_plan

    def lane_for(self, row: Row, new: int, parts: ModelParts) -> Lane:
        """For a call in which the row feeds `new` tokens, and selects."""
        assert row.press_state.selector is not None
        own = SelectingRow(
            id(row), row.press_state.selector, row.stacks, row.seen, row.tail_length, new,
            lambda layer: self._tails[layer][0][row.slot, :, : row.tail_length],
            were_moved=row.press_rope_offset != 0,
        )  # fmt: skip
        return self.lanes.lane_for(own, parts)

    def upload_ids(self, ids: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
        """A negative id stands for `newest_ids[id]`, which the host has not read yet."""
        known = np.asarray(ids)
        if self.newest_ids is None or known.min() >= 0:
            return upload(known, device)
        places = np.where(known < 0, known, np.arange(len(known)))
        own, sources = upload(np.stack([known, places]), device)
        # Where no token could be chosen it is -1, which an embedding would abort the device on.
        return torch.cat([own, self.newest_ids.to(device)])[sources].clamp_(min=0)

    def write(
        self, layer: int, keys: Tensor, values: Tensor, slots: Tensor, columns: Tensor, longest: int
    ) -> tuple[Tensor, Tensor]:
        """Put new entries `[tokens, H, D]` into the tails, and return the layer's two buffers."""
        old = self._tails.get(layer)
        if old is None or len(old[0]) < len(self.slots) or old[0].shape[2] < longest:
            if old is None:
                heads, key_size, value_size = *keys.shape[1:], values.shape[2]
                old = (
                    keys.new_empty(0, heads, 0, key_size),
                    values.new_empty(0, heads, 0, value_size),
                )
            room = old[0].shape[2]
            if room < longest:
                room = min(TAIL_LIMIT, longest + max(_LEAST_ROOM, longest // 2))
            self._tails[layer] = _grown(old, len(self.slots), room)
        tail_keys, tail_values = self._tails[layer]
        tail_keys[slots, :, columns], tail_values[slots, :, columns] = keys, values
        return tail_keys, tail_values

    # For CUDA graphs, which hold the buffers' addresses.

    def has_all_layers(self, layers: Iterable[int]) -> bool:
        return all(layer in self._tails for layer in layers)

    def fix_tails(self, slots: int, room: int) -> Tails:
        """Grow the buffers to at least this size, and keep them from shrinking.

        A graph needs one room in all layers, and a call that failed may have grown only some.
        """
        room = max([room, *(keys.shape[2] for keys, _ in self._tails.values())])
        for layer, old in self._tails.items():
            if len(old[0]) < slots or old[0].shape[2] < room:
                self._tails[layer] = _grown(old, slots, room)
        self._fixed = True
        return dict(self._tails)

    def has_tails(self, tails: Tails) -> bool:
        """Whether these are still the buffers. More rows or longer tails replace them."""
        return all(self._tails[layer][0] is keys for layer, (keys, _) in tails.items())

    def release_tails(self) -> None:
        self._fixed = False
        self.remove([])


def _grown(old: tuple[Tensor, Tensor], slots: int, room: int) -> tuple[Tensor, Tensor]:
    slots, room = max(slots, len(old[0])), max(room, old[0].shape[2])
    keys, values = (x.new_zeros(slots, x.shape[1], room, x.shape[3]) for x in old)
    for new, held in zip((keys, values), old, strict=True):
        new[: len(held), :, : held.shape[2]] = held
    return keys, values
