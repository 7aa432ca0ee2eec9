"""Running presses over one row during a forward call, and collecting what they keep.

A press acts after its layer has attended, so the call does not depend on it, and one call serves
any number of presses. With several, the whole layer is stored once, and a press that only evicts
is held as a mask over it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.row_table import Row
from kvcomp.cache.segment import Segments
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.attended import AttendedLayer, view_of
from kvcomp.engine.choice import Choice, read_lengths
from kvcomp.engine.memory import usable_bytes
from kvcomp.engine.moved_queries import with_earlier_queries_moved
from kvcomp.engine.replay import replay
from kvcomp.engine.replay_log import ReplayLog
from kvcomp.errors import Failure, UnsupportedError
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.latent import naming_the_press
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press
from kvcomp.press.checks import Checks
from kvcomp.press.context_view import ContextView, Observer
from kvcomp.press.entries import write_counts
from kvcomp.press.gradients import in_present_mode, with_gradients_if_possible
from kvcomp.press.layer_inputs import LayerInputs
from kvcomp.press.layer_view import LayerView
from kvcomp.press.memo import Memo

_LOG_SHARE = 0.25  # of the memory that is free for caches


@dataclass(frozen=True, eq=False)
class Occasion:
    """What kind of call the presses run in."""

    prefills: bool = False  # if so, `compress` and `finish` run; else their twins for decoding
    ends_turn: bool = False
    tokens: Tokens | None = None  # the whole row's, where they are known
    template: ChatTemplate | None = None
    seed: int | None = None  # for a press that draws from torch's own generators


@dataclass(eq=False)
class PressResult:
    press: Press | None  # None keeps everything
    press_rope_offset: int
    layers: dict[int, Segments | Choice] = field(default_factory=dict)
    failure: Failure | None = None

    def fail(self, failure: Failure) -> None:
        self.failure = failure
        self.layers.clear()


class Compression:
    def __init__(
        self,
        parts: ModelParts,
        backend: str,
        row: Row,
        new: int,
        presses: Sequence[Press | None],
        occasion: Occasion,
        keep_going: bool = False,
    ) -> None:
        """The `row` is as it was before the call, which feeds it `new` tokens.

        With `keep_going`, an error in one of several presses is that press's `failure`.
        """
        self._parts, self._backend, self._row, self._occasion = parts, backend, row, occasion
        self._new, self._seen = new, row.seen + new
        self.results = [PressResult(press, row.press_rope_offset) for press in presses]
        self._shared = len(presses) > 1
        self._isolates = keep_going and self._shared
        self._whole: dict[int, Segments] = {}  # only where presses share the call
        self._inputs: dict[int, LayerInputs] = {}

    def add_layer(self, layer: AttendedLayer) -> None:
        view = self._view(layer)
        if self._shared:
            self._whole[layer.index] = view._packed()
        shared = [view.keys, view.values, view.positions, *layer.new]
        versions = write_counts(shared)
        self._press_with_checks_put_off(self._acting(layer), view)
        self._check_unwritten(shared, versions, layer.index)
        if self._occasion.prefills and len(self._inputs) < len(self._parts.layers):
            self._finish(self._cascading, {})

    @cached_property
    def _cascading(self) -> list[PressResult]:
        return [x for x in self.results if x.press and x.press.having("cascades")]

    def finish(self, recurrent_states: RecurrentStates) -> None:
        """After the call. The states are the row's own, for a press that replays the context."""
        if self._occasion.prefills:
            self._finish([x for x in self.results if x.press is not None], recurrent_states)
        elif finishing := [x for x in self.results if x.press and x.press._finishes_decoding]:
            self._finish(finishing, recurrent_states)

    @property
    def reachable(self) -> dict[int, int]:
        """By layer: how many of the row's tokens the next one could see, were none evicted."""
        return {i: self._seen - x.rule.oldest_visible(self._seen) for i, x in self._inputs.items()}

    def stacks(self) -> list[SegmentStack | Failure]:
        """For each press. Masks stay masks where copies would be larger than the whole cache."""
        whole = SegmentStack(self._whole)
        stacks = [result.failure or self.stack_of(result, whole) for result in self.results]
        sharing = [x for x in stacks if isinstance(x, SegmentStack) and x.layers is whole.layers]
        if sum(stack.entries for stack in sharing) > whole.entries:
            return stacks
        return [x if isinstance(x, Failure) else x.copied_out() for x in stacks]

    def stack_of(self, result: PressResult, whole: SegmentStack | None = None) -> SegmentStack:
        """What a press has kept of the layers that have run."""
        self._read_lengths()
        choices = {i: x for i, x in result.layers.items() if isinstance(x, Choice) and not x.notes}
        if whole is not None and self._shared and len(choices) == len(result.layers):
            if _keeps_all(result):
                return whole
            masks = {i: x.keep_mask.flatten() for i, x in choices.items()}
            return SegmentStack(whole.layers, masks, {i: x.lengths for i, x in choices.items()})
        return SegmentStack(
            {
                i: x.of(self._whole[i]) if isinstance(x, Choice) else x
                for i, x in result.layers.items()
            }
        )

    def _read_lengths(self) -> None:
        """Of all presses and layers at once, so that only the first who needs them waits."""
        stored = (x for result in self.results for x in result.layers.values())
        read_lengths([x for x in stored if isinstance(x, Choice)])

    # Each layer.

    def _view(self, layer: AttendedLayer) -> LayerView:
        row, occasion, index = self._row, self._occasion, layer.index
        again = index in self._inputs  # a `forward_hook` runs a second press on the layer
        self._inputs[index] = LayerInputs(
            self._parts, self._backend, index, layer.rule, self._seen, self._new, row.rope_offset,
            occasion.tokens, ends_turn=occasion.ends_turn,
        )  # fmt: skip
        inputs = self._inputs[index]
        if any(result.press is not None for result in self.results):
            inputs = replace(
                inputs,
                known_recent=layer.recent(self._seen, row.lookback.of_layer(index)),
                future_mask=layer.future_mask,
                memo=Memo() if self._shared else None,
            )
            if row.lookback.tokens and row.press_rope_offset and self._may_move_while_decoding:
                inputs = with_earlier_queries_moved(inputs)
        if again:
            return view_of(inputs, self.stack_of(self.results[0]).layers[index])
        past = [segment for stack in row.stacks for segment in stack.segments(index)]
        return view_of(inputs, past, layer)

    @property
    def _may_move_while_decoding(self) -> bool:
        return any(x.press is not None and x.press._finishes_decoding for x in self.results)

    def _acting(self, layer: AttendedLayer) -> Sequence[Press | None]:
        own = [result.press for result in self.results]
        return own if layer.presses is None or own[0] is None else layer.presses

    def _press_with_checks_put_off(self, presses: Sequence[Press | None], view: LayerView) -> None:
        """All checks of all presses on this layer take one wait for a GPU. See `Checks`."""
        checks, failures = Checks(put_off=not view.keys.is_cpu), {}
        memo = Memo() if self._shared else None
        hopeful = replace(view, _inputs=replace(view._inputs, checks=checks, memo=memo))
        try:
            failures = self._press(presses, hopeful)
        except Exception:
            if checks.settle():
                raise
            passed = False  # the error may only be a consequence
        else:
            passed = checks.settle()
        if not passed:
            failures = self._press(presses, view)
        for result, failure in failures.items():
            result.fail(failure)

    def _press(
        self, presses: Sequence[Press | None], view: LayerView
    ) -> dict[PressResult, Failure]:
        failures: dict[PressResult, Failure] = {}
        for result, press in zip(self.results, presses, strict=True):
            if press is None and not self._shared:
                result.layers[view.index] = self._stored(view, view)
            elif press is not None and result.failure is None:
                with self._running(press, view.index, partial(failures.__setitem__, result)):
                    result.layers[view.index] = self._stored(self._pressed(press, view), view)
        return failures

    def _pressed(self, press: Press, view: LayerView) -> LayerView:
        method = press.compress if self._occasion.prefills else press.while_decoding
        kept = with_gradients_if_possible(
            press, lambda: method(replace(view, notes=dict(view.notes)))
        )
        if not isinstance(kept, LayerView) or len(kept._source.keys) != len(view.keys):
            raise TypeError(
                f"{type(press).__name__}.{method.__name__}, in layer {view.index}, must give a "
                f"LayerView of all heads, such as layer.keep(mask); got {type(kept).__name__}."
            )
        kept._source._check_notes()
        return kept

    def _stored(self, kept: LayerView, whole: LayerView) -> Segments | Choice:
        if self._shared and not kept._edited:
            return Choice.of_view(kept, whole, self._whole[kept.index])
        past = (segment for stack in self._row.stacks for segment in stack.layers[kept.index])
        was_narrow = any(segment.unencoded_channels is not None for segment in past)
        if was_narrow and kept._channels is None:
            warnings.warn(
                "Keys that a press had narrowed are now stored at full width again, as whole "
                "keys have joined them.",
                stacklevel=1,
            )
        return kept._packed()

    def _check_unwritten(self, shared: list[Tensor], versions: list[int], layer: int) -> None:
        if self._shared and write_counts(shared) != versions:
            raise RuntimeError(
                f"A press wrote to a tensor of layer {layer} in place, and other presses share "
                "it. Work on a copy, or return layer.edit(...)."
            )

    # After the layers.

    def _finish(self, results: Sequence[PressResult], recurrent_states: RecurrentStates) -> None:
        memo, log = Memo(), self._replay_log(results)
        if results:
            self._read_lengths()

        @cache
        def whole(index: int) -> LayerView:
            return view_of(self._inputs[index], self._whole[index])

        shared = {i: list(segment.columns.values()) for i, [segment] in self._whole.items()}
        versions = {index: write_counts(tensors) for index, tensors in shared.items()}
        for result in results:
            if result.failure is None:
                with self._running(result.press, -1, result.fail):
                    # Extra passes depend on the cache, so only those that keep all share them.
                    shares = self._shared and _keeps_all(result)
                    own_memo, own_log = (memo, log) if shares else (None, None)
                    self._finish_one(result, whole, own_memo, own_log, recurrent_states)
        for index, tensors in shared.items():
            self._check_unwritten(tensors, versions[index], index)

    def _replay_log(self, results: Sequence[PressResult]) -> ReplayLog | None:
        """Only where it can be of use: presses that merely score share their scores instead."""
        finishing = [x.press for x in results if x.press is not None and x.press._finishes]
        if len(finishing) > 1 and any(press.having("edits") for press in finishing):
            return ReplayLog(int(_LOG_SHARE * usable_bytes(self._parts)))
        return None

    def _finish_one(
        self,
        result: PressResult,
        whole: Callable[[int], LayerView],
        memo: Memo | None,
        log: ReplayLog | None,
        recurrent_states: RecurrentStates,
    ) -> None:
        press, occasion = result.press, self._occasion
        assert press is not None
        method = press.finish if occasion.prefills else press.finish_decoding

        def view(index: int) -> LayerView:
            stored = result.layers[index]
            if not isinstance(stored, Choice):
                return view_of(self._inputs[index], stored)
            return stored.as_view(whole(index))

        def run_replay(inputs: Tensor, observe: Observer, objective: Any) -> dict[int, Tensor]:
            if not occasion.prefills:
                raise UnsupportedError(
                    "A context can be replayed in a prefill, not while decoding."
                )
            row = Row(
                (self.stack_of(result),), self._seen, self._row.model_rope_offset,
                self._row.press_rope_offset, recurrent_states,
            )  # fmt: skip
            return replay(self._parts, self._backend, row, inputs, observe, objective, log)

        indices = list(self._inputs)
        views = in_present_mode(lambda: {index: view(index) for index in indices})

        def finished() -> ContextView:
            context = ContextView(
                self._parts, indices, occasion.tokens, occasion.template, views, run_replay, memo,
                was_moved=self._row.press_rope_offset != 0,
            )  # fmt: skip
            method(context)
            return context

        context = with_gradients_if_possible(press, finished)
        if context._next_position_id is not None:
            following = self._seen + self._row.model_rope_offset
            result.press_rope_offset = context._next_position_id - following
        if "layers" not in vars(context):  # the press never looked at them
            return
        for index in indices:
            kept = context.layers.pop(index, None)  # so that each is freed in turn
            if not isinstance(kept, LayerView):
                raise TypeError(
                    f"{type(press).__name__}.{method.__name__} must leave a LayerView in "
                    f"context.layers[{index}]; got {type(kept).__name__}."
                )
            kept._source._check_notes()
            chosen = isinstance(result.layers[index], Choice)
            result.layers[index] = self._stored(kept, whole(index)) if chosen else kept._packed()

    @contextmanager
    def _running(
        self, press: Press | None, layer: int, on_failure: Callable[[Failure], None]
    ) -> Iterator[None]:
        try:
            with (
                _seeded(self._occasion.seed, self._seen, layer),
                naming_the_press(type(press).__name__),
            ):
                yield
        except Exception as error:
            if not self._isolates:
                raise
            on_failure(Failure.of(error))


def _keeps_all(result: PressResult) -> bool:
    return all(isinstance(x, Choice) and x.keeps_all for x in result.layers.values())


@contextmanager
def _seeded(seed: int | None, seen: int, layer: int) -> Iterator[None]:
    """A press's draws then depend on no other row, and torch's generators are left as they were."""
    generators = [] if seed is None else [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(hash((seed, seen, layer)) % 2**63)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
