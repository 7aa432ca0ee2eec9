"""A press that cannot have a part in a result is refused, or the user is told."""

import pytest
import torch
from transformers import DynamicCache

import kvcomp
from presses import (
    AdaKVPress,
    KeyRerotationPress,
    KnormPress,
    PerLayerCompressionPress,
    SnapKVPress,
)
from tests.support.runs import CACHE, ask, compress, feed, generate, headwise
from tests.support.tiny import random_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS, QUESTION = random_ids(1, 30), random_ids(1, 5, seed=1)


@pytest.mark.parametrize(
    "build",
    [
        lambda other: KnormPress(0.9 if other else 0.1),
        lambda other: AdaKVPress(SnapKVPress(0.5) if other else KnormPress(0.5)),
        lambda other: AdaKVPress(SnapKVPress(0.5, window_size=2 + other)),
        lambda other: PerLayerCompressionPress(KnormPress(), [0.1, 0.2, 0.9 * other]),
    ],
)
def test_a_cache_goes_on_under_an_equal_press_and_no_other(model, build):
    cache = compress(model, build(False), IDS)
    compress(model, build(False), QUESTION, cache)
    with pytest.raises(ValueError, match="with other settings"):
        compress(model, build(True), QUESTION, cache)
    assert cache.get_seq_length() == 35


def test_a_ratio_that_is_assigned_after_the_compression_is_refused(model):
    press, cache = KnormPress(0.1), DynamicCache()
    with press(model):
        feed(model, cache, IDS)
        press.compression_ratio = 0.9
        with pytest.raises(ValueError, match="with other settings"):
            feed(model, cache, QUESTION)


def test_a_press_on_a_cache_from_the_pipeline_warns(pipe):
    cache = pipe.compress("The gate is red.").to_cache(pipe.model)
    with pytest.warns(UserWarning, match="KnormPress does not run"):
        compress(pipe.model, KnormPress(0.9), QUESTION, cache)


def test_a_press_that_is_never_entered_or_never_reached_warns(model):
    with pytest.warns(UserWarning, match=r"Write `with press\(model\):`"):
        headwise()(model)
    with pytest.warns(UserWarning, match="was not called"), headwise()(model):
        feed(tiny_model(), None, IDS)


@pytest.mark.parametrize(
    "measure",
    [
        lambda model: model(IDS).logits,
        lambda model: model(IDS, logits_to_keep=1).logits,
        lambda model: model(IDS, labels=IDS, **{CACHE: DynamicCache()}).loss,
        lambda model: model.model(IDS).last_hidden_state,
        lambda model: generate(model, None, IDS, count=1),
        lambda model: generate(model, DynamicCache(), IDS, count=1),
        lambda model: generate(model, None, IDS, count=None, max_length=31),
    ],
)
def test_a_figure_from_the_compressed_call_warns(model, measure):
    plain = measure(model)
    with pytest.warns(UserWarning, match="uncompressed model's.*second call"), headwise()(model):
        torch.testing.assert_close(measure(model), plain, atol=1e-4, rtol=0)


def test_the_way_that_the_warning_names_feels_the_press_and_is_quiet(model):
    def loss(ratio):
        with KnormPress(ratio)(model):
            cache = model(IDS, use_cache=True)[CACHE]
            generate(model, None, IDS, count=2)
            return model(QUESTION, labels=QUESTION, **{CACHE: cache}).loss.item()

    assert abs(loss(0.9) - loss(0.0)) > 0.01


def test_passing_the_models_limit_warns_once_for_each_cache():
    model = tiny_model(max_position_embeddings=35)
    cache = compress(model, KnormPress(0.5), IDS)
    ask(model, cache, QUESTION)
    with pytest.warns(UserWarning, match="reaches 36 positions.*limit is 35"):
        ask(model, cache, QUESTION[:, :1])
    ask(model, cache, QUESTION)
    with pytest.warns(UserWarning, match="reaches 36") as caught, KnormPress(0.5)(model):
        generate(model, None, IDS, count=10)
    assert len(caught) == 1


def test_padding_and_positions_that_a_press_frees_do_not_count_to_the_limit():
    model = tiny_model(max_position_embeddings=25)
    mask = (torch.arange(30) >= 10)[None]
    cache = compress(model, KeyRerotationPress(KnormPress(0.5)), IDS, attention_mask=mask)
    with kvcomp.attach(model):
        feed(model, cache, IDS[:, :15])
        with pytest.warns(UserWarning, match="reaches 26"):
            feed(model, cache, IDS[:, :1])
