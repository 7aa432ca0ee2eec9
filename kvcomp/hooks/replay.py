"""The extra passes that a press may ask for, once the prefill is over."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvcomp.cache import convert
from kvcomp.cache.kept import Kept
from kvcomp.compat.calls import CACHE_KEYWORD
from kvcomp.compat.config import position_limit
from kvcomp.compat.model import last_block
from kvcomp.hooks.step import Step
from kvcomp.press.context import Observer
from kvcomp.press.view import LayerView


def replay(
    step: Step,
    row: int,
    inputs: Tensor,
    observe: Observer,
    objective: Callable[[Tensor], Tensor] | None,
    kept: dict[int, Kept] | None = None,
) -> dict[int, Tensor]:
    """See `ContextView.replay`. `kept` stands in for the entries that the cache holds."""
    from kvcomp.press.base import Press  # which imports the hooks

    class Observing(Press):
        def compress(self, layer: LayerView) -> LayerView:
            observe(layer)
            return layer.keep(layer.positions < 0)  # this layer has attended, so free it

    parts, outputs, last = step.parts, {}, []
    needed, limit = (
        int(step.ledger.totals()[row]) + len(inputs),
        position_limit(parts.decoder.config),
    )
    if limit is not None and needed > limit and not any(x.exists for x in parts.ropes.values()):
        raise ValueError(
            f"The press's replay reaches {needed} tokens; the model has {limit} positions."
        )
    backend = step.mode.backend
    if objective is not None and backend == "flash_attention_2":
        backend = "sdpa"  # for its gradient
    with ExitStack() as undo:
        undo.enter_context(
            step.switch(replace(step.mode, backend=backend, press=Observing(), rows=(), again=True))
        )
        if objective is not None:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.enable_grad())
            for index, module in parts.attention.items():
                record = partial(lambda i, _, __, out: outputs.update({i: out[0]}), index)
                undo.enter_context(module.register_forward_hook(record))
            record = partial(
                lambda _, __, out: last.append(out if isinstance(out, Tensor) else out[0])
            )
            undo.enter_context(last_block(parts).register_forward_hook(record))
        inputs, embed = (
            inputs[None].to(parts.input_device, copy=True),
            parts.root.get_input_embeddings(),
        )
        embeddings = inputs.to(embed.weight.dtype) if inputs.is_floating_point() else embed(inputs)
        embeddings = embeddings.detach().requires_grad_(objective is not None)
        cache = convert.fork_row(step.cache, row)
        for index, entries in (kept or {}).items():
            cache.layers[index].kept = entries
        parts.decoder(inputs_embeds=embeddings, **{CACHE_KEYWORD: cache})
        if objective is None:
            return {}
        gradients = torch.autograd.grad(objective(last[0][0]), list(outputs.values()))
    return {index: gradient[0] for index, gradient in zip(outputs, gradients, strict=True)}
