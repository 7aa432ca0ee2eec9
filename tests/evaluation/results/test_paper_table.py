import io
import math

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import kvcomp
from kvcomp.evaluation.results.commands import table_command
from tests.evaluation.latex import needs_latex, typeset
from tests.evaluation.made_up import results_of, write_cell

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rows(qa, code, kl_divergence=0.0):
    """Each value on 20 contexts. They vary a little around it, by as much as the press is off."""
    values = [("qa", x) for x in qa] + [("code", x) for x in code]
    wobbles = [kl_divergence * (i - 9.5) / 1000 for i in range(20)]
    return [
        {"task": task, "score": x + wobble * (0 < x < 1), "kl_divergence": kl_divergence + wobble}
        for task, x in values
        for wobble in wobbles
    ]


# `steady` is a little below the baseline on every question, which only a paired interval can show.
# `erratic` is further from it on average, but far on both sides.
CELLS = {
    ("none", 0.0): rows([0.9, 0.1, 0.5, 0.5], [0.4, 0.6]),
    ("steady", 0.5): rows([0.88, 0.08, 0.48, 0.48], [0.38, 0.58], 0.3),
    ("erratic", 0.5): rows([0, 0.9, 0, 0.9], [1, 0.1], 0.1),
    ("steady", 0.75): rows([0, 0, 0.4, 0.4], [0.1, 0.1], 0.5),
    ("erratic", 0.75): rows([0, 0, 0.4, 0.4], [0.2, 0.2], 0.9),
}
TABLE = [
    ["Size", "Method", "qa", "code", "Average"],
    ["full", "Uncompressed", "50.0", "50.0", "50.0"],
    ["ratio 0.5", "erratic", "45.0", "**55.0**", "**50.0**"],
    ["", "steady", "**48.0**†", "48.0†", "48.0†"],
    ["ratio 0.75", "erratic", "**20.0**†", "**20.0**†", "**20.0**†"],
    ["", "steady", "**20.0**†", "10.0†", "15.0†"],
]
ODD = ["a_b 5% & c|d", r"[\input{x}] #1 $y^2$ ~z", "*e* `f` <g> --h [i](j)", "Method"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    results_of(folder := tmp_path_factory.mktemp("results"), CELLS)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return kvcomp.load_results(folder)


def cells_of(markdown):
    heading, _, *lines = markdown.split("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (heading, *lines)]


def table_of(results, **options):
    return cells_of(kvcomp.paper_table(results, format="markdown", **options))


def test_the_best_of_each_size_is_bold_and_paired_differences_are_marked(results):
    assert table_of(results) == TABLE


def test_latex_has_the_same_cells_whatever_pandas_is_set_to(results):
    with pd.option_context("styler.format.escape", "latex", "styler.latex.environment", "table"):
        latex = kvcomp.paper_table(results, columns="qa")
    plain = latex.replace(r"\rlap{$^\dagger$}", "†").replace(r"\textbf{", "**").replace("}", "**")
    lines = [line.removesuffix(r"\\") for line in plain.splitlines() if "&" in line]
    assert [[cell.strip() for cell in line.split("&")] for line in lines] == [x[:3] for x in TABLE]
    assert latex.count(r"\midrule") == 3 and r"\begin{table}" not in latex


def test_the_frame_has_unrounded_numbers_and_both_marks(results):
    table = kvcomp.paper_table(results, format="dataframe", columns=["code", "qa"], digits=0)
    assert list(table["value"].columns) == ["code", "qa"]
    row = table.loc["ratio 0.5", "steady"]
    assert list(row["value"]) == pytest.approx([48, 48])
    assert (list(row["best"]), list(row["differs"])) == ([False, True], [True, True])
    assert table["differs"].loc["full"].isna().all(axis=None)


def test_columns_rows_and_names_are_chosen(results):
    labels = {"steady": "Ours", "average": "Mean", "kl_divergence": "KL", "qa": "not shown"}
    columns = ["kl_divergence", "code", "average"]
    assert table_of(results, columns=columns, presses=["steady", "erratic"], labels=labels)[:3] == [
        ["Size", "Method", "KL", "code", "Mean"],
        ["ratio 0.5", "Ours", "0.300†", "48.0†", "48.0†"],
        ["", "erratic", "**0.100**†", "**55.0**", "**55.0**"],
    ]


def test_marks_can_be_against_another_press_of_the_same_size(results):
    table = table_of(results, against="steady", columns=["qa", "code"])
    assert [row[1] for row in table if "†" in row[3]] == ["erratic"]
    assert table[4] == ["ratio 0.75", "erratic", "**20.0**", "**20.0**†"]
    assert "†" not in kvcomp.paper_table(results, format="markdown", against=None, columns="qa")


def test_a_column_of_ones_own_may_be_better_when_lower(results):
    own = results.assign(errors=1 - results["score"])
    options = {"metric": "errors", "columns": "qa", "against": None, "digits": 2}
    assert [row[2] for row in table_of(own, **options)[2:4]] == ["**0.55**", "0.52"]
    lower = table_of(own, lower_is_better="errors", **options)
    assert [row[2] for row in lower[2:4]] == ["0.55", "**0.52**"]


def test_perplexity_is_of_all_tokens_and_the_lowest_is_bold(tmp_path):
    def texts(short, long):
        return [
            {
                "task": task,
                "log_likelihood": -n * math.log(x),
                "scored_tokens": n,
                "scored_bytes": n,
            }
            for task, n, x in (("short", 10, short), ("long", 30, long))
        ]

    results = results_of(tmp_path, {("a", 0.5): texts(1, 16), ("b", 0.5): texts(81, 1)})
    assert table_of(results, against=None) == [
        ["Size", "Method", "short", "long", "Overall"],
        ["ratio 0.5", "a", "**1.00**", "16.00", "8.00"],
        ["", "b", "81.00", "**1.00**", "**3.00**"],
    ]


@pytest.mark.slow
def test_normalized_accuracy_is_a_column(tmp_path):
    choices = [{"score": x, "normalized_accuracy": y} for x, y in [(1, 1), (0, 1), (0, 1), (0, 0)]]
    results = results_of(tmp_path, {("none", 0.0): choices})
    table = table_of(results, columns=["t", "normalized_accuracy"])
    assert table[1] == ["full", "Uncompressed", "25.0", "75.0"]


def test_bits_byte_fractions_and_models_make_groups(tmp_path):
    for press, ratio, cell in [
        ("a", 0.5, {}),
        ("a", 0.5, {"bits": 4}),
        ("a", None, {"byte_fraction": 1 / 8, "bits": 4}),
        ("b", None, {"byte_fraction": 1 / 8}),
        ("b", None, {"budget": 64, "model": "other"}),
    ]:
        write_cell(tmp_path, press, ratio, [1], **cell)
    assert list(kvcomp.paper_table(tmp_path, format="dataframe", against=None).index) == [
        ("m", "1/8 of the bytes", "a bits=4"),
        ("m", "1/8 of the bytes", "b"),
        ("m", "ratio 0.5", "a"),
        ("m", "ratio 0.5, 4 bits", "a"),
        ("other", "budget 64", "b"),
    ]


@pytest.mark.slow
def test_an_unfinished_cell_is_named_and_has_no_average(results):
    unfinished = results.query("not (press == 'steady' and ratio == 0.5 and task == 'code')")
    table = table_of(unfinished)
    assert table[3] == ["", "steady (answered only 80 of 120 questions)", "**48.0**†", "–", "–"]
    assert table[4:] == TABLE[4:]


def test_a_task_without_the_metric_is_named(results):
    unlabelled = results.assign(score=results["score"].where(results["task"] == "qa"))
    with pytest.warns(UserWarning, match="no score, and are left out: code"):
        assert table_of(unlabelled) == [row[:3] for row in TABLE]


def test_results_that_went_through_csv_give_the_same_table(results):
    again = pd.read_csv(io.StringIO(results.to_csv()))
    assert table_of(again, columns="qa") == [row[:3] for row in TABLE]


def test_a_value_that_cannot_be_tested_is_named(results):
    lacking = results.query("not (press == 'steady' and ratio == 0.75)")
    with pytest.warns(UserWarning, match=r"cannot be marked: erratic ratio=0\.75\."):
        assert "†" not in table_of(lacking, against="steady", columns="code")[-1][2]


@pytest.fixture
def oddly_named(tmp_path):
    for name in ODD:
        write_cell(tmp_path, name, 0.5, [{"task": task, "score": 1} for task in ODD])
    return kvcomp.load_results(tmp_path)


def test_names_stay_text_in_markdown(oddly_named):
    table = kvcomp.paper_table(oddly_named, format="markdown", against=None)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table)
    texts = [x.content for token in tokens for x in token.children or () if x.type == "text"]
    assert [texts.count(name) for name in ODD] == [2, 2, 2, 3]


def test_labels_are_latex_only_when_the_user_says_so(tmp_path):
    for size in (16, 32):
        write_cell(tmp_path, "a", 0.5, [1], options={"window_size": size})
    labels = {"a": r"\textsc{H$_2$O}", "ratio=0.5": r"$2\times$", "t": "$|x|$"}
    options = {"labels": labels, "against": None}
    latex = kvcomp.paper_table(tmp_path, latex_labels=True, **options)
    assert r"Size & Method & $|x|$ \\" in latex
    assert r"$2\times$ & \textsc{H$_2$O} window\_size=16 &" in latex
    assert r"\textbackslash{}textsc\{H\$\_2\$O\} window" in kvcomp.paper_table(tmp_path, **options)
    markdown = kvcomp.paper_table(tmp_path, format="markdown", latex_labels=True, **options)
    assert r"$\|x\|$" in markdown and r"\textsc{H$_2$O} window\_size=16" in markdown


def test_the_caption_has_the_labels_of_the_metric_and_of_a_variant(tmp_path):
    for size in (16, 32):
        write_cell(tmp_path, "a", 0.5, [1] * 6, options={"size": size})
    labels = {"a": "Ours", "score": "Accuracy"}
    caption = kvcomp.paper_table(tmp_path, labels=labels, against="a size=16").splitlines()[0]
    assert caption.startswith("% Accuracy. ") and "from Ours size=16 excludes" in caption


@needs_latex
def test_a_wide_table_fits_a_column_and_its_names_stay_text(oddly_named, tmp_path):
    (tmp_path / "table.tex").write_text(kvcomp.paper_table(oddly_named, against=None))
    body = r"\begin{table}\centering\input{table}\caption{Scores}\end{table}"
    text, overfull = typeset(tmp_path, body, "twocolumn")
    assert overfull == []
    for piece in ("5%&c|d", r"[\input{x}]#1$y", "<g>--h"):
        assert "".join(text.split()).count(piece) == 2
    assert typeset(tmp_path, body, "twocolumn", "booktabs")[1], "it is wider than the column"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "html"}, "format must be one of latex"),
        ({"columns": ["qa", "maths"]}, "columns names 'maths'.*They have: qa, code, average"),
        ({"columns": []}, "got none"),
        ({"presses": "snapkv"}, "presses names 'snapkv'"),
        ({"labels": {"snapkv": "SnapKV"}}, "labels names 'snapkv'"),
        ({"labels": {"steady": "erratic"}}, "tell the rows apart"),
        ({"labels": {"qa": "code"}}, "its own heading"),
        ({"against": "snapkv"}, "against must be a press"),
        ({"metric": "perplexity"}, "no column 'perplexity'"),
        ({"metric": "seconds_per_token"}, "need cost=true"),
        ({"digits": -1}, "digits must be"),
        ({"confidence": 95}, "confidence must be"),
    ],
)
def test_what_cannot_be_done_is_refused(results, options, message):
    with pytest.raises(ValueError, match=message):
        kvcomp.paper_table(results, **options)


