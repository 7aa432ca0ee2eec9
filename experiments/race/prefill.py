"""Prefill events: reading and compressing a context, with no question."""

import torch

from experiments.race.job import FIRST_CALL_CHARACTERS, Job
from experiments.race.meters import measured
from experiments.race.side import Side
from experiments.race.tally import Tally
from experiments.race.turns import take_turn

_WARM_UP_CHUNKS = 3


def prefill(side: Side, job: Job) -> None:
    [context], [tokens] = job.contexts, job.context_tokens
    characters = FIRST_CALL_CHARACTERS
    if job.warm_up:
        share = _WARM_UP_CHUNKS * job.options.get("prefill_chunk_size", tokens) / tokens
        characters = int(share * len(context))
    _read(side, job, context[:characters])
    take_turn()
    while True:
        with Tally(side) as tally, measured() as result:
            _read(side, job, context)
        tally.check_read(tokens * job.rows)
        take_turn(result)


@torch.no_grad()
def _read(side: Side, job: Job, context: str) -> None:
    if side.name == "stock":
        ids = side.prompt_ids(context)[: job.context_tokens[0]]
        side.model.base_model(ids.expand(job.rows, -1), use_cache=True)
    else:
        contexts = [context] * job.rows
        side.pipe.compress(contexts, press=side.press_of(job), batch_size=job.rows, **job.options)
