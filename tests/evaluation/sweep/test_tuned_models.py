"""Sweeps on a PEFT adapter, given by its folder or loaded."""

import shutil

import pandas as pd
import pytest
import torch
import transformers

import kvcomp
from tests.evaluation.command import saved_model
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.tuned.adapters import config_of, tuned_model
from tests.tuned.answers import TEXT, TOKENIZER, ids_of, own_answer

ROWS = pd.DataFrame([{"context": TEXT, "question": "Who?", "answer": "a", "max_new_tokens": 6}])


@pytest.fixture
def base(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "base")


def saved(kind, base, seed=0):
    model = tuned_model(kind, transformers.AutoModelForCausalLM.from_pretrained(base), seed)
    model.save_pretrained(base.parent / "adapter")
    return model


def baseline(command, *words, **objects):
    rows = kvcomp.run_sweep("press=knorm", *words, out=command.folder / "out", **objects)
    return rows[rows.press == "none"].iloc[-1]


def expected_answer(model):
    said = [{"role": "user", "content": f"{TEXT}\n\nWho?"}]
    text = TOKENIZER.apply_chat_template(said, add_generation_prompt=True, tokenize=False)
    return own_answer(model, text, 6).strip()


@pytest.mark.parametrize("kind", ["LORA", "PROMPT_TUNING"])
def test_an_adapters_folder_is_a_models_name(command, base, kind):
    model = saved(kind, base)
    row = baseline(command, f"model.name={base.parent / 'adapter'}", data=ROWS)
    assert row.prediction.strip() == expected_answer(model) != expected_answer(tiny_model())


def test_a_loaded_adapter_is_keyed_by_whether_it_is_on(command):
    model = tuned_model("PROMPT_TUNING")
    given = {"model": model, "tokenizer": TOKENIZER, "data": ROWS}
    assert baseline(command, **given).prediction.strip() == expected_answer(model)
    with model.disable_adapter():
        rows = kvcomp.run_sweep("press=knorm", out=command.folder / "out", **given)
    answers = set(rows[rows.press == "none"].prediction.str.strip())
    assert answers == {expected_answer(model), expected_answer(tiny_model())}


def test_the_key_changes_with_the_adapter_and_with_its_base(base):
    def key():
        return saved_model(base.parent / "adapter").describe()["fingerprint"]

    saved("LORA", base)
    first = key()
    assert key() == first
    saved("LORA", base, seed=1)
    second = key()
    tiny_model(seed=1).save_pretrained(base)
    assert len({first, second, key()}) == 3


def test_the_adapters_own_tokenizer_and_its_virtual_tokens_count(base):
    saved("PROMPT_TUNING", base)
    tiny_tokenizer("{{ messages[0].content }}!").save_pretrained(base.parent / "adapter")
    model = saved_model(base.parent / "adapter")
    assert model.tokenizer.chat_template.endswith("!")
    assert model.max_length == saved_model(base).max_length - 5


def test_an_adapter_that_cannot_run_is_refused_before_any_weights_are_read(tmp_path):
    config_of("PREFIX_TUNING").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="prefix tuning"):
        saved_model(tmp_path)
    config_of("LORA").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="names no base model"):
        saved_model(tmp_path)
    config_of("LORA", base_model_name_or_path=str(tmp_path / "moved")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is an adapter for .*moved"):
        saved_model(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"peft_type": "LORA",\n}', r"adapter_config\.json.* line \d"),
        ('{"r": 4}', r"adapter_config\.json.*peft_type"),
        ('{"peft_type": "lora"}', r"peft_type in .*adapter_config\.json is 'lora'"),
    ],
)
def test_a_slip_in_an_adapters_config_is_named_with_the_file(tmp_path, text, cause):
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        saved_model(tmp_path)


class Streamed(kvcomp.Benchmark):
    def samples(self):
        return [
            kvcomp.Sample("0", "text", TEXT, "", (), use_chat_template=False, streamed_chunk_size=4)
        ]


@torch.no_grad()
def test_a_streamed_text_is_scored_after_the_virtual_tokens(command):
    model, ids = tuned_model("PROMPT_TUNING"), ids_of(TEXT)
    row = baseline(command, model=model, tokenizer=TOKENIZER, benchmark=Streamed())
    scores = model(input_ids=ids).logits[0, 5:-1].log_softmax(-1)
    assert row.log_likelihood == pytest.approx(float(scores.gather(1, ids.T[1:]).sum()), abs=1e-3)
    assert (row.scored_tokens, row.scored_bytes) == (len(TEXT) - 1, len(TEXT) - 1)
