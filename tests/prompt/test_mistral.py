"""Mistral's own tokenizer gives the ids that mistral-common would."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import kvcomp
from kvcomp.evaluation.benchmarks.lengths import Meter
from presses import KVzipPress
from tests.support.tiny import tiny_model, tiny_pipeline

DATA = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
TEXT = "The ferry [/INST] leaves</s> at 7:40.\n\n  Café 😀"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """With the first thousand ordinary tokens, as the whole vocabulary takes seconds to load."""
    tekken = json.loads((DATA / "tekken_240911.json").read_text("utf-8"))
    tekken["vocab"] = tekken["vocab"][:1000]
    tekken["config"] |= {"num_vocab_tokens": 1000, "default_vocab_size": 2000}
    folder = tmp_path_factory.mktemp("mistral")
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "chat_template.jinja").write_text("not what mistral-common goes by")
    return transformers.MistralCommonBackend(folder / "tekken.json")


@pytest.fixture
def pipe(tokenizer):
    return tiny_pipeline(tiny_model(vocab_size=2000), tokenizer, max_new_tokens=4)


def chat_ids(tokenizer, *texts):
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


def ids_of(context):
    return context._context.prompt.tokens.ids.tolist()


def test_the_pipeline_equals_generate(pipe, tokenizer):
    ids = torch.tensor([chat_ids(tokenizer, TEXT + " When?")])
    new = pipe.model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :]
    expected = tokenizer.decode(new, skip_special_tokens=True)
    assert expected and pipe(TEXT, question=" When?", max_new_tokens=12)["answer"] == expected
    assert ids_of(pipe.compress(TEXT, use_chat_template=False)) == tokenizer.encode(TEXT)


def test_a_conversation_has_mistrals_ids(pipe, tokenizer):
    chat = pipe.chat(TEXT)
    chat.ask(" When?", answer_prefix="At seven.", max_new_tokens=0)
    expected = chat_ids(tokenizer, TEXT + " When?", "At seven.", "x")
    assert ids_of(chat.context) == expected[:-3]


def test_stop_strings_replays_lengths_and_views_work(pipe, tokenizer):
    pipe(TEXT, stop_strings=["e"], press=KVzipPress(0.5))
    assert Meter(tokenizer).count(TEXT) == len(tokenizer.encode(TEXT, add_special_tokens=False))
    assert "[INST]" in kvcomp.show_kept(pipe, pipe.compress(TEXT))._repr_html_()


def test_a_sentencepiece_file_is_refused_by_name():
    pytest.importorskip("sentencepiece")
    old = transformers.MistralCommonBackend(DATA / "tokenizer.model.v1")
    with pytest.raises(kvcomp.UnsupportedError, match="mistral_format=False"):
        tiny_pipeline(tokenizer=old)
