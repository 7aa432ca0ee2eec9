"""FlashAttention-2, which takes offsets and no mask: one call for all rows' and heads' entries."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.merge import Partial, merge
from kvcomp.attention.problem import Problem, Rule
from kvcomp.cache.kept import Kept
from kvcomp.errors import UnsupportedError


def handles(problem: Problem) -> bool:
    """Whether offsets can say what is visible. The kernel's window counts slots, not positions."""
    size = problem.keys.shape[-1]
    return (
        problem.ahead is None
        and problem.allowed is None
        and (problem.kept is not None or not problem.layout.fixed)
        and not (problem.windowed and (problem.kept is not None or problem.layout.padded))
        and (problem.rule.softcap is None or flash_attn() is not None)
        and size == problem.values.shape[-1] <= 256
        and size % 8 == 0
    )


def attend(problem: Problem) -> Tensor:
    if problem.queries.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(
            f"flash_attention_2 needs float16 or bfloat16, not {problem.queries.dtype}."
            ' Load the model in half precision, or pass backend="sdpa".'
        )
    with torch.no_grad():
        # A decode step's tail is a few tokens, and packing it would wait for the device.
        dense = problem.kept is not None and (problem.layout.fixed or problem.queries.shape[3] == 1)
        parts = [_over_short_tail(problem) if dense else _over_tail(problem)]
        if problem.kept is not None and len(problem.kept.keys):
            parts.append(_over_kept(problem, problem.kept.dense()))
        output = merge(parts, problem.rule.sinks)
    if problem.queries.requires_grad:
        output = output.clone().requires_grad_()
        output.register_hook(_refuse_backward)
    return output


@cache
def flash_attn() -> Callable[..., Any] | None:
    """The flash-attn package's kernel, where it is installed and loads."""
    try:
        return importlib.import_module("flash_attn").flash_attn_varlen_func
    except (ImportError, AttributeError):
        return None


def _over_kept(problem: Problem, kept: Kept) -> Partial:
    """Each head of each context is a sequence, with its query group as the heads."""
    queries = problem.by_context(problem.queries).transpose(1, 2)  # [S * H, queries, G, D]
    output, log_sum = _varlen(
        queries.flatten(0, 1),
        kept.keys[:, None],
        kept.values[:, None],
        (_even_offsets(queries), kept.offsets),
        (queries.shape[1], max(kept.lengths)),
        problem.rule,
        causal=False,
    )
    output, log_sum = (
        problem.by_row(x.unflatten(0, queries.shape[:2]).transpose(1, 2)) for x in (output, log_sum)
    )
    return output, log_sum


def _over_short_tail(problem: Problem) -> Partial:
    layout, rows = problem.layout, problem.queries.shape[:2]
    logits = problem.rule.logits(problem.queries.flatten(0, 1), problem.keys.flatten(0, 1))
    hidden = ~problem.rule.visible(layout.queries, layout.keys)[:, None, None]
    logits = logits.unflatten(0, rows).masked_fill(hidden, torch.finfo(logits.dtype).min)
    weights = logits.softmax(-1).flatten(2, 3).to(problem.values.dtype)
    return (weights @ problem.values).unflatten(2, logits.shape[2:4]), logits.logsumexp(-1, True)


def _over_tail(problem: Problem) -> Partial:
    """Each row is a sequence. Its queries are its last keys, so causality is bottom-right."""
    layout = problem.layout
    queries = problem.queries.flatten(1, 2).transpose(1, 2)  # [B, Q, H * G, D]
    keys, values = problem.keys.transpose(1, 2), problem.values.transpose(1, 2)
    rows, count = queries.shape[:2]
    causal = count > 1 or problem.windowed  # unbounded, one query takes the split-KV kernel
    if layout.padded:
        asking, held = layout.queries >= 0, layout.keys >= 0
        output = torch.zeros_like(queries)
        log_sum = torch.full((*queries.shape[:3], 1), -torch.inf, device=queries.device)
        if asked := int(asking.sum()):
            # A longest query of 1 promises the kernel exactly one query in every row.
            longest = count if asked == rows else max(count, 2)
            offsets = _offsets(asking), _offsets(held)
            output[asking], log_sum[asking] = _varlen(
                queries[asking], keys[held], values[held], offsets, (longest, keys.shape[1]),
                problem.rule, causal,
            )  # fmt: skip
    else:
        offsets = _even_offsets(queries), _even_offsets(keys)
        packed = _varlen(
            queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), offsets,
            (count, keys.shape[1]), problem.rule, causal,
        )  # fmt: skip
        output, log_sum = (x.unflatten(0, (rows, count)) for x in packed)
    heads = problem.queries.shape[1:3]
    return output.transpose(1, 2).unflatten(1, heads), log_sum.transpose(1, 2).unflatten(1, heads)


def _offsets(real: Tensor) -> Tensor:
    return F.pad(real.sum(1).cumsum(0), (1, 0)).int()


def _even_offsets(sequences: Tensor) -> Tensor:
    count, length = sequences.shape[:2]
    return torch.arange(0, count * length + 1, length, dtype=torch.int32, device=sequences.device)


def _varlen(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    rule: Rule,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The output `[queries, heads, D]` and the log of the softmax's sum `[queries, heads, 1]`."""
    tensors = queries.contiguous(), keys.contiguous(), values.contiguous()
    window = (rule.window - 1, 0) if causal and rule.window is not None else None
    # A compiler is sure to know PyTorch's kernel, which lacks only the cap.
    traced = torch.compiler.is_compiling() and rule.softcap is None
    if not traced and (kernel := flash_attn()) is not None:
        output, log_sum, _ = kernel(
            *tensors, *offsets, *longest, softmax_scale=rule.scale, causal=causal,
            window_size=window or (-1, -1), softcap=rule.softcap or 0.0, return_attn_probs=True,
        )  # fmt: skip
    else:
        left, right = window or (None, None)
        try:
            # Private, but unlike `varlen_attn` its arguments are the same from torch 2.11 on.
            output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
                *tensors, *offsets, *longest, 0.0, causal, False,
                scale=rule.scale, window_size_left=left, window_size_right=right,
            )  # fmt: skip
        except NotImplementedError:
            raise UnsupportedError(
                f"flash_attention_2 needs a CUDA GPU, but the model is on {queries.device}. "
                'Pass backend="sdpa".'
            ) from None
    # For a query with no keys, the kernel reports +inf.
    return output, log_sum.masked_fill(log_sum == torch.inf, -torch.inf).T[..., None]


def _refuse_backward(_: Tensor) -> None:
    raise UnsupportedError('kvcomp\'s flash_attention_2 has no gradient. Pass backend="sdpa".')
