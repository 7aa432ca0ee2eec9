"""Spreading a decode step's linear layers over the CPU's threads.

With a few rows, MKL leaves a product to one thread on some processors, and that thread cannot
read the weights as fast as memory gives them. A batch of products gets a thread for each.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_ROWS = 64
_LEAST_WEIGHTS = 2**16  # a smaller layer is done before a second thread has started


@contextmanager
def spread_linears(model: nn.Module) -> Iterator[None]:
    """For one block, in which the weights do not change. Nothing is copied."""
    helps = torch.backends.mkl.is_available() and not torch.is_autocast_enabled("cpu")
    threads = torch.get_num_threads() if helps else 1
    spread = []
    try:
        for module in model.modules():
            if _is_plain(module) and (parts := math.gcd(threads, len(module.weight))) > 1:
                blocks = module.weight.detach().unflatten(0, (parts, -1))
                vars(module)["forward"] = partial(_forward, module, blocks, module.bias)
                spread.append(module)
        yield
    finally:
        for module in spread:
            del vars(module)["forward"]


def _is_plain(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Not quantised, offloaded, or changed by a hook."""
    if type(module) is not nn.Linear or "forward" in vars(module) or module._forward_pre_hooks:
        return False
    weight = module.weight
    dense = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return dense and weight.is_contiguous() and weight.numel() >= _LEAST_WEIGHTS


def _forward(module: nn.Linear, blocks: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    parts, _, width = blocks.shape
    rows = input.numel() // width
    if rows == 1:
        output = torch.bmm(blocks, input.reshape(1, width).mT.expand(parts, -1, -1))
    elif 1 < rows <= _MOST_ROWS:
        output = torch.bmm(input.reshape(rows, width).expand(parts, -1, -1), blocks.mT)
        output = output.transpose(0, 1)
    else:
        return F.linear(input, module.weight, bias)
    output = output.reshape(*input.shape[:-1], -1)
    return output if bias is None else output + bias
