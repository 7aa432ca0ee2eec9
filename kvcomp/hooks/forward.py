"""What happens before and after a model's forward call: checks, bookkeeping and positions."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvcomp.attention.problem import Layout
from kvcomp.cache import convert
from kvcomp.cache.ledger import EMBEDDED, PADDING, Ledger
from kvcomp.compat import caches, calls, masks
from kvcomp.compat.model import ModelParts
from kvcomp.hooks import checks, pressing
from kvcomp.hooks.finish import finish_rows
from kvcomp.hooks.step import Mode, Step, uncompiled


def begin(
    parts: ModelParts, mode: Mode, depth: int, cache: Any, kwargs: dict[str, Any]
) -> tuple[Any, Step | None]:
    """Open a step on the cache, unless the cache is plain and stays so."""
    if torch.compiler.is_compiling() or _is_capturing():
        ledger = convert.ledger_of(cache)
        if (
            ledger is not None
            and ledger.cursor is not None
            and mode.rows is None
            and not (mode.press and mode.press.decodes)
        ):
            return cache, _begin_compiled(parts, mode, depth, cache, ledger, kwargs)
    return _begin_checked(parts, mode, depth, cache, kwargs)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _begin_compiled(
    parts: ModelParts, mode: Mode, depth: int, cache: Any, ledger: Ledger, kwargs: dict[str, Any]
) -> Step:
    """The same step for a compiler or a CUDA graph: it reads no tensor, so it checks less."""
    assert ledger.cursor is not None
    ids, mask = _new_ids(kwargs), masks.padding_of(kwargs.get("attention_mask"))
    count, past = ids.shape[1], ledger.start + ledger.cursor
    torch._assert_async(
        ledger.cursor + count <= ledger.ids.shape[1],
        "The StaticCache is full: the new tokens do not fit its max_cache_len.",
    )
    if mask is not None:
        if mask.shape[1] != count:
            mask = mask[
                :, (past + torch.arange(count, device=ids.device)).clamp(max=mask.shape[1] - 1)
            ]
        ids = ids.masked_fill(~mask, PADDING)
    return _open(parts, mode, depth, cache, ledger, ids)


@uncompiled
def _begin_checked(
    parts: ModelParts, mode: Mode, depth: int, cache: Any, kwargs: dict[str, Any]
) -> tuple[Any, Step | None]:
    checks.check_options(kwargs, mode.press)
    if cache is None:
        if mode.press is None:
            return None, None
        cache = DynamicCache(config=parts.decoder.config)
    ids, mask = _new_ids(kwargs), masks.padding_of(kwargs.get("attention_mask"))
    caches.all_layers(cache, parts.num_layers)
    undo = convert.checkpoint(cache)
    try:
        ledger = _ready_ledger(parts, mode, cache, ids, mask, kwargs.get("position_ids"))
        if ledger is None:
            return cache, None
        past = ledger.seen
        caches.check_room(past + ids.shape[1], ledger.capacity)
        convert.spread_rows(cache, ledger, len(ids))
        ids = _without_padding(parts, ledger, ids, mask)
        checks.check_continuation(parts, ledger, ids, kwargs)
        step = _open(parts, mode, depth, cache, ledger, ids)
        if mode.press is not None:
            pressing.plan(step, mode.press, ids, first=past == 0)
    except BaseException:
        undo()
        raise
    step.undo = undo
    kwargs["use_cache"] = True
    return cache, step


def _ready_ledger(
    parts: ModelParts,
    mode: Mode,
    cache: Any,
    ids: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
) -> Ledger | None:
    """The cache's ledger, making the cache ragged if a press or hand-cropping calls for it."""
    if (ledger := convert.ledger_of(cache)) is not None:
        return ledger
    seen = convert.stock_length(cache, parts)
    if seen == 0:
        if mode.press is not None:
            ledger = convert.make_ragged(cache, parts, ids.new_zeros(len(ids)))
            ledger.bits = mode.bits or ledger.bits
            return ledger
    elif mode.press is not None:
        raise ValueError(
            f"{type(mode.press).__name__} would not run: it compresses the first call into an "
            f"empty cache, and this one holds {seen} uncompressed tokens. Pass an empty cache, or "
            "go on without compression under `kvcomp.attach(model)`."
        )
    else:
        # Where every layer was cropped, only the caller knows how much the cache has seen.
        length = max(seen, 0 if mask is None else mask.shape[1] - ids.shape[1])
        if position_ids is not None and convert.cropped_layers(cache, parts, length):
            length = max(length, int(position_ids.min()))
        ledger = convert.repair(cache, parts, length, None if mask is None else mask[:, :length])
    if ledger is None:
        caches.check_room(seen + ids.shape[1], caches.capacity(cache, parts.window))
    return ledger


