"""Lining up the input of the stock `generate` with what a compressed cache has already seen.

`generate` skips as many tokens as the cache reports, whatever they are, and works out positions
from the mask alone. Its decoding loops are left as they are.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.engine.position_span import closes_gaps_while_decoding
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter import checks, convert
from kvcomp.integrations.adapter.cache import CacheState, state_of
from kvcomp.integrations.adapter.call import BlockSettings
from kvcomp.integrations.adapter.selection import seeding_each_answer
from kvcomp.model import calls
from kvcomp.model.generation import generation_option, given_option
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press

_REFUSED_OPTIONS = {
    "assistant_early_exit": "its draft skips layers",
    "use_mtp": "its draft reads the hidden states of the whole prompt",
    "speculation_type": "its draft reads the hidden states of the whole prompt",
}
_DRAFT_OPTIONS = ("assistant_model", "prompt_lookup_num_tokens")
_LENGTHS = ("max_new_tokens", "max_length")
_DEFAULT_NEW_TOKENS = 20  # transformers' own


@contextmanager
def guard_generate(
    parts: ModelParts,
    settings: Callable[[], BlockSettings],
    generating: Callable[[Any], AbstractContextManager[None]],
) -> Iterator[None]:
    """Each call runs inside `generating(cache)`."""
    model = parts.root
    stock = model.generate
    names = calls.parameter_names(stock)

    def generate(*args: Any, **kwargs: Any) -> Any:
        kwargs = {**dict(zip(names, args, strict=False)), **kwargs}
        cache = calls.take_cache(kwargs)
        with generating(cache), ExitStack() as undo:
            if cache is not None:
                _line_up(parts, cache, kwargs)
                kwargs[calls.CACHE_KEYWORD] = cache
            if _is_ours(settings(), cache):
                _settle_options(parts, settings().press, cache, kwargs)
                if _draft_option(model, kwargs):
                    undo.enter_context(_feeding_only_new_tokens(model, cache))
                if _selects(settings(), cache) and generation_option(model, kwargs, "do_sample"):
                    undo.enter_context(seeding_each_answer(parts.input_device))
            return stock(**kwargs)

    with (
        calls.shadowed(model, "generate", generate),
        calls.keeping_the_cache(model, lambda cache: _is_ours(settings(), cache)),
    ):
        yield


def _is_ours(settings: BlockSettings, cache: Any) -> bool:
    return settings.press is not None or state_of(cache) is not None


def _selects(settings: BlockSettings, cache: Any) -> bool:
    press, state = settings.press, state_of(cache)
    return bool((press and press.query_selector) or (state and state.selector))


def refuse_after_block(press: Press, streamer: Any) -> NoReturn:
    if streamer is not None:
        streamer.end()  # or its reader would wait for ever
    raise RuntimeError(
        f"This `generate` comes from the `with` block of {type(press).__name__}, which has ended, "
        "so it would not compress. Call it, and join its thread, inside the block."
    )


def _settle_options(
    parts: ModelParts, press: Press | None, cache: Any, kwargs: dict[str, Any]
) -> None:
    """Refuse what cannot work, and overrule what a checkpoint was saved with about its cache."""
    model = parts.root
    refused = dict(_REFUSED_OPTIONS)
    if not closes_gaps_while_decoding(press):  # which takes each chunk as a later call
        refused["prefill_chunk_size"] = "only its first chunk would be compressed"
    if name := _draft_option(model, kwargs):
        if reason := _why_drafts_are_inexact(parts, press, cache, kwargs, _whole_ids(kwargs)):
            refused[name] = reason
        elif (state := state_of(cache)) is not None:
            state.evicts_while_decoding = False  # a press that did so is no longer on the model
    for name, reason in refused.items():
        if generation_option(model, kwargs, name) not in (None, False):
            source = "" if name in kwargs else f" The generation_config sets it: pass {name}=None."
            raise UnsupportedError(
                f"generate({name}=...) does not work with a press: {reason}.{source}"
            )
    if kwargs.get("use_cache") is False:
        raise ValueError("generate(use_cache=False) leaves no cache to compress or to go on from.")
    if generation_option(model, kwargs, "use_cache") is False:  # as training leaves it
        kwargs["use_cache"] = True
    if cache is not None and model.generation_config.cache_implementation is not None:
        kwargs.setdefault("cache_implementation", None)
    is_prefill = cache is None or convert.stock_length(cache, parts) == 0
    if press is not None and is_prefill and _most_new_tokens(model, kwargs) == 1:
        checks.refuse_one_token(press)


def _most_new_tokens(model: Any, kwargs: dict[str, Any]) -> int | None:
    count, ids = generation_option(model, kwargs, "max_new_tokens"), _ids(kwargs)
    total = given_option(kwargs, "max_length")
    return total - ids.shape[1] if count is None and total and ids is not None else count


def _ids(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("input_ids") if kwargs.get("inputs") is None else kwargs["inputs"]


def _whole_ids(kwargs: dict[str, Any]) -> Tensor | None:
    """After `_line_up`: the input, if it is ids, and those of the cached tokens too."""
    ids, mask = _ids(kwargs), kwargs.get("attention_mask")
    if ids is None or kwargs.get("inputs_embeds") is not None:
        return None
    return ids if mask is None or mask.shape[1] == ids.shape[1] else None


def _line_up(parts: ModelParts, cache: Any, kwargs: dict[str, Any]) -> None:
    """Settle which tokens are new, and put their mask and positions in `kwargs`."""
    ids = _ids(kwargs)
    embeddings, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    given = ids if embeddings is None else embeddings
    if given is None:
        return
    rows, length = given.shape[:2]
    state = state_of(cache) or _repair(parts, cache, length, mask)
    seen = convert.stock_length(cache, parts)
    if seen == 0:
        return
    only_new = mask is not None and mask.shape[1] == seen + length
    if not only_new and (length <= seen or (mask is not None and mask.shape[1] != length)):
        raise ValueError(
            f"The cache has seen {seen} tokens, and this input of {length} adds none to them. Pass "
            "the whole sequence with at least one new token, or only the new tokens with an "
            f"attention_mask that also covers the cache ({seen + length} wide)."
        )
    if only_new and embeddings is not None:  # generate cuts the cached part off, unread
        kwargs["inputs_embeds"] = F.pad(embeddings, (0, 0, seen, 0))
    if state is None:
        return

    convert.spread_rows(cache, state, rows)
    if mask is None:
        mask = kwargs["attention_mask"] = torch.ones(
            rows, length, dtype=torch.long, device=given.device
        )
    real = mask.bool().to(state.ids.device)
    state.follow_mask(real[:, :seen], can_hide=not parts.recurrent)
    if embeddings is None:
        _check_ids(parts, state, given.to(real.device), real, kwargs)
    if kwargs.get("position_ids") is None:
        positions = real.cumsum(1) - 1 + state.model_rope_offsets[:, None]
        kwargs["position_ids"] = positions.clamp(min=0).to(given.device)


def _repair(parts: ModelParts, cache: Any, length: int, mask: Tensor | None) -> CacheState | None:
    seen = convert.stock_length(cache, parts)
    if seen and mask is not None:
        seen = max(seen, mask.shape[1] - length)
    return convert.repair(cache, parts, seen, None if mask is None else mask[:, :seen])


def _check_ids(
    parts: ModelParts, state: CacheState, ids: Tensor, real: Tensor, kwargs: dict[str, Any]
) -> None:
    seen = state.seen
    if ids.shape == real.shape and not state.was_fed(ids[:, :seen], real[:, :seen]):
        raise ValueError(
            f"The input does not begin with the {seen} tokens that the cache has seen, and "
            "generate would skip its first tokens. To pass only new tokens, give an "
            f"attention_mask that also covers the cache ({seen + ids.shape[1]} wide)."
        )
    new = ids[:, seen - real.shape[1] :]
    if calls.carries_images(kwargs) and not torch.isin(new, new.new_tensor(parts.visual_ids)).any():
        raise ValueError(
            "Images were passed, but every image token is in the cache already, so they would be "
            "ignored. Leave them out to go on, or use a new cache for new images."
        )


# Prompt lookup and draft models. `generate` feeds several guessed tokens in one call, and crops
# those that it rejects. They lie in the tail, so that is exact as long as no press acts on them.


def _draft_option(model: Any, kwargs: dict[str, Any]) -> str | None:
    """The option, if any, that makes this call of `generate` guess tokens ahead."""
    used = (x for x in _DRAFT_OPTIONS if generation_option(model, kwargs, x) is not None)
    return next(used, None)


def _why_drafts_are_inexact(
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
    if state.selector is not None and state.selector.dense_question:
        return "with dense_question=True, the guessed tokens would read everything, as a question"
    if parts.recurrent:
        return "this model's recurrent layers would keep a trace of rejected draft tokens"
    if ids is None:
        return "a draft is made from the whole sequence's ids, so pass those, and no embeddings"
    if (interval := state.rounding_interval) is not None:
        new, longest = (generation_option(parts.root, kwargs, x) for x in _LENGTHS)
        end = longest if longest and not new else ids.shape[1] + (new or _DEFAULT_NEW_TOKENS)
        if end - 1 - min(row.press_state.seen_when_rounded for row in state.rows) > interval:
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
def _feeding_only_new_tokens(model: Any, cache: Any) -> Iterator[None]:
    """The assisted loop takes its cache to be empty at first, and would feed the whole input."""
    prepare = model.prepare_inputs_for_generation

    def prepare_new(ids: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = kwargs.get(calls.CACHE_KEYWORD) is cache  # and not a draft's
        if is_ours and kwargs.get("next_sequence_length") is None:
            kwargs["next_sequence_length"] = ids.shape[1] - cache.get_seq_length()
        return prepare(ids, *args, **kwargs)

    with calls.shadowed(model, "prepare_inputs_for_generation", prepare_new):
        yield
