"""Attention over latents, by the ordinary kernels. `model/projections.py` has the arithmetic."""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.interface import AttentionInput
from kvcomp.model.projections import LatentMaps

_Attend = Callable[[AttentionInput], Tensor]


def _over_latents(inputs: AttentionInput, maps: LatentMaps, kernel: _Attend) -> Tensor:
    """`[B, 1, G, Q, D]` from the model's own queries, over RoPE keys and latents."""
    # Absorbed queries are several times as long, which only a first prefill has no reason to pay.
    if not inputs.has_segments and inputs.queries.shape[3] == inputs.tail_keys.shape[2] > 1:
        return _over_expanded(inputs, maps, kernel)
    return maps.head_outputs(kernel(replace(inputs, queries=maps.absorbed(inputs.queries))))


def _over_expanded(inputs: AttentionInput, maps: LatentMaps, kernel: _Attend) -> Tensor:
    keys, values = maps.expanded(inputs.tail_keys, inputs.tail_values)
    size, sinks = values.shape[3], inputs.rule.sinks
    by_head = replace(
        inputs,
        queries=inputs.queries.transpose(1, 2),
        tail_keys=keys,
        # The fused kernels need values as long as the keys.
        tail_values=F.pad(values, (0, max(0, keys.shape[3] - size))),
        rule=replace(inputs.rule, group=1, sinks=None if sinks is None else sinks.T),
    )
    return kernel(by_head)[..., :size].transpose(1, 2)
