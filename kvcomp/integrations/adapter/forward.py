"""What happens before and after a model's forward call: checks, bookkeeping and positions."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvcomp.engine.hooks import uncompiled
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter import convert, input_checks, no_effect
from kvcomp.integrations.adapter.call import BlockSettings, CacheCall
from kvcomp.integrations.adapter.convert import state_of
from kvcomp.integrations.adapter.inspection import tensors_in
from kvcomp.integrations.adapter.state import PADDING, CacheState
from kvcomp.model import caches, calls, limits, masks, recurrent_gradients
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import EMBEDDED


def begin(
    parts: ModelParts, settings: BlockSettings, depth: int, cache: Any, kwargs: dict[str, Any]
) -> tuple[Any, CacheCall | None]:
    """Open a call on the cache, unless the cache is plain and stays so."""
    if torch.compiler.is_compiling() or _is_capturing():
        state = state_of(cache)
        if (
            state is not None
            and state.cursor is not None
            and not (settings.press and settings.press.decodes)
            and not state.may_round
        ):
            return cache, _begin_compiled(parts, settings, depth, cache, state, kwargs)
    return _begin_checked(parts, settings, depth, cache, kwargs)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _begin_compiled(
    parts: ModelParts,
    settings: BlockSettings,
    depth: int,
    cache: Any,
    state: CacheState,
    kwargs: dict[str, Any],
) -> CacheCall:
    """The same call for a compiler or a CUDA graph: it reads no tensor, so it checks less."""
    assert state.cursor is not None
    ids, mask = _new_ids(kwargs), masks.padding_of(kwargs.get("attention_mask"))
    count, past = ids.shape[1], state.start + state.cursor
    torch._assert_async(
        state.cursor + count <= state.ids.shape[1],
        "The StaticCache is full: the new tokens do not fit its max_cache_len.",
    )
    if mask is not None:
        if mask.shape[1] != count:
            mask = mask[
                :, (past + torch.arange(count, device=ids.device)).clamp(max=mask.shape[1] - 1)
            ]
        ids = ids.masked_fill(~mask, PADDING)
    state.call = CacheCall(parts, settings.backend, depth, cache, state, ids)
    return state.call


@uncompiled
def _begin_checked(
    parts: ModelParts, settings: BlockSettings, depth: int, cache: Any, kwargs: dict[str, Any]
) -> tuple[Any, CacheCall | None]:
    input_checks.check_options(kwargs, settings.press)
    if cache is None:
        if settings.press is None:
            return None, None
        cache = DynamicCache(config=parts.decoder.config)
    ids, mask = _new_ids(kwargs), masks.padding_of(kwargs.get("attention_mask"))
    caches.all_layers(cache, parts.num_layers)
    undo = convert.checkpoint(cache)
    try:
        state = _ready_state(parts, settings, cache, ids, mask, kwargs.get("position_ids"))
        if state is None:
            return cache, None
        past = state.seen
        caches.check_room(past + ids.shape[1], state.capacity)
        convert.spread_rows(cache, state, len(ids))
        ids = _without_padding(parts, state, ids, mask)
        input_checks.check_continuation(parts, state, ids, kwargs)
        input_checks.check_limit(parts, state, ids, kwargs.get("position_ids"))
        convert.round_aged_entries(cache, state)
        call = state.call = CacheCall(parts, settings.backend, depth, cache, state, ids)
        if settings.press is not None:
            if past == 0:
                no_effect.check_no_labels(settings.press, kwargs)
            call.plan_press(settings, ids, first=past == 0)
    except BaseException:
        undo()
        raise
    call.undo = undo
    state.lost_graph |= state.has_graph and not torch.is_grad_enabled()
    recurrent_gradients.begin_call(cache)
    kwargs["use_cache"] = True
    return cache, call


def _ready_state(
    parts: ModelParts,
    settings: BlockSettings,
    cache: Any,
    ids: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
) -> CacheState | None:
    """The cache's state, making the cache ragged if a press or hand-cropping calls for it."""
    if (state := state_of(cache)) is not None:
        return state
    seen = convert.stock_length(cache, parts)
    if seen == 0:
        if settings.press is not None:
            return convert.make_ragged(cache, parts, ids.new_zeros(len(ids)))
    elif settings.press is not None:
        raise ValueError(
            f"{type(settings.press).__name__} would not run: it compresses the first call into an "
            f"empty cache, and this one holds {seen} uncompressed tokens. Pass an empty cache, or "
            "go on without compression under `kvcomp.attach(model)`."
        )
    else:
        # Where every layer was cropped, only the caller knows how much the cache has seen.
        length = max(seen, 0 if mask is None else mask.shape[1] - ids.shape[1])
        if position_ids is not None and convert.cropped_layers(cache, parts, length):
            length = max(length, int(position_ids.min()))
        state = convert.repair(cache, parts, length, None if mask is None else mask[:, :length])
    if state is None:
        caches.check_room(seen + ids.shape[1], caches.capacity(cache, parts.window))
    return state


