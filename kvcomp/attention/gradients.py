"""Backward passes for what is computed without an autograd graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kvcomp.errors import UnsupportedError


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, which saves nothing for a backward pass, and runs again in one."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def refusing_backward(output: Tensor, sources: Iterable[Tensor], reason: str) -> Tensor:
    """A copy of `output` that raises if the gradient of any of its `sources` is asked for."""
    return _Refusal.apply(reason, output, *sources)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.reason = reason
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise UnsupportedError(ctx.reason)
