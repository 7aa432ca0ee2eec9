"""Calls from several threads share one batch, and each gets what it would get alone."""

import gc
import threading
import time
import weakref
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from functools import partial

import pytest
import torch

import kvcomp
from kvcomp import keys
from kvcomp.engine import memory, shared_batch
from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Request
from kvcomp.engine.runtime import FairLock, lock_of
from kvcomp.model.parts import ModelParts
from presses import KeyDiffPress
from tests.support.engine import Bench, FragileLater, shapes_fed
from tests.support.tiny import tiny_model

PATIENCE = 30  # seconds, after which a test takes a thread to be stuck
ENDLESS = {"eos_token_id": 999}


@pytest.fixture
def model():
    return tiny_model(attention="sdpa", num_hidden_layers=1)


@pytest.fixture
def bench(model):
    return Bench(model)


def in_thread(work):
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def waiting_calls():
    """Those that drive a batch, or have read ahead and sleep."""
    with shared_batch._JOINING:
        return sum(
            x is batch._driver or (batch._driver is not None and not batch.wants_requests(x))
            for batch in shared_batch._BATCHES
            for x in batch._present.copy()
        )


def together(monkeypatch, *calls):
    """The calls' futures, once all are done. No step is run until all have joined."""
    step, futures, joined = shared_batch.Scheduler.step, [], threading.Event()

    def step_later(*arguments):
        assert joined.wait(PATIENCE)
        step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shared_batch.Scheduler, "step", step_later)
        for number, call in enumerate(calls, 1):
            futures.append(in_thread(call))
            wait_until(lambda number=number: waiting_calls() == number)
        joined.set()
        wait_until(lambda: all(x.done() for x in futures))
    return futures


def at_call(model, number, action):
    fed = shapes_fed(model)
    model.model.norm.register_forward_hook(lambda *_: action() if len(fed) == number else None)
    return fed


def request(bench, text, length, press=None, **options):
    [plan] = bench.plans(text, [press])
    return Request(plan, bench.question("?"), bench.decoding(length, **ENDLESS), **options)


def asking(bench, *requests, max_rows=None):
    return lambda: [x.ids for _, x in bench.engine.generate_shared(requests, max_rows)]


def alone(bench, text, length):
    return [bench.run([request(bench, text, length)])[0].ids]


class Streamer:
    def __init__(self, on_put=lambda: None):
        self.seen, self._on_put = [], on_put

    def put(self, tokens):
        self._on_put()
        self.seen += tokens.flatten().tolist()

    def end(self):
        self.seen.append("end")


def test_every_kind_of_call_shares_the_steps(pipe, monkeypatch):
    short = {"max_new_tokens": 8, **ENDLESS}
    chat = pipe.chat("The gate is red.", press=KeyDiffPress(budget=9), recompress=True, **short)
    calls = [
        lambda: pipe("One text.", question="Who?", press=KeyDiffPress(0.5), **short),
        lambda: pipe(["Two", "and three"], questions=["Why?", "How?"], **short),
        lambda: str(chat.fork().ask("Which?")),
        lambda: round(pipe.log_likelihood("Four", ["five"])[0], 3),
        lambda: pipe.compress("Six", press=KeyDiffPress(0.5)).cache_bytes,
    ]
    fed = shapes_fed(pipe.model)
    expected = [call() for call in calls]
    assert len(fed) >= 3 * 9
    fed.clear()
    assert [x.result() for x in together(monkeypatch, *calls)] == expected
    assert len(fed) <= 8 + 3, "the steps of one answer, and a few prefills"
    assert all(x._runtime.parts.root is not pipe.model for x in shared_batch._BATCHES)


