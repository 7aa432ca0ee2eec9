"""The workloads that call the pipeline: answers, a batch, a prefill, and a step's operations."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from experiments.race.job import FIRST_CALL_CHARACTERS, NO_PRESS, Job, Measures
from experiments.race.meters import OperationCounter, measured, now
from experiments.race.side import Side, Tally
from experiments.race.turns import take_turn

_MLP_TOKENS = 8192
_WARM_UP_CHUNKS = 3
_FIRST_TOKENS, _STEPS = 3, 4  # of the answers whose operations are counted
_ONLY_TO_COMPRESS = ("bits", "prefill_chunk_size")
_ONLY_TO_ASK = ("cuda_graphs",)


def answer(side: Side, job: Job) -> None:
    """One prefill, which is not timed, and then the questions in each round."""
    {"kvpress": _peer_answers, "stock": _stock_answers}.get(side.name, _our_answers)(side, job)


def batch(side: Side, job: Job) -> None:
    """Many contexts in one call, timed with their prefills: with the press, and then with none."""

    def run(job: Job, press: Any) -> Measures:
        [question], rows = job.questions, len(job.contexts)
        is_counted = side.entry.device == "cpu"  # on a GPU, the hooks would turn CUDA graphs off
        with Tally(side) if is_counted else nullcontext() as tally:
            start = now()
            side.pipe(job.contexts, question=question, press=press, max_new_tokens=job.new_tokens)
            seconds = now() - start
        if tally is not None:
            tally.check_written(rows, job.new_tokens)
        return {"seconds": seconds}

    first = job if job.warm_up else replace(job, contexts=job.contexts[:2], new_tokens=3)
    press = side.press_of(job)
    run(first, press)
    run(first, None)
    take_turn()
    while True:
        take_turn(run(job, press), {NO_PRESS: run(job, None)})


def _our_answers(side: Side, job: Job) -> None:
    ask = _our_asker(side, job, job.options)
    variants = {name: _our_asker(side, job, job.options | x) for name, x in job.variants.items()}
    take_turn()
    while True:
        take_turn(ask(), {name: ask_variant() for name, ask_variant in variants.items()})


def _our_asker(side: Side, job: Job, options: dict[str, Any]) -> Callable[[], Measures]:
    """Compress the context and warm up. What is returned runs a round."""
    to_compress = {name: x for name, x in options.items() if name not in _ONLY_TO_ASK}
    to_ask = {name: x for name, x in options.items() if name not in _ONLY_TO_COMPRESS}
    compress = partial(side.pipe.compress, **{"press": side.press_of(job)} | to_compress)
    with Tally(side) as tally:
        context = compress(job.contexts[0])
    tally.check_read(job.context_tokens[0])
    ask = _ask_one if len(job.questions) == 1 else _ask_many
    if job.warm_up:
        ask(side, job, context, **to_ask)
    else:
        short = compress(job.contexts[0][:FIRST_CALL_CHARACTERS])
        ask(side, replace(job, new_tokens=2), short, **to_ask)
    return partial(ask, side, job, context, **to_ask)


def _ask_one(side: Side, job: Job, context: Any, **options: Any) -> Measures:
    """A step is the time from one token to the next, as a replayed CUDA graph calls no hook."""
    clock, start = _TokenClock(), now()
    side.pipe(
        context, questions=job.questions, max_new_tokens=job.new_tokens, streamer=clock, **options
    )
    seconds, written = now() - start, len(clock.arrivals)
    assert written == job.new_tokens, f"It wrote {written} tokens, not {job.new_tokens}."
    steps = [later - earlier for earlier, later in itertools.pairwise(clock.arrivals)]
    return {"seconds": seconds, "step": statistics.median(steps)}


def _ask_many(side: Side, job: Job, context: Any, **options: Any) -> Measures:
    with Tally(side) as tally:
        start = now()
        side.pipe(context, questions=job.questions, max_new_tokens=job.new_tokens, **options)
        seconds = now() - start
    tally.check_written(len(job.questions), job.new_tokens)
    return {"seconds": seconds}


class _TokenClock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.arrivals: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.numel():  # the prompt comes first, and is empty
            self.arrivals.append(now())

    def end(self) -> None:
        pass


class _HookedRounds:
    """For kvpress and the stock model: a step is the time from one forward call to the next."""

    def __init__(self, job: Job, tally: Tally) -> None:
        self._job, self._tally, self._warming_up = job, tally, job.warm_up
        self._starts: list[tuple[float, int]] = []  # when each call began, and its tokens

    def note_call(self, tokens: int) -> None:
        self._starts.append((now(), tokens))

    def prefill_over(self, tokens: int) -> None:
        self._tally.check_read(tokens)
        self._clear()
        if not self._warming_up:
            take_turn()

    def round_over(self) -> None:
        seconds = now() - self._starts[0][0]
        steps = [b[0] - a[0] for a, b in itertools.pairwise(self._starts) if a[1] == b[1] == 1]
        self._tally.check_written(len(self._job.questions), self._job.new_tokens)
        self._clear()
        result = {"seconds": seconds, "step": statistics.median(steps)}
        take_turn(None if self._warming_up else result)
        self._warming_up = False

    def _clear(self) -> None:
        self._starts.clear()
        self._tally.clear()


def _peer_answers(side: Side, job: Job) -> None:
    """kvpress keeps no context between calls, so it waits for its turns in mid-call."""
    numbers, tally = itertools.count(), Tally(side)
    rounds = _HookedRounds(job, tally)

    def before_call(tokens: int) -> None:
        is_question = 1 < tokens < job.context_tokens[0]
        if is_question:
            if (number := next(numbers)) == 0:
                rounds.prefill_over(job.context_tokens[0])
            elif number % len(job.questions) == 0:
                rounds.round_over()
        rounds.note_call(tokens)

    tally.before_call = before_call
    questions = job.questions * (job.warm_up + job.rounds + 1)  # a round ends as the next begins
    press = side.press_of(job)
    with tally:
        side.pipe(job.contexts[0], questions=questions, press=press, max_new_tokens=job.new_tokens)


@torch.no_grad()
def _stock_answers(side: Side, job: Job) -> None:
    """Without the context, its cache holds only the first token of the chat template."""
    [context], [tokens] = job.contexts, job.context_tokens
    if not job.stock_reads_context:
        context, tokens = "", 1
    prompts = [side.prompt_ids(context, question)[None] for question in job.questions]
    with Tally(side) as tally:
        rounds = _HookedRounds(job, tally)
        with _mlps_in_pieces(side.model):
            output = side.model.base_model(prompts[0][:, :tokens], use_cache=True)
        [(keyword, cache)] = [x for x in output.items() if isinstance(x[1], transformers.Cache)]
        del output  # the hidden states of all tokens
        rounds.prefill_over(tokens)
        tally.before_call = rounds.note_call
        while True:
            for ids in prompts:
                side.model.generate(ids, **{keyword: cache}, max_new_tokens=job.new_tokens)
                cache.crop(tokens - cache.get_seq_length())
            rounds.round_over()


@contextmanager
def _mlps_in_pieces(model: Any) -> Iterator[None]:
    """On 128k tokens an 8B model's MLP needs 11 GB, which the other sides do not leave it."""

    def in_pieces(forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        return torch.cat([forward(piece) for piece in hidden.split(_MLP_TOKENS, dim=1)], dim=1)

    mlps = [layer.mlp for layer in model.base_model.layers]
    for mlp in mlps:
        mlp.forward = partial(in_pieces, mlp.forward)
    try:
        yield
    finally:
        for mlp in mlps:
            del mlp.forward


def prefill(side: Side, job: Job) -> None:
    """Read and compress a context, with no question."""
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


def operations(side: Side, job: Job) -> None:
    """How many of torch's operations a decode step takes in each layer, with a row per context.

    On a GPU each is a launch, and on a CPU a pass through Python. A kernel that is called outside
    torch, as ours on a CPU is, does not count. A step's count is what more new tokens add.
    """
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
