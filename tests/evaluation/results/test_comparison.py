"""Every table and plot compares on the same questions, and carries the remarks."""

import pandas as pd
import pytest
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import report, tables
from kvcomp.evaluation.results.columns import number_text
from kvcomp.evaluation.results.plots.lines import overview_figure
from kvcomp.evaluation.results.summary import sum_up, summary
from tests.evaluation.made_up import results_of, write_cell
from tests.release.releases import RELEASES

pytestmark = pytest.mark.filterwarnings("ignore:Some answers are left out")

# All cells answer alike. Only the last questions are hard, so a cell without them would lead.
SCORES = [1] * 16 + [0] * 4
FULL = {("none", 0.0): SCORES, ("a", 0.5): SCORES}
PLOTS = [kvcomp.plot_tradeoff, kvcomp.plot_ranking]


@pytest.fixture(autouse=True)
def no_images(monkeypatch):
    monkeypatch.setattr(report, "_setting_figures", lambda rows: iter(()))
    monkeypatch.setattr("kvcomp.evaluation.results.plots.lines.overview_png", lambda table: b"")


def words(ax):
    texts = [*ax.get_legend().get_texts(), *ax.get_yticklabels()]
    return " ".join(" ".join(x.get_text() for x in texts).split())


def everything_shown(folder, **options):
    """The text of each table and plot."""
    results = kvcomp.load_results(folder)
    kvcomp.write_report(folder)
    files = ["report.html", "leaderboard.md", "leaderboard.tex", "leaderboard.csv", "summary.csv"]
    latex = kvcomp.paper_table(results, against=None, **options)
    shown = {
        "printed": tables.as_text(sum_up(folder)),
        **{name: (folder / name).read_text("utf-8") for name in files},
        "summarize": kvcomp.summarize(results).to_csv(),
        "compare": kvcomp.compare(results).to_csv(),
        "latex, without its comment": latex.split("\n", 1)[1],
        "markdown": kvcomp.paper_table(results, format="markdown", against=None, **options),
        "overview": words(overview_figure(summary(results)).axes[0]),
    }
    for plot in PLOTS:
        shown[plot.__name__] = words(plot(results, Figure().add_subplot(), **options))
    return {name: text.replace("\\", "") for name, text in shown.items()}


def lacking(shown, text):
    return [name for name, own in shown.items() if text not in own]


def scores_shown(results):
    """By each way to show them, the presses' scores in per cent."""
    lines = kvcomp.plot_tradeoff(results, Figure().add_subplot()).lines
    ranking = kvcomp.plot_ranking(results, Figure().add_subplot()).lines
    found = [
        100 * kvcomp.summarize(results)["mean"][1:],
        100 * summary(results)["score"][1:],
        kvcomp.paper_table(results, format="dataframe", against=None)["value"].iloc[1:, 0],
        pd.Series([x.get_ydata()[0] for x in lines if x.get_label() in "ab"]),
        pd.Series(next(x for x in ranking if x.get_label() == "ratio=0.5").get_xdata()),
    ]
    return [x.dropna().round(6).tolist() for x in found]


def test_a_summary_drops_a_few_questions_for_all_and_leaves_an_unfinished_cell_out(tmp_path):
    cells = summary(results_of(tmp_path, FULL | {("b", 0.5): SCORES[:18], ("c", 0.5): SCORES[:3]}))
    assert cells["score"].fillna(-1).tolist() == pytest.approx([16 / 18] * 3 + [-1])
    assert set(cells["notes"]) == {"on 18 of 20 questions"}
    assert cells["remarks"].tolist() == [""] * 3 + ["answered only 3 of 20 questions"]


@pytest.mark.slow
def test_a_few_failed_questions_are_left_out_of_every_cell(tmp_path):
    results = results_of(tmp_path, FULL | {("b", 0.5): SCORES[:18]})
    assert scores_shown(results) == [[round(1600 / 18, 6)] * 2] * 5
    assert kvcomp.compare(results)["questions"].tolist() == [18, 18]
    assert lacking(everything_shown(tmp_path), "18 of 20") == []


