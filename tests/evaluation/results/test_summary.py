import csv
import io
import re

import pytest

import kvcomp
from kvcomp.evaluation.results import tables
from kvcomp.evaluation.results.plots.lines import overview_figure, overview_png
from kvcomp.evaluation.results.summary import summary as summary_of


def test_predictions_are_inert_in_csv(write, tmp_path):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1+1", "a\n=1"]
    plain = ["<script>alert(1)</script>", "__import__('os').getcwd()", 'a "b", c = d', "中文"]
    write(formulas + plain, score=-0.5)
    text = tables.as_csv(kvcomp.load_results(tmp_path)).decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    found = [row["prediction"] for row in rows]
    assert [x.replace("'", "") for x in found[: len(formulas)]] == formulas
    assert found[len(formulas) :] == plain
    for piece in re.split("[;\t\r\n]", ";".join(found)):
        assert not piece.strip().startswith(("=", "+", "-", "@"))
    assert rows[0]["score"] == "-0.5", "numbers stay numbers"


@pytest.fixture
def summary(write, tmp_path):
    write("ab", "none", 0.0)
    write("ab", "$fixed^$", None, score=0.1)
    for size, ratio, score in ((16, 0.25, 0.8), (16, 0.75, 0.4), (32, 0.25, 0.6)):
        write("ab", "snapkv", ratio, {"window_size": size, "kernel_size": 5}, score)
    return summary_of(kvcomp.load_results(tmp_path))


def test_the_table_shows_scores_and_differences(summary):
    lines = [" ".join(line.split()) for line in tables.as_text(summary).splitlines()]
    expected = r"snapkv window_size=16 0.75 2 40.0 \[.*\] -60.0 \[.*\] 25.0 8.0e-06"
    assert any(re.fullmatch(expected, line) for line in lines)
    assert len(lines) == 2 + 5


def test_the_plot_has_a_line_for_each_press_and_option(summary):
    [axes] = overview_figure(summary).axes
    lines = {line.get_label(): line for line in axes.lines}
    assert {name: list(line.get_ydata()) for name, line in lines.items()} == {
        "uncompressed": [100, 100],
        "$fixed^$": [10],
        "snapkv window_size=16": [80, 40],
        "snapkv window_size=32": [60],
    }
    assert lines["snapkv window_size=16"].get_xdata() == pytest.approx([0.25, 0.75], abs=0.02)
    assert lines["$fixed^$"].get_xdata() == pytest.approx([0.75], abs=0.02), "the measured ratio"
    assert overview_png(summary).startswith(b"\x89PNG"), "a name is not read as a formula"