def _new_ids(kwargs: dict[str, Any]) -> Tensor:
    ids, embeddings = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    if ids is not None:
        return ids.long()
    if embeddings is None:
        raise ValueError("Pass input_ids or inputs_embeds.")
    return torch.full(embeddings.shape[:2], EMBEDDED, device=embeddings.device)


def _without_padding(
    parts: ModelParts, state: CacheState, ids: Tensor, mask: Tensor | None
) -> Tensor:
    """`ids` with PADDING where the mask says so. The mask may or may not cover the cache."""
    if mask is None:
        return ids
    past, count, width = state.seen, ids.shape[1], mask.shape[1]
    covers = width == past + count or (width > past + count and state.capacity is not None)
    if len(mask) != len(ids) or not (covers or width == count):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but the cache has seen {past} tokens "
            f"(evicted ones count) and {count} are new: expected ({len(ids)}, {past + count})."
        )
    mask = mask.to(ids.device)
    if covers:
        state.follow_mask(mask[:, :past], can_hide=not parts.recurrent)
        mask = mask[:, past : past + count]
    return ids.masked_fill(~mask, PADDING)


def place(parts: ModelParts, call: CacheCall, kwargs: dict[str, Any], at_decoder: bool) -> None:
    """Give the call position ids that skip padding, or note how the caller's differ from those."""
    state, positions = call.state, call.layout.query_positions
    given = kwargs.get("position_ids")
    if given is None:
        if at_decoder or not (parts.multi_axis_rope and calls.carries_images(kwargs)):
            kwargs["position_ids"] = (
                positions + (state.model_rope_offsets + state.press_rope_offsets)[:, None]
            ).clamp(min=0)
            call.own_positions = True
    elif at_decoder and not call.own_positions:
        # The caller counts the original text, also where a press has moved the keys.
        kwargs["position_ids"] = (given + state.press_rope_offsets[:, None].to(given.device)).clamp(
            min=0
        )
        if given.ndim == 3:  # the last three axes are RoPE's; a fourth counts text positions
            given = given[-3:].amax(0)
        last = given.to(positions.device).masked_fill(positions < 0, -1).amax(1)
        state.model_rope_offsets = torch.where(
            last < 0, state.model_rope_offsets, last - positions.amax(1)
        )


def finish(call: CacheCall) -> None:
    if call.undo is None:
        call.state.call = None
    else:
        _finish_checked(call)


@uncompiled
def _finish_checked(call: CacheCall) -> None:
    recurrent_gradients.end_call(call.cache)
    try:
        limits.check_attended(call.parts, call.parts.layers, call.attended)
        if call.prefills:
            limits.check_states_are_cached(call.parts, call.cache)
        call.state.call = None
        if call.compresses:
            call.finish_press()
        if call.folds:
            convert.seal(call.cache, call.state, [call.prefills or x for x in call.due])
    except BaseException:
        call.abandon()
        raise
    if torch.is_grad_enabled() and not call.state.has_graph:
        tensors = tensors_in(call.cache.layers, links=True)
        call.state.has_graph = any(tensor.requires_grad for tensor in tensors)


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
