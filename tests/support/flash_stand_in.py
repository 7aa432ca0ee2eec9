"""A CPU stand-in for the FlashAttention-2 varlen kernel, which enforces its contract."""

import contextlib
import sys
import types
from itertools import pairwise
from unittest import mock

import torch

from kvcomp.attention import flash


def varlen(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, window, softcap=0.0):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256
    assert q.shape[2] % 8 == 0 and q.shape[1] % k.shape[1] == 0
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    for offsets, tensor, longest in ((cu_q, q, max_q), (cu_k, k, max_k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert offsets[0] == 0 and offsets[-1] == len(tensor) > 0
        assert offsets.diff().min() >= 0 and offsets.diff().max() <= longest
        assert isinstance(longest, int)
    assert len(cu_q) == len(cu_k) > 1
    assert max_q > 1 or (cu_q.diff() == 1).all(), "the one-query path assumes one in every row"

    output = torch.zeros_like(q)
    log_sum = torch.full((q.shape[1], len(q)), torch.inf)  # what a row with no keys reports
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for x in (k, v))
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        for i in range(q0, q1):
            own = k1 - (q1 - i)  # bottom-right: the last query lines up with the last key
            first = k0 if window[0] < 0 else max(k0, own - window[0])
            last = own + 1 if causal or window[1] == 0 else k1
            if last > first:
                logits = torch.einsum("hd,thd->ht", q[i].float(), k[first:last]) * scale
                logits = torch.tanh(logits / softcap) * softcap if softcap else logits
                output[i] = torch.einsum("ht,thd->hd", logits.softmax(-1), v[first:last])
                log_sum[:, i] = logits.logsumexp(-1)
    return output, log_sum


@contextlib.contextmanager
def installed(provider):
    """Stand in for "torch"'s kernel or for the "flash_attn" package; yields the list of calls."""
    calls = []

    def aten(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
        assert dropout == 0 and not debug
        sides = [window.pop(f"window_size_{side}", None) for side in ("left", "right")]
        assert not window
        calls.append((q.shape, k.shape))
        sides = [-1 if side is None else side for side in sides]
        result = varlen(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, sides)
        return *result, *(torch.empty(0) for _ in range(3))

    def package(*args, softmax_scale, causal, window_size, softcap, return_attn_probs):
        assert return_attn_probs
        calls.append((args[0].shape, args[1].shape))
        return *varlen(*args, softmax_scale, causal, window_size, softcap), None

    module = types.SimpleNamespace(flash_attn_varlen_func=package)
    with contextlib.ExitStack() as undo:
        undo.callback(flash.flash_attn.cache_clear)
        with mock.patch.dict(sys.modules, flash_attn=module if provider == "flash_attn" else None):
            flash.flash_attn.cache_clear()
            flash.flash_attn()
        if provider == "torch":
            library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
            library.impl("_flash_attention_forward", aten, "CPU")
        yield calls
