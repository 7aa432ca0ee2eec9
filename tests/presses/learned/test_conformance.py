"""The learned presses, alone and inside others, keep the rules that all presses keep."""

import pytest

import kvcomp
import presses
from tests.support.engine import Bench
from tests.support.marks import slow_after
from tests.support.tiny import tiny_model, tiny_pipeline, tiny_tokenizer

CLASSES = {
    "qfilter": presses.QFilterPress,
    "expected_attention_stats": presses.ExpectedAttentionStatsPress,
    "kvzap": presses.KVzapPress,
    "fast_kvzip": presses.FastKVzipPress,
    "lukv": presses.LUKVPress,
    "restorekv": presses.RestoreKVPress,
    "tri_attention": presses.TriAttentionPress,
}
SCORERS = list(CLASSES)[:4]
WRAPPERS = {
    "ada": presses.AdaKVPress,
    "critical": presses.CriticalKVPress,
    "chunk": lambda press: presses.ChunkPress(press, 40),
    "block": lambda press: presses.BlockPress(press, 32),
    "dms": lambda press: presses.DMSPress(press, 0.05, 6, decoding=True),
    "decoding": lambda press: presses.DecodingPress(press, 3, 40),
    "decoding_ada": lambda press: presses.DecodingPress(presses.AdaKVPress(press), 3, 40),
}
PAIRS = {
    "ada": SCORERS,
    "critical": ["fast_kvzip"],  # the others give negative scores, or weigh by values already
    "chunk": ["expected_attention_stats", "kvzap"],
    "block": ["qfilter", "fast_kvzip"],
    "dms": ["kvzap", "fast_kvzip"],
    "decoding": ["qfilter", "fast_kvzip"],
    "decoding_ada": ["expected_attention_stats", "kvzap"],
}
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps. " * 2


def build(files, name, **size):
    return CLASSES[name](**(size or {"compression_ratio": 0.5}), weights=files[name])


@pytest.mark.parametrize("size", [{"compression_ratio": 0.5}, {"budget": 31}], ids=str)
@pytest.mark.parametrize("name", CLASSES)
def test_alone(files, name, size):
    kvcomp.check_press(build(files, name, **size), edits=name == "restorekv")


@pytest.mark.parametrize("sliding", slow_after(1, [False, True]))
def test_duo_attention(files, sliding):
    press = presses.DuoAttentionPress(0.5, sliding=sliding, weights=files["duo_attention"])
    kvcomp.check_press(press, kept_fraction=(0.55, 0.55))  # half of the heads keep 12 of 120


@pytest.mark.parametrize(
    ("wrapper", "name"), slow_after(1, [(x, y) for x in PAIRS for y in PAIRS[x]])
)
def test_wrapped(files, name, wrapper):
    kvcomp.check_press(WRAPPERS[wrapper](build(files, name)))


@pytest.mark.slow
def test_in_sequence(files):
    lukv = presses.LUKVPress(build(files, "kvzap"), 0.5, weights=files["lukv"])
    kvcomp.check_press(presses.ComposedPress([lukv, build(files, "fast_kvzip")]))
    duo = presses.DuoAttentionPress(0.5, weights=files["duo_attention"])
    after = presses.ComposedPress([presses.StreamingLLMPress(0.5), duo])
    kvcomp.check_press(after, kept_fraction=(0.3, 0.3))  # 60 and 12 of 120


@pytest.mark.parametrize("name", slow_after(1, list(CLASSES)[:5]))
def test_with_sliding_layers(files, name):
    kvcomp.check_press(build(files, name), tiny_model("gemma3_text"), tiny_tokenizer())


def test_senseless_pairings_are_refused(files):
    duo = presses.DuoAttentionPress(0.5, weights=files["duo_attention"])
    for inner in (duo, build(files, "lukv"), build(files, "restorekv")):
        for outer in (presses.AdaKVPress, presses.LUKVPress):
            with pytest.raises(TypeError, match="wraps a ScorerPress"):
                outer(inner)
    with pytest.raises(TypeError, match="after the whole prefill"):
        presses.DecodingPress(build(files, "restorekv"))
    with pytest.raises(TypeError, match="after the whole prefill"):
        presses.ChunkPress(build(files, "fast_kvzip"))
    with pytest.raises(kvcomp.UnsupportedError, match="no sliding window"):
        tiny_pipeline(tiny_model("mistral"))(TEXT, press=build(files, "restorekv"))


@pytest.mark.parametrize("name", list(CLASSES)[:5])
def test_chunked_prefill_meets_the_budget(pipe, files, name):
    press = build(files, name, budget=30)
    context = pipe.compress(TEXT, press=press, prefill_chunk_size=25)
    assert context.kept_fraction * context.num_tokens == pytest.approx(30, abs=0.25)


def test_a_shared_prefill_equals_each_press_alone(pipe, files):
    all_ = [build(files, name, compression_ratio=r) for name in CLASSES for r in (0.3, 0.7)]
    all_.append(presses.DuoAttentionPress(0.5, weights=files["duo_attention"]))
    bench = Bench(pipe.model)
    answers = bench.ask(bench.plans(TEXT, all_), ["Why?"], 4)
    alone = [pipe(TEXT, question="Why?", press=x, max_new_tokens=4)["answer"] for x in all_]
    assert [bench.text(answer) for [answer] in answers] == alone
