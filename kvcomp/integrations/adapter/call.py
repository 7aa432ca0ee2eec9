"""One forward call onto a compressed cache: its attention, and the press's part in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention.backends import attend
from kvcomp.attention.interface import AttentionInput, Layout
from kvcomp.cache.recent import InputRecord, Lookback, TokenInputs
from kvcomp.cache.row_table import Row
from kvcomp.cache.transfer import upload
from kvcomp.engine.attended import AttendedLayer, Place
from kvcomp.engine.blocks import by_token
from kvcomp.engine.compression import Compression, Phase
from kvcomp.engine.hooks import NewEntries
from kvcomp.engine.press_runner import PressRunner
from kvcomp.engine.storing_call import StoringCall
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter.no_effect import check_same_press, settings_of
from kvcomp.integrations.adapter.state import PADDING, CacheRow, CacheState
from kvcomp.model import caches
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press, Progress, rounding_after


@dataclass(frozen=True, eq=False)
class BlockSettings:
    """What the open `with` blocks ask for together."""

    backend: str
    press: Press | None = None
    template: ChatTemplate | None = None
    prompts: Sequence[Tokens] | None = None  # the first call's rows, where their spans are known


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
    ) -> None:
        """Record the new `ids` `[B, Q]`, which are PADDING where the caller's mask says so."""
        super().__init__(parts, backend)
        self.cache, self.state = cache, state
        self.depth = depth  # of the model, among the nested ones, that was called
        self.traceable = static = state.cursor is not None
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
        self._reads = state.reads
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
            check_same_press(state, press)
            return
        self.compresses, self.hooked_press, self.prefills = True, press, first
        state.evicts_while_decoding = press.decodes
        self._new = (ids != PADDING).sum(1).tolist()
        counts = zip(state.rows, self._new, state.totals().tolist(), strict=True)
        self._progress = [
            Progress(row.calls + (new > 0), row.tokens + new, new, seen)
            for row, new, seen in counts
        ]
        self.due = [x.new > 0 and (first or press.due(x)) for x in self._progress]
        self.folds = first or any(self.due)  # all tails become segments together
        self._phases = [Phase(first, template=settings.template)] * len(ids)
        if first:
            visual = self.parts.visual_ids
            prompts = settings.prompts or [
                Tokens.of_model_input(x[x != PADDING], visual) for x in ids
            ]
            self._phases = [replace(self._phases[0], tokens=tokens) for tokens in prompts]
        self._lookback = 0 if first else press.lookback
        self._inputs: dict[int, TokenInputs] = {}  # by layer, of the tokens that rows remember

    @cached_property
    def _compressions(self) -> list[Compression]:
        """Made at the first layer, as the call's position ids are known only by then."""
        state = self.state
        offsets = torch.stack([state.model_rope_offsets, state.press_rope_offsets], 1).tolist()
        rows = zip(state.rows, self._progress, offsets, self.due, self._phases, strict=True)
        return [
            Compression(
                Row(
                    row.stacks,
                    progress.seen - progress.new,
                    by_model,
                    by_press,
                    lookback=row.lookback,
                    prompt_length=self._prompt_length(row, progress),
                ),
                progress.new,
                [self.hooked_press if due else None],
                phase,
            )
            for row, progress, (by_model, by_press), due, phase in rows
        ]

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
    def _remembered_tokens(self) -> Tensor:
        """Among the call's: the newest of each row, as many as its lookback takes."""
        own = [
            x.tokens[len(x.tokens) - self._remembered(row) :] for row, x in enumerate(self._places)
        ]
        return upload(np.concatenate(own), self.parts.input_device)

    def attend_and_keep(self, new: NewEntries) -> tuple[Tensor, Any]:
        layer, layout = self.cache.layers[new.layer], self.layout.to(new.keys.device)
        queries, keys, values = new.in_one_dtype()
        if layout.padded:  # a zero weight does not cancel a NaN
            padding = (layout.query_positions < 0)[:, None, :, None]
            keys, values = keys.masked_fill(padding, 0), values.masked_fill(padding, 0)
        keys, values = layer.append(keys, values, self._slots.to(keys.device))
        inputs = AttentionInput(
            queries, keys, values, layout, new.rule, self._reads, new.layer, new.future_mask()
        )
        if layer.cropped_by_hand and inputs.windowed:
            raise UnsupportedError(
                f"Layer {new.layer} has a sliding window and was cropped by hand, so there is no "
                "telling which of its entries the window covers. Use a press, which records "
                "positions."
            )
        return attend(inputs, self.backend).movedim(3, 1), inputs

    def store(
        self, attended: Any, hidden_states: Tensor, presses: Sequence[Press | None] | None
    ) -> None:
        inputs: AttentionInput = attended
        if not self.folds and self._lookback == 0:
            return
        new = TokenInputs(by_token(inputs.queries), hidden_states.flatten(0, 1))
        if self._lookback != 0:
            tokens = self._remembered_tokens.to(new.queries.device)
            self._inputs[inputs.layer] = TokenInputs(*(x.index_select(0, tokens) for x in new))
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
        state = self.state
        if self.folds:
            rows_with_states = enumerate(self._compressions if self.prefills else ())
            self._runner.finish(
                {x: caches.states_of_row(self.cache, i) for i, x in rows_with_states}
            )
            self._publish()
            offsets = [x.results[0].press_rope_offset for x in self._compressions]
            state.press_rope_offsets = state.counts.new_tensor(offsets)
        rows, record, start = [], InputRecord.of(self._inputs), 0
        for number, (row, progress) in enumerate(zip(state.rows, self._progress, strict=True)):
            due, lookback = self.due[number], row.lookback
            own = range(start, start := start + self._remembered(number))
            if due and self._lookback is None:
                lookback = Lookback()
            elif own:  # each row has a record of its own, as beams outlive each other
                lookback = lookback.plus(record.select(own), range(len(own)), self._lookback)
            calls, tokens = (0, 0) if due else (progress.calls, progress.tokens)
            row = replace(row, lookback=lookback, calls=calls, tokens=tokens)
            row = replace(row, prompt_length=self._prompt_length(row, progress))
            if self.prefills and self.hooked_press is not None:
                rounding = rounding_after(
                    self.hooked_press, row.stacks[0], progress.seen, state.bits
                )
                row = replace(row, answer_rounding=rounding)
            if self.prefills or (due and state.bits):
                row = replace(row, seen_when_rounded=progress.seen)
            rows.append(row)
        state.set_rows(rows)
        if self.prefills and self.hooked_press is not None:
            state.pressed_by = settings_of(self.hooked_press)

    def abandon(self) -> None:
        self.state.call = None
        if self.undo is not None:
            self.undo()

    def _publish(self) -> None:
        """Put the layers that are done into the cache. Attention goes on with `_reads`."""
        pairs = zip(self.state.rows, self._compressions, strict=True)
        self.state.set_rows([row.with_layers(x.stack_of(x.results[0]).layers) for row, x in pairs])

    def _prompt_length(self, row: CacheRow, progress: Progress) -> int:
        return progress.seen if self.prefills or progress.new > 1 else row.prompt_length

    def _remembered(self, row: int) -> int:
        return self._new[row] if self._lookback is None else min(self._new[row], self._lookback)


def _columns(positions: Tensor, padded: bool) -> list[Sequence[int]]:
    """For each row, those that hold a token. They are a range wherever they can be."""
    if not padded:
        return [range(positions.shape[1])] * len(positions)
    found = [np.flatnonzero(row).tolist() for row in (positions >= 0).tolist()]
    return [range(len(own)) if not own or own[-1] == len(own) - 1 else own for own in found]
