"""`ContextView.replay`, and the log through which the presses of one prefill share their passes."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from kvcomp.cache.transfer import upload
from kvcomp.engine.forward import ForwardCall, OnLayer, RowInput
from kvcomp.engine.layer_views import AttendedLayer, Place, attended_view
from kvcomp.engine.rows import Row, TokenInputs
from kvcomp.model import caches
from kvcomp.model.config import position_limit
from kvcomp.model.parts import ModelParts, embedding_format, last_block
from kvcomp.model.tokens import EMBEDDED
from kvcomp.press.context_view import Ids, Observer
from kvcomp.press.layer_inputs import LayerInputs, RowFacts

Result = TypeVar("Result")


class PassLog:
    """What the model has worked out on one context, for the presses that are yet to ask for it.

    Once the room is used up, further work is done again for each press that asks.
    """

    def __init__(self, room_bytes: int, keeps_replays: bool = False) -> None:
        self._room, self._keeps_replays = room_bytes, keeps_replays
        self._replays: dict[Ids, tuple[list[AttendedLayer], Place]] = {}
        self._results: dict[Hashable, Any] = {}

    def result(self, key: Hashable, run: Callable[[], Result]) -> Result:
        """What `run` gives, now or earlier under this key. Each caller gets tensors of its own."""
        if key not in self._results:
            result = run()
            size = sum(x.nbytes for x in tree_leaves(result))
            if size >= self._room:
                return result
            self._results[key], self._room = result, self._room - size
        return tree_map(torch.clone, self._results[key])

    def add_replay(self, ids: Sequence[int], layers: list[AttendedLayer], place: Place) -> None:
        self._replays[tuple(ids)] = layers, place

    def clear(self) -> None:
        self._replays.clear()
        self._results.clear()

    @property
    def holds_replays(self) -> bool:
        """Now, or perhaps once the next one has run."""
        return self._keeps_replays or bool(self._replays)

    def replay(self, ids: list[int], on_layer: OnLayer, run: Callable[[OnLayer], object]) -> None:
        """Give `on_layer` each layer of the replay of `ids`: from the log, or else from `run`."""
        if (known := self._replays.get(tuple(ids))) is not None:
            own = slice(known[1].tokens[0], known[1].tokens[-1] + 1)
            for layer in known[0]:
                on_layer(_changed(layer, itemgetter(own)))
            return
        layers, left = list[AttendedLayer](), self._room if self._keeps_replays else 0

        def record(layer: AttendedLayer) -> None:
            nonlocal left
            if (left := left - layer.nbytes) > 0:
                layers.append(layer)
            on_layer(layer)

        run(record)
        if left > 0:
            self._room = left
            self.add_replay(ids, layers, Place(range(len(ids))))


def _changed(layer: AttendedLayer, change: Callable[[Tensor], Tensor]) -> AttendedLayer:
    assert layer.entries is not None
    keys, values, *new = map(change, (*layer.entries, *layer.new))
    return replace(layer, new=TokenInputs(*new), entries=(keys, values))


def replay(
    groups: Sequence[LayerInputs],
    row: Row,
    is_whole: bool,
    inputs: Tensor,
    observe: Observer,
    objective: Callable[[Tensor], Tensor] | None,
    log: PassLog,
) -> dict[int, Tensor]:
    """See `ContextView.replay`. The row holds the context as one stack.

    `observe` gets a view for each of the `groups`, as soon as all its layers have attended.
    """
    parts, backend = groups[0].parts, groups[0].backend
    [stack], seen = row.stacks, row.seen + len(inputs)
    check_limit(parts, seen, "replay")

    has_gradients = torch.is_grad_enabled()  # an objective turns them on, but not for the press
    facts = RowFacts(groups[0].rows[0].key, seen, row.rope_offset, roles=groups[0].rows[0].roles)
    ending, held = {group.layers[-1]: group for group in groups}, dict[int, AttendedLayer]()

    def on_layer(layer: AttendedLayer) -> None:
        held[layer.index] = layer
        if (group := ending.get(layer.index)) is None:
            return
        layers = [held.pop(index) for index in group.layers]
        with torch.set_grad_enabled(has_gradients):
            if len(layers) == 1 and log.holds_replays:  # stacking would have made a copy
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


def check_limit(parts: ModelParts, seen: int, what: str) -> None:
    if passes_limit(parts, seen):
        limit = position_limit(parts.decoder.config)
        raise ValueError(
            f"The press's {what} reaches {seen} tokens; the model has {limit} positions."
        )


def passes_limit(parts: ModelParts, seen: int) -> bool:
    """RoPE goes on past the stated limit, so a press can study a context that nearly fills it."""
    limit = position_limit(parts.decoder.config)
    return (
        limit is not None and seen > limit and not any(x.rope.exists for x in parts.layers.values())
    )
