"""Host workloads: the time that a GPU would wait for Python, measured without one.

The model is so thin that arithmetic is nearly free, so what remains is the host's work. It runs on
one thread, and the clock is the process's own, which stands still while other processes run.
"""

import itertools
import statistics
from collections.abc import Callable
from time import process_time
from typing import Any, NamedTuple

import torch

from experiments.race.job import Job
from experiments.race.side import Side, Tally
from experiments.race.turns import take_turn


def added_to_context(side: Side, job: Job) -> None:
    """What a press adds to each of the contexts that are compressed together."""

    def seconds(press: Any) -> float:
        start = process_time()
        contexts = side.pipe.compress(job.contexts, press=press)
        taken = process_time() - start
        if press is not None:
            assert all(x.kept_fraction < 1 for x in contexts), "The press evicted nothing."
        return taken

    press, count = side.press_of(job), len(job.contexts)
    _rounds("added to a context", lambda: (seconds(press) - seconds(None)) / count)


def added_to_step(side: Side, job: Job) -> None:
    """What a press that evicts at every step adds to one, for all its rows together."""

    def stepper(press: Any) -> Callable[[], float]:
        contexts = side.pipe.compress(job.contexts, press=press)
        return lambda: statistics.median(x.whole for x in _steps(side, job, contexts))

    evicting, plain = stepper(side.press_of(job)), stepper(None)
    _rounds("added to a step", lambda: evicting() - plain())


def outside_model(side: Side, job: Job) -> None:
    """The time from a step's logits to the next step's embeddings, without a press."""
    contexts = side.pipe.compress(job.contexts)
    _rounds(
        "outside the model",
        lambda: statistics.median(x.after_logits for x in _steps(side, job, contexts)),
    )


def _rounds(name: str, measure: Callable[[], float]) -> None:
    torch.set_num_threads(1)
    measure()
    take_turn()
    while True:
        take_turn({name: measure()})


class _Step(NamedTuple):
    whole: float  # seconds
    after_logits: float


def _steps(side: Side, job: Job, contexts: list[Any]) -> list[_Step]:
    """Those that feed one token for every context, as the step after them does."""
    [question], rows = job.questions, len(contexts)
    starts: list[float] = []
    logits_at: dict[int, float] = {}  # by the number of the call

    def note_logits(*_: Any) -> None:
        logits_at[len(starts) - 1] = process_time()

    with Tally(side) as tally, side.model.lm_head.register_forward_hook(note_logits):
        tally.before_call = lambda _: starts.append(process_time())
        side.pipe(contexts, question=question, max_new_tokens=job.new_tokens, batch_size=rows)
    tally.check_written(rows, job.new_tokens)
    is_full = [height * width == rows for height, width in tally.fed]
    steps = [
        _Step(following - start, following - logits_at[number])
        for number, (start, following) in enumerate(itertools.pairwise(starts))
        if is_full[number] and is_full[number + 1]
    ]
    assert steps, f"No two steps in a row fed all {rows} rows: it fed {tally.fed}."
    return steps
