"""Each of peft's methods is honoured, or refused by name."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import kvcomp
from kvcomp.model.peft_adapters import SavedAdapter, check_runs_in_engine
from presses import KnormPress, KVzipPress, QFilterPress, calibrate
from tests.support.marks import no_warnings
from tests.support.reference import assert_equal_logits, reference_logits
from tests.support.runs import CACHE, compress, headwise, kept_sets, left_pad, model_state
from tests.support.stock import Reading
from tests.support.tiny import random_ids, tiny_config, tiny_model, tiny_pipeline
from tests.tuned.adapters import (
    HONOURED,
    NEED_THE_WRAPPER,
    NO_CACHE,
    as_if_trained,
    config_of,
    tuned_model,
)
from tests.tuned.answers import (
    ASK,
    OTHER,
    PLAIN,
    REPLY,
    TEXT,
    TOKENIZER,
    likelihood,
    masked_likelihood,
    own_answer,
    own_likelihood,
)

QUICK = ["DoRA", "PROMPT_TUNING", "CPT", "ADAPTION_PROMPT"]


def close(value):
    return pytest.approx(value, abs=1e-4)


def quick_or_slow(kinds):
    return [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in kinds]


def check_honoured(model):
    pipe = tiny_pipeline(model)
    found = pipe.log_likelihood([TEXT, OTHER], [REPLY], **PLAIN)  # of two lengths, in one call
    assert found == [[close(own_likelihood(model, text))] for text in (TEXT, OTHER)]
    assert found[0] != [close(own_likelihood(tiny_model()))]
    assert pipe(TEXT, max_new_tokens=4, **PLAIN)["answer"] == own_answer(model, TEXT + ASK)
    context = pipe.compress(TEXT, press=headwise(), use_chat_template=False)
    assert likelihood(pipe, context) == close(masked_likelihood(model, context))
    assert likelihood(pipe, context) != close(found[0][0])


@pytest.mark.parametrize("kind", quick_or_slow(HONOURED))
def test_the_pipeline_equals_the_wrapper_and_the_masked_reference(kind):
    check_honoured(tuned_model(kind))


def test_a_mixed_model_is_honoured():
    model = peft.get_peft_model(tiny_model(attention="sdpa"), config_of("LORA"), mixed=True)
    model.add_adapter("second", config_of("LOHA"))
    model.set_adapter(["default", "second"])
    check_honoured(as_if_trained(model))


def test_prompt_tuning_over_lora_is_honoured():
    lora = tuned_model("LORA").get_base_model()
    check_honoured(tuned_model("PROMPT_TUNING", lora))


@no_warnings
def test_every_method_of_peft_that_lies_in_the_layers_is_known():
    for kind in {x.value for x in peft.PeftType} & set(HONOURED) - {
        "PROMPT_TUNING",
        "P_TUNING",
        "CPT",
    }:
        check_runs_in_engine([peft.PeftConfig(task_type="CAUSAL_LM", peft_type=kind)])


def test_a_method_that_is_not_known_is_refused():
    config = config_of("LORA")
    config.peft_type = "NEXT_YEARS"
    with pytest.raises(kvcomp.UnsupportedError, match="does not know"):
        check_runs_in_engine([config])


def wrapped(kind, folder):
    if kind != "XLORA":
        return tuned_model(kind)
    tuned_model("LORA").save_pretrained(folder)
    return tuned_model(kind, tiny_model(use_cache=False), adapters={"0": str(folder)})


@pytest.mark.parametrize(("kind", "name"), (NEED_THE_WRAPPER | NO_CACHE).items())
def test_the_rest_are_refused_by_name(kind, name, tmp_path):
    model = wrapped(kind, tmp_path)
    with pytest.raises(kvcomp.UnsupportedError, match=name):
        tiny_pipeline(model)
    if kind in NO_CACHE:
        with pytest.raises(kvcomp.UnsupportedError, match=name), KnormPress(0.5)(model):
            pass


def test_only_the_adapter_in_force_is_refused():
    model = tuned_model("LORA")
    model.add_adapter("activated", config_of("ALORA"))
    pipe = tiny_pipeline(model.eval())
    assert likelihood(pipe) == close(own_likelihood(model))
    model.set_adapter("activated")
    with pytest.raises(kvcomp.UnsupportedError, match="activated LoRA"):
        likelihood(pipe)


@pytest.mark.parametrize("kind", ["ALORA", "POLY", "MULTITASK_PROMPT_TUNING", "PROMPT_TUNING"])
@torch.no_grad()
def test_a_with_block_equals_the_masked_reference(kind):
    model, ids = tuned_model(kind), random_ids(1, 24)
    ids[0, 14:16] = torch.tensor([9, 10])  # which invoke the activated LoRA
    task = {"task_ids": torch.tensor([1])} if kind in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    asked = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with headwise()(model):
        output = model.generate(input_ids=ids, do_sample=False, **task, **asked)
    length = 24 + getattr(model.active_peft_config, "num_virtual_tokens", 0)
    kept = kept_sets(model, output[CACHE], before=length)
    assert sum(map(len, kept[0])) < length
    expected = reference_logits(model, output.sequences, [(length, kept)], **task)
    assert_equal_logits(torch.cat(output.logits), expected[length - 1 : -1])


def test_lily_under_a_press_that_keeps_all_is_as_without():
    """Its output depends on how the tokens are split into calls, so no one pass is a reference."""
    model = tuned_model("LILY")
    with KnormPress(0.0)(model):
        answer = own_answer(model, TEXT)
    assert answer == own_answer(model, TEXT)


def test_a_replay_under_activated_lora_is_refused():
    model = tuned_model("ALORA")
    press = KVzipPress(0.5)(model, tokenizer=TOKENIZER)
    with pytest.raises(kvcomp.UnsupportedError, match="activated LoRA"), press:
        own_answer(model, TEXT)


@pytest.mark.parametrize("kind", ["ALORA", "POLY"])
def test_a_layer_that_is_set_up_for_a_batch_is_not_run_on_one_row(kind):
    model, ids = tuned_model(kind), random_ids(2, 12)
    ids[:, 4:6] = torch.tensor([9, 10])
    task = {"task_ids": torch.tensor([0, 1])} if kind == "POLY" else {}
    compress(model, KnormPress(0.5), ids, **task)
    with pytest.raises(kvcomp.UnsupportedError, match=f"{NEED_THE_WRAPPER[kind]} .* all 2 rows"):
        compress(model, Reading(lambda layer: layer.keys_before_rope), ids, **task)


class TestVirtualTokens:
    @pytest.fixture
    def model(self):
        return tuned_model("PROMPT_TUNING")

    def test_they_stand_before_the_chat_template_and_only_once_in_a_conversation(self, pipe):
        chat = pipe.chat(TEXT, max_new_tokens=3)
        first = chat.ask(ASK)
        turns = chat.context._context.prompt.tokens.ids[5:]
        assert TOKENIZER.decode(turns).startswith(f"<|im_start|>user\n{TEXT}")
        said = [{"role": "user", "content": TEXT + ASK}]
        text = TOKENIZER.apply_chat_template(said, add_generation_prompt=True, tokenize=False)
        assert first == own_answer(pipe.model, text, 3)
        asked = "\n<|im_start|>user\nSo?<|im_end|>\n<|im_start|>assistant\n"
        rest = TOKENIZER.encode(asked + REPLY)
        logits = pipe.model(input_ids=torch.cat([turns, torch.tensor(rest)])[None]).logits[0]
        expected = logits[-4:-1].log_softmax(-1)[range(3), rest[-3:]].sum().item()
        assert pipe.log_likelihood(chat.context, [REPLY], question="So?") == [close(expected)]

    @pytest.mark.parametrize("options", [{"num_beams": 2}, {"repetition_penalty": 2.0}])
    def test_generation_options(self, pipe, options):
        answer = pipe(TEXT, max_new_tokens=4, **PLAIN, **options)["answer"]
        assert answer == own_answer(pipe.model, TEXT + ASK, **options)

    def test_chunks_and_truncation(self, pipe):
        with pytest.warns(UserWarning, match="cut off"):
            context = pipe.compress(
                TEXT, prefill_chunk_size=3, max_context_length=9, use_chat_template=False
            )
        assert context.num_tokens == 5 + 9
        assert likelihood(pipe, context) == close(own_likelihood(pipe.model, TEXT[:9]))

    def test_a_saved_context_belongs_to_them(self, model, pipe, tmp_path):
        pipe.compress(TEXT, use_chat_template=False).save(tmp_path / "saved")
        context = kvcomp.CompressedContext.load(tmp_path / "saved")
        same = tiny_pipeline(tuned_model("PROMPT_TUNING"))
        assert likelihood(same, context) == close(own_likelihood(model))
        with model.disable_adapter():
            assert likelihood(pipe) == close(own_likelihood(tiny_model()))
            with pytest.raises(ValueError, match=r"5 virtual tokens .*, not none"):
                likelihood(pipe, context)
        as_if_trained(model)
        assert likelihood(pipe) == close(own_likelihood(model))
        with pytest.raises(ValueError, match="virtual tokens"):
            likelihood(pipe, context)

    def test_a_press_that_repeats_the_context_names_them(self, pipe):
        with pytest.raises(kvcomp.UnsupportedError, match="virtual tokens"):
            pipe.compress(TEXT, press=KVzipPress(0.5))

    def test_a_padded_batch_is_as_its_rows_alone(self, model):
        rows = [random_ids(20), random_ids(14, seed=1)]
        ids, mask = left_pad(rows)
        options = {"max_new_tokens": 3, "do_sample": False}
        with headwise()(model):
            together = model.generate(input_ids=ids, attention_mask=mask, **options)
            alone = [model.generate(input_ids=row[None], **options)[0, -3:] for row in rows]
        assert together[:, -3:].equal(torch.stack(alone))

    def test_the_wrapper_may_not_add_them_to_a_compressed_cache_again(self, model):
        ids, before = random_ids(1, 24), model_state(model)
        cache = compress(model, headwise(), ids[:, :20])
        with kvcomp.attach(model):
            with pytest.raises(kvcomp.UnsupportedError, match="get_base_model"):
                model(ids[:, 20:], **{CACHE: cache})
            with pytest.raises(kvcomp.UnsupportedError, match="get_base_model"):
                model.generate(input_ids=ids, max_new_tokens=2, **{CACHE: cache})
            kept = kept_sets(model, cache)
            logits = model.get_base_model()(ids[:, 20:], **{CACHE: cache}).logits[0]
        assert_equal_logits(logits.detach(), reference_logits(model, ids, [(25, kept)])[25:])
        assert [x[:3] for x in model_state(model)[0]] == [x[:3] for x in before[0]]


@pytest.mark.parametrize(
    ("kind", "options"), [("GRALORA", {}), ("LORA", {"target_modules": ["lm_head"]})]
)
def test_a_context_belongs_to_all_of_an_adapters_weights(kind, options):
    model = tuned_model(kind, **options)
    context = tiny_pipeline(model).compress(TEXT, use_chat_template=False)
    assert likelihood(tiny_pipeline(copy.deepcopy(model)), context) == close(own_likelihood(model))
    with pytest.raises(ValueError, match="other weights"):
        likelihood(tiny_pipeline(tuned_model(kind, seed=1, **options)), context)


def saved(kind, model_folder, folder):
    model = tuned_model(kind, transformers.AutoModelForCausalLM.from_pretrained(model_folder))
    model.save_pretrained(folder)
    return model


def load(folder, **options):
    return transformers.pipeline("kv-press-text-generation", str(folder), device="cpu", **options)


@pytest.mark.parametrize("kind", quick_or_slow(HONOURED))
def test_a_pipeline_loads_an_adapters_folder(kind, model_folder, tmp_path):
    model = saved(kind, model_folder, tmp_path)
    assert likelihood(load(tmp_path)) == close(own_likelihood(model))


def test_a_plain_lora_is_loaded_as_transformers_loads_it(model_folder, tmp_path):
    model = saved("LORA", model_folder, tmp_path)
    pipe = load(tmp_path)
    assert isinstance(pipe.model, transformers.LlamaForCausalLM)
    assert likelihood(pipe) == close(own_likelihood(model))


def test_an_adapter_that_added_tokens_loads_and_its_tokenizer_is_asked_for(model_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    tokenizer.add_tokens(["<tool>"])
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    model = tuned_model("LORA", base)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Pass tokenizer="):
        load(tmp_path)
    assert likelihood(load(tmp_path, tokenizer=str(tmp_path))) == close(own_likelihood(model))


def test_an_adapter_that_was_saved_with_only_a_template_is_refused(model_folder, tmp_path):
    saved("LORA", model_folder, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ValueError, match="Save the whole tokenizer"):
        load(tmp_path)


def test_the_template_of_the_bases_processor_does_not_replace_an_adapters(model_folder, tmp_path):
    saved("LORA", model_folder, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("the adapter's")
    adapter = SavedAdapter.find(str(tmp_path), {})
    inner = SimpleNamespace(name_or_path=adapter.base, chat_template=None)
    processor = SimpleNamespace(tokenizer=inner, chat_template="the base's")
    with pytest.raises(ValueError, match="pass processor="):
        adapter.check_is_prompted_as_trained(None, processor)


def test_an_adapter_that_lacks_weights_is_refused(model_folder, tmp_path):
    saved("LORA", model_folder, tmp_path)
    more = {"target_modules": ["q_proj", "up_proj"], "base_model_name_or_path": str(model_folder)}
    config_of("LORA", **more).save_pretrained(tmp_path)
    with pytest.raises(LookupError, match=r"does not fit.*up_proj"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_an_adapter_gets_the_class_that_it_was_tuned_on(auto, tmp_path):
    """Qwen3.5's checkpoint loads with its vision tower or without, and its layers' names differ."""
    text = tiny_config("qwen3_5_text").to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=text, vision_config=vision | {"out_hidden_size": 64}
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    model = tuned_model("LORA", getattr(transformers, auto).from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "adapter")
    pipe = load(tmp_path / "adapter", tokenizer=TOKENIZER)
    assert type(pipe.model) is type(model.get_base_model())
    assert likelihood(pipe) == close(own_likelihood(model))


def test_calibration_reads_the_adapted_model(model_folder, tmp_path):
    model = saved("LORA", model_folder, tmp_path / "adapter")

    def fitted(source, name):
        calibrate(QFilterPress(0.5), source, [TEXT * 3], out=tmp_path / name, samples=1)
        return load_file(tmp_path / name)

    merged = fitted(tiny_pipeline(model.merge_and_unload()), "merged")
    torch.testing.assert_close(fitted(tmp_path / "adapter", "adapted"), merged, atol=1e-4, rtol=0)
