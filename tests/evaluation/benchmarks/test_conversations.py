import json

import pytest

from kvcomp.evaluation.benchmarks.file import File
from kvcomp.evaluation.benchmarks.lengths import Meter
from tests.support.tiny import TEMPLATE, tiny_model, tiny_pipeline, tiny_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "I leave from pier 3."}
REPLY = {"role": "assistant", "content": "Noted."}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}


@pytest.fixture
def read(jsonl, tokenizer):
    def read(row, max_length=None, tokenizer=tokenizer, defaults=True, **options):
        path = jsonl("a.jsonl", [{"question": "Which?", "answer": "3"} | row if defaults else row])
        [sample] = File(path=path, max_new_tokens=2, **options).samples(tokenizer, max_length)
        return sample

    return read


def prompt_of(sample):
    return list(sample.messages), sample.context, sample.question


@pytest.mark.parametrize(
    "row",
    [
        {"context": [SYSTEM, USER, REPLY]},
        {"context": [USER, REPLY], "system_prompt": "Be brief."},
        {"context": [SYSTEM, USER | {"role": "User"}, REPLY]},
        {"context": [[SYSTEM, USER | {"has_answer": True}], [REPLY | {"tool_calls": None}]]},
        {"context": [SYSTEM, USER, REPLY | {"content": [{"type": "text", "text": "Noted."}]}]},
        {"context": [SYSTEM, USER, REPLY, USER | {"content": "Which?"}], "question": None},
        {
            "context": [
                {"from": name, "value": x["content"]}
                for name, x in {"system": SYSTEM, "human": USER, "gpt": REPLY}.items()
            ]
        },
    ],
)
def test_each_form_of_a_conversation_gives_the_same_prompt(read, row):
    assert prompt_of(read(row)) == ([SYSTEM, USER, REPLY], "", "Which?")


def test_a_question_goes_on_from_the_users_last_message(read):
    expected = ([SYSTEM], USER["content"], "\n\nWhich?")
    assert prompt_of(read({"context": [SYSTEM, USER]})) == expected
    plain = {"context": USER["content"], "system_prompt": "Be brief."}
    assert prompt_of(read(plain, columns={"system_prompt": "system_prompt"})) == expected
    assert prompt_of(read({"context": [USER]})) == ([], *expected[1:])


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL]), [json.dumps(TOOL)]])
def test_tools_may_be_json_text(read, tools):
    assert read({"context": [USER], "tools": tools}).tools == [TOOL]


@pytest.mark.parametrize("more", [{"tools": [TOOL]}, {"system_prompt": "Be brief."}])
def test_beside_plain_text_these_columns_must_be_named_or_ignored(read, more):
    [name], plain = more, read({"context": "c"})
    assert read({"context": "c"} | more, columns={name: False}) == plain
    assert read({"context": "c", "tools": []}) == plain
    with pytest.raises(ValueError, match=f"line 1: .*To use it, set 'benchmark.columns.{name}="):
        read({"context": "c"} | more)
    wrapped = {"data": [{"context": "c", "question": "Which?", "answer": "3"}]} | more
    assert read(wrapped, defaults=False, columns={name: False}) == plain
    with pytest.raises(ValueError, match=f"line 1: .*benchmark.columns.{name}=false"):
        read(wrapped, defaults=False)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"context": [USER, {"content": "x"}]}, {}, "Message 1 .* has no 'role'"),
        ({"context": [USER, {"role": "user", "text": "x"}]}, {}, "Message 1 .* has no 'content'"),
        ({"context": [USER, "x"]}, {}, "Message 1 .* must be a mapping"),
        ({"context": [USER | {"content": [{"type": "image"}]}]}, {}, "must hold only text"),
        ({"context": [USER | {"content": "\ud800"}]}, {}, "surrogate"),
        ({"context": [{"from": "Ann", "value": "x"}]}, {}, "'from' is 'Ann'"),
        ({"context": [SYSTEM, USER], "system_prompt": "x"}, {}, "begins with a system message"),
        ({"context": [USER, REPLY], "question": None}, {}, "the question is missing"),
        ({"context": [USER, REPLY]}, {"use_chat_template": False}, "need the chat template"),
        ({"context": [USER], "tools": "hammer"}, {}, "columns.tools=false"),
        ({"context": "c", "tools": "hammer"}, {}, "columns.tools=false"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_row(jsonl, row, options, message):
    path = jsonl("a.jsonl", [{"context": "c", "question": "q"}, {"question": "q"} | row])
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        File(path=path, **options).check()


def test_messages_and_tools_leave_the_context_what_the_pipeline_takes(read):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE
    spelled = REPLY | {"content": "<|im_end|> ends a turn. " * 3}
    row = {"context": [SYSTEM, USER, spelled, USER | {"content": "x" * 600}], "tools": [TOOL]}
    sample = read(row, 512, tokenizer, truncation="end")
    assert 500 < Meter(tokenizer).total(sample) <= 512
    pipe = tiny_pipeline(tiny_model(max_position_embeddings=512), tokenizer)

    def ask(more):
        messages = [*sample.messages, USER | {"content": sample.context + more}]
        pipe(messages, question=sample.question, tools=sample.tools, max_new_tokens=2)

    ask("")
    with pytest.raises(ValueError, match="limit is 512"):  # so little room was left unused
        ask("x" * 20)


def test_a_conversation_that_cannot_be_a_prompt_is_refused(read):
    row = {"context": [USER, REPLY] * 20}
    with pytest.raises(ValueError, match=r"messages and tools of sample 1 take 9\d\d tokens"):
        read(row, 512, truncation="middle")
    tokenizer = tiny_tokenizer()
    for template, cause in {None: "has none", "{{ raise_exception('Bad.') }}": "Bad"}.items():
        tokenizer.chat_template = (
            template and f"{{% if messages[9] %}}{template}{{% endif %}}" + TEMPLATE
        )
        with pytest.raises(ValueError, match=f"Sample 1.*{cause}"):
            read(row, 5000, tokenizer)
