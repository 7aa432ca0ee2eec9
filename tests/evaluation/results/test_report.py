import csv
import re

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.results import report
from kvcomp.evaluation.results.commands import report_command
from kvcomp.evaluation.sweep.job_store import passage_of
from tests.evaluation.latex import needs_latex, typeset
from tests.evaluation.made_up import results_of, write_cell

NAMES = [
    "=1+1",
    "*a|b* `c` <b>d</b> [e](f) &amp; ~~g~~ $h$ www.i.org \\",
    r"[\input{x}] 100% #1 & a_b^c~",
]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "_setting_figures", lambda rows: iter(()))


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_cells_are_ranked_within_their_size(tmp_path, capsys):
    cells = {("none", 0.0): [1], ("a", 0.5): [0.2], ("b", 0.5): [0.9], ("c", 0.5): [0.9]}
    results_of(tmp_path, cells | {("a", 0.9): [1], ("b", 0.9): [0]})
    unlabelled = {(x, 0.5): [{"score": None, "kl_divergence": y}] for x, y in [("a", 2), ("b", 1)]}
    results_of(tmp_path, unlabelled, benchmark="unlabelled")
    assert report_command([str(tmp_path)]) == 0
    assert capsys.readouterr().out.strip() == str(tmp_path / "report.html")
    ranks = [f"{x['press']}{x['rank']}" for x in rows_of(tmp_path / "leaderboard.csv")]
    assert ranks == ["none", "b1", "c1", "a3", "a1", "b2", "b1", "a2"]


@pytest.mark.parametrize("has_baseline", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_cell_that_holds_more_than_it_asked_for_is_ranked_apart(tmp_path, has_baseline):
    def cell(score, after_context, peak=5e6, decoding=False):
        sizes = {"cache_bytes": int(after_context), "peak_cache_bytes": peak}
        return [{"score": score, "evicts_while_decoding": decoding, **sizes}]

    cells = {
        ("idle", 0.5): cell(1, 4e6, decoding=True),
        ("half", 0.5): cell(0.4, 2e6),
        ("nearly", 0.5): cell(0.6, 2.1e6),
        ("threshold", None): cell(0.9, 3e6),
        ("harsh", None): cell(0.1, 1e6),
    }
    results = results_of(tmp_path, cells | ({("none", 0.0): cell(1, 4e6)} if has_baseline else {}))
    kvcomp.write_report(tmp_path)
    board = [(x["group"], x["rank"], x["press"]) for x in rows_of(tmp_path / "leaderboard.csv")]
    assert board[has_baseline:] == [
        ("1", "1", "idle"),
        ("2", "1", "nearly"),
        ("2", "2", "half"),
        ("3", "1", "threshold"),
        ("4", "1", "harsh"),
    ]
    ax = kvcomp.plot_ranking(results[results["ratio"].notna()], Figure().add_subplot())
    assert [x.get_text() for x in ax.get_yticklabels()] == ["nearly", "idle (holds 5 MB)", "half"]


def test_lost_answers_are_those_that_the_baseline_had(tmp_path):
    cells = {("none", 0.0): [1, 1, 0, 0.8, 1], ("a", 0.5): [0, 0.9, 0, 0.4, 1]}
    results_of(tmp_path, cells | {("b", 0.5): [1, 1, 1, 0]})
    page = kvcomp.write_report(tmp_path, questions=1).read_text()
    lost = [
        (x["press"], x["sample_id"], x["prediction_baseline"])
        for x in rows_of(tmp_path / "lost.csv")
    ]
    assert lost == [("a", "0", "none says 0"), ("a", "3", "none says 3"), ("b", "3", "none says 3")]
    assert set(re.findall(r"Question \d", page)) == {"Question 3"}
    assert "Here are the 1 that most cells lost" in page
    assert "Not every question has been answered in 1 cell," in page


def test_a_cell_that_never_answered_is_named(tmp_path):
    results_of(tmp_path, {("none", 0.0): [], ("a", 0.5): [1]})
    page = " ".join(kvcomp.write_report(tmp_path).read_text().split())
    assert "answered in 1 cell, of none." in page
    assert "The uncompressed model has no answers" in page


@pytest.fixture(scope="module")
def oddly_named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    for name in NAMES:
        write_cell(folder, name, 0.5, [1], benchmark=NAMES[2] + "\n# more")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_images", lambda figures: [])
        kvcomp.write_report(folder)
    return folder


def test_names_stay_text_in_markdown_and_csv(oddly_named):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse((oddly_named / "leaderboard.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {child.content for child in inline} >= {*NAMES, f"m {NAMES[2]} # more"}
    assert "'=1+1" in [row["press"] for row in rows_of(oddly_named / "leaderboard.csv")]


def test_names_stay_text_in_latex(oddly_named):
    escaped = r"{[}\textbackslash{}input\{x\}{]} 100\% \#1 \& a\_b\textasciicircum{}c"
    assert escaped in (oddly_named / "leaderboard.tex").read_text()


@needs_latex
def test_latex_compiles(oddly_named):
    text, _ = typeset(oddly_named, r"\input{leaderboard}", packages="booktabs")
    assert "100% #1 &" in text


@needs_latex
def test_a_long_and_wide_leaderboard_fits_its_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_cost_figures", lambda rows: iter(()))
    rows = [{"score": x, "kl_divergence": 0.1234, "top1_agreement": 1} for x in (1, 0)]
    costs = [{"first_token_seconds": 1, "seconds_per_token": 0.1, "peak_memory_bytes": 777.7e6}]
    cells = [("none", 0.0), *(("ada_expected_attention", x / 100) for x in range(1, 60))]
    results_of(tmp_path, dict.fromkeys(cells, rows), costs=costs)
    kvcomp.write_report(tmp_path)
    for options, packages in [("", "booktabs"), ("twocolumn", "booktabs,graphicx")]:
        text, overfull = typeset(tmp_path, r"\input{leaderboard}", options, packages)
        assert overfull == []
        assert text.count("0.1234") == text.count("777.7") == 60


def test_a_folder_without_answers_is_refused_and_left_alone(tmp_path, capsys):
    assert report_command([str(tmp_path / "absent")]) == 2
    assert "no results in" in capsys.readouterr().err
    write_cell(tmp_path, "none", 0.0, [])
    assert report_command([str(tmp_path)]) == 2
    assert "no answer yet" in capsys.readouterr().err
    assert report_command([str(tmp_path), "--questions", "-1"]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["records"]


@pytest.mark.parametrize(
    ("before", "after", "references", "expected"),
    [
        (5, 5, ["key"], "a" * 5 + "key" + "z" * 5),
        (5000, 5000, [7, "absent", "key"], "… " + "a" * 1000 + "key" + "z" * 997 + " …"),
        (5000, 2, ["key"], "… " + "a" * 1995 + "keyzz"),
        (5000, 2, [], "a" * 2000 + " …"),
    ],
    ids=["short", "middle", "end", "unlabelled"],
)
def test_the_passage_is_around_the_reference(before, after, references, expected):
    context = "a" * before + "key" + "z" * after
    assert passage_of(Sample("1", "t", context, "?", references)) == expected
