"""The tested families that are listed in docs/models.md."""

import pytest
import torch
import transformers
from transformers import StaticCache

import kvcomp
from presses import AdaKVPress, KeyRerotationPress, KnormPress, SnapKVPress, StreamingLLMPress
from tests.support.reference import assert_equal_logits, reference_greedy, reference_logits
from tests.support.runs import (
    ask,
    check_against_reference,
    compress,
    feed,
    generate,
    headwise,
    kept_sets,
    left_pad,
)
from tests.support.tiny import FAMILIES, random_ids, tiny_model, tiny_pipeline

IDS = random_ids(1, 48)
UNLISTED = ["granite", "cohere", "starcoder2", "gpt_neox"]
every_family = pytest.mark.parametrize("family", [*FAMILIES, *UNLISTED])
# One family for each kind of layer. In the tests that take longest, the others are `slow`.
KINDS = ("llama", "gemma3_text", "qwen3_5_text", "gemma4_text", "llama4_text", "deepseek_v3")
every_kind = pytest.mark.parametrize(
    "family",
    [x if x in KINDS else pytest.param(x, marks=pytest.mark.slow) for x in [*FAMILIES, *UNLISTED]],
)
both_backends = pytest.mark.parametrize("backend", ["eager", "sdpa"])


@every_family
@both_backends
@pytest.mark.parametrize("static", [False, True])
def test_equals_the_reference(family, backend, static):
    model = tiny_model(family)
    cache = StaticCache(config=model.config, max_cache_len=64) if static else None
    press = AdaKVPress(SnapKVPress(0.8, window_size=3))
    check_against_reference(model, press, IDS, 40, backend, cache)


@every_family
@both_backends
@pytest.mark.slow
def test_a_padded_row_equals_that_row_alone(family, backend):
    model, contexts = tiny_model(family), [random_ids(9), random_ids(30, seed=1)]
    questions = [random_ids(n, seed=n) for n in ((3, 3) if "qwen3_5" in family else (8, 3))]
    ids, mask = left_pad(contexts)
    cache = compress(model, headwise(0.7), ids, backend=backend, attention_mask=mask)
    ids, mask = left_pad(questions)
    logits = ask(model, cache, ids, backend, attention_mask=mask)
    for row, (context, question) in enumerate(zip(contexts, questions, strict=True)):
        kept = kept_sets(model, compress(model, headwise(0.7), context[None]))
        expected = reference_logits(model, torch.cat([context, question]), [(len(context), kept)])
        assert_equal_logits(logits[row, -len(question) :], expected[len(context) :])


@every_kind
def test_generate(family):
    model = tiny_model(family)
    evictions = [(48, kept_sets(model, compress(model, headwise(0.8), IDS)))]
    with headwise(0.8)(model):
        output = generate(model, None, IDS, 3)
    assert output[0, 48:].tolist() == reference_greedy(model, IDS, evictions, 3)


@every_kind
@pytest.mark.slow
def test_the_pipeline_with_a_saved_context_and_several_questions(family, tmp_path):
    model, questions = tiny_model(family), ["a?", "why not?", "b?"]
    pipe = tiny_pipeline(model)
    pipe.compress("Some text to read.", press=headwise()).save(tmp_path / "context")
    context = kvcomp.CompressedContext.load(tmp_path / "context")
    evictions = [(context.num_tokens, kept_sets(model, context.to_cache(model)))]
    answers = pipe(context, questions=questions, max_new_tokens=3, eos_token_id=[])["answers"]
    for question, answer in zip(questions, answers, strict=True):
        message = [{"role": "user", "content": f"Some text to read.{question}"}]
        ids = pipe.tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
        expected = reference_greedy(model, torch.tensor(ids), evictions, 3)
        assert answer == pipe.tokenizer.decode(expected, skip_special_tokens=True)


@every_family
@both_backends
@pytest.mark.slow
def test_a_plain_cache_under_attach_equals_the_stock_model(family, backend):
    model = tiny_model(family)
    cache = transformers.DynamicCache(config=model.config)
    logits = torch.cat([ask(model, cache, part, backend) for part in IDS.split([30, 17, 1], 1)], 1)
    assert_equal_logits(logits, feed(model, None, IDS))


