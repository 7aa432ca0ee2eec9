"""TriAttention and its calibration, against the paper's series in complex numbers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import kvcomp
import presses
from tests.presses.learned.stock import insides
from tests.support.runs import compress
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
