"""Prompt lookup and draft models, on a cache that is compressed already.

`generate` feeds several guessed tokens in one call, and crops those that it rejects. They lie in
the tail, so that is exact as long as no press acts on them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from kvcomp.integrations.adapter.convert import state_of
from kvcomp.model import calls
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press

_OPTIONS = ("assistant_model", "prompt_lookup_num_tokens")
_LENGTHS = ("max_new_tokens", "max_length")
_DEFAULT_NEW_TOKENS = 20  # transformers' own


def option_in_use(model: Any, kwargs: dict[str, Any]) -> str | None:
    """The option, if any, that makes this call of `generate` guess tokens ahead."""
    used = (x for x in _OPTIONS if calls.generation_option(model, kwargs, x) is not None)
    return next(used, None)


def why_inexact(
    parts: ModelParts, press: Press | None, cache: Any, kwargs: dict[str, Any], ids: Tensor | None
) -> str | None:
    """`ids` is the input, if that is ids and begins with the tokens that the cache has seen."""
    if press is not None and press.decodes:
        return (
            f"{type(press).__name__} evicts while decoding, which rejecting a draft token cannot "
            "undo"
        )
    if (state := state_of(cache)) is None:
        return (
            "draft tokens would be compressed with the prompt. Compress the context in a call of "
            "its own, and pass that cache"
        )
    if parts.recurrent:
        return "this model's recurrent layers would keep a trace of rejected draft tokens"
    if ids is None:
        return "a draft is made from the whole sequence's ids, so pass those, and no embeddings"
    if (interval := state.rounding_interval) is not None:
        new, longest = (calls.generation_option(parts.root, kwargs, x) for x in _LENGTHS)
        end = longest if longest and not new else ids.shape[1] + (new or _DEFAULT_NEW_TOKENS)
        if end - 1 - min(row.seen_when_rounded for row in state.rows) > interval:
            return (
                f"this cache is rounded every {interval} tokens, which guesses would overshoot. "
                "Lower max_new_tokens"
            )
    if (draft := kwargs.get("assistant_model")) is not None:
        if "shared_kv_states" in calls.parameter_names(draft.forward):
            return f"{type(draft).__name__} reads the model's own keys, which differ by head here"
        if press is not None and any(module is parts.decoder for module in draft.modules()):
            return "the model is its own draft, which the press would compress. Use kvcomp.attach"
    return None


@contextmanager
def feeding_only_new_tokens(model: Any, cache: Any) -> Iterator[None]:
    """The assisted loop takes its cache to be empty at first, and would feed the whole input."""
    prepare = model.prepare_inputs_for_generation

    def prepare_new(ids: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = kwargs.get(calls.CACHE_KEYWORD) is cache  # and not a draft's
        if is_ours and kwargs.get("next_sequence_length") is None:
            kwargs["next_sequence_length"] = ids.shape[1] - cache.get_seq_length()
        return prepare(ids, *args, **kwargs)

    with calls.shadowed(model, "prepare_inputs_for_generation", prepare_new):
        yield