def test_a_sliding_layer_spends_its_budget_inside_the_window():
    model = tiny_model("gemma3_text")
    kept = kept_sets(model, compress(model, StreamingLLMPress(budget=20), IDS))
    assert kept[0] == [list(range(37, 48))] * 2
    assert kept[1] == [[0, 1, 2, 3, *range(32, 48)]] * 2


def test_recurrent_layers_refuse_padding_after_a_token():
    model = tiny_model("qwen3_5_text")
    cache = compress(model, headwise(), IDS)
    with pytest.raises(kvcomp.UnsupportedError, match="recurrent layers cannot skip"):
        ask(model, cache, IDS[:, :3], attention_mask=torch.tensor([[0, 1, 1]]))


@pytest.mark.parametrize(
    "family, settings, name",
    [
        ("gemma4_text", {"num_kv_shared_layers": 5}, "shared KV that none of its own layers"),
        ("bloom", {"head_dim": None}, "attention interface"),
        ("recurrent_gemma", {"lru_width": 64}, "neither attend nor|state outside the cache"),
        ("minimax", {}, "state outside the cache"),
        ("doge", {}, "builds its own masks"),
        ("roberta", {"is_decoder": True}, "counts positions from its padding id"),
        ("diffllama", {}, "does not attend to the keys and values that it caches"),
    ],
)
def test_other_architectures_are_refused_by_name(family, settings, name):
    with pytest.raises(kvcomp.UnsupportedError, match=name):
        compress(tiny_model(family, **settings), headwise(), IDS)


def test_mamba_1_layers_take_single_steps_and_refuse_a_question():
    model = tiny_model("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1)
    cache = compress(model, headwise(), IDS[:, :40])
    evictions = [(40, kept_sets(model, cache))]
    with pytest.raises(kvcomp.UnsupportedError, match="forget the cached context"):
        ask(model, cache, IDS[:, 40:])
    with pytest.raises(kvcomp.UnsupportedError, match="forget the cached context"):
        tiny_pipeline(model)("The gate is red.", question=" Which colour?")
    expected = reference_logits(model, IDS[:, :41], evictions)[40:]
    assert_equal_logits(ask(model, cache, IDS[:, 40:41])[0], expected)


def test_longrope_is_exact_on_either_side_of_its_switch_and_refused_across_it():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=32, rope_parameters=rope)
    check_against_reference(model, headwise(), IDS[:, :30], 20)
    check_against_reference(model, headwise(), IDS, 40)
    cache = transformers.DynamicCache(config=model.config)
    with headwise()(model):
        output = generate(model, cache, IDS)
        with pytest.raises(kvcomp.UnsupportedError, match="one side of that length"):
            generate(model, None, IDS[:, :30], 8)
    evictions = [(48, kept_sets(model, cache, before=48))]
    assert output[0, 48:].tolist() == reference_greedy(model, IDS, evictions, 4)
    with pytest.raises(kvcomp.UnsupportedError, match="longrope RoPE changes"):
        ask(model, compress(model, headwise(), IDS[:, :30]), IDS[:, 30:])
    closing_gaps = KeyRerotationPress(KnormPress(0.8))
    with pytest.raises(kvcomp.UnsupportedError, match="moved the positions across"):
        ask(model, compress(model, closing_gaps, IDS[:, :40]), IDS[:, 40:])
    with pytest.raises(kvcomp.UnsupportedError, match="moved the positions across"):
        tiny_pipeline(model)("x" * 40, press=closing_gaps)


@pytest.mark.parametrize("other", ["disk", pytest.param(0, marks=pytest.mark.gpu)])
def test_device_map(model_folder, tmp_path, other):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": other, "model.layers.2": "cpu"}
    load = transformers.AutoModelForCausalLM.from_pretrained
    spread, whole = (
        load(model_folder, device_map=places, offload_folder=tmp_path),
        load(model_folder),
    )
    cache = compress(spread, headwise(), IDS[:, :40])
    expected = reference_logits(whole, IDS, [(40, kept_sets(whole, cache))])[40:]
    assert_equal_logits(ask(spread, cache, IDS[:, 40:])[0], expected)

    pipe = tiny_pipeline(whole)
    context = pipe.compress("Some text to read.", press=headwise())
    other_pipe = kvcomp.KVPressPipeline(model=spread, tokenizer=pipe.tokenizer)
    assert other_pipe(context, question="?", max_new_tokens=5) == pipe(
        context, question="?", max_new_tokens=5
    )
