"""Steps replayed from CUDA graphs equal ordinary steps, and cost the host almost nothing."""

from functools import wraps
from unittest import mock

import pytest
import torch

import presses as p
from kvcomp.attention.gpu import tables as gpu_tables
from kvcomp.engine import cuda_graphs, decode
from kvcomp.engine.recorded_step import Graph
from kvcomp.engine.request import Request
from tests.support.coding import Encoding
from tests.support.engine import Bench, limit_tails
from tests.support.pretend import PretendCuda
from tests.support.runs import headwise
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline
from tests.support.triton_kernels import INTERPRETED

TEXT = "The ferry leaves at 7:40, and then it rains all day. "
ENDLESS = {"eos_token_id": None}


@pytest.fixture
def cuda():
    cuda_graphs._warn_once.cache_clear()
    with PretendCuda() as pretend:
        pretend.read_by_reference()
        yield pretend


def on_gpu(family="llama", layers=2):
    """Families whose config lists each layer keep their own number."""
    sizes = {} if family in ("gemma4_text", "llama4_text") else {"num_hidden_layers": layers}
    model = tiny_model(family, **sizes).to("cuda", torch.float16)
    model.config._attn_implementation = "sdpa"
    return model


def logits_of(model, presses, lengths, cuda_graphs, max_rows=4):
    """Rows of several contexts come and go. Their tokens are given, so that none goes astray."""
    # A given answer is fed a token at a time only under a decoding press.
    bench, idle = Bench(model, cuda_graphs=cuda_graphs), p.DecodingPress(p.KnormPress(), 999, 999)
    requests = []
    for number, length in enumerate(lengths):
        [plan] = bench.plans(TEXT * (1 + number % 3), [press := presses[number % len(presses)]])
        given = random_ids(length, seed=number).tolist()
        own = None if press is not None and press.decodes else idle
        question = bench.question("?" * number)
        requests.append(Request(plan, question, given_answer=given, decoding_press=own))
    return torch.cat([x.logits.float().cpu() for x in bench.run(requests, max_rows=max_rows)])


def assert_close(actual, expected):
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item() < 0.02


def assert_graphs_change_nothing(model, presses, lengths):
    assert_close(*(logits_of(model, presses, lengths, on) for on in (True, False)))


CASES = {
    "plain": ("llama", [None, headwise(), p.KeyRerotationPress(p.KnormPress(0.5))]),
    "windows and caps": ("gemma2", [headwise(), Encoding("mixed")]),
    "shared KV": ("gemma4_text", [headwise()]),
    "chunks": ("llama4_text", [headwise()]),
    "latents": ("deepseek_v3", [p.RKVPress(20, 4, compression_interval=12), headwise()]),
    "a press that looks back": ("llama", [p.RKVPress(20, 4, compression_interval=12), None]),
}


def cases(quick):
    return [pytest.param(x, marks=() if x == quick else pytest.mark.slow) for x in CASES]


@pytest.mark.parametrize("case", cases(quick="a press that looks back"))
def test_rows_come_and_go_under_a_few_graphs(cuda, case):
    family, presses = CASES[case]
    with cuda.counting() as counts:
        assert_graphs_change_nothing(on_gpu(family), presses, [30, 9, 14, 5, 20, 11])
    assert counts.operations["graph"] > 20 and counts.operations["capture"] <= 2


