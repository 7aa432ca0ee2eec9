"""With `on_host`, entries take none of the device's memory, and every answer stays the same."""

import gc
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

import presses as p
from kvcomp.cache import host
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.segment import Segment
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine import context_file, cuda_graphs, memory, scheduler
from kvcomp.engine.request import Request
from kvcomp.errors import UnsupportedError
from tests.support.coding import Encoding
from tests.support.engine import Bench, limit_tails, shapes_fed
from tests.support.pretend import PretendCuda
from tests.support.runs import headwise
from tests.support.selecting import MeanPages
from tests.support.tiny import tiny_model

TEXT = "The ferry leaves at 7:40, and then it rains all day. "
ENTRY = 2 * 2 * 16 * 2  # the bytes of one token's keys and values in one layer


@pytest.fixture
def cuda(request):
    """A real GPU for a test that is marked so, and else a pretend one."""
    with ExitStack() as stack:
        if request.node.get_closest_marker("gpu"):
            yield None
        else:
            pretend = stack.enter_context(PretendCuda(devices=2))
            pretend.read_by_reference()
            yield pretend


def bench_on(device="cuda", family="llama", **options):
    sizes = {"num_hidden_layers": 2} if family == "llama" else {}
    return Bench(tiny_model(family, "sdpa", **sizes).to(device, torch.float16), **options)


def selector(on_host=True, **options):
    return MeanPages(**{"budget": 16, "dense_layers": 1, "on_host": on_host, **options})


def hosted_layers(stack):
    return [i for i, own in stack.layers.items() if all(host.is_on_host(x.values) for x in own)]


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def logits_on(bench, context):
    [answer] = bench.run([Request(context, bench.question("When?"), given_answer=[7, 8])])
    return answer.logits.cpu()


def test_the_device_is_freed_with_no_wait_and_the_host_once_the_context_goes(cuda):
    bench, sizes, waits = bench_on(), [], []
    bench.compress(TEXT, [None])  # which makes whatever is made once
    for on_host in (False, True):
        before = torch.cuda.memory_allocated()
        with cuda.counting() as counts:
            [context] = bench.compress(TEXT, [selector(on_host)])
        sizes.append((torch.cuda.memory_allocated() - before, context.cache_bytes))
        waits.append(counts.waits)
        assert context.host_bytes == on_host * context.length * ENTRY
        assert hosted_layers(context.stack) == [1] * on_host
        assert context.on_devices_of(bench.parts) is context
        on_device = context.cache_bytes - context.host_bytes
        assert sizes[-1][0] == on_device
        del context
    assert sizes[0][1] == sizes[1][1] and waits[0] == waits[1]
    assert not host._PINNED


def test_a_dense_layer_keeps_no_slab_alive_that_it_shared_with_others(cuda):
    keys = torch.randn(6, 40, 16, device="cuda")
    positions = torch.arange(40, device="cuda").expand(6, -1)
    before = torch.cuda.memory_allocated()
    segment = Segment.pack(keys, -keys, positions, layer_count=3)
    stack = SegmentStack(Layers([Slab((0, 1, 2), segment)]))
    size, stack = stack.own_bytes, host.placed(stack, lambda _: keys.device, on_host=[0, 2])
    del segment
    assert hosted_layers(stack) == [0, 2] and stack.own_bytes == size
    assert torch.cuda.memory_allocated() - before == size - 2 * keys[:4].nbytes
    assert torch.cat([own[0].values for own in stack.layers.values()]).equal(-keys.flatten(0, 1))


def test_a_cpu_moves_nothing_and_reports_what_would_move():
    bench = Bench(tiny_model("gemma3_text"))
    whole, context = bench.compress(TEXT, [None, selector(dense_layers=0)])
    assert context.stack.layers is whole.stack.layers
    assert (whole.host_bytes, context.host_bytes) == (0, 2 * context.length * ENTRY)


