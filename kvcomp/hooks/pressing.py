"""A press's part in a forward call: whether it runs, on which rows, and running it."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcomp.cache.ledger import PADDING, Ledger
from kvcomp.errors import UnsupportedError
from kvcomp.hooks import checks
from kvcomp.hooks.finish import finish_rows
from kvcomp.hooks.layer_call import CALL_KEYWORD
from kvcomp.hooks.step import Progress, Step, uncompiled
from kvcomp.press.apply import apply_to_rows
from kvcomp.tokens import Tokens

if TYPE_CHECKING:
    from kvcomp.press.base import Press


def check_nesting(press: "Press") -> None:
    if (inner := press.having("decodes")) is not None and not press.decodes:
        raise UnsupportedError(
            f"{type(inner).__name__} acts while decoding, and would not run inside "
            f"{type(press).__name__}, which does not."
        )
    for inner in press.walk():
        if inner is not press and inner._has_own_hook:
            raise UnsupportedError(
                f"{type(inner).__name__} has a forward_hook of its own, which would not run inside "
                f"{type(press).__name__}. Do its work in `compress`."
            )


def check_same_press(ledger: Ledger, press: "Press") -> None:
    name = type(press).__name__
    if ledger.pressed_by not in (None, name) and not press.decodes:
        raise ValueError(
            f"{name} would not run: {ledger.pressed_by} has compressed this cache already. Pass "
            "an empty cache, or go on under `kvcomp.attach(model)`."
        )


def plan(step: Step, press: "Press", ids: Tensor, first: bool) -> None:
    mode, ledger = step.mode, step.ledger
    step.prefills = first or mode.again
    if not (step.prefills or press.decodes or mode.rows is not None):
        check_same_press(ledger, press)
        return
    if first:
        ledger.pressed_by = type(press).__name__
    step.press, new = press, (ids != PADDING).sum(1).to(ledger.ids.device)
    step.rows = mode.rows or ()
    if first and mode.rows is None:
        visual = step.parts.visual_ids
        step.rows = [Tokens.of_model_input(row[row != PADDING], visual) for row in ids]
    counts = torch.stack([ledger.calls + (new > 0), ledger.fed + new, new, ledger.totals()], dim=1)
    rows = [Progress(*row) for row in counts.tolist()]
    step.due = [
        row.new > 0 and (step.prefills or (mode.ends_turn and press.decodes) or press.due(row))
        for row in rows
    ]
    # All rows fold together. With `bits` that rounds them, so it must not wait on another row.
    step.folds = step.prefills or any(step.due) or mode.rows is not None or bool(ledger.bits)
    restarted = counts.masked_fill(counts.new_tensor(step.due).bool()[:, None], 0)
    ledger.calls, ledger.fed = restarted[:, 0].clone(), restarted[:, 1].clone()


@uncompiled
def run_hook(
    press: "Press", module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> Any:
    call = kwargs[CALL_KEYWORD]
    checks.check_attended(call.step, {module.layer_idx: module})
    result = press.forward_hook(module, args, kwargs, output)
    if not call.applied:  # the press passed this layer over
        apply_to_rows(None, module, args, kwargs)
    step = call.step
    if step.prefills and len(step.rules) < len(step.parts.attention) and press.having("cascades"):
        finish_rows(step)
    return result
