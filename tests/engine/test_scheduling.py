"""How many calls a run takes, what it holds, and what it does when a call fails."""

import gc
import math
import random
import warnings
import weakref
from itertools import chain

import pytest
import torch
from torch.overrides import TorchFunctionMode

import kvcomp
import presses as p
from kvcomp.engine import memory
from kvcomp.engine.request import Request
from kvcomp.errors import Failure
from tests.support.engine import Bench, FragileLater, limit_tails, shapes_fed
from tests.support.runs import CACHE, headwise, model_state, reachable_storages
from tests.support.tiny import tiny_model

ENDLESS = {"eos_token_id": 999}
TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # layers, heads, a key and a value, channels, float32


@pytest.fixture
def bench(model):
    return Bench(model)


def stream(bench, lengths, press=None, size=30):
    """A context for each length of answer, made only when it is asked for."""
    decodings = {count: bench.decoding(count, **ENDLESS) for count in lengths}
    for number, count in enumerate(lengths):
        [plan] = bench.plans(f"{number} " + "x" * (size + number % 7), [press])
        yield Request(plan, bench.question("?" * (1 + number % 3)), decodings[count], tag=number)


@pytest.mark.slow
def test_64_unequal_answers_take_nearly_the_least_number_of_calls(bench, model):
    lengths = random.Random(0).choices(range(2, 40), k=64)
    fed, press = shapes_fed(model), p.RKVPress(12, window_size=4, compression_interval=8)
    answers = bench.run(stream(bench, lengths, press), max_rows=8)
    assert [len(answer.ids) for answer in answers] == lengths
    assert len(fed) <= 1.2 * math.ceil(sum(lengths) / 8), "prefills are counted too"


def test_an_answer_comes_out_when_it_ends_and_the_next_takes_its_place(bench, model):
    fed, before, order = shapes_fed(model), model_state(model), []
    for request, _ in bench.engine.generate(stream(bench, [30, 2, 2, 3]), max_rows=2):
        order.append((request.tag, len(fed)))
        assert model_state(model) == before, "the caller has the bare model meanwhile"
    # Each prefill serves two contexts. The slow row's 30 steps carry all the others.
    assert order == [(1, 1 + 2), (2, 2 + 4), (3, 2 + 7), (0, 2 + 30)]


