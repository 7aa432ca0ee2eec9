"""Choosing the kernel for a layer. A kernel is a module with `handles` and `attend`."""

import torch
from torch import Tensor

from kvcomp.attention import cpu, cpu_sdpa, flash, gather, masked, tiled
from kvcomp.attention.interface import AttentionInput

BACKENDS = ("eager", "sdpa", "flash_attention_2")
FASTEST = "fastest"  # FlashAttention-2 wherever it can run, and SDPA elsewhere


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
    if backend == "eager":
        return masked.attend(inputs, fused=False)
    if backend == "flash_attention_2" or (backend == FASTEST and _suits_flash(inputs)):
        # FlashAttention-2 takes a call for each segment, which only many queries are worth.
        many_queries = inputs.queries.shape[3] > gather.BEST_UP_TO_QUERIES
        if not (many_queries and flash.handles(inputs)) and gather.handles(inputs):
            return gather.attend(inputs)
        if flash.handles(inputs):
            return flash.attend(inputs)
    if backend == FASTEST and not _suits_cpu_sdpa(inputs) and cpu.handles(inputs):
        return cpu.attend(inputs)
    if cpu_sdpa.handles(inputs):
        return cpu_sdpa.attend(inputs)
    if tiled.handles(inputs):
        return tiled.attend(inputs)
    return masked.attend(inputs, fused=True)


def _suits_cpu_sdpa(inputs: AttentionInput) -> bool:
    return inputs.queries.shape[3] > cpu.BEST_UP_TO_QUERIES and cpu_sdpa.handles(inputs)


def _suits_flash(inputs: AttentionInput) -> bool:
    tensors = (inputs.queries, inputs.tail_keys, inputs.tail_values)
    return (
        inputs.queries.is_cuda
        and inputs.queries.dtype in (torch.float16, torch.bfloat16)
        and not any(tensor.requires_grad for tensor in tensors)
        and gather.is_ampere_or_newer(inputs.queries.device)
    )
