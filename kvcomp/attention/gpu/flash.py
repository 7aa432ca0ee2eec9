"""FlashAttention-2, which takes offsets and no mask: one call for all heads of a segment.

Nothing here waits for the device, so a step can be compiled or recorded.
"""

import importlib
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.gpu import samples, triton_launch
from kvcomp.attention.inputs import AttentionInput, AttentionRule, Layout
from kvcomp.attention.merge import Partial, with_segments
from kvcomp.cache.addresses import plain_storage
from kvcomp.cache.gradients import refusing_backward
from kvcomp.cache.segment import Segment
from kvcomp.errors import UnsupportedError

_DTYPES = (torch.float16, torch.bfloat16)

# Of `[B, T]` tokens: the rows and columns of all, the real ones first, and the rows' offsets there.
_Packing = tuple[tuple[Tensor, Tensor], Tensor]


def handles(inputs: AttentionInput) -> bool:
    """Whether offsets can say what is visible. The kernel's window counts slots, not positions."""
    size = inputs.tail_keys.shape[-1]
    return (
        inputs.future_mask is None
        and not (inputs.plan.masked or inputs.plan.biased)
        and not (inputs.windowed and (inputs.has_segments or inputs.layout.padded))
        and not (inputs.absorbed or (inputs.windowed and inputs.rule.chunked))
        and (inputs.rule.softcap is None or flash_attn() is not None)
        and size == inputs.tail_values.shape[-1] <= 256
        and size % 8 == 0
        and _passes_first_use(inputs)
    )


def attend(inputs: AttentionInput) -> Tensor:
    if inputs.queries.dtype not in _DTYPES:
        raise UnsupportedError(
            f"flash_attention_2 needs float16 or bfloat16, not {inputs.queries.dtype}."
            ' Load the model in half precision, or pass backend="sdpa".'
        )
    with torch.no_grad():
        tail = _over_padded_tails(inputs) if inputs.layout.padded else _over_tails(inputs)
        output = with_segments(inputs, tail, _over_segment)
    if inputs.needs_gradient:
        reason = 'kvcomp\'s flash_attention_2 has no gradient. Pass backend="sdpa".'
        return refusing_backward(output, inputs.tensors(), reason)
    return output


@cache
def flash_attn() -> Any:
    """The flash-attn package, or None unless it is installed and loads."""
    try:
        package = importlib.import_module("flash_attn")
    except ImportError:
        return None
    return package if hasattr(package, "flash_attn_varlen_func") else None


def _passes_first_use(inputs: AttentionInput) -> bool:
    """Compare each way in which this file calls the kernel. A graph cannot wait for that."""
    queries, device = inputs.queries, inputs.queries.device
    if torch.compiler.is_compiling() or triton_launch.is_capturing(device):
        return True
    if not (queries.dtype in _DTYPES and triton_launch.is_ampere_or_newer(device)):
        return True  # the caller named this back end, so `attend` is to refuse it and say why

    def ours_and_expected() -> tuple[Tensor, Tensor]:
        storages = [] if inputs.windowed else [plain_storage(queries.dtype)]
        pairs = [
            samples.ours_and_expected(attend, inputs, storages, count, padded, sharers=2)
            for count in (1, 2)
            for padded in ([False] if inputs.windowed else [False, True])
        ]
        ours, expected = map(torch.cat, zip(*pairs, strict=True))
        return ours, expected

    variant = (queries.dtype, *queries.shape[1:3], queries.shape[4])
    variant += (inputs.windowed, inputs.rule.softcap is None)
    return triton_launch.passes_first_use("FlashAttention-2", variant, device, ours_and_expected)


def _over_segment(queries: Tensor, segment: Segment, _: Any, rule: AttentionRule) -> Partial:
    """Each head of the segment is a sequence of one query, whose heads are all its real queries.

    The kernel spreads a sequence's keys over the GPU only if it has one query and several heads.
    It then turns those heads back into queries, so the keys are still read once for a whole tile.
    """
    by_head = queries.transpose(0, 1)  # [H, rows, G, Q, D]
    folded = by_head.flatten(1, 3)
    count = folded.shape[1]
    output, lse = _kernel(
        folded.expand(-1, max(2, count), -1).contiguous(),
        segment.keys[:, None],
        segment.values[:, None],
        (torch.arange(len(folded) + 1, dtype=torch.int32, device=folded.device), segment.indptr),
        (1, max(segment.lengths)),
        rule,
        causal=False,
    )
    output, lse = (
        x[:, :count].unflatten(1, by_head.shape[1:4]).transpose(0, 1) for x in (output, lse)
    )
    return output, lse