@pytest.mark.parametrize("contexts", [12, 120])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_contexts(bench, contexts):
    alive, most = weakref.WeakSet(), 0

    def watched():
        for request in stream(bench, [2, 5, 3] * (contexts // 3), headwise()):
            alive.add(request.context)
            yield request

    gc.disable()  # contexts must go when their last request does, not at the next collection
    try:
        answers = bench.engine.generate(watched(), max_rows=4)
        for _ in answers:
            most = max(most, len(alive))
            assert sum(reachable_storages(answers._batch.table).values()) < 4 * 100 * TOKEN_BYTES
    finally:
        gc.enable()
    assert 4 <= most <= 2 * 4 + 2


class Watching(TorchFunctionMode):
    """Notes each read of a tensor's values from the host, and the size of each new tensor."""

    READS = ("tolist", "item", "__bool__", "__int__", "__float__", "nonzero", "numpy", "cpu")

    def __init__(self):
        super().__init__()
        self.reads, self.largest, self.known = [], 0, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in self.READS:
            self.reads.append(function.__name__)
        if isinstance(result, torch.Tensor) and result.ndim:
            storage = result.untyped_storage()
            if storage.data_ptr() not in self.known:
                self.largest = max(self.largest, storage.nbytes())
        return result


def test_rows_come_and_go_without_a_copy_of_a_kept_entry(bench, model):
    bench.engine.runtime.backend = "sdpa"  # the CPU kernel's fixed workspace dwarfs these segments
    contexts = [bench.compress("ab"[i] * 3000, [headwise(0.2)])[0] for i in range(2)]
    segment_bytes = min(x.keys.nbytes for c in contexts for x in c.stack.all_segments())
    requests = [
        Request(contexts[number % 2], bench.question(""), bench.decoding(1 + number % 4))
        for number in range(12)
    ]
    with Watching() as watching:
        watching.known = set(reachable_storages([contexts, list(model.parameters())]))
        bench.run(requests, max_rows=5)
    assert 0 < watching.largest < segment_bytes / 4


def decode_steps(bench):
    """A run that is three steps in, with rows of all kinds; taking an answer makes four more."""
    press = p.RKVPress(12, window_size=4)
    plans = [*bench.plans("x" * 40, [None, headwise(), press]), *bench.plans("y", [None])]
    options = [{}, {"do_sample": True, "top_p": 0.9}, {"repetition_penalty": 2.0}, {}]
    decodings = [bench.decoding(20, **x, **ENDLESS) for x in options]
    requests = [
        Request(plan, bench.question("?"), decoding, seed=0)
        for plan, decoding in zip(plans, decodings, strict=True)
    ]
    requests += [
        Request(plans[0], bench.question("!"), bench.decoding(x, **ENDLESS)) for x in (3, 7)
    ]
    answers = iter(bench.engine.generate(requests))
    next(answers)
    return answers


@pytest.mark.parametrize("tail_limit", [256, 3])
def test_a_decode_step_reads_the_device_once(bench, tail_limit, monkeypatch):
    limit_tails(monkeypatch, tail_limit)  # also where a tail becomes a segment
    answers = decode_steps(bench)
    with Watching() as watching:
        next(answers)
    assert watching.reads == ["tolist"] * 4


@pytest.mark.gpu
def test_on_a_gpu_a_decode_step_waits_only_for_its_own_event():
    """The debug mode reports a wait for a whole stream, and none for an event."""
    answers = decode_steps(Bench(tiny_model(attention="sdpa").to("cuda", torch.bfloat16)))
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            next(answers)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{x.filename}:{x.lineno}" for x in waits if "called a sync" in str(x.message)]
    assert not waits


def test_sizes_are_measured_at_each_step_of_the_answer(bench):
    """Worked out by hand, for a context of 106 tokens, a question of 14 and an answer of 6."""
    entry, segment = TOKEN_BYTES + 3 * 2 * 2, 3 * 3 * 4  # with positions; the offsets
    query = 3 * (64 + 64) * 4  # and the hidden state, in three layers
    plans = bench.plans("x" * 100, [None, p.RKVPress(12, window_size=4, compression_interval=16)])
    decoding = bench.decoding(6, **ENDLESS)
    plain, pressed = bench.run(Request(x, bench.question("?"), decoding) for x in plans)

    steps = [106 * entry + segment + tail * TOKEN_BYTES for tail in range(14, 20)]
    assert (plain.peak_cache_bytes, plain.mean_cache_bytes) == (max(steps), sum(steps) / 6)
    assert plain.context.cache_bytes == 106 * entry + segment
    tails, queries = [14, 15, 16, 1, 2, 3], [0, 4, 4, 4, 4, 4]  # it evicts after the third step
    steps = [
        12 * entry + segment + TOKEN_BYTES * t + query * q
        for t, q in zip(tails, queries, strict=True)
    ]
    assert (pressed.peak_cache_bytes, pressed.mean_cache_bytes) == (max(steps), sum(steps) / 6)
    assert pressed.context.cache_bytes == 12 * entry + segment


def rows_of_each_step(model):
    rows = []
    model.lm_head.register_forward_hook(lambda _, args, __: rows.append(args[0].shape[:2].numel()))
    return rows


@pytest.mark.slow
def test_the_batch_is_sized_from_free_memory_and_from_the_caps(bench, model, monkeypatch):
    rows = rows_of_each_step(model)

    def widest(**caps):
        rows.clear()
        bench.run(stream(bench, [4] * 12, size=1000), **caps)
        return max(rows)

    assert (widest(), widest(max_rows=5)) == (12, 5)
    assert widest(memory_limit_bytes=int(3.5 * 1050 * TOKEN_BYTES)) == 3
    monkeypatch.setattr(memory, "_usable_on", lambda device: 12_000_000)
    assert 2 <= widest() < 6  # a prefill needs 8 MB of it


def test_rows_that_outgrow_their_plan_start_again(bench, monkeypatch, fallbacks):
    press, streamed = p.DecodingPress(p.KeyDiffPress(), 500, 500), []
    expected = [x.ids for x in bench.run(stream(bench, [60] * 4, press, size=1))]
    monkeypatch.setattr(memory, "_FIRST_GUESS_TOKENS", 0)
    monkeypatch.setattr(memory, "TAIL_LIMIT", 0)

    class Streamer:
        def put(self, tokens):
            streamed.extend(tokens.flatten().tolist())

        def end(self):
            streamed.append("end")

    *first, last = stream(bench, [60] * 4, press, size=1)
    last = Request(last.context, last.question, last.decoding, streamer=Streamer())
    answers = bench.run([*first, last], memory_limit_bytes=250 * TOKEN_BYTES)
    assert [x.ids for x in answers] == expected
    assert streamed == [*expected[-1], "end"]
    assert fallbacks and all("outgrown" in x for x in fallbacks)


def run_out_of_memory(module, when):
    def check(_, args):
        if when(args[0]):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    module.register_forward_pre_hook(check)


@pytest.mark.parametrize("where", ["step", "prefill"])
def test_running_out_of_memory_shrinks_the_batch_once(bench, model, where, fallbacks):
    lengths, press = [6, 3, 9, 4] * 4, p.RKVPress(12, window_size=4, compression_interval=2)
    expected = [x.ids for x in bench.run(stream(bench, lengths, press, size=100))]
    if where == "step":
        run_out_of_memory(model.lm_head, lambda hidden: hidden.shape[:2].numel() > 10)
    else:
        run_out_of_memory(model.model.layers[1], lambda hidden: hidden.shape[:2].numel() > 1500)
    assert [x.ids for x in bench.run(stream(bench, lengths, press, size=100))] == expected
    assert len(fallbacks) == 1 and "Out of memory. The batch shrinks" in fallbacks[0]


@pytest.mark.slow
def test_short_contexts_fill_the_batch_again_after_long_ones_ran_out(bench, model, fallbacks):
    rows, errors = rows_of_each_step(model), iter([True])
    run_out_of_memory(model.lm_head, lambda hidden: next(errors, False))
    requests = chain(stream(bench, [3] * 8, size=1000), stream(bench, [3] * 24, size=1))
    assert sum(1 for _ in bench.engine.generate(requests, max_rows=8)) == 32
    assert (rows[0], max(rows), len(fallbacks)) == (4, 8, 1)


def test_cells_that_each_make_a_copy_count_against_the_limit(bench, model):
    presses = [None, *(p.KeyRerotationPress(p.KnormPress(x / 10)) for x in range(1, 5))]
    plans, fed = (
        [x for size in (200, 201) for x in bench.plans("x" * size, presses)],
        shapes_fed(model),
    )
    bench.ask(plans, ["?"], 1, memory_limit_bytes=6 * 210 * TOKEN_BYTES)
    assert [x for x in fed if x[1] > 200] == [(1, 206), (1, 207)]


def test_what_does_not_fit_alone_is_an_error(bench, model, fallbacks):
    run_out_of_memory(model.lm_head, lambda hidden: True)
    with pytest.raises(torch.OutOfMemoryError):
        bench.run(stream(bench, [3] * 4))
    patient = Bench(model, keep_going=True)
    assert [x.out_of_memory for x in patient.run(stream(patient, [3] * 4))] == [True] * 4


@pytest.mark.slow
def test_one_request_that_never_fits_does_not_shrink_the_batch_for_good(model, fallbacks):
    bench, rows = Bench(model, keep_going=True), rows_of_each_step(model)
    run_out_of_memory(model.model.layers[1], lambda hidden: hidden.shape[:2].numel() > 500)
    huge = Request(*bench.plans("Text", [None]), bench.question("?" * 600), bench.decoding(2))
    failed, *others = bench.run([huge, *stream(bench, [3] * 8, size=5)], max_rows=8)
    assert failed.out_of_memory and all(len(answer.ids) == 3 for answer in others)
    assert max(rows) == 8


def test_a_row_that_fails_takes_no_other_with_it(bench, model, fallbacks):
    def requests(bench):
        return [*stream(bench, [5, 6]), *stream(bench, [5], FragileLater()), *stream(bench, [7])]

    with pytest.raises(KeyError, match="fragile"):
        bench.run(requests(bench))
    assert not fallbacks
    patient = Bench(model, keep_going=True)
    *first, failed, last = patient.run(requests(patient))
    assert isinstance(failed, Failure) and "while_decoding" in failed.traceback
    alone = bench.run([*stream(bench, [5, 6]), *stream(bench, [7])])
    assert [x.ids for x in (*first, last)] == [x.ids for x in alone]
    assert "is split in two" in fallbacks[0]


def test_a_row_full_of_nan_fails_and_does_not_spoil_the_next_in_its_slot(model):
    bench = Bench(model, keep_going=True)
    long, short, decoding = bench.question("?" * 20), bench.question("?"), bench.decoding(9)
    [sound], [spoiled] = (bench.compress("Text", [None]) for _ in range(2))
    spoiled.stack.layers[0][0].values.fill_(torch.nan)
    # The short row is padded to its neighbour's length, over slots that the bad row wrote.
    *neighbours, follower = (Request(sound, x, decoding) for x in (long, long, short))
    *_, failed, last = bench.run(
        [*neighbours, Request(spoiled, long, decoding), follower], max_rows=3
    )
    assert "NaN" in failed.message
    assert last.ids == bench.run([follower])[0].ids


def test_an_error_in_the_stream_comes_after_the_answers_before_it(bench):
    def broken():
        yield from stream(bench, [2, 3])
        raise ValueError("the third is bad")

    ended = []
    with pytest.raises(ValueError, match="third is bad"):
        ended.extend(bench.engine.generate(broken()))
    assert len(ended) == 2


def test_a_hook_of_a_presss_own_sees_only_its_own_rows(bench, model):
    class Halving(kvcomp.Press):
        decodes = True

        def forward_hook(self, module, args, kwargs, output):
            p.KeyDiffPress(0.5).forward_hook(module, args, kwargs, output)
            return output[0] / 2, *output[1:]

    presses = [None, Halving(), Halving()]
    answers = bench.ask(bench.plans("Some text to halve.", presses), ["Who?", "Why not?"], 5)
    for press, own in zip(presses, answers, strict=True):
        for question, answer in zip(["Who?", "Why not?"], own, strict=True):
            context, cache = answer.context.prompt.tokens.ids[None], None
            ids = torch.cat([context, bench.question(question).ids[None]], dim=1)
            with press(model) if press else torch.no_grad(), torch.no_grad():
                cache = model(context)[CACHE]
                stock = model.generate(ids, max_new_tokens=5, **{CACHE: cache})
            assert answer.ids == stock[0, ids.shape[1] :].tolist()
            assert (answer.context.kept_fraction < 0.6) == (press is not None)
