"""Attention for some rows of one forward call, of which any may select what they read.

For each group of `lanes.py`, a layer extends the index, asks the press, and starts the kernel, with
the same operations for any number of rows. Nothing here waits for the device.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp.attention import selected
from kvcomp.attention.backend import attend, selected_kernel
from kvcomp.attention.inputs import AttentionInput, Layout, tile_elements
from kvcomp.attention.plan import AttentionPlan
from kvcomp.attention.selected import SelectedInput
from kvcomp.cache.gradients import refusing_backward
from kvcomp.cache.transfer import upload
from kvcomp.engine.selection.lanes import Group, Lane, Shelf
from kvcomp.engine.selection.reads import in_16_bit_bytes
from kvcomp.model.parts import ModelParts
from kvcomp.press.layer_inputs import Check
from kvcomp.press.query_view import QuerySource, QueryView, Selection, Sizes, in_pages
from kvcomp.press.selector import Pages, checked_tensors


class Run(NamedTuple):
    """Neighbouring lanes of one group, which one call of the press serves."""

    group: Group
    lanes: slice
    rows: Tensor  # for each lane, its row among those that attend, or -1 if it is idle
    keys: tuple[int, ...]  # for each lane, the key of that row, or -1
    is_all: bool = False  # whether those are all the rows, in their order


def runs_of(lanes: Sequence[Lane | None], has_gaps: bool, device: torch.device) -> list[Run]:
    """`lanes` has each row's. If a run `has_gaps`, it also covers the idle lanes in between."""
    by_group: dict[Group, dict[int, int]] = {}
    for row, lane in enumerate(lanes):
        if lane is not None:
            by_group.setdefault(lane.group, {})[lane.number] = row
    runs = []
    for group, rows in by_group.items():
        numbered = enumerate(sorted(rows))
        for _, run in groupby(numbered, key=lambda x: has_gaps or x[1] - x[0]):
            own = [number for _, number in run]
            order = [rows.get(number, -1) for number in range(own[0], own[-1] + 1)]
            is_all = order == list(range(len(lanes)))
            keys = tuple(x.key if row >= 0 and (x := lanes[row]) else -1 for row in order)
            runs.append(Run(group, slice(own[0], own[-1] + 1), upload(order, device), keys, is_all))
    return runs


class RecordedRuns:
    """For a CUDA graph: a run over all lanes of each group, which is pointed at other rows."""

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self.groups = list(groups)
        self._versions, self._device = {x: x.version for x in self.groups}, device
        counts = [x.lane_room for x in self.groups]
        self._rows = torch.empty(sum(counts), dtype=torch.long, device=device)
        pairs = zip(self.groups, self._rows.split(counts) if counts else (), strict=True)
        self.runs = [Run(group, slice(0, len(rows)), rows, ()) for group, rows in pairs]
        self.keys: list[list[int]] = []  # for each run, as in `Run`

    @property
    def is_outdated(self) -> bool:
        """Whether a group has other buffers by now, or has been dropped."""
        return any(x.version != own or x.is_dropped for x, own in self._versions.items())

    def serves(self, lanes: Sequence[Lane]) -> bool:
        counts = {run.group: run.lanes.stop for run in self.runs}
        return all(lane.number < counts.get(lane.group, 0) for lane in lanes)

    def point_at(self, slots: Mapping[Lane, int]) -> None:
        if not self.runs:
            return
        by_lane = {(lane.group, lane.number): (slot, lane.key) for lane, slot in slots.items()}
        found = [
            [by_lane.get((run.group, number), (-1, -1)) for number in range(run.lanes.stop)]
            for run in self.runs
        ]
        self.keys = [[key for _, key in own] for own in found]
        self._rows.copy_(upload([slot for own in found for slot, _ in own], self._device))


