"""Running `finish` or `finish_decoding`, in which a press sees all layers of one row.

In `finish` a press may have the model read more tokens after the context, with
`ContextView.replay`. The short replays that presses have planned run first, those of several rows
in one call, and wait in a log until the presses ask for them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.gradients import gradients_on
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.transfer import upload
from kvcomp.engine.compression import (
    Compression,
    KeepMask,
    PressCall,
    PressCaller,
    PressResult,
    note_edits,
)
from kvcomp.engine.forward import ForwardCall, OnLayer, RowInput, batch_key, places_of
from kvcomp.engine.layer_views import AttendedLayer, Place, attended_view, stacked_rule, view_of
from kvcomp.engine.memory import tokens_of_shared_replays, usable_bytes
from kvcomp.engine.rows import Row, TokenInputs
from kvcomp.errors import UnsupportedError
from kvcomp.model import caches
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.config import position_limit
from kvcomp.model.parts import ModelParts, embedding_format, last_block
from kvcomp.model.tokens import EMBEDDED
from kvcomp.press.context_view import ContextView, Observer
from kvcomp.press.gradients import with_gradients_if_possible
from kvcomp.press.layer_inputs import LayerInputs, Memo, RowFacts
from kvcomp.press.layer_view import LayerView

_LOG_SHARE = 0.25  # of the memory that is free for caches


def finish_rows(
    caller: PressCaller,
    results: Mapping[Compression, Sequence[PressResult]],
    states: Mapping[Compression, RecurrentStates],
) -> None:
    """Run the presses of these results. The `states` are the rows' own, for their replays."""
    waiting: list[_Finishing] = []
    for compression, own in results.items():
        row = _Finishing(caller, compression, own, states.get(compression, {}))
        row.plan_replays()
        if not (row.planned and _fit_one_call(caller.parts, [row])):
            row.run()  # a long replay keeps the device busy by itself
            continue
        if not _fit_one_call(caller.parts, [*waiting, row]):
            _run_waiting(caller, waiting)
        waiting.append(row)
    _run_waiting(caller, waiting)


