"""Logs with tool calls reach the template as they were written, from every kind of source."""

import json

import datasets
import pandas as pd
import pytest

from kvcomp.evaluation.benchmarks.file import File
from tests.support.tiny import tiny_pipeline, tiny_tokenizer

CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"


def template(call=CALL):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>"
        "{{ m.role }}\n{{ m.content if m.content is string else m.content | tojson }}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def history(arguments, result="ok", **fields):
    call = {"type": "function", "function": {"name": "book", "arguments": arguments}}
    return [
        {"role": "user", "content": "Book it."},
        {"role": "assistant", "content": ""} | (fields or {"tool_calls": [call]}),
        {"role": "function" if "function_call" in fields else "tool", "content": result},
        {"role": "assistant", "content": "Done."},
    ]


def tools(**properties):
    schema = {"type": "object", "properties": properties}
    return [{"type": "function", "function": {"name": "book", "parameters": schema}}]


PADDED = [
    {"context": history({"berth": 4}), "tools": tools(berth={"type": "integer"})},
    {"context": history({"deck": "B"}), "tools": tools(deck={"type": "string"})},
]
WITH_NULLS = [
    {"context": history({"berth": None, "deck": x}), "tools": tools(berth={"default": None})}
    for x in "AB"
]
MIXED = [
    {"context": history({"berth": None}, {"error": None, "ok": True}), "tools": tools()},
    {"context": history({"berth": 4, "deck": None}), "tools": tools(deck={"default": None})},
]
AS_JSON = datasets.Features({x: datasets.List(datasets.Json()) for x in ("context", "tools")})


@pytest.fixture
def pipe():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template()
    return tiny_pipeline(tokenizer=tokenizer)


def text_of(pipe, context):
    return pipe.tokenizer.decode(context._context.prompt.tokens.ids)


def assert_read(pipe, given, rows):
    for context, row in zip(pipe.compress(given), rows, strict=True):
        options = {"tools": row.get("tools"), "tokenize": False}
        written = pipe.tokenizer.apply_chat_template(row["context"], **options)
        assert text_of(pipe, context).startswith(written)


@pytest.mark.parametrize(
    ("rows", "features"),
    [(PADDED, None), (WITH_NULLS, None), (MIXED, AS_JSON)],
    ids=["added", "written", "json"],
)
def test_no_null_is_added_or_lost(pipe, tmp_path, rows, features):
    dataset = datasets.Dataset.from_list(rows, features)
    assert_read(pipe, rows, rows)
    assert_read(pipe, dataset, rows)
    dataset.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    as_text = pd.DataFrame([{x: json.dumps(row[x]) for x in row} for row in rows])
    as_text.to_csv(tmp_path / "json.csv")
    pd.DataFrame(rows).to_csv(tmp_path / "printed.csv")
    sources = [dataset, pd.DataFrame(rows), *tmp_path.iterdir()]
    files = [File(path=source, question="q") for source in sources]
    renamed = as_text.rename(columns={"context": "messages"})
    files.append(File(path=renamed, question="q", columns={"context": "messages"}))
    for file in files:
        read = [{"context": x.messages, "tools": x.tools} for x in file.samples(pipe.tokenizer)]
        assert read == rows, file.path


def test_added_nulls_are_found_in_rows_that_have_left_their_data_set(pipe, tmp_path):
    dataset = datasets.Dataset.from_list(PADDED)
    assert "null" in json.dumps(dataset[0]["context"][1]["tool_calls"])
    assert_read(pipe, list(dataset), PADDED)
    dataset.to_json(tmp_path / "a.jsonl")
    for source in (tmp_path / "a.jsonl", dataset.to_pandas()):
        samples = File(path=source, question="q").samples(pipe.tokenizer)
        assert [{"context": x.messages, "tools": x.tools} for x in samples] == PADDED


