"""Answer events: one prefill, which is not timed, and then the questions at each turn."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from experiments.race.job import Job
from experiments.race.meters import now
from experiments.race.side import Side
from experiments.race.tally import Tally
from experiments.race.turns import take_turn

_MLP_TOKENS = 8192


class _Rounds:
    """Times each forward call. That waits for the device, so no other kind of event does it."""

    def __init__(self, job: Job, tally: Tally) -> None:
        self._job, self._tally, self._warming_up = job, tally, job.warm_up
        self._starts: list[tuple[float, int]] = []  # when each call began, and its tokens

    def note_call(self, tokens: int) -> None:
        self._starts.append((now(), tokens))

    def prefill_over(self) -> None:
        self._tally.check_read(self._job.context_tokens[0])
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


def answer(side: Side, job: Job, tally: Tally) -> None:
    rounds = _Rounds(job, tally)
    if side.name == "kvpress":
        _answer_in_one_call(side, job, tally, rounds)
        return
    ask = _stock_asker(side, job) if side.name == "stock" else _our_asker(side, job)
    rounds.prefill_over()
    tally.before_call = rounds.note_call
    while True:
        ask()
        rounds.round_over()


def _answer_in_one_call(side: Side, job: Job, tally: Tally, rounds: _Rounds) -> None:
    """kvpress keeps no context between calls, so it waits for its turns in mid-call."""
    numbers = itertools.count()

    def before_call(tokens: int) -> None:
        is_question = 1 < tokens < job.context_tokens[0]
        if is_question:
            if (number := next(numbers)) == 0:
                rounds.prefill_over()
            elif number % len(job.questions) == 0:
                rounds.round_over()
        rounds.note_call(tokens)

    tally.before_call = before_call
    questions = job.questions * (job.warm_up + job.rounds + 1)  # a round ends as the next begins
    press = side.press(job.presses[0], job.ratios[0])
    side.pipe(job.contexts[0], questions=questions, press=press, max_new_tokens=job.new_tokens)


def _our_asker(side: Side, job: Job) -> Callable[[], Any]:
    press = side.press(job.presses[0], job.ratios[0])
    context = side.pipe.compress(job.contexts[0], press=press, **job.options)
    options = {"max_new_tokens": job.new_tokens, **job.options}
    return lambda: side.pipe(context, questions=job.questions, **options)


@torch.no_grad()
def _stock_asker(side: Side, job: Job) -> Callable[[], Any]:
    [context], [tokens] = job.contexts, job.context_tokens
    with _mlps_in_pieces(side.model):
        output = side.model.base_model(side.prompt_ids(context)[None, :tokens], use_cache=True)
    [(keyword, cache)] = [x for x in output.items() if isinstance(x[1], transformers.Cache)]
    prompts = [side.prompt_ids(context, question)[None] for question in job.questions]

    def ask() -> None:
        for ids in prompts:
            side.model.generate(ids, **{keyword: cache}, max_new_tokens=job.new_tokens)
            cache.crop(tokens - cache.get_seq_length())

    return ask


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
