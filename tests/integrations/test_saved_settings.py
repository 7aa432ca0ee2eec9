"""What a checkpoint was saved or trained with works, or is named."""

import pytest
import torch

import kvcomp
from presses import KVgradPress
from tests.support.runs import ask, compress, generate, headwise
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")

IDS = random_ids(1, 30)


def answer(model, **options):
    options = {"press": headwise(), "max_new_tokens": 6, "min_new_tokens": 6, **options}
    return tiny_pipeline(model)("The gate is red.", question=" Which?", **options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"press": KVgradPress(0.5)}])
def test_the_pipeline_answers_without_dropout_or_checkpointing(options):
    model = tiny_model(attention_dropout=0.5)
    expected = answer(model, **options)
    model.train().gradient_checkpointing_enable()
    model.lm_head.eval()
    modes = [module.training for module in model.modules()]
    assert answer(model, **options) == expected
    assert [module.training for module in model.modules()] == modes


def test_the_pipeline_finds_dropout_in_a_model_that_is_not_training():
    model = tiny_model("gpt2", embd_pdrop=0.9)
    expected = answer(model)
    model.transformer.drop.train()
    assert answer(model) == expected


def test_own_calls_name_gradient_checkpointing(model):
    cache = compress(model, headwise(), IDS)
    expected = ask(model, compress(model, headwise(), IDS), IDS)
    model.train().gradient_checkpointing_enable()
    refused = pytest.raises(kvcomp.UnsupportedError, match="Gradient checkpointing makes")
    with refused, kvcomp.attach(model):
        model(IDS, cache=cache)
    with kvcomp.attach(model):
        model(IDS, labels=IDS, use_cache=False).loss.backward()  # no cache, so nothing to refuse
    assert torch.equal(ask(model.eval(), cache, IDS), expected)


@pytest.mark.parametrize("saved", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_generate_works_whatever_cache_the_model_was_saved_with(model, saved):
    def both():
        cache = compress(model, headwise(), IDS[:, :25])
        with headwise()(model):
            return [generate(model, x, IDS).tolist() for x in (None, cache)]

    expected = both()
    vars(model.generation_config).update(saved)
    assert both() == expected
    with pytest.raises(ValueError, match="use_cache=False"), kvcomp.attach(model):
        generate(model, compress(model, headwise(), IDS[:, :25]), IDS, use_cache=False)


@pytest.mark.parametrize(
    "saved",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 3},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"token_healing": True},
        {"use_cache": False},
    ],
)
def test_the_pipeline_is_greedy_whatever_the_model_was_saved_with(model, saved):
    expected = answer(model)
    vars(model.generation_config).update(saved)
    assert answer(model) == expected
