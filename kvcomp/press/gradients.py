"""When a press's work is recorded for a backward pass. See docs/training.md.

A press runs with gradients on if the model's call does. It may turn them off for the part in which
it only chooses. Whatever then handles the entries themselves turns them on again, so that a choice
made under `torch.no_grad()` does not cut what is kept from the graph.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from kvcomp.cache.gradients import gradients_on

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

# What torch says of `numpy()`, `out=`, `deepcopy` and some writes in place, if there is a graph.
_AUTOGRAD_REFUSAL = re.compile("requires grad|graph leaves|modified inplace")


def in_present_mode(function: Function) -> Function:
    """For a function that is called later: it has gradients then if they are on now."""
    return cast(Function, gradients_on(torch.is_grad_enabled())(function))


def in_calls_mode(method: Function) -> Function:
    """Decorate a view's method, so that it has gradients whenever the model's call has."""

    @wraps(method)
    def tracking(view: Any, *args: Any, **kwargs: Any) -> Any:
        if not view._inputs.has_gradients:
            return method(view, *args, **kwargs)
        with gradients_on():
            return method(view, *args, **kwargs)

    return cast(Function, tracking)


def holds_parameters(values: Any) -> bool:
    """Whether a tensor that needs a gradient is among them, or in a module, list or dict there."""
    return any(tensor.requires_grad for tensor in _tensors_in(values, set()))


def _tensors_in(value: Any, visited: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping | list | tuple) and id(value) not in visited:
        visited.add(id(value))
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part, visited)


def with_gradients_if_possible(press: Any, step: Callable[[], Result]) -> Result:
    """Run a step of a press. If autograd refuses its code, run it again without, and say so."""
    try:
        return step()
    except RuntimeError as error:
        if not (torch.is_grad_enabled() and _AUTOGRAD_REFUSAL.search(str(error))):
            raise
        cause = str(error)
    with torch.no_grad():
        result = step()
    warnings.warn(
        f"{type(press).__name__} cannot run with gradients on, so it ran without. They still flow "
        "through the entries that it keeps unchanged, but not through its edits, bias or notes. "
        f"If you are not training, call the model under torch.no_grad(). The cause: {cause}",
        stacklevel=1,
    )
    return result