def test_a_written_null_that_arrow_cannot_place_is_refused(pipe):
    rows = [{"context": history(x)} for x in ({"berth": None}, {"deck": "B"})]
    dataset = datasets.Dataset.from_list(rows)
    with pytest.raises(ValueError, match=r"arguments\.berth as a null .*datasets\.Json"):
        pipe.compress(dataset)
    with pytest.raises(ValueError, match=r"row 1 .*arguments\.berth as a null"):
        File(path=dataset, question="q").check()
    File(
        path=dataset.add_column("text", ["a", "b"]), question="q", columns={"context": "text"}
    ).check()


FUNCTION = {"name": "book", "arguments": '{"berth": null}'}


@pytest.mark.parametrize(
    "call",
    [
        CALL,
        "{{ c.function.name + c.function.arguments }}",
        "{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        '{"{{ k }}": {{ v | tojson }}}{% endfor %}',
    ],
    ids=["tojson", "joined", "items"],
)
def test_each_form_of_a_call_is_printed_alike_by_each_kind_of_template(pipe, call):
    expected = pipe.tokenizer.apply_chat_template(history({"berth": None}), tokenize=False)
    pipe.tokenizer.chat_template = template(call)
    logs = [
        history({"berth": None}),
        history(FUNCTION["arguments"]),
        history(None, tool_calls=[FUNCTION]),
        history(None, tool_calls=json.dumps([{"function": FUNCTION}])),
        history(None, function_call=FUNCTION),
    ]
    speakers = ["human", "function_call", "observation", "gpt"]
    said = ["Book it.", json.dumps(FUNCTION), "ok", "Done."]
    sharegpt = [{"from": x, "value": value} for x, value in zip(speakers, said, strict=True)]
    file = File(path=pd.DataFrame({"context": [*logs, sharegpt]}), question="q")
    from_file = [list(x.messages) for x in file.samples(pipe.tokenizer, 1000)]
    for context in pipe.compress([{"context": x} for x in logs + from_file]):
        assert text_of(pipe, context).startswith(expected)


def test_a_template_that_leaves_calls_out_is_refused(pipe):
    pipe.tokenizer.chat_template = template("")
    with pytest.raises(ValueError, match="would leave out tool calls"):
        pipe.compress(history({"berth": 4}))


def test_an_items_own_system_prompt_is_compressed_with_it(pipe):
    [own] = pipe.compress([{"context": "Pier 3.", "system_prompt": "Be brief.", "tools": []}])
    assert text_of(pipe, own) == text_of(pipe, pipe.compress("Pier 3.", system_prompt="Be brief."))
    with pytest.raises(ValueError, match="compressed already, so `tools`"):
        pipe([{"context": own, "tools": tools()}])


@pytest.mark.parametrize(
    "calls", [[{"berth": None}], [{"berth": None}, {"berth": 4, "deck": None}]]
)
def test_a_log_whose_messages_all_have_every_field_keeps_its_nulls(pipe, tmp_path, calls):
    """As a program writes it that has one class for all messages."""
    logs = [[{"tool_calls": None} | message for message in history(x)] for x in calls]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"context": x}) for x in logs))
    samples = File(path=tmp_path / "a.jsonl", question="q").samples(pipe.tokenizer)
    assert [x.messages for x in samples] == list(map(history, calls))


@pytest.mark.parametrize("silence", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize(
    "said",
    [
        "{{ m.content }}CALLS",
        "{{ '' + m.content }}CALLS",
        "{% if m.content %}{{ m.content }}{% else %}CALLS{% endif %}",
    ],
)
def test_a_call_without_words_is_printed_without_any(pipe, said, silence):
    log = history({"berth": 4})
    expected = pipe.tokenizer.apply_chat_template(log, tokenize=False)
    log[1] = {"role": "assistant", "tool_calls": log[1]["tool_calls"], **silence}
    said = said.replace("CALLS", f"{{% for c in m.tool_calls %}}{CALL}{{% endfor %}}")
    pipe.tokenizer.chat_template = (
        f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{said}<|im_end|>{{% endfor %}}"
    )
    assert text_of(pipe, pipe.compress(log)).startswith(expected)
