"""One of the caller's forward calls onto a compressed cache.

`begin_call` checks the input and opens a `CacheCall`, `set_position_ids` places its tokens, the
hooks have it attend and run the press, and `finish_call` leaves the result in the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from kvcomp.attention.backend import attend
from kvcomp.attention.inputs import AttentionInput, Layout
from kvcomp.engine.compression import Compression, Phase
from kvcomp.engine.forward import by_token
from kvcomp.engine.hooks import NewEntries, StoringCall, uncompiled
from kvcomp.engine.layer_views import AttendedLayer, Place
from kvcomp.engine.press_runner import PressRunner
from kvcomp.engine.rows import (
    LookbackRecorder,
    PressState,
    Row,
    TokenInputs,
    lookback_limit,
)
from kvcomp.engine.selection.call import Selecting
from kvcomp.engine.selection.index import Selector
from kvcomp.engine.writing import continuations
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter import checks, convert, selection
from kvcomp.integrations.adapter.cache import PADDING, CacheRow, CacheState, state_of, tensors_in
from kvcomp.model import caches, calls, limits
from kvcomp.model.attention_interface import padding_of
from kvcomp.model.caches import guard_recurrent_states, release_recurrent_states
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import EMBEDDED, Tokens
from kvcomp.press.base import Press, rounding_after
from kvcomp.press.roles import RowRoles


@dataclass(frozen=True, eq=False)
class BlockSettings:
    """What the open `with` blocks ask for together."""

    backend: str
    press: Press | None = None
    template: ChatTemplate | None = None
    prompts: Sequence[Tokens] | None = None  # the first call's rows, where their spans are known


class _RowPlan(NamedTuple):
    """One row's part in a call under a press."""

    new: int
    seen: int  # with the new tokens
    state: PressState  # before the call
    is_due: bool
    lookback: int | None  # how many tokens it remembers afterwards; None is all


