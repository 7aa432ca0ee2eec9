"""Running a press over the rows of one layer, and storing what it keeps."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from kvcomp.cache.kept import Kept
from kvcomp.cache.layer import RaggedLayer
from kvcomp.cache.recent import Recent, rolled
from kvcomp.compat import calls
from kvcomp.hooks.layer_call import CALL_KEYWORD
from kvcomp.hooks.step import Step
from kvcomp.press.source import Source
from kvcomp.press.view import LayerView

if TYPE_CHECKING:
    from kvcomp.press.base import Press


@torch.no_grad()
def apply_to_rows(
    press: "Press | None", module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Do what the step calls for in this layer. Without a press, everything is kept."""
    call = kwargs.get(CALL_KEYWORD)
    if call is None or call.step is None or call.step.press is None:
        raise RuntimeError("forward_hook ran outside `with press(model):`, which sets it.")
    step, problem, index = call.step, call.problem, module.layer_idx
    layer, hidden_states = step.cache.layers[index], calls.attention_input(args, kwargs)
    rows, buffers = [], list(layer.recent)
    for row, positions in enumerate(problem.layout.queries):
        real = slice(None) if (positions >= 0).all() else positions >= 0
        new = Recent(problem.queries[row][:, :, real], hidden_states[row][real], positions[real])
        acts = press is not None and step.due[row]
        if step.folds:
            recent = Recent.join([*buffers[row], new]) if acts else None
            ahead = None if problem.ahead is None else problem.ahead[row][real][:, real]
            view = view_of(layer, row, source_of(step, index, row, recent, ahead))
            rows.append(
                run(press, view, step.prefills)._packed() if press and acts else view._packed()
            )
        if press is not None and not step.prefills:
            spent = acts and press.lookback is None
            buffers[row] = () if spent else rolled(buffers[row], new, press.lookback)
    layer.recent = tuple(buffers)
    if step.folds:
        if layer.kept is not None and layer.kept.channels is not None and rows[0].channels is None:
            warnings.warn(
                "Keys that a press had narrowed are now stored at full width again, as whole "
                "keys have joined them.",
                stacklevel=1,
            )
        layer.retain(Kept.join(rows))
    call.applied = True


def source_of(
    step: Step,
    index: int,
    row: int,
    recent: Recent | None = None,
    ahead: torch.Tensor | None = None,
) -> Source:
    ledger, tokens = step.ledger, step.rows[row] if step.rows else None
    seen, shift = int(ledger.totals()[row]), int(ledger.shifts[row] + ledger.moves[row])
    new = int((step.layout.queries[row] >= 0).sum())
    return Source(
        step.parts,
        index,
        step.rules[index],
        seen,
        new,
        shift,
        tokens,
        recent,
        ahead,
        step.mode.ends_turn,
    )


def view_of(layer: RaggedLayer, row: int, source: Source) -> LayerView:
    keys, values, positions = layer.row(row)
    kept = layer.kept_of(row)
    notes = {} if kept is None else {name: x[0] for name, x in kept.padded_notes().items()}
    notes = {
        k: F.pad(x, (0, keys.shape[1] - x.shape[1]), value=torch.nan) for k, x in notes.items()
    }
    notes = {name: x for name, x in notes.items() if not x.isnan().all()}  # another row's
    channels = kept.channels if kept is not None and layer.tail is None else None
    heads = slice(0, len(keys))
    return LayerView(
        source.index, keys, values, positions, source.seen, heads, notes, source, _channels=channels
    )


def run(press: "Press", view: LayerView, prefills: bool) -> LayerView:
    method = press.compress if prefills else press.while_decoding
    return checked(method(view), view, f"{type(press).__name__}.{method.__name__}")


def checked(result: Any, given: LayerView, name: str) -> LayerView:
    if not isinstance(result, LayerView) or len(result.keys) != len(given.keys):
        raise TypeError(
            f"{name}, in layer {given.index}, must give a LayerView of all heads, "
            f"such as layer.keep(mask); got {type(result).__name__}."
        )
    return result