CASES = {
    "plain": ("llama", [], None),
    "uneven heads in 4 bits": ("llama", [headwise()], 4),
    "windows and several segments": ("gemma3_text", [Encoding("mixed")], None),
    "rounded as the answer grows": ("llama", [p.KIVIPress(4, 8, 8)], None),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=pytest.mark.slow, id=x) for x in list(CASES)[1:]]
    + [pytest.param(x, marks=pytest.mark.gpu, id=f"{x}, on a GPU") for x in CASES],
)
def test_answers_are_those_of_entries_on_the_device(cuda, monkeypatch, case):
    """Steps are replayed from a graph, and the tails become segments."""
    family, before, bits = CASES[case]
    limit_tails(monkeypatch, 12)
    monkeypatch.setattr(cuda_graphs, "TAIL_LIMIT", 12)
    monkeypatch.setattr(cuda_graphs, "_STEPS_PER_RECORDING", 4)
    bench, found, start = bench_on(family=family), [], scheduler.Batch.start
    rows, replays, ready_for = [], [], cuda_graphs.StepGraphs.ready_for

    def noting_ready_for(*arguments):
        replays.append((graph := ready_for(*arguments)) is not None)
        return graph

    def noting_start(batch, *arguments):
        start(batch, *arguments)
        rows.append(list(batch.running)[-1].row)

    monkeypatch.setattr(scheduler.Batch, "start", noting_start)
    monkeypatch.setattr(cuda_graphs.StepGraphs, "ready_for", noting_ready_for)
    for on_host in (False, True):
        press = p.ComposedPress([*before, selector(on_host)])
        plans = [bench.plans(TEXT[start:], [press], bits=bits)[0] for start in (0, 9)]
        decoding = bench.decoding(12, eos_token_id=None)
        answers = bench.run([Request(x, bench.question("?").cut(0, 3), decoding) for x in plans])
        found.append([(x.ids, x.peak_cache_bytes) for x in answers])
        assert [hosted_layers(row.stacks[0]) for row in rows[-2:]] == [[1] * on_host] * 2
    assert found[0] == found[1]
    assert rows[-1].stacks != (answers[-1].context.stack,)
    assert any(replays[len(replays) // 2 :]) or "KIVI" in repr(before)  # no kernel reads its codes


@pytest.mark.gpu
def test_a_gpu_gets_its_memory_back_and_freed_entries_outlast_the_work_on_them(cuda):
    bench = bench_on()
    expected = logits_on(bench, bench.compress(TEXT * 100, [selector(False)])[0])
    before = allocated()
    [context] = bench.compress(TEXT * 100, [selector()])
    assert allocated() - before < context.cache_bytes - 0.9 * context.host_bytes
    assert logits_on(bench, context).equal(expected)

    keys = context.stack.layers[1][0].keys
    wanted, size = keys.clone(), keys.nbytes
    torch.cuda._sleep(10**9)  # so the next copy is still to run when its source is freed
    found = keys.clone()
    del context, keys
    for other in [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(8)]:
        other.zero_()
    assert found.equal(wanted)


def test_the_cells_of_a_sweep_share_one_copy_and_leave_the_others_on_the_device(cuda):
    presses = [None, p.KnormPress(0.5), selector(), selector(budget=32), selector(False)]
    cells = bench_on().compress(TEXT, presses)
    assert [hosted_layers(x.stack) for x in cells] == [[], [], [1], [1], []]
    assert cells[2].stack.layers is cells[3].stack.layers


@pytest.mark.slow
def test_a_turn_is_read_on_the_device_and_its_entries_leave_again(cuda):
    bench, found = bench_on(), []
    for on_host in (False, True):
        [past] = bench.compress(TEXT, [selector(on_host)])
        assert not hosted_layers(past.for_prefill(bench.parts).stack)
        context = bench.engine.extend(past, bench.prompt("And then?"))
        assert hosted_layers(past.stack) == hosted_layers(context.stack) == [1] * on_host
        assert context.host_bytes == on_host * context.length * ENTRY
        found.append(logits_on(bench, context))
    assert found[0].equal(found[1])


@pytest.mark.slow
def test_a_saved_context_goes_back_to_the_host(cuda, tmp_path):
    bench = bench_on()
    [context] = bench.compress(TEXT, [selector()])
    context_file.write(replace(context, model=dict(context.model)), tmp_path / "context")
    loaded = context_file.read(tmp_path / "context")
    loaded = loaded.selected_by(context.selector, bench.parts) if loaded.index is None else loaded
    loaded = replace(loaded, selector=context.selector).on_devices_of(bench.parts)
    assert hosted_layers(loaded.stack) == [1]
    assert logits_on(bench, loaded).equal(logits_on(bench, context))


@pytest.mark.parametrize("devices", [[0, 0], [0, 1]])
def test_an_index_follows_the_layers_to_their_devices(cuda, devices):
    bench = bench_on("cpu")
    [context] = bench.compress(TEXT, [selector(dense_layers=0)])
    for layer, device in zip(bench.parts.decoder.layers, devices, strict=True):
        layer.to(f"cuda:{device}")
    moved = context.on_devices_of(bench.parts)
    means = [part.lines["mean"] for part in moved.index.parts]
    assert [x.device.index for x in means] == sorted(set(devices))
    assert torch.cat([x.cpu() for x in means]).equal(context.index.parts[0].lines["mean"])
    assert [own[0].keys.device.index for own in moved.stack.layers.values()] == devices
    assert hosted_layers(moved.stack) == [0, 1]


def test_entries_that_need_a_gradient_are_refused(cuda):
    with pytest.raises(UnsupportedError, match="no_grad"):
        host._to_host(torch.ones(4, 2, device="cuda", requires_grad=True), torch.device("cuda", 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "on_host, scarce, together", [(False, "cuda", 1), (True, "cuda", 2), (True, "cpu", 1)]
)
def test_entries_count_against_the_memory_that_they_lie_in(
    cuda, monkeypatch, on_host, scarce, together
):
    bench = bench_on(cuda_graphs=False)
    press = selector(on_host, dense_layers=0, page_size=16)
    contexts = [bench.compress(TEXT * 12 + end, [press])[0] for end in "ab"]
    room = int(0.9 * contexts[0].cache_bytes)
    monkeypatch.setattr(memory, "_usable_on", lambda x: room if x.type == scarce else 2**40)
    monkeypatch.setattr(memory, "_ACTIVATIONS_PER_WIDTH", 0)
    tokens = shapes_fed(bench.parts.root)
    question = bench.question("").cut(0, 1)
    bench.run([Request(x, question, given_answer=[]) for x in contexts])
    assert max(rows * count for rows, count in tokens) == together


def test_the_plan_counts_the_index_and_lanes_as_long_as_the_longest():
    bench = Bench(tiny_model(num_hidden_layers=1), counts_reads=True)
    press = selector(False, dense_layers=0)
    contexts = [bench.compress(TEXT * count, [press])[0] for count in (1, 20, 2)]
    question, decoding = bench.question("?"), bench.decoding(2)
    run = bench.engine.generate([Request(x, question, decoding) for x in contexts])
    with bench.engine.runtime.using_model():
        run._admit()
        planned, held = run._batch.lane_bytes(), run._batch.held_bytes()
        run._step()
    assert planned == pytest.approx(sum(x.nbytes for x in run._batch.table.lanes.tensors()), 0.03)
    others = planned + sum(run._batch.running.values())
    assert held - others == sum(x.cache_bytes for x in contexts)


def test_a_running_context_holds_none_of_the_device_for_its_host_entries(cuda):
    bench, held = bench_on(), []
    for context in bench.compress(TEXT, [selector(False), selector()]):
        run = bench.engine.generate([Request(context, bench.question("?"), bench.decoding(2))])
        run._admit()
        held.append(run._batch.held_bytes())
    assert held[0] - held[1] == context.length * ENTRY
