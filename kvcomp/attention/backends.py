"""Choosing the kernel for a layer."""

from torch import Tensor

from kvcomp.attention import cpu, flash, masked
from kvcomp.attention.problem import Problem

BACKENDS = ("eager", "sdpa", "flash_attention_2")


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}.")


def backend_for(attn_implementation: str) -> str:
    """The back end nearest to a model's own."""
    if "flash" in attn_implementation:
        return "flash_attention_2"
    return "eager" if "eager" in attn_implementation else "sdpa"


def attend(problem: Problem, backend: str) -> Tensor:
    """`[B, H, G, Q, D]`. What a back end cannot compute exactly goes to the next that can."""
    if backend == "flash_attention_2" and flash.handles(problem):
        return flash.attend(problem)
    fused = backend != "eager" and problem.rule.softcap is None
    if fused and cpu.handles(problem):
        return cpu.attend(problem)
    return masked.attend(problem, fused and problem.rule.sinks is None)
