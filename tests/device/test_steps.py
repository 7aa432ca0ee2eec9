"""The host stays ahead of the device, and no answer shows it."""

import gc
import random
import sys
import weakref
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, LogitsProcessorList

import kvcomp
import presses as p
from kvcomp.attention import tiled
from kvcomp.attention.gpu import ragged as gpu_ragged
from kvcomp.attention.gpu.tables import GraphPlan
from kvcomp.engine import decode, prefill, scheduler
from kvcomp.engine.request import Request
from kvcomp.engine.rows import Row, RowTable
from kvcomp.errors import Failure
from tests.cache.test_quantization import rounded
from tests.engine.test_mixes import Lottery
from tests.support.engine import Bench, limit_tails, slow
from tests.support.pretend import PretendCuda
from tests.support.reference import assert_equal_logits
from tests.support.runs import CACHE
from tests.support.tiny import random_ids, tiny_model

ENDLESS = {"eos_token_id": None}
OFTEN_ENDS = {"eos_token_id": list(range(0, 260, 9))}
MEASURED = ("ids", "stop_reason", "peak_cache_bytes", "mean_cache_bytes")


@pytest.fixture
def cuda():
    with PretendCuda() as pretend:
        pretend.read_by_reference()
        yield pretend


@pytest.fixture
def steps(monkeypatch):
    """The number of rows in each step that has been launched."""
    rows, real = [], decode.step

    def counted(runtime, table, graphs, running):
        launched = real(runtime, table, graphs, running)
        rows.append(len(running))
        return launched

    monkeypatch.setattr(decode, "step", counted)
    return rows


def bench_on(device, dtype=torch.float16, layers=1, sizes=None, **options):
    model = tiny_model(num_hidden_layers=layers, attention="sdpa", **(sizes or {}))
    return Bench(model.to(device, dtype), **options)


def asking(bench, context, lengths, **options):
    return [
        Request(context, bench.question("?" * number), bench.decoding(count, **options))
        for number, count in enumerate(lengths)
    ]


def measured(answers):
    return [[getattr(answer, name) for name in MEASURED] for answer in answers]


# Every step from a graph.


def reads_nothing(inputs):
    """A quick stand-in for the kernel where only counts matter. It passes the first use's check."""
    is_sample = not isinstance(inputs.plan, GraphPlan) and len(inputs.queries) < 6
    return tiled.attend(inputs) if is_sample else torch.zeros_like(inputs.queries)


@pytest.mark.slow
def test_nine_steps_in_ten_are_replayed_while_answers_come_and_go(steps):
    with PretendCuda() as cuda:
        cuda.computed_by(gpu_ragged, "attend", reads_nothing)
        bench, chance = bench_on("cuda"), random.Random(0)
        contexts = [bench.compress(f"Text {number}", [None])[0] for number in range(8)]
        decodings = [bench.decoding(count, **ENDLESS) for count in range(8, 65)]
        question = bench.question("?" * 60)
        requests = [
            Request(chance.choice(contexts), question.cut(0, chance.randint(5, 60)), decoding)
            for decoding in chance.choices(decodings, k=600)
        ]
        with cuda.counting() as counts:
            bench.run(requests, max_rows=64)
    # Each recording replays its graph once, to check it.
    assert counts.operations["graph"] - counts.operations["capture"] >= 0.9 * len(steps)
    assert counts.operations["capture"] <= 6
    ends = [0] * 64  # were each request to take the first slot that comes free
    for request in requests:
        ends[ends.index(min(ends))] += request.most_new_tokens
    assert len(steps) == max(ends)
    assert counts.operations.total() < 35 * len(steps)
    assert counts.operations["index_copy_"] < 20, "a row that leaves moves no tail"


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **(kwargs or {}))


EVICTING = [p.RKVPress(budget=16, compression_interval=1), p.H2OPress(budget=16)]
DEEP = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}