@pytest.fixture
def records_at_once(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_STEPS_PER_RECORDING", 1)
    monkeypatch.setattr(cuda_graphs, "_LEADING_TOKENS", (0, 32, 64))


def assert_questions_join_within_graphs(model, presses, lengths):
    with (
        mock.patch.object(decode, "GraphCall", wraps=decode.GraphCall) as replays,
        mock.patch.object(decode, "step", wraps=decode.step) as steps,
    ):
        actual = logits_of(model, presses, lengths, cuda_graphs=True, max_rows=3)
    assert replays.call_count == steps.call_count - 1, "the first step makes the tails"
    assert_close(actual, logits_of(model, presses, lengths, cuda_graphs=False, max_rows=3))


@pytest.mark.parametrize("case", cases(quick="plain"))
def test_questions_join_within_a_graph(cuda, case, records_at_once):
    family, presses = CASES[case]
    assert_questions_join_within_graphs(on_gpu(family), presses, [1, 4, 2, 2, 1, 3, 2])


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_rows_come_and_go_under_graphs(case, caplog):
    cuda_graphs._warn_once.cache_clear()
    family, presses = CASES[case]
    assert_graphs_change_nothing(on_gpu(family), presses, [300, *[9, 14, 5, 20, 11] * 4])
    assert "without CUDA graphs" not in caplog.text


def interpreted(test):
    for mark in INTERPRETED:
        test = mark(test)
    return test


@interpreted
def test_the_kernel_itself_follows_new_rows_in_a_replay():
    with PretendCuda(triton="interpreter") as cuda, cuda.counting() as counts:
        model = on_gpu(layers=1)
        assert_graphs_change_nothing(model, [headwise(), None], [10, 2, 3, 2, 3])
    assert counts.operations["graph"] > 5 and counts.operations["capture"] == 1


@interpreted
def test_the_kernel_itself_reads_for_questions_in_a_replay(records_at_once, monkeypatch):
    monkeypatch.setattr(gpu_tables, "PROGRAMS", 32)  # the interpreter is slow even at spare ones
    with PretendCuda(triton="interpreter"):
        model = on_gpu(layers=1)
        assert_questions_join_within_graphs(model, [headwise(), None], [1, 3, 1, 1, 1])


def test_a_long_answer_outgrows_its_tail_under_one_graph(cuda, monkeypatch):
    limit_tails(monkeypatch, 24)
    monkeypatch.setattr(cuda_graphs, "TAIL_LIMIT", 24)
    with cuda.counting() as counts:
        assert_graphs_change_nothing(on_gpu(layers=1), [headwise()], [30])
    assert counts.operations["graph"] > 28 and counts.operations["capture"] == 1


def test_a_replayed_step_is_one_wait_and_a_few_operations(cuda):
    bench = Bench(on_gpu(layers=1))
    contexts, totals = bench.compress(TEXT, [headwise(), None]), []
    for count in (12, 12, 22):
        decoding = bench.decoding(count, **ENDLESS)
        with cuda.counting() as counts:
            bench.run(Request(x, bench.question("?"), decoding) for x in contexts)
        totals.append((counts.waits.total(), counts.operations.total()))
    assert totals[2][0] - totals[1][0] == 10
    assert totals[2][1] - totals[1][1] <= 10 * 12


@pytest.mark.parametrize(
    "options, captures",
    [({}, 1), ({"cuda_graphs": False}, 0), ({"backend": "sdpa"}, 0), ({"max_new_tokens": 5}, 0)],
)
def test_the_pipeline_records_unless_it_is_told_not_to_or_has_few_steps(cuda, options, captures):
    pipe = tiny_pipeline(tiny_model(attention="sdpa", num_hidden_layers=1).half())
    pipe.model.to("cuda")
    with cuda.counting() as counts:
        pipe(TEXT, question="?", press=headwise(), **{"max_new_tokens": 12, **ENDLESS, **options})
    assert counts.operations["capture"] == captures


def _with_a_hook(model):
    model.model.norm.register_forward_hook(lambda *_: None)


def _that_waits(model):
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: norm(x) if x.isfinite().all() else x


def _that_reads_the_length_of_its_cache(model):
    forward = model.model.forward

    @wraps(forward)
    def scaled(**inputs):
        [cache] = [x for x in inputs.values() if hasattr(x, "get_seq_length")]
        output = forward(**inputs)
        output.last_hidden_state *= 1 + cache.get_seq_length() / 100
        return output

    model.model.forward = scaled


@pytest.mark.parametrize(
    "change, press, reason",
    [
        (_with_a_hook, None, "the model has forward hooks"),
        (_that_waits, None, "waits for the device"),
        (_that_reads_the_length_of_its_cache, None, "a replay gives other logits"),
        (lambda _: None, Encoding("own"), "no kernel reads narrowed keys or a press's own codec"),
    ],
)
@pytest.mark.slow
def test_what_a_graph_cannot_hold_runs_without_one_and_says_why(
    cuda, caplog, change, press, reason
):
    model = on_gpu(layers=1)
    change(model)
    actual, expected = (logits_of(model, [press], [12], on) for on in (True, False))
    assert actual.equal(expected)
    [message] = [x for x in caplog.messages if "CUDA graphs" in x]
    assert reason in message and "cuda_graphs=False" in message


def test_a_model_that_cannot_be_recorded_is_tried_only_once(cuda):
    model = on_gpu(layers=1)
    _that_reads_the_length_of_its_cache(model)
    with cuda.counting() as counts:
        for _ in range(2):
            logits_of(model, [None], [10], cuda_graphs=True)
    assert counts.operations["capture"] == 1


def test_a_graph_outlives_another(cuda):
    device, numbers = torch.device("cuda", 0), torch.ones(2, device="cuda")
    graphs = [Graph(device), Graph(device)]
    for graph in graphs:
        with graph.on_own_stream():
            doubled = graph.record(lambda: 2 * numbers)
    del graphs[0]
    numbers += 1
    graph.replay()
    assert doubled.tolist() == [4, 4]


def test_without_memory_for_a_graph_the_step_runs_without_one(cuda, caplog, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Graph, "record", no_memory)
    actual, expected = (logits_of(on_gpu(layers=1), [None], [10], on) for on in (True, False))
    assert actual.equal(expected) and "there is no memory for one" in caplog.text


def test_the_switch_takes_only_a_boolean(pipe):
    with pytest.raises(TypeError, match="cuda_graphs must be True or False; got 'no'"):
        pipe(TEXT, cuda_graphs="no")
