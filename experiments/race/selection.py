"""The workloads of a selector: the time, memory and operations of its attention, against dense.

The contexts are compressed once with no press, and then asked with the selector and without it.
"""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from experiments.race.job import NO_PRESS, Job, Measures
from experiments.race.meters import OperationCounter, now
from experiments.race.side import Side, Tally
from experiments.race.turns import take_turn


def attention(side: Side, job: Job) -> None:
    """All that the model's attention function does in a step, the choice of entries included."""
    contexts, presses = side.pipe.compress(job.contexts), {"": side.press_of(job), NO_PRESS: None}
    for name, options in job.variants.items():
        presses[name] = side.press_of(replace(job, press_options=job.press_options | options))
    sizes = {
        name: {"allocated": _counted(side, job, contexts, x)[1]} for name, x in presses.items()
    }
    take_turn()
    while True:
        found = {name: _timed(side, job, contexts, x) | sizes[name] for name, x in presses.items()}
        take_turn(found.pop(""), found)


def operations(side: Side, job: Job) -> None:
    """The operations that selection adds to a layer, for all the rows and for one."""
    contexts, press = side.pipe.compress(job.contexts), side.press_of(job)

    def added(own: list[Any]) -> Measures:
        selected, dense = (_counted(side, job, own, x)[0] for x in (press, None))
        return {"added operations": selected - dense}

    take_turn()
    while True:
        take_turn(added(contexts), {"1 row": added(contexts[:1])})


def _ask(side: Side, job: Job, contexts: list[Any], press: Any, new_tokens: int) -> Tally:
    [question], rows = job.questions, len(contexts)
    with Tally(side) as tally:
        side.pipe(
            contexts, question=question, press=press, max_new_tokens=new_tokens, batch_size=rows
        )
    tally.check_written(rows, new_tokens)
    assert tally.fed[-1] == (rows, 1), f"Its last step fed {tally.fed[-1]}, not {rows} rows."
    return tally


def _timed(side: Side, job: Job, contexts: list[Any], press: Any) -> Measures:
    """Medians over the steps that feed one token for every context."""
    calls: list[tuple[float, float]] = []

    @contextmanager
    def timing() -> Iterator[None]:
        start = now()
        yield
        calls.append((start, now()))

    with _around_attention(timing):
        fed = _ask(side, job, contexts, press, job.new_tokens).fed
    layers = side.model.config.num_hidden_layers
    by_step = [calls[at : at + layers] for at in range(0, len(calls), layers)]
    steps = [x for x, shape in zip(by_step, fed, strict=True) if shape == (len(contexts), 1)]
    return {
        "attention": statistics.median(sum(end - start for start, end in x) for x in steps),
        "step": statistics.median(b[0][0] - a[0][0] for a, b in itertools.pairwise(steps)),
    }


def _counted(side: Side, job: Job, contexts: list[Any], press: Any) -> tuple[int, int]:
    """The operations and the new bytes of the last layer's attention, in a step of all rows."""
    counters: list[OperationCounter] = []

    def counting() -> OperationCounter:
        counters.append(OperationCounter())
        return counters[-1]

    with _around_attention(counting):
        _ask(side, job, contexts, press, new_tokens=3)
    return counters[-1].count, counters[-1].allocated


@contextmanager
def _around_attention(block: Any) -> Iterator[None]:
    """Run each call of a layer's attention function inside `with block():`."""
    look_up = ALL_ATTENTION_FUNCTIONS.get_interface

    def interface(*names: Any) -> Any:
        def attend(*arguments: Any, **options: Any) -> Any:
            with block():
                return look_up(*names)(*arguments, **options)

        return attend

    with mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", interface):
        yield
