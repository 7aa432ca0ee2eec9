"""When a press's work is recorded for a backward pass. See docs/training.md.

A press runs with gradients on if the model's call does. It may turn them off for the part in which
it only chooses. Whatever then handles the entries themselves turns them on again, so that a choice
made under `torch.no_grad()` does not cut what is kept from the graph. What a press
*computes* and stores with gradients off has no graph, so a backward pass that needs it is refused.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from kvcomp.cache.gradients import gradients_on, refusing_backward
from kvcomp.errors import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

# What torch says of `numpy()`, `out=`, `deepcopy` and some writes in place, if there is a graph.
_AUTOGRAD_REFUSAL = re.compile("requires grad|graph leaves|modified inplace")
_running: ContextVar[Any] = ContextVar("kvcomp_running_press", default=None)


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


def stored_by(view: Any, tensor: Tensor, replaced: Tensor | None = None) -> Tensor:
    """A tensor that a press is about to store. If it was made with the call's gradients turned off,
    there is no telling what it depends on, so it refuses the gradient of all that it might.
    So does one that has no graph, where the keys or values that it has `replaced` had one.
    """
    is_cut = replaced is not None and replaced.requires_grad and not tensor.requires_grad
    if (torch.is_grad_enabled() and not is_cut) or not view._inputs.has_gradients:
        return tensor
    # A slice that is taken without gradients still says that it requires them.
    if tensor.grad_fn is not None or (tensor.requires_grad and tensor._base is None):
        return tensor
    press = _running.get()
    own = [] if press is None else [vars(part) for part in press.walk()]
    candidates = [view.keys, view.values, view._bias, view.notes, view._inputs.parts.decoder, own]
    if not (sources := [x for x in _tensors_in(candidates, set()) if x.requires_grad]):
        return tensor
    reason = (
        f"This gradient would be incomplete: {type(press).__name__} stores numbers in layer "
        f"{view.index} that it computed without gradients, as a fit or NumPy code does. Compute "
        "them in torch with gradients on. Or treat the context as a constant, by feeding it under "
        "torch.no_grad()."
    )
    with gradients_on():
        return refusing_backward(tensor.detach(), sources, reason)


def with_gradients_if_possible(
    press: Any,
    step: Callable[[], Result],
    views: Callable[[Result], tuple[Sequence[Any], Sequence[Any]]],
) -> Result:
    """Run a step of a press. If autograd refuses its code, run it again without, and say so.

    Such code is `tensor.numpy()` or `out=`. If the step only chooses, the gradient is still exact.

    `views` gives the views that the step was shown, and those that it has left.
    """
    before = _running.set(press)
    try:
        try:
            return step()
        except RuntimeError as error:
            if not (torch.is_grad_enabled() and _AUTOGRAD_REFUSAL.search(str(error))):
                raise
            cause = f"{type(press).__name__} cannot run with gradients on ({error})"
        with torch.no_grad():
            result = step()
            _mark_lost_graphs(*views(result), cause)
    finally:
        _running.reset(before)
    warnings.warn(
        f"{cause}, so it ran again without. If you are not training, save that time: call the "
        "model under torch.no_grad().",
        stacklevel=1,
    )
    return result


def _mark_lost_graphs(shown: Sequence[Any], left: Sequence[Any], cause: str) -> None:
    """`edit` and `extend` see to their own tensors. That leaves notes, and writes in place."""
    if any(view.is_edited for view in shown):  # the first attempt may have written too
        raise UnsupportedError(
            f"{cause}, and it cannot run again without, as it writes to the keys or values in "
            "place. Return layer.edit(...), or call the model under torch.no_grad()."
        )
    for view in (x._source for x in left if hasattr(x, "_source")):
        floats = {name: x for name, x in view.notes.items() if x.is_floating_point()}
        view.notes.update({name: stored_by(view, note) for name, note in floats.items()})
