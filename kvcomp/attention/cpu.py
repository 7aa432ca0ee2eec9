"""SDPA's fused CPU kernel, reading the kept entries where they lie.

The public function returns no softmax sum, so it needs the kept entries and the tail copied
into one tensor at every step. Its kernel does return the sum, so the two can be merged.
"""

from typing import Any

import torch
from torch import Tensor

from kvcomp.attention.merge import Partial, merge
from kvcomp.attention.problem import Problem
from kvcomp.cache.kept import Kept

_MOST_PARTS = 8


def _kernel(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Partial:
    # It reads a vector's channels as neighbours, whatever their stride, and does not check.
    tensors = [x if x.stride(-1) == 1 else x.contiguous() for x in (queries, keys, values)]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*tensors, **options)


def handles(problem: Problem) -> bool:
    tensors = (problem.queries, problem.keys, problem.values)
    return (
        problem.kept is not None
        and problem.queries.device.type == "cpu"
        and not (problem.windowed or problem.layout.fixed)
        and problem.keys.shape[-1] == problem.values.shape[-1]
        and not any(tensor.requires_grad for tensor in tensors)  # the sum has no gradient
    )


def attend(problem: Problem) -> Tensor:
    if (
        problem.queries.shape[3] == 1
        and problem.kept is not None
        and _is_plain_step(problem, problem.kept)
    ):
        return _step(problem, problem.kept.dense())
    parts = [_over_tail(problem)]
    if problem.kept is not None and len(problem.kept.keys):
        kept, allowed = problem.kept.dense(), problem.allowed
        parts.append(
            _over_kept(problem, kept) if allowed is None else _over_shares(problem, kept, allowed)
        )
    return merge(parts, problem.rule.sinks)


def _is_plain_step(problem: Problem, kept: Kept) -> bool:
    extras = problem.layout.padded or problem.allowed is not None or problem.rule.sinks is not None
    return not extras and kept.contexts == len(problem.queries) and min(kept.lengths) >= _MOST_PARTS


def _step(problem: Problem, kept: Kept) -> Tensor:
    """One token for each context. Such a step is so short that every operation counts."""
    rows, heads, group, _, size = problem.queries.shape
    count, scale = rows * heads, problem.rule.scale
    queries = problem.queries.reshape(count, 1, group, size)
    keys, values = (x.reshape(count, 1, -1, size) for x in (problem.keys, problem.values))
    tail = _kernel(queries, keys, values, scale=scale)
    if kept.is_even:
        keys, values = (x.view(count, 1, -1, size) for x in (kept.keys, kept.values))
        outputs, log_sums = _kernel(queries, keys, values, scale=scale)
    else:
        outputs, log_sums = _over_split_heads(queries, kept, scale)
    shares = torch.cat([log_sums, tail[1]], dim=1).softmax(1).unsqueeze(3)
    merged = (torch.cat([outputs, tail[0]], dim=1) * shares).sum(1)
    return merged.to(queries.dtype).view(rows, heads, group, 1, size)


def _over_split_heads(queries: Tensor, kept: Kept, scale: float) -> Partial:
    """`[heads, parts, G, ...]`. The kernel gives a head one thread, so each is cut into parts."""
    parts, size = min(torch.get_num_threads(), _MOST_PARTS), queries.shape[3]
    results, start = [], 0
    for own, length in zip(queries.expand(-1, parts, -1, -1).split(1), kept.lengths, strict=True):
        step, extra = divmod(length, parts)
        shape, strides = (1, parts, step + extra, size), (0, step * size, size, 1)
        keys, values = (x[start:].as_strided(shape, strides) for x in (kept.keys, kept.values))
        bias = None
        if extra:  # the parts overlap by this much, and only the last counts its end
            bias = own.new_zeros(1, parts, 1, step + extra)
            bias[0, :-1, 0, step:] = -torch.inf
        results.append(_kernel(own, keys, values, attn_mask=bias, scale=scale))
        start += length
    outputs, log_sums = zip(*results, strict=True)
    return torch.cat(outputs), torch.cat(log_sums)


def _over_tail(problem: Problem) -> Partial:
    layout, queries = problem.layout, problem.queries
    bias = None
    causal = not layout.padded and queries.shape[3] == problem.keys.shape[2]  # it is top-left
    if layout.padded or not (causal or queries.shape[3] == 1):
        hidden = ~problem.rule.visible(layout.queries, layout.keys)[:, None]
        bias = queries.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    output, log_sum = _kernel(
        queries.flatten(1, 2),
        problem.keys,
        problem.values,
        is_causal=causal,
        attn_mask=bias,
        scale=problem.rule.scale,
    )
    heads = queries.shape[1:3]
    return output.unflatten(1, heads), log_sum.unflatten(1, heads)[..., None]


def _over_kept(problem: Problem, kept: Kept) -> Partial:
    grouped = problem.by_context(problem.queries)
    queries, scale = grouped.flatten(1, 2)[:, None], problem.rule.scale
    if kept.is_even:
        keys, values, _ = kept.padded()
        keys, values = keys.flatten(0, 1)[:, None], values.flatten(0, 1)[:, None]
        output, log_sum = _kernel(queries, keys, values, scale=scale)
    else:
        keys, values = kept.keys[None, None], kept.values[None, None]
        heads = zip(
            queries.split(1),
            keys.split(kept.lengths, 2),
            values.split(kept.lengths, 2),
            strict=True,
        )
        outputs, log_sums = zip(*(_over_head(*head, scale) for head in heads), strict=True)
        output, log_sum = torch.cat(outputs), torch.cat(log_sums)
    shape = (*grouped.shape[:3], -1)
    return problem.by_row(output.reshape(shape)), problem.by_row(log_sum.reshape(shape))


def _over_shares(problem: Problem, kept: Kept, allowed: Tensor) -> Partial:
    """Rows that each see their own share of one context: the keys are read once for all."""
    keys, values, _ = kept.padded()
    keys, values = keys[0, :, None], values[0, :, None]  # [H, 1, T, D]
    queries = problem.queries.transpose(0, 1)  # [H, B, G, Q, D]
    allowed = allowed.transpose(0, 1)[:, :, None]
    # [H, B, 1, T] of 0 and -inf. Unlike `where`, these operations are vectorised.
    bias = allowed.view(torch.uint8).to(queries.dtype).reciprocal_().neg_().add_(1)
    if queries.shape[3] == 1:  # too few queries per row to fill the kernel's blocks
        bias = bias.expand(-1, -1, queries.shape[2], -1).flatten(1, 2)[:, None]
        folded = queries.flatten(1, 3)[:, None]
    else:
        keys, values = (x.expand(-1, queries.shape[1], -1, -1) for x in (keys, values))
        folded = queries.flatten(2, 3)
    output, log_sum = _kernel(folded, keys, values, attn_mask=bias, scale=problem.rule.scale)
    output, log_sum = (x.reshape(*queries.shape[:4], -1) for x in (output, log_sum))
    blind = allowed.view(torch.uint8).amax(-1)[..., None, None] == 0  # the kernel reports 0
    return output.transpose(0, 1), log_sum.masked_fill(blind, -torch.inf).transpose(0, 1)


def _over_head(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    if keys.shape[2] == 0:  # the kernel would kill the process
        return torch.zeros_like(queries), torch.full(queries.shape[:3], -torch.inf)
    return _kernel(queries, keys, values, scale=scale)
