import subprocess
import sys

import pytest

import kvcomp
from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.labels import differences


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


def test_a_file_cut_at_any_byte_gives_its_finished_rows(write, tmp_path):
    path = write(["a", "b"])
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        finished = max(0, whole[:size].count(b"\n") - 3)  # after the header, cell and samples
        rows = store.read(tmp_path).current_rows()
        assert [row["prediction"] for _, row in rows] == ["a", "b"][:finished]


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


def test_loading_and_statistics_import_no_torch(write, tmp_path):
    write(["a", "b"], "none", 0.0)
    write(["a", "b"], score=0.25)
    code = (
        "import sys, kvcomp; found = kvcomp.compare(kvcomp.load_results(sys.argv[1]))\n"
        "print(found['difference'][0], {'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert output == "-0.75 set()\n"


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