class CacheCall(StoringCall):
    """The cache's state refers to it for as long as it lasts."""

    def __init__(
        self,
        parts: ModelParts,
        backend: str,
        depth: int,
        cache: Any,
        state: CacheState,
        ids: Tensor,
        selecting: Selecting | None = None,
    ) -> None:
        """Record the new `ids` `[B, Q]`, which are PADDING where the caller's mask says so."""
        super().__init__(parts, backend)
        self.cache, self.state, self.selecting = cache, state, selecting
        self.depth = depth  # of the model, among the nested ones, that was called
        static = state.cursor is not None
        self.traceable = static and selecting is None
        self.past = state.seen if state.cursor is None else state.start + state.cursor  # slots
        self._slots = state.append(ids.to(state.ids.device))
        positions = state.positions()
        self.layout = Layout(
            positions[:, self._slots],
            positions,
            span=state.start + positions.shape[1],
            padded=static or bool((positions < 0).any()),
            static=static,
        )
        self._attention_plan = state.attention_plan
        self.undo: Callable[[], None] | None = None  # a compiled step cannot be undone
        self.own_positions = False  # the position ids are kvcomp's, not the caller's
        self.prefills = self.folds = False

    @property
    def positions(self) -> Tensor:  # type: ignore[override]
        return (self.layout.query_positions + self.state.press_rope_offsets[:, None]).clamp(min=0)

    def plan_press(self, settings: BlockSettings, ids: Tensor, first: bool) -> None:
        """Decide whether the block's press has a part in this call, and on which rows."""
        press, state = settings.press, self.state
        assert press is not None
        if not (first or press.decodes):
            checks.check_same_press(state, press)
            return
        if not first:
            checks.check_same_selector(state, press)
        self.compresses, self.hooked_press, self.prefills = True, press, first
        state.evicts_while_decoding = press.decodes
        self._rows, lookback = [], 0 if first else press.lookback
        counts = (ids != PADDING).sum(1).tolist(), state.totals().tolist()
        for number, (row, new, seen) in enumerate(zip(state.rows, *counts, strict=True)):
            own = row.press_state
            if first and settings.prompts:
                own = replace(own, roles=RowRoles(settings.prompts[number]))
            if first or new > 1:
                own = replace(own, prompt_length=seen)
            is_due = new > 0 and (first or own.is_due(press, new, seen))
            limit = lookback_limit(lookback, is_due) if new else 0
            self._rows.append(_RowPlan(new, seen, own, is_due, limit))
        # If the press runs on any row, the tails of all rows become segments.
        self.folds = first or any(x.is_due for x in self._rows)
        self._phases = [Phase(first, template=settings.template, write=continuations)] * len(ids)
        if first:
            visual = self.parts.visual_ids
            prompts = settings.prompts or [
                Tokens.of_model_input(x[x != PADDING], visual) for x in ids
            ]
            self._phases = [replace(self._phases[0], tokens=tokens) for tokens in prompts]

    @cached_property
    def _compressions(self) -> list[Compression]:
        """Made at the first layer, as the call's position ids are known only by then."""
        state, compressions = self.state, []
        offsets = torch.stack([state.model_rope_offsets, state.press_rope_offsets], 1).tolist()
        rows = zip(state.rows, self._rows, offsets, self._phases, strict=True)
        for held, plan, (by_model, by_press), phase in rows:
            row = Row(held.stacks, plan.seen - plan.new, by_model, by_press, press_state=plan.state)
            press = self.hooked_press if plan.is_due else None
            compressions.append(Compression(row, plan.new, [press], phase))
        return compressions

    @cached_property
    def _places(self) -> list[Place]:
        layout, count = self.layout, self.layout.query_positions.shape[1]
        asked, held = (
            _columns(x, layout.padded) for x in (layout.query_positions, layout.tail_positions)
        )
        return [
            Place([row * count + column for column in own], row, held[row])
            for row, own in enumerate(asked)
        ]

    @cached_property
    def _runner(self) -> PressRunner:
        places = dict(zip(self._compressions, self._places, strict=True))
        return PressRunner(self.parts, self.backend, places)

    @cached_property
    def _recorder(self) -> LookbackRecorder[int]:
        limits = {number: x.lookback for number, x in enumerate(self._rows) if x.lookback != 0}
        return LookbackRecorder((i, self._places[i].tokens, limit) for i, limit in limits.items())

    def attend_and_keep(self, new: NewEntries) -> tuple[Tensor, Any]:
        layer, layout = self.cache.layers[new.layer], self.layout.to(new.keys.device)
        queries, keys, values = new.in_one_dtype()
        if layout.padded:  # a zero weight does not cancel a NaN
            padding = (layout.query_positions < 0)[:, None, :, None]
            keys, values = keys.masked_fill(padding, 0), values.masked_fill(padding, 0)
        keys, values = layer.append(keys, values, self._slots.to(keys.device))
        inputs = AttentionInput(
            queries,
            keys,
            values,
            layout,
            new.rule,
            self._attention_plan,
            new.layer,
            new.future_mask(),
        )
        if layer.cropped_by_hand and inputs.windowed:
            raise UnsupportedError(
                f"Layer {new.layer} has a sliding window and was cropped by hand, so there is no "
                "telling which of its entries the window covers. Use a press, which records "
                "positions."
            )
        if self.selecting is None:
            return attend(inputs, self.backend).movedim(3, 1), inputs
        if inputs.future_mask is not None:
            raise UnsupportedError("Under a selector, no token after the context sees a later one.")
        return self.selecting.attend(inputs).movedim(3, 1), inputs

    def store(
        self, attended: Any, hidden_states: Tensor, presses: Sequence[Press | None] | None
    ) -> None:
        inputs: AttentionInput = attended
        if not (self.folds or self._recorder.tokens):
            return
        new = TokenInputs(by_token(inputs.queries), hidden_states.flatten(0, 1))
        self._recorder.add_layer(inputs.layer, new)
        if self.folds:
            assert self.hooked_press is not None
            asked = presses if self.hooked_press._has_own_hook else None
            tails = inputs.tail_keys, inputs.tail_values
            self.cache.layers[inputs.layer].tail = None
            self._runner.add_layer(
                AttendedLayer(
                    inputs.layer, inputs.rule, new, None, tails, inputs.future_mask, asked
                )
            )
            if self._runner.catch_up():
                self._publish()

    def finish_press(self) -> None:
        state, press = self.state, self.hooked_press
        assert press is not None
        if self.folds:
            rows_with_states = enumerate(self._compressions if self.prefills else ())
            self._runner.finish(
                {x: caches.states_of_row(self.cache, i) for i, x in rows_with_states}
            )
            self._publish()
            offsets = [x.results[0].press_rope_offset for x in self._compressions]
            state.press_rope_offsets = state.counts.new_tensor(offsets)
        # Each row gets a record of its own, as beams outlive each other.
        remembered = {i: x.copied_out() for i, x in self._recorder.remembered().items()}
        chooser, rows = selection.as_it_is_now(press.query_selector if self.prefills else None), []
        for number, (row, plan) in enumerate(zip(state.rows, self._rows, strict=True)):
            own = plan.state
            if self.prefills:
                rounding = rounding_after(press, row.stacks[0], plan.seen, own.bits)
                selector = None if chooser is None else Selector(chooser, None)
                own = replace(own, rounding=rounding, selector=selector).after_rounding(plan.seen)
            elif plan.new:
                own = own.after_call(plan.new, plan.seen, plan.is_due, remembered.get(number))
            rows.append(CacheRow(row.stacks, own))
        state.set_rows(rows)
        if self.prefills:
            state.pressed_by = checks.settings_of(press)
        if self.folds:
            in_bits = [self.prefills or x.is_due for x in self._rows]
            convert.seal(self.cache, self.parts, state, in_bits)

    def abandon(self) -> None:
        self.state.call = None
        if self.undo is not None:
            self.undo()

    def _publish(self) -> None:
        """Put the layers that are done into the cache. Attention goes on with `_reads`."""
        pairs = zip(self.state.rows, self._compressions, strict=True)
        self.state.set_rows([row.with_layers(x.stack_of(x.results[0]).layers) for row, x in pairs])


