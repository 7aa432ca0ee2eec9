"""The race's own sums and rules. `tests/manual` rehearses its workloads."""

import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from experiments.gpu_check import gpu_tests
from experiments.race import figures
from experiments.race.job import Entry, Job
from experiments.race.meters import OperationCounter
from experiments.race.runner import Workers
from experiments.race.workloads import Target, cpu_workloads


def seconds(*values):
    return [{"seconds": value} for value in values]


@pytest.mark.parametrize(
    "target, expected",
    [
        (Target("kvpress", "kvcomp", 8, at_least=True), "9.00x, at least 8x: MET"),
        (Target("kvpress", "kvcomp", 12, at_least=True), "9.00x, at least 12x: MISSED"),
        (Target("kvcomp", "kvpress", 0.2), "0.11x, at most 0.2x: MET"),
        (Target("kvcomp", "kvpress", 0.1), "0.11x, at most 0.1x: MISSED"),
        (Target("kvcomp", None, 2.5), "kvcomp = 2.00 s, at most 2.5 s: MET"),
        (Target("kvcomp", None, 1.5), "kvcomp = 2.00 s, at most 1.5 s: MISSED"),
        (Target("kvcomp", "stock", 1.15), "NOT MEASURED, no round of stock"),
    ],
)
def test_a_target_is_judged_by_the_medians(target, expected):
    lanes = {"kvcomp": seconds(2, 1, 30), "kvpress": seconds(18, 100, 17)}
    assert expected in figures.verdict(target, lanes, "seconds")


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_operations_are_counted_alike_in_every_mode(mode):
    x, weight = torch.ones(2, 3, 4), torch.ones(5, 4)
    with mode(), OperationCounter() as counter:
        y = torch.nn.functional.linear(x, weight)  # 1
        y = y.to(torch.float32).contiguous().reshape(6, 5)[1:].T  # views
        y.reshape(-1).add_(1)  # a copy, and a write
    assert counter.count == 3


# In place of a side: it hangs or fails in the round that its name says.
SIDE = """#!{python}
import json, sys, time
side, rounds = json.loads(sys.argv[-1])["side"], 0
for order in map(json.loads, sys.stdin):
    rounds = rounds + 1 if order == "round" else 0
    if side == f"hangs in {{rounds}}":
        time.sleep(60)
    if side == f"fails in {{rounds}}":
        sys.exit("Out of memory.")
    print(json.dumps({{"": {{"seconds": rounds}}, "4-bit": {{"seconds": 9}}}}), flush=True)
"""


@pytest.mark.slow
def test_a_side_that_fails_or_hangs_loses_no_round_that_has_ended(tmp_path):
    script, entries = tmp_path / "side", {}
    script.write_text(SIDE.format(python=sys.executable))
    script.chmod(0o755)
    for side in ("kvcomp", "fails in 2", "hangs in 3"):
        (tmp_path / side).mkdir()
        entries[side] = script, Entry(side, str(tmp_path / side), "", True, "cpu", "float32")
    workload = vars(cpu_workloads()["sweep"]) | {
        "contexts": [],
        "warm_up": False,
        "split_peer": False,
    }
    job = Job(**{name: workload.get(name, 4) for name in Job.__annotations__})  # of 4 rounds
    workers, printed = Workers(entries), []
    try:
        start = time.monotonic()
        outcome = workers.run(job, list(entries), lambda n, _: printed.append(n), seconds=3)
        assert time.monotonic() - start < 30
        again = workers.run(job, ["kvcomp"], lambda *_: None)
    finally:
        workers.stop()
    assert [outcome.lanes[side] for side in entries] == [
        seconds(1, 2, 3),
        seconds(1),
        seconds(1, 2),
    ]
    assert outcome.lanes["kvcomp 4-bit"] == seconds(9, 9, 9) and printed == [1, 2, 3]
    assert outcome.problems == [
        "fails in 2 failed, and is left out: Out of memory.",
        "hangs in 3 failed, and is left out: It overran the workload's time budget.",
    ]
    assert again.lanes["kvcomp"] == seconds(1, 2, 3, 4) and not again.problems


TESTS = """
import time
import pytest

pytestmark = getattr(pytest.mark, "gpu")

@pytest.mark.parametrize("name", ["a b", "c"])
def test_passes(name): pass
def test_fails(): assert False
def test_hangs(): time.sleep(60)
"""


@pytest.mark.slow
def test_tests_that_overrun_still_report_what_has_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # they are slow to import
    (tmp_path / "pytest.ini").touch()
    (file := tmp_path / "test_made_up.py").write_text(TESTS)
    counts, overran, failed = gpu_tests.run([file], seconds=5).lines()
    assert counts == "2 passed, 1 failed"
    assert "overran" in overran and overran.endswith("test_hangs")
    assert failed.startswith("FAILED") and failed.endswith("test_fails")


@pytest.mark.slow
def test_the_workers_lines_are_read_too(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    (tmp_path / "pytest.ini").touch()
    (file := tmp_path / "test_made_up.py").write_text(TESTS.replace("60", "0"))
    report = gpu_tests.run([file], workers=2)
    counts, failed = report.lines()
    assert (counts, report.status) == ("3 passed, 1 failed", 1) and "assert False" in failed


def test_a_gpu_test_is_found_wherever_its_marker_is_written(tmp_path):
    marked = "pytest.mark." + "gpu"
    texts = {
        "support/devices.py": f"DEVICES = [pytest.param('cuda', marks={marked})]",
        "evaluation/sweep/test_own.py": f"@{marked}",
        "test_by_helper.py": "from tests.support.devices import DEVICES",
        "test_plain.py": "import selenium",
    }
    for name, text in texts.items():
        (path := Path(tmp_path, "tests", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert [x.name for x in gpu_tests.files(tmp_path)] == ["test_own.py", "test_by_helper.py"]
