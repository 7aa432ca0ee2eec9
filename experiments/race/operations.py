"""Operations events: how many of torch's operations a decode step takes, with a row per context.

On a GPU each is a launch, and on a CPU a pass through Python. A kernel that is called outside
torch, as ours on a CPU is, does not count.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from experiments.race.job import Job
from experiments.race.side import Side
from experiments.race.tally import Tally
from experiments.race.turns import take_turn

_FIRST_TOKENS, _STEPS = 3, 4


class OperationCounter(TorchDispatchMode):
    """Counts the operations that compute or copy, and not those that give a view of their input."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, `linear` and its like arrive whole. Elsewhere their parts do.
        with self:
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            made = _storages(result)
            is_view = made and made <= _storages((args, kwargs)) and not func._schema.is_mutable
            self.count += not is_view
        return result


def _storages(values: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in tree_leaves(values) if isinstance(x, torch.Tensor)}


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
    press = side.press(job.presses[0], job.ratios[0])
    contexts = side.pipe.compress(job.contexts, press=press, batch_size=rows)
    return lambda count: side.pipe(
        contexts, question=question, max_new_tokens=count, batch_size=rows
    )
