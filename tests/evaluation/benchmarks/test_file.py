import csv
import io
import json

import numpy as np
import pandas as pd
import pytest

from kvcomp.evaluation.benchmarks.file import File
from kvcomp.evaluation.benchmarks.registry import score_row

HEADER = ["context", "question", "answer"]
ROWS = [
    ['The café opened in 1987;\nit is "Zoë\'s", now.', "When, exactly?", "1987"],
    ["A ticket costs 12.5 € at {place} for $x %s.", "What is {0}?", "12.5"],
    ["Agent 007 said None.", "=1+1", "007"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


CLEAN = table([HEADER, *ROWS])
NUMERIC = [{**RECORDS[0], "answer": 1987.0}, {**RECORDS[1], "answer": 12.5}, RECORDS[2]]
VARIANTS = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "utf16.tsv": table([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + table([HEADER, *ROWS], delimiter=";"),
    "quoted.csv": table([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "header-case.csv": table([["CONTEXT", " Question ", "Answers"], *ROWS]),
    "title.csv": table([["Context", "", ""], ["Made today; draft"], [], HEADER, *ROWS]),
    "empty-rows.csv": table([HEADER, [], ROWS[0], ["", " ", ""], *ROWS[1:], [], []]),
    "header-again.csv": table([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "index.csv": pd.DataFrame(RECORDS).assign(notes="x").to_csv(),
    "empty-columns.csv": table([[*row, "", ""] for row in [HEADER, *ROWS]]),
    "clean.jsonl": lines(RECORDS),
    "bom-crlf-gaps.jsonl": "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n"),
    "numbers.jsonl": lines(NUMERIC),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": lines(RECORDS),
    "wrapped.json": json.dumps({"data": RECORDS}, indent=2),
    "keys.json": json.dumps([{k.title(): v for k, v in x.items()} for x in RECORDS]),
    "rows.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return File(path=str(path), **options).samples(tokenizer)

    return read


def as_rows(samples):
    return [[x.context, x.question.removeprefix("\n\n"), *x.references] for x in samples]


@pytest.mark.parametrize("name", VARIANTS)
def test_every_ordinary_form_gives_the_same_samples(read, name):
    samples = read(name, VARIANTS[name])
    assert as_rows(samples) == ROWS
    assert [sample.id for sample in samples] == ["1", "2", "3"]


def test_windows_1252_is_named_not_guessed(read):
    with pytest.raises(ValueError, match=r"line 2: the byte 0xE9 .*benchmark.encoding=cp1252"):
        read("old.csv", CLEAN.encode("cp1252"))
    assert as_rows(read("old.csv", CLEAN.encode("cp1252"), encoding="cp1252")) == ROWS


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_very_long_cell_arrives_whole(read, suffix):
    row = ["word,\u2028 \x0c" * 300_000 + "end", "Last word?", "end"]
    text = table([HEADER, row]) if suffix == "csv" else lines([dict(zip(HEADER, row, strict=True))])
    assert as_rows(read(f"long.{suffix}", text)) == [row]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,query\nx,y\n", "no header row with a column 'context'"),
        ("a.csv", "context,question\nx,y\n,z\n", "row 3: the context is missing"),
        ("a.csv", 'context,question\n"x\ny",q\nx,\n', r"row 3 \(line 4\): the question is missing"),
        ("a.csv", "context,question\nx, y,z\n", "row 2: 'z' is beyond the header's 2 columns"),
        ("a.csv", 'context,question\nx,y\n"x,y\nx,y\n', "row 3: a quoted cell does not end"),
        (
            "a.csv",
            "context,question,answer,answer\nx,y,1,2\n",
            "row 2: two columns give the answer",
        ),
        ("a.csv", "context,question,answer\nx,y,#NAME?\n", "row 2: .* spreadsheet error #NAME"),
        ("a.csv", "context;question;max_new_tokens\nx;y;1.200\n", "row 2: .* whole number"),
        ("a.csv", "context,question,answer\nx,y,{'text': array}\n", "row 2: .*Export JSONL"),
        ("a.csv", "context,question,answer\nx,y,(3.5)\n", "row 2: .* may be a negative number"),
        ("a.csv", "context;question;answer\nx;y;1,250\n", "row 2: .* thousands or decimals"),
        ("a.csv", "context,question,answer\nx,y,N/A\n", "row 2: .* there is no answer"),
        ("a.csv", "context,question\nx\0,y\n", "line 2: a NUL"),
        ("a.csv", "context,question\n", "has no rows"),
        ("a.jsonl", lines(RECORDS) + '{"context": "x', "line 4, column 13: not valid JSON"),
        ("a.jsonl", '\n"text"', "line 2: expected an object"),
        ("a.jsonl", '{"context": "x", "context": "y"}', "line 1: .*'context' is given twice"),
        ("a.jsonl", '{"context": {"a": 1}, "question": "q"}', "line 1: 'context' must be text"),
        ("a.jsonl", '{"context": "\\ud800", "question": "q"}', "line 1: .* surrogate"),
        ("a.parquet", "context,question", "not a readable Parquet file"),
        ("a.xls", "PK", "Save it as one of: .*csv"),
    ],
)
def test_a_broken_file_is_refused_with_its_row_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(ValueError, match=message):
        File(path=str(tmp_path / name)).check()


def test_optional_columns_and_mapped_names(read):
    text = table(
        [
            ["Body", "Ask", "context", "Gold", "Answer Prefix", "task", "Max New Tokens", "id"],
            ["b", "q", "not this", "g", "It is", "Dates", "1.2E+01", "x1"],
            ["b", "q", "not this", "", "", "dates.", "", "x2"],
        ]
    )
    columns = {"context": "body", "question": "Ask", "answer": "Gold", "task": None}
    assert [
        (x.id, x.context, x.references, x.answer_prefix, x.task, x.max_new_tokens)
        for x in read("a.csv", text, columns=columns)
    ] == [("x1", "b", ["g"], "It is", "Dates", 12), ("x2", "b", [], "", "Dates", 50)]
    with pytest.raises(ValueError, match=r"columns\.answer is 'Gould', but .* Body, Ask"):
        read("a.csv", text, columns={**columns, "answer": "Gould"})


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ('["a", "\\ud83d\\ude00"]', ["a", "😀"]),
        ("['a', \"b's\"]", ["a", "b's"]),
        ("['a' 'b']", ["a", "b"]),
        ("['[1, 2]']", ["[1, 2]"]),
        ("[0, 1)", ["[0, 1)"]),
        ("['(3, 4)']", ["(3, 4)"]),
        ("[12]", ["[12]"]),
        ("[1990] and [1991]", ["[1990] and [1991]"]),
        ("['N/A']", ["N/A"]),
        ("['a', print(1)]", ["['a', print(1)]"]),
    ],
)
def test_a_cell_can_list_answers(read, cell, answers):
    assert read("a.csv", table([HEADER, ["c", "q", cell]]))[0].references == answers


@pytest.mark.parametrize(
    "answers",
    [
        [3, 4],
        [-2.5, 1e-9],
        np.array([3.0, 4.0]),
        list(np.array([3, 4])),
        list(np.array(["a"])),
        ["a", 4],
        ["a", None],
        [None],
        [["a"], ["b"]],
        ("a", "b"),
        {"a"},
        (3, 4),
        (3,),
        {3, 4},
        (np.int64(3), np.int64(4)),
    ],
    ids=str,
)
def test_a_printed_collection_is_never_one_answer(read, answers):
    frame = pd.DataFrame({"context": "c", "question": "q", "answer": ["x", answers]})
    with pytest.raises(ValueError, match=r"row 3: .* may be a list of answers") as refusal:
        read("a.csv", frame.to_csv())
    as_typed = str(refusal.value).partition("or write ")[2].removesuffix(" to mean it as typed.")
    [sample] = read("a.csv", table([HEADER, ["c", "q", as_typed]]))
    assert sample.references == [str(answers)]
    assert read("a.csv", frame.to_csv(), answer_format="text")[1].references == [str(answers)]


@pytest.mark.parametrize(
    ("answer", "reply"), [(3.0, "3"), ("3.0", "3.0"), (1e16, "10000000000000000")]
)
def test_a_number_that_pandas_has_respelled_still_meets_its_answer(read, answer, reply):
    frame = pd.DataFrame({"context": "c", "question": "q", "answer": [answer, None]})
    sample, _ = read("a.csv", frame.to_csv(), metric="squad_f1")
    assert score_row("file", "file", reply, sample.references, sample.details) == 1


def test_passages_read_the_same_from_a_table(read):
    frame = pd.DataFrame({"context": [["It's one.", "Two\nlines."]], "question": "q"})
    assert read("a.csv", frame.to_csv()) == read("a.parquet", frame.to_parquet())
    for printed in ([["Title", ["One."]]], {"title": ["Title"], "sentences": [["One."]]}):
        with pytest.raises(ValueError, match=r"row 2: .* titles and sentences"):
            read("a.csv", frame.assign(context=[printed]).to_csv())


@pytest.mark.parametrize(
    "rows",
    [
        [['"Go, he said.', "Who?", "he"], ["Two.", "q", "2"], ['It is 12"', "Size?", "12"]],
        [["One.", "Which?", '"Heroes'], ["Two.", "q"], ["Three.", "Size?", '12"']],
        [['"Go.', 'Is it 12"', "yes"]],
        [['"Go," he said.', "Who?", "he"]],
    ],
)
def test_stray_quotes_in_a_plain_tsv_swallow_nothing(read, rows):
    text = "".join("\t".join(row) + "\n" for row in [HEADER, *rows])
    with pytest.raises(ValueError, match=r"row 2: .*benchmark\.quotes=false"):
        read("a.tsv", text)
    assert as_rows(read("a.tsv", text, quotes=False)) == rows


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
@pytest.mark.parametrize(
    "rows",
    [
        [['"Go.', "Who?", "he"], ['It is 12"', "Size?", "12"]],
        [['"Go.', "Who?"], ['It is 12"', "Size?", "12"]],
        [['"Go.', "Who?", "he"], ["Alone"], ['It is 12"', "Size?", "12"]],
    ],
)
def test_stray_quotes_are_refused_with_the_option_for_each_reading(read, rows, delimiter):
    text = "".join(delimiter.join(row) + "\n" for row in [HEADER, *rows])
    with pytest.raises(ValueError, match=r"row 2: quote marks join .*quotes=false.*=always"):
        read("a.csv", text)
    plain = read("a.csv", text, quotes=False, question="q")
    assert [x.context for x in plain] == [row[0] for row in rows]
    assert len(read("a.csv", text, quotes="always")) == 1


@pytest.mark.parametrize(
    "context",
    [
        "Go, he said, now.\nThey went.",
        "It cost 1,200, or 1,300.\nIt sank.",
        "“Go,” I said, “now,”\nand went.",
        "a,b,c\n1,2,3",
    ],
)
@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [1, 2, 0]])
def test_prose_with_commas_is_no_row(read, context, order):
    row = [context, "q", "a"]
    assert as_rows(read("a.csv", table([[x[i] for i in order] for x in (HEADER, row)]))) == [row]


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [1, 2, 0]])
def test_a_quoted_tsv_cell_can_hold_indented_code(read, order):
    row = ["def f():\n\tif x:\n\t\treturn 1\n\treturn 2", "What?", "2"]
    text = table([[cells[i] for i in order] for cells in (HEADER, row)], delimiter="\t")
    assert as_rows(read("a.tsv", text)) == [row]