def _new_ids(kwargs: dict[str, Any]) -> Tensor:
    ids, embeddings = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    if ids is not None:
        return ids.long()
    if embeddings is None:
        raise ValueError("Pass input_ids or inputs_embeds.")
    return torch.full(embeddings.shape[:2], EMBEDDED, device=embeddings.device)


def _without_padding(parts: ModelParts, ledger: Ledger, ids: Tensor, mask: Tensor | None) -> Tensor:
    """`ids` with PADDING where the mask says so. The mask may or may not cover the cache."""
    if mask is None:
        return ids
    past, count, width = ledger.seen, ids.shape[1], mask.shape[1]
    covers = width == past + count or (width > past + count and ledger.capacity is not None)
    if len(mask) != len(ids) or not (covers or width == count):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but the cache has seen {past} tokens "
            f"(evicted ones count) and {count} are new: expected ({len(ids)}, {past + count})."
        )
    mask = mask.to(ids.device)
    if covers:
        ledger.follow_mask(mask[:, :past], can_hide=not parts.recurrent)
        mask = mask[:, past : past + count]
    return ids.masked_fill(~mask, PADDING)


def _open(
    parts: ModelParts, mode: Mode, depth: int, cache: Any, ledger: Ledger, ids: Tensor
) -> Step:
    past = ledger.seen if ledger.cursor is None else ledger.start + ledger.cursor
    slots = ledger.append(ids.to(ledger.ids.device))
    positions = ledger.positions()
    fixed = ledger.cursor is not None
    layout = Layout(
        queries=positions[:, slots],
        keys=positions,
        span=ledger.start + positions.shape[1],
        padded=fixed or bool((positions < 0).any()),
        fixed=fixed,
    )
    ledger.step = Step(parts, mode, cache, ledger, depth, past, slots, layout)
    return ledger.step


def place(parts: ModelParts, step: Step, kwargs: dict[str, Any], at_decoder: bool) -> None:
    """Give the call position ids that skip padding, or note how the caller's differ from those."""
    ledger, positions = step.ledger, step.layout.queries
    given = kwargs.get("position_ids")
    if given is None:
        if at_decoder or not (parts.multi_axis_rope and calls.carries_images(kwargs)):
            kwargs["position_ids"] = (positions + (ledger.shifts + ledger.moves)[:, None]).clamp(
                min=0
            )
            step.own_positions = True
    elif at_decoder and not step.own_positions:
        # The caller counts the original text, also where a press has moved the keys.
        kwargs["position_ids"] = (given + ledger.moves[:, None].to(given.device)).clamp(min=0)
        if given.ndim == 3:  # the last three axes are RoPE's; a fourth counts text positions
            given = given[-3:].amax(0)
        last = given.to(positions.device).masked_fill(positions < 0, -1).amax(1)
        ledger.shifts = torch.where(last < 0, ledger.shifts, last - positions.amax(1))


def finish(parts: ModelParts, step: Step) -> None:
    if step.undo is None:
        step.ledger.step = None
    else:
        _finish_checked(parts, step)


@uncompiled
def _finish_checked(parts: ModelParts, step: Step) -> None:
    try:
        checks.check_attended(step, parts.attention)
        if step.prefills:
            checks.check_states_are_cached(parts, step.cache)
        step.ledger.step = None
        if step.prefills and step.rows:
            finish_rows(step)
        if step.folds:
            convert.seal(step.cache, step.ledger)
    except BaseException:
        step.abandon()
        raise
