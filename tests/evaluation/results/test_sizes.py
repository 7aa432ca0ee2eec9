"""A cell that evicts while decoding is compared with the baseline at the peak."""

import csv
import io

import pandas as pd
import pytest
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import report, tables
from kvcomp.evaluation.results.plots.lines import overview_figure
from kvcomp.evaluation.results.summary import summary
from tests.evaluation.made_up import results_of, write_cell

NEW = ["peak_cache_bytes", "mean_cache_bytes", "evicts_while_decoding"]
NEW += ["generated_tokens", "stop_reason"]


def row(score, peak_mb, evicts=False, tokens=10, stop="end_token"):
    values = peak_mb * 10**6, peak_mb * 0.75e6, evicts, tokens, stop
    return {"score": score, **dict(zip(NEW, values, strict=True))}


# After the context, each cell holds 4 MB less its ratio.
CELLS = {
    ("none", 0.0): [row(1, 10), row(1, 20)],
    ("once", 0.75): [row(0.75, 7), row(0.75, 17, stop="stop_string")],
    ("rolling", None): [row(0.5, 5, True, 30, "max_new_tokens"), row(0.5, 6, True, 20)],
}


@pytest.fixture
def results(tmp_path):
    return results_of(tmp_path, CELLS)


def drawn(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def test_the_summary_compares_like_with_like(results):
    text = tables.as_csv(summary(results)).decode("utf-8-sig")
    cells = list(csv.DictReader(io.StringIO(text)))
    assert [cell["at_peak"] for cell in cells] == ["False", "False", "True"]
    for name, expected in {
        "cache_bytes": [4e6, 1e6, 4e6],
        "peak_cache_bytes": [15e6, 12e6, 5.5e6],
        "mean_cache_bytes": [11.25e6, 9e6, 4.125e6],
        "compared_bytes": [4e6, 1e6, 5.5e6],
        "cache_fraction": [1, 0.25, (5 / 10 + 6 / 20) / 2],
        "measured_ratio": [0, 0.75, 0.6],
        "generated_tokens": [10, 10, 25],
        "cut_off_fraction": [0, 0, 0.5],
    }.items():
        assert [float(cell[name]) for cell in cells] == pytest.approx(expected), name


def test_tables_say_which_cells_are_at_their_peak(results, tmp_path, monkeypatch):
    lines = [" ".join(line.split()) for line in tables.as_text(summary(results)).splitlines()]
    assert lines[1].endswith("kept % cache MB cache % cache measured")
    assert lines[3].endswith("25.0 1.00 25.0 after context")
    assert lines[4].endswith("100.0 5.50 40.0 at peak")
    assert "measured" not in tables.as_text(summary(results.query("press != 'rolling'")))
    monkeypatch.setattr(report, "_setting_figures", lambda rows: iter(()))
    assert "uncompressed model's peak" in kvcomp.write_report(tmp_path).read_text()
    markdown = " ".join((tmp_path / "leaderboard.md").read_text().split())
    assert "| 5.50 | 40.0 | at peak |" in markdown


def test_old_rows_load_with_missing_values(tmp_path):
    results = results_of(tmp_path, {("none", 0.0): [1, 1], ("a", 0.5): [1, 0]})
    assert results[NEW].isna().all(axis=None)
    cells = summary(results)
    assert cells["cache_fraction"].tolist() == [1, 0.5]
    assert cells[["generated_tokens", "cut_off_fraction"]].isna().all(axis=None)
    ax = kvcomp.plot_tradeoff(results, Figure().add_subplot())
    assert drawn(ax)["a"] == [[2, 50]]


def test_a_peak_of_some_questions_does_not_stand_beside_those_of_all(tmp_path):
    rolling = [1, row(1, 5, True, stop="max_new_tokens")]
    cell = summary(results_of(tmp_path, CELLS | {("rolling", None): rolling})).iloc[-1]
    assert cell[["compared_bytes", "cache_fraction", "cut_off_fraction"]].isna().all()
    assert cell["score"] == 1 and "compared_bytes" in cell["notes"]


@pytest.mark.slow
def test_a_peak_is_never_compared_with_the_baselines_context(tmp_path):
    results = results_of(tmp_path, CELLS | {("none", 0.0): [1, 1]})
    cells = summary(results)
    assert pd.isna(cells["cache_fraction"].iloc[-1])
    assert "left out" in overview_figure(cells).axes[0].get_xlabel()
    lines = drawn(kvcomp.plot_tradeoff(results, Figure().add_subplot()))
    assert lines["rolling (peak)"] == [[5.5, 50]]
    assert "uncompressed (peak)" not in lines


@pytest.mark.slow
def test_the_overview_places_a_cell_by_its_peak(results, tmp_path):
    write_cell(tmp_path, "asked", 0.25, [row(1, 1, True), row(1, 2, True)])
    [ax] = overview_figure(summary(kvcomp.load_results(tmp_path))).axes
    assert drawn(ax)["rolling (peak)"] == [pytest.approx([0.6, 50], abs=0.02)]
    assert drawn(ax)["asked"] == [pytest.approx([0.25, 100], abs=0.02)]
    assert "(peak)" in ax.get_xlabel()

    write_cell(tmp_path, "quantized", 0.0, [row(1, 5)] * 2, bits=4)  # so the axis is of bytes
    [ax] = overview_figure(summary(kvcomp.load_results(tmp_path))).axes
    assert drawn(ax)["asked (peak)"] == [pytest.approx([0.9, 100])]


def test_the_tradeoff_has_a_front_and_a_baseline_for_each_moment(results):
    ax = kvcomp.plot_tradeoff(results, Figure().add_subplot())
    lines = drawn(ax)
    assert (lines["once"], lines["uncompressed"]) == ([[1, 75]], [[4, 100]])
    assert (lines["rolling (peak)"], lines["uncompressed (peak)"]) == ([[5.5, 50]], [[15, 100]])
    assert lines["Pareto front"] == [[1, 75], [4, 100], [4, 100]]
    assert lines["Pareto front (peak)"] == [[5.5, 50], [15, 100], [15, 100]]
    assert "where marked (peak)" in ax.get_xlabel()

    ax = kvcomp.plot_tradeoff(results.query("press != 'once'"), Figure().add_subplot())
    assert not {"uncompressed", "Pareto front"} & drawn(ax).keys()
    assert ax.get_xlabel() == "Cache (MB) at its peak"
