"""`CondensePress` and `FitPress`, against their formulas in float64 on the stock model."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvcomp
import presses as p
from kvcomp.attention import scores
from kvcomp.cache.dense import unpack
from kvcomp.engine import finishing, memory
from presses import _fitting
from tests.presses.test_repeating import FIRST, GO_ON, LENGTH, REPEAT, TEXT, left_by, repeating
from tests.support.engine import Bench, shapes_fed
from tests.support.marks import slow_after
from tests.support.tiny import tiny_model, tiny_pipeline

TURN = "<|im_end|>\n<|im_start|>assistant\n"
LONG = "The ferry leaves at 7:40, and then it rains all day. " * 6


def passes(model, start, stop, questions):
    """The stock model's insides in each pass about TEXT[start:stop], and the pass's weight."""
    piece = TEXT[start:stop]
    found = [(repeating(model, GO_ON + TEXT[start - 8 : start] if start else REPEAT, piece), 1)]
    if questions:
        asked = ""
        for number, (before, after, answer) in enumerate(_fitting._QUESTIONS):
            at = int(len(piece) * (number + 0.5) / 6)
            asked += before + piece[at : at + 8] + after + TURN + answer + piece[at + 8 : at + 20]
        found.append((repeating(model, *asked.split(TURN, 1)), 2))
    return found


def reference_rows(own_passes, index, head, chunk):
    """A row for each query, with the letters of docs/condense.md."""
    rows, number = [], 0
    for stock, weight in own_passes:
        queries, keys, values = (x[head] for x in stock[index])
        for token in range(LENGTH, len(keys)):
            seen = sorted({*range(FIRST), *chunk, *range(LENGTH, token + 1)})
            for q in queries[:, token]:
                total = np.exp(keys[seen] @ q / 4).sum()
                own = np.exp(keys[chunk] @ q / 4) / total
                o = np.exp(keys[seen] @ q / 4) @ values[seen] / total
                rows.append((q, weight, total, own, o, o - own @ values[chunk], number % 8 == 0))
            number += 1
    names = ("q", "w", "total", "p", "o", "r", "held_back")
    return SimpleNamespace(**dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


def ridge(inputs, targets, start, floor):
    """As one taller least-squares problem, with no normal equations."""
    own = np.square(inputs).sum(0)
    pull = np.diag(np.sqrt(0.05 * own + floor * np.sort(own)[(len(own) - 1) // 2]))
    return np.linalg.lstsq(np.vstack([inputs, pull]), np.concatenate([targets, pull @ start]))[0]


def fit(rows, keys, values):
    """The bias and the values, and whether they passed the test on the held-back queries."""
    x, m = np.exp(rows.q @ keys.T / 4) / rows.total[:, None], rows.p.sum(1)
    root, ones = (np.sqrt(rows.w) * ~rows.held_back)[:, None], np.ones(len(keys))
    t = ridge(root * x, root[:, 0] * m, ones, 0.001).clip(0.2, 20)
    z = (x @ t + 1 - m)[:, None]
    new = ridge(root * x * t / z, root * (rows.o - rows.r / z), values, 0.1)

    def error(t, values):
        outputs = ((x * t) @ values + rows.r) / (x @ t + 1 - m)[:, None]
        return (rows.w * np.square(outputs - rows.o).sum(1))[rows.held_back].sum()

    if error(t, new) < error(ones, values):
        return np.log(t), new, True
    return 0 * ones, values, False


def chunks_of(model, questions):
    return [
        (list(range(FIRST + 50)), passes(model, 0, 50, questions)),
        (list(range(FIRST + 50, LENGTH)), passes(model, 50, len(TEXT), questions)),
    ]


@pytest.mark.parametrize(
    "key_bits, questions, ratio", slow_after(1, [(3, True, 0.7), (None, False, 0.1)])
)
def test_the_fit_follows_its_formulas(monkeypatch, key_bits, questions, ratio):
    monkeypatch.setattr(scores, "_CPU_TILE_ELEMENTS", 20_000)
    model = tiny_model(attention="sdpa", initializer_range=0.1)
    pipe, inner = tiny_pipeline(model), p.KeyDiffPress(ratio)
    press = p.FitPress(inner, key_bits=key_bits, questions=questions, chunk_size=50)
    layers, unfitted, passed = left_by(pipe, press), left_by(pipe, inner), []
    for chunk, own_passes in chunks_of(model, questions):
        for index, head in np.ndindex(3, 2):
            layer, plain = layers[index], unfitted[index]
            assert layer.positions.equal(plain.positions)
            assert layer.keys.equal(plain.keys) == (key_bits is None)
            own = np.isin(layer.positions[head], chunk)
            keys, values = (x[head, own].double().numpy() for x in (layer.keys, plain.values))
            bias, values, helps = fit(reference_rows(own_passes, index, head, chunk), keys, values)
            np.testing.assert_allclose(layer.bias[head, own], bias, atol=2e-3)  # it has 16 bits
            np.testing.assert_allclose(layer.values[head, own], values, atol=1e-3)
            passed.append(helps)
    assert any(passed)


def test_a_fit_that_harms_the_held_back_queries_is_dropped_for_that_head():
    """The second head's held-back queries want the opposite of all the others."""
    ones, values = torch.ones(2, 1, 16, 1), torch.ones(2, 1, 1)
    outputs = 2 * ones
    outputs[1, :, ::8] = 0
    asked = _fitting.References(ones, ones, 0 * ones, 0 * ones, ones, outputs, 0 * ones)
    bias, values = _fitting.fitted(asked, (ones / 2).log(), values)
    assert bias[0] > 0.6 and values[0] > 1.8
    assert bias[1] == 0 and values[1] == 1


