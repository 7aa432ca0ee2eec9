"""Reading results waits for neither torch nor matplotlib, unless something is drawn."""

import subprocess
import sys

import pytest

from kvcomp.evaluation.results.summary import sum_up

PROGRAM = """
import pathlib, sys

def report(step):
    print(step, *sorted({"matplotlib", "pandas", "torch", "transformers"} & set(sys.modules)))

import kvcomp
from kvcomp.evaluation.results import commands, names
report("names:")

from kvcomp.evaluation.results.summary import sum_up
folder = pathlib.Path(sys.argv[1])
assert kvcomp.compare(kvcomp.load_results(folder))["difference"][0] == -0.75
assert sum_up(folder)["score"].tolist() == [1, 0.25]
out = str(folder / "table.md")
assert commands.table_command([str(folder), "--no-marks", "--out", out]) == 0
report("tables:")

kvcomp.write_report(folder)
report("report:")
"""


@pytest.mark.slow
def test_each_step_imports_only_what_it_needs(write, tmp_path, monkeypatch):
    write(["a", "b"], "none", 0.0)
    write(["a", "b"], score=0.25)
    monkeypatch.setattr("kvcomp.evaluation.results.plots.lines.overview_png", lambda table: b"")
    sum_up(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True)
    assert output.splitlines() == ["names:", "tables: pandas", "report: matplotlib pandas"]
