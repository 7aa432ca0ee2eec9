"""Running `finish` or `finish_decoding`, in which a press sees all layers of one row."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvcomp.cache.gradients import gradients_on
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.transfer import upload
from kvcomp.engine.compression import Choice, Compression, PressCalls, PressResult, Task, note_edits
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

# ---- The extra passes that a press may ask for, once the prefill is over.

Owner = TypeVar("Owner")


class ReplayLog:
    """The replays over one context that have run already, for the presses that are yet to ask."""

    def __init__(self, room_bytes: int) -> None:
        """Once the room is used up, further replays run again for each press that asks."""
        self._room = room_bytes
        self._replays: dict[tuple[int, ...], tuple[list[AttendedLayer], Place]] = {}

    def add(self, ids: Tensor, layers: list[AttendedLayer], place: Place) -> None:
        self._replays[tuple(ids.tolist())] = layers, place

    def clear(self) -> None:
        self._replays.clear()

    @property
    def is_in_use(self) -> bool:
        return self._room > 0 or bool(self._replays)

    def replay(self, ids: Tensor, on_layer: OnLayer, run: Callable[[OnLayer], object]) -> None:
        """Give `on_layer` each layer of the replay of `ids`: from the log, or else from `run`."""
        if (known := self._replays.get(tuple(ids.tolist()))) is not None:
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


class PlannedReplay(NamedTuple):
    row: Row
    ids: Tensor
    log: ReplayLog


def shared_calls(
    parts: ModelParts, backend: str, plans: Iterable[tuple[Owner, list[PlannedReplay]]]
) -> Iterator[Owner]:
    """Yield each owner, with its replays in their log if they were short enough to share a call.

    A long replay keeps the device busy by itself, and is left to run when the press asks for it.
    """
    owners: list[Owner] = []
    waiting: list[PlannedReplay] = []
    for owner, own in plans:
        own = [x for x in own if not _passes_limit(parts, x.row.seen + len(x.ids))]
        if not (own and _can_share(parts, own)):
            yield owner
            continue
        if not _can_share(parts, waiting + own):
            _run_together(parts, backend, waiting)
            yield from owners
            owners, waiting = [], []
        owners.append(owner)
        waiting += own
    _run_together(parts, backend, waiting)
    yield from owners


def _can_share(parts: ModelParts, replays: list[PlannedReplay]) -> bool:
    batch_keys = {batch_key(parts, x.row.seen, len(x.ids), None) for x in replays}
    fit = sum(len(x.ids) for x in replays) <= tokens_of_shared_replays(parts)
    return len(batch_keys) == 1 and fit and not parts.recurrent


@torch.no_grad()
def _run_together(parts: ModelParts, backend: str, replays: list[PlannedReplay]) -> None:
    if len(replays) < 2:
        return
    feeds, layers = [RowInput(x.row, x.ids.tolist()) for x in replays], list[AttendedLayer]()
    ForwardCall(parts, backend, feeds, on_layer=layers.append).run(parts.decoder)
    for planned, place in zip(replays, places_of(feeds), strict=True):
        planned.log.add(planned.ids, layers, place)


def _passes_limit(parts: ModelParts, seen: int) -> bool:
    limit = position_limit(parts.decoder.config)
    return (
        limit is not None and seen > limit and not any(x.rope.exists for x in parts.layers.values())
    )


def replay(
    groups: Sequence[LayerInputs],
    row: Row,
    is_whole: bool,
    inputs: Tensor,
    observe: Observer,
    objective: Callable[[Tensor], Tensor] | None,
    log: ReplayLog,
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
        return _run(parts, backend, row, inputs, objective, on_layer)
    log.replay(inputs, on_layer, partial(_run, parts, backend, row, inputs, None))
    return {}


def _run(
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


# ---- Running `finish` or `finish_decoding`, in which a press sees all layers of one row.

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
                    for ids in press.planned_replays(self._context(result, whole)):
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
