"""What a backward pass makes of a fit: it is a constant that was added to the entries."""

import warnings

import torch
from torch import Tensor


def as_constant_offset(fitted: Tensor, original: Tensor) -> Tensor:
    """The numbers of `fitted`, whose gradient goes to `original` unchanged.

    The fit's own derivative would need the attention of every replay, which is quadratic in memory.
    """
    if not (torch.is_grad_enabled() and original.requires_grad):
        return fitted
    result = fitted.detach() + (original - original.detach()).to(fitted.dtype)
    result.register_hook(_warn)
    return result


def _warn(gradient: Tensor) -> None:
    warnings.warn(
        "This gradient passes through entries that a press has fitted. It treats the fitted change "
        "as a constant, so it leaves out how the fit itself depends on the context.",
        stacklevel=1,
    )
