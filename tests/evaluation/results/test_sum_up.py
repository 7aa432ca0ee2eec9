import pytest

from kvcomp.evaluation.results.summary import sum_up
from kvcomp.evaluation.results.tables import as_text
from tests.evaluation.made_up import write_cell


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("kvcomp.evaluation.results.plots.lines.overview_png", lambda table: b"")


def test_an_unchanged_folder_is_not_read_again(tmp_path, monkeypatch):
    write_cell(tmp_path, "none", 0.0, [1, 1, 0])
    write_cell(tmp_path, "knorm", 0.5, [1, 0, 0])
    first = sum_up(tmp_path)
    monkeypatch.setattr("kvcomp.evaluation.results.summary.load_results", None)
    assert as_text(sum_up(tmp_path)) == as_text(first)


def test_any_change_is_summed_up_again(tmp_path):
    write_cell(tmp_path, "knorm", 0.5, [0])
    path = write_cell(tmp_path, "knorm", 0.5, [1])
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    assert sum_up(tmp_path)["score"].tolist() == [0]
    path.write_bytes(whole)
    assert sum_up(tmp_path)["score"].tolist() == [1]
    (tmp_path / "predictions.csv").write_text("edited")
    sum_up(tmp_path)
    assert "knorm says 0" in (tmp_path / "predictions.csv").read_text("utf-8")
