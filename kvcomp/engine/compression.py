"""What the presses of one row keep during a forward call, and how one is called and stored.

A press acts after its layer has attended, so the call does not depend on it, and one call serves
any number of presses. With several, the whole layer is stored once, and a press that only evicts
is held as a mask over it. `press_runner.py` decides when each press runs, and on what view.

A `Compression` is one row, with a `PressResult` for each of its presses. A `PressCall` is one call
of one press, perhaps on several rows, and the `PressCaller` makes it and stores what it returns.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionRule
from kvcomp.cache.codecs import CODECS_BY_HEAD
from kvcomp.cache.coding import Coding
from kvcomp.cache.dense import KeptEntries
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.segment import SIDES
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.context import CHANGED, UNCHANGED, Change
from kvcomp.engine.isolation import SharedTensors, SharedWriteError, keeping_no_state, own_code_in
from kvcomp.engine.memory import bulk_bytes
from kvcomp.engine.rows import Lookback, Row
from kvcomp.errors import Failure
from kvcomp.keys import of_tensors
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.projections import naming_the_press
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press
from kvcomp.press.layer_inputs import Check, CheckOutcomes, Checks, RowFacts
from kvcomp.press.layer_view import LayerView
from kvcomp.press.roles import RowRoles


@dataclass(frozen=True, eq=False)
class Phase:
    """What kind of call the presses run in: a prefill, a turn, or a step while decoding."""

    prefills: bool = False  # if so, `compress` and `finish` run; else their twins for decoding
    ends_turn: bool = False
    tokens: Tokens | None = None  # the whole row's, where they are known
    template: ChatTemplate | None = None
    seed: int | None = None  # for a press that draws from torch's own generators
    write: Callable[..., list[list[int]]] | None = None  # in a prefill: `writing.continuations`

    @cached_property
    def roles(self) -> RowRoles | None:
        return None if self.tokens is None else RowRoles(self.tokens)


@dataclass(eq=False)
class KeepMask:
    """The entries that a press kept unchanged, of whole layers that other presses share."""

    keep_mask: Tensor  # [heads, T]
    notes: dict[str, Tensor]  # each [heads, T]
    known_lengths: Sequence[int] | None = None  # what the mask marks in each head

    @classmethod
    def by_row(cls, kept: LayerView, whole: LayerView) -> list["KeepMask"]:
        """`kept` is a part of `whole`, which is stored without what its window has left."""
        if (selection := kept._selection_of(whole)) is not None:
            mask, lengths, notes = selection.mask, selection.lengths, selection.source.notes
        else:
            mask, lengths, notes = whole.mask_of(kept), None, {}
            for name, note in kept.notes.items():
                own = note[kept.positions >= 0].float()
                notes[name] = (whole.positions * torch.nan).masked_scatter(mask, own)
        left_behind = mask.shape[1] - whole.seen + whole._inputs.rule.oldest_visible(whole.seen)
        count, keep_masks = len(mask) // len(whole._inputs.rows), []
        for first in range(0, len(mask), count):
            place = heads, _ = slice(first, first + count), slice(left_behind, None)
            own_notes = {name: x[place].to(torch.float32, copy=True) for name, x in notes.items()}
            own_lengths = None if lengths is None or left_behind else lengths[heads]
            keep_masks.append(cls(mask[place].contiguous(), own_notes, own_lengths))
        return keep_masks

    @property
    def lengths(self) -> tuple[int, ...]:
        _read_lengths([self])
        return tuple(self.known_lengths or ())

    @property
    def keeps_all(self) -> bool:
        return sum(self.lengths) == self.keep_mask.numel()

    def of(self, whole: Layers, layers: tuple[int, ...]) -> Slab:
        [segment] = whole.stacked(layers)
        noted = segment.with_notes({name: x.flatten() for name, x in self.notes.items()})
        if self.keeps_all and any(slab.segment is segment for slab in whole.slabs):
            return Slab(layers, noted)  # a part of a slab would keep all the rest alive
        return Slab(layers, noted.select(self.keep_mask.flatten(), self.lengths))

    def as_view(self, whole: LayerView) -> LayerView:
        noted = replace(whole, notes={name: note.clone() for name, note in self.notes.items()})
        return noted if self.keeps_all else noted._selected(self.keep_mask, self.lengths)


def _read_lengths(masks: Iterable[KeepMask | KeptEntries]) -> None:
    """Have the host learn the lengths that it does not know, in one wait for the device."""
    unknown = {x: x.keep_mask for x in masks if x.known_lengths is None and x.keep_mask is not None}
    if not unknown:
        return
    device = next(iter(unknown.values())).device
    counts, done = torch.cat([mask.sum(1).to(device) for mask in unknown.values()]).tolist(), 0
    for holder, mask in unknown.items():
        holder.known_lengths = counts[done : (done := done + len(mask))]


@dataclass(eq=False)
class PressResult:
    press: Press | None  # None keeps everything
    press_rope_offset: int
    # By the layers that the press saw together.
    stored: dict[tuple[int, ...], list[Slab] | KeepMask] = field(default_factory=dict)
    is_whole: bool = False  # whether the row has so far lost and gained no entry
    edits: Change = UNCHANGED  # to the entries that it kept
    failure: Failure | None = None
    on_finished: Callable[[], None] | None = None  # called once the press's `finish` has run

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self.stored.clear()

    @property
    def keep_masks(self) -> dict[tuple[int, ...], KeepMask]:
        return {layers: x for layers, x in self.stored.items() if isinstance(x, KeepMask)}

    @property
    def keeps_all(self) -> bool:
        """Of a row whose presses share the call."""
        return all(isinstance(x, KeepMask) and x.keeps_all for x in self.stored.values())


def note_edits(
    results: Sequence[PressResult], kept: LayerView, shown: LayerView | None = None
) -> None:
    """After one call of a press, with its result in each row. `shown` is the view that it got."""
    for result, edits in zip(results, _edits_by_row(kept, shown, len(results)), strict=True):
        result.edits |= edits


def _edits_by_row(kept: LayerView, shown: LayerView | None, rows: int) -> list[Change]:
    """What a press that returned `kept` did beside evicting. `shown` is the view that it got."""
    if not kept.is_edited:
        return [UNCHANGED] * rows
    if shown is None or shown.is_edited or kept.keys.shape != shown.keys.shape:
        return [CHANGED] * rows
    differs = (kept.keys != shown.keys).any(2) | (kept.values != shown.values).any(2)
    if kept._bias is not shown._bias:
        differs |= kept.bias != shown.bias
    flags = differs.reshape(rows, -1).any(1)
    return [Change(flags=((flags, row),)) for row in range(rows)]


class Compression:
    """One row in one forward call, with a result for each of its presses."""

    def __init__(
        self,
        row: Row,
        new: int,
        presses: Sequence[Press | None],
        phase: Phase,
        keep_going: bool = False,
    ) -> None:
        """The `row` is as it was `before` the call, which feeds it `new` tokens.

        With `keep_going`, an error in one of several presses is that press's `failure`.
        """
        self.before, self.new, self.seen, self.phase = row, new, row.seen + new, phase
        self.results = [
            PressResult(x, row.press_rope_offset, is_whole=not row.seen) for x in presses
        ]
        self.is_shared = len(presses) > 1
        self.isolates = keep_going and self.is_shared
        self.whole = PressResult(None, row.press_rope_offset)  # only where presses share the call
        self.rules: dict[int, AttentionRule] = {}  # of the layers that have run
        self.past = row.stacks  # what the presses see of the row's earlier entries
        self._left_alone: list[Slab] = []
        self._whole_stack = SegmentStack({})

    @property
    def lookback(self) -> Lookback:
        return self.before.press_state.lookback

    @property
    def facts(self) -> RowFacts:
        """A row with images learns its offset only once the call has begun."""
        row, state, tokens = self.before, self.before.press_state, self.phase.tokens
        roles = self.phase.roles or state.roles
        return RowFacts(id(row), self.seen, row.rope_offset, tokens, state.prompt_length, roles)

    @cached_property
    def storing(self) -> list[PressResult]:
        """The results that have something to store of each layer."""
        if not self.is_shared:
            return self.results
        return [self.whole, *(x for x in self.results if x.press is not None)]

    def leave_encoded_alone(self, windowed: Set[int] = frozenset()) -> None:
        """Keep the slabs that a codec stores out of the press's sight, and as they are.

        Those of `windowed` layers are shown all the same, as the window must drop old entries.
        """
        [stack], shown = self.past, list[Slab]()
        for slab in stack.copied_out().layers.slabs:
            codings = [slab.segment.codings.get(side) for side in SIDES]
            is_encoded = all(x is not None and x.codec is not None for x in codings)
            is_left = is_encoded and windowed.isdisjoint(slab.layers)
            (self._left_alone if is_left else shown).append(slab)
        self.past = (SegmentStack(Layers(shown)),)

    @property
    def reachable(self) -> dict[int, int]:
        """By layer: how many of the row's tokens the next one could see, were none evicted."""
        return {i: self.seen - rule.oldest_visible(self.seen) for i, rule in self.rules.items()}

    @property
    def whole_stack(self) -> SegmentStack:
        """Where presses share the call: all entries of the layers that are done."""
        if len(self._whole_stack.layers.slabs) < len(self.whole.stored):
            self._whole_stack = SegmentStack(Layers(self._slabs(self.whole)))
        return self._whole_stack

    def stacks(self) -> list[SegmentStack | Failure]:
        """For each press. Masks stay masks where copies would be larger than the whole cache."""
        stacks, whole = [x.failure or self.stack_of(x) for x in self.results], self.whole_stack
        sharing = [x for x in stacks if isinstance(x, SegmentStack) and x.layers is whole.layers]
        if sum(stack.entries for stack in sharing) > whole.entries:
            return stacks
        return [x if isinstance(x, Failure) else x.copied_out() for x in stacks]

    def stack_of(self, result: PressResult) -> SegmentStack:
        """What a press has kept of the layers that are done. It may be a mask over the whole."""
        keep_masks = {layers: x for layers, x in result.keep_masks.items() if not x.notes}
        if not self.is_shared or len(keep_masks) < len(result.stored):
            slabs = self._slabs(result)
            if not self._left_alone:
                return SegmentStack(Layers(slabs))
            # An empty slab only stands for layers that have no other.
            covered = {layer for slab in self._left_alone for layer in slab.layers}
            slabs = [x for x in slabs if len(x.segment.keys) or not covered.issuperset(x.layers)]
            return SegmentStack(Layers([*self._left_alone, *slabs]).joined())
        if result.keeps_all:
            return self.whole_stack
        masks, lengths = dict[int, Tensor](), dict[int, tuple[int, ...]]()
        for layers, own_mask in keep_masks.items():
            own, heads = own_mask.lengths, len(own_mask.keep_mask) // len(layers)
            masks |= dict(zip(layers, own_mask.keep_mask.view(len(layers), -1), strict=True))
            lengths |= {i: own[at * heads : (at + 1) * heads] for at, i in enumerate(layers)}
        return SegmentStack(self.whole_stack.layers, masks, lengths)

    def change_by(self, result: PressResult, stack: SegmentStack) -> Change:
        """What a press did in this call, or had evicted before it. `stack` is what it has kept."""
        if result.press is None:
            return UNCHANGED
        whole = sum(stack.slab_of[i].heads * tokens for i, tokens in self.reachable.items())
        # A hook of the press's own may change what the model computes, and leave no trace here.
        if stack.entries != whole or result.press_rope_offset or result.press._has_own_hook:
            return CHANGED
        return result.edits

    def _slabs(self, result: PressResult) -> list[Slab]:
        return [
            slab
            for layers, own in result.stored.items()
            for slab in (
                [own.of(self.whole_stack.layers, layers)] if isinstance(own, KeepMask) else own
            )
        ]