@pytest.mark.slow
def test_the_command_writes_the_format_of_its_file(folder, tmp_path):
    out = tmp_path / "new" / "table.md"
    words = ["--columns", "code", "--label", "steady", "Ours", "--query", "ratio < 0.7"]
    assert (
        table_command([str(folder), *words, "--presses", "steady", "none", "--out", str(out)]) == 0
    )
    assert cells_of(out.read_text())[1:] == [
        ["full", "Uncompressed", "50.0"],
        ["ratio 0.5", "Ours", "48.0†"],
    ]


def test_the_command_prints_latex_and_takes_labels_in_latex(folder, results, capsys):
    words = ["--no-marks", "--columns", "qa", "--label", "steady", "H$_2$O", "--latex-labels"]
    assert table_command([str(folder), *words]) == 0
    options = {"columns": "qa", "labels": {"steady": "H$_2$O"}, "latex_labels": True}
    assert capsys.readouterr().out == kvcomp.paper_table(results, against=None, **options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "table.csv"], "needs a --format"),
        (["--query", "ratio > 2"], "No row meets"),
        (["--query", "ratio"], "must be a condition"),
        (["--query", "size == 1"], "cannot be evaluated"),
    ],
)
def test_the_command_says_why_it_refuses(folder, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert table_command([str(folder), *words]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
