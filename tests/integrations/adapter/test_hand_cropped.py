import pytest
import torch
from transformers import DynamicCache

import kvcomp
from tests.support.reference import assert_equal_logits, reference_greedy, reference_logits
from tests.support.runs import MASKED_BACKENDS, ask, feed, generate, go_on, left_pad
from tests.support.tiny import random_ids, tiny_model

IDS = random_ids(1, 38)


def cropped(model, kept, ids=IDS[:, :30], **inputs):
    cache = DynamicCache()
    feed(model, cache, ids, **inputs)
    for layer, positions in zip(cache.layers, kept, strict=True):
        layer.keys, layer.values = layer.keys[:, :, positions], layer.values[:, :, positions]
    return cache, [(30, [[positions] * 2 for positions in kept])]


@pytest.mark.parametrize("backend", MASKED_BACKENDS)
def test_layers_of_different_lengths_equal_the_reference(backend):
    model = tiny_model(attention=backend)
    kept = [list(range(20, 30)), list(range(30)), [0, 1, 17]]
    with pytest.raises(RuntimeError):
        feed(model, cropped(model, kept)[0], IDS[:, 30:])
    cache, evictions = cropped(model, kept)
    expected = reference_logits(model, IDS, evictions)[30:]
    assert_equal_logits(go_on(model, cache, IDS[:, 30:])[0], expected)
    with pytest.raises(ValueError, match="no record of positions"):
        kvcomp.kept_positions(cache, 0)


@pytest.mark.parametrize("lengths", [(5, 20, 9), (7, 7, 7)])
@pytest.mark.parametrize("told_by", ["attention_mask", "position_ids"])
def test_where_all_layers_were_cropped_the_caller_gives_the_length(model, lengths, told_by):
    cache, evictions = cropped(model, [list(range(n)) for n in lengths])
    hints = {"attention_mask": torch.ones(1, 38), "position_ids": torch.arange(30, 38)[None]}
    logits = ask(model, cache, IDS[:, 30:], **{told_by: hints[told_by]})
    assert_equal_logits(logits[0], reference_logits(model, IDS, evictions)[30:])


def test_generate_skips_what_the_longest_layer_saw(model):
    cache, evictions = cropped(model, [[3, 4], list(range(30)), list(range(9))])
    with kvcomp.attach(model):
        output = generate(model, cache, IDS)
    assert output[0, 38:].tolist() == reference_greedy(model, IDS, evictions, 4)


def test_cropping_inside_the_block(model):
    with kvcomp.attach(model):
        cache, evictions = cropped(model, [[3, 4], list(range(30)), []])
        logits = feed(model, cache, IDS[:, 30:])
    assert_equal_logits(logits[0], reference_logits(model, IDS, evictions)[30:])


def test_padding_or_a_window_over_unknown_positions_is_refused(model):
    kept = [[3, 4], list(range(30)), [5]]
    ids, mask = left_pad([IDS[0, :30], IDS[0, :20]])
    cache, _ = cropped(model, kept, ids, attention_mask=mask)
    with pytest.raises(kvcomp.UnsupportedError, match="padded cache was cropped"):
        ask(model, cache, ids[:, -2:], attention_mask=torch.cat([mask, mask[:, -2:]], 1))
    sliding = tiny_model("mistral")
    cache, _ = cropped(sliding, kept)
    with pytest.raises(kvcomp.UnsupportedError, match="sliding window and was cropped"):
        ask(sliding, cache, IDS[:, 30:])
    assert [layer.keys.shape[2] for layer in cache.layers] == [2, 30, 1]
