"""FlashAttention-2, which takes offsets and no mask: one call for all heads of a segment."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.interface import AttentionInput, fold_rows, unfold_rows
from kvcomp.attention.merge import Partial, with_segments
from kvcomp.attention.rule import AttentionRule
from kvcomp.cache.segment import Segment
from kvcomp.errors import UnsupportedError


def handles(inputs: AttentionInput) -> bool:
    """Whether offsets can say what is visible. The kernel's window counts slots, not positions."""
    size = inputs.tail_keys.shape[-1]
    return (
        inputs.future_mask is None
        and not (inputs.reads.masked or inputs.reads.biased)
        and (inputs.has_segments or not inputs.layout.static)
        and not (inputs.windowed and (inputs.has_segments or inputs.layout.padded))
        and (inputs.rule.softcap is None or flash_attn() is not None)
        and size == inputs.tail_values.shape[-1] <= 256
        and size % 8 == 0
    )


def attend(inputs: AttentionInput) -> Tensor:
    if inputs.queries.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(
            f"flash_attention_2 needs float16 or bfloat16, not {inputs.queries.dtype}."
            ' Load the model in half precision, or pass backend="sdpa".'
        )
    with torch.no_grad():
        # A decode step's tail is a few tokens, and packing it would wait for the device.
        short = inputs.has_segments and (inputs.layout.static or inputs.queries.shape[3] == 1)
        tail = _over_short_tail(inputs) if short else _over_tail(inputs)
        output = with_segments(inputs, tail, _over_segment)
    if inputs.queries.requires_grad:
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


def _over_segment(queries: Tensor, segment: Segment, _: Any, rule: AttentionRule) -> Partial:
    """Each head of the segment is a sequence, with its query group as the heads."""
    rows, heads, group, count, size = queries.shape
    folded = fold_rows(queries).transpose(1, 2)  # [H, rows * Q, G, D]
    if count == 1:  # only sequences of one query get the split-KV kernel, so rows become heads
        folded = folded.reshape(heads, 1, rows * group, size)
    output, log_sum = _varlen(
        folded.flatten(0, 1),
        segment.keys[:, None],
        segment.values[:, None],
        (_even_offsets(folded), segment.indptr),
        (folded.shape[1], max(segment.lengths)),
        rule,
        causal=False,
    )
    output, log_sum = (
        unfold_rows(x.reshape(heads, rows * count, group, -1).transpose(1, 2), rows)
        for x in (output, log_sum)
    )
    return output, log_sum


def _over_short_tail(inputs: AttentionInput) -> Partial:
    layout, rows = inputs.layout, inputs.queries.shape[:2]
    logits = inputs.rule.logits(inputs.queries.flatten(0, 1), inputs.tail_keys.flatten(0, 1))
    hidden = ~inputs.rule.visible(layout.query_positions, layout.tail_positions)[:, None, None]
    logits = logits.unflatten(0, rows).masked_fill(hidden, torch.finfo(logits.dtype).min)
    weights = logits.softmax(-1).flatten(2, 3).to(inputs.tail_values.dtype)
    return (weights @ inputs.tail_values).unflatten(2, logits.shape[2:4]), logits.logsumexp(
        -1, True
    )


def _over_tail(inputs: AttentionInput) -> Partial:
    """Each row is a sequence. Its queries are its last keys, so causality is bottom-right."""
    layout = inputs.layout
    queries = inputs.queries.flatten(1, 2).transpose(1, 2)  # [B, Q, H * G, D]
    keys, values = inputs.tail_keys.transpose(1, 2), inputs.tail_values.transpose(1, 2)
    rows, count = queries.shape[:2]
    causal = count > 1 or inputs.windowed  # unbounded, one query takes the split-KV kernel
    if layout.padded:
        asking, held = layout.query_positions >= 0, layout.tail_positions >= 0
        output = torch.zeros_like(queries)
        log_sum = torch.full((*queries.shape[:3], 1), -torch.inf, device=queries.device)
        if asked := int(asking.sum()):
            # A longest query of 1 promises the kernel exactly one query in every row.
            longest = count if asked == rows else max(count, 2)
            offsets = _offsets(asking), _offsets(held)
            output[asking], log_sum[asking] = _varlen(
                queries[asking], keys[held], values[held], offsets, (longest, keys.shape[1]),
                inputs.rule, causal,
            )  # fmt: skip
    else:
        offsets = _even_offsets(queries), _even_offsets(keys)
        packed = _varlen(
            queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), offsets,
            (count, keys.shape[1]), inputs.rule, causal,
        )  # fmt: skip
        output, log_sum = (x.unflatten(0, (rows, count)) for x in packed)
    heads = inputs.queries.shape[1:3]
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
    rule: AttentionRule,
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
