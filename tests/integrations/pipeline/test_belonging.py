"""A compressed context is answered only under the adapters and the template that made it."""

import copy
from dataclasses import replace
from datetime import datetime

import pytest
import torch
from transformers.utils import chat_template_utils

import kvcomp
from kvcomp.model.chat import ChatTemplate
from tests.support.tiny import TEMPLATE, tiny_model, tiny_pipeline, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:kvcomp")

TEXT = "The gate is red."
DATED = "{{ strftime_now('%d %b %Y') }}, after the {{ strftime_now('%-d') | int - 1 }}" + TEMPLATE


def with_template(template):
    return tiny_pipeline(tokenizer=tiny_tokenizer(template), max_new_tokens=3)


def reloaded(context, folder):
    context.save(folder / "context")
    return kvcomp.CompressedContext.load(folder / "context")


def as_first_released(context):
    inner = context._context
    model = {key: value for key, value in inner.model.items() if key not in ("adapters", "digests")}
    prompt = replace(inner.prompt, opening=None)
    return kvcomp.CompressedContext(replace(inner, model=model, prompt=prompt))


@pytest.fixture
def tuned():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config)
    model.add_adapter("second", copy.deepcopy(config))
    return model.eval()


def test_another_adapter_refuses_a_context(tuned, tmp_path):
    pipe = tiny_pipeline(tuned, max_new_tokens=3)
    context = reloaded(pipe.compress(TEXT), tmp_path)
    chat = pipe.chat(context)
    with tuned.disable_adapter(), pytest.raises(ValueError, match=r"default \(scale 1\), not none"):
        pipe(context)
    tuned.set_adapter("second")
    for use in (lambda: chat.ask("Who?"), lambda: context.to_cache(tuned)):
        with pytest.raises(ValueError, match="not second"):
            use()
    with pytest.raises(ValueError, match="did not record a model's adapters"):
        pipe(as_first_released(context))
    tuned.set_adapter("default")
    assert pipe(context) == pipe(TEXT)
    tuned.get_decoder().layers[1].self_attn.k_proj.set_scale("default", 0.5)
    with pytest.raises(ValueError, match=r"scale 0\.5"):
        pipe(context)


def test_an_iterator_notices_an_adapter_that_changes_between_its_items(tuned):
    pipe = tiny_pipeline(tuned, max_new_tokens=3)
    contexts = pipe.compress(iter([TEXT, TEXT]))
    next(contexts)
    tuned.set_adapter("second")
    assert pipe(next(contexts)) == pipe(TEXT)


@pytest.mark.parametrize("other", ["Be brief." + TEMPLATE, None])
def test_another_template_refuses_a_context(tmp_path, other):
    context = reloaded(with_template(TEMPLATE).compress(TEXT), tmp_path)
    with pytest.raises(ValueError, match="another chat template"):
        with_template(other)(context)


def test_a_context_that_records_no_template_is_judged_by_its_first_tokens():
    pipe = with_template(TEMPLATE)
    context = as_first_released(pipe.compress(TEXT))
    assert pipe(context) == pipe(TEXT)
    with pytest.raises(ValueError, match="does not begin as the chat template"):
        with_template("Be brief." + TEMPLATE)(context)


def test_a_template_that_ends_turns_otherwise_refuses_only_a_conversation(tmp_path):
    chat = with_template(TEMPLATE).chat(TEXT)
    other = with_template(TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))
    assert other(chat.context) == other(TEXT)
    chat.ask(" Who?")
    with pytest.raises(ValueError, match="another chat template"):
        other.chat(reloaded(chat.context, tmp_path)).ask("Why?")


def test_thinking_cannot_be_switched_where_it_is_written_before_the_context():
    pipe = with_template("{{ '/think' if enable_thinking else '/no_think' }}" + TEMPLATE)
    with pytest.raises(ValueError, match="enable_thinking=False"):
        pipe(pipe.compress(TEXT), enable_thinking=True)


def test_a_date_can_be_fixed():
    template = ChatTemplate(tiny_tokenizer(DATED), now=datetime(2020, 3, 5))
    assert template.around_context([False]) == ["05 Mar 2020, after the 4<|im_start|>user\n", 0]


def test_a_conversation_goes_on_the_next_day(monkeypatch, tmp_path):
    pipe = with_template(DATED)
    chat = pipe.chat(TEXT)
    chat.ask(" Who?")
    expected, today = chat.fork().ask("Why?"), pipe.compress(TEXT)

    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2100, 1, 20)

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    ids = [x._context.prompt.tokens.ids for x in (today, pipe.compress(TEXT))]
    assert not torch.equal(*ids)
    assert pipe.chat(reloaded(chat.context, tmp_path)).ask("Why?") == expected
