"""The CPU kernel against attention worked out row by row in float64."""

import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.autograd import forward_ad

from experiments.race.meters import OperationCounter
from kvcomp.attention import reference, tiled
from kvcomp.attention.backend import FASTEST, attend
from kvcomp.attention.cpu import ragged as cpu_ragged
from kvcomp.attention.cpu import sdpa as cpu_sdpa
from kvcomp.attention.plan import AttentionPlan
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.ragged import LAYERS, PAST, Maker, worst_error
from tests.support.runs import generate, headwise
from tests.support.tiny import random_ids

MIXED = [
    ("plain", "bfloat16"),
    ("min_max4", "rotated3"),
    ("rotated4", "min_max8_exact"),
    ("float16", "rotated2_bare"),
]
RULES = {
    "plain": {},
    "window": {"window": 700},
    "chunks": {"window": 670, "chunked": True},  # one begins among the queries
    "cap": {"softcap": 3.0},
    "all": {"window": 30, "softcap": 50.0, "sinks": True},
}


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def attended(inputs):
    assert cpu_ragged.handles(inputs)
    return cpu_ragged.attend(inputs)


def all_sorts_of_rows(make):
    """They share segments, mask them, mix codings, have two stacks or none, and empty heads."""
    whole, uneven = make.stack(700), make.stack(400, shares=[0.9, 0], bias=torch.float32)
    mixed = make.stack(300, *MIXED, bias=torch.bfloat16)
    masks = [(make.masked(whole, share),) for share in (0.5, 0.01, 0)]
    empty = make.stack(3, shares=[0, 0])
    return [
        (mixed,),
        masks[0],
        (),
        (whole,),
        (uneven, mixed),
        masks[1],
        (uneven,),
        (empty,),
        masks[2],
    ]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "sizes, group, count",
    [((64, 64), 3, 1), ((128, 64), 4, 2), ((37, 80), 5, 19), ((1, 3), 1, 1), ((16, 200), 2, 40)],
)
def test_equals_float64(sizes, group, count, rule, threads):
    make = Maker(count, torch.float32, sizes, group=group)
    inputs = make.inputs(all_sorts_of_rows(make), count, **RULES[rule])
    for layer in LAYERS:
        own = replace(inputs, layer=layer)
        assert worst_error(own, attended(own)) < 1e-4


@pytest.mark.parametrize("sizes, count", [((64, 512), 1), ((5, 59), 19), ((64, 64), 2)])
def test_absorbed_queries_equal_float64(sizes, count, threads):
    make = Maker(count, torch.float32, sizes, heads=1, group=6)
    coded = make.stack(300, ("min_max4", "min_max8"), ("float16", "bfloat16"), bias=torch.float32)
    rows = [(coded,), (make.masked(make.stack(700), 0.5),), ()]
    inputs = make.inputs(rows, count, absorbed=True)
    for output in (attended(inputs), tiled.attend(inputs), reference.attend(inputs, fused=True)):
        assert worst_error(inputs, output) < 1e-4


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("size", [7, 64, 72, 192])
def test_every_coding_is_read_in_place(bits, size):
    make, names = Maker(bits, torch.float32, (size, size)), (f"min_max{bits}", f"rotated{bits}")
    inputs = make.inputs([(make.stack(150, names),), (make.stack(150, names[::-1]),)], softcap=9.0)
    assert worst_error(inputs, attended(inputs)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [128, 21])
def test_half_precision_is_rounded_only_at_the_end(dtype, size):
    make = Maker(0, dtype, (size, size))
    inputs = make.inputs(all_sorts_of_rows(make), 3, window=900, sinks=True)
    output = attended(inputs)
    assert output.dtype == dtype
    assert worst_error(inputs, output) < torch.finfo(dtype).eps / 2


