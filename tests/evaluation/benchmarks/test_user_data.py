import bz2
import datetime
import gzip
import json
import lzma

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from backports import zstd

from kvcomp.evaluation.benchmarks.file import File

HEADER = ["context", "question", "answer"]
ROWS = [["Pier 3,\nby the café.", "Which?", "3"], ["Agent 007.", "Who?", "007"]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
}


def tool(name, parameter):
    return {"name": name, "parameters": {"properties": {parameter: {"type": "string"}}}}


CALL = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": "Cork"}}]}
NESTED = {
    "plain": [
        {"id": 7, "context": "c", "question": "q", "answer": 0.5, "max_new_tokens": 9},
        {"id": 8, "context": "NA", "question": "q", "answer": None, "max_new_tokens": None},
    ],
    "passages": [
        {"context": [{"title": "T", "text": "a"}, {"text": "b"}], "question": "q", "answer": ["a"]},
        {"context": [{"text": "c"}], "question": "q", "answer": []},
    ],
    "choices": [
        {"context": "c", "question": "q", "choices": ["a", "b"], "answer": 0},
        {"context": None, "question": "q", "choices": ["a", "b"], "answer": None},
    ],
    "chats": [
        {"context": [{"role": "user", "content": "a"}, CALL], "tools": [tool("tide", "port")]},
        {"context": [{"role": "user", "content": "b"}], "tools": [tool("wind", "day")]},
    ],
}


@pytest.fixture
def read(tokenizer):
    return lambda path, **options: File(path=path, **options).samples(tokenizer)


def as_rows(samples):
    return [[x.context, x.question.removeprefix("\n\n"), *x.references] for x in samples]


@pytest.mark.parametrize("name", NESTED)
def test_a_table_object_gives_the_samples_of_the_same_rows_in_jsonl(read, jsonl, tmp_path, name):
    expected = read(jsonl("a.jsonl", NESTED[name]), question="q")
    dataset, frame = datasets.Dataset.from_list(NESTED[name]), pd.DataFrame(NESTED[name])
    dataset.save_to_disk(tmp_path / "saved")
    tables = [dataset, dataset.with_format("numpy"), dataset.to_pandas(), tmp_path / "saved"]
    for table in [*tables, frame, frame.convert_dtypes(), frame.set_index("context", drop=False)]:
        assert read(table, question="q") == expected


def test_a_frames_own_types_and_named_index(read):
    frame = pd.DataFrame({"id": [2**60 + 1], "context": "c", "answer": np.float32(0.1), 0: pd.NaT})
    [sample] = read(frame.set_index("id"), question="q")
    assert (sample.id, sample.references) == (str(2**60 + 1), ["0.1"])


def test_a_datasets_transform_makes_its_rows(read):
    dataset = datasets.Dataset.from_dict({"number": [0, 1]})
    dataset.set_transform(lambda x: {k: [RECORDS[n][k] for n in x["number"]] for k in HEADER})
    assert as_rows(read(dataset)) == ROWS


def test_a_bad_table_object_is_refused():
    frame = pd.DataFrame(RECORDS, index=["x", "y"]).assign(question=["q", None])
    dataset = datasets.Dataset.from_pandas(frame)
    for table, message in [
        (frame, r"the DataFrame, row 2 \(index 'y'\): the question is missing"),
        (dataset, r"the Dataset, row 2 \(index 1\): the question is missing"),
        (frame.set_axis(["context", "answer", "answer"], axis=1), "two columns give the answer"),
        (frame[:0], "the DataFrame has no rows"),
        (datasets.DatasetDict(test=dataset), r"Choose one split .*\['test'\]"),
        (dataset.to_iterable_dataset(), "may have no end"),
        (RECORDS, "or a DataFrame; got list"),
    ]:
        with pytest.raises(ValueError, match=message):
            File(path=table).check()


def test_a_saved_dataset_with_several_splits_needs_a_choice(read, tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(test=dataset).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "two")
    assert as_rows(read(tmp_path / "one")) == as_rows(read(tmp_path / "two/test")) == ROWS
    with pytest.raises(ValueError, match=r"several splits.*train, .*test"):
        read(tmp_path / "two")


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_file_is_read_whole_or_refused(read, tmp_path, suffix):
    path, compress = tmp_path / f"a.jsonl.{suffix}", COMPRESS[suffix]
    first, second = map(compress, LINES.splitlines(keepends=True))
    path.write_bytes(first + second)  # as `cat` joins two files
    assert as_rows(read(path)) == ROWS
    for broken in (first + second[:-9], LINES):
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=f"is not a whole .{suffix} file"):
            read(path)
    (tmp_path / f"a.csv.{suffix}").write_bytes(compress(pd.DataFrame(RECORDS).to_csv().encode()))
    assert as_rows(read(tmp_path / f"a.csv.{suffix}")) == ROWS


