"""A sweep prompts and decodes as its config says, whatever the checkpoint was saved with."""

import pytest
import torch
from tokenizers import processors
from transformers import AttentionInterface

from kvcomp.engine.sampling import Decoding
from kvcomp.model.generation import only_as_given
from kvcomp.model.parts import ModelParts
from tests.evaluation.command import samples
from tests.support.scripted import OPENS_REASONING, saved, scripted
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

SAVED = {
    "do_sample": True,
    "temperature": 0.1,
    "top_k": 1,
    "top_p": 0.1,
    "min_p": 0.5,
    "typical_p": 0.5,
    "repetition_penalty": 2.0,
    "no_repeat_ngram_size": 2,
    "bad_words_ids": [[7]],
    "suppress_tokens": [8],
    "begin_suppress_tokens": [9],
    "sequence_bias": [[[7], 1.0]],
    "min_new_tokens": 3,
    "forced_eos_token_id": 2,
    "stop_strings": ["a"],
    "max_time": 1.0,
    "num_beams": 2,
    "num_return_sequences": 2,
    "eos_token_id": 5,
}


@pytest.mark.parametrize("checkpoint", [{}, SAVED])
@pytest.mark.parametrize(
    ("options", "rules"),
    [
        ({}, []),
        ({"do_sample": True}, []),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, ["Temperature", "TopK"]),
        ({"eos_token_id": [9]}, []),
    ],
)
def test_only_the_end_tokens_are_the_checkpoints(model, checkpoint, options, rules):
    vars(model.generation_config).update(checkpoint)
    decoding = Decoding(ModelParts.of(model), tiny_tokenizer(), 5, only_as_given(model, options))
    found = [type(x).__name__.removesuffix("LogitsWarper") for x in decoding.rules.processors]
    assert found == rules and decoding.samples == ("do_sample" in options)
    assert not decoding.rules.criteria and decoding.stop_strings is None
    ends = set(options.get("eos_token_id", [2, checkpoint.get("eos_token_id", 2)]))
    assert decoding.end_tokens == ends


def test_answers_and_timings_ignore_what_the_checkpoint_forbids(command, monkeypatch):
    model, tokenizer = scripted(["\n", "Calais", "<|im_end|>"])
    model.generation_config.suppress_tokens = tokenizer.encode("Calais")
    model.generation_config.stop_strings = ["Calais"]
    made, init = [], Decoding.__init__
    monkeypatch.setattr(Decoding, "__init__", lambda x, *a: init(x, *a) or made.append(x))
    command.use(samples(1, 1))
    rows = command(f"model.name={saved('banning', model, tokenizer)}", "press=none", "cost=true")
    assert list(rows.prediction) == ["Calais"] and rows.seconds_per_token.notna().all()
    assert len(made) > 2 and all(x.is_plain_greedy and x.stop_strings is None for x in made)


def test_other_template_variables_give_other_rows(command):
    template = TEMPLATE + "{% if add_generation_prompt %}{{ cue | default('a') }}{% endif %}"
    name = f"model.name={saved('cued', *scripted(['a', 'b', 'c', '<|im_end|>'], template))}"
    command.use(samples(1, 1))
    command(name, "press=none")
    command(name, "press=none", "+model.chat_template_kwargs.cue=b")
    assert sorted(row["prediction"] for row in command.records("row")) == ["bc", "c"]
    assert command.run(name, "press=none", "+model.chat_template_kwargs.clue=b")
    assert "'clue'" in command.stderr


def test_nothing_of_an_answer_lies_in_the_reasoning(command, compressed):
    chain = ["It is", " Calais", "<|im_end|>", "\n", "Hm"]
    switch = "{# enable_thinking #}"
    name = f"model.name={saved('thinker', *scripted(chain, OPENS_REASONING + switch))}"
    [first] = samples(1, 1, references=["Calais"], max_new_tokens=2)
    cued = first | {"id": "cued", "answer_prefix": "It is", "history": [["Who?", "Tom"]]}
    command.use([first, cued])
    command(name, "press=none")
    rows = {x["sample_id"]: x for x in command.records("row")}
    assert rows["cued"]["prediction"] == " Calais" and "ended_in_reasoning" not in rows["cued"]
    assert rows[first["id"]]["ended_in_reasoning"] is True
    turn = tiny_tokenizer().decode([x for x in compressed[-1][0].tokens.ids if x < 260])
    assert "<think>\n\n</think>\n\nTom" in turn
    assert command.run(name, "press=none", "model.enable_thinking=true")
    assert "no place for reasoning" in command.stderr


def test_a_streamed_text_scores_its_own_tokens_and_no_start_token(command):
    model, tokenizer, text = tiny_model(), tiny_tokenizer(), "The gate is red."
    starts = [("<|pad|>", 0), ("<|im_start|>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|pad|> <|im_start|> $A", special_tokens=starts
    )
    plain = {"question": "", "references": [], "use_chat_template": False, "max_new_tokens": 0}
    command.use(samples(1, 1, context=text, streamed_chunk_size=4, **plain))
    [row] = command(f"model.name={saved('two', model, tokenizer)}", "press=none").itertuples()
    ids = torch.tensor([tokenizer.encode(text)])
    scores = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[1:]
    assert row.scored_tokens == len(text)
    assert row.log_likelihood == pytest.approx(scores.sum().item(), abs=1e-3)


def test_attention_of_the_users_own_gets_no_rows_of_stock_attention(command, monkeypatch):
    command.use(samples(1, 1))
    command("press=none")
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", lambda *_, **__: None)
    assert command.run("press=none") and "attention function" in command.stderr
    assert len(command.records("row")) == 1
