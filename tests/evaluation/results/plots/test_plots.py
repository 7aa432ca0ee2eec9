import itertools
import random

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import report
from kvcomp.evaluation.results.plots.lines import overview_figure
from kvcomp.evaluation.results.summary import summary
from presses import AdaKVPress, KnormPress
from tests.evaluation.made_up import results_of, write_cell

CELLS = {
    ("none", 0.0): [1, 1, 1, 0],
    ("good", 0.5): [1, 1, 1, 1],
    ("good", 0.75): [1, 0, 0, 0],
    ("$odd^$", 0.5): [0, 0, 0, 1],
    ("$odd^$", 0.75): [1, 1, 0, 0],
}


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture
def results(tmp_path):
    return results_of(tmp_path, CELLS)


def drawn(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def test_the_tradeoff_has_measured_bytes_intervals_and_the_front(results, ax):
    assert kvcomp.plot_tradeoff(results, ax) is ax
    lines = drawn(ax)
    assert lines["good"] == [[1, 25], [2, 100]]
    assert lines["$odd^$"] == [[1, 50], [2, 25]]
    assert lines["Pareto front"] == [[1, 50], [2, 100], [4, 100]]
    bars = [x.tolist() for bars in ax.collections for x in bars.get_segments()]
    assert any(np.allclose(x, [[1, 6.8], [1, 93.2]], atol=1) for x in bars), (
        "Clopper-Pearson, 2 of 4"
    )
    FigureCanvasAgg(ax.figure).draw()  # a name is not read as a formula


@pytest.mark.parametrize(("metric", "sign"), [("score", 100), ("kl_divergence", -1)])
def test_the_front_is_what_no_other_cell_dominates(tmp_path, ax, metric, sign):
    chance = random.Random(0)
    values = {(f"p{i}", chance.randrange(1, 9) / 10): chance.randrange(20) / 20 for i in range(25)}
    cells = {cell: [{"score": x, "kl_divergence": x}] for cell, x in values.items()}
    kvcomp.plot_tradeoff(results_of(tmp_path, cells), ax, metric=metric)
    points = {(round(4 - 4 * ratio, 6), sign * x) for (_, ratio), x in values.items()}
    front = [a for a in points if not any(b != a and b[0] <= a[0] and b[1] >= a[1] for b in points)]
    expected = [(x, abs(y)) for x, y in sorted(front)]
    np.testing.assert_allclose(drawn(ax)["Pareto front"][:-1], expected)
    assert ax.get_legend().get_texts()[-1].get_text() == "16 others"


def test_the_front_is_a_thin_line_that_can_be_left_out(results, ax):
    widths = {x.get_label(): x.get_linewidth() for x in kvcomp.plot_tradeoff(results, ax).lines}
    assert widths["Pareto front"] < widths["good"]
    without = kvcomp.plot_tradeoff(results, Figure().add_subplot(), pareto_front=False)
    assert drawn(ax).keys() - drawn(without).keys() == {"Pareto front"}
    assert "Pareto front" not in [text.get_text() for text in without.get_legend().get_texts()]


def test_the_ranking_puts_the_best_on_top(results, ax):
    kvcomp.plot_ranking(results, ax)
    assert [x.get_text() for x in ax.get_yticklabels()] == ["good", r"\$odd^\$"]
    assert ax.yaxis_inverted()
    by_row = {size: {round(y): x for x, y in points} for size, points in drawn(ax).items()}
    assert by_row["ratio=0.5"] == {0: 100, 1: 25}
    assert by_row["ratio=0.75"] == {0: 25, 1: 50}


def test_a_press_is_not_ranked_higher_for_lacking_the_hard_sizes(tmp_path, ax):
    cells = {("easy", 0.25): [0.8], ("all", 0.25): [0.9], ("all", 0.9): [0]}
    kvcomp.plot_ranking(results_of(tmp_path, cells), ax)
    assert [x.get_text() for x in ax.get_yticklabels()] == ["all", "easy"]


def test_each_task_has_a_panel(tmp_path):
    rows = [{"task": "a", "score": 1}, {"task": "b", "score": 0}, {"task": "b", "score": 0.5}]
    results = results_of(tmp_path, {("p", 0.5): rows, ("p", 0.9): rows[:1]})
    axes = kvcomp.plot_tasks(results, Figure().subplots(2, 2))
    assert {ax.get_title(): drawn(ax)["ratio=0.5"][0][0] for ax in axes} == {"a": 100, "b": 25}
    with pytest.raises(ValueError, match="2 tasks, and only 1 axes"):
        kvcomp.plot_tasks(results, axes[:1])


def test_the_needle_map_is_depth_by_length_across_swept_lengths(tmp_path, ax):
    for length, scores in {1024: [(0.9, 1), (0.9, 0)], 512: [(0.9, 1), (0.1, 0)]}.items():
        rows = [{"details": {"depth": x, "length": length}, "score": y} for x, y in scores]
        write_cell(tmp_path, "p", 0.5, rows, setting={"benchmark": {"lengths": [length]}})
    kvcomp.plot_needle(kvcomp.load_results(tmp_path), ax)
    assert ax.images[0].get_array().tolist() == [[0, None], [100, 50]]
    assert [x.get_text() for x in ax.get_xticklabels()] == ["512", "1024"]
    assert [x.get_text() for x in ax.get_yticklabels()] == ["10%", "90%"]


def test_cost_is_averaged_over_contexts_of_about_one_length(tmp_path, ax):
    rows = [{"context_tokens": tokens, "score": 1} for tokens in (1000, 500, 1020, 700)]
    costs = [{"seconds_per_token": seconds} for seconds in (0.2, 0.1, 0.4)]
    kvcomp.plot_cost(results_of(tmp_path, {("p", 0.5): rows}, costs=costs), ax)
    np.testing.assert_allclose(drawn(ax)["p ratio=0.5"], [[500, 100], [1010, 300]])


def test_kept_shares_are_those_of_the_cache(pipe, ax):
    context = pipe.compress("the quick brown fox " * 4, press=AdaKVPress(KnormPress(0.5)))
    cache = context.to_cache(pipe.model)
    counts = np.array([list(map(len, kvcomp.kept_positions(cache, x)[0])) for x in context.layers])
    assert counts.std() > 0
    shown = kvcomp.plot_kept(context, ax).images[0].get_array()
    np.testing.assert_allclose(shown, 100 * counts.T / context.num_tokens, rtol=1e-6)


def test_without_axes_a_plot_makes_its_own(results):
    pyplot.switch_backend("agg")
    made = [kvcomp.plot_tradeoff(results), *kvcomp.plot_tasks(results)]
    assert [ax.figure.number for ax in made] == pyplot.get_fignums()[-2:]
    pyplot.close("all")


def test_without_labels_agreement_is_shown(tmp_path, ax):
    results = results_of(tmp_path, {("p", 0.5): [{"score": None, "top1_agreement": 0.75}]})
    assert drawn(kvcomp.plot_tradeoff(results, ax))["p"] == [[2, 75]]
    assert ax.get_ylabel().startswith("Top-1")


def test_rows_that_make_no_plot_are_refused(results, tmp_path, ax):
    mixed = results_of(tmp_path, {("none", 0.0): [1]}, benchmark="other")
    for plot, rows, message in [
        (kvcomp.plot_tradeoff, mixed, "these rows have 2: m b; m other"),
        (kvcomp.plot_ranking, results[:0], "no rows"),
        (kvcomp.plot_cost, results, "need cost=true"),
        (kvcomp.plot_needle, results, "these rows have 5"),
        (kvcomp.plot_needle, results[:1], "benchmark=needle"),
        (kvcomp.plot_tradeoff, "results/first", "load_results"),
        (kvcomp.plot_kept, results, "pipe.compress"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            plot(rows, ax)


@pytest.mark.slow
def test_with_forty_presses_no_names_overlap(tmp_path):
    chance = random.Random(0)
    names = [f"entropy_gated_{'long_' * (i % 8)}{i}" for i in range(40)]
    cells = {
        (name, ratio): [{"task": task, "score": chance.random()} for task in "aabb"]
        for name, ratio in [("none", 0.0), *itertools.product(names, (0.5, 0.9))]
    }
    results = results_of(tmp_path, cells)
    drawings = [
        overview_figure(summary(results)),
        *(x for _, x in report._setting_figures(results)),
    ]
    assert len(drawings) == 4
    for figure in drawings:
        FigureCanvasAgg(figure).draw()
        texts = [x for ax in figure.axes if ax.get_legend() for x in ax.get_legend().get_texts()]
        first = figure.axes[0]
        texts += first.get_yticklabels() if first.yaxis_inverted() else []
        boxes = [text.get_window_extent() for text in texts]
        assert len(boxes) > 9
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.slow
def test_in_a_report_each_press_has_a_row_of_needle_maps(tmp_path):
    rows = [{"details": {"depth": 0.5, "length": 512}, "score": 1}]
    cells = [("none", 0.0), *itertools.product("ab", (0.5, 0.75, 0.9))]
    *_, (_, baseline), (_, maps) = report._setting_figures(
        results_of(tmp_path, dict.fromkeys(cells, rows))
    )
    assert baseline.axes[0].get_title() == "uncompressed"
    places = [(ax.get_title()[0], ax.get_subplotspec().rowspan.start) for ax in maps.axes[:6]]
    assert places == [("a", 0)] * 3 + [("b", 1)] * 3
