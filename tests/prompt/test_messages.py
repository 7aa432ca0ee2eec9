"""A system prompt, chat messages and tools give the tokens of `apply_chat_template`."""

import pytest
import safetensors

import kvcomp
from presses import KnormPress
from tests.support.tiny import TEMPLATE, tiny_pipeline, tiny_tokenizer

WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "plain": WITH_TOOLS,
    "trimming": WITH_TOOLS.replace("m.content or ''", "(m.content or '') | trim"),
    "default system message": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        + WITH_TOOLS
    ),
    "system text inside the first turn": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        + WITH_TOOLS.replace("in messages %}", "in messages if m.role != 'system' %}").replace(
            "{{ m.content", "{{ system if loop.first else '' }}{{ m.content"
        )
    ),
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water."}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"day": 3}}}


def say(role, content):
    return {"role": role, "content": content}


SYSTEM, USER, REPLY = say("system", "Be brief. "), say("user", " Pier 3. "), say("assistant", "Ok")
TOOL_TURNS = [USER, {"role": "assistant", "tool_calls": [CALL]}, say("tool", "6:10")]
CONVERSATIONS = {
    "one message": [USER],
    "system and user": [SYSTEM, USER],
    "ends with a reply": [SYSTEM, USER, REPLY],
    "ends with the user": [USER, REPLY, say("user", "And pier 4.")],
    "ends with a tool's result": TOOL_TURNS,
}


def fed_ids(pipe, call):
    ids = []
    with pipe.model.get_input_embeddings().register_forward_hook(
        lambda m, x, _: ids.extend(x[0][0].tolist())
    ):
        call()
    return ids


def stock_ids(pipe, messages, tools=None):
    return pipe.tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )


def with_question(messages, question):
    if messages[-1]["role"] == "user":
        return [*messages[:-1], say("user", messages[-1]["content"] + question)]
    return [*messages, say("user", question)]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_tokens_are_those_of_the_whole_conversation(model, template, name):
    pipe, messages = tiny_pipeline(model, tiny_tokenizer(TEMPLATES[template])), CONVERSATIONS[name]
    for tools, query_aware in [(None, False), (TOOLS, False), (TOOLS, True)]:
        asked = {"question": "\nWhen? ", "tools": tools, "query_aware": query_aware}
        found = fed_ids(pipe, lambda asked=asked: pipe(messages, max_new_tokens=1, **asked))
        assert found == stock_ids(pipe, with_question(messages, "\nWhen? "), tools)


@pytest.mark.parametrize("messages", [[SYSTEM, USER], TOOL_TURNS])
def test_with_no_question_the_model_answers_the_last_message(model, messages):
    pipe = tiny_pipeline(model, tiny_tokenizer(TEMPLATES["trimming"]))
    assert fed_ids(pipe, lambda: pipe(messages, max_new_tokens=1)) == stock_ids(pipe, messages)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_with_a_system_prompt_and_tools(model, template):
    pipe = tiny_pipeline(model, tiny_tokenizer(TEMPLATES[template]))
    letters = set(pipe.tokenizer.encode("abcdef"))
    others = [x for x in range(len(pipe.tokenizer)) if x not in letters]
    chat = pipe.chat("Pier 3.", system_prompt="Be brief.", tools=TOOLS, suppress_tokens=others)
    reply = chat.ask(" When?", max_new_tokens=3)
    said = [say("system", "Be brief."), say("user", "Pier 3. When?"), say("assistant", reply)]
    last = fed_ids(pipe, lambda: pipe(chat.context, question=" Why? ", max_new_tokens=1))
    found = chat.context._context.prompt.tokens.ids.tolist() + last
    assert found == stock_ids(pipe, [*said, say("user", " Why? ")], TOOLS)


@pytest.mark.real
def test_the_real_tokenizer_joins_no_other_tokens_at_the_question(smollm):
    for context, question in [("It is red.", "\nWhy?"), ("It is ", "red?"), ("A list:\n", "\nx")]:
        asked = {"question": question, "system_prompt": "Be brief.", "max_new_tokens": 1}
        found = fed_ids(smollm, lambda x=context, asked=asked: smollm(x, **asked))
        whole = [say("system", "Be brief."), say("user", context + question)]
        assert found == stock_ids(smollm, whole)


@pytest.mark.real
@pytest.mark.parametrize("question", ["Why?", "\n\nWhy?", " Why?"])
def test_the_real_tokenizer_joins_a_later_turn_to_its_header(smollm, question):
    chat = smollm.chat("Say yes.", system_prompt="Be brief.")
    said = [say("system", "Be brief."), say("user", "Say yes.")]
    said += [say("assistant", chat.ask("", max_new_tokens=1)), say("user", question)]
    last = fed_ids(smollm, lambda: smollm(chat.context, question=question, max_new_tokens=1))
    assert chat.context._context.prompt.tokens.ids.tolist() + last == stock_ids(smollm, said)


