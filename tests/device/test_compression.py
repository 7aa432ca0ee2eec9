"""Compression on a pretend GPU: the kernel that scores, what is kept, and what it costs."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.attention import scores
from kvcomp.attention.gpu import fused_scores, triton_launch
from kvcomp.engine.request import Request
from presses._maths import projected_norms
from tests.support.coding import with_bias
from tests.support.engine import Bench
from tests.support.pretend import PretendCuda
from tests.support.tiny import tiny_model
from tests.support.triton_kernels import INTERPRETED

LAYERS = 3
TEXT = "The ferry leaves at 7:40, and then it rains all day. " * 2
SNAP = p.SnapKVPress(0.5, window_size=8)
NINE_CELLS = [
    press.resized(ratio)
    for press in (SNAP, p.AdaKVPress(SNAP), p.KVzipPress())
    for ratio in (0.5, 0.75, 0.9)
]
PRETEND_AND_REAL = [PretendCuda, pytest.param(nullcontext, marks=pytest.mark.gpu, id="real")]


@pytest.fixture
def cuda():
    with PretendCuda() as pretend:
        pretend.read_by_reference()
        yield pretend


def on_gpu(family="llama", dtype=torch.bfloat16, **options):
    return Bench(tiny_model(family, attention="sdpa").to("cuda", dtype), **options)


def second_time(cuda, work):
    """The counts once every kernel has been checked."""
    work()
    with cuda.counting() as counts:
        work()
    return counts


@pytest.mark.parametrize(
    "options, launches",
    [
        ({}, 1),
        ({"backend": "flash_attention_2"}, 1),
        ({"family": "gemma3_text"}, 2),  # the layers with a window, and the one without
        ({"backend": "sdpa"}, 0),
        ({"backend": "eager"}, 0),
        ({"dtype": torch.float32}, 0),
    ],
)
def test_the_score_kernel_runs_in_half_precision_unless_the_backend_says(cuda, options, launches):
    bench = on_gpu(**options)
    counts = second_time(cuda, lambda: bench.compress(TEXT, [SNAP]))
    assert counts.launches["query_lse"] == counts.launches["key_scores"] == launches
    assert not [site for site in counts.waits if "scores.py" in site]


def test_before_ampere_the_tiles_score():
    with PretendCuda(capability=(7, 5)) as cuda, cuda.counting() as counts:
        on_gpu(dtype=torch.float16).compress(TEXT, [SNAP])
    assert not counts.launches and counts.operations["_softmax"] == 1


def test_without_triton_the_tiles_score_and_that_is_logged(caplog):
    triton_launch.warn_once.cache_clear()
    with PretendCuda(triton=None) as cuda, cuda.counting() as counts:
        on_gpu().compress(TEXT, [SNAP])
    assert not counts.launches and caplog.text.count("Triton score kernel cannot run") == 1


def test_a_kernel_that_is_wrong_about_small_scores_is_a_loud_error(cuda):
    def without_the_smallest(*arguments):
        right = scores.over_queries(*arguments)
        return right * (right > right.quantile(0.3))

    cuda.computed_by(fused_scores, "over_queries", without_the_smallest)
    with pytest.raises(RuntimeError, match=r'score kernel is .* away .* backend="sdpa"'):
        on_gpu().compress(TEXT, [SNAP])


def test_a_sweep_of_nine_cells_waits_hardly_more_than_one_press(cuda):
    bench = on_gpu()
    one = second_time(cuda, lambda: bench.compress(TEXT, [SNAP]))
    nine = second_time(cuda, lambda: [x.cache_bytes for x in bench.compress(TEXT, NINE_CELLS)])
    assert one.waits.total() <= 1, one.waits
    assert nine.waits.total() <= 3, nine.waits
    assert one.operations.total() <= 110 * LAYERS and nine.operations.total() <= 350 * LAYERS
    assert nine.launches["key_scores"] == 2  # SnapKV's and KVzip's, each once for all layers


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("gpu", PRETEND_AND_REAL)
def test_a_gpu_keeps_what_a_cpu_keeps(gpu, family):
    """Each has ways of its own to mask, sort and select."""
    presses = [*NINE_CELLS[::2], p.ObservedAttentionPress(0.5), p.BlockPress(SNAP, 20)]

    def kept(device):
        bench = Bench(tiny_model(family).to(device, torch.float64))
        contexts = [*bench.compress(TEXT, presses), *bench.compress(TEXT, presses[2:3])]
        segments = [x for context in contexts for x in context.stack.copied_out().all_segments()]
        return [(x.lengths, x.positions.tolist()) for x in segments]

    with gpu():
        actual = kept("cuda")
    assert actual == kept("cpu")


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("gpu", PRETEND_AND_REAL)
def test_products_on_tensor_cores_are_not_rounded_to_half_precision(gpu, order):
    compared = []

    class Compare(kvcomp.Press):
        def compress(self, layer):
            exact = layer.values.double()[:, None] @ layer.output_projection.double()
            compared.append((projected_norms(layer, order).double(), exact.norm(order, dim=-1)))
            return layer

    with gpu():
        on_gpu().compress(TEXT, [Compare()])
    torch.testing.assert_close(*compared[0], rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:divide by zero")  # the LSE of no keys is -inf
@pytest.mark.parametrize(
    "gpu",
    [
        pytest.param(lambda: PretendCuda(triton="interpreter"), marks=INTERPRETED, id="pretend"),
        PRETEND_AND_REAL[1],
    ],
)
def test_the_kernel_itself_scores_a_ragged_biased_section_as_the_tiles_do(gpu):
    compared = []

    class Compare(kvcomp.Press):
        def compress(self, layer):
            view = with_bias(p.AdaKVPress(p.KnormPress(0.5)).compress(layer)).section(20, 90)
            weights = torch.cat(list(view.attention_weights(last=50)), dim=2)
            compared.append((view.attention_sums(50), weights.sum(2)))
            compared.append((view.attention_peaks(50), weights.amax(2)))
            return layer

    spying = mock.patch.object(triton_launch, "launch", wraps=triton_launch.launch)
    with gpu(), spying as launch:
        on_gpu("gemma3_text").compress(TEXT, [Compare()])
    assert launch.call_count >= 2 * len(compared) > 0
    for actual, expected in compared:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_step_with_no_graph_waits_once_and_has_few_operations(cuda, rows):
    bench = on_gpu(cuda_graphs=False)
    contexts = [bench.compress(TEXT[row:], [p.AdaKVPress(SNAP)])[0] for row in range(rows)]

    def answer(steps):
        decoding = bench.decoding(steps, eos_token_id=[])
        requests = [Request(x, bench.question("When?"), decoding) for x in contexts]
        with cuda.counting() as counts:
            assert all(len(x.ids) == steps for x in bench.run(requests))
        return counts

    _, short, long = answer(2), answer(2), answer(3)
    assert long.waits.total() - short.waits.total() == 1
    assert long.operations.total() - short.operations.total() <= 80 * LAYERS