class Given(kvcomp.Press):
    def __init__(self, layers):
        self.positions = {index: layer.positions for index, layer in layers.items()}

    def compress(self, layer):
        return layer.keep(
            (layer.positions[..., None] == self.positions[layer.index][:, None]).any(2)
        )


def test_condense_keeps_the_most_attended_entries_of_all_heads_and_fits_them(model, pipe):
    options = {"key_bits": 4, "value_bits": 3, "chunk_size": 50}
    layers = left_by(pipe, p.CondensePress(1 / 8, **options))
    for chunk, own_passes in chunks_of(model, questions=True):
        kept, evicted = [], []
        for index, head in np.ndindex(3, 2):
            rows = reference_rows(own_passes, index, head, chunk)
            assert 0 in layers[index].positions[head]
            for position, score in zip(chunk, rows.w @ np.square(rows.p), strict=True):
                if position:
                    (kept if position in layers[index].positions[head] else evicted).append(score)
        assert min(kept) > max(evicted)
        share = len(kept) / sum((x.positions > 0).sum().item() for x in layers.values())
        assert share == pytest.approx(len(kept + evicted) / (6 * (LENGTH - 1)), abs=0.01)
    for index, layer in left_by(pipe, p.FitPress(Given(layers), **options)).items():
        for name in ("positions", "keys", "values", "bias"):
            present = layer.positions >= 0
            assert getattr(layer, name)[present].equal(getattr(layers[index], name)[present])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_keeping_everything_exactly_needs_no_repair(family):
    """So the references obey the model's window, cap and sink logits, as the fit's logits do."""
    pipe = tiny_pipeline(tiny_model(family))
    whole = left_by(pipe, p.KnormPress())
    for index, layer in left_by(pipe, p.FitPress(p.KnormPress())).items():
        torch.testing.assert_close(layer.values, whole[index].values, atol=1e-4, rtol=0)
        assert layer.bias.abs().max() < 1e-4


def test_the_references_are_the_models_own_attention_outputs():
    model, outputs, found = tiny_model("gpt_oss"), {}, {}
    for index, block in enumerate(model.model.layers):
        block.self_attn.o_proj.register_forward_pre_hook(
            lambda _, args, index=index: outputs.update({index: args[0][0]})
        )

    class Measuring(p.KnormPress):
        def finish(self, context):
            [chunk] = _fitting.chunks(context, 2048, questions=False)
            found.update(_fitting.measure(context, chunk)[0])

    tiny_pipeline(model).compress(TEXT, press=Measuring())
    for index in range(3):
        ours = found[index].outputs.permute(2, 0, 1, 3).flatten(1)
        torch.testing.assert_close(ours, outputs[index], atol=1e-4, rtol=0)


