import math
import re

import pytest
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import tables
from kvcomp.evaluation.results.plots.lines import overview_figure
from kvcomp.evaluation.results.summary import leaderboard, summary
from tests.evaluation.made_up import results_of


def texts(short, long):
    """Of 10 and 30 tokens with these perplexities, so together `(short * long**3) ** (1 / 4)`."""
    return [
        {
            "task": task,
            "log_likelihood": -n * math.log(x),
            "scored_tokens": n,
            "scored_bytes": 2 * n,
        }
        for task, n, x in (("short", 10, short), ("long", 30, long))
    ]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    # The mean of the rows would put `a` before `b`.
    cells = {("none", 0.0): texts(16, 1), ("a", 0.5): texts(1, 16), ("b", 0.5): texts(81, 1)}
    return results_of(tmp_path_factory.mktemp("results"), cells | {("c", 0.5): texts(64, 64)})


def test_every_token_weighs_the_same(results):
    means = kvcomp.summarize(results, "perplexity")
    assert list(means["mean"]) == pytest.approx([2, 8, 3, 64])
    nats = kvcomp.summarize(results, "loss").loc[2, ["low", "high"]]
    assert list(means.loc[2, ["low", "high"]]) == pytest.approx(list(map(math.exp, nats)))
    assert kvcomp.summarize(results, "loss")["mean"][1] == pytest.approx(math.log(8))
    assert kvcomp.summarize(results, "bits_per_byte")["mean"][1] == pytest.approx(3 / 2)
    by_task = kvcomp.summarize(results.query("press == 'a'"), "perplexity", by="task")
    assert list(by_task["mean"]) == pytest.approx([1, 16])


def test_a_difference_is_between_two_such_perplexities_on_the_same_texts(results):
    differences = kvcomp.compare(results, "perplexity").set_index("press")
    assert differences.loc["b", "difference"] == pytest.approx(1)
    assert differences.loc["b", "low"] < 0 and differences.loc["b", "high"] > 65
    unfinished = results.query("press == 'none' or (press == 'b' and task == 'short')")
    with pytest.warns(UserWarning, match="lack some: b"):
        assert kvcomp.compare(unfinished, "perplexity")["difference"][0] == pytest.approx(81 - 16)


def test_the_lowest_perplexity_leads_the_table(results):
    lines = [" ".join(line.split()) for line in tables.as_text(leaderboard(results)).splitlines()]
    assert re.match(r"1 1 b 0.5 2 3.00 \[.*\] \+1.00 \[-", lines[3])


@pytest.mark.slow
def test_plots_show_perplexity_where_there_is_no_score(results):
    ranking = kvcomp.plot_ranking(results, Figure().add_subplot())
    assert [x.get_text() for x in ranking.get_yticklabels()] == ["b", "a", "c"]
    tradeoff = kvcomp.plot_tradeoff(results, Figure().add_subplot())
    for ax in (tradeoff, *overview_figure(summary(results)).axes):
        lines = {line.get_label(): line.get_ydata()[0] for line in ax.lines}
        assert [lines[name] for name in "abc"] == pytest.approx([8, 3, 64])
        assert ax.get_yscale() == "log"
    [front] = (line for line in tradeoff.lines if line.get_label() == "Pareto front")
    assert list(front.get_ydata()) == pytest.approx([3, 2, 2])
