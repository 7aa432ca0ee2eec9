"""Choosing the kernel for a layer. A kernel is a module with `handles` and `attend`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention import reference as masked
from kvcomp.attention import tiled
from kvcomp.attention.cpu import ragged as cpu_gather
from kvcomp.attention.cpu import sdpa as cpu_sdpa
from kvcomp.attention.gpu import flash, triton_launch
from kvcomp.attention.gpu import ragged as gather
from kvcomp.attention.inputs import AttentionInput
from kvcomp.attention.plan import AttentionPlan
from kvcomp.cache.segment import TAIL_LIMIT
from kvcomp.model.projections import LatentMaps

BACKENDS = ("eager", "sdpa", "flash_attention_2")
FASTEST = "fastest"  # kvcomp's CPU and GPU kernels wherever they can run, and SDPA elsewhere

_FEW_CALLS = 2  # of FlashAttention-2 in a layer, besides that for the tails
_MANY_QUERIES = 256  # in each row; more are worth a call for each segment


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}.")


def backend_for(attn_implementation: str) -> str:
    """The back end for a model whose caller has named none."""
    if "flash" in attn_implementation:
        return "flash_attention_2"
    return "eager" if "eager" in attn_implementation else FASTEST


def attend(inputs: AttentionInput, backend: str) -> Tensor:
    """`[B, H, G, Q, D]`. What a kernel cannot compute exactly goes to the next that can."""
    if inputs.rule.latent is not None:
        return _over_latents(inputs, inputs.rule.latent, partial(_attend, backend=backend))
    return _attend(inputs, backend)


def _attend(inputs: AttentionInput, backend: str) -> Tensor:
    kernel = gpu_kernel(inputs, backend)
    if inputs.fixed is not None and kernel is not gather:
        inputs.fixed.recordable = False
        idle = [()] * (len(inputs.queries) - len(inputs.plan.stacks))
        inputs = replace(inputs, plan=AttentionPlan([*inputs.plan.stacks, *idle]), fixed=None)
    if kernel is not None:
        return kernel.attend(inputs)
    if backend == "eager":
        return masked.attend(inputs, fused=False)
    if backend == FASTEST and not _is_best_for_cpu_sdpa(inputs) and cpu_gather.handles(inputs):
        return cpu_gather.attend(inputs)
    if cpu_sdpa.handles(inputs):
        return cpu_sdpa.attend(inputs)
    if tiled.handles(inputs):
        return tiled.attend(inputs)
    return masked.attend(inputs, fused=True)


def _is_best_for_cpu_sdpa(inputs: AttentionInput) -> bool:
    return inputs.queries.shape[3] > cpu_gather.BEST_UP_TO_QUERIES and cpu_sdpa.handles(inputs)


def gpu_kernel(inputs: AttentionInput, backend: str) -> ModuleType | None:
    """`flash` or `gather`, or None if the back end or the input rules out both."""
    if backend not in (FASTEST, "flash_attention_2"):
        return None
    suitable = _suits_gpu_kernels(inputs)
    flash_can = (suitable or backend == "flash_attention_2") and flash.handles(inputs)
    if flash_can and _is_best_for_flash(inputs):
        return flash
    if suitable and gather.handles(inputs):
        return gather
    if inputs.has_segments and inputs.queries.is_cuda and not torch.compiler.is_compiling():
        triton_launch.warn_once(
            "kvcomp reads this compressed cache segment by segment, which is slow. Its Triton "
            "kernel needs an NVIDIA GPU from Ampere on, half precision, no gradient, heads of at "
            "most 512 channels, no narrowed keys, and no codec but kvcomp's own."
        )
    return flash if flash_can else None


def _suits_gpu_kernels(inputs: AttentionInput) -> bool:
    return (
        inputs.queries.dtype in (torch.float16, torch.bfloat16)
        and not inputs.needs_gradient
        and triton_launch.is_ampere_or_newer(inputs.queries.device)
    )


def _is_best_for_flash(inputs: AttentionInput) -> bool:
    """It takes a call for each segment, decodes none in place, and copies padded tails."""
    reads, layout = inputs.plan, inputs.layout
    if reads.coded or inputs.fixed is not None:  # a graph would keep this context's addresses
        return False
    if not inputs.has_segments or layout.static or inputs.queries.shape[3] > _MANY_QUERIES:
        return True
    if len(reads.by_rows) > 1 or (layout.padded and inputs.tail_keys.shape[2] > TAIL_LIMIT):
        return False
    return sum(len(read.segments(inputs.layer)) for read in reads.by_rows[0][1]) <= _FEW_CALLS


# ---- Attention over latents, by the ordinary kernels. `model/projections.py` has the arithmetic.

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