def test_a_context_that_excel_has_cut_is_refused(read, caplog):
    rows = [HEADER, ["c" * 32766 + " ", "q", "a"], ["c", "q", ""]]
    with pytest.raises(ValueError, match="row 2: the context has 32,767 characters"):
        read("a.csv", table(rows))
    assert len(read("a.csv", table([*rows, ["c" * 40000, "q", "a"]]))) == 3
    assert "1 of 3 rows" in caplog.text


def test_records_in_a_cell_are_passages_or_a_document_or_refused(read):
    def context(cell):
        return read("a.csv", table([HEADER, [cell, "q", "a"]]))[0].context

    passages = [{"title": "T", "text": "One."}, {"text": "Two."}]
    assert context(str(passages)) == context(json.dumps(passages)) == "T\nOne.\n\nTwo."
    document = json.dumps([{"name": "Ann", "role": "cook"}])
    assert context(document) == document
    for cell in (json.dumps([{"text": "One.", "likes": 3}]), str(np.array(passages))):
        with pytest.raises(ValueError, match=r"row 2: .* or else a document\. Export JSONL"):
            context(cell)


def test_plain_text_is_one_unlabelled_context(read):
    [sample] = read("a.txt", "One.\r\nTwo.\r\n", question="Go on.")
    assert as_rows([sample]) == [["One.\nTwo.", "Go on."]]
    assert score_row("file", sample.task, "x", sample.references, sample.details) is None


