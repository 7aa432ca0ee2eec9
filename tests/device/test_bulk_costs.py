"""What presses cost the host, with the 32 layers and 8 KV heads of an 8B model."""

from unittest import mock

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.attention.gpu import triton_launch
from kvcomp.engine import memory, prefill
from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Request
from kvcomp.errors import Failure
from tests.device.test_compression import NINE_CELLS, SNAP
from tests.press.test_checks import NanInLayerOne, TripsOverNan
from tests.presses.test_bulk import text_of
from tests.support.engine import Bench
from tests.support.pretend import PretendCuda
from tests.support.tiny import tiny_model

THIN = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
EIGHT_B = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, **THIN}


@pytest.fixture
def cuda():
    """The kernels' checks on first use, which wait too, are left out."""
    trusted = mock.patch.object(triton_launch, "passes_first_use", lambda *_: True)
    with PretendCuda() as pretend, trusted:
        pretend.read_by_reference()
        yield pretend


def on_gpu(family="llama", keep_going=False, **sizes):
    model = tiny_model(family, attention="sdpa", **sizes).to("cuda", torch.bfloat16)
    bench = Bench(model, keep_going=keep_going)
    assert bench.engine.runtime.model_identity  # which is read from the device once
    return bench


def counted(cuda, bench, texts, presses):
    with cuda.counting() as counts:
        answers = bench.run(Request(x) for text in texts for x in bench.plans(text, presses))
        assert all(x.context.cache_bytes for x in answers)
    return counts


@pytest.mark.parametrize(
    "press, most",
    [
        (SNAP, 400),
        (p.AdaKVPress(SNAP), 600),
        pytest.param(p.KVzipPress(0.5), 1500, marks=pytest.mark.slow),
        pytest.param(p.CondensePress(1 / 2, effort="low"), 4000, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_operations_that_a_press_adds_to_each_of_eight_short_contexts(
    cuda, monkeypatch, press, most
):
    encode = kvcomp.ContextView.encode  # a real tokenizer takes about four bytes to a token
    monkeypatch.setattr(kvcomp.ContextView, "encode", lambda *given: encode(*given)[::4])
    bench, texts = on_gpu(**EIGHT_B), [text_of(20 + seed, seed) for seed in range(8)]
    plain, pressed = (counted(cuda, bench, texts, [x]).operations.total() for x in (None, press))
    assert 0 < (pressed - plain) / len(texts) <= most


@pytest.mark.parametrize("bulk_bytes", [2**30, 2**17])
def test_a_prefill_for_nine_cells_waits_three_times(cuda, monkeypatch, bulk_bytes):
    """The smaller bound cuts the layers into groups, as a long context does."""
    monkeypatch.setitem(memory._BULK_BYTES, "other", bulk_bytes)
    counts = counted(cuda, on_gpu(**EIGHT_B), [text_of(40, 0)], NINE_CELLS)
    assert counts.waits.total() <= 3, counts.waits
    assert (counts.launches["key_scores"] > 2) == (bulk_bytes < 2**30)


class Threshold(kvcomp.ScorerPress):
    """It declares nothing, and only the device knows how much it keeps."""

    def score(self, layer):
        return layer.keys[..., 0]

    def compress(self, layer):
        return layer.keep(self.scores(layer) > 0)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_press_that_declares_nothing_does_not_wait_in_a_layer_either(cuda, family):
    counts = counted(
        cuda, on_gpu(family, **EIGHT_B), [text_of(20, 0), text_of(30, 1)], [Threshold()]
    )
    assert counts.waits.total() == 2, counts.waits  # the checks, and the heads' lengths


@pytest.mark.parametrize(
    "press", [p.SnapKVPress(0.9), p.AdaKVPress(p.KnormPress(0.9)), Threshold()]
)
@pytest.mark.slow
def test_a_long_prefill_takes_at_most_four_times_the_bound_more(cuda, monkeypatch, press):
    bench, bound = on_gpu(**EIGHT_B), 2**18

    def peak(bulk_bytes):
        monkeypatch.setitem(memory._BULK_BYTES, "other", bulk_bytes)
        torch.cuda.reset_peak_memory_stats()
        bench.compress(text_of(100, 0), [press])
        return torch.cuda.max_memory_allocated()

    layer_by_layer = peak(1)
    assert layer_by_layer < peak(bound) <= layer_by_layer + 4 * bound


def test_a_check_that_is_put_off_fails_every_cell_that_shares_the_score_and_no_other(cuda):
    presses = [NanInLayerOne(0.2), p.KnormPress(0.5), p.AdaKVPress(NanInLayerOne(0.5))]
    bench = on_gpu(keep_going=True)
    first, good, last = prefill.compress(bench.engine.runtime, bench.plans("Pier 3.", presses))
    for failure in (first, last):
        assert "NanInLayerOne.score, in layer 1, returned NaN" in failure.message
    assert not isinstance(good, Failure)


class NanInLayerTwo(kvcomp.ScorerPress):
    in_bulk = True

    def score(self, layer):
        scores = layer.keys[..., 0].float().view(len(layer.indices), -1)
        scores[layer.indices.index(2), :5] = torch.nan
        return scores.view_as(layer.positions)


@pytest.mark.parametrize(
    "press, message",
    [
        (TripsOverNan(0.5), r"TripsOverNan\.score, in layer 1, returned NaN"),
        (NanInLayerTwo(0.5), r"NanInLayerTwo\.score, in layer 2, returned NaN for 5 entries"),
    ],
)
def test_a_check_that_is_put_off_names_its_layer(cuda, press, message):
    with pytest.raises(ValueError, match=message):
        on_gpu().compress("Pier 3.", [press])


@pytest.mark.parametrize("press", [p.TurboQuantPress(), p.KIVIPress(2, 8, 8)])
@pytest.mark.parametrize("in_turns", [False, True])
@pytest.mark.slow
def test_rounding_is_linear_in_chunks_and_turns(cuda, press, in_turns):
    bench = on_gpu(num_hidden_layers=1)

    def operations(count):
        with cuda.counting() as counts:
            if in_turns:
                [context] = bench.compress(text_of(32, 0), [press])
                for turn in range(1, count):
                    said = bench.prompt(text_of(32, turn))
                    context = bench.engine.extend(context, said, press, recompress=True)
            else:
                bench.compress(text_of(32 * count, 0), [press], chunk_size=32)
        return counts.operations.total()

    assert operations(20) <= 15 * operations(2)


@pytest.mark.slow
@pytest.mark.parametrize("press", [p.H2OPress(budget=30), p.KVzipPress(budget=30)])
def test_protection_stays_in_bulk_and_waits_only_to_read_its_checks_after_a_call(cuda, press):
    bench, found = on_gpu(), []
    prompts = [bench.builder.context(text_of(40, x), None, "It", "Be brief.") for x in range(2)]
    for own in (press, kvcomp.ProtectedPress(press)):
        plans = [PlannedContext(x, own, template=bench.template) for x in prompts]
        with cuda.counting() as counts:
            bench.ask(plans, ["When?"], 3)
        found.append(counts)
    plain, protected = found
    assert protected.launches["key_scores"] == plain.launches["key_scores"]
    added = protected.waits - plain.waits
    assert all("transfer.py" in place for place in added)
    assert added.total() <= 4  # the prefill, and three steps