@pytest.mark.parametrize("byte_fraction", [1 / 2, 1 / 4, 1 / 16, 1 / 32])
@pytest.mark.parametrize("family, tokens_held", [("llama", 3 * 324), ("gemma3_text", 324 + 2 * 99)])
def test_the_stored_bytes_meet_the_target(family, tokens_held, byte_fraction):
    window = {"sliding_window": 100} if family != "llama" else {}
    pipe = tiny_pipeline(tiny_model(family, **window))
    context = pipe.compress(LONG, press=p.CondensePress(byte_fraction, chunk_size=120))
    target = byte_fraction * tokens_held * 2 * (16 + 16) * 2
    assert len(LONG) + FIRST == 324
    assert target - 30 <= context.cache_bytes <= target


def test_too_small_a_target_is_refused_with_the_smallest_that_works(pipe):
    with pytest.raises(ValueError, match="out of reach on a context of 80 tokens") as refusal:
        pipe.compress(TEXT, press=p.CondensePress(1 / 64))
    smallest = float(re.search(r"works there is ([\d.]+)\.", str(refusal.value))[1])
    context = pipe.compress(TEXT, press=p.CondensePress(smallest))
    assert context.cache_bytes <= smallest * LENGTH * 6 * 64
    with pytest.raises(ValueError, match="out of reach"):
        pipe.compress(TEXT, press=p.CondensePress(0.99 * smallest))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: p.CondensePress(32), "such as 1/32"),
        (lambda: p.CondensePress(float("nan")), "such as 1/32"),
        (lambda: p.CondensePress(key_bits=1), "key_bits must be"),
        (lambda: setattr(p.CondensePress(), "budget", 8), "its byte_fraction"),
        (lambda: p.FitPress(p.ThinKPress(0.5)), "ThinKPress changes entries"),
        (lambda: p.FitPress(p.RKVPress()), "RKVPress acts while decoding"),
        (lambda: p.FitPress("kvzip"), "wraps a Press"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        build()


def stored(context):
    layers = [unpack(context.stack.segments(index)) for index in range(3)]
    return [x[layer.positions >= 0] for layer in layers for x in (layer.keys, layer.values)]


@pytest.mark.parametrize("room, calls", [(0.25, 3), (0, 8)])
@pytest.mark.slow
def test_a_sweep_replays_once_for_all_sizes_and_for_kvzip_if_it_has_room(monkeypatch, room, calls):
    monkeypatch.setattr(finishing, "_LOG_SHARE", room)
    monkeypatch.setitem(memory._HELD_BYTES, "cpu", 0)  # as if the replays were long
    model = tiny_model(attention="sdpa")
    presses = [p.KVzipPress(0.5), p.CondensePress(1 / 8), p.CondensePress(1 / 4)]
    presses.append(p.FitPress(p.KVzipPress(0.7)))
    bench = Bench(model)
    alone = [bench.compress(TEXT, [press])[0] for press in presses]
    fed = shapes_fed(model)
    for shared, own in zip(bench.compress(TEXT, presses), alone, strict=True):
        assert all(map(torch.equal, stored(shared), stored(own)))
    assert len(fed) == calls


class Largest(torch.overrides.TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.device.type != "meta":
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.slow
def test_no_tensor_grows_faster_than_the_context():
    pipe, largest = tiny_pipeline(tiny_model(attention="sdpa", num_hidden_layers=1)), []

    class Watched(p.CondensePress):
        def finish(self, context):
            with Largest() as seen:
                super().finish(context)
            largest.append(seen.size)

    for tokens in (1000, 4000):
        pipe.compress("x" * tokens, press=Watched(1 / 8, chunk_size=500))
    assert largest[1] <= 4 * largest[0]
