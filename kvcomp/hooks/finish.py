"""A press's step after the whole prefill."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kvcomp.cache.kept import Kept
from kvcomp.hooks.replay import replay
from kvcomp.hooks.step import Step
from kvcomp.press.apply import source_of, view_of
from kvcomp.press.context import ContextView
from kvcomp.press.view import LayerView


@torch.no_grad()
def finish_rows(step: Step) -> None:
    assert step.press is not None
    layers = {index: step.cache.layers[index] for index in step.rules}  # those that have run
    changed: dict[int, dict[int, Kept]] = {}
    moves = step.ledger.moves.clone()
    for row in (row for row, due in enumerate(step.due) if due):

        def views(row: int = row) -> dict[int, LayerView]:
            return {i: view_of(layer, row, source_of(step, i, row)) for i, layer in layers.items()}

        context = ContextView(
            step.parts,
            list(layers),
            step.rows[row],
            step.mode.template,
            views,
            partial(replay, step, row),
        )
        step.press.finish(context)
        if "layers" in vars(context):
            changed[row] = {i: view._packed() for i, view in finished_layers(step.press, context)}
        if context._next_position_id is not None:
            moves[row] = (
                context._next_position_id - step.ledger.totals()[row] - step.ledger.shifts[row]
            )
    step.ledger.moves = moves
    for index, layer in layers.items() if changed else ():
        rows = [
            changed[row].pop(index) if row in changed else layer.kept_of(row)
            for row in range(layer.rows)
        ]
        layer.retain(Kept.join([row for row in rows if row is not None]))


def finished_layers(press: Any, context: ContextView) -> Iterator[tuple[int, LayerView]]:
    """Each checked layer in turn, letting go of the one before."""
    for index in context._indices:
        view = context.layers.pop(index, None)
        if not isinstance(view, LayerView):
            raise TypeError(
                f"{type(press).__name__}.finish must leave a LayerView in context.layers[{index}]; "
                f"got {type(view).__name__}."
            )
        yield index, view
