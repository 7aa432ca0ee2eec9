import json
import math

import pyarrow as pa
import pytest

import kvcomp
from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.names import differences
from tests.evaluation.made_up import write_cell
from tests.support.marks import no_warnings


def predictions(folder):
    return kvcomp.load_results(folder)["prediction"].tolist()


def test_text_comes_back_as_it_was(write, tmp_path):
    texts = [
        "",
        "NaN",
        "null",
        "007",
        " a\r\nb\u2028",
        "\x00",
        "中文 🙂",
        "__import__('os')",
        "=1+1",
    ]
    write(texts + texts)
    assert predictions(tmp_path) == texts + texts


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_a_file_cut_at_any_byte_gives_its_finished_rows(write, tmp_path, stride):
    path = write(["a", "b"])
    whole = path.read_bytes()
    ends = [place + 1 for place, byte in enumerate(whole) if byte == ord("\n")]
    around_ends = {end + step for end in ends for step in (-2, -1, 0, 1)}
    for size in sorted({*range(0, len(whole), stride), *around_ends}):
        path.write_bytes(whole[:size])
        finished = max(0, whole[:size].count(b"\n") - 3)  # after the header, cell and samples
        rows = store.read(tmp_path, {"prediction": pa.string()}).rows
        assert rows["prediction"].to_pylist() == ["a", "b"][:finished]


def test_a_row_written_twice_counts_once(write, tmp_path):
    write(["old", "b"])
    write(["new"])
    assert predictions(tmp_path) == ["new", "b"]


def test_a_damaged_line_costs_only_its_row(write, tmp_path):
    path = write(["a", "b", "c"])
    path.write_bytes(path.read_bytes().replace(b'"b", "context_tokens"', b"\x00\xff"))
    with pytest.warns(UserWarning, match="Line 5 of .* is damaged"):
        assert predictions(tmp_path) == ["a", "c"]


@pytest.mark.parametrize("read", [kvcomp.load_results, store.check_folder])
def test_another_format_version_is_refused(write, tmp_path, read):
    path = write(["a"])
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="format version 2, and this kvcomp reads version 1"):
        read(tmp_path)


def test_a_folder_without_results_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no results in"):
        kvcomp.load_results(tmp_path)


@pytest.mark.parametrize(
    ("configs", "labels"),
    [
        ([{"a": 1, "b": {"c": 2}}, {"a": 1, "b": {"c": 3}}], ["b.c=2", "b.c=3"]),
        ([{}, {"a": None}, {"a": "null"}], ["", "a=null", 'a="null"']),
        ([{"a": 1, "fingerprint": "x"}, {"a": 2, "fingerprint": "y"}], ["a=1", "a=2"]),
        ([{"fingerprint": "x"}, {"fingerprint": "y"}], ["fingerprint=x", "fingerprint=y"]),
    ],
)
def test_labels_name_only_what_differs(configs, labels):
    found = differences({str(i): ("family", config) for i, config in enumerate(configs)})
    assert list(found.values()) == labels


def row_line(**fields):
    keys = {"kind": "row", "time": 9e9, "cell": "b None knorm 0.5 {'options': {}}"}
    return json.dumps(keys | {"digest": "b None 1", "prediction": "wrong"} | fields).encode()


@pytest.mark.parametrize("block_bytes", [1, 700, 1 << 20])
@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"null",
        b"[1]",
        b"{}",
        b"\0" * 9,
        row_line()[:-9],
        row_line() + row_line(),
        row_line() + b"\0",
        row_line().replace(b"wrong", b"\xff"),
        row_line(score="high"),
        row_line(time=None),
        row_line(details={"a": [1]}).replace(b"[1]", b"[1}"),
        row_line(question="ab").replace(b'"ab"', b'"a"b"'),
        row_line(digest=None),
    ],
)
def test_damage_of_any_kind_is_named_by_its_line(write, tmp_path, monkeypatch, line, block_bytes):
    monkeypatch.setattr(store, "_BLOCK_BYTES", block_bytes)
    path = write(list("abcdef"))
    lines = path.read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[:7], line, *lines[7:]]))
    with pytest.warns(UserWarning) as caught:
        assert predictions(tmp_path) == list("abcdef")
    assert [str(x.message).split(" of ")[0] for x in caught] == ["Line 8"]


@no_warnings
def test_whatever_python_wrote_loads(tmp_path):
    odd = [
        {"references": [1, "1", ["a", None], 2**70], "details": {"a": {"b": 1}}},
        {"references": ["\ud800"], "details": {"a": "\udc00"}, "kl_divergence": math.inf},
        {"references": [], "details": {"a": 1.0}, "kl_divergence": math.nan, "new": [1, "x"]},
    ]
    path = write_cell(tmp_path, "knorm", 0.5, odd)
    with path.open("a") as file:
        file.write(json.dumps({"kind": "future", "time": 1, "score": "high", "cell": [1]}) + "\n")
    results = kvcomp.load_results(tmp_path)
    for name in ("references", "details"):
        assert repr(results[name].tolist()) == repr([row[name] for row in odd])
    assert results["kl_divergence"].fillna(-1).tolist() == [-1, math.inf, -1]


def test_the_later_row_wins_whichever_file_holds_it(write, tmp_path):
    older, newer = write(["old"]), write(["new"])
    for first, second in [(older, newer), (newer, older)]:
        first.rename(a := first.with_name("a.jsonl"))
        second.rename(b := first.with_name("b.jsonl"))
        assert predictions(tmp_path) == ["new"]
        a.rename(first)
        b.rename(second)


def test_the_reply_is_the_prediction_unless_it_was_stored(tmp_path):
    write_cell(tmp_path, "knorm", 0.5, [{"prediction": "4"}])
    assert kvcomp.load_results(tmp_path)["reply"].tolist() == ["4"]
    write_cell(tmp_path, "tova", 0.5, [{"prediction": "", "reply": "<think>So"}])
    assert kvcomp.load_results(tmp_path)["reply"].tolist() == ["4", "<think>So"]


def test_a_job_learns_what_its_own_cells_lack(tmp_path):
    write_cell(tmp_path, "tova", 0.5, [1, 1, 1, 1])
    write_cell(tmp_path, "knorm", 0.5, [1, {}, 0], costs=[{"seconds_per_token": 1}])
    write_cell(tmp_path, "knorm", 0.5, [{"score": 1, "kl_divergence": 0}])
    cell = "b None knorm 0.5 {}"
    _, done = store.read_progress(tmp_path, [cell])
    assert done.rows == {
        (cell, "b None 0"): {"score", "kl_divergence"},
        (cell, "b None 1"): set(),
        (cell, "b None 2"): {"score"},
    }
    assert done.costs == {(cell, "b None 0")}