class PressCall(NamedTuple):
    """One call of a press: the rows that it sees together, and its result in each."""

    rows: Sequence[Compression]
    results: Sequence[PressResult]

    def fail(self, error: Exception) -> None:
        """With several rows there is no telling which is at fault, so the scheduler splits them."""
        if isinstance(error, SharedWriteError):  # the other presses have read what it wrote
            raise error
        if len(self.rows) > 1 or not self.rows[0].isolates or self.results[0].press is None:
            raise error
        self.results[0].fail(Failure.of(error))


class _SharedTables:
    """Holds a table once, and so counts it once, that a codec gives to many layers of one row.

    A codebook is such a table. It goes by the numbers, as a codec may make its tensor anew. That
    takes a wait for the device, which codecs whose tables belong to their entries are spared.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, torch.device], Tensor] = {}

    def in_use_by(self, slabs: Sequence[Slab]) -> list[Slab]:
        """The slabs, with the known tables in place of their equals."""
        return [
            Slab(layers, replace(x, codings={k: self._of(own) for k, own in x.codings.items()}))
            for layers, x in slabs
        ]

    def _of(self, coding: Coding) -> Coding:
        codec = coding.codec
        if codec is None or type(codec) in CODECS_BY_HEAD or codec._joins_tables:
            return coding
        # Equal numbers may have different graphs.
        plain = {name: x for name, x in coding.tables.items() if not x.requires_grad}
        tables = dict(coding.tables)
        for (name, table), key in zip(plain.items(), of_tensors([*plain.values()]), strict=True):
            tables[name] = self._known.setdefault((key, table.device), table)
        return replace(coding, tables=tables)


class PressCaller:
    """Calls the presses of one forward call, and stores what they return.

    The host needs two things from the device: whether the checks on a press's work have passed, and
    how many entries each head has kept. Both are put off, and read for many layers at once.
    """

    def __init__(self, parts: ModelParts, backend: str, rows: Sequence[Compression]) -> None:
        self.parts, self.backend, self.rows, self.checks = parts, backend, rows, Checks()
        self.has_gradients, self.bulk_bytes = torch.is_grad_enabled(), cache(bulk_bytes)
        self._checks: list[tuple[Check, PressCall]] = []
        self._unpacked: dict[KeptEntries, Sequence[PressResult]] = {}
        self._unpacked_bytes = 0
        self._flags: dict[tuple[int, str], bool] = {}
        self._own_code: dict[int, list[Press]] = {}
        self._tables: dict[PressResult, _SharedTables] = {}

    def declares(self, press: Press | None, flag: str) -> bool:
        """Keeping everything, as None does, can be done in any way."""
        if press is not None and (id(press), flag) not in self._flags:
            self._flags[id(press), flag] = press._declares(flag)
        return press is None or self._flags[id(press), flag]

    def own_code_in(self, press: Press | None) -> list[Press]:
        if id(press) not in self._own_code:
            self._own_code[id(press)] = own_code_in(press)
        return self._own_code[id(press)]

    def shared_tensors(self, results: Iterable[PressResult]) -> SharedTensors:
        """For what the presses of these results are shown."""
        return SharedTensors(by_content=any(self.own_code_in(x.press) for x in results))

    def check_unwritten(self, call: PressCall, shared: SharedTensors) -> None:
        """After the call's press has run, also if it has failed."""
        press, rows = call.results[0].press, (call.rows[0].facts.key,)
        for faults, message in shared.faults(press, by_content=bool(self.own_code_in(press))):
            if not faults.is_cpu:
                self._checks.append((Check(faults, rows, (0,), message, SharedWriteError), call))
            elif faults:
                raise SharedWriteError(message)

    @contextmanager
    def running(self, call: PressCall, press: Press | None, layer: int) -> Iterator[None]:
        first = call.rows[0]
        serves_others = first.is_shared or len(self.rows) > 1
        try:
            with (
                keeping_no_state(self.own_code_in(press) if serves_others else ()),
                _seeded(None if press is None else first.phase.seed, first.seen, layer),
                naming_the_press(type(press).__name__),
                self.checks.putting_off() as checks,
            ):
                yield
        except Exception as error:
            call.fail(error)
        else:
            self._checks += [(check, call) for check in checks]

    def store(
        self, call: PressCall, kept: LayerView, whole: LayerView | None, layers: tuple[int, ...]
    ) -> None:
        """`whole` is the view of all entries, where the press may be held as a mask over them."""
        source = kept._source
        for result in call.results:
            result.is_whole &= kept is source and kept._is_whole
        if whole is not None and not kept.is_edited:
            for result, own_mask in zip(call.results, KeepMask.by_row(kept, whole), strict=True):
                result.stored[layers] = own_mask
            return
        if source._channels is None and call.rows[0].before.seen and len(layers) == 1:
            _warn_if_widened(call.rows[0], layers[0])
        packing = replace(kept._kept(), layers=layers)  # a press may give one layer another's view
        lengths_are_known = packing.keep_mask is None or packing.known_lengths is not None
        # An edited view may hold the press's own tensors, which it is free to write to again.
        if lengths_are_known or source.keys.is_cpu or packing.is_coded or kept.is_edited:
            self._pack(packing, call.results)
            return
        self._unpacked[packing] = call.results
        self._unpacked_bytes += source.keys.nbytes + source.values.nbytes
        if self._unpacked_bytes > self.bulk_bytes(source.keys.device):
            self.pack()

    def pack(self) -> None:
        """Complete what `store` has begun, with at most one wait."""
        unpacked, self._unpacked, self._unpacked_bytes = self._unpacked, {}, 0
        results = (result for row in self.rows if row.is_shared for result in row.results)
        _read_lengths([*unpacked, *(x for result in results for x in result.keep_masks.values())])
        for packing in list(unpacked):
            self._pack(packing, unpacked.pop(packing))

    def _pack(self, packing: KeptEntries, results: Sequence[PressResult]) -> None:
        with self.outside_inference_mode():
            packed = packing.packed()
        for result, slabs in zip(results, packed, strict=True):
            if result.failure is None:
                if packing.is_coded:
                    slabs = self._tables.setdefault(result, _SharedTables()).in_use_by(slabs)
                result.stored[packing.layers] = slabs

    @contextmanager
    def outside_inference_mode(self) -> Iterator[None]:
        """For what a press may train on in `finish`, as no graph can hold an inference tensor."""
        if not (torch.is_inference_mode_enabled() and self.rows[0].phase.prefills):
            yield
            return
        with torch.inference_mode(False), torch.no_grad():
            yield

    def settle(self) -> None:
        """Read the checks that were put off, and `pack`. A check fails only its own row."""
        calls = [call for _, call in self._checks]
        for number, key, error in CheckOutcomes(self.take_checks()).errors():
            for row, result in zip(*calls[number], strict=True):
                if row.facts.key == key:
                    PressCall([row], [result]).fail(error)
        self.pack()

    def take_checks(self) -> list[Check]:
        """Those that were put off, which are now the caller's to read."""
        checks, self._checks = self._checks, []
        return [check for check, _ in checks]


def _warn_if_widened(row: Compression, layer: int) -> None:
    past = (segment for stack in row.past for segment in stack.layers.get(layer, ()))
    if any(segment.unencoded_channels is not None for segment in past):
        warnings.warn(
            "Keys that a press had narrowed are now stored at full width again, as whole keys "
            "have joined them.",
            stacklevel=1,
        )


@contextmanager
def _seeded(seed: int | None, seen: int, layer: int) -> Iterator[None]:
    """A press's draws then depend on no other row, and torch's generators are left as they were."""
    generators = [] if seed is None else [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(hash((seed, seen, layer)) % 2**63)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
