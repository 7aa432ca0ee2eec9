"""Cells are paired, ranked and drawn by their byte fraction."""

import pytest
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import tables
from kvcomp.evaluation.results.plots.lines import overview_figure
from kvcomp.evaluation.results.summary import leaderboard, summary
from tests.evaluation.made_up import write_cell

# The press, its byte fraction and its bits; its score and its measured share.
CELLS = {
    ("a", 1 / 8, None): (0.5, 0.12),
    ("a", 1 / 8, 4): (0.9, 0.124),
    ("a", 1 / 32, None): (0.1, 0.025),
    ("b", 1 / 8, None): (0.7, 0.1),
    ("b", 1 / 32, None): (0.3, 0.031),
    ("kivi", None, None): (0.6, 0.2),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    write_cell(folder, "none", 0.0, [{"score": 1, "measured_byte_fraction": 2.0}] * 2)
    for (press, target, bits), (score, share) in CELLS.items():
        row = {"score": score, "measured_byte_fraction": share, "cache_bytes": round(share * 2e6)}
        write_cell(folder, press, None, [row] * 2, byte_fraction=target, bits=bits)
    return kvcomp.load_results(folder)


def test_cells_are_compared_at_equal_bytes_whatever_their_bits(results):
    pairs = kvcomp.compare(results, against="b").query("press in ['a', 'kivi']")
    assert pairs["byte_fraction_against"].tolist() == [1 / 8, 1 / 8, 1 / 32, 1 / 8, 1 / 32]
    assert pairs["difference"].tolist() == pytest.approx([-0.2, 0.2, -0.2, -0.1, 0.3])


def test_a_byte_fraction_is_one_group_of_the_leaderboard(results):
    board = leaderboard(results)
    ranked = board.dropna(subset="byte_fraction")[["group", "rank", "score"]].to_numpy().tolist()
    assert ranked == [[1, 1, 0.9], [1, 2, 0.7], [1, 3, 0.5], [2, 1, 0.3], [2, 2, 0.1]]
    assert "| 1/32 | 1/40.0 |" in " ".join(tables.as_markdown(board).split())


def test_plots_place_cells_by_their_measured_share(results):
    tradeoff = kvcomp.plot_tradeoff(results, Figure().add_subplot())
    for ax in (overview_figure(summary(results)).axes[0], tradeoff):
        lines = {line.get_label(): list(line.get_xdata()) for line in ax.lines}
        assert (lines["b"], lines["kivi"], ax.get_xscale()) == ([0.031, 0.1], [0.2], "log")
    assert lines["Pareto front"][:3] == [0.031, 0.124, 2.0]
    ranking = kvcomp.plot_ranking(results, Figure().add_subplot())
    sizes = [text.get_text() for text in ranking.get_legend().get_texts()]
    assert sizes[1:3] == ["byte_fraction=1/8", "byte_fraction=1/32"]


def test_a_frame_that_lacks_a_column_of_the_cell_is_refused(results):
    with pytest.raises(ValueError, match="no column 'byte_fraction'"):
        kvcomp.compare(results.drop(columns="byte_fraction"))