def test_every_float16_is_read_exactly():
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(64, 1024)
    make = Maker(0, torch.float16, (1, 1024), heads=64, group=1)
    inputs = make.inputs([(make.stack(1, shares=[0] * 64),)], tail=0)
    output = attended(replace(inputs, tail_values=numbers[None, :, None]))
    torch.testing.assert_close(output.view(64, 1024), numbers, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("padded", [False, True])
def test_a_long_tail_with_many_queries_and_scattered_channels(padded, threads):
    make = Maker(1, torch.float32, (64, 64))
    inputs = make.inputs([(make.stack(90),)] * 2, 70, tail=1200, padded=padded)
    scattered = {
        name: getattr(inputs, name).mT.contiguous().mT
        for name in ("queries", "tail_keys", "tail_values")
    }
    assert worst_error(inputs, attended(inputs)) < 1e-4
    assert torch.equal(attended(replace(inputs, **scattered)), attended(inputs))


@pytest.mark.parametrize("number", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["queries", "keys", "values", "bias", "tail_keys", "sinks"])
def test_a_number_that_is_not_finite_spoils_its_own_head_and_no_other(place, number, threads):
    make = Maker(2, torch.float32, (64, 64))
    stack = make.stack(600, bias=torch.float32)
    inputs = make.inputs([(stack,)], sinks=True)
    inputs.queries.abs_()  # so that an infinite key has no logit of -inf, which is no fault
    columns = stack.layers[inputs.layer][0].columns
    if place in columns:
        columns[place][300] = number
    elif place == "sinks":
        inputs.rule.sinks[0] = torch.nan
    else:
        getattr(inputs, place)[0, 0, 0] = number
    finite = attended(inputs)[0].isfinite()
    assert not finite[0, 0].any() and finite[1].all()


def test_logits_far_beyond_what_exp_can_hold():
    make = Maker(3, torch.float32, (64, 64))
    inputs = make.inputs([(make.stack(600),)], 2, padded=False, sinks=True)
    inputs.queries.mul_(30)
    torch.testing.assert_close(attended(inputs), reference.attend(inputs, False), atol=1e-4, rtol=0)


def test_a_step_allocates_nothing_that_grows_with_the_context(threads):
    def allocated(tokens):
        make = Maker(0, torch.float32, (64, 64), heads=8)
        whole, coded = make.stack(tokens), make.stack(tokens, *MIXED[1:3])
        inputs = make.inputs([(make.masked(whole, 0.5),), (whole,), (coded,)], window=PAST - 9)
        attended(inputs)
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            attend(inputs, FASTEST)
            by_python = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert by_python < 10_000
        return sum(max(0, x.self_cpu_memory_usage) for x in profile.events())

    assert 0 < allocated(PAST) <= 1.02 * allocated(PAST // 8)


def test_a_step_of_eight_rows_takes_about_as_few_operations_as_the_stock_models(model):
    bench = Bench(model)
    contexts = [bench.compress(f"{row} " * (20 + row), [headwise()])[0] for row in range(8)]

    def ours(count):
        decoding = bench.decoding(count, eos_token_id=None)
        answers = bench.run(Request(x, bench.question("Who?"), decoding) for x in contexts)
        assert {len(answer.ids) for answer in answers} == {count}

    def stock(count):
        generate(model, None, random_ids(8, 30).clamp(min=3), count)

    def in_four_steps(write):
        counts = []
        for count in (3, 3, 7):  # the first fills what is cached
            with OperationCounter() as counter:
                write(count)
            counts.append(counter.count)
        return counts[2] - counts[1]

    assert 0 < in_four_steps(ours) <= 1.15 * in_four_steps(stock)


def test_python_threads_may_call_it_at_once_and_get_the_same_bits(threads):
    make = Maker(4, torch.float32, (64, 64))
    stacks = all_sorts_of_rows(make)
    inputs = make.inputs(stacks, 4)
    both = [inputs, replace(inputs, queries=-inputs.queries)]
    expected = list(map(attended, both))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(attended, both * 20), expected * 20))


def test_a_copy_reads_its_own_entries():
    make = Maker(5, torch.float32, (64, 64))
    stack = make.masked(make.stack(500), 0.5)
    inputs = make.inputs([(stack,)])
    expected, twin = attended(inputs), replace(inputs, plan=copy.deepcopy(inputs.plan))
    stack.layers[inputs.layer][0].values.add_(1)
    assert torch.equal(attended(twin), expected)


def test_sending_a_stack_to_another_process_moves_nothing_that_the_kernel_reads():
    make = Maker(5, torch.float32, (64, 64))
    stacks = all_sorts_of_rows(make)
    inputs = make.inputs(stacks)
    expected = attended(inputs)
    sent = ForkingPickler.loads(ForkingPickler.dumps(stacks))
    segments = [x for own in stacks for stack in own for x in stack.all_segments()]
    assert not any(tensor.is_shared() for x in segments for tensor in x.tensors())
    assert torch.equal(attended(inputs), expected)
    torch.testing.assert_close(attended(replace(inputs, plan=AttentionPlan(sent))), expected)


def test_a_forward_mode_derivative_is_left_to_the_reference():
    make = Maker(5, torch.float32, (64, 64))
    inputs = make.inputs([(make.stack(50),)])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(inputs.queries, torch.ones_like(inputs.queries))
        assert cpu_ragged.handles(inputs) and not cpu_ragged.handles(replace(inputs, queries=dual))


@pytest.mark.parametrize("other", [{"heads": 1}, {"sizes": (8, 16)}, {"device": "meta"}])
def test_segments_that_do_not_fit_the_queries_are_never_read(other):
    make = Maker(0, torch.float32, (16, 16))
    foreign = Maker(**{"seed": 0, "dtype": torch.float32, "sizes": (16, 16)} | other).stack(9)
    assert not cpu_ragged.handles(make.inputs([(make.stack(9),), (foreign,)]))


def test_which_kernel_runs(monkeypatch):
    for name, module in {"ours": cpu_ragged, "sdpa": cpu_sdpa, "reference": reference}.items():
        monkeypatch.setattr(module, "attend", lambda *_, name=name, **__: name)
    make, many = Maker(0, torch.float32, (16, 16)), 65
    stacks = [(make.stack(50),)]
    step = make.inputs(stacks, sinks=True)
    learning = replace(step.rule, sinks=step.rule.sinks.clone().requires_grad_())
    for inputs, backend, expected in [
        (step, FASTEST, "ours"),
        (step, "sdpa", "sdpa"),
        (step, "eager", "reference"),
        (make.inputs(stacks, many), FASTEST, "sdpa"),
        (make.inputs(stacks, many, window=9), FASTEST, "ours"),
        (replace(step, queries=step.queries.clone().requires_grad_()), FASTEST, "reference"),
        (replace(step, rule=learning), FASTEST, "reference"),
        (replace(step, layout=replace(step.layout, static=True)), FASTEST, "reference"),
        (replace(step, plan=AttentionPlan([()])), FASTEST, "reference"),
    ]:
        assert attend(inputs, backend) == expected


def test_a_compiler_never_sees_the_kernel():
    make = Maker(0, torch.float32, (16, 16))
    inputs = make.inputs([(make.stack(50),)])
    compiled = torch.compile(
        lambda x: x + cpu_ragged.handles(inputs), backend="eager", fullgraph=True
    )
    assert cpu_ragged.handles(inputs) and compiled(torch.zeros(())) == 0
