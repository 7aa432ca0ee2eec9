"""A server's model and press from a sweep's words, and the templates that a model's config sets."""

import pytest

import kvcomp
from kvcomp.evaluation.launch.one_press import served
from kvcomp.evaluation.sweep.model import Model
from kvcomp.model.replies import reply_message
from presses import KeyDiffPress
from tests.prompt.test_messages import say
from tests.support.agents import TIDE


def test_protection_lies_inside_the_codecs():
    found = served(["press=keydiff", "budget=64", "key_codec=rotated3", "prefill_chunk_size=null"])
    protected = kvcomp.ProtectedPress(KeyDiffPress(budget=64), ["system"])
    assert found.press == kvcomp.CodedPress(protected, kvcomp.RotatedCodec(3))
    assert str(found.spec) == "keydiff budget=64 protect=system key_codec=rotated3"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["benchmark.lengths=9"], "benchmark is an option of a sweep"),
        (["ratio=0.2,0.5"], "gives several values"),
        (["budget=64"], "no effect, as no press is named"),
        (["press=keydiff", "byte_fraction=1/8"], "Only a sweep can size keydiff"),
        (["press=keydiff", "protect=sytem"], "sytem"),
        (["model.chat_template=mine.jinja"], "must be the text of a Jinja template"),
    ],
)
def test_a_word_that_would_not_be_honoured_is_refused(words, message):
    with pytest.raises(ValueError, match=message):
        served(words)


def test_smollm2s_templates_read_the_calls_that_they_write(model_folder):
    options = served(["model=smollm2_tools", f"model.name={model_folder}"]).model
    model = Model(options)
    tokenizer, asked = model.pipeline().tokenizer, [say("user", "When?")]
    calls = [{"type": "function", "function": {"name": "tide", "arguments": {"day": 2}}}] * 2
    reply = {"role": "assistant", "content": "Wait.", "tool_calls": calls}
    how = {"tools": [TIDE], "return_dict": False}
    lead = tokenizer.apply_chat_template(asked, add_generation_prompt=True, **how)
    ids = tokenizer.apply_chat_template([*asked, reply], **how)[len(lead) : -2]
    assert reply_message(tokenizer, tokenizer.response_template, ids, lead) == reply
    twice = reply_message(tokenizer, tokenizer.response_template, ids * 2, lead)
    assert "tool_calls" not in twice

    stock = options.model_copy(update={"chat_template": None, "response_template": None})
    keyed = model.describe().keys() - Model(stock).describe().keys()
    assert keyed == {"chat_template", "response_template"}


@pytest.mark.real
def test_without_tools_smollm2s_template_is_its_own(smollm):
    ours = served(["model=smollm2_tools"]).model.chat_template
    turns = [say("user", " Hello.\n"), say("assistant", ""), say("tool", "3")]
    for messages in (turns[:1], turns, [say("system", "Be brief."), *turns]):
        for opens in (False, True):
            how = {"conversation": messages, "add_generation_prompt": opens, "tokenize": False}
            render = smollm.tokenizer.apply_chat_template
            assert render(chat_template=ours, **how) == render(**how)