def dense_plans(
    plan: AttentionPlan, lanes: Mapping[int, Lane], groups: Sequence[Group], layers: Iterable[int]
) -> dict[tuple[int, ...], AttentionPlan | None]:
    """By the layers that it serves: a plan of the rows that read everything, or None if none do."""
    if not groups:
        return {tuple(layers): plan}
    alike: dict[tuple[Group, ...], list[int]] = {}
    for layer in layers:
        alike.setdefault(tuple(x for x in groups if layer in x.shelf_of), []).append(layer)
    plans = {}
    for selecting, own in alike.items():
        rows = frozenset(row for row, lane in lanes.items() if lane.group in selecting)
        plans[tuple(own)] = plan.prepared(_without, rows) if rows else plan
    return plans


def _without(plan: AttentionPlan, rows: frozenset[int]) -> AttentionPlan | None:
    stacks = [() if row in rows else own for row, own in enumerate(plan.stacks)]
    return AttentionPlan(stacks) if any(stacks) else None


class Selecting:
    """It attends in place of `attend`, for rows that it takes as one `[rows, tokens]` tensor."""

    def __init__(
        self,
        parts: ModelParts,
        backend: str,
        runs: Sequence[Run],
        plans: Mapping[tuple[int, ...], AttentionPlan | None],
    ) -> None:
        self._backend, self.runs = backend, [_RunCall(parts, backend, run) for run in runs]
        self._plans = {layer: plan for layers, plan in plans.items() for layer in layers}

    @classmethod
    def of(
        cls,
        parts: ModelParts,
        backend: str,
        lanes: Sequence[Lane | None],
        plan: AttentionPlan,
        tokens: int,
    ) -> "Selecting":
        """For rows that have these lanes, and feed at most so many tokens."""
        runs = runs_of(lanes, tokens == 1, parts.input_device)
        groups = list(dict.fromkeys(run.group for run in runs))
        by_row = {row: lane for row, lane in enumerate(lanes) if lane is not None}
        return cls(parts, backend, runs, dense_plans(plan, by_row, groups, parts.layers))

    def attend(self, inputs: AttentionInput) -> Tensor:
        """`[B, H, G, Q, D]`."""
        output, plan = None, self._plans[inputs.layer]
        if plan is not None:
            output = attend(replace(inputs, plan=plan), self._backend)
        for run in self.runs:
            if inputs.layer in run.group.shelf_of:
                output = run.attend(inputs, output)
        assert output is not None
        return output

    def finish(self) -> list["RunOutcome"]:
        """After the last layer."""
        return [run.outcome() for run in self.runs]


class RunOutcome(NamedTuple):
    """What a call leaves on the device. A CUDA graph fills the same tensors at each replay."""

    keys: Sequence[int]  # as in `Run`
    faults: list[tuple[str, tuple[int, ...], Tensor]]  # a message, its layers, and [lanes * layers]
    bytes_read: Tensor | None  # [lanes, Q]
    used_reference: bool

    def checks(self) -> Iterator[Check]:
        for message, layers, faults in self.faults:
            yield Check(faults, tuple(self.keys), layers, message, ValueError)


class _Tails(NamedTuple):
    """Where a run's queries stand in their tails."""

    rows: Tensor  # [lanes]; any row for an idle lane
    columns: Tensor  # [lanes, T], as in `SelectedInput`
    ranks: Tensor  # [lanes, 1, Q]: the entries of the tail up to the query's own
    is_real: Tensor  # [lanes, 1, Q]
    lane_of_row: Tensor  # [B]; any lane for a row that is not in the run
    has_lane: Tensor  # [B, 1, 1, 1, 1]

    @classmethod
    def of(cls, rows: Tensor, layout: Layout) -> "_Tails":
        rows = rows.to(layout.tail_positions.device)
        owns = rows == torch.arange(len(layout.tail_positions), device=rows.device)[:, None]
        is_idle, rows = rows < 0, rows.clamp(min=0)
        held, asking = layout.tail_positions[rows], layout.query_positions[rows][:, None]
        first = held.masked_fill(held < 0, 2**40).amin(1)[:, None, None]
        return cls(
            rows,
            (held < 0).byte().argsort(dim=1, stable=True),
            asking - first + 1,
            (asking >= 0) & ~is_idle[:, None, None],
            owns.byte().argmax(1),
            owns.any(1).view(-1, 1, 1, 1, 1),
        )


