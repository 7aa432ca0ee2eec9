"""Only what follows a model's reasoning, and precedes a stop string, is graded."""

import pytest
import torch

from kvcomp.evaluation.final_answer import ReplyReader
from tests.support.tiny import tiny_model, tiny_tokenizer

HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
ANALYSIS = "<|channel|>analysis<|message|>Dover?"
COMMAND = ["<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"]


def read(text, special=(), prompt_end="", stops=(), declared=None):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.response_template = declared
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ReplyReader(tokenizer).read(ids, prompt_end, stops)


@pytest.mark.parametrize(
    ("text", "special", "prompt_end"),
    [
        ("\n<think>Dover?</think>\n\nCalais", [], ""),
        ("Dover?</think>Calais", [], "assistant\n<think>\n"),
        ("Dover?</think>Calais", ["</think>"], "<think></think>"),
        ("<think>Dover?</think>No.</think>Calais<think>Dover?", [], ""),
        ("<think>Dover?</think>\n<answer>\nCalais\n</answer>", [], ""),
        ("<reasoning>Dover?</reasoning><answer>Calais</answer>", [], ""),
        ("[THINK]Dover?[/THINK]Cal<|x|>ais", ["[THINK]", "[/THINK]", "<|x|>"], ""),
        ("<|channel>thought\nDover?<channel|>Calais", ["<|channel>", "<channel|>"], ""),
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>Calais", HARMONY, ""),
        ("<|channel|>final<|message|>Calais", HARMONY, ""),
        ("{}Dover?{}{}Calais{}".format(*COMMAND), COMMAND, ""),
        ("{2}Calais{3}".format(*COMMAND), COMMAND, ""),
    ],
)
def test_each_family_gives_its_final_answer(text, special, prompt_end):
    reply = read(text, special, prompt_end)
    assert (reply.final_answer, reply.whole, reply.ended_in_reasoning) == ("Calais", text, False)


@pytest.mark.parametrize(
    ("text", "special", "prompt_end"),
    [
        ("<think>Dover?", [], ""),
        ("Dover?", [], "<think>\n"),
        (ANALYSIS, HARMONY, ""),
        ("<think>Dover?</think>\n", [], ""),
    ],
)
def test_reasoning_that_never_ends_is_no_answer(text, special, prompt_end):
    reply = read(text, special, prompt_end)
    assert (reply.final_answer, reply.ended_in_reasoning) == ("", True)


@pytest.mark.parametrize("text", [" Use <think> and </think> here. ", "<answer>3</answer>"])
def test_a_model_without_these_marks_may_quote_them(text):
    assert read(text, prompt_end="<think></think>").final_answer == text


def test_unknown_special_tokens_stay_in_the_reply_and_are_pointed_out():
    special = ["<|a|>", "<|b|>"]
    reply = read("<|a|>maybe 7<|b|>42", special)
    assert (reply.whole, reply.has_unknown_marks) == ("<|a|>maybe 7<|b|>42", True)
    assert not read("42<|b|>", special).has_unknown_marks


def test_a_checkpoint_can_declare_marks_of_its_own():
    declared = {"fields": {"thinking": {"open": "((", "close": "))"}}}
    assert read("((Dover?))Calais", declared=declared).final_answer == "Calais"


def test_the_earliest_stop_string_cuts_the_answer():
    assert read(" Calais. Q: next\n", stops=["\n", "Q:"]).final_answer == " Calais. "
    assert read("Q: next", prompt_end="Q: a\n", stops=["\nQ:"]).final_answer == ""
    assert read("Calais", prompt_end="a\n", stops=["\n"]).final_answer == "Calais"
    assert read("<think>a</think>\nCalais\nQ", stops=["\nQ"]).final_answer == "Calais"


def test_a_sweep_grades_the_final_answer_and_stores_the_reply(command):
    words = ["<think>", "Dover", "</think>", "Calais", " Next: Dover"]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(words)
    tokenizer.chat_template = "{% for m in messages %}{{ m['content'] }}{% endfor %}<think>"
    ids = tokenizer.convert_tokens_to_ids(words)
    model = tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1, tie_word_embeddings=False)
    layer = model.model.layers[0]
    with torch.no_grad():  # each word is followed by the next, whatever came before
        for module in (model.lm_head, layer.self_attn.o_proj, layer.mlp.down_proj):
            module.weight.zero_()
        model.model.embed_tokens.weight[ids] = torch.eye(len(ids), model.config.hidden_size)
        model.lm_head.weight[ids[1:], range(len(ids) - 1)] = 1
    model.save_pretrained("thinker")
    tokenizer.save_pretrained("thinker")
    first = command.samples[0] | {"generation": {"stop_strings": [" Next"]}}
    command.use(
        [
            first | {"id": "right", "references": ["Calais"]},
            first | {"id": "wrong", "references": ["Dover"]},
            first | {"id": "short", "references": ["Dover"], "max_new_tokens": 1},
        ]
    )
    command("model.name=thinker", "press=none")
    whole = "Dover</think>Calais Next: Dover"
    rows = {
        x["sample_id"]: (x["prediction"], x["reply"], x["score"]) for x in command.records("row")
    }
    assert rows == {
        "right": ("Calais", whole, 1),
        "wrong": ("Calais", whole, 0),
        "short": ("", "Dover", 0),
    }
    assert "1 replies ended after some reasoning and before any answer" in command.stderr
