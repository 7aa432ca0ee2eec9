"""Templates that have variables or open the reasoning, and models that are not as their base."""

import peft
import pytest
import transformers
from transformers import AttentionInterface

from kvcomp import UnsupportedError
from kvcomp.evaluation.harness.model import KVCompLM
from tests.evaluation.harness.asking import ask, ours, scores
from tests.support.scripted import OPENS_REASONING, scripted
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

ASKED = [{"role": "user", "content": "Where to?"}]
REPLY = ["Dover. No.", "</think>", "Calais.", " Next", "<|im_end|>"]
UNTIL = {"until": ["."], "max_gen_toks": 8}


@pytest.mark.parametrize("think_end_token", [None, "</think>"])
@pytest.mark.parametrize(("template", "start"), [(OPENS_REASONING, []), (TEMPLATE, ["<think>"])])
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(template, start, think_end_token):
    model, tokenizer = scripted(["\n", *start, *REPLY], template)
    lm = KVCompLM(model, tokenizer=tokenizer, think_end_token=think_end_token)
    assert ask(lm, "generate_until", (lm.apply_chat_template(ASKED), UNTIL)) == ["Calais"]


def test_a_choice_is_scored_after_the_reasoning(model):
    lm = KVCompLM(model, tokenizer=tiny_tokenizer(OPENS_REASONING))
    prompt = lm.apply_chat_template(ASKED)
    assert scores(lm, (prompt, "A")) == scores(ours(model), (prompt + "\n</think>\n\n", "A"))


def test_template_variables_reach_prompts_and_replays(model):
    tokenizer = tiny_tokenizer(TEMPLATE + "{{ cue | default('-') }}")
    lm = KVCompLM(model, tokenizer=tokenizer, chat_template_kwargs={"cue": "So"})
    assert lm.apply_chat_template(ASKED).endswith("So")
    assert lm._template.chat.before_answer().endswith("So")
    with pytest.raises(ValueError, match="'clue'"):
        KVCompLM(model, tokenizer=tokenizer, chat_template_args={"clue": "So"})


def test_attention_that_was_replaced_after_loading_is_refused(monkeypatch):
    lm = ours(tiny_model(attention="sdpa"))
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", lambda *_, **__: None)
    with pytest.raises(UnsupportedError, match="attention function"):
        scores(lm, ("Where to?", "A"))


def test_an_adapter_is_prompted_with_its_own_template(model_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    tiny_tokenizer("Be brief." + TEMPLATE).save_pretrained(tmp_path)
    arguments = {"pretrained": str(model_folder), "peft": str(tmp_path), "device": "cpu"}
    with pytest.raises(ValueError, match="Pass tokenizer="):
        KVCompLM(**arguments)
    lm = KVCompLM(**arguments, tokenizer=str(tmp_path))
    assert lm.apply_chat_template(ASKED).startswith("Be brief.")
