"""The extra passes that a press may ask for, once the prefill is over."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.row_table import Row
from kvcomp.cache.transfer import upload
from kvcomp.engine.attended import AttendedLayer, view_of
from kvcomp.engine.forward import Feed, ForwardCall
from kvcomp.engine.replay_log import OnLayer, ReplayLog
from kvcomp.errors import UnsupportedError
from kvcomp.model import caches
from kvcomp.model.config import position_limit
from kvcomp.model.parts import ModelParts, last_block
from kvcomp.model.tokens import EMBEDDED
from kvcomp.model.weights import embedding_format
from kvcomp.press.context_view import Observer
from kvcomp.press.layer_inputs import LayerInputs


def replay(
    parts: ModelParts,
    backend: str,
    row: Row,
    inputs: Tensor,
    observe: Observer,
    objective: Callable[[Tensor], Tensor] | None,
    log: ReplayLog | None = None,
) -> dict[int, Tensor]:
    """See `ContextView.replay`. The row holds the context as one stack."""
    [stack], seen = row.stacks, row.seen + len(inputs)
    if len(stack.layers) < len(parts.layers):
        raise UnsupportedError("A replay needs every layer. Wait until `context.complete`.")
    limit = position_limit(parts.decoder.config)
    if limit is not None and seen > limit and not any(x.rope.exists for x in parts.layers.values()):
        raise ValueError(
            f"The press's replay reaches {seen} tokens; the model has {limit} positions."
        )

    has_gradients = torch.is_grad_enabled()  # an objective turns them on, but not for the press

    def on_layer(layer: AttendedLayer) -> None:
        with torch.set_grad_enabled(has_gradients):
            known = LayerInputs(
                parts, backend, layer.index, layer.rule, seen, len(inputs), row.rope_offset,
                known_recent=layer.recent(seen),
            )  # fmt: skip
            observe(view_of(known, stack.segments(layer.index), layer))

    if log is None or objective is not None or inputs.is_floating_point():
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
        call = ForwardCall(parts, backend, [Feed(row, ids, on_layer=on_layer)])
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
