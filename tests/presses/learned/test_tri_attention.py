"""TriAttention and its calibration, against the paper's series in complex numbers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import kvcomp
import presses
from kvcomp.engine.request import Request
from tests.presses.learned.stock import insides
from tests.support.engine import Bench
from tests.support.runs import compress, kept_sets
from tests.support.stock import Reading
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline, tiny_tokenizer

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Pack my box with five dozen jugs"]
IDS = random_ids(1, 40)


def as_complex(vectors):
    """Llama pairs channel f with f + 8."""
    return vectors[..., :8].double().numpy() + 1j * vectors[..., 8:].double().numpy()


@pytest.mark.parametrize("normalize", [False, True])
def test_scores_from_calibrated_statistics(model, pipe, tmp_path, normalize):
    press = presses.TriAttentionPress(normalize_scores=normalize)
    reading = Reading(presses.calibrate(press, pipe, TEXTS, tmp_path / "w").score)
    compress(model, reading, IDS)
    samples = [insides(model, tiny_tokenizer()(x, return_tensors="pt").input_ids) for x in TEXTS]
    frequencies = model.model.rotary_emb.inv_freq.double().numpy()
    distances = 39 - np.arange(40)[:, None] + 2 ** np.arange(17)  # [T, offsets]
    for index, layer in enumerate(insides(model, IDS)):
        queries = np.concatenate([as_complex(x[index].raw_q) for x in samples], axis=1)
        scores = np.zeros((4, 40))
        for head, f in np.ndindex(4, 8):
            mean, keys = queries[head, :, f].mean(), as_complex(layer.raw_k)[head // 2, :, f]
            phases = frequencies[f] * distances + (np.angle(mean) - np.angle(keys))[:, None]
            scores[head] += abs(mean) * abs(keys) * np.cos(phases).mean(1)
            scores[head] += (abs(queries[head, :, f]).mean() - abs(mean)) * abs(keys)
        if normalize:
            scores = (scores - scores.mean(1, keepdims=True)) / scores.std(1, keepdims=True)
        expected = scores.reshape(2, 2, 40).max(1)
        np.testing.assert_allclose(reading.found[index], expected, atol=2e-3)


def test_channels_that_do_not_turn_stand_alone(tmp_path):
    model = tiny_model("phi3")  # of 16 channels, 8 turn
    press = presses.TriAttentionPress(0.5, window_size=4)
    press = presses.calibrate(press, tiny_pipeline(model), TEXTS, tmp_path / "w")
    magnitudes = load_file(press.weights)["query_magnitude"]
    np.testing.assert_allclose(magnitudes[..., :4], magnitudes[..., 4:8], rtol=1e-6)
    assert len(np.unique(magnitudes[0, 0, 8:])) == 8
    kvcomp.check_press(presses.DecodingPress(press, 3, 40), model, tiny_tokenizer())


def test_without_a_calibration_it_says_how_to_make_one(model, files):
    with pytest.raises(FileNotFoundError, match="Fit some with `kvcomp-calibrate tri_attention`"):
        compress(model, presses.TriAttentionPress(0.5), IDS)
    with pytest.raises(ValueError, match="only files from `kvcomp-calibrate tri_attention`"):
        presses.TriAttentionPress(weights=files["qfilter"])


def test_only_written_tokens_are_evicted_while_decoding(model, pipe, tmp_path):
    scorer = presses.calibrate(
        presses.TriAttentionPress(window_size=4), pipe, TEXTS, tmp_path / "w"
    )
    press = presses.DecodingPress(scorer, compression_interval=8, target_size=48)
    cache = compress(model, press, IDS[:, :30])
    with press(model):  # the question belongs to the prompt too
        model.generate(IDS, past_key_values=cache, max_new_tokens=50, min_new_tokens=50)
    for heads in kept_sets(model, cache).values():
        assert all(head[:40] == list(range(40)) and len(head) < 60 for head in heads)


def test_rows_of_a_batch_each_know_where_their_answer_begins(pipe):
    class Watching(presses.KnormPress):
        in_bulk = True

        def score(self, layer):
            starts.update(layer.positions.where(layer.written, 999).amin(1).tolist())
            return super().score(layer)

    starts = set()
    bench = Bench(pipe.model)
    [context] = bench.compress("abc", [presses.DecodingPress(Watching(), 3, 8)])
    questions = [bench.question(x) for x in ("Who?", "And why?")]
    bench.run(Request(context, x, bench.decoding(6, min_new_tokens=6)) for x in questions)
    assert starts - {999} == {context.length + len(x) for x in questions}
