"""The calls inside a `with` block that would come out silently wrong, and are refused instead.

They are of three kinds: input that does not go on from the cache, a loss or a score in which the
press cannot have had a part, and a PEFT wrapper's calls that a cache or a press would mislead.
"""

import inspect
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kvcomp.engine.hooks import uncompiled
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter.cache import PADDING, CacheState, state_of
from kvcomp.model import calls
from kvcomp.model.caches import PassThroughCache
from kvcomp.model.config import position_limit
from kvcomp.model.limits import check_embeddings, check_rope_switch, check_scan_continues
from kvcomp.model.parts import ModelParts, embedding_format
from kvcomp.model.peft_adapters import (
    active_configs,
    adds_virtual_tokens,
    is_peft_wrapper,
    kind_of,
    layers_in_force,
    peft_wrappers,
)
from kvcomp.press.base import Press, attributes
from kvcomp.press.selector import SelectorPress

_TWO_CALLS = (
    "Feed the context in one call with a cache, and what is to be scored in a second call on "
    "that cache, or use `pipe.log_likelihood` or `kvcomp-lm-eval`. See 'Losses and "
    "log-likelihoods' in docs/generate.md."
)
# What may be done with withheld numbers: looking at their form, and making more of the same.
_OF_THEIR_FORM = {"__get__", "__len__", "__hash__", "size", "dim", "numel", "is_floating_point"}
_OF_THE_SAME = {"to", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach", "contiguous"}


# Input that does not go on from the cache.


def check_options(kwargs: dict[str, Any], press: Any) -> None:
    if kwargs.get("output_attentions"):
        raise UnsupportedError(
            "output_attentions is not available under kvcomp, as each head has its own keys. "
            "A press reads the weights from LayerView.attention_weights()."
        )
    if press is not None and kwargs.get("use_cache") is False:
        raise ValueError(
            f"{type(press).__name__} would not run: use_cache=False leaves no cache, so the result "
            f"would be the uncompressed model's. {_TWO_CALLS}"
        )
    if (embeddings := kwargs.get("inputs_embeds")) is not None and embeddings.ndim != 3:
        raise ValueError(
            f"inputs_embeds must be [rows, tokens, width]; got {tuple(embeddings.shape)}."
        )
    if (ids := kwargs.get("input_ids")) is not None and (ids.ndim != 2 or ids.numel() == 0):
        raise ValueError(
            f"input_ids must be [rows, tokens], and not empty; got {tuple(ids.shape)}."
        )


def check_limit(
    parts: ModelParts, state: CacheState, ids: Tensor, position_ids: Tensor | None
) -> None:
    """It goes by position ids, which a press that re-rotates keeps small."""
    limit = position_limit(parts.decoder.config)
    if limit is None:
        return
    if position_ids is None:
        new = (ids != PADDING).sum(1).to(state.ids.device)
        ends = state.totals() + new + state.model_rope_offsets
    else:
        ends = position_ids.amax(-1).to(state.ids.device) + 1
    if (furthest := int((ends + state.press_rope_offsets).max())) > limit:
        raise ValueError(
            f"This call reaches {furthest} positions, but the model's limit is {limit}. Evicted "
            "tokens still count: a press lengthens the model's reach only if it re-rotates keys "
            "(docs/streams.md). To study the model beyond its limit, raise "
            "`max_position_embeddings` in its config."
        )


def check_continuation(
    parts: ModelParts, state: CacheState, ids: Tensor, kwargs: dict[str, Any]
) -> None:
    """Check new tokens `[B, Q]` against what the cache has seen."""
    real, before = (ids != PADDING).to(state.ids.device), state.totals()
    if (embeddings := kwargs.get("inputs_embeds")) is not None:
        width, _ = embedding_format(parts)
        for row, given in enumerate(embeddings):
            check_embeddings(given, width, f"inputs_embeds[{row}]", real[row])
    if parts.recurrent and (~real & (before[:, None] + real.cumsum(1) > 0)).any():
        raise UnsupportedError(
            "This model's recurrent layers cannot skip padding that follows a token. "
            "Pad on the left of the first call only."
        )
    if parts.rope_switch is not None:
        after = before + real.sum(1)
        check_rope_switch(parts, before.tolist(), after.tolist(), state.press_rope_offsets.tolist())
    if not before.any():
        return
    check_scan_continues(parts, ids.shape[1])

    typed = any(kwargs.get(name) is not None for name in calls.TOKEN_TYPE_KEYWORDS)
    if calls.carries_images(kwargs) and (parts.multi_axis_rope or typed):
        raise UnsupportedError(
            f"{type(parts.root).__name__} places an image by the whole sequence, so kvcomp takes "
            "its images in the first call only. Put them in the context."
        )
    if (given := kwargs.get("position_ids")) is not None:
        given = given[-3:].amax(0) if given.ndim == 3 else given
        expected = before + state.model_rope_offsets
        behind = (given.to(real.device) < expected[:, None]) & real
        if behind.any():
            row, column = behind.nonzero()[0].tolist()
            raise ValueError(
                f"position_ids go back to {int(given.expand_as(real)[row, column])} in row {row}, "
                f"but the cache goes on from {int(expected[row])} (evicted tokens count). "
                "Feed only new tokens, and leave position_ids out."
            )


@uncompiled
def refuse_backward(decoder_output: Any) -> None:
    """A call without gradients cuts whatever it copies from the graph, and only that."""

    def refuse(gradient: Tensor) -> None:
        raise UnsupportedError(
            "This gradient would be incomplete: after the cache had a graph, it went through a "
            "call without gradients, such as `generate`. Give that call a `copy.deepcopy` of the "
            "cache. To treat the context as a constant, feed it under torch.no_grad() too."
        )

    if decoder_output[0].requires_grad:
        decoder_output[0].register_hook(refuse)


# Results in which the press has had no part.


def check_no_labels(press: Press, kwargs: Mapping[str, Any]) -> None:
    """For the call that is compressed."""
    if _has_labels(kwargs):
        raise ValueError(
            f"{type(press).__name__} compresses the cache after attention has read it, so this "
            f"call's loss would be the uncompressed model's, at any ratio. {_TWO_CALLS}"
        )


def check_dense_question(state: CacheState, ids: Tensor, kwargs: Mapping[str, Any]) -> None:
    press = state.selector
    if press and press.dense_question and state.is_question(ids) and _has_labels(kwargs):
        raise ValueError(
            f"{type(press).__name__} has dense_question=True, so this call reads everything, and "
            "its loss would be the same at any budget. Feed what is to be scored one token at a "
            "time, or use `pipe.log_likelihood`."
        )


def _has_labels(kwargs: Mapping[str, Any]) -> bool:
    return any(value is not None for name, value in kwargs.items() if name.endswith("labels"))


def refuse_capture(press: Press) -> NoReturn:
    raise UnsupportedError(
        f"A CUDA graph cannot capture your own call under {type(press).__name__}. Call the model "
        "without one, or use the pipeline, which records its steps with their selection."
    )


def refuse_one_token(press: Press) -> NoReturn:
    raise ValueError(
        f"{type(press).__name__} compresses the cache after the prompt has given the first new "
        "token, so with max_new_tokens=1 the result would be the uncompressed model's. "
        f"{_TWO_CALLS}"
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
            f"cache and take `logits[:, -1]`. Do you want to score text? {_TWO_CALLS}"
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


def check_same_selector(state: CacheState, press: Press) -> None:
    """A decoding press may join a cache at any time, but only a prefill gives it a selector."""
    wanted, own = press.query_selector, state.selector
    if wanted is not None and (own is None or settings_of(own) != settings_of(wanted)):
        raise ValueError(
            f"{type(wanted).__name__} would not run: this cache was compressed without it, or "
            "with other settings. Pass an empty cache."
        )
    check_decodes_on_device(own, press)


def check_decodes_on_device(selector: SelectorPress | None, press: Press | None) -> None:
    if selector is not None and selector.on_host and press is not None and press.decodes:
        raise UnsupportedError(
            f"{type(press).__name__} acts while decoding, which needs all entries on the device, "
            f"and {type(selector).__name__} has on_host=True."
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


# PEFT wrappers.


@contextmanager
def guard_wrappers(parts: ModelParts) -> Iterator[None]:
    def check(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _check_adds_nothing(wrapper, calls.find_cache(args, kwargs))

    with ExitStack() as undo:
        for wrapper in peft_wrappers(parts):
            if any(config.is_prompt_learning for config in wrapper.peft_config.values()):
                undo.enter_context(wrapper.register_forward_pre_hook(check, with_kwargs=True))
        yield


@contextmanager
def guard_rows(parts: ModelParts) -> Iterator[None]:
    """A press may run a layer again on one row, while the wrapper has set it up for the batch."""
    per_row = {"ALORA": "activated LoRA", "POLY": "Poly"}
    kinds = per_row.keys() & set(map(kind_of, active_configs(parts)))
    call = threading.local()

    def note_rows(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not isinstance(calls.find_cache(args, kwargs), PassThroughCache):
            given = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
            call.rows = next((len(x) for x in given if x is not None), 1)

    def check(module: Any, args: tuple[Any, ...]) -> None:
        if args and args[0].ndim == 3 and len(args[0]) == 1 < getattr(call, "rows", 1):
            raise UnsupportedError(
                f"This press runs a layer again on one row, and peft's {per_row[min(kinds)]} has "
                f"set that layer up for all {call.rows} rows. Pass one row at a time."
            )

    with ExitStack() as undo:
        if kinds and peft_wrappers(parts):
            undo.enter_context(parts.decoder.register_forward_pre_hook(note_rows, with_kwargs=True))
            for layer in {layer for layer, _ in layers_in_force(parts)}:
                undo.enter_context(layer.register_forward_pre_hook(check))
        yield


def check_generate(parts: ModelParts, cache: Any) -> None:
    """While a wrapper generates, its method stands in for that of the model inside."""
    wrapper = getattr(parts.root.prepare_inputs_for_generation, "__self__", None)
    if is_peft_wrapper(wrapper):
        _check_adds_nothing(wrapper, cache)


def _check_adds_nothing(wrapper: Any, cache: Any) -> None:
    state = state_of(cache)
    if state is not None and adds_virtual_tokens(wrapper) and state.seen:
        raise UnsupportedError(
            f"This peft adapter ({type(wrapper.active_peft_config).__name__}) takes each call for "
            "the first, and this cache holds its virtual tokens already. Go on from the cache with "
            "the model inside the wrapper, `model.get_base_model()`, or use the pipeline."
        )


def check_can_replay(parts: ModelParts) -> None:
    """Activated LoRA counts back from the end of the wrapper's call, and a replay is another."""
    if any(kind_of(config) == "ALORA" for config in active_configs(parts)):
        raise UnsupportedError(
            "This press runs the model over more tokens, and peft's activated LoRA would adapt "
            "the wrong ones among them. Use a press that does not replay the context."
        )