def test_a_call_joins_a_running_batch_after_one_step(pipe, monkeypatch):
    options, late, waits = {"max_new_tokens": 2, **ENDLESS}, [], []
    call = partial(pipe, "Late", **options)
    expected, lock = call(), lock_of(ModelParts.of(pipe.model))
    enter, step = FairLock.__enter__, shared_batch.Scheduler.step

    def noting_waits(self):
        is_new = not self.is_mine and threading.current_thread() is not threading.main_thread()
        enter(self)
        waits.extend([len(fed)] * is_new)

    def step_once_joined(*arguments):  # however slow the machine is
        wait_until(lambda: not waits or late[0].done() or waiting_calls() == 2)
        step(*arguments)

    def arrive():
        late.append(in_thread(call))
        wait_until(lambda: lock.is_wanted)

    monkeypatch.setattr(FairLock, "__enter__", noting_waits)
    monkeypatch.setattr(shared_batch.Scheduler, "step", step_once_joined)
    fed = at_call(pipe.model, 3, arrive)
    pipe("Early", max_new_tokens=12, **ENDLESS)
    assert late[0].result(PATIENCE) == expected and waits == [3]
    assert len(fed) == 12 + 2, "one call's steps, and a prefill for each"


class Fragile(kvcomp.Press):
    def compress(self, layer):
        raise KeyError("fragile")


def test_a_failure_is_raised_only_in_its_own_call(bench, model, monkeypatch, fallbacks):
    def refuse_long_calls(_, args):
        if args[0].shape[:2].numel() > 300:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    expected = [alone(bench, text, 6) for text in ("First", "Last")]
    model.model.layers[0].register_forward_pre_hook(refuse_long_calls)
    [spoiled] = bench.compress("Text", [None])
    spoiled.stack.layers[0][0].values.fill_(torch.nan)
    failing = [
        (KeyError, request(bench, "a", 6, Fragile())),
        (KeyError, request(bench, "b", 6, FragileLater())),
        (ValueError, replace(request(bench, "c", 6), context=spoiled)),
        (ZeroDivisionError, request(bench, "d", 6, streamer=Streamer(lambda: 1 / 0))),
        (torch.OutOfMemoryError, request(bench, "e" * 400, 6)),
    ]
    requests = [request(bench, "First", 6), *(x for _, x in failing), request(bench, "Last", 6)]
    first, *failed, last = together(monkeypatch, *(asking(bench, x) for x in requests))
    assert [type(x.exception()) for x in failed] == [kind for kind, _ in failing]
    assert [first.result(), last.result()] == expected


def test_ctrl_c_in_the_driving_thread_leaves_the_others_right(bench, model, monkeypatch, fallbacks):
    expected, streamers = alone(bench, "Text", 6), [Streamer(), Streamer()]
    postprocess, errors = shared_batch.Scheduler._postprocess, iter([False, False, True])

    def interrupt(*arguments):  # when the rows have advanced, and their tokens are not read yet
        if next(errors, False):
            raise KeyboardInterrupt
        postprocess(*arguments)

    monkeypatch.setattr(shared_batch.Scheduler, "_postprocess", interrupt)
    calls = [asking(bench, request(bench, "Text", 6, streamer=x)) for x in streamers]
    ended = zip(together(monkeypatch, *calls), streamers, strict=True)
    (driver, _), (other, streamer) = sorted(ended, key=lambda x: x[0].exception() is None)
    assert isinstance(driver.exception(), KeyboardInterrupt) and other.result() == expected
    assert streamer.seen == [*expected[0], "end"] and "interrupted" in fallbacks[0]


@pytest.mark.parametrize("is_running", [True, False])
def test_a_cancelled_call_frees_its_contexts_and_harms_no_other(
    bench, model, monkeypatch, is_running
):
    expected, cancel, streamer = alone(bench, "Other", 6), threading.Event(), Streamer()
    rows = 2 if is_running else 1
    plans, alive = weakref.WeakSet(), []

    def doomed():
        requests = [request(bench, "Doomed", 50, cancel=cancel, streamer=streamer)]
        plans.add(requests[0].context)
        return list(bench.engine.generate_shared((requests.pop() for _ in range(1)), rows))

    at_call(model, 3, cancel.set)
    at_call(model, 4, lambda: alive.append(len(plans)))
    gc.disable()
    try:
        other, cancelled = together(
            monkeypatch, asking(bench, request(bench, "Other", 6), max_rows=rows), doomed
        )
    finally:
        gc.enable()
    assert isinstance(cancelled.exception(), CancelledError) and other.result() == expected
    assert alive == [0] and streamer.seen[2 * is_running :] == ["end"]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_the_pipeline_stops_soon_after_cancel_is_set(pipe, options):
    cancel = threading.Event()
    fed = at_call(pipe.model, 3, cancel.set)
    with pytest.raises(CancelledError):
        pipe("Text", cancel=cancel, **ENDLESS, **options)
    for call in (
        pipe,
        pipe.compress,
        lambda x, cancel: pipe.log_likelihood(x, ["a"], cancel=cancel),
    ):
        with pytest.raises(CancelledError):
            call("Text", cancel=cancel)
    assert len(fed) == 3
    with pytest.raises(TypeError, match=r"threading\.Event"):
        pipe("Text", cancel=True)