class _RunCall:
    def __init__(self, parts: ModelParts, backend: str, run: Run) -> None:
        self._parts, self._backend, self._run, self.group = parts, backend, run, run.group
        self._name = type(run.group.press).__name__
        self._faults: dict[str, list[tuple[int, Tensor]]] = {}
        self._bytes_read: list[Tensor] = []
        self._seen: dict[Shelf, Tensor] = {}
        self._tails: dict[torch.device, _Tails] = {}
        self._used_reference = False

    def attend(self, inputs: AttentionInput, others: Tensor | None) -> Tensor:
        """The output of all rows. Those that are not in this run have theirs from `others`."""
        run, shelf = self._run, self.group.shelf_of[inputs.layer]
        at, device = shelf.layers.index(inputs.layer), inputs.queries.device
        if device not in self._tails:
            self._tails[device] = _Tails.of(run.rows, inputs.layout)
        tails = self._tails[device]
        if shelf not in self._seen:
            counts = shelf.buffers["counts"][:, run.lanes, :, None]
            self._seen[shelf] = (counts + tails.ranks).where(tails.is_real, 0)
        seen = self._seen[shelf][at]
        queries = inputs.queries if run.is_all else inputs.queries.index_select(0, tails.rows)
        whole = SelectedInput(
            queries, inputs.rule, shelf.stored(at, run.lanes), inputs.tail_keys, inputs.tail_values,
            tails.rows, tails.columns, seen, seen, seen, self.group.page_size,
        )  # fmt: skip
        # A press may hold a score for each entry, so many queries go a few at a time.
        per_token = queries.shape[:3].numel() * self.group.entry_room
        size, outputs, sizes = max(1, tile_elements(queries) // per_token), [], []
        for start in range(0, queries.shape[3], size):
            tile, own = slice(start, start + size), whole
            if size < queries.shape[3]:
                own_seen = seen[:, :, tile]
                own = replace(whole, queries=queries[:, :, :, tile], seen=own_seen, recent=own_seen)
            with torch.no_grad():
                step = self._view(own, shelf, at)
                selection = self.group.press.select(step)
                chosen = step._checked(selection)
                self._note_faults(step, tails.is_real[:, :, None, tile])
                if self.group.counts_reads:
                    sizes.append(self._bytes_of(step, selection, chosen, shelf, at))
            outputs.append(self._kernel(chosen).attend(chosen))
            if chosen.products is not None and outputs[-1].requires_grad:
                reason = f"{self._name} gives attention logits of its own, which have no gradient."
                outputs[-1] = refusing_backward(outputs[-1], outputs[-1:], reason)
        if sizes:
            self._bytes_read.append(torch.cat(sizes, dim=1).to(run.rows.device))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=3)
        if run.is_all:
            return output
        output = output.index_select(0, tails.lane_of_row)
        return output if others is None else output.where(tails.has_lane, others)

    def _kernel(self, inputs: SelectedInput) -> ModuleType:
        kernel = selected_kernel(inputs, self._backend)
        self._used_reference |= kernel is selected
        return kernel

    def _view(self, inputs: SelectedInput, shelf: Shelf, at: int) -> QueryView:
        """With the pages that these queries finish added to the index."""
        group, lanes, layer = self.group, self._run.lanes, shelf.layers[at]
        index, tables = shelf.named("lines", at, lanes), shelf.named("tables", at, lanes)
        own_lines: Mapping[str, Tensor] = {}
        if index:
            own_lines = self._extend(
                index, tables, inputs, shelf.buffers["open_keys"][at, lanes], layer
            )
        budgets, shares = (shelf.buffers[x][at, lanes, None, None] for x in ("budget", "share"))
        source = QuerySource(
            self._name,
            inputs,
            lambda asked: self._kernel(asked).logits(asked),
            partial(shelf.coded, at, lanes),
            own_lines,
            Sizes(budgets, shares, group.most),
            shelf.buffers["seed"][at, lanes],
            self._parts.layers[layer].rope,
        )
        return QueryView(layer, group.page_size, index, tables, source)

    def _extend(
        self,
        index: Mapping[str, Tensor],
        tables: Mapping[str, Tensor],
        inputs: SelectedInput,
        open_keys: Tensor,
        layer: int,
    ) -> Mapping[str, Tensor]:
        """Returns the lines `[B, H, Q, ...]` of each query's own page so far."""
        size, seen, device = self.group.page_size, inputs.seen, inputs.seen.device
        own = (seen - 1).clamp_(min=0)
        page, lanes = own // size, torch.arange(len(seen), device=device).view(-1, 1, 1, 1)
        heads = torch.arange(seen.shape[1], device=device).view(-1, 1, 1)
        numbers = (page[..., None] * size + torch.arange(size, device=device)).minimum(
            own[..., None]
        )
        in_tail = numbers - inputs.stored.counts[..., None, None]
        columns = inputs.tail_columns[lanes, in_tail.clamp(min=0)]
        keys = inputs.tail_keys[inputs.tail_rows.view_as(lanes), heads, columns]
        if size > 1:
            stored = open_keys[lanes, heads, in_tail.clamp(1 - size, -1)]
            keys = keys.where((in_tail >= 0)[..., None], stored)
        found = self.group.press.index(Pages(layer, keys, tables))
        lines = checked_tensors(found, f"{self._name}.index", layer, tuple(seen.shape))
        page = page.where(seen == (page + 1) * size, -1)  # no entry ever reaches the last page
        for name, buffer in index.items():
            buffer[lanes[..., 0], heads[..., 0], page] = lines[name].to(buffer.dtype)
        return lines

    def _note_faults(self, step: QueryView, is_real: Tensor) -> None:
        for what, faults in step._faults:
            by_lane = (faults & is_real).flatten(1).any(1)
            self._faults.setdefault(what, []).append((step.layer, by_lane))

    def _bytes_of(
        self, step: QueryView, selection: Selection, chosen: SelectedInput, shelf: Shelf, at: int
    ) -> Tensor:
        """`[lanes, Q]`. Query heads that choose apart are charged their union."""
        lanes, stored, seen = self._run.lanes, chosen.stored, chosen.seen
        is_recent = chosen.is_recent()
        values = in_pages(chosen, by_group=True) | is_recent
        keys = values if chosen.products is None else is_recent
        for mask in step._keys_read:
            keys = keys | (step.visible if mask is None else mask.any(2, True) & step.visible)
        numbers = torch.arange(stored.places.shape[2], device=seen.device)
        is_stored, total = numbers < stored.counts[..., None], 0
        tails = chosen.tail_keys, chosen.tail_values
        for side, (mask, tail) in enumerate(zip((keys, values), tails, strict=True)):
            sizes = shelf.buffers["entry_bytes"][at, lanes, ..., side]
            sizes = sizes.where(is_stored, 2 * tail.shape[3])
            total += (mask[:, :, 0] * sizes[:, :, None]).sum((1, 3))
        if selection.index_bytes is not None:
            return total + torch.broadcast_to(selection.index_bytes, seen.shape).sum(1)
        line = sum(in_16_bit_bytes(x[0, 0, 0]) for x in step.index.values())
        pages = (seen + (step.page_size - 1)) // step.page_size
        return total + line * pages.sum(1) + shelf.buffers["table_bytes"][at, lanes, None]

    def outcome(self) -> RunOutcome:
        faults, device = [], self._run.rows.device
        for what, found in self._faults.items():
            by_layer = torch.stack([x.to(device) for _, x in found], dim=1).flatten().long()
            layers = tuple(layer for layer, _ in found)
            faults.append((f"{self._name}.select, in layer {{layer}}, {what}", layers, by_layer))
        sizes = torch.stack(self._bytes_read).double().sum(0) if self._bytes_read else None
        return RunOutcome(self._run.keys, faults, sizes, self._used_reference)
