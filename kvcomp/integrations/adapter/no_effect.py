"""Refusing a loss or a score in which a block's press cannot have had a part."""

import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kvcomp.integrations.adapter.state import CacheState
from kvcomp.press.base import Press, attributes

TWO_CALLS = (
    "Feed the context in one call with a cache, and what is to be scored in a second call on "
    "that cache, or use `pipe.log_likelihood` or `kvcomp-lm-eval`. See 'Losses and "
    "log-likelihoods' in docs/generate.md."
)
# What may be done with withheld numbers: looking at their form, and making more of the same.
_OF_THEIR_FORM = {"__get__", "__len__", "__hash__", "size", "dim", "numel", "is_floating_point"}
_OF_THE_SAME = {"to", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach", "contiguous"}


def check_no_labels(press: Press, kwargs: Mapping[str, Any]) -> None:
    """For the call that is compressed."""
    if any(value is not None for name, value in kwargs.items() if name.endswith("labels")):
        raise ValueError(
            f"{type(press).__name__} compresses the cache after attention has read it, so this "
            f"call's loss would be the uncompressed model's, at any ratio. {TWO_CALLS}"
        )


def refuse_one_token(press: Press) -> NoReturn:
    raise ValueError(
        f"{type(press).__name__} compresses the cache after the prompt has given the first new "
        "token, so with max_new_tokens=1 the result would be the uncompressed model's. "
        f"{TWO_CALLS}"
    )


def withheld(
    output: Any, press: Press, positions: Tensor, kwargs: Mapping[str, Any], goes_on: bool
) -> Any:
    """The output of the call that is compressed, whose scores then refuse to be read.

    `positions` `[B, Q]` are -1 for padding. A caller that `goes_on` from the cache may read what
    chooses each row's next token. Under a decoding press it may read all, as the call is then the
    first chunk of a stream.
    """
    if goes_on and press.decodes:
        return output
    is_last = positions == positions.amax(1, keepdim=True)
    is_last[:, -1] = True
    if isinstance(columns := kwargs.get("logits_to_keep"), Tensor):
        is_last = is_last[:, columns.to(is_last.device)]

    def of(scores: Any) -> Any:
        if not isinstance(scores, Tensor):
            return scores
        readable = torch.zeros((), dtype=torch.bool, device=scores.device)
        if goes_on and scores.ndim == 3:
            if scores.shape[1] == 1 and not isinstance(columns, Tensor):
                return scores
            readable = is_last[:, -scores.shape[1] :, None].to(scores.device)
        return Withheld.of(scores, readable.expand_as(scores), type(press).__name__)

    if isinstance(output, tuple):
        return of(output[0]), *output[1:]
    for name, value in list(output.items()):
        if name.endswith(("logits", "last_hidden_state")):
            output[name] = of(value)
        elif name == "hidden_states" and not goes_on:
            output[name] = tuple(map(of, value))
    return output


class Withheld(Tensor):
    """Scores that the press has not touched. Indexing gives a plain tensor of the readable ones.

    A call that is made for its cache looks like one that is made for its logits. So the refusal
    comes only when those are used.
    """

    _scores: Tensor
    _readable: Tensor  # a mask of the same shape
    _press_name: str

    @classmethod
    def of(cls, scores: Tensor, readable: Tensor, press_name: str) -> "Withheld":
        self = scores.as_subclass(cls)
        self._scores, self._readable, self._press_name = scores, readable, press_name
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{list(self.shape)} scores that {self._press_name} has not touched>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        if args and args[0] is self:
            if name == "__getitem__":
                scores, readable = self._scores[args[1]], self._readable[args[1]]
                return scores if readable.all() else cls.of(scores, readable, self._press_name)
            if name in _OF_THEIR_FORM | _OF_THE_SAME:
                result = func(self._scores, *args[1:], **kwargs)
                if not isinstance(result, Tensor):
                    return result
                if result.shape == self.shape:
                    return cls.of(result, self._readable.to(result.device), self._press_name)
        raise ValueError(
            f"{self._press_name} compresses the cache after attention has read it, so this call's "
            "logits are the uncompressed model's, at any ratio. To choose the next token, pass a "
            f"cache and take `logits[:, -1]`. Do you want to score text? {TWO_CALLS}"
        )


def warn_of_no_block(press: Press | None) -> None:
    call = "kvcomp.attach(model)" if press is None else "press(model)"
    warnings.warn(f"`{call}` alone does nothing. Write `with {call}:`.", stacklevel=1)


def refuse_no_call(press: Press) -> NoReturn:
    raise RuntimeError(
        f"{type(press).__name__} did not run: its model was not called inside the `with` block. "
        "Whatever the block computed is uncompressed, and so is a later call, such as that of a "
        "thread which outlives the block."
    )


def check_same_press(state: CacheState, press: Press) -> None:
    """A later call is not compressed, which is as asked only under the press that has run."""
    name = type(press).__name__
    advice = "Pass an empty cache, or go on under `kvcomp.attach(model)`."
    if state.pressed_by is None:
        raise ValueError(f"{name} would not run: this cache is compressed already. {advice}")
    if state.pressed_by != settings_of(press):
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
