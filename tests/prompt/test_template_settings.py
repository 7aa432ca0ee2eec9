"""Start tokens, a template's variables, and the reasoning that a template opens."""

from dataclasses import replace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import kvcomp
from kvcomp.model.chat import ChatTemplate, Reasoning
from kvcomp.model.replies import reply_message, response_template_of
from tests.prompt.test_prompt import fed_ids
from tests.support.scripted import OPENS_REASONING, scripted
from tests.support.tiny import TEMPLATE, tiny_config, tiny_pipeline, tiny_tokenizer

EFFORT = "Effort: {{ effort | default('medium') }}\n" + TEMPLATE
LATE = TEMPLATE + "{% if add_generation_prompt %}{{ cue | default('-') }}{% endif %}"
HIGH = {"chat_template_kwargs": {"effort": "high"}}
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}"
    "{{ '<|return|>' if m.role == 'assistant' and loop.last else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|channel|>final<|message|> #}"
)
CLOSED = "assistant\n<think>\n\n</think>\n\n"


def with_template(template, **defaults):
    return tiny_pipeline(tokenizer=tiny_tokenizer(template), **defaults)


def fed_text(pipe, context, **arguments):
    return pipe.tokenizer.decode(fed_ids(pipe, context, **arguments))


def rendered(pipe, *turns, **variables):
    roles = ["user", "assistant", "user"]
    messages = [{"role": x, "content": text} for x, text in zip(roles, turns, strict=False)]
    options = {"add_generation_prompt": True, "tokenize": False, **variables}
    return pipe.tokenizer.apply_chat_template(messages, **options)


@pytest.mark.parametrize("single", ["<s> $A", "<g> <s> $A", "<g> $A </s>", "$A"])
def test_plain_text_begins_as_the_tokenizer_begins_it(single):
    """This tokenizer marks a text's first word, unless a special token is spelled before it."""
    marks, words = ["<s>", "</s>", "<g>"], ["a", "▁a", "▁b"]
    core = Tokenizer(models.WordLevel({x: i for i, x in enumerate(marks + words)}, "a"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(marks)
    numbered = [(x, i) for i, x in enumerate(marks)]
    core.post_processor = processors.TemplateProcessing(single, special_tokens=numbered)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    ids = fed_ids(tiny_pipeline(tokenizer=tokenizer), "a", question=" b", use_chat_template=False)
    assert ids == [x for x in tokenizer.encode("a b") if x != tokenizer.eos_token_id]


@pytest.mark.parametrize("context", ["a", [{"role": "user", "content": "a"}]])
def test_variables_reach_the_template(context):
    pipe = with_template(EFFORT)
    assert fed_text(pipe, context, question="b", **HIGH) == rendered(pipe, "ab", effort="high")


def test_a_saved_context_remembers_its_variables(tmp_path):
    pipe, own = with_template(LATE), {"chat_template_kwargs": {"cue": "So"}}
    pipe.compress("a", **own).save(tmp_path / "context")
    loaded = kvcomp.CompressedContext.load(tmp_path / "context")
    assert fed_text(pipe, loaded).endswith("assistant\nSo")
    assert fed_text(pipe, loaded, chat_template_kwargs={}).endswith("assistant\n-")
    # A release that does not know the key reads the file so.
    unaware = replace(loaded._context, prompt=replace(loaded._context.prompt, variables={}))
    with pytest.raises(ValueError, match="another chat template"):
        pipe(kvcomp.CompressedContext(unaware))


def test_a_conversation_keeps_its_variables():
    pipe = with_template(EFFORT, max_new_tokens=0)
    chat = pipe.chat("a", **HIGH)
    chat.ask("b")
    pipe.chat(chat.context).ask("c")
    said = pipe.tokenizer.decode(chat.context._context.prompt.tokens.ids)
    assert rendered(pipe, "ab", "", "c", effort="high").startswith(said)
    with pytest.raises(ValueError, match="compressed with chat_template_kwargs"):
        pipe(chat.context, chat_template_kwargs={"effort": "low"})


def test_thinking_may_be_set_among_the_variables():
    pipe = with_template(TEMPLATE + "{{ 'T' if enable_thinking else 'N' }}", enable_thinking=False)
    assert fed_text(pipe, "a", chat_template_kwargs={"enable_thinking": True}).endswith("T")
    with pytest.raises(ValueError, match="enable_thinking is False, but True"):
        pipe("a", enable_thinking=False, chat_template_kwargs={"enable_thinking": True})


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"efort": 1}, "'efort'"), ({"messages": []}, "cannot set"), ({"effort": len}, "JSON")],
)
def test_variables_that_would_not_reach_the_template_are_refused(variables, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        with_template(EFFORT)("a", chat_template_kwargs=variables)


@pytest.mark.parametrize("context", ["a", [{"role": "user", "content": "a"}]])
@pytest.mark.parametrize("question", ["", "b"])
def test_an_answer_prefix_follows_the_reasoning(context, question):
    pipe = with_template(OPENS_REASONING, question=question)
    assert fed_text(pipe, context).endswith("assistant\n<think>\n")
    assert fed_text(pipe, context, answer_prefix="It is").endswith(CLOSED + "It is")
    assert fed_text(pipe, context, answer_prefix="Hm.</think>").endswith("<think>\nHm.</think>")


def test_a_continuation_is_scored_as_an_answer():
    closed = with_template(TEMPLATE + "{{ '<think>\n\n</think>\n\n' }}")
    found = with_template(OPENS_REASONING).log_likelihood("a", ["yes"], question="b")
    assert found == closed.log_likelihood("a", ["yes"], question="b")


def test_a_press_replays_its_text_as_an_answer():
    seen = []

    class Replaying(kvcomp.Press):
        def compress(self, layer):
            return layer

        def finish(self, context):
            seen.append(context.suffix_ids)

    (pipe := with_template(OPENS_REASONING)).compress("a", press=Replaying())
    assert pipe.tokenizer.decode(seen[0]).endswith(CLOSED)


def test_an_answer_prefix_goes_into_the_final_channel():
    pipe = with_template(HARMONY)
    assert fed_text(pipe, "a").endswith("<|start|>assistant")
    assert fed_text(pipe, "a", answer_prefix="It").endswith("<|channel|>final<|message|>It")


def test_marks_of_another_family_are_read_from_its_template():
    thought = "{% if m.reasoning_content %}<mull>\n{{ m.reasoning_content }}\n</mull>{% endif %}"
    tokenizer = tiny_tokenizer(TEMPLATE.replace("{{ m.content }}", thought + "{{ m.content }}"))
    assert Reasoning(tokenizer).opened_by("<mull>Hm") == ("<mull>", "</mull>")


def test_marks_of_another_family_are_known_by_their_names():
    (tokenizer := tiny_tokenizer()).add_tokens(marks := ["<|think_start|>", "<|think_end|>"])
    assert Reasoning(tokenizer).opened_by("<|think_start|>Hm") == tuple(marks)


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (HARMONY, "<|return|>"),
        ("{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}", "<|user|>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", None),
    ],
)
def test_the_end_of_a_turn_is_read_from_the_template(template, end):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(["<|return|>", "<|end|>", "<|user|>"], special_tokens=True)
    assert ChatTemplate(tokenizer).end_of_turn == (end and tokenizer.convert_tokens_to_ids(end))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_an_answer_ends_with_its_turn_whatever_the_end_tokens_are(options):
    model, tokenizer = scripted(["\n", "Calais", "<|im_end|>", " Dover"], eos_token_id=0)
    tokenizer.eos_token = "<|pad|>"
    pipe = tiny_pipeline(model, tokenizer, max_new_tokens=3)
    assert pipe("a", **options)["answer"] == "Calais"
    assert pipe("a", eos_token_id=0, **options)["answer"] == "Calais Dover"
    model.generation_config.eos_token_id = 10**6
    assert (
        tiny_pipeline(model, tokenizer, max_new_tokens=3)("a", **options)["answer"]
        == "Calais Dover"
    )


