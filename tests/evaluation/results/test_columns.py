"""One entry in the registry takes a column from the store to the tables and the plots."""

import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import kvcomp
from kvcomp.evaluation.results import columns, load, summary, tables
from kvcomp.evaluation.results.columns import Column, Printed
from tests.evaluation.made_up import results_of

ENERGY = Column(
    "joules",
    "row",
    pa.float64(),
    optional=True,
    summary="mean",
    printed=Printed("kJ", 1e-3),
    label="Energy (kJ)",
    scale=1e-3,
    digits=2,
    sign=-1,
)


@pytest.fixture
def results(tmp_path, monkeypatch):
    for module in (load, summary):
        monkeypatch.setattr(module, "COLUMNS", [*columns.COLUMNS, ENERGY])
    monkeypatch.setitem(columns._BY_NAME, ENERGY.name, ENERGY)
    monkeypatch.setitem(columns.STORED_TYPES, ENERGY.name, ENERGY.type)
    cells = {("a", 0.5): (1000, 2000), ("b", 0.5): (4000, 5000)}
    rows = {cell: [{"score": 1, "joules": x} for x in values] for cell, values in cells.items()}
    return results_of(tmp_path, rows)


def test_a_new_column_is_loaded_averaged_printed_and_drawn(results):
    assert results["joules"].tolist() == [1000, 2000, 4000, 5000]
    [(_, printed)] = tables.blocks(summary.summary(results))
    assert printed.iloc[:, -1].to_dict() == {0: "1.5", 1: "4.5"} and printed.columns[-1] == "kJ"
    paper = kvcomp.paper_table(results, format="markdown", columns="joules", against=None)
    assert "Energy (kJ)" in paper and "**1.50**" in paper
    ax = kvcomp.plot_ranking(results, Figure().add_subplot(), metric="joules")
    assert ax.get_xlabel().startswith("Energy (kJ)")
