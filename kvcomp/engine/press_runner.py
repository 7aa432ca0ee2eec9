"""Running the presses of a forward call on the layers that have attended.

Within a call nothing depends on when a press runs. So for presses that run `in_bulk`, layers are
held back until they take `held_back_bytes`, or the call ends. Layers that are alike, of rows that
are alike, are then stacked as if they were more heads. For any other press the same code runs at
once, on one layer of one row.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from kvcomp.attention.inputs import AttentionRule
from kvcomp.cache.layers import StorageForm
from kvcomp.cache.segment import Segment, concatenated, position_type
from kvcomp.engine.compression import Compression, PressCall, PressCaller, PressResult, note_edits
from kvcomp.engine.finishing import finish_rows
from kvcomp.engine.isolation import SharedTensors
from kvcomp.engine.layer_views import (
    AttendedLayer,
    Place,
    attended_view,
    stacked_rule,
    with_earlier_queries_moved,
)
from kvcomp.engine.memory import held_back_bytes
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press
from kvcomp.press.gradients import with_gradients_if_possible
from kvcomp.press.layer_inputs import Check, LayerInputs, Memo, RecentTokens
from kvcomp.press.layer_view import LayerView

_MOST_HEADS = 2**15  # in a view: a GPU launch has a program for each, along an axis of 65,535
Item = TypeVar("Item")
ResultsByRow = dict[Compression, list[PressResult]]


class PressRunner:
    def __init__(
        self, parts: ModelParts, backend: str, places: Mapping[Compression, Place]
    ) -> None:
        """Give `add_layer` each layer of the call once it has attended, and then call `finish`."""
        self._parts, self._places = parts, places
        self._caller = PressCaller(parts, backend, list(places))
        self._rules: dict[int, AttentionRule] = {}
        self._held: list[AttendedLayer] = []
        self._held_bytes, self._most_held = 0, cache(partial(held_back_bytes, rows=len(places)))
        self._in_bulk: ResultsByRow = {}
        self._singly: ResultsByRow = {}
        self._cascading: ResultsByRow = {}
        presses = {id(x.press): x.press for row in places for x in row.results if x.press}
        self._protected = cache(
            lambda key: [x._protected_roles for x in presses[key].walk() if x._protected_roles]
        )
        cascades = cache(lambda key: key in presses and presses[key].having("cascades"))
        for row in places:
            row.rules, press = self._rules, row.results[0].press
            skips = press and row.past and self._caller.declares(press, "skips_encoded")
            if skips and parts.window is None:  # a window would have to drop some of them
                row.leave_encoded_alone()
            if row.phase.prefills and (own := [x for x in row.results if cascades(id(x.press))]):
                self._cascading[row] = own
            for result in row.storing:
                in_bulk = row not in self._cascading and self._caller.declares(
                    result.press, "in_bulk"
                )
                (self._in_bulk if in_bulk else self._singly).setdefault(row, []).append(result)

    def add_layer(self, layer: AttendedLayer) -> None:
        again = layer.index in self._rules  # a `forward_hook` runs a second press on the layer
        self._rules[layer.index] = layer.rule
        can_stack = _can_stack(layer)
        for row in self._singly if can_stack else self._places:
            self._press([layer], {row: self._singly[row] if can_stack else row.storing}, again)
        if can_stack and self._in_bulk:
            self._held.append(layer)
            self._held_bytes += layer.nbytes
            if self._held_bytes + layer.nbytes > self._most_held(layer.new.queries.device):
                self._press_held()
        if self._cascading and len(self._rules) < len(self._parts.layers):
            self._caller.pack()
            finish_rows(self._caller, self._cascading, {})

    def catch_up(self) -> bool:
        """Store all that the presses have returned, and say whether no layer is held back."""
        if not self._held:
            self._caller.pack()
        return not self._held

    def finish(self, states: Mapping[Compression, RecurrentStates]) -> None:
        """After the call. The states are the rows' own, for a press that replays the context."""
        self._finish(states)
        self._caller.settle()

    def finish_step(self) -> list[Check]:
        """As `finish`, but the last checks are left to be read with the step's tokens."""
        self._finish({})
        self._caller.pack()
        return self._caller.take_checks()

    def _finish(self, states: Mapping[Compression, RecurrentStates]) -> None:
        self._press_held()
        finishing: ResultsByRow = {}
        for row in self._places:
            flag = "has_finish" if row.phase.prefills else "has_finish_decoding"
            if own := [x for x in row.results if x.press and getattr(x.press, flag)]:
                finishing[row] = own
        if finishing:
            self._caller.settle()
            finish_rows(self._caller, finishing, states)

    # Which layers and rows are stacked.

    def _press_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if not held:
            return
        kinds = {layer: self._kind(layer) for layer in held}
        alike: dict[
            tuple[Hashable, tuple[tuple[StorageForm | None, ...], ...]], list[Compression]
        ] = {}
        for row in self._in_bulk:
            forms = tuple(tuple(x.forms.get(layer.index) for layer in held) for x in row.past)
            alike.setdefault((self._row_key(row), forms), []).append(row)
        for (_, forms), rows in alike.items():
            runs: dict[tuple[Hashable, tuple[StorageForm, ...]], list[AttendedLayer]] = {}
            for layer, *own in zip(held, *forms, strict=True):
                runs.setdefault((kinds[layer], tuple(filter(None, own))), []).append(layer)
            for (_, past), layers in runs.items():
                most = self._most_members(layers[0], rows[0], past)
                for some_layers in _batches(layers, most):
                    for some_rows in _batches(rows, most // len(some_layers)):
                        self._press(some_layers, {row: self._in_bulk[row] for row in some_rows})

    def _kind(self, layer: AttendedLayer) -> Hashable:
        rule, sides = layer.rule, layer.entries or layer.tails or ()
        shapes = ((x.shape[1], x.shape[-1], x.dtype, x.device) for x in sides)
        settings = rule.scale, rule.group, rule.window, rule.softcap, rule.chunked
        return self._parts.layers[layer.index].kind, settings, rule.sinks is None, *shapes

    def _row_key(self, row: Compression) -> Hashable:
        """Rows can be stacked if this is equal for them, and their pasts are stored alike."""
        presses, place = [x.press for x in self._in_bulk[row]], self._places[row]
        any_length = (
            self._parts.window is None
            and not row.phase.prefills
            and all(self._caller.declares(press, "takes_any_length") for press in presses)
        )
        roles = row.facts.roles
        protected = (x for press in presses if press for x in self._protected(id(press)))
        return (
            tuple(roles.are_known and roles.sections(x, 0, row.seen) for x in protected),
            tuple((id(x.press), x.failure is None) for x in self._in_bulk[row]),
            position_type(row.seen) if any_length else (row.seen, row.before.rope_offset),
            (row.is_shared, row.phase.prefills, row.phase.ends_turn),
            (row.new, place.tail_length, place.slot is None),
            tuple(len(tokens) for _, tokens in row.lookback.ranges),
        )

    def _most_members(
        self, layer: AttendedLayer, row: Compression, past: Sequence[StorageForm]
    ) -> int:
        """How many such layers, of one row or of several, one view may hold."""
        if not all(form.can_stack for form in past):
            return 1
        queries, sides = layer.new.queries, layer.entries or layer.tails or ()
        entries = sum(form.longest for form in past) + self._places[row].tail_length
        size = entries * sum(x.shape[1] * x.shape[-1] * x.itemsize for x in sides)
        size += (row.new + row.lookback.tokens) * queries.shape[1:].numel() * queries.itemsize
        # However few the entries, a press may make a float32 matrix for each query head.
        size = max(size, 4 * queries.shape[1:].numel() * queries.shape[-1])
        fitting = self._caller.bulk_bytes(queries.device) // size
        return max(1, min(fitting, _MOST_HEADS // queries.shape[1]))

    # One view, and all the presses that look at it.

    def _press(
        self, layers: Sequence[AttendedLayer], by_row: ResultsByRow, again: bool = False
    ) -> None:
        rows, asked = list(by_row), layers[0].presses
        view, is_shared = self._view(layers, rows, again), rows[0].is_shared
        shared = self._caller.shared_tensors(by_row[rows[0]] if is_shared else ())
        if is_shared:
            recent = _watching(shared.watch_entries(view), shared)
            view = replace(view, _inputs=replace(view._inputs, known_recent=recent, memo=Memo()))
        for results in zip(*by_row.values(), strict=True):
            press, call = results[0].press, PressCall(rows, results)
            if press is not None and asked is not None:
                [press] = asked
            if results[0].failure is None:
                with self._caller.running(call, press, view.index):
                    kept = view if press is None else _pressed(press, view, rows[0])
                    if press is not None:
                        note_edits(results, kept, view)
                    whole = view if is_shared and press is not None else None
                    self._caller.store(call, kept, whole, view._inputs.layers)
                self._caller.check_unwritten(call, shared)

    def _view(
        self, layers: Sequence[AttendedLayer], rows: list[Compression], again: bool
    ) -> LayerView:
        first, indices = rows[0], tuple(layer.index for layer in layers)
        inputs = LayerInputs(
            self._parts,
            self._caller.backend,
            indices,
            tuple(row.facts for row in rows),
            stacked_rule([layer.rule for layer in layers], len(rows)),
            first.new,
            ends_turn=first.phase.ends_turn,
            checks=self._caller.checks,
        )
        places, lookbacks = [self._places[x] for x in rows], [x.lookback for x in rows]
        past: list[Segment] = []
        if again:  # the first press's result has taken the place of the past and the tail
            self._caller.pack()
            past += first.stack_of(first.results[0]).segments(indices[0])
        else:
            for stacks in zip(*(row.past for row in rows), strict=True):
                if indices[0] in stacks[0].slab_of:
                    past += concatenated([stack.stacked(indices) for stack in stacks])
        is_whole = not (again or any(row.before.seen for row in rows))
        view = attended_view(inputs, past, layers, places, lookbacks, is_whole, with_tail=not again)
        press = first.results[0].press
        if first.before.press_rope_offset and press is not None and press.has_finish_decoding:
            return with_earlier_queries_moved(view)
        return view


def _can_stack(layer: AttendedLayer) -> bool:
    """Not with what belongs to one layer or one row: a hook's choice, a mask, latents' matrices."""
    return layer.presses is None and layer.future_mask is None and layer.rule.latent is None


def _pressed(press: Press, view: LayerView, row: Compression) -> LayerView:
    method = press.compress if row.phase.prefills else press.while_decoding
    kept = with_gradients_if_possible(
        press, lambda: method(replace(view, notes=dict(view.notes))), lambda x: ([view], [x])
    )
    if not isinstance(kept, LayerView) or len(kept._source.keys) != len(view.keys):
        raise TypeError(
            f"{type(press).__name__}.{method.__name__}, in layer {view.index}, must give a "
            f"LayerView of all heads, such as layer.keep(mask); got {type(kept).__name__}."
        )
    kept._source._check_notes()
    return kept


def _watching(view: LayerView, shared: SharedTensors) -> RecentTokens:
    """The view's recent tokens, whose tensors are watched once a press has them gathered."""
    recent = view._inputs.recent
    return RecentTokens(
        recent.count,
        lambda: shared.watch("queries", view.index, recent.queries()),
        lambda: shared.watch("hidden_states", view.index, recent.hidden_states()),
    )


def _batches(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