class _Finishing:
    """The presses of one row."""

    def __init__(
        self,
        caller: PressCaller,
        row: Compression,
        results: Sequence[PressResult],
        states: RecurrentStates,
    ) -> None:
        self._caller, self._row, self._results, self._states = caller, row, results, states
        self.planned: list[RowInput] = []
        # Presses that merely score share their scores. One that fits needs each replay anew.
        edits = len(results) > 1 and any(x.press and x.press.having("edits") for x in results)
        self.log = _ReplayLog(int(_LOG_SHARE * usable_bytes(caller.parts)) if edits else 0)
        self._memo, self._shared = Memo(), caller.shared_tensors(results)
        self._whole_views: dict[tuple[int, ...], LayerView] = {}
        # These are made once for each press, and let go when it has run.
        self._contexts: dict[PressResult, ContextView] = {}
        self._replayed_rows: dict[PressResult, Row] = {}

    def plan_replays(self) -> None:
        """Ask the presses that run in bulk what they will replay."""
        caller, row = self._caller, self._row
        planned: dict[tuple[int, ...], RowInput] = {}
        for result in self._results if row.phase.prefills else ():
            press = result.press
            if not (press and self._sees_the_row(result) and caller.declares(press, "in_bulk")):
                continue
            with caller.running(PressCall([row], [result]), press, -1):
                context = self._contexts[result] = self._context(result)
                for ids in (tuple(x.tolist()) for x in press.planned_replays(context)):
                    if ids not in planned and not _passes_limit(caller.parts, row.seen + len(ids)):
                        planned[ids] = RowInput(self._replayed_row(result), list(ids))
        self.planned = list(planned.values())

    def run(self) -> None:
        self.planned = []
        for result in self._results:
            if result.failure is None:
                call = PressCall([self._row], [result])
                with self._caller.running(call, result.press, -1):
                    self._finish(result)
                self._caller.check_unwritten(call, self._shared)
        for held in (self.log, self._contexts, self._replayed_rows):  # also for a press that failed
            held.clear()

    def _sees_the_row(self, result: PressResult) -> bool:
        """Replays depend on the cache, so among several presses only those that keep all share."""
        return result.failure is None and (not self._row.is_shared or result.keeps_all)

    def _finish(self, result: PressResult) -> None:
        press, row = result.press, self._row
        assert press is not None
        method = press.finish if row.phase.prefills else press.finish_decoding

        def finished() -> ContextView:
            method(context := self._contexts.pop(result, None) or self._context(result))
            return context

        def views(context: ContextView) -> tuple[list[LayerView], list[Any]]:
            given = [layer for layer, _ in context._as_given.values()]
            return given, list(vars(context).get("layers", {}).values())

        context = with_gradients_if_possible(press, finished, views)
        self._replayed_rows.pop(result, None)
        if context._next_position_id is not None:
            following = row.seen + row.before.model_rope_offset
            result.press_rope_offset = context._next_position_id - following
        if "layers" in vars(context):  # if not, the press never looked at them
            self._store(result, context.layers, f"{type(press).__name__}.{method.__name__}")
        if context.complete and result.on_finished is not None:
            result.on_finished()

    def _store(self, result: PressResult, views: dict[int, LayerView], method: str) -> None:
        result.stored = dict(_of_one_form(result))
        for layers in list(result.stored):
            kept = views.pop(layers[0], None)  # so that each is freed in turn
            if not isinstance(kept, LayerView):
                raise TypeError(
                    f"{method} must leave a LayerView in context.layers[{layers[0]}]; "
                    f"got {type(kept).__name__}."
                )
            kept._source._check_notes()
            is_mask = isinstance(result.stored[layers], KeepMask)
            whole = self._whole_view(layers) if is_mask else None
            note_edits([result], kept, whole)
            self._caller.store(PressCall([self._row], [result]), kept, whole, layers)

    def _context(self, result: PressResult) -> ContextView:
        caller, row = self._caller, self._row
        stored, sees_the_row = dict(_of_one_form(result)), self._sees_the_row(result)
        groups = sorted(stored)

        def view(layers: tuple[int, ...]) -> LayerView:
            if isinstance(own := stored.pop(layers), KeepMask):
                return own.as_view(self._whole_view(layers))
            segments = Layers(own).stacked(layers)
            return view_of(self._inputs(layers), segments, is_whole=result.is_whole)

        @gradients_on(caller.has_gradients)  # also for a press that has turned them off
        def views() -> dict[int, LayerView]:
            return {layers[0]: view(layers) for layers in groups}

        def replay(inputs: Tensor, observe: Observer, objective: Any) -> dict[int, Tensor]:
            if not row.phase.prefills:
                raise UnsupportedError(
                    "A context can be replayed in a prefill, not while decoding."
                )
            return _replay(
                [self._inputs(layers) for layers in groups],
                self._replayed_row(result),
                result.is_whole,
                inputs,
                observe,
                objective,
                self.log if sees_the_row else _ReplayLog(0),
            )

        return ContextView(
            caller.parts,
            groups,
            row.phase.tokens,
            row.phase.template,
            views,
            replay,
            caller.checks,
            self._memo if row.is_shared and sees_the_row else None,
            was_moved=row.before.press_rope_offset != 0,
        )

    def _inputs(self, layers: tuple[int, ...]) -> LayerInputs:
        caller, row = self._caller, self._row
        return LayerInputs(
            caller.parts,
            caller.backend,
            layers,
            (row.facts,),
            stacked_rule([row.rules[layer] for layer in layers], rows=1),
            row.new,
            ends_turn=row.phase.ends_turn,
            checks=caller.checks,
            has_gradients=caller.has_gradients,
        )

    def _whole_view(self, layers: tuple[int, ...]) -> LayerView:
        if layers not in self._whole_views:
            segments = self._row.whole_stack.stacked(layers)
            view = view_of(self._inputs(layers), segments, is_whole=True)
            self._whole_views[layers] = self._shared.watch_entries(view)
        return self._whole_views[layers]

    def _replayed_row(self, result: PressResult) -> Row:
        """It holds what the press kept in `compress`, as one stack."""
        if result not in self._replayed_rows:
            with gradients_on(self._caller.has_gradients):
                stack = self._row.stack_of(result).copied_out()
            before = self._row.before
            self._replayed_rows[result] = Row(
                (stack,),
                self._row.seen,
                before.model_rope_offset,
                before.press_rope_offset,
                self._states,
            )
        return self._replayed_rows[result]


