"""A CPU stand-in for FlashAttention-2's forward kernels, which enforces their contract."""

import contextlib
import sys
import types
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import torch

from kvcomp.attention.gpu import flash


class Call(NamedTuple):
    queries: torch.Size
    keys: torch.Size
    splits_keys: bool  # whether the real kernel may spread one sequence's keys over the GPU


def attention(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, window, softcap=0.0):
    """Over sequences that lie end to end, or without offsets over `[B, T, heads, D]`."""
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert k.shape == v.shape and q.shape[-1] == k.shape[-1] <= 256
    assert q.shape[-1] % 8 == 0 and q.shape[-2] % k.shape[-2] == 0
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    rule = scale, causal, window, softcap
    if cu_q is None:
        assert cu_k is None and q.ndim == k.ndim == 4 and len(q) == len(k) > 0
        rows = [_sequence(*tensors, *rule) for tensors in zip(q, k, v, strict=True)]
        return tuple(torch.stack(x) for x in zip(*rows, strict=True))

    assert q.ndim == k.ndim == 3 and len(cu_q) == len(cu_k) > 1
    for offsets, tensor, longest in ((cu_q, q, max_q), (cu_k, k, max_k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert offsets[0] == 0 and offsets[-1] <= len(tensor) > 0
        assert offsets.diff().min() >= 0 and offsets.diff().max() <= longest
        assert isinstance(longest, int)
    if max_q == 1:
        assert (cu_q.diff() == 1).all() and cu_q[-1] == len(q), "it assumes one query in every row"

    # What lies beyond the last offset is never written.
    output, lse = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        output[q0:q1], lse[:, q0:q1] = _sequence(q[q0:q1], k[k0:k1], v[k0:k1], *rule)
    return output, lse


def _sequence(q, k, v, scale, causal, window, softcap):
    """The output `[Q, heads, D]` and the LSE `[heads, Q]`."""
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("qhgd,thd->hgqt", grouped, k.float()) * scale
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    # Bottom-right: the last query lines up with the last key.
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if causal or window[1] == 0:
        logits = logits.masked_fill(age < 0, -torch.inf)
    if window[0] >= 0:
        logits = logits.masked_fill(age > window[0], -torch.inf)
    lse = logits.logsumexp(-1)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # for a query with no keys
    output = torch.einsum("hgqt,thd->qhgd", (logits - lse[..., None]).exp(), v.float())
    return output.flatten(1, 2).to(q.dtype).contiguous(), lse.flatten(0, 1)


@contextlib.contextmanager
def installed(provider):
    """Stand in for "torch"'s kernel or for the "flash_attn" package; yields the list of calls."""
    calls = []

    def call(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, window, softcap=0.0):
        swapped = max_q == 1 and q.shape[-2] > k.shape[-2] and max(window) < 0
        calls.append(Call(q.shape, k.shape, cu_q is None or swapped))
        return attention(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, window, softcap)

    def aten(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
        assert dropout == 0 and not debug
        sides = [window.pop(f"window_size_{side}", None) for side in ("left", "right")]
        assert not window
        sides = [-1 if side is None else side for side in sides]
        result = call(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, sides)
        return *result, *(torch.empty(0) for _ in range(3))

    def varlen_func(*args, softmax_scale, causal, window_size, softcap, return_attn_probs):
        assert return_attn_probs
        return *call(*args, softmax_scale, causal, window_size, softcap), None

    def func(q, k, v, **options):
        return varlen_func(q, k, v, None, None, q.shape[1], k.shape[1], **options)

    module = types.SimpleNamespace(flash_attn_varlen_func=varlen_func, flash_attn_func=func)
    with contextlib.ExitStack() as undo:
        undo.callback(flash.flash_attn.cache_clear)
        with mock.patch.dict(sys.modules, flash_attn=module if provider == "flash_attn" else None):
            flash.flash_attn.cache_clear()
            flash.flash_attn()
        if provider == "torch":
            library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
            library.impl("_flash_attention_forward", aten, "CPU")
        yield calls