def _columns(positions: Tensor, padded: bool) -> list[Sequence[int]]:
    """For each row, those that hold a token. They are a range wherever they can be."""
    if not padded:
        return [range(positions.shape[1])] * len(positions)
    found = [np.flatnonzero(row).tolist() for row in (positions >= 0).tolist()]
    return [range(len(own)) if not own or own[-1] == len(own) - 1 else own for own in found]


def begin_call(
    parts: ModelParts, settings: BlockSettings, depth: int, cache: Any, kwargs: dict[str, Any]
) -> tuple[Any, CacheCall | None]:
    """Open a call on the cache, unless the cache is plain and stays so."""
    if torch.compiler.is_compiling() or _is_capturing():
        state = state_of(cache)
        if state is not None and state.selector is not None:
            if not torch.compiler.is_compiling():
                checks.refuse_capture(state.selector)
        elif (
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
    ids, mask = _new_ids(kwargs), padding_of(kwargs.get("attention_mask"))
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
    checks.check_options(kwargs, settings.press)
    if cache is None:
        if settings.press is None:
            return None, None
        cache = DynamicCache(config=parts.decoder.config)
    ids, mask = _new_ids(kwargs), padding_of(kwargs.get("attention_mask"))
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
        checks.check_continuation(parts, state, ids, kwargs)
        checks.check_limit(parts, state, ids, kwargs.get("position_ids"))
        checks.check_dense_question(state, ids, kwargs)
        convert.round_aged_entries(cache, parts, state)
        selecting = selection.selecting_for(parts, settings.backend, cache, state, ids)
        call = state.call = CacheCall(parts, settings.backend, depth, cache, state, ids, selecting)
        if settings.press is not None:
            if past == 0:
                checks.check_no_labels(settings.press, kwargs)
            call.plan_press(settings, ids, first=past == 0)
    except BaseException:
        undo()
        raise
    call.undo = undo
    state.lost_graph |= state.has_graph and not torch.is_grad_enabled()
    guard_recurrent_states(cache)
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


def set_position_ids(
    parts: ModelParts, call: CacheCall, kwargs: dict[str, Any], at_decoder: bool
) -> None:
    """Give the call position ids that skip padding, or note how the caller's differ from those."""
    state, positions = call.state, call.layout.query_positions
    given = kwargs.get("position_ids")
    if given is None:
        if at_decoder or not (parts.multi_axis_rope and calls.carries_images(kwargs)):
            offsets = state.model_rope_offsets + state.press_rope_offsets
            kwargs["position_ids"] = (positions + offsets[:, None]).clamp(min=0)
            call.own_positions = True
    elif at_decoder and not call.own_positions:
        # The caller counts the original text, also where a press has moved the keys.
        moves = state.press_rope_offsets[:, None]
        kwargs["position_ids"] = (given + moves.to(given.device)).clamp(min=0)
        if given.ndim == 3:  # the last three axes are RoPE's; a fourth counts text positions
            given = given[-3:].amax(0)
        last = given.to(positions.device).masked_fill(positions < 0, -1).amax(1)
        state.model_rope_offsets = torch.where(
            last < 0, state.model_rope_offsets, last - positions.amax(1)
        )


def finish_call(call: CacheCall) -> None:
    if call.undo is None:
        call.state.call = None
    else:
        _finish_checked(call)


@uncompiled
def _finish_checked(call: CacheCall) -> None:
    release_recurrent_states(call.cache)
    try:
        limits.check_attended(call.parts, call.parts.layers, call.attended)
        if call.prefills:
            limits.check_states_are_cached(call.parts, call.cache)
        if call.selecting is not None:
            selection.check_selections(call.selecting)
        call.state.call = None
        if call.compresses:
            call.finish_press()
    except BaseException:
        call.abandon()
        raise
    if torch.is_grad_enabled() and not call.state.has_graph:
        tensors = tensors_in(call.cache.layers, links=True)
        call.state.has_graph = any(tensor.requires_grad for tensor in tensors)