def _of_one_form(result: PressResult) -> Iterator[tuple[tuple[int, ...], list[Slab] | KeepMask]]:
    """What a press has stored. Layers that it saw together are parted if they now differ."""
    for layers, own in result.stored.items():
        if isinstance(own, KeepMask) or _can_stay_together(layers, own):
            yield layers, own
        else:
            yield from (((i,), list(Layers.of({i: x}).slabs)) for i, x in Layers(own).items())


def _can_stay_together(layers: tuple[int, ...], slabs: list[Slab]) -> bool:
    if len(layers) == 1:
        return True
    first, *others = set(Layers(slabs).forms.values())
    return not others and (first.can_stack or all(slab.layers == layers for slab in slabs))


def _fit_one_call(parts: ModelParts, rows: Sequence[_Finishing]) -> bool:
    """Whether all the replays that these rows have planned can share a forward call."""
    planned = [x for row in rows for x in row.planned]
    keys = {batch_key(parts, x.row.seen, len(x.ids), None) for x in planned}
    fit = sum(len(x.ids) for x in planned) <= tokens_of_shared_replays(parts)
    return len(keys) == 1 and fit and not parts.recurrent


def _run_waiting(caller: PressCaller, waiting: list[_Finishing]) -> None:
    """Each row is taken off the list as it runs, so that its log is freed."""
    _log_planned_replays(caller, waiting)
    while waiting:
        waiting.pop(0).run()


@torch.no_grad()
def _log_planned_replays(caller: PressCaller, rows: Sequence[_Finishing]) -> None:
    logs = {planned: row.log for row in rows for planned in row.planned}
    if len(logs) < 2:
        return
    parts, planned, layers = caller.parts, list(logs), list[AttendedLayer]()
    ForwardCall(parts, caller.backend, planned, on_layer=layers.append).run(parts.decoder)
    for (own, log), place in zip(logs.items(), places_of(planned), strict=True):
        log.add(own.ids, layers, place)


class _ReplayLog:
    """The replays over one context that have run already, for the presses that are yet to ask."""

    def __init__(self, room_bytes: int) -> None:
        """Once the room is used up, further replays run again for each press that asks."""
        self._room = room_bytes
        self._replays: dict[tuple[int, ...], tuple[list[AttendedLayer], Place]] = {}

    def add(self, ids: Sequence[int], layers: list[AttendedLayer], place: Place) -> None:
        self._replays[tuple(ids)] = layers, place

    def clear(self) -> None:
        self._replays.clear()

    @property
    def is_in_use(self) -> bool:
        return self._room > 0 or bool(self._replays)

    def replay(self, ids: list[int], on_layer: OnLayer, run: Callable[[OnLayer], object]) -> None:
        """Give `on_layer` each layer of the replay of `ids`: from the log, or else from `run`."""
        if (known := self._replays.get(tuple(ids))) is not None:
            own = slice(known[1].tokens[0], known[1].tokens[-1] + 1)
            for layer in known[0]:
                on_layer(_changed(layer, itemgetter(own)))
            return
        layers: list[AttendedLayer] = []

        def record(layer: AttendedLayer) -> None:
            if self._room > 0:
                layers.append(layer)
            on_layer(layer)
            self._room -= layer.nbytes

        run(record)
        if self._room > 0:
            self.add(ids, layers, Place(range(len(ids))))


def _changed(layer: AttendedLayer, change: Callable[[Tensor], Tensor]) -> AttendedLayer:
    assert layer.entries is not None
    keys, values, *new = map(change, (*layer.entries, *layer.new))
    return replace(layer, new=TokenInputs(*new), entries=(keys, values))


