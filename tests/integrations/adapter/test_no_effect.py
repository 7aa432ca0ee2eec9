"""A press that cannot have a part in a result is refused."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import DynamicCache

import kvcomp
from presses import (
    AdaKVPress,
    DecodingPress,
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


def test_a_press_on_a_cache_from_the_pipeline_is_refused(pipe):
    cache = pipe.compress("The gate is red.").to_cache(pipe.model)
    with pytest.raises(ValueError, match="KnormPress would not run"):
        compress(pipe.model, KnormPress(0.9), QUESTION, cache)


def test_a_press_that_is_never_entered_or_never_reached(model):
    with pytest.warns(UserWarning, match=r"Write `with press\(model\):`"):
        headwise()(model)
    with pytest.raises(RuntimeError, match="was not called"), headwise()(model):
        feed(tiny_model(), None, IDS)


def own_loss(logits):
    return F.cross_entropy(logits[0, :-1].float(), IDS[0, 1:])


MEASURES = {
    "labels": lambda model: model(IDS, labels=IDS, **{CACHE: DynamicCache()}),
    "shifted labels": lambda model: model(IDS, shift_labels=IDS, use_cache=True),
    "no cache": lambda model: model(IDS, use_cache=False),
    "all logits": lambda model: model(IDS).logits.log_softmax(-1),
    "own loss": lambda model: own_loss(model(IDS, **{CACHE: DynamicCache()}).logits),
    "tuple": lambda model: own_loss(model(IDS, use_cache=True, return_dict=False)[0]),
    "forward": lambda model: own_loss(model.forward(IDS, use_cache=True)["logits"]),
    "a choice": lambda model: model(IDS).logits[0, -1].argmax(),
    "one column": lambda model: model(IDS, logits_to_keep=1).logits.tolist(),
    "an ending": lambda model: model(IDS, use_cache=True, logits_to_keep=4).logits.data.sum(),
    "in a list": lambda model: torch.cat([model(IDS, use_cache=True).logits]),
    "states": lambda model: model(IDS, output_hidden_states=True).hidden_states[-1].mean(),
    "one token": lambda model: generate(model, None, IDS, count=1),
    "one more": lambda model: generate(model, DynamicCache(), IDS, count=None, max_length=31),
}


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("adapted", [False, True])
def test_a_figure_from_the_compressed_call_is_refused(model, measure, adapted):
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    with pytest.raises(ValueError, match=r"uncompressed model's.*second call"), headwise()(model):
        MEASURES[measure](model)


def test_the_decoders_output_and_a_classifiers_are_refused(model):
    classifier = transformers.LlamaForSequenceClassification(model.config).eval()
    with pytest.raises(ValueError, match="uncompressed model's"), headwise()(model):
        model.lm_head(model.model(IDS).last_hidden_state)
    with pytest.raises(ValueError, match="uncompressed model's"), headwise()(classifier):
        classifier(IDS, use_cache=True).logits.softmax(-1)


def test_a_trainer_is_refused_before_its_first_step(model, tmp_path):
    before = model.lm_head.weight.clone()
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    rows = [{"input_ids": IDS[0], "labels": IDS[0]}]
    with pytest.raises(ValueError, match="uncompressed model's"), headwise()(model):
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert model.lm_head.weight.equal(before)


def test_what_chooses_each_rows_next_token_can_be_read(model):
    ids, mask = IDS.repeat(2, 1), torch.arange(30) < torch.tensor([[30], [22]])
    plain, last = model(ids, attention_mask=mask).logits, (torch.arange(2), mask.sum(1) - 1)
    with headwise()(model):
        output = model(ids, attention_mask=mask, **{CACHE: DynamicCache()})
        assert model(IDS)[CACHE].get_seq_length() == 30
    logits = output.logits
    assert logits.shape == plain.shape and "has not touched" in repr(output)
    torch.testing.assert_close(logits[last], plain[last], atol=1e-4, rtol=0)
    torch.testing.assert_close(logits.float()[0][-1], plain[0, -1], atol=1e-4, rtol=0)
    assert logits[:, -1:].grad_fn is not None
    with pytest.raises(ValueError, match="uncompressed model's"):
        logits[:, 21].sum()


def test_the_first_chunk_of_a_stream_can_be_scored(model):
    expected = own_loss(model(IDS).logits)
    with DecodingPress(KnormPress(), 1, 8)(model):
        torch.testing.assert_close(own_loss(model(IDS, use_cache=True).logits), expected)
        with pytest.raises(ValueError, match="uncompressed model's"):
            own_loss(model(IDS).logits)


def test_the_way_that_the_refusal_names_feels_the_press_and_is_quiet(model):
    def loss(ratio):
        with KnormPress(ratio)(model):
            cache = model(IDS, use_cache=True)[CACHE]
            generate(model, None, IDS, count=2)
            return model(QUESTION, labels=QUESTION, **{CACHE: cache}).loss.item()

    assert abs(loss(0.9) - loss(0.0)) > 0.01


def test_passing_the_models_limit_is_refused_until_the_config_allows_it():
    model = tiny_model(max_position_embeddings=35)
    cache = compress(model, KnormPress(0.5), IDS)
    ask(model, cache, QUESTION)
    with pytest.raises(ValueError, match=r"reaches 36 positions.*limit is 35"):
        ask(model, cache, QUESTION[:, :1])
    with pytest.raises(ValueError, match="reaches 36"), KnormPress(0.5)(model):
        generate(model, None, IDS, count=10)
    model.config.max_position_embeddings = 40
    ask(model, cache, QUESTION)
    assert cache.get_seq_length() == 40


def test_padding_and_positions_that_a_press_frees_do_not_count_to_the_limit():
    model = tiny_model(max_position_embeddings=25)
    mask = (torch.arange(30) >= 10)[None]
    cache = compress(model, KeyRerotationPress(KnormPress(0.5)), IDS, attention_mask=mask)
    with kvcomp.attach(model):
        feed(model, cache, IDS[:, :15])
        with pytest.raises(ValueError, match="reaches 26"):
            feed(model, cache, IDS[:, :1])