def test_a_chat_that_is_cancelled_as_it_stores_its_turn_stays_as_it_was(pipe):
    chat, cancel = pipe.chat("Text", max_new_tokens=2, **ENDLESS), threading.Event()
    before, streamer = chat.context, Streamer()
    streamer.end = cancel.set
    with pytest.raises(CancelledError):
        chat.ask("Who?", cancel=cancel, streamer=streamer)
    assert chat.context is before and len(streamer.seen) == 2


@pytest.mark.slow
def test_a_stream_is_read_in_its_own_thread_and_keeps_its_cap(bench, model, monkeypatch):
    expected, readers, rows = [alone(bench, x, 8)[0] for x in "abcde"], set(), []

    def lazily():
        stream = (readers.add(threading.get_ident()) or request(bench, x, 8) for x in "abcde")
        return [x.ids for _, x in bench.engine.generate_shared(stream, 2)], {threading.get_ident()}

    model.lm_head.register_forward_hook(lambda _, x, __: rows.append(x[0].shape[:2].numel()))
    _, lazy = together(monkeypatch, asking(bench, request(bench, "Driver", 12)), lazily)
    assert lazy.result() == (expected, readers) and max(rows) == 1 + 2


def test_a_call_between_two_answers_leaves_the_others_rows_alone(bench, model):
    """The model may be another one meanwhile."""
    expected = alone(bench, "Long", 6)
    answers = bench.engine.generate_shared([request(bench, "Long", 6), request(bench, "a", 1)])
    next(answers)
    with model.model.norm.register_forward_hook(lambda _, __, output: -output):
        assert in_thread(asking(bench, request(bench, "Long", 6))).result(PATIENCE) != expected
    with torch.autocast("cpu", torch.bfloat16):  # the call goes on as it began
        assert [x.ids for _, x in answers] == expected


@pytest.mark.slow
def test_a_streamer_may_call_the_engine(bench, monkeypatch):
    expected, inner = alone(bench, "Inner", 2), []
    streamer = Streamer(lambda: inner.append(asking(bench, request(bench, "Inner", 2))()))
    requests = request(bench, "Driver", 2), request(bench, "Outer", 1, streamer=streamer)
    assert all(x.result() for x in together(monkeypatch, *(asking(bench, x) for x in requests)))
    assert inner == [expected] * 2


def test_autocast_in_one_thread_changes_no_other(pipe, monkeypatch):
    def size():
        return pipe.compress("Some text.").cache_bytes

    halved = torch.autocast("cpu", torch.bfloat16)(size)
    expected = [halved(), size()]
    assert [x.result() for x in together(monkeypatch, halved, size)] == expected
    assert expected[0] < expected[1]


def test_each_context_has_its_own_calls_identity_which_is_not_read(model, monkeypatch):
    monkeypatch.setattr(keys, "of_model", None)
    benches = [Bench(model), Bench(model)]
    calls = [
        lambda x=x: next(x.engine.generate_shared([request(x, "Text", 1)]))[1].context.model
        for x in benches
    ]
    for bench, future in zip(benches, together(monkeypatch, *calls), strict=True):
        assert future.result() is bench.engine.runtime.model_identity


