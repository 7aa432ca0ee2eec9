"""`make gpu-check` and the race's workloads run to their end, on a tiny model."""

import os
import re
import subprocess
import sys

import pytest

from experiments.gpu_check import gpu_tests
from experiments.race.workloads import gpu_workloads
from tests.manual.commands import ROOT

pytestmark = pytest.mark.manual


def run(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True)


def rehearse(*options):
    """The exit status, and the lines of each part of the table."""
    done = run("make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={' '.join(options)}")
    [table] = re.findall(r"```text\n(.*)\n```", done.stdout, re.DOTALL)
    parts, part = {}, ""
    for name, _, text in (line.partition(" | ") for line in table.splitlines()):
        part = name.strip() or part
        parts[part] = f"{parts.get(part, '')}{text}\n"
    return done.returncode, parts


def test_the_gpu_check_runs_to_its_table(tmp_path):
    status, parts = rehearse("--rehearse", f"--peer={tmp_path}")
    assert status == 0, parts
    assert re.match(r"\d+ passed", parts["gpu tests"])
    assert "-m experiments.race.setup" in parts["kvpress"]
    for title in gpu_workloads():
        assert re.search(r"kvcomp [\d.]+ \(", parts[title]), parts
    assert "kvcomp 4-bit" in parts["decode_4bit_32k"]
    assert "kvcomp no graphs" in parts["no_graphs_32k"]
    assert re.search(r"= [\d.]+ s for a context, at most 0.28", parts["nine_cells_4k"])
    assert re.search(r"kvcomp / kvcomp no press = [\d.]+x, at most 1x", parts["rkv_128_rows"])
    assert "at least 3x: NOT MEASURED" in parts["decode_128k"]


def test_the_gpu_check_prints_its_table_when_time_runs_out(tmp_path):
    status, parts = rehearse("--rehearse", f"--peer={tmp_path}", "--time-scale=0.003")
    assert status != 0 and "overran" in parts["gpu tests"]
    assert all(re.search("overran|NOT RUN", parts[title]) for title in gpu_workloads()), parts


def test_the_gpu_check_misses_no_gpu_test():
    listed = run(sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu").stdout
    marked = {ROOT / name for name in re.findall(r"^(\S+\.py)::", listed, re.MULTILINE)}
    assert marked and marked <= set(gpu_tests.files())


def test_the_workloads_with_a_target_on_the_cpu_give_a_ratio():
    workloads = ["operations", "decode_vs_empty", "decode_4bit", "decoding_sweep", "h2o"]
    options = ["--suite", "cpu-rehearsal", "--no-peer", "--rounds", "1"]
    done = run(sys.executable, "-m", "experiments.race", *options, *workloads)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^(\w+) +target: .* = [\d.]+x", done.stdout, re.MULTILINE) == workloads


def test_each_kind_of_host_workload_compares_two_versions():
    workloads = ["step_256", "snapkv", "h2o"]
    options = ["--suite", "host", "--against", ROOT, "--contexts", "8", "--rounds", "1"]
    done = run(sys.executable, "-m", "experiments.race", *options, *workloads)
    assert done.returncode == 0, done.stderr
    compared = r"^(\w+) +ms .*: kvcomp -?[\d.]+.*, earlier -?[\d.]+"
    assert re.findall(compared, done.stdout, re.MULTILINE) == workloads
