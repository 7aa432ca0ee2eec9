"""The extra passes that a press may ask for, once the prefill is over."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvcomp.cache.recent import TokenInputs
from kvcomp.cache.row_table import Row
from kvcomp.cache.transfer import upload
from kvcomp.engine.attended import AttendedLayer, Place, attended_view
from kvcomp.engine.forward import ForwardCall, OnLayer, RowInput, batch_key, places_of
from kvcomp.engine.memory import tokens_of_shared_replays
from kvcomp.model import caches
from kvcomp.model.config import position_limit
from kvcomp.model.parts import ModelParts, last_block
from kvcomp.model.tokens import EMBEDDED
from kvcomp.model.weights import embedding_format
from kvcomp.press.context_view import Observer
from kvcomp.press.layer_inputs import LayerInputs, RowFacts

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
