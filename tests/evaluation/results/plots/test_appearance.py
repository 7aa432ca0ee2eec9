import itertools
import random

import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text

import kvcomp
from kvcomp.evaluation.results.plots.lines import overview_figure
from kvcomp.evaluation.results.summary import summary
from presses import AdaKVPress, KnormPress
from tests.evaluation.made_up import results_of

PRESSES = [f"expected_attention_{letter}" for letter in "abcdefghijkl"]
GREYS = {to_hex("0.8"), to_hex("0.45")}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Twelve presses. The higher one's score, the worse its KL divergence."""
    cells = {("none", 0.0): [{"score": 1, "kl_divergence": 0, "task": task} for task in "uv"]}
    for (number, press), ratio in itertools.product(enumerate(PRESSES), (0.5, 0.9)):
        value = (1 + number) / 13 * (1.2 - ratio)
        cells[press, ratio] = [{"score": value, "kl_divergence": value, "task": x} for x in "uv"]
    results = results_of(tmp_path_factory.mktemp("results"), cells)
    chance = random.Random(0)
    return results.assign(
        context_tokens=results["task"].map({"u": 65536, "v": 131072}),
        seconds_per_token=[chance.random() for _ in range(len(results))],
        tokens_per_second_batch_1=10.0,
        tokens_per_second_batch_16=100.0,
        details=[{"depth": 0.5, "length": 131072}] * len(results),
        evicted_attention_by_head=[[[0.1] * 8] * 32] * len(results),
        attention_error_by_head=[[[0.2] * 8] * 32] * len(results),
    )


def line_colors(ax):
    """By press. Each of a press's lines must have the same."""
    found = {(x.get_label().split(" ")[0], to_hex(x.get_color())) for x in ax.lines}
    found = [(press, color) for press, color in found if press in PRESSES]
    assert len(dict(found)) == len(found)
    return {press: color for press, color in found if color not in GREYS}


def shown_points(ax):
    """The ranking's, each with its row's name."""
    names = [label.get_text().replace("\n", "") for label in ax.get_yticklabels()]
    points = [x for x in ax.lines if x.get_markevery() is None and len(x.get_ydata()) == 1]
    return [(names[round(point.get_ydata()[0])], point) for point in points]


def test_a_press_keeps_its_colour_in_every_panel(results):
    axes = Figure(figsize=(32, 5)).subplots(1, 4)
    first = line_colors(kvcomp.plot_tradeoff(results, axes[0]))
    assert sorted(first) == PRESSES[3:] and len(set(first.values())) == 9
    assert line_colors(kvcomp.plot_tradeoff(results, axes[1], metric="kl_divergence")) == first
    few = results[results["press"].isin(PRESSES[-3:])]
    assert line_colors(kvcomp.plot_cost(few, axes[2])) == {x: first[x] for x in PRESSES[-3:]}
    points = shown_points(kvcomp.plot_ranking(results, axes[3]))
    colors = {(name, to_hex(point.get_color())) for name, point in points}
    assert {(name, color) for name, color in colors if color not in GREYS} == set(first.items())


@pytest.mark.parametrize("plot", [kvcomp.plot_tradeoff, kvcomp.plot_cost])
def test_lines_take_colours_labels_and_a_highlight(results, plot):
    worst, second, best = PRESSES[0], PRESSES[1], PRESSES[-1]
    options = {"colors": {second: "#123456"}, "labels": {worst: "$Ours_", "none": "Full"}}
    ax = plot(results, Figure().add_subplot(), highlight=worst, **options)
    assert line_colors(ax)[second] == "#123456"
    weights = {text.get_text(): text.get_fontweight() for text in ax.get_legend().get_texts()}
    assert [name for name, weight in weights.items() if weight == "bold"] == [r"\$Ours_"]
    assert "Full" in weights and worst not in weights
    widths = {line.get_label().split(" ")[0]: line.get_linewidth() for line in ax.lines}
    assert widths["$Ours_"] > 2 * widths[best]


def test_rows_take_colours_labels_and_a_highlight(results):
    options = {"colors": {PRESSES[0]: "#123456"}, "labels": {PRESSES[0]: "Ours", "u": "QA"}}
    axes = Figure(figsize=(12, 5)).subplots(1, 2)
    first, _ = kvcomp.plot_tasks(results, axes, highlight=PRESSES[0], **options)
    assert first.get_title() == "QA"
    assert [x.get_text() for x in first.get_yticklabels() if x.get_fontweight() == "bold"] == [
        "Ours"
    ]
    ours = [point for name, point in shown_points(first) if name == "Ours"]
    assert [point.get_color() for point in ours] == ["#123456"] * 2
    assert [point.get_xdata()[0] for point in ours] == pytest.approx([70 / 13, 30 / 13])


