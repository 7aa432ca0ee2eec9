"""A compressed context answers as it did, or is refused, whatever is changed after it was made."""

from dataclasses import replace

import pytest
import torch
from transformers.models.llama import modeling_llama

import kvcomp
from kvcomp import CompressedContext, keys
from kvcomp.model.identity import Identity, check_same_model
from kvcomp.model.parts import ModelParts
from presses import DecodingPress, KeyDiffPress, PrefillDecodingPress
from tests.support.tiny import tiny_model, tiny_pipeline

TEXT = "The ferry leaves at 7:40 from pier 3. Tickets are sold on board."


def likelihood(pipe, context):
    return pipe.log_likelihood(context, ["pier three"], question=" Which?")[0]


def mlp(model):
    return model.model.layers[0].mlp


CHANGES = {
    "one value": (lambda m: mlp(m).up_proj.weight.data[101, 7].add_(1), "other weights"),
    "a hook": (lambda m: mlp(m).register_forward_hook(lambda _, x, y: y + 1), "other hooks"),
    "a forward": (lambda m: setattr(mlp(m), "forward", lambda x: x), "other hooks or code"),
    "torch's forward": (lambda m: setattr(mlp(m).act_fn, "forward", torch.tanh), "or code"),
    "another's forward": (
        lambda m: setattr(mlp(m), "forward", m.model.layers[1].mlp.forward),
        "or code",
    ),
    "a module": (lambda m: setattr(mlp(m), "act_fn", torch.nn.Tanh()), "other modules"),
    "a scale": (lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1), "attribute scaling"),
    "the config": (lambda m: setattr(m.config, "new_option", 1), "config new_option"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_refuses_a_context_in_memory_and_its_file(name, tmp_path):
    pipe, (change, message) = tiny_pipeline(tiny_model(intermediate_size=512)), CHANGES[name]
    chat = pipe.chat(TEXT)
    chat.context.save(tmp_path / "saved")
    with torch.no_grad():
        change(pipe.model)
    with pytest.raises(ValueError, match=message):
        chat.ask("Which?")
    with pytest.raises(ValueError, match=message):
        CompressedContext.load(tmp_path / "saved").to_cache(pipe.model)


def test_a_context_belongs_to_the_vector_that_steered_it(pipe):
    vector = torch.ones(64)
    mlp(pipe.model).register_forward_hook(lambda _, x, y: y + vector)
    context = pipe.compress(TEXT)
    assert likelihood(pipe, context) == pytest.approx(likelihood(pipe, TEXT), abs=1e-4)
    vector.data[5] = 2
    with pytest.raises(ValueError, match="other values that those read"):
        likelihood(pipe, context)


def test_watching_a_model_or_attaching_to_it_changes_nothing(pipe):
    context, seen = pipe.compress(TEXT), []
    expected = likelihood(pipe, context)
    mlp(pipe.model).register_forward_hook(lambda _, x, y: seen.append(y))
    assert likelihood(pipe, context) == likelihood(pipe, context) == expected and seen
    with kvcomp.attach(pipe.model):
        assert context.to_cache(pipe.model).get_seq_length() == context.num_tokens


def test_a_press_on_the_model_or_a_compiler_is_no_part_of_it(pipe, monkeypatch):
    context, expected = pipe.compress(TEXT), keys.of_model(pipe.model)
    with DecodingPress(KeyDiffPress(), 2, 12)(pipe.model):
        assert keys.of_model(pipe.model) == expected
        pipe.model(torch.tensor([[5]]), cache=context.to_cache(pipe.model))
    monkeypatch.setattr(modeling_llama, "__compiled_fn_1", lambda: None, raising=False)
    pipe.model.forward = torch.compile(pipe.model.forward)
    assert context.to_cache(pipe.model).get_seq_length() == context.num_tokens


def test_what_another_version_adds_to_a_model_does_not_count(pipe):
    model = pipe.model
    model.config.vision_config = {"patch_size": 14, "pad_token_id": 0}
    saved = dict(Identity(ModelParts.of(model))) | {"transformers": "an earlier one"}
    model.config.vision_config |= {"new_option": True, "pad_token_id": 1}
    model.model.norm.hidden_size = 64  # as the MLPs have
    check_same_model(saved, Identity(ModelParts.of(model)))
    model.config.vision_config["patch_size"] = 16
    with pytest.raises(ValueError, match=r"config vision_config\.patch_size"):
        check_same_model(saved, Identity(ModelParts.of(model)))


def test_the_weights_are_read_once_in_a_call_and_not_at_all_for_plain_text(pipe, monkeypatch):
    read = []
    monkeypatch.setattr(
        keys.digests, "checksums", lambda x: read.append(x.data_ptr()) or keys.checksums(x)
    )

    def times_read():
        return {read.count(x.data_ptr()) for x in pipe.model.parameters()}

    likelihood(pipe, TEXT)
    assert not read
    contexts = pipe.compress([TEXT] * 3)
    assert times_read() == {1}
    pipe(contexts, question="Which?", max_new_tokens=1)
    assert times_read() == {2}


def as_from_an_earlier_release(context):
    model = {k: x for k, x in context._context.model.items() if k != "digests"}
    return CompressedContext(replace(context._context, model=model))


def test_an_older_file_is_refused_where_its_samples_tell_nothing(pipe):
    context = as_from_an_earlier_release(pipe.compress(TEXT))
    assert likelihood(pipe, context) == pytest.approx(likelihood(pipe, TEXT), abs=1e-4)
    with pytest.raises(ValueError, match="other weights"):
        likelihood(tiny_pipeline(tiny_model(seed=1)), context)
    mlp(pipe.model).register_forward_hook(lambda _, x, y: y + 1)
    with pytest.raises(ValueError, match="did not record a model's hooks"):
        likelihood(pipe, context)
    experts = tiny_pipeline(tiny_model("mixtral"))
    with pytest.raises(ValueError, match="did not record a model's experts"):
        likelihood(experts, as_from_an_earlier_release(experts.compress(TEXT)))


def test_a_context_keeps_the_size_of_a_press_inside_its_press(pipe):
    inner = DecodingPress(KeyDiffPress(), compression_interval=2, target_size=12)
    press = PrefillDecodingPress(KeyDiffPress(0.2), inner)
    small, twin = pipe.compress([TEXT, TEXT], press=press)
    before = likelihood(pipe, small)
    inner.budget = 60
    large = pipe.compress(TEXT, press=press)
    assert likelihood(pipe, small) == before != likelihood(pipe, large)
    assert small._context.decoding_press is twin._context.decoding_press, "rows are pressed as one"


def test_a_chat_keeps_the_size_of_its_press(pipe):
    press = KeyDiffPress(budget=20)
    chats = [pipe.chat(TEXT, press=x, recompress=True) for x in (press, KeyDiffPress(budget=20))]
    press.budget = 50
    for chat in chats:
        chat.ask("Which?", max_new_tokens=2)
    assert chats[0].context.cache_bytes == chats[1].context.cache_bytes