@pytest.mark.slow
def test_an_unfinished_cell_is_left_out_and_shrinks_no_other(tmp_path):
    results = results_of(tmp_path, FULL | {("b", 0.5): SCORES[:3]})
    assert scores_shown(results) == [[80]] * 5
    assert kvcomp.compare(results)["difference"].isna().tolist() == [False, True]
    shown = everything_shown(tmp_path)
    assert lacking(shown, "answered only 3 of 20 questions") == []
    for name in ("printed", "report.html", "leaderboard.md"):
        further = shown[name].split("only the questions that b ratio=0.5 answered")[1]
        assert further.replace('<span class="interval">', "").count("100.0 [") == 3, name
    assert pd.read_csv(tmp_path / "leaderboard.csv")["rank"].notna().sum() == 1


def test_an_unfinished_cell_is_compared_when_it_is_asked_for(tmp_path):
    results = results_of(tmp_path, FULL | {("b", 0.5): SCORES[:3]})
    against = kvcomp.compare(results, against="b")
    assert against[["press", "difference", "questions"]].to_numpy().tolist() == [["a", 0, 3]]
    two = kvcomp.paper_table(results, format="dataframe", presses=["none", "b"], against=None)
    assert (two["value"]["t"].tolist(), two["questions"]["t"].tolist()) == ([100, 100], [3, 3])


def test_a_baseline_that_cannot_reach_the_long_texts_takes_none_from_a_press(tmp_path):
    results = results_of(tmp_path, FULL | {("none", 0.0): SCORES[:10]})
    assert kvcomp.summarize(results)["questions"].tolist() == [0, 20]
    assert kvcomp.compare(results)["questions"].tolist() == [10]


def test_a_small_task_is_not_dropped_for_one_cell(tmp_path):
    rows = [*SCORES[:19], {"task": "small", "score": 0}]
    results = results_of(tmp_path, {("a", 0.5): rows, ("b", 0.5): rows[:19]})
    assert kvcomp.summarize(results)["questions"].tolist() == [20, 0]
    assert kvcomp.summarize(results, by="task")["questions"].tolist() == [19, 1, 19]


def test_a_metric_with_gaps_of_its_own_is_compared_on_what_all_have(tmp_path):
    def rows(measured):
        return [{"score": 1, "kl_divergence": i if i < measured else None} for i in range(20)]

    cells = summary(results_of(tmp_path, {("a", 0.5): rows(20), ("b", 0.5): rows(19)}))
    assert cells[["questions", "kl_divergence"]].to_numpy().tolist() == [[20, 9], [20, 9]]
    assert "kl_divergence on 19 of 20 questions" in tables.as_text(cells)


def test_costs_are_compared_on_the_same_contexts_at_each_length(tmp_path):
    rows = [{"score": 1, "context_tokens": x} for x in (100, 100, 900)]
    costs = [{"seconds_per_token": x} for x in (0.001, 0.003, 0.009)]
    write_cell(tmp_path, "none", 0.0, rows, costs=costs)
    write_cell(tmp_path, "a", 0.5, rows[:1], costs=costs)
    ax = kvcomp.plot_cost(kvcomp.load_results(tmp_path), Figure().add_subplot())
    assert [x.get_xydata().tolist() for x in ax.lines] == [[[100, 1], [900, 9]], [[100, 1]]]
    assert "on 2 of 3 questions" in words(ax)


@pytest.mark.slow
def test_remarks_reach_everything_whatever_the_labels(tmp_path):
    def rows(idle=0, **fields):
        same = {"score": 1, "details": {"wording": "kvcomp"}, **fields}
        return [same | {"press_changed_nothing": i < idle} for i in range(4)]

    cells = {("none", 0.0): rows(), ("a", 0.5): rows(differs_from_paper="no head budgets")}
    results = results_of(tmp_path, cells | {("c", 0.25): rows(3), ("c", 0.5): rows()})
    labels = {"a": "Ours", "c": "Theirs"}
    shown = everything_shown(tmp_path, labels=labels)
    for remark in ("no head budgets", "changed nothing on 3 of 4 questions", "worded by kvcomp"):
        assert lacking(shown, remark) == []
    assert "Theirs (changed nothing on 3 of 4 questions at ratio=0.25)" in shown["plot_tradeoff"]

    options = {"labels": labels | {"b": "Bench"}, "presses": "a", "against": None}
    assert list(kvcomp.paper_table(results, format="dataframe", **options).index) == [
        ("Bench (prompts worded by kvcomp)", "ratio 0.5", "Ours (no head budgets)")
    ]
    ax = kvcomp.plot_tradeoff(results, Figure().add_subplot(), colors={"a": "red"})
    assert {x.get_label(): x.get_color() for x in ax.lines}["a (no head budgets)"] == "red"


