"""SDPA's fused CPU kernel, reading each segment where it lies. It suits many queries a row.

The public function returns no softmax sum, so it needs the segments and the tail copied into
one tensor at every step. Its kernel does return the sum, so the parts can be merged.
"""

from typing import Any

import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionInput, AttentionRule, fold_rows, unfold_rows
from kvcomp.attention.merge import Partial, with_segments
from kvcomp.cache.segment import Segment


def _kernel(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Partial:
    # It reads a vector's channels as neighbours, whatever their stride, and does not check.
    tensors = [x if x.stride(-1) == 1 else x.contiguous() for x in (queries, keys, values)]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*tensors, **options)


def handles(inputs: AttentionInput) -> bool:
    return (
        inputs.has_segments
        and not inputs.absorbed
        and inputs.queries.device.type == "cpu"
        and inputs.rule.softcap is None
        and not inputs.plan.biased
        and not (inputs.windowed or inputs.layout.static)
        and inputs.tail_keys.shape[-1] == inputs.tail_values.shape[-1]
        and not inputs.needs_gradient  # the sum has no gradient
    )


def attend(inputs: AttentionInput) -> Tensor:
    return with_segments(inputs, _over_tail(inputs), _over_segment)


def _over_tail(inputs: AttentionInput) -> Partial:
    layout, queries = inputs.layout, inputs.queries
    count, bias = queries.shape[3], None
    causal = not layout.padded and 1 < count == inputs.tail_keys.shape[2]  # it is top-left
    if layout.padded or not (causal or count == 1):
        hidden = ~inputs.rule.visible(layout.query_positions, layout.tail_positions)[:, None]
        bias = queries.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    output, lse = _kernel(
        queries.squeeze(3) if count == 1 else queries.flatten(1, 2),  # a group reads its keys once
        inputs.tail_keys,
        inputs.tail_values,
        is_causal=causal,
        attn_mask=bias,
        scale=inputs.rule.scale,
    )
    return output.reshape(queries.shape), lse.reshape(*queries.shape[:4], 1)


def _over_segment(
    queries: Tensor, segment: Segment, keep_masks: Tensor | None, rule: AttentionRule
) -> Partial:
    if keep_masks is not None:
        return _under_masks(queries, segment, keep_masks, rule.scale)
    rows, heads, group, _, size = queries.shape
    folded = fold_rows(queries).reshape(heads, 1, -1, size)
    if segment.is_even:
        keys, values = (x.view(heads, 1, -1, size) for x in (segment.keys, segment.values))
        output, lse = _kernel(folded, keys, values, scale=rule.scale)
    else:
        output, lse = _over_each_head(folded, segment, rule.scale)
    output, lse = output.reshape(heads, group, -1, size), lse.reshape(heads, group, -1, 1)
    return unfold_rows(output, rows), unfold_rows(lse, rows)


def _over_each_head(queries: Tensor, segment: Segment, scale: float) -> Partial:
    keys, values = (x[None, None].split(segment.lengths, 2) for x in (segment.keys, segment.values))
    results = []
    for own, own_keys, own_values in zip(queries.split(1), keys, values, strict=True):
        if own_keys.shape[2]:
            results.append(_kernel(own, own_keys, own_values, scale=scale))
        else:  # the kernel would kill the process
            results.append((torch.zeros_like(own), torch.full(own.shape[:3], -torch.inf)))
    outputs, lses = zip(*results, strict=True)
    return torch.cat(outputs), torch.cat(lses)


def _under_masks(queries: Tensor, segment: Segment, keep_masks: Tensor, scale: float) -> Partial:
    """Rows that each see their own share of one even segment."""
    rows, heads, _, _, size = queries.shape
    keys, values = (
        x.view(heads, 1, -1, size).expand(-1, rows, -1, -1) for x in (segment.keys, segment.values)
    )
    queries = queries.transpose(0, 1)  # [H, rows, G, Q, D]
    kept = keep_masks.view(torch.uint8).view(rows, heads, 1, -1).transpose(0, 1)
    # [H, rows, 1, T] of 0 and -inf. Unlike `where`, these operations are vectorised.
    bias = kept.to(queries.dtype).reciprocal_().neg_().add_(1)
    output, lse = _kernel(queries.flatten(2, 3), keys, values, attn_mask=bias, scale=scale)
    output, lse = (x.reshape(*queries.shape[:4], -1) for x in (output, lse))
    blind = kept.amax(-1)[..., None, None] == 0  # the kernel reports a sum of 0 for these
    return output.transpose(0, 1), lse.masked_fill(blind, -torch.inf).transpose(0, 1)