def test_squad_as_published_and_as_the_hub_stores_it(read):
    answers = [{"text": "x", "answer_start": 0}, {"text": "x"}, {"text": "y"}]
    paragraphs = [
        {"context": "x y", "qas": [{"id": "a", "question": "One?", "answers": answers}]},
        {"context": "z", "qas": [{"id": "b", "question": "Two?", "answers": []}]},
    ]
    nested = json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]})
    flat = pd.DataFrame(
        {
            "id": ["a", "b"],
            "context": ["x y", "z"],
            "question": ["One?", "Two?"],
            "answers": [{"text": ["x", "x", "y"]}, {"text": []}],
        }
    )
    assert as_rows(read("a.json", nested)) == [["x y", "One?", "x", "y"], ["z", "Two?"]]
    assert read("a.json", nested) == read("a.parquet", flat.to_parquet())
    assert {x.context for x in read("a.json", nested, whole_articles=True)} == {"x y\n\nz"}
    for words, contexts in {1: ["x y", "z"], 2: ["x y", "z"], 3: ["x y\n\nz"] * 2}.items():
        assert [x.context for x in read("a.json", nested, section_words=words)] == contexts


def test_real_question_sets(shared, tokenizer):
    def samples(name, **options):
        path = str(shared / "data/qa" / name)  # with this tokenizer, a character is a token
        return File(path=path, max_new_tokens=200, **options).samples(tokenizer)

    squad = samples("squad_dev_sample.json", whole_articles=True)
    assert (len(squad), len({sample.context for sample in squad})) == (1914, 10)
    for sample in squad + samples("xquad_zh_sample.json"):
        assert sample.references and all(x in sample.context for x in sample.references)
    hotpot = samples("hotpotqa_distractor_sample.jsonl")
    assert len(hotpot) == 50
    assert hotpot[0].references[0] in hotpot[0].context
    assert all(x.context.count("\n\n") >= 1 for x in hotpot)