def test_each_document_of_a_folder_or_a_pattern_is_a_context(read, tmp_path):
    folder = tmp_path / "docs [new]"
    for name in ("b.txt", "a/c.md", "a/d.py", ".git/e.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"In {name}.\n")
    samples = read(folder, question="Well?")
    assert [(x.id, x.context) for x in samples] == [
        (name, f"In {name}.") for name in ("a/c.md", "a/d.py", "b.txt")
    ]
    assert read(folder / "**" / "*.md", question="Well?") == samples[:1]
    with pytest.raises(FileNotFoundError, match=r"no file at .*\*\.rst"):
        read(folder / "*.rst")
    for name, message in {
        "f.pdf": r"does not read .*f\.pdf.*give a pattern",
        "f.png": r"f\.png, line 1: a NUL",
        "f.csv": "both tables, such as f.csv, and other files",
    }.items():
        (folder / name).write_text("text\0")
        with pytest.raises(ValueError, match=message):
            read(folder, question="Well?")
        (folder / name).unlink()


def test_the_tables_of_a_folder_are_one_table(read, jsonl, tmp_path):
    jsonl("part-1.jsonl", RECORDS[1:])
    pd.DataFrame(RECORDS[:1]).to_parquet(tmp_path / "part-0.parquet")
    samples = read(tmp_path)
    assert (as_rows(samples), [x.id for x in samples]) == (ROWS, ["1", "2"])


@pytest.mark.parametrize(
    "passages",
    [
        [{"id": "9", "title": "T", "text": "One. Two.", "isgold": True}, {"text": "Three."}],
        [{"title": "T", "paragraph_text": "One. Two."}, {"title": "", "paragraph_text": "Three."}],
        [{"title": "T", "sentences": ["One.", " Two."]}, "Three."],
        {"title": ["T", None], "text": ["One. Two.", "Three."], "is_selected": [1, 0]},
        {"title": "T", "text": "One. Two.\n\nThree."},
    ],
)
def test_passages_give_their_titles_and_texts_and_nothing_else(read, jsonl, passages):
    path = jsonl("a.jsonl", [{"paragraphs": passages}])
    [sample] = read(path, question="q", columns={"context": "paragraphs"})
    assert sample.context == "T\nOne. Two.\n\nThree."


def test_passages_that_cannot_be_read_are_refused(read, tmp_path):
    frame = pd.DataFrame({"context": [[{"title": "T", "body": "b"}]], "question": "q"})
    with pytest.raises(ValueError, match=r"row 1 .*the fields title, body, but its text must be"):
        read(frame)
    frame.to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"row 2: .*the fields title, body"):
        read(tmp_path / "a.csv")


