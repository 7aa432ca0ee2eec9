"""Operations events: how many of torch's operations a decode step takes, with a row per context.

On a GPU each is a launch, and on a CPU a pass through Python. A kernel that is called outside
torch, as ours on a CPU is, does not count.
"""

from collections.abc import Callable
from typing import Any

import torch

from experiments.race.job import Job
from experiments.race.meters import OperationCounter
from experiments.race.side import Side
from experiments.race.tally import Tally
from experiments.race.turns import take_turn

_FIRST_TOKENS, _STEPS = 3, 4


def operations(side: Side, job: Job) -> None:
    """A step's count is what more new tokens add. All of it is shared out over the layers."""
    write, rows = _writer(side, job), len(job.contexts)

    def count(new_tokens: int) -> int:
        with Tally(side) as tally, OperationCounter() as counter:
            write(new_tokens)
        tally.check_written(rows, new_tokens)
        assert tally.fed[-1] == (rows, 1), f"Its last step fed {tally.fed[-1]}, not {rows} rows."
        return counter.count

    write(_FIRST_TOKENS)
    take_turn()
    while True:
        per_step = (count(_FIRST_TOKENS + _STEPS) - count(_FIRST_TOKENS)) / _STEPS
        take_turn({"operations": per_step / side.model.config.num_hidden_layers})


def _writer(side: Side, job: Job) -> Callable[[int], Any]:
    """The contexts are equally long, so the stock model needs no mask: its cheapest case."""
    [question], rows = job.questions, len(job.contexts)
    if side.name == "stock":
        ids = torch.stack([side.prompt_ids(context, question) for context in job.contexts])
        mask = torch.ones_like(ids)
        return lambda count: side.model.generate(ids, attention_mask=mask, max_new_tokens=count)
    press = side.press_of(job)
    contexts = side.pipe.compress(job.contexts, press=press, batch_size=rows)
    return lambda count: side.pipe(
        contexts, question=question, max_new_tokens=count, batch_size=rows
    )
