"""A selector on the caller's cache: which calls select, and under what seed.

The first call is a dense prefill, which leaves each row a `Selector`. Later calls attend through
the engine's lanes, which the cache's state holds by the number of their row.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvcomp import keys
from kvcomp.engine.selection.call import Selecting
from kvcomp.engine.selection.lanes import SelectingRow
from kvcomp.integrations.adapter.cache import PADDING, CacheState
from kvcomp.integrations.kvpress.row_state import copied
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press
from kvcomp.press.layer_inputs import CheckOutcomes

# By a press's id and key. Contexts share one copy, so that their rows can be pressed together.
_copies: "WeakValueDictionary[tuple[int, str], Press]" = WeakValueDictionary()
_first_seed: ContextVar[int | None] = ContextVar("kvcomp_first_seed", default=None)


def as_it_is_now(press: Any) -> Any:
    """A copy that no later assignment to the press, or to one inside it, reaches."""
    if press is None:
        return None
    key = id(press), keys.of_object(press, unreadable="the same")
    return _copies.get(key) or _copies.setdefault(key, copied(press))


@contextmanager
def seeding_each_answer(device: torch.device) -> Iterator[None]:
    """For sampling: a selector's draws follow torch's generator, which is left as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        before = _first_seed.set(int(torch.randint(2**62, (), device=device)))
    try:
        yield
    finally:
        _first_seed.reset(before)


def selecting_for(
    parts: ModelParts, backend: str, cache: Any, state: CacheState, ids: Tensor
) -> Selecting | None:
    """What attends for the new `ids` `[B, Q]`, before they are fed. None if they read all."""
    if state.selector is None:
        return None
    if not state.rows[0].press_state.selects(state.is_question(ids)):
        state.drop_lanes()  # they would miss the pages that this call finishes
        return None
    _seed_rows(state)
    counts = torch.stack([state.counts, state.totals(), (ids != PADDING).sum(1).to(state.counts)])
    lanes = []
    for number, (row, own) in enumerate(zip(state.rows, counts.T.tolist(), strict=True)):
        (stored, seen, new), selector = own, row.press_state.selector
        assert selector is not None
        tail_keys = partial(_tail_keys, cache, state.ids[number], number)
        asking = SelectingRow(number, selector, row.stacks, seen, seen - stored, new, tail_keys)
        lanes.append(state.lanes.lane_for(asking, parts))
    state.lanes.drop_idle(at_once=True)
    return Selecting.of(parts, backend, lanes, state.attention_plan, ids.shape[1])


def _seed_rows(state: CacheState) -> None:
    """Without sampling every seed is 0, as in the engine."""
    first, rows = _first_seed.get(), list(state.rows)
    for number, row in enumerate(rows):
        selector, seed = row.press_state.selector, 0 if first is None else first + number
        if selector is not None and selector.seed != seed:
            rows[number] = row.with_selector(replace(selector, seed=seed))
    if tuple(rows) != state.rows:
        state.set_rows(rows)


def _tail_keys(cache: Any, ids: Tensor, row: int, layer: int) -> Tensor:
    keys = cache.layers[layer].tail[0][row, :, : len(ids)]
    return keys[:, (ids != PADDING).to(keys.device)]


def check_selections(selecting: Selecting) -> None:
    """After the last layer. It waits for the device."""
    checks = [check for outcome in selecting.finish() for check in outcome.checks()]
    for _, _, error in CheckOutcomes(checks).errors():
        raise error