def _over_tails(inputs: AttentionInput) -> Partial:
    """The tails are read where they lie. Queries are the last keys: causality is bottom-right."""
    queries, keys, values = _tokens_first(inputs)
    longest = queries.shape[1], keys.shape[1]
    causal = longest[0] > 1 or inputs.windowed
    return _heads_first(_kernel(queries, keys, values, None, longest, inputs.rule, causal), inputs)


def _over_padded_tails(inputs: AttentionInput) -> Partial:
    """The real tokens are copied end to end. Padding comes last, where no offset reaches it."""
    queries, keys, values = _tokens_first(inputs)
    layout, traced = inputs.layout, torch.compiler.is_compiling()
    packings = _packings(layout) if traced else layout.once(_packings, _packings, layout)
    (asking, query_offsets), (held, key_offsets) = packings
    count = queries.shape[1]
    packed = _kernel(
        queries[:, 0].contiguous() if count == 1 else queries[asking],
        keys[held],
        values[held],
        (query_offsets, key_offsets),
        (count, keys.shape[1]),
        inputs.rule,
        causal=count > 1,
    )
    if count == 1:
        return _heads_first((packed[0][:, None], packed[1][:, None]), inputs)
    padding = (layout.query_positions < 0)[:, :, None, None]
    output, lse = (x.new_empty(*queries.shape[:2], *x.shape[1:]) for x in packed)
    output[asking], lse[asking] = packed
    unpacked = output.masked_fill_(padding, 0), lse.masked_fill_(padding, -torch.inf)
    return _heads_first(unpacked, inputs)


def _packings(layout: Layout) -> tuple[_Packing, _Packing]:
    """Of the queries and of the tails."""
    asking = layout.query_positions >= 0
    if asking.shape[1] == 1:  # a longest query of 1 promises the kernel one query in every row
        asking = torch.ones_like(asking)
    return _real_first(asking), _real_first(layout.tail_positions >= 0)


def _real_first(real: Tensor) -> _Packing:
    order = (~real).flatten().int().argsort(stable=True)
    offsets = F.pad(real.sum(1).cumsum(0), (1, 0)).int()
    return (order // real.shape[1], order % real.shape[1]), offsets


def _tokens_first(inputs: AttentionInput) -> tuple[Tensor, Tensor, Tensor]:
    """Queries `[B, Q, H * G, D]`, and the tails' keys and values `[B, T, H, D]`."""
    tensors = inputs.queries.flatten(1, 2), inputs.tail_keys, inputs.tail_values
    queries, keys, values = (x.transpose(1, 2) for x in tensors)
    return queries, keys, values


def _heads_first(partial: Partial, inputs: AttentionInput) -> Partial:
    output, lse = (x.transpose(1, 2).unflatten(1, inputs.queries.shape[1:3]) for x in partial)
    return output, lse


def _kernel(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: tuple[Tensor, Tensor] | None,
    longest: tuple[int, int],
    rule: AttentionRule,
    causal: bool,
) -> Partial:
    """The output `[..., heads, D]` and its LSE `[..., heads, 1]`.

    Tensors are `[tokens, heads, D]` with `offsets`, and `[B, tokens, heads, D]` without.
    """
    tensors = [x if x.stride(-1) == 1 else x.contiguous() for x in (queries, keys, values)]
    window = (rule.window - 1, 0) if causal and rule.window is not None else None
    # A compiler is sure to know PyTorch's kernel, which lacks only the cap.
    traced = torch.compiler.is_compiling() and rule.softcap is None
    if not traced and (package := flash_attn()) is not None:
        kernel = package.flash_attn_varlen_func if offsets else package.flash_attn_func
        output, lse, _ = kernel(
            *tensors, *(offsets + longest if offsets else ()), softmax_scale=rule.scale,
            causal=causal, window_size=window or (-1, -1), softcap=rule.softcap or 0.0,
            return_attn_probs=True,
        )  # fmt: skip
    else:
        left, right = window or (None, None)
        try:
            # Private, but unlike `varlen_attn` its arguments are the same from torch 2.11 on.
            output, lse, *_ = torch.ops.aten._flash_attention_forward(
                *tensors, *(offsets or (None, None)), *longest, 0.0, causal, False,
                scale=rule.scale, window_size_left=left, window_size_right=right,
            )  # fmt: skip
        except NotImplementedError:
            raise UnsupportedError(
                f"flash_attention_2 needs a CUDA GPU, but the model is on {queries.device}. "
                'Pass backend="sdpa".'
            ) from None
    # For a query with no keys, the kernel reports +inf.
    return output, lse.masked_fill(lse == torch.inf, -torch.inf).mT[..., None]