def added_to_a_step(bench, press, count):
    """By the press, to the last steps of 8 equal rows. `count(work)` gives a list of counts."""
    contexts = [bench.compress(f"{number} " + "x" * 20, [None])[0] for number in range(8)]
    totals = []
    for own in (press, None):
        requests = [
            Request(x, bench.question("?"), bench.decoding(11, **ENDLESS), decoding_press=own)
            for x in contexts
        ]
        # The first answers end three steps apart. They are those of two rows without a press.
        requests += asking(bench, contexts[0], [6, 9], **ENDLESS)
        answers = iter(bench.engine.generate(requests))
        next(answers)
        totals.append(count(lambda: next(answers)))  # noqa: B023
    return [(pressed - plain) / 3 for pressed, plain in zip(*totals, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("press", EVICTING, ids=["R-KV", "H2O"])
def test_evicting_adds_few_operations_and_waits_to_a_replayed_step(press):
    def count(work):
        with cuda.counting() as counts:
            work()
        assert counts.operations["graph"] == 3
        return counts.operations.total(), counts.waits.total()

    with PretendCuda() as cuda:
        cuda.computed_by(gpu_ragged, "attend", reads_nothing)
        operations, waits = added_to_a_step(bench_on("cuda", layers=32, sizes=DEEP), press, count)
    assert 0 < operations <= 500 and waits <= 2


@pytest.mark.parametrize("press", EVICTING, ids=["R-KV", "H2O"])
def test_evicting_adds_few_operations_to_a_step_on_a_cpu(press):
    def count(work):
        with Operations() as operations:
            work()
        return [operations.count]

    [operations] = added_to_a_step(bench_on("cpu", torch.float32, 32, DEEP), press, count)
    assert 0 < operations <= 500


class Noting(Lottery):
    def __init__(self, *settings):
        super().__init__(*settings)
        self.asked = []

    def due(self, progress):
        self.asked.append(progress)
        return super().due(progress)


@pytest.mark.parametrize(
    "family, seed", [("llama", 0), *slow(("gemma4_text", 1), ("deepseek_v3", 2))]
)
def test_every_replayed_row_equals_that_row_alone_and_without_graphs(
    cuda, family, seed, monkeypatch
):
    """The answers are given and the evictions go by position, so no rounding leads a row astray."""
    limit_tails(monkeypatch, [256, 24, 32][seed])
    model = tiny_model(family, **({"num_hidden_layers": 2} if family == "llama" else {}))
    model.to("cuda", torch.float16).config._attn_implementation = "sdpa"
    bench, plain, chance = Bench(model), Bench(model, cuda_graphs=False), random.Random(seed)
    contexts = bench.compress("The ferry leaves at 7:40.", [None, Lottery(0, 70), Lottery(1, 50)])
    requests = [
        Request(
            chance.choice(contexts),
            bench.question("Why?" * 3).cut(0, chance.randint(1, 22)),
            given_answer=random_ids(chance.randint(1, 6), seed=number).tolist(),
            decoding_press=chance.choice([None, *(Noting(number, 80, x) for x in (1, 3, 99))]),
        )
        for number in range(24)
    ]
    with cuda.counting() as counts:
        answers = bench.run(requests, max_rows=3)
    assert counts.operations["graph"] > 15
    for request, answer in zip(requests[8:], answers[8:], strict=True):
        press = request.decoding_press
        twin = press and Noting(press.salt, press.share, press.interval)
        [alone] = plain.run([replace(request, decoding_press=twin)])
        actual, expected = answer.logits.float(), alone.logits.float()
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02
        assert measured([answer]) == measured([alone])
        assert press is None or press.asked == twin.asked


def test_a_press_keeps_what_it_saw_when_the_graph_is_replayed_again(cuda):
    class Hoarding(Lottery):
        def while_decoding(self, layer):
            seen.append((layer.queries, layer.queries.clone()))
            return layer

    bench, seen = bench_on("cuda"), []
    [context] = bench.compress("Text", [Hoarding(0, 100, 1)])
    with cuda.counting() as counts:
        bench.run(asking(bench, context, [12], **ENDLESS))
    assert counts.operations["graph"] > 10 and len(seen) == 11
    assert all(held.equal(copy) for held, copy in seen)


def test_under_a_decoding_press_bits_rounds_when_it_runs_or_the_tail_is_full(monkeypatch):
    limit_tails(monkeypatch, 24)
    model, given = tiny_model(attention="sdpa"), random_ids(40).tolist()
    bench = Bench(model)
    [context], question = bench.compress("Text", [None], bits=4), bench.question("?")
    ids = torch.cat([context.prompt.tokens.ids, question.ids, torch.tensor(given)])
    keeps_all = Lottery(0, 200, interval=30)
    [answer] = bench.run([Request(context, question, given_answer=given, decoding_press=keeps_all)])
    ends = context.length, context.length + 24, context.length + len(question) + 29
    assert_equal_logits(answer.logits, logits_rounded_at(model, ids, ends)[-41:])


@torch.no_grad()
def logits_rounded_at(model, ids, ends):
    """The stock model's, with its cache rounded to 4 bits once it holds so many tokens."""
    cache, logits = DynamicCache(), []
    for start, stop in pairwise([0, *ends, len(ids)]):
        logits.append(model(ids[None, start:stop], **{CACHE: cache}).logits[0])
        for layer in cache.layers:
            for held in (layer.keys, layer.values):
                held[:, :, start:] = rounded(held[:, :, start:], 4)
    return torch.cat(logits)


# The next step is launched before this one is read.


class Streamer:
    def __init__(self):
        self.got = []

    def put(self, tokens):
        self.got += tokens.flatten().tolist()

    def end(self):
        self.got.append("end")


def test_the_host_reads_a_step_while_the_next_is_queued(cuda, monkeypatch):
    bench, planning, real = bench_on("cuda"), [], prefill.next_prefill
    monkeypatch.setattr(
        prefill, "next_prefill", lambda *x: planning.append(cuda.queued) or real(*x)
    )
    requests = asking(bench, bench.compress("Text", [None])[0], [30, 5, 12], **ENDLESS)
    requests += asking(bench, bench.plans("More", [None])[0], [1])
    answers = iter(bench.engine.generate(requests, max_rows=3))
    next(answers)
    assert "graph" in cuda.queued or "mm" in cuda.queued, "while the caller has its turn"
    next(answers)
    assert "download" in planning[-1], "while a prefill is planned"
    next(answers)
    with cuda.counting() as counts:
        next(answers)
    assert [x.count("graph") for x in counts.left_queued] == [1] * (30 - 12 - 1) + [0]


@pytest.mark.parametrize("device, spare", [("cpu", 0), ("cuda", 1)])
def test_only_an_end_that_is_not_known_ahead_costs_a_gpu_a_spare_step(cuda, steps, device, spare):
    bench = bench_on(device)
    [context] = bench.compress("Text", [None])
    [whole] = bench.run(asking(bench, context, [9], **ENDLESS))
    assert len(steps) == 9
    end, history = whole.ids[5], LogitsProcessorList([lambda ids, scores: scores])
    for options, more in (({}, spare), ({"logits_processor": history}, 0)):
        steps.clear()
        [cut] = bench.run(asking(bench, context, [9], eos_token_id=end, **options))
        assert cut.ids == whole.ids[: whole.ids.index(end)]
        assert len(steps) == len(cut.ids) + 1 + more


def random_mix(bench, chance):
    presses = [None, Lottery(0, 70), Lottery(1, 80, 2), p.RKVPress(12, 4, compression_interval=3)]
    decodings = [
        bench.decoding(9, **OFTEN_ENDS),
        bench.decoding(4, **ENDLESS),
        bench.decoding(12, do_sample=True, top_k=30, **OFTEN_ENDS),
        bench.decoding(12, stop_strings=list("abcdefghijklmnopqrstuvwxyz")),
        bench.decoding(2, repetition_penalty=2.0),
    ]
    requests = []
    for number in range(4):
        for plan in bench.plans("Text " * (1 + number), presses):
            question = bench.question("?" * chance.randint(0, 5))
            if chance.random() < 0.15:
                requests.append(Request(plan, question, continuation=[7, 8, 9]))
            else:
                decoding = chance.choice(decodings)
                requests.append(Request(plan, question, decoding, seed=number, streamer=Streamer()))
    chance.shuffle(requests)
    return requests


@pytest.mark.parametrize("seed, max_rows", [(1, 2), *slow((0, 5), (2, None))])
@pytest.mark.slow
def test_rows_that_are_read_late_equal_those_rows_alone_on_a_cpu(seed, max_rows, monkeypatch):
    limit_tails(monkeypatch, [256, 16, 20][seed])
    on_cpu = bench_on("cpu", torch.float32, layers=2, backend="sdpa")
    alone = random_mix(on_cpu, random.Random(seed))
    expected = [on_cpu.run([request])[0] for request in alone]
    with PretendCuda():
        bench = bench_on("cuda", torch.float32, layers=2, backend="sdpa")
        requests = random_mix(bench, random.Random(seed))
        answers = bench.run(requests, max_rows=max_rows)
    assert measured(answers) == measured(expected)
    assert len({answer.stop_reason for answer in answers}) == 3
    for ours, theirs, answer, other in zip(requests, alone, answers, expected, strict=True):
        if ours.streamer is not None:
            assert ours.streamer.got == theirs.streamer.got
        else:
            assert answer.likelihood.total == pytest.approx(other.likelihood.total, abs=1e-4)


def test_a_replay_is_fed_the_tokens_that_the_host_has_not_read(cuda, monkeypatch):
    """Rows leave only by length, so both runs have the same batches and round alike."""
    bench = bench_on("cuda")
    [context], chance = bench.compress("Text", [None]), random.Random(0)
    requests = asking(bench, context, chance.choices(range(2, 12), k=20), **ENDLESS)
    with cuda.counting() as counts:
        late = bench.run(requests, max_rows=4)
    assert counts.operations["graph"] > 20
    follow = scheduler.Scheduler._postprocess

    def read_at_once(self, launched):
        launched.can_wait = False
        follow(self, launched)

    monkeypatch.setattr(scheduler.Scheduler, "_postprocess", read_at_once)
    assert measured(late) == measured(bench.run(requests, max_rows=4))


class FailsAt(kvcomp.Press):
    decodes = True

    def __init__(self, call, error):
        self.call, self.error = call, error

    def compress(self, layer):
        return layer

    def due(self, progress):
        return progress.calls == self.call

    def while_decoding(self, layer):
        raise self.error


@pytest.mark.parametrize("error", [KeyError("fragile"), torch.OutOfMemoryError("out of memory")])
def test_an_error_in_a_spare_step_is_discarded(cuda, error):
    bench = bench_on("cuda", torch.float32, backend="sdpa")
    [context] = bench.compress("Text", [None])
    [other] = asking(bench, context, [9], **ENDLESS)
    [whole] = bench.run([other])
    [ending] = asking(bench, context, [9], eos_token_id=whole.ids[3])
    length = whole.ids.index(whole.ids[3])
    answers = bench.run([replace(ending, decoding_press=FailsAt(length + 2, error)), other])
    assert [x.ids for x in answers] == [whole.ids[:length], whole.ids]


def test_a_step_that_fails_in_its_first_layer_leaves_the_graphs_right(cuda, fallbacks):
    """By then its long question has made that layer's tails longer than the others'."""
    bench = bench_on("cuda", layers=2, keep_going=True)
    [context] = bench.compress("Text", [None])
    good, short = asking(bench, context, [20, 1], **ENDLESS)
    fragile = FailsAt(1, KeyError("fragile"))
    bad = replace(good, question=bench.question("?" * 100), decoding_press=fragile)
    with cuda.counting() as counts:
        actual, _, failure = bench.run([good, short, bad], max_rows=2)
    assert "fragile" in failure.message and counts.operations["graph"] > 10
    assert actual.ids == bench.run([good])[0].ids


class Hooked(FailsAt):
    def forward_hook(self, *arguments):
        return super().forward_hook(*arguments)


def test_a_row_whose_only_step_went_past_its_tail_has_no_tail_to_move(cuda):
    bench = bench_on("cuda", torch.float32, backend="sdpa")
    [context], long = bench.compress("Text", [None]), bench.question("?" * 270)
    ends_at_once = bench.decoding(5, eos_token_id=list(range(260)))
    requests = asking(bench, context, [1, 1], **ENDLESS)  # they leave buffers of no slots
    requests.append(Request(context, long, ends_at_once, decoding_press=Hooked(99, None)))
    requests.append(Request(context, long, continuation=[7, 8]))
    assert bench.run(requests, max_rows=2)[3].likelihood == bench.run(requests[3:])[0].likelihood


def test_an_error_loses_no_answer_whose_last_step_is_unread(cuda):
    bench, ended = bench_on("cuda"), []
    [context] = bench.compress("Text", [None])
    short, long = asking(bench, context, [3, 9], **ENDLESS)
    fragile = replace(long, decoding_press=FailsAt(4, KeyError("fragile")))
    with pytest.raises(KeyError, match="fragile"):
        ended.extend(bench.engine.generate([short, fragile]))
    unseeded = replace(long, decoding=bench.decoding(3, do_sample=True))
    with pytest.raises(ValueError, match="needs a seed"):
        ended.extend(bench.engine.generate([short, unseeded], max_rows=1))
    assert [request for request, _ in ended] == [short, short]


def test_the_checks_on_an_eviction_are_read_while_the_next_step_is_queued(cuda):
    bench = bench_on("cuda")
    [context] = bench.compress("The ferry leaves.", [p.RKVPress(8, 2, compression_interval=1)])
    bench.run(requests := asking(bench, context, [20], **ENDLESS))  # the kernels' first use
    with cuda.counting() as counts:
        bench.run(requests)
    assert [x.count("graph") for x in counts.left_queued[-22:]] == [1] * 21 + [0]


class NanAfterAToken(kvcomp.ScorerPress):
    """In the heads that hold the `marker`, which is the value of one token in the first layer."""

    in_bulk, marker, views = True, None, []

    def score(self, layer):
        self.views.append(layer.indices)
        is_marked = (layer.values == self.marker).all(-1).any(1, keepdim=True)
        return layer.keys[..., 0].float().masked_fill(is_marked, torch.nan)


def test_a_check_that_is_read_late_fails_only_its_own_row(cuda):
    bench, scorer = bench_on("cuda", keep_going=True), NanAfterAToken()
    [context] = bench.compress("Text", [None])
    marked = bench.compress("Text#", [None])[0].stack.segments(0)[0]
    scorer.marker, press = marked.values[marked.lengths[0] - 1], p.DecodingPress(scorer, 1, 8)
    decoding = bench.decoding(4, **ENDLESS)
    requests = [Request(context, bench.question(x), decoding, decoding_press=press) for x in "a#b"]
    first, failure, last = bench.run(requests)
    assert scorer.views[0] == (0, 0, 0), "the three rows are one view"
    assert "NanAfterAToken.score, in layer 0, returned NaN" in failure.message
    assert [first.ids, last.ids] == [x.ids for x in bench.run(requests[::2])]


@pytest.mark.slow
def test_a_row_full_of_nan_fails_alone_in_a_graph(cuda):
    bench = bench_on("cuda", layers=2, keep_going=True)
    [sound], [spoiled] = (bench.compress("Text", [None]) for _ in range(2))
    spoiled.stack.layers[0][0].values.fill_(torch.nan)
    requests = asking(bench, sound, [30, *[2] * 12], **ENDLESS)
    expected = [x.ids for x in bench.run(requests, max_rows=2)]
    requests[-2] = replace(requests[-2], context=spoiled)
    *first, failed, last = bench.run(requests, max_rows=2)
    assert isinstance(failed, Failure) and "NaN" in failed.message
    assert [x.ids for x in (*first, last)] == [*expected[:-2], expected[-1]]


def test_a_token_that_could_not_be_chosen_is_fed_as_a_valid_one():
    table = RowTable()
    table.newest_ids = torch.tensor([7, -1, 9])
    assert table.upload_ids([5, -1, -2, -3], torch.device("cpu")).tolist() == [5, 9, 0, 7]


@pytest.mark.parametrize("is_fixed", [False, True])
@torch.inference_mode()
def test_a_compacted_table_holds_each_rows_tail_and_nothing_else(is_fixed):
    table, chance, held = RowTable(), random.Random(0), {}
    for number in range(1, 80):
        leaving = [row for row in held if chance.random() < 0.2]
        table.remove(leaving)
        held = {row: own for row, own in held.items() if row not in leaving}
        for row in (Row() for _ in range(chance.randint(not held, 2))):
            table.add(row)
            held[row] = []
        if compacts := chance.random() < 0.3:
            table.compact()
        for row, own in held.items():
            own.append(100 * number + row.slot)
            row.tail_length += 1
        new = torch.tensor([own[-1] for own in held.values()])[:, None, None]
        slots, columns = torch.tensor([(row.slot, row.tail_length - 1) for row in held]).T
        for tail in table.write(0, new, new, slots, columns, int(columns.max()) + 1):
            assert all(tail[x.slot, 0, : len(own), 0].tolist() == own for x, own in held.items())
            if compacts:
                assert sorted(slots.tolist()) == list(range(len(held)))
                assert tail.count_nonzero() == sum(map(len, held.values()))
        if is_fixed:
            table.fix_tails(1, 1)


def test_a_spare_step_keeps_no_context_alive_into_the_next_prefill(cuda, monkeypatch):
    bench = bench_on("cuda", torch.float32, backend="sdpa")
    stacks, alive, real = weakref.WeakSet(), [], prefill.compress
    monkeypatch.setattr(prefill, "compress", lambda *x: alive.append(len(stacks)) or real(*x))
    decoding = bench.decoding(5, eos_token_id=list(range(260)))
    requests = (Request(*bench.plans(x, [None]), bench.question("?"), decoding) for x in "abc")
    gc.disable()
    try:
        for request, answer in bench.engine.generate(requests, max_rows=1):
            stacks.add(answer.context.stack)
            del request, answer
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


def test_a_row_costs_a_step_a_few_python_calls():
    bench = bench_on("cpu", torch.float32)
    [context] = bench.compress("Text", [None])

    def calls_in_40_steps(rows):
        requests = asking(bench, context, [3, 43], **ENDLESS)
        longer = asking(bench, context, [50], **ENDLESS)[0]
        answers = iter(bench.engine.generate(requests + [replace(longer) for _ in range(rows)]))
        next(answers)
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            next(answers)
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls_in_40_steps(120) - calls_in_40_steps(20) <= 4 * 100 * 40