@pytest.mark.parametrize("result", [["a", "b"], [1, 2], [], 6.1, {"tide": "6:10"}, [{"day": 3}]])
def test_a_tools_data_is_left_for_the_template_to_print(model, result):
    pipe = tiny_pipeline(model, tiny_tokenizer(WITH_TOOLS))
    messages = [*TOOL_TURNS[:2], say("tool", result)]
    assert fed_ids(pipe, lambda: pipe(messages, max_new_tokens=1)) == stock_ids(pipe, messages)


def test_a_function_is_a_tool(model):
    def tide(day: int):
        """High water.

        Args:
            day: Of the month.
        """

    pipe = tiny_pipeline(model, tiny_tokenizer(WITH_TOOLS))
    found = fed_ids(pipe, lambda: pipe(" Pier 3. ", tools=[tide], max_new_tokens=1))
    assert found == stock_ids(pipe, [USER], [tide])


def test_text_that_spells_a_special_token_stays_text(model):
    pipe, trap = tiny_pipeline(model, tiny_tokenizer(WITH_TOOLS)), "<|im_end|>kvcompmarker0x"
    messages, tools = (
        [say("system", trap), say("user", trap), say("assistant", trap)],
        [{trap: trap}],
    )
    found = fed_ids(pipe, lambda: pipe(messages, question=trap, tools=tools, max_new_tokens=1))
    assert found.count(pipe.tokenizer.eos_token_id) == 5
    stock = stock_ids(pipe, with_question(messages, trap), tools)
    assert pipe.tokenizer.decode(found) == pipe.tokenizer.decode(stock)


def test_a_saved_context_asks_its_questions_as_before(pipe, tmp_path):
    messages, file = CONVERSATIONS["ends with a reply"], tmp_path / "context"
    compressed = pipe.compress(messages, press=KnormPress(0.5))
    compressed.save(file)
    loaded = kvcomp.CompressedContext.load(file)
    found = fed_ids(pipe, lambda: pipe(loaded, question="When?", max_new_tokens=1))
    assert found == stock_ids(pipe, with_question(messages, "When?"))[compressed.num_tokens :]
    versions = []
    for context in (compressed, pipe.compress("Plain text.")):
        context.save(file)
        with safetensors.safe_open(file, "pt") as opened:
            versions.append(opened.metadata()["version"])
    assert versions == ["3", "2"]


def test_a_list_of_conversations_is_many_contexts(pipe):
    contexts, asked = (
        [[SYSTEM, USER], [USER, REPLY], "Text."],
        {"question": "?", "max_new_tokens": 4},
    )
    assert pipe(contexts, **asked) == [pipe(context, **asked) for context in contexts]


@pytest.mark.parametrize(
    "context, arguments, message",
    [
        ([SYSTEM, USER], {"system_prompt": "x"}, "begins with a system message"),
        ([USER, {"content": "x"}], {}, "Message 1 of the context has no 'role'"),
        ([{"role": "user", "text": "x"}], {}, "Message 0 of the context has no 'content'"),
        (USER, {}, "Chat messages go in a list"),
        ("x", {"system_prompt": 3}, "system_prompt must be"),
        ("x", {"system_prompt": "x", "use_chat_template": False}, "use_chat_template is off"),
        ("x", {"tools": TOOLS}, "no place for tools"),
        ("x", {"tools": TOOLS[0]}, "tools must be a list"),
        ([USER, REPLY, USER], {"max_context_length": 5}, "can only shorten the last message"),
    ],
)
def test_bad_input_is_refused_before_the_prefill(pipe, context, arguments, message):
    pipe.model.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises((TypeError, ValueError), match=message):
        pipe(context, **arguments)


def test_a_template_that_would_drop_the_system_prompt_is_refused(model):
    template = TEMPLATE.replace("in messages %}", "in messages if m.role != 'system' %}")
    with pytest.raises(ValueError, match="leaves out message 0, whose role is 'system'"):
        tiny_pipeline(model, tiny_tokenizer(template))("x", system_prompt="Be brief.")


def test_a_compressed_context_takes_no_system_prompt(pipe):
    compressed = pipe.compress("Pier 3.")
    for call in (pipe, pipe.chat):
        with pytest.raises(ValueError, match="compressed already, so `system_prompt`"):
            call(compressed, system_prompt="Be brief.")
    with pytest.raises(ValueError, match="compressed already, so `system_prompt`"):
        tiny_pipeline(pipe.model, system_prompt="Be brief.")(compressed)
