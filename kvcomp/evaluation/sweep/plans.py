"""The contexts that a job's cells make of one prompt, each at the size that a sample needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvcomp.engine.context import PlannedContext
from kvcomp.evaluation.sweep.byte_fraction import Sizing
from kvcomp.prompt.builder import Prompt

History = Sequence[tuple[str, str]]


class Planned(NamedTuple):
    context: PlannedContext
    sizing: Sizing  # of the context that the press compressed, before any turn of a history
    said: History = ()


class ContextPlans:
    """Samples that need the same size share a plan. A later turn goes on from an earlier one."""

    def __init__(
        self, prompt: Prompt, first_plan: Callable[[int, int | None], Planned], turn_by_turn: bool
    ) -> None:
        """`first_plan` takes a cell, and the size of a `ReadSearch` if the cell has one."""
        self.prompt, self._first_plan, self._turn_by_turn = prompt, first_plan, turn_by_turn
        self._newest: dict[tuple[int, int | None], Planned] = {}

    def after(
        self, history: History, turns: Sequence[Prompt], cell: int, size: int | None
    ) -> Planned:
        planned = self._newest.get((cell, size))
        if planned is None or list(history[: len(planned.said)]) != list(planned.said):
            planned = self._first_plan(cell, size)
        context = with_turns(planned.context, turns[len(planned.said) :], self._turn_by_turn)
        planned = self._newest[cell, size] = Planned(context, planned.sizing, history)
        return planned


def with_turns(
    context: PlannedContext, turns: Sequence[Prompt], recompress: bool
) -> PlannedContext:
    """Each plan lets go of the one before it once it is compressed, which frees that cache."""
    for turn in turns:
        context = replace(
            context, prompt=turn, past=context, recompress=recompress, chunk_size=None, review=None
        )
    return context
