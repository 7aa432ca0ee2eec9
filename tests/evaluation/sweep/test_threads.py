"""The engine goes on while other threads tokenise and wait for the disk, and no row changes."""

import errno
import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from tokenizers import Tokenizer

import kvcomp
from kvcomp.evaluation.results import store
from kvcomp.evaluation.sweep import prompts
from kvcomp.evaluation.sweep.job_store import JobStore
from kvcomp.evaluation.sweep.prompts import SamplePrompts
from tests.evaluation.command import samples
from tests.support.tiny import SPECIAL, tiny_tokenizer
from tests.tuned.adapters import tuned_model

PATIENCE = 20  # seconds, which only a failing test waits for
CONTEXTS = 12
SWEEP = ["press=knorm", "batch_size=2"]


@pytest.fixture
def command(command):
    command.use(samples(contexts=CONTEXTS, questions=1, length=20, max_new_tokens=2))
    return command


@pytest.fixture
def before(monkeypatch):
    """Has a function called with a method's arguments, before each call of that method."""

    def patch(owner, name, function):
        real = getattr(owner, name)

        def patched(*arguments, **options):
            function(*arguments, **options)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, patched)

    return patch


class Stall:
    """Holds up the thread that calls `hold`, until the engine has given six more answers."""

    def __init__(self, before):
        self._began, self._released = threading.Event(), threading.Event()
        self.answers, self.engine_went_on = 0, False
        before(JobStore, "add", self._on_answer)

    def hold(self):
        if not self._began.is_set():
            self._began.set()
            self.engine_went_on = self._released.wait(PATIENCE)

    def _on_answer(self, *_):
        if self.answers == 0:
            assert self._began.wait(PATIENCE), "It had not begun when the first answer came."
        self.answers += 1
        if self.answers > 6:
            self._released.set()


def test_the_engine_goes_on_while_a_context_is_tokenised(command, before):
    stall, last = Stall(before), command.samples[-1]["id"]
    before(SamplePrompts, "tokenize", lambda _, sample: sample.id == last and stall.hold())
    assert len(command(*SWEEP)) == 2 * CONTEXTS
    assert stall.engine_went_on


def test_the_engine_goes_on_while_the_disk_is_slow_and_no_row_waits(command, before, monkeypatch):
    monkeypatch.setattr(store, "_SYNC_SECONDS", -1)
    stall, in_file = Stall(before), []
    before(os, "fsync", lambda _: stall.hold())
    before(JobStore, "add", lambda *_: in_file.append(len(command.records("row"))))
    command(*SWEEP)
    assert stall.engine_went_on
    assert in_file == list(range(2 * CONTEXTS))


def test_an_error_of_the_disk_stops_the_job(command, before, monkeypatch):
    errors = [OSError(errno.ENOSPC, "No space left on device")]

    def fail_once(_):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(store, "_SYNC_SECONDS", -1)
    before(os, "fsync", fail_once)
    assert command.run(*SWEEP) == 1
    assert "No space left on device" in command.stderr


def test_only_a_few_contexts_are_tokenised_ahead(command, before, monkeypatch):
    monkeypatch.setattr(prompts, "_CONTEXTS_AHEAD", 2)
    monkeypatch.setattr(prompts, "ThreadPoolExecutor", type("Pool", (ThreadPoolExecutor,), {}))
    submitted, at_each_answer = [], []
    before(prompts.ThreadPoolExecutor, "submit", lambda *_: submitted.append(None))
    before(JobStore, "add", lambda *_: at_each_answer.append(len(submitted)))
    command(*SWEEP)
    assert 2 < at_each_answer[0] < CONTEXTS == at_each_answer[-1]


def test_no_tokenizer_serves_two_threads(command, before):
    """KVzip encodes its own prompt, and a special token in a context switches an option."""
    command.use(samples(contexts=3, questions=1, max_new_tokens=2))
    command.use([x | {"context": SPECIAL[0] + x["context"]} for x in command.samples])
    users = defaultdict(set)

    def note(tokenizer, *_, **__):
        users[id(tokenizer.backend_tokenizer)].add(threading.current_thread())

    before(type(tiny_tokenizer()), "_encode_plus", note)
    command("press=kvzip")
    assert len(set.union(*users.values())) == 2
    assert all(len(threads) == 1 for threads in users.values())


def test_a_tokenizer_that_cannot_be_copied_gives_the_same_rows_and_says_so(command, monkeypatch):
    turns = [("Who?", "Ann."), ("Why?", "Rain."), ("Why?", "Rain.")]
    rows = samples(contexts=2, questions=4, max_new_tokens=3)
    command.use([x | {"history": turns[: 3 - i % 4]} for i, x in enumerate(rows)])
    ahead = command("press=kvzip", out="ahead")
    assert "cannot be copied" not in command.stderr

    def refuse(*_):
        raise TypeError("Custom PreTokenizer cannot be serialized")

    real = prompts._for_another_thread

    def without_copies(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Tokenizer, "__deepcopy__", refuse, raising=False)
            return real(*arguments)

    monkeypatch.setattr(prompts, "_for_another_thread", without_copies)
    assert_frame_equal(command("press=kvzip"), ahead)
    assert "cannot be copied. Custom PreTokenizer" in command.stderr


def test_an_error_in_tokenising_names_its_cause(command, before):
    def fail_on(sample_id, sample):
        if sample.id == sample_id:
            raise ValueError(f"no tokens for {sample_id}")

    before(SamplePrompts, "tokenize", lambda _, sample: fail_on("1-0", sample))
    before(SamplePrompts, "__init__", lambda *arguments: fail_on("4-0", arguments[4]))
    assert command.run(*SWEEP) == 1
    errors = [(x["sample_id"], x["message"]) for x in command.records("error")]
    assert errors == [("1-0", "ValueError: no tokens for 1-0")] * 2
    assert "A job stopped. " in command.stderr and "no tokens for 4-0" in command.stderr
    assert {x["sample_id"] for x in command.records("row")} == {"0-0", "2-0", "3-0"}


@pytest.mark.slow
def test_ctrl_c_stops_the_tokenising_and_the_sweep_resumes(command, before):
    undisturbed, answers, held = command(*SWEEP, out="undisturbed"), [], []

    def interrupt_the_fourth(*_):
        answers.append(None)
        if len(answers) == 4:
            held.append(KeyboardInterrupt())  # with its frames, as a notebook holds it
            raise held[0]

    before(JobStore, "add", interrupt_the_fourth)
    assert command.run(*SWEEP) == 130
    assert not [x for x in threading.enumerate() if x.name.startswith("kvcomp-tokenise")]
    assert len(command.records("row")) == 3
    assert_frame_equal(command(*SWEEP), undisturbed)
    assert len(command.records("row")) == 2 * CONTEXTS


def test_a_users_metric_and_a_models_virtual_tokens_stay_on_the_callers_thread(command, before):
    model, threads = tuned_model("PROMPT_TUNING"), defaultdict(set)

    def metric(prediction, references):
        threads["metric"].add(threading.get_ident())
        return 1

    before(type(model), "get_prompt", lambda *_, **__: threads["model"].add(threading.get_ident()))
    data = pd.DataFrame({"context": ["Ann.", "Bob."], "question": "Who?", "answer": "a"})
    objects = {"model": model, "tokenizer": tiny_tokenizer(), "data": data, "metric": metric}
    kvcomp.run_sweep("press=none", "benchmark.max_new_tokens=2", out="out", **objects)
    assert threads == dict.fromkeys(["metric", "model"], frozenset([threading.get_ident()]))
