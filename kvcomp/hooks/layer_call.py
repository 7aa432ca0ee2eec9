"""The attention function that a model calls while kvcomp is attached."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.backends import attend
from kvcomp.attention.problem import Layout, Problem, Rule
from kvcomp.compat import calls
from kvcomp.compat.masks import MaskSpec
from kvcomp.compat.rope import PROBE_KEYWORD, Probed
from kvcomp.errors import UnsupportedError
from kvcomp.hooks.step import Step, uncompiled

CALL_KEYWORD = "kvcomp_call"


@dataclass(eq=False)
class LayerCall:
    """One call of an attention module. Its hooks and the attention function meet here."""

    backend: str
    step: Step | None = None  # None with a plain cache, or none
    problem: Problem | None = None  # what was attended, for the press
    applied: bool = False  # the press's part in this layer is done


def attention_function(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`[B, Q, heads, D]` from `[B, heads, Q, D]`. A ragged layer passes only its new entries."""
    call = options.get(CALL_KEYWORD) or LayerCall("sdpa")
    steady = call.step is not None and call.step.layout.fixed
    run = _attend if steady or not torch.compiler.is_compiling() else _attend_uncompiled
    return run(call, module, query, key, value, attention_mask, options), None


def _attend(
    call: LayerCall,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    options: dict[str, Any],
) -> Tensor:
    queries = query.unflatten(1, (key.shape[1], -1))
    if options.get(PROBE_KEYWORD):
        raise Probed(queries, key)
    calls.check_attention_options(module, options)
    if not isinstance(attention_mask, MaskSpec):
        raise UnsupportedError(
            f"{type(module).__name__} was given a mask that kvcomp did not describe. "
            "Pass a 2D attention_mask; a model that builds its own masks is not supported."
        )
    sinks, scale = options.get("s_aux"), options.get("scaling")
    rule = Rule(
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        group=queries.shape[2],
        window=attention_mask.window(options.get("sliding_window")),
        softcap=options.get("softcap"),
        sinks=None if sinks is None else sinks.view(queries.shape[1:3]),
    )
    if call.step is None:
        problem = _over_stock_cache(queries, key, value, attention_mask, rule)
    else:
        problem = _over_ragged_cache(module, call.step, queries, key, value, attention_mask, rule)
    call.problem = problem
    return attend(problem, call.backend).flatten(1, 2).transpose(1, 2).contiguous()


_attend_uncompiled = uncompiled(_attend)


def _over_ragged_cache(
    module: Any,
    step: Step,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: MaskSpec,
    rule: Rule,
) -> Problem:
    index = module.layer_idx
    layer, layout = step.cache.layers[index], step.layout.to(keys.device)
    offered, layer.offered = layer.offered, None
    if offered is None or offered[0] is not keys or offered[1] is not values:
        raise UnsupportedError(
            f"{type(module).__name__} does not attend to the keys and values that it caches, as "
            "with latent attention or shared KV, so they cannot be evicted by head."
        )
    step.rules[index] = rule
    queries, keys = queries.to(values.dtype), keys.to(values.dtype)  # autocast mixes them
    if layout.padded:  # a zero weight does not cancel a NaN
        padding = (layout.queries < 0)[:, None, :, None]
        keys, values = keys.masked_fill(padding, 0), values.masked_fill(padding, 0)
    keys, values = layer.append(keys, values, step.slots.to(keys.device))
    ahead = None if torch.compiler.is_compiling() else mask.ahead(rule.window)
    problem = Problem(
        queries, keys, values, layer.kept, layout, rule, _on(ahead, keys), layer.allowed
    )
    if layer.cropped_by_hand and problem.windowed:
        raise UnsupportedError(
            f"Layer {index} has a sliding window and was cropped by hand, so there is no telling "
            "which of its entries the window covers. Use a press, which records positions."
        )
    return problem


def _over_stock_cache(
    queries: Tensor, keys: Tensor, values: Tensor, mask: MaskSpec, rule: Rule
) -> Problem:
    """What the bare model computes: slots serve as positions."""
    first_query, first_key = map(int, mask.offsets)
    queries, keys = queries.to(values.dtype), keys.to(values.dtype)
    rows, end = len(keys), first_query + queries.shape[3]
    keys, values = keys[:, :, : end - first_key], values[:, :, : end - first_key]
    if keys.shape[2] != end - first_key:
        raise UnsupportedError(
            f"A layer attends to {keys.shape[2]} keys where its cache reports {end - first_key}."
        )
    slots = torch.arange(end, device=keys.device).expand(rows, -1)
    padded = mask.padding is not None and not mask.padding[:, :end].all()
    if mask.padding is not None and padded:
        real = F.pad(mask.padding, (0, end - mask.padding.shape[1]))
        slots = slots.masked_fill(~real.to(keys.device), -1)
    layout = Layout(slots[:, first_query:], slots[:, first_key:], end, padded, fixed=False)
    return Problem(queries, keys, values, None, layout, rule, _on(mask.ahead(rule.window), keys))


def _on(tensor: Tensor | None, like: Tensor) -> Tensor | None:
    return None if tensor is None else tensor.to(like.device)