def test_sampled_answers_add_to_one_another(read, jsonl, tokenizer):
    path = jsonl("a.jsonl", RECORDS)
    samples = read(path, temperature=0.7, top_p=0.9, repeats=2)
    assert [x.id for x in samples] == ["1-0", "1-1", "2-0", "2-1"]
    assert samples[0].generation == {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
    assert read(path, temperature=0.7, top_p=0.9) == samples[::2]
    assert len(File(path=path, temperature=1, repeats=3).samples(tokenizer, limit=1)) == 3
    with pytest.raises(ValueError, match="Greedy repeats"):
        read(path, repeats=2)


def test_an_unknown_metric_points_to_the_option_for_ones_own(jsonl):
    with pytest.raises(ValueError, match=r"Valid names: .*f1.* metric=module\.function"):
        File(path=jsonl("a.jsonl", RECORDS), metric="mine.score").check()


@pytest.fixture
def workbook(tmp_path):
    def write(rows, change=lambda sheet: None):
        book = openpyxl.Workbook()
        book.active.append(["Notes, on a sheet of their own"])
        sheet = book.create_sheet("Rows")
        for row in rows:
            sheet.append(row)
        change(sheet)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return write


def test_a_workbook_gives_the_clean_rows(read, workbook):
    first = [ROWS[0][0].replace("\n", "_x000D_\n"), "Which?", 3, "=1/0"]
    header = ["Context", "Question ", "Answer", "Notes"]
    assert as_rows(read(workbook([["Context"], [], header, first, [], header, ROWS[1]]))) == ROWS


def test_a_merged_cell_is_in_each_of_its_rows(read, workbook):
    path = workbook([HEADER, *ROWS], lambda sheet: sheet.merge_cells("A2:A3"))
    assert as_rows(read(path)) == [ROWS[0], [ROWS[0][0], *ROWS[1][1:]]]


@pytest.mark.parametrize(
    ("value", "shown_as", "typed"),
    [
        (0.125, "0.0%", "12.5%"),
        (0.125, "0.0%_)", "12.5%"),
        (12, r"0\%", "12%"),
        (datetime.time(19, 40), "h:mm AM/PM", "7:40 PM"),
        (datetime.time(7, 40, 5), "h:mm:ss", "7:40:05"),
        (7, "000", "007"),
        (0.1 + 0.7, "General", "0.8"),
        (datetime.time(7, 40), "h:mm", "7:40"),
        (datetime.date(2024, 2, 1), "d-mmm-yy", "2024-02-01"),
        (False, "General", "false"),
    ],
)
def test_a_typed_cell_is_the_text_that_was_meant(read, workbook, value, shown_as, typed):
    path = workbook(
        [HEADER, ["c", "q", value]], lambda x: setattr(x["C2"], "number_format", shown_as)
    )
    assert read(path)[0].references == [typed]


@pytest.mark.parametrize(
    ("value", "shown_as"),
    [(datetime.date(2024, 3, 4), "d-mmm"), (datetime.date(1969, 7, 1), "mmm-yy"), (0.75, "# ?/?")],
)
def test_a_cell_that_excel_has_reinterpreted_is_refused(read, workbook, value, shown_as):
    """These are what it makes of 3/4, of July 1969 and of 0 3/4."""
    path = workbook(
        [HEADER, ["c", "q", value]], lambda x: setattr(x["C2"], "number_format", shown_as)
    )
    with pytest.raises(ValueError, match=r"row 2: 'answer' .*Format the cell as text"):
        read(path)


def test_answers_too_long_for_the_default_budget_are_refused(tokenizer):
    solution = "It has 3 rows of 6 seats. " * 9 + "#### 18"
    rows = pd.DataFrame({"context": "c", "question": "q", "answer": [[solution], ["18"]]})
    needed = len(tokenizer.encode(solution, add_special_tokens=False))
    with pytest.raises(ValueError, match=rf"1 of 2 .* {needed} tokens.*benchmark\.max_new_tokens"):
        File(path=rows).samples(tokenizer, limit=1)
    assert File(path=rows, max_new_tokens=8).samples(tokenizer)[0].max_new_tokens == 8
    rows.loc[0, "answer"].append("18")
    assert File(path=rows).samples(tokenizer)[0].max_new_tokens == 50


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER, ["c", "q", "=1+1"]], r"sheet 'Rows', row 2: 'answer' holds the formula '=1\+1'"),
        ([[], HEADER, ["c", "q", "#N/A"]], "row 3: 'answer' holds the spreadsheet error #N/A"),
        ([HEADER, ["c", "q", "a", "b"]], "row 2: 'b' is beyond the header"),
        (ROWS, "no header row with a column 'context'"),
    ],
)
def test_a_bad_workbook_is_refused(read, workbook, rows, message):
    with pytest.raises(ValueError, match=message):
        read(workbook(rows))


def test_one_of_several_sheets_is_named(read, workbook, jsonl):
    path = workbook(
        [HEADER, *ROWS], lambda sheet: sheet.parent.copy_worksheet(sheet).delete_rows(2)
    )
    with pytest.raises(ValueError, match=r"Several sheets .*Rows, Rows Copy.*benchmark\.sheet"):
        read(path)
    assert as_rows(read(path, sheet="Rows Copy")) == ROWS[1:]
    with pytest.raises(ValueError, match="is for xlsx files"):
        read(jsonl("a.jsonl", RECORDS), sheet="Rows")
    path.write_text("context,question")
    with pytest.raises(ValueError, match="not a readable xlsx file"):
        read(path)
