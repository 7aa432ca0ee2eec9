"""Calling a press, and storing what it returns, with few waits for the device.

The host needs two things from the device: whether the checks on a press's work have passed, and
how many entries each head has kept. Both are put off, and read for many layers at once.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp.cache.coding import Coding
from kvcomp.cache.dense import Kept
from kvcomp.cache.layers import CODECS_BY_HEAD, Slab
from kvcomp.engine.compression import Choice, Compression, PressResult, read_lengths
from kvcomp.engine.isolation import SharedTensors, SharedWriteError, keeping_no_state, own_code_in
from kvcomp.engine.memory import bulk_bytes
from kvcomp.errors import Failure
from kvcomp.keys import of_tensors
from kvcomp.model.latent import naming_the_press
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press
from kvcomp.press.checks import Check, Checks, Verdicts
from kvcomp.press.layer_view import LayerView


class Task(NamedTuple):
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


class SharedTables:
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


class PressCalls:
    """All those of one forward call."""

    def __init__(self, parts: ModelParts, backend: str, rows: Sequence[Compression]) -> None:
        self.parts, self.backend, self.rows, self.checks = parts, backend, rows, Checks()
        self.has_gradients, self.bulk_bytes = torch.is_grad_enabled(), cache(bulk_bytes)
        self._checks: list[tuple[Check, Task]] = []
        self._unpacked: dict[Kept, Sequence[PressResult]] = {}
        self._unpacked_bytes = 0
        self._flags: dict[tuple[int, str], bool] = {}
        self._own_code: dict[int, list[Press]] = {}
        self._tables: dict[PressResult, SharedTables] = {}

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

    def check_unwritten(self, task: Task, shared: SharedTensors) -> None:
        """After the task's press has run, also if it has failed."""
        press, rows = task.results[0].press, (task.rows[0].facts.key,)
        for faults, message in shared.faults(press, by_content=bool(self.own_code_in(press))):
            if not faults.is_cpu:
                self._checks.append((Check(faults, rows, (0,), message, SharedWriteError), task))
            elif faults:
                raise SharedWriteError(message)

    @contextmanager
    def running(self, task: Task, press: Press | None, layer: int) -> Iterator[None]:
        first = task.rows[0]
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
            task.fail(error)
        else:
            self._checks += [(check, task) for check in checks]

    def store(
        self, task: Task, kept: LayerView, whole: LayerView | None, layers: tuple[int, ...]
    ) -> None:
        """`whole` is the view of all entries, where the press may be held as a mask over them."""
        source = kept._source
        for result in task.results:
            result.is_whole &= kept is source and kept._is_whole
        if whole is not None and not kept._edited:
            for result, choice in zip(task.results, Choice.by_row(kept, whole), strict=True):
                result.stored[layers] = choice
            return
        if source._channels is None and task.rows[0].row.seen and len(layers) == 1:
            _warn_if_widened(task.rows[0], layers[0])
        packing = replace(kept._kept(), layers=layers)  # a press may give one layer another's view
        lengths_are_known = packing.keep_mask is None or packing.known_lengths is not None
        # An edited view may hold the press's own tensors, which it is free to write to again.
        if lengths_are_known or source.keys.is_cpu or packing.is_coded or kept._edited:
            self._pack(packing, task.results)
            return
        self._unpacked[packing] = task.results
        self._unpacked_bytes += source.keys.nbytes + source.values.nbytes
        if self._unpacked_bytes > self.bulk_bytes(source.keys.device):
            self.pack()

    def pack(self) -> None:
        """Complete what `store` has begun, with at most one wait."""
        unpacked, self._unpacked, self._unpacked_bytes = self._unpacked, {}, 0
        results = (result for row in self.rows if row.is_shared for result in row.results)
        read_lengths([*unpacked, *(x for result in results for x in result.choices.values())])
        for packing in list(unpacked):
            self._pack(packing, unpacked.pop(packing))

    def _pack(self, packing: Kept, results: Sequence[PressResult]) -> None:
        for result, slabs in zip(results, packing.packed(), strict=True):
            if result.failure is None:
                if packing.is_coded:
                    slabs = self._tables.setdefault(result, SharedTables()).in_use_by(slabs)
                result.stored[packing.layers] = slabs

    def settle(self) -> None:
        """Read the checks that were put off, and `pack`. A check fails only its own row."""
        tasks = [task for _, task in self._checks]
        for number, key, error in self.verdicts().errors():
            for row, result in zip(*tasks[number], strict=True):
                if row.facts.key == key:
                    Task([row], [result]).fail(error)
        self.pack()

    def verdicts(self) -> Verdicts:
        """Of the checks that were put off, which are now the caller's to read."""
        checks, self._checks = self._checks, []
        return Verdicts([check for check, _ in checks])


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