def test_heat_maps_carry_the_remarks(tmp_path):
    details = {"depth": 0, "length": 9, "wording": "kvcomp"}
    row = {"score": 1, "details": details, "press_changed_nothing": True}
    row |= dict.fromkeys(["evicted_attention_by_head", "attention_error_by_head"], "[[0]]")
    results = results_of(tmp_path, {("a", 0.5): [row]})
    needle = kvcomp.plot_needle(results, Figure().add_subplot(), labels={"a": "A"})
    left, _ = kvcomp.plot_diagnostics(results, Figure((12, 4)).subplots(1, 2), labels={"a": "A"})
    for ax in (needle, left):
        text = ax.get_title() + ax.get_xlabel()
        assert "(changed nothing)" in text and "worded by kvcomp" in text


def test_old_rows_say_what_their_sizes_tell(tmp_path):
    def row(peak=5e6, **fields):
        sizes = {"peak_cache_bytes": peak, "mean_cache_bytes": peak, "generated_tokens": 9}
        return [{"score": 1, **sizes, **fields}]

    cells = {
        ("none", 0.0): row(),
        ("idle", None): row(),
        ("idle_decoding", None): row(evicts_while_decoding=True),
        ("decoding", None): row(4.5e6, evicts_while_decoding=True),
        ("rounding", None): row(cache_bytes=10**6),
        ("editing", None): row(press_changed_nothing=False),
    }
    write_cell(tmp_path, "idle_16", None, row(cache_bytes=2 * 10**6, measured_byte_fraction=1.01),
               byte_fraction=1)  # fmt: skip
    results = results_of(tmp_path, cells).query("no_effect == 'saved no bytes'")
    assert sorted(results["press"]) == ["idle", "idle_16", "idle_decoding"]


def test_a_decoding_press_of_the_first_release_says_when_it_was_measured():
    results = kvcomp.load_results(RELEASES[0] / "sweep" / "results")
    found = kvcomp.summarize(results).query("remarks != ''")[["press", "remarks"]]
    assert found.to_numpy().tolist() == [["decoding_keydiff", "size measured after the answer"]]


def test_sizes_get_no_dagger_and_a_small_kl_is_not_zero(tmp_path):
    def rows(kl, size):
        return [{"kl_divergence": kl * (1 + i / 1e4), "cache_bytes": size + i} for i in range(30)]

    cells = {("none", 0.0): rows(0, 4 * 10**6), ("a", 0.5): rows(3e-5, 2000)}
    results = results_of(tmp_path, cells | {("b", 0.5): rows(4e-4, 2 * 10**6)})
    results["cache_bytes"] *= 1 + results["sample_id"].astype(int) / 1e4
    options = {"metric": "kl_divergence", "columns": ["t", "cache_bytes"], "format": "markdown"}
    text = " ".join(kvcomp.paper_table(results, **options).split())
    assert "| 3.0e-05† | 0.0020 |" in text and "| 0.00040† | 2.00 |" in text
    assert "3.0e-05" in tables.as_text(summary(results))


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0.0"), (0.04, "0.040"), (-1e-7, "-1.0e-07"), (12.34, "12.3")]
)
def test_only_zero_is_printed_as_zero(value, text):
    assert number_text(value, 1) == text


def test_replies_that_ended_in_their_reasoning_are_counted(tmp_path):
    cells = {("none", 0.0): [1, 1], ("a", 0.5): [1, {"score": 0, "ended_in_reasoning": True}]}
    [(_, shown)] = tables.blocks(summary(results_of(tmp_path, cells)))
    assert shown["ended in reasoning %"].tolist() == ["0.0", "50.0"]


@pytest.mark.parametrize(
    "show",
    [
        kvcomp.summarize,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (kvcomp.compare, kvcomp.paper_table, *PLOTS)
        ),
    ],
)
def test_runs_of_two_folders_do_not_pass_for_one_setting(tmp_path, show):
    frames = [
        results_of(tmp_path / press, {("none", 0.0): SCORES, (press, 0.5): SCORES}, setting=setting)
        for press, setting in (("a", {"length": 4}), ("b", {"length": 64}))
    ]
    with pytest.raises(ValueError, match=r"several rows for the question 0.*records"):
        show(pd.concat(frames))
