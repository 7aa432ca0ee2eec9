import json

import numpy as np
import pytest
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import report, store, tables
from kvcomp.evaluation.results.summary import summary
from tests.evaluation.made_up import results_of, write_cell


def diagnosed(task, evicted):
    """Three layers: one of two heads, one without attention, and one of a single head."""
    row = {"task": task, "score": None}
    for name, x in (("evicted_attention", evicted), ("attention_error", evicted / 2)):
        row |= {name: 2 * x / 3, f"{name}_by_head": json.dumps([[x, 0], [], [x]])}
    return row


@pytest.fixture
def diagnostics(tmp_path):
    cells = {
        ("none", 0.0): [diagnosed("u", 0)],
        ("a", 0.5): [diagnosed("u", 0.1), diagnosed("u", 0.3), diagnosed("v", 0.6)],
        ("b", 0.5): [diagnosed(task, 0.8) for task in "uuv"],
    }
    return results_of(tmp_path, cells)


def test_each_press_has_two_maps_by_head_and_layer_on_shared_scales(diagnostics):
    axes = kvcomp.plot_diagnostics(diagnostics, Figure((12, 4)).subplots(2, 2), labels={"a": "A"})
    assert [ax.get_title() for ax in axes] == ["A ratio=0.5"] * 2 + ["b ratio=0.5"] * 2
    for ax, percent, highest in zip(axes, (40, 20, 80, 40), (80, 40, 80, 40), strict=True):
        expected = [[percent, np.nan, percent], [0, np.nan, np.nan]]
        np.testing.assert_allclose(ax.images[0].get_array().filled(np.nan), expected)
        assert ax.images[0].get_clim() == pytest.approx((0, highest))


def test_a_report_has_the_maps(diagnostics):
    [(caption, figure)] = report._setting_figures(diagnostics)
    assert "evicted" in caption and sum(len(ax.images) for ax in figure.axes) == 4


def test_maps_need_diagnostics_and_enough_axes(diagnostics):
    with pytest.raises(ValueError, match="diagnostics=true"):
        kvcomp.plot_diagnostics(diagnostics.drop(columns="attention_error_by_head"))
    with pytest.raises(ValueError, match="4 maps, and only 2 axes"):
        kvcomp.plot_diagnostics(diagnostics, Figure().subplots(1, 2))


def write_speeds(folder, press, ratio, speeds):
    """`speeds` has each context's tokens per second, by the batch size."""
    lines = write_cell(folder, press, ratio, [1] * len(speeds)).read_text().splitlines()
    rows = [x for x in map(json.loads, lines) if x.get("kind") == "row"]
    records = [
        {"cell": row["cell"], "digest": row["digest"], "batch_size": size, "tokens_per_second": x}
        for row, by_size in zip(rows, speeds, strict=True)
        for size, x in by_size.items()
    ]
    store.Writer(folder, {}).write("throughput", records)


@pytest.fixture
def speeds(tmp_path):
    write_speeds(tmp_path, "none", 0.0, [{2: 10, 16: 70}, {2: 30, 16: None}])
    write_speeds(tmp_path, "a", 0.5, [{2: 20, 16: 100}, {2: 40, 16: 200}])
    return kvcomp.load_results(tmp_path)


def lines_of(results, **options):
    ax = kvcomp.plot_cost(results, Figure().add_subplot(), x="batch_size", **options)
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def test_speed_is_drawn_at_the_batch_sizes_that_fitted_every_context(speeds):
    assert lines_of(speeds, metric="tokens_per_second") == {
        "uncompressed": [[2, 20]],
        "a ratio=0.5": [[2, 30], [16, 150]],
    }
    # A step writes a token for each answer: 100 and 50 ms for two, and 160 and 80 ms for sixteen.
    np.testing.assert_allclose(lines_of(speeds)["a ratio=0.5"], [[2, 75], [16, 120]])


def test_the_table_has_a_speed_for_each_batch_size(speeds):
    [(_, cells)] = tables.blocks(summary(speeds))
    assert cells.filter(like="tokens/s").to_dict("list") == {
        "tokens/s, batch 2": ["20.0", "30.0"],
        "tokens/s, batch 16": ["", "150.0"],
    }


def test_a_batch_axis_needs_speeds(speeds):
    with pytest.raises(ValueError, match="cost=true with batch sizes"):
        lines_of(speeds.drop(columns=speeds.filter(like="_batch_").columns))
    with pytest.raises(ValueError, match="metric must be tokens_per_second or"):
        lines_of(speeds, metric="peak_memory_bytes")
