"""Running `finish` or `finish_decoding`, in which a press sees all layers of one row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from kvcomp.cache.gradients import gradients_on
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.row_table import Row
from kvcomp.engine.attended import stacked_rule, view_of
from kvcomp.engine.compression import Choice, Compression, PressResult, note_edits
from kvcomp.engine.memory import usable_bytes
from kvcomp.engine.press_call import PressCalls, Task
from kvcomp.engine.replay import PlannedReplay, ReplayLog, replay, shared_calls
from kvcomp.errors import UnsupportedError
from kvcomp.model.caches import RecurrentStates
from kvcomp.press.context_view import ContextView, Observer
from kvcomp.press.gradients import with_gradients_if_possible
from kvcomp.press.layer_inputs import LayerInputs
from kvcomp.press.layer_view import LayerView
from kvcomp.press.memo import Memo

_LOG_SHARE = 0.25  # of the memory that is free for caches


def finish_rows(
    calls: PressCalls,
    results: Mapping[Compression, Sequence[PressResult]],
    states: Mapping[Compression, RecurrentStates],
) -> None:
    """The replays that the presses plan are run first, for as many rows at a time as fit."""
    rows = (_Finishing(calls, row, own, states.get(row, {})) for row, own in results.items())
    for row in shared_calls(calls.parts, calls.backend, ((x, x.planned_replays()) for x in rows)):
        row.run()


class _Finishing:
    def __init__(
        self,
        calls: PressCalls,
        row: Compression,
        results: Sequence[PressResult],
        states: RecurrentStates,
    ) -> None:
        self._calls, self._row, self._results, self._states = calls, row, results, states
        self._is_complete = len(row.rules) == len(calls.parts.layers)
        # Presses that merely score share their scores. One that fits needs each replay anew.
        edits = len(results) > 1 and any(x.press and x.press.having("edits") for x in results)
        self._log = ReplayLog(int(_LOG_SHARE * usable_bytes(calls.parts)) if edits else 0)

    def planned_replays(self) -> list[PlannedReplay]:
        planned: dict[tuple[int, ...], PlannedReplay] = {}
        if not self._row.phase.prefills:
            return []
        whole = cache(self._whole_view)
        for result in self._results:
            press = result.press
            if press and self._sees_the_row(result) and self._calls.declares(press, "in_bulk"):
                with self._calls.running(Task([self._row], [result]), press, -1):
                    for ids in press._planned_replays(self._context(result, whole)):
                        own = PlannedReplay(self._replayed_row(result), ids, self._log)
                        planned.setdefault(tuple(ids.tolist()), own)
        return list(planned.values())

    def run(self) -> None:
        row, memo, shared = self._row, Memo(), self._calls.shared_tensors(self._results)
        whole = cache(lambda layers: shared.watch_entries(self._whole_view(layers)))
        for result in self._results:
            if result.failure is None:
                with self._calls.running(task := Task([row], [result]), result.press, -1):
                    shares = row.is_shared and self._sees_the_row(result)
                    self._finish(result, whole, memo if shares else None)
                self._calls.check_unwritten(task, shared)
        self._log.clear()

    def _sees_the_row(self, result: PressResult) -> bool:
        """Replays depend on the cache, so among several presses only those that keep all share."""
        return result.failure is None and (not self._row.is_shared or result.keeps_all)

    def _finish(
        self, result: PressResult, whole: Callable[[tuple[int, ...]], LayerView], memo: Memo | None
    ) -> None:
        press, row = result.press, self._row
        assert press is not None
        method = press.finish if row.phase.prefills else press.finish_decoding

        def finished() -> ContextView:
            method(context := self._context(result, whole, memo))
            return context

        def views(context: ContextView) -> tuple[list[LayerView], list[Any]]:
            given = [layer for layer, _ in context._as_given.values()]
            return given, list(vars(context).get("layers", {}).values())

        context = with_gradients_if_possible(press, finished, views)
        if context._next_position_id is not None:
            following = row.seen + row.row.model_rope_offset
            result.press_rope_offset = context._next_position_id - following
        if "layers" not in vars(context):  # the press never looked at them
            return
        result.stored = dict(_of_one_form(result))
        for layers in list(result.stored):
            kept = context.layers.pop(layers[0], None)  # so that each is freed in turn
            if not isinstance(kept, LayerView):
                raise TypeError(
                    f"{type(press).__name__}.{method.__name__} must leave a LayerView in "
                    f"context.layers[{layers[0]}]; got {type(kept).__name__}."
                )
            kept._source._check_notes()
            chosen_of = whole(layers) if isinstance(result.stored[layers], Choice) else None
            note_edits([result], kept, chosen_of)
            self._calls.store(Task([row], [result]), kept, chosen_of, layers)

    def _context(
        self,
        result: PressResult,
        whole: Callable[[tuple[int, ...]], LayerView],
        memo: Memo | None = None,
    ) -> ContextView:
        calls, row = self._calls, self._row
        stored = dict(_of_one_form(result))

        def view(layers: tuple[int, ...]) -> LayerView:
            if isinstance(own := stored.pop(layers), Choice):
                return own.as_view(whole(layers))
            segments = Layers(own).stacked(layers)
            return view_of(self._inputs(layers), segments, is_whole=result.is_whole)

        def run_replay(inputs: Tensor, observe: Observer, objective: Any) -> dict[int, Tensor]:
            if not row.phase.prefills:
                raise UnsupportedError(
                    "A context can be replayed in a prefill, not while decoding."
                )
            if not self._is_complete:
                raise UnsupportedError("A replay needs every layer. Wait until `context.complete`.")
            log = self._log if self._sees_the_row(result) else ReplayLog(0)
            return replay(
                [self._inputs(layers) for layers in groups], self._replayed_row(result),
                result.is_whole, inputs, observe, objective, log,
            )  # fmt: skip

        @gradients_on(calls.has_gradients)  # also for a press that has turned them off
        def views() -> dict[int, LayerView]:
            return {layers[0]: view(layers) for layers in groups}

        groups = sorted(stored)
        return ContextView(
            calls.parts,
            groups,
            row.phase.tokens,
            row.phase.template,
            views,
            run_replay,
            calls.checks,
            memo,
            was_moved=row.row.press_rope_offset != 0,
        )

    def _inputs(self, layers: tuple[int, ...]) -> LayerInputs:
        calls, row = self._calls, self._row
        return LayerInputs(
            calls.parts,
            calls.backend,
            layers,
            (row.facts,),
            stacked_rule([row.rules[layer] for layer in layers], rows=1),
            row.new,
            ends_turn=row.phase.ends_turn,
            checks=calls.checks,
            has_gradients=calls.has_gradients,
        )

    def _whole_view(self, layers: tuple[int, ...]) -> LayerView:
        segments = self._row.whole_stack.stacked(layers)
        return view_of(self._inputs(layers), segments, is_whole=True)

    def _replayed_row(self, result: PressResult) -> Row:
        before, stack = self._row.row, self._row.stack_of(result).copied_out()
        return Row(
            (stack,),
            self._row.seen,
            before.model_rope_offset,
            before.press_rope_offset,
            self._states,
        )


def _of_one_form(result: PressResult) -> Iterator[tuple[tuple[int, ...], list[Slab] | Choice]]:
    """What a press has stored. Layers that it saw together are parted if they now differ."""
    for layers, own in result.stored.items():
        if isinstance(own, Choice) or _can_stay_together(layers, own):
            yield layers, own
        else:
            yield from (((i,), list(Layers.of({i: x}).slabs)) for i, x in Layers(own).items())


def _can_stay_together(layers: tuple[int, ...], slabs: list[Slab]) -> bool:
    if len(layers) == 1:
        return True
    first, *others = set(Layers(slabs).forms.values())
    return not others and (first.can_stack or all(slab.layers == layers for slab in slabs))
