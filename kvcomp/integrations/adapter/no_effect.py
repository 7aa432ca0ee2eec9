"""Telling the user when a block's press cannot have a part in what they measure."""

import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kvcomp.integrations.adapter.state import CacheState
from kvcomp.press.base import Press, attributes

_TWO_CALLS = (
    "Feed the context in one call with a cache, and what is to be scored in a second call on "
    "that cache: see 'Losses and log-likelihoods' in docs/generate.md."
)


def warn_of_uncompressed_output(press: Press, kwargs: Mapping[str, Any], has_cache: bool) -> None:
    """For the call that is compressed. One that asks for no cache is made for its output."""
    if kwargs.get("labels") is not None or not (has_cache or kwargs.get("use_cache")):
        warnings.warn(
            f"{type(press).__name__} compresses the cache after attention has read it, so this "
            f"call's logits and loss are the uncompressed model's, at any ratio. {_TWO_CALLS}",
            stacklevel=1,
        )


def warn_of_one_token(press: Press) -> None:
    warnings.warn(
        f"{type(press).__name__} compresses the cache after the prompt has given the first new "
        f"token, so with max_new_tokens=1 the result is the uncompressed model's. {_TWO_CALLS}",
        stacklevel=1,
    )


def warn_of_no_block(press: Press | None) -> None:
    call = "kvcomp.attach(model)" if press is None else "press(model)"
    warnings.warn(f"`{call}` alone does nothing. Write `with {call}:`.", stacklevel=1)


def warn_of_no_call(press: Press) -> None:
    warnings.warn(
        f"{type(press).__name__} did not run: the model was not called inside its `with` block. "
        "A later call, such as that of a thread which outlives the block, is not compressed.",
        stacklevel=1,
    )


def check_same_press(state: CacheState, press: Press) -> None:
    """A later call is not compressed, which is as asked only under the press that has run."""
    name = type(press).__name__
    advice = "Pass an empty cache, or go on under `kvcomp.attach(model)`."
    if state.pressed_by is None:
        warnings.warn(
            f"{name} does not run: this cache is compressed already. {advice}", stacklevel=1
        )
    elif state.pressed_by != settings_of(press):
        earlier, _ = state.pressed_by
        raise ValueError(
            f"{name} would not run: {earlier} has compressed this cache already"
            f"{', with other settings' if earlier == name else ''}. {advice}"
        )


def settings_of(press: Press) -> tuple[str, dict[str, Any]]:
    """Its class and its constructor's arguments, as they are now."""
    names: set[str] = set()
    for base in type(press).__mro__:  # a subclass may pass `**kwargs` on
        if (code := getattr(inspect.unwrap(base.__init__), "__code__", None)) is not None:  # type: ignore[misc]
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    own = {name: _comparable(value) for name, value in attributes(press).items() if name in names}
    return type(press).__name__, own


def _comparable(value: Any) -> Any:
    if isinstance(value, Press):
        return settings_of(value)
    if isinstance(value, Mapping):
        return _comparable(list(value.items()))
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, Tensor):
        return value.shape, value.detach().float().nan_to_num(0, 0, 0).sum().item()
    if value is None or isinstance(value, str | int | float | os.PathLike):
        return value
    return type(value).__name__