def test_a_name_that_the_rows_lack_is_never_passed_over(results):
    few, ax = results[results["press"] == PRESSES[0]], Figure().add_subplot()
    for options, message in [
        ({"highlight": [PRESSES[0], "snap"]}, "highlight names 'snap'"),
        ({"colors": {"snap": "red"}}, "colors names 'snap'"),
        ({"colors": {PRESSES[0]: "reddish"}}, "a matplotlib colour"),
        ({"width": 3.3}, "With axes of your own"),
    ]:
        with pytest.raises(ValueError, match=message):
            kvcomp.plot_tradeoff(few, ax, **options)
    with pytest.warns(UserWarning, match="labels names 'snap'"):
        kvcomp.plot_tradeoff(few, ax, labels={PRESSES[0]: "Ours", "snap": "SnapKV"})


@pytest.mark.parametrize(
    ("plot", "metric"),
    [
        ("plot_tradeoff", "score"),
        ("plot_ranking", "score"),
        ("plot_tasks", "score"),
        ("plot_cost", "seconds_per_token"),
        ("plot_needle", "score"),
        ("plot_diagnostics", "evicted_attention"),
    ],
)
def test_every_name_in_a_narrow_plot_can_be_a_label_in_latex(results, plot, metric):
    formula = r"$\alpha + \beta + \gamma + \delta = 1$"  # too long for a line
    labels = {PRESSES[0]: f"Ours, {formula}", "ratio=0.5": r"$2\times$", metric: f"{formula} (%)"}
    one = results.query(f"press == '{PRESSES[0]}' and ratio == 0.5").assign(evicted_attention=0.1)
    figure = Figure(figsize=(3.3, 4))
    axes = figure.subplots(2) if plot in ("plot_tasks", "plot_diagnostics") else figure.subplots()
    getattr(kvcomp, plot)(one, axes, labels=labels, latex_labels=True)
    texts = {text.get_text() for text in figure.findobj(Text)}
    for label in (labels[PRESSES[0]], labels[metric]):
        assert any(label in text for text in texts), label
    assert (plot == "plot_tradeoff") != any(r"$2\times$" in text for text in texts)
    assert not any(PRESSES[0] in text or "ratio=" in text for text in texts)


def test_beside_labels_in_latex_other_names_stay_text(tmp_path):
    results = results_of(tmp_path, {("$odd^$", 0.5): [1], ("a", 0.5): [0]})
    options = {"labels": {"a": "H$_2$O"}, "latex_labels": True}
    ax = kvcomp.plot_ranking(results, Figure().add_subplot(), **options)
    assert [x.get_text() for x in ax.get_yticklabels()] == [r"\$odd^\$", "H$_2$O"]


def drawn_texts(figure):
    """Those that a draw puts on the canvas; matplotlib keeps others, such as ticks out of range."""
    figure.draw_without_rendering()
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", lambda text, _: found.setdefault(id(text), text))
        figure.set_layout_engine("none")
        figure.draw_without_rendering()
    return [text for text in found.values() if text.get_visible() and text.get_text()]


@pytest.mark.filterwarnings("error::UserWarning")  # as when the layout gives up
@pytest.mark.parametrize(
    ("plot", "query", "options"),
    [
        ("plot_tradeoff", "ratio >= 0", {}),
        pytest.param("plot_ranking", "ratio >= 0", {}, marks=pytest.mark.slow),
        ("plot_tasks", "ratio >= 0", {}),
        pytest.param("plot_cost", "ratio >= 0", {}, marks=pytest.mark.slow),
        pytest.param(
            "plot_cost",
            "ratio < 0.9",
            {"x": "batch_size", "metric": "tokens_per_second"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "plot_needle",
            "press == 'expected_attention_a' and ratio == 0.5",
            {},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "plot_diagnostics", "press == 'expected_attention_a'", {}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_plot_is_legible_in_a_papers_column(results, plot, query, options):
    pyplot.switch_backend("agg")
    made = getattr(kvcomp, plot)(results.query(query), width=3.3, **options)
    ax = made[0] if isinstance(made, list) else made
    figure = ax.figure
    pyplot.close(figure)
    texts = drawn_texts(figure)
    assert figure.get_figwidth() == 3.3 and figure.get_figheight() < 9
    assert ax.bbox.width / figure.dpi > 0.85
    assert min(text.get_fontsize() for text in texts) >= 7
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts]
    page = figure.bbox.padded(1)
    assert [name for name, box in boxes if not all(page.contains(*x) for x in box.corners())] == []
    pairs = itertools.combinations(boxes, 2)
    assert [(a, b) for (a, one), (b, other) in pairs if one.overlaps(other)] == []


@pytest.mark.slow
def test_legends_show_the_names_that_run_sweep_was_given(pipe, tmp_path):
    presses = {"ours": AdaKVPress(KnormPress()), "theirs": KnormPress(0.25)}
    data = pd.DataFrame([{"context": "the quick brown fox", "question": "Who?", "answer": "fox"}])
    words = "press=ours,theirs", "ratio=0.5", "benchmark.max_new_tokens=2"
    results = kvcomp.run_sweep(*words, out=tmp_path, model=pipe, data=data, presses=presses)
    tradeoff = kvcomp.plot_tradeoff(results, Figure().add_subplot(), pareto_front=False)
    for ax in (tradeoff, *overview_figure(summary(results)).axes):
        legend = {text.get_text() for text in ax.get_legend().get_texts()}
        assert legend == {"uncompressed", "ours", "theirs"}