@pytest.mark.slow
def test_a_long_conversation_frees_its_turns_and_holds_nobody_up(bench, model, monkeypatch):
    press, turn, plans = KeyDiffPress(budget=8), bench.prompt("More"), weakref.WeakSet()
    [expected] = bench.compress("Start", [press])
    [plan] = bench.plans("Start", [press])
    for _ in range(12):
        expected = bench.engine.extend(expected, turn, press, recompress=True)
        plans.add(plan := PlannedContext(turn, press, past=plan, recompress=True))
    held, other = [], Streamer(lambda: held.append(len(plans)))
    calls = asking(bench, Request(plan)), asking(bench, request(bench, "Other", 3, streamer=other))
    together(monkeypatch, *calls)
    assert held[-1] < held[0] and held[-1] > 6 and len(plans) == 1
    [[ours], [theirs]] = (x.stack.layers[0] for x in (plan.outcome, expected))
    assert torch.equal(ours.positions, theirs.positions)


@pytest.mark.parametrize("room", [1, 2])
def test_only_conversations_that_fit_together_are_read_together(bench, model, monkeypatch, room):
    def conversation():
        [plan] = bench.plans("Start", [None])
        for _ in range(2):
            plan = PlannedContext(bench.prompt("More"), past=plan)
        return Request(plan)

    size = conversation().context.length * memory.bytes_per_token(ModelParts.of(model))
    monkeypatch.setattr(memory.MemoryPlan, "fits", lambda _, held, *more: held <= room * size)
    monkeypatch.setattr(memory.MemoryPlan, "renew", lambda *_: None)
    asked, begun = [conversation() for _ in range(4)], []

    def note(*_):
        pasts = [x.context.past for x in asked if x.context.outcome is None]
        begun.append(sum(bool(x.outcome or x.past.outcome) for x in pasts))

    model.model.norm.register_forward_hook(note)
    futures = together(monkeypatch, *(asking(bench, x) for x in asked))
    assert [x.result() for x in futures] == [[[]]] * 4
    assert max(begun) == room


def test_the_calls_of_one_engine_share_its_cap(bench, model, monkeypatch):
    rows, step = [], shared_batch.Scheduler._run
    monkeypatch.setattr(
        shared_batch.Scheduler, "_run", lambda self, own: rows.append(len(own)) or step(self, own)
    )
    calls = [asking(bench, request(bench, text, 3), max_rows=2) for text in "abcd"]
    assert [len(x.result()) for x in together(monkeypatch, *calls)] == [1] * 4
    assert max(rows) == 2


@pytest.mark.slow
def test_short_requests_do_not_starve_one_that_needs_all_the_memory(bench, monkeypatch):
    monkeypatch.setattr(memory, "_usable_on", lambda device: 2_000_000)
    order = []

    def noted(text, length):
        return request(bench, text, length, streamer=Streamer(lambda: order.append(text[0])))

    short = [asking(bench, noted("a", 2 + number)) for number in range(2)]
    later = [asking(bench, noted("b", 1)) for _ in range(2)]
    together(monkeypatch, *short, asking(bench, noted("x" * 400, 1)), *later)
    assert order == sorted(order, key="axb".index) and set(order) == set("axb")


def test_the_memory_plan_is_renewed_as_calls_join(bench, monkeypatch):
    free = iter([1000, 400, 400])
    monkeypatch.setattr(memory, "_usable_on", lambda device: next(free))
    plan = memory.MemoryPlan(bench.parts, None, None)
    plan.shrink(200)
    plan.renew(held_bytes=0)
    assert plan.fits(100) and not plan.fits(101)
    monkeypatch.setattr(memory, "_SHRUNK_SECONDS", -1)
    plan.renew(held_bytes=0)
    assert plan.fits(400) and not plan.fits(401)


def test_threads_that_compress_and_ask_do_not_deadlock(pipe):
    def compress_and_ask():
        for _ in range(5):
            answers.append(pipe(pipe.compress("The doc."), question="?", max_new_tokens=1))

    answers = []
    threads = [threading.Thread(target=compress_and_ask, daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(15)
    assert not any(thread.is_alive() for thread in threads)
    assert answers == [pipe("The doc.", question="?", max_new_tokens=1)] * 20
