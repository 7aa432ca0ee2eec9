"""Keeping a row's remembered queries in step with keys that a press has re-rotated."""

from dataclasses import replace

import torch

from kvcomp.press.layer_inputs import LayerInputs


def with_earlier_queries_moved(inputs: LayerInputs) -> LayerInputs:
    """The queries of earlier calls, at the position ids that lead up to this call's own.

    They were stored after RoPE, at ids that a re-rotation has since given to other tokens. Each is
    computed again from its hidden state, as turning it at every step would add up its roundings.
    """
    recent, rope = inputs.recent, inputs.rope
    count = len(recent.positions) - inputs.new
    if count <= 0 or not rope.may_turn:
        return inputs
    ids = recent.positions[:count] + inputs.rope_offset  # below 0 if few entries are kept
    unturned = rope.before_rope(recent.hidden_states[:count], ids.clamp(min=0))[0]  # [H, G, Q, D]
    heads = unturned.flatten(0, 1).float()
    at_zero = heads @ rope.mean_rotation(ids.new_zeros(1), heads)  # YaRN also scales a vector
    ids = ids.expand(len(heads), -1)
    earlier = rope.move(at_zero, torch.zeros_like(ids), ids).view_as(unturned)
    queries = torch.cat([earlier.to(recent.queries.dtype), recent.queries[:, :, count:]], dim=2)
    return replace(inputs, known_recent=replace(recent, queries=queries))
