"""Sweep events: every press at every ratio, on every context."""

import importlib.metadata
import json
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from experiments.race.job import Job
from experiments.race.meters import measured
from experiments.race.side import Side
from experiments.race.tally import Tally
from experiments.race.turns import take_turn


def sweep(side: Side, job: Job, tally: Tally) -> None:
    run = {"stock": _stock_batch, "kvpress": _cell_by_cell}.get(side.name, _command)
    if job.warm_up:
        run(side, _warm_up_job(side, job), tally)
    elif run is _command:
        first = replace(job, contexts=["A first command imports what it needs."], new_tokens=2)
        _timed_command(side, first)
    take_turn()
    while True:
        tally.clear()
        take_turn(run(side, job, tally))


def _warm_up_job(side: Side, job: Job) -> Job:
    """A side that batches contexts meets its shapes only in the whole. The others take too long."""
    if side.name in ("kvcomp", "stock"):
        return job
    return replace(job, contexts=job.contexts[:1], context_tokens=job.context_tokens[:1])


def _stock_batch(side: Side, job: Job, tally: Tally) -> dict[str, float]:
    """One uncompressed batch, padded on the left."""
    [question] = job.questions
    with measured() as result:
        rows = [side.prompt_ids(context, question) for context in job.contexts] * job.rows
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
        side.model.generate(ids, attention_mask=mask, max_new_tokens=job.new_tokens)
    tally.check_written(len(rows), job.new_tokens)
    return result


def _cell_by_cell(side: Side, job: Job, tally: Tally) -> dict[str, float]:
    [question] = job.questions
    runs = list(product(job.contexts, job.presses, job.ratios))
    with measured() as result:
        for context, name, ratio in runs:
            press = side.press(name, ratio)
            side.pipe(context, question=question, press=press, max_new_tokens=job.new_tokens)
    assert set(job.context_tokens) <= {tokens for _, tokens in tally.fed}, "It read other tokens."
    tally.check_written(len(runs), job.new_tokens)
    return result


def _command(side: Side, job: Job, tally: Tally) -> dict[str, float]:
    import kvcomp  # here, as it would take the pipeline's task name from kvpress

    result, out = _timed_command(side, job)
    cells = len(job.presses) * max(len(job.ratios), 1) + 1  # with the baseline
    stored = Counter(kvcomp.load_results(out)["context_tokens"])
    expected = Counter(job.context_tokens * cells)
    assert stored == expected, f"Its answers by context length are {stored}, not {expected}."
    assert tally.tokens_read >= sum(job.context_tokens), f"It read {tally.tokens_read} tokens."
    tally.check_written(cells * len(job.contexts), job.new_tokens)
    return result


def _timed_command(side: Side, job: Job) -> tuple[dict[str, float], Path]:
    """The measures of one `kvcomp` command, and its results folder."""
    entry, [question] = side.entry, job.questions
    main = importlib.metadata.distribution("kvcomp").entry_points["kvcomp"].load()
    # Loading the model is timed on no side. transformers replaces its module as it loads.
    vars(sys.modules["transformers"])["pipeline"] = lambda *_, **__: side.pipe

    folder = Path(tempfile.mkdtemp(dir=entry.folder))
    data, out = folder / "data.jsonl", folder / "results"
    rows = [{"context": x, "question": question, "answer": "none"} for x in job.contexts]
    data.write_text("\n".join(map(json.dumps, rows)))
    words = [
        f"press={','.join(job.presses)}",
        "benchmark=file",
        f"benchmark.path={data}",
        f"benchmark.max_new_tokens={job.new_tokens}",
        f"model.name={entry.model}",
        f"model.device={entry.device}",
        f"model.dtype={entry.dtype}",
        f"out={out}",
    ]
    if job.ratios:
        words.append(f"ratio={','.join(map(str, job.ratios))}")
    if side.name != "earlier":
        words += job.overrides
    with measured() as result:
        status = main(["-m", *words])
    assert status == 0, f"The command ended with status {status}."
    return result, out