def _replay(
    groups: Sequence[LayerInputs],
    row: Row,
    is_whole: bool,
    inputs: Tensor,
    observe: Observer,
    objective: Callable[[Tensor], Tensor] | None,
    log: _ReplayLog,
) -> dict[int, Tensor]:
    """See `ContextView.replay`. The row holds the context as one stack.

    `observe` gets a view for each of the `groups`, as soon as all its layers have attended.
    """
    parts, backend = groups[0].parts, groups[0].backend
    [stack], seen = row.stacks, row.seen + len(inputs)
    if _passes_limit(parts, seen):
        limit = position_limit(parts.decoder.config)
        raise ValueError(
            f"The press's replay reaches {seen} tokens; the model has {limit} positions."
        )

    has_gradients = torch.is_grad_enabled()  # an objective turns them on, but not for the press
    facts = RowFacts(groups[0].rows[0].key, seen, row.rope_offset)
    ending, held = {group.layers[-1]: group for group in groups}, dict[int, AttendedLayer]()

    def on_layer(layer: AttendedLayer) -> None:
        held[layer.index] = layer
        if (group := ending.get(layer.index)) is None:
            return
        layers = [held.pop(index) for index in group.layers]
        with torch.set_grad_enabled(has_gradients):
            if len(layers) == 1 and log.is_in_use:  # stacking would have made a copy
                layers = [_changed(layer, torch.clone)]  # so that the press cannot write to the log
            known = LayerInputs(
                parts, backend, group.layers, (facts,),
                layer.rule if len(layers) == 1 else group.rule, len(inputs), checks=group.checks,
            )  # fmt: skip
            past, place = stack.stacked(group.layers), Place(range(len(inputs)))
            observe(attended_view(known, past, layers, [place], is_whole=is_whole))

    if objective is not None or inputs.is_floating_point():
        return _run_replay(parts, backend, row, inputs, objective, on_layer)
    log.replay(inputs.tolist(), on_layer, partial(_run_replay, parts, backend, row, inputs, None))
    return {}


def _run_replay(
    parts: ModelParts,
    backend: str,
    row: Row,
    inputs: Tensor,
    objective: Callable[[Tensor], Tensor] | None,
    on_layer: OnLayer,
) -> dict[int, Tensor]:
    outputs: dict[int | None, Tensor] = {}  # of each attention module, and of the last block

    def record(key: int | None, module: Any, args: Any, output: Any) -> None:
        outputs[key] = output if isinstance(output, Tensor) else output[0]

    def differentiable(embeddings: Tensor) -> Tensor:
        if objective is None or (has_gradients and embeddings.requires_grad):
            return embeddings
        return embeddings.detach().requires_grad_()

    has_gradients = torch.is_grad_enabled()
    with ExitStack() as undo:
        if objective is not None:
            backend = "sdpa" if backend == "flash_attention_2" else backend  # for its gradient
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.enable_grad())
            modules: dict[int | None, Any] = {
                None: last_block(parts),
                **{i: x.module for i, x in parts.layers.items()},
            }
            for key, module in modules.items():
                undo.enter_context(module.register_forward_hook(partial(record, key)))
        embed, given = parts.root.get_input_embeddings(), {}
        if inputs.is_floating_point():
            embeddings = upload(inputs[None], parts.input_device, inputs.dtype).clone()
            given["inputs_embeds"] = differentiable(embeddings.to(embedding_format(parts)[1]))
        else:  # as ids, which some models look up again in every layer
            undo.enter_context(embed.register_forward_hook(lambda _, __, x: differentiable(x)))
        ids = [EMBEDDED] * len(inputs) if given else inputs.tolist()
        call = ForwardCall(parts, backend, [RowInput(row, ids)], on_layer=on_layer)
        for layer in filter(caches.is_recurrent, call.cache.layers):
            caches.freeze(layer)
        call.run(parts.decoder, **given)
        if objective is None:
            return {}
        gradients = torch.autograd.grad(
            objective(outputs[None].flatten(0, -3)[0]),  # Gemma 3n's has an axis before the rows
            [outputs[i] for i in parts.layers],
            create_graph=has_gradients,
        )
    return {index: gradient[0] for index, gradient in zip(parts.layers, gradients, strict=True)}


def _passes_limit(parts: ModelParts, seen: int) -> bool:
    limit = position_limit(parts.decoder.config)
    return (
        limit is not None and seen > limit and not any(x.rope.exists for x in parts.layers.values())
    )