def test_a_context_that_the_template_trims_is_still_plain_text():
    template = LATE.replace("m.content", "m.content | trim")
    pipe = with_template(template)
    context, cue = pipe.compress(" Pier 3.\n"), {"chat_template_kwargs": {"cue": "+"}}
    for question, fed in (("Which?", "\nWhich?<|im_end|>"), ("", "<|im_end|>")):
        text = fed_text(pipe, context, question=question, **cue)
        assert text.startswith(fed)
        assert rendered(pipe, f" Pier 3.\n{question}", cue="+").endswith(text)
    with pytest.raises(ValueError, match="`system_prompt` would not be used"):
        with_template(template, system_prompt="Be brief.")(context, question="Which?")


@pytest.mark.parametrize(
    ("header", "written", "reasoning"),
    [
        ("", "<think>Hm.</think>Yes.", "Hm."),
        ("<think>\n", "Hm.</think>Yes.", "Hm."),
        ("</think>", "Yes.", None),
        ("", "<|channel|>analysis<|message|>Hm.<|end|>x<|channel|>final<|message|>Yes.", "Hm."),
    ],
)
def test_known_marks_set_reasoning_apart_with_no_response_template(header, written, reasoning):
    marks = "<|channel|>final<|message|>" if "channel" in written else "</think>"
    tokenizer = tiny_tokenizer(f"{{# {marks} #}}{TEMPLATE}")
    form = response_template_of(tokenizer, tiny_config())
    lead = tokenizer.encode("<think> is a tag.<|im_end|>\n<|im_start|>assistant\n" + header)
    message = reply_message(tokenizer, form, tokenizer.encode(written), lead)
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, "Yes.")
