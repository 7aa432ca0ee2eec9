"""Sweep workloads: every press at every ratio, on every context."""

import importlib.metadata
import json
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from experiments.race.job import FIRST_CALL_CHARACTERS, Job, Measures
from experiments.race.meters import measured
from experiments.race.side import Side, Tally
from experiments.race.turns import take_turn


def sweep(side: Side, job: Job) -> None:
    if side.name == "kvpress":
        _peer_sweep(side, job)
        return
    run = _stock_batch if side.name == "stock" else _command
    if job.warm_up:  # a side that batches contexts meets its shapes only in the whole
        run(side, job)
    elif run is _command:
        first = job.contexts[0][:FIRST_CALL_CHARACTERS]
        _timed_command(side, replace(job, contexts=[first], new_tokens=2))
    take_turn()
    while True:
        take_turn(run(side, job))


def _stock_batch(side: Side, job: Job) -> Measures:
    """One uncompressed batch, padded on the left."""
    [question] = job.questions
    with Tally(side) as tally, measured() as result:
        rows = [side.prompt_ids(context, question) for context in job.contexts] * job.rows
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
        side.model.generate(ids, attention_mask=mask, max_new_tokens=job.new_tokens)
    tally.check_written(len(rows), job.new_tokens)
    return result


class _Call(NamedTuple):
    """One call of kvpress's pipeline, which takes one press and one context."""

    press: Any
    context: str
    tokens: int


def _peer_sweep(side: Side, job: Job) -> None:
    """The calls share nothing, so a round may run its share of them and scale its time up."""
    calls = _peer_calls(side, job)
    if job.warm_up:
        _one_by_one(side, replace(job, new_tokens=2), calls[:: len(job.contexts)])
    take_turn()
    shares = min(job.rounds, len(calls)) if job.split_peer else 1
    for first in cycle(range(shares)):
        own = calls[first::shares]
        result = _one_by_one(side, job, own)
        result["seconds"] *= len(calls) / len(own)
        take_turn(result | {"share": len(own) / len(calls)})


def _peer_calls(side: Side, job: Job) -> list[_Call]:
    """Cell after cell, so that every share has its part of each."""
    contexts = list(zip(job.contexts, job.context_tokens, strict=True))
    calls = [_Call(None, *context) for context in contexts if job.peer_runs_baseline]
    for name in job.presses:
        if name == "rkv":
            calls += [_Call(side.like_rkv(tokens), text, tokens) for text, tokens in contexts]
        else:
            for ratio in job.ratios:
                calls += [_Call(side.press(name, compression_ratio=ratio), *x) for x in contexts]
    return calls


def _one_by_one(side: Side, job: Job, calls: list[_Call]) -> Measures:
    [question] = job.questions
    with Tally(side) as tally, measured() as result:
        for press, context, _ in calls:
            side.pipe(context, question=question, press=press, max_new_tokens=job.new_tokens)
    assert {x.tokens for x in calls} <= {tokens for _, tokens in tally.fed}, "It read other tokens."
    tally.check_written(len(calls), job.new_tokens)
    return result


def _command(side: Side, job: Job) -> Measures:
    import kvcomp  # here, as it would take the pipeline's task name from kvpress

    result, out = _timed_command(side, job)
    cells = len(job.presses) * max(len(job.ratios), 1) + 1  # with the baseline
    answers = kvcomp.load_results(out)
    stored, expected = Counter(answers["context_tokens"]), Counter(job.context_tokens * cells)
    assert stored == expected, f"Its answers by context length are {stored}, not {expected}."
    written = set(answers["generated_tokens"])
    assert written == {job.new_tokens}, f"It wrote {written} tokens, not {job.new_tokens}."
    return result | {"for a context": result["seconds"] / len(job.contexts)}


def _timed_command(side: Side, job: Job) -> tuple[Measures, Path]:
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
    words += job.overrides
    with measured() as result:
        status = main(["-m", *words])
    assert status == 0, f"The command ended with status {status}."
    return result, out
