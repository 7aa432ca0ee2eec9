"""Cells are paired, ranked and drawn by their read fraction, whatever they hold."""

import pytest
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import tables
from kvcomp.evaluation.results.plots.lines import overview_figure
from kvcomp.evaluation.results.summary import leaderboard, summary
from tests.evaluation.made_up import write_cell

# The press, its read fraction and its byte fraction; its score, and the shares read and held.
CELLS = {
    ("evicts", 1 / 4, None): (0.7, 0.24, 0.23),
    ("evicts", 1 / 8, None): (0.3, 0.12, 0.1),
    ("selects", 1 / 4, None): (0.9, 0.23, 1.06),
    ("both", 1 / 8, 1 / 2): (0.5, 0.115, 0.49),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    baseline = {"score": 1, "measured_byte_fraction": 2.0, "read_fraction": 1.0}
    write_cell(folder, "none", 0.0, [baseline] * 2)
    for (press, target, held_target), (score, read, held) in CELLS.items():
        row = {"score": score, "read_fraction": read, "selects": press != "evicts"}
        row |= {"measured_byte_fraction": held, "cache_bytes": round(held * 2e6)}
        row |= {"found_read_budget": 48} if row["selects"] else {}
        sizes = {"target_read_fraction": target, "byte_fraction": held_target}
        write_cell(folder, press, None, [row] * 2, **sizes)
    return kvcomp.load_results(folder)


def test_cells_are_compared_and_ranked_at_equal_bytes_read(results):
    pairs = kvcomp.compare(results, against="evicts").query("press != 'none'")
    assert pairs["target_read_fraction_against"].tolist() == [1 / 8, 1 / 4]
    assert pairs["difference"].tolist() == pytest.approx([0.2, 0.2])
    board = leaderboard(results)
    ranked = board[["group", "rank", "score"]][1:].to_numpy().tolist()
    assert ranked == [[1, 1, 0.9], [1, 2, 0.7], [2, 1, 0.5], [2, 2, 0.3]]
    shown = " ".join(tables.as_markdown(board).split())
    assert "| 1/2 | 1/2.0 | 1/8 | 1/8.7 | 48 |" in shown and "none is held in float32" in shown
    assert "| 1/8 read | both, in 1/2 of the bytes |" in " ".join(
        kvcomp.paper_table(results, format="markdown", against=None).split()
    )


def test_plots_place_cells_by_what_they_read_or_hold(results):
    def places(ax):
        return {line.get_label(): list(line.get_xdata()) for line in ax.lines}

    held, read = (
        places(kvcomp.plot_tradeoff(results, Figure().add_subplot(), x=x)) for x in ("held", "read")
    )
    assert (held["selects"], held["evicts"]) == ([1.06], [0.1, 0.23])
    for lines in (read, places(overview_figure(summary(results)).axes[0])):
        assert (lines["selects"], lines["evicts"]) == ([0.23], [0.12, 0.24])
    assert read["Pareto front"][:3] == [0.115, 0.23, 1.0]
    with pytest.raises(ValueError, match="needs read_fraction in every row"):
        kvcomp.plot_tradeoff(results.assign(read_fraction=float("nan")), x="read")
