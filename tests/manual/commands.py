"""Running the docs' commands at a size for CI, with stand-ins for what it lacks."""

import os
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

from experiments.race.workloads import cpu_workloads, gpu_workloads, scaling_workloads
from tests.manual import servers

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = entry_points(group="console_scripts")
_STAND_INS = {
    "hydra/launcher=slurm": ["hydra/launcher=submitit_local"],
    "hydra.launcher.partition=gpu": [],
    "benchmark=longbench": ["benchmark=longbench", "benchmark.path=LongBench/data"],
    "benchmark=longbench_e": ["benchmark=longbench_e", "benchmark.path=LongBench/data"],
}
_REHEARSAL = ["--suite", "gpu-rehearsal", "--no-peer", "--rounds", "1", "--contexts", "2"]


def run(line, model):
    program, *words = shlex.split(line, comments=True)
    name = Path(program).name
    if name == "kvcomp":
        _script(name, [*_small(words), f"model.name={model}", "limit=2"])
    elif name == "kvcomp-calibrate":
        _script(name, [*words, "--model", str(model), "--samples", "2", "--length", "64"])
    elif name == "kvcomp-serve":
        servers.start(words, model)
    elif name.startswith("kvcomp-"):
        _script(name, words)
    elif name == "make":
        recipe = _output(["make", "--dry-run", "--no-print-directory", *words], ROOT)
        if words[0] not in ("test", "gpu-check"):  # CI runs one itself, and test_race.py the other
            run(recipe.splitlines()[-1], model)
    elif words[:2] == ["-m", "experiments.race"]:
        _rehearse(words[2:])
    elif words[0] == "experiments/calibrated_needles.py":
        small = ["--model", model, "--samples", "2", "--length", "300", "--gate-steps", "2"]
        _output([sys.executable, ROOT / words[0], *words[1:], *small, "--needles", "1"])
    elif words[0] == "-m" and words[1].startswith("experiments.equal_bytes."):
        _study_step(words[1], words[2:], model)
    elif words[-1] == "experiments/slurm_loopback.sh":
        _output(["bash", "-n", words[-1]], ROOT)
    else:
        raise AssertionError(f"Nothing here knows how to run: {line}")


def _study_step(module, words, model):
    """The tiny model answers no question, so the pages go on with a made-up file of them."""
    if module.endswith("questions"):
        words = [words[0], "screened.jsonl", *words[2:], "--tuning", "--words", "20"]
    if not module.endswith("report"):
        words = [*words, "--model", str(model)]
    with mock.patch.object(sys, "argv", [module, *words]):
        import_module(module).main()


def _rehearse(words):
    """The race's options, on the tiny model's workloads. The checkout may have no history."""
    if "--against" in words:
        words[words.index("--against") + 1] = str(ROOT)
    named = cpu_workloads() | scaling_workloads() | gpu_workloads()
    options = [word for word in words if word not in named]
    workloads = (
        ["chunked_32k"] if "scaling" in words else ["decode_32k", "sweep_4k", "decoding_sweep"]
    )
    race = [sys.executable, "-m", "experiments.race"]
    output = _output([*race, *options, *_REHEARSAL, *workloads], ROOT)
    assert "failed" not in output and all(workload in output for workload in workloads), output


def _small(words):
    words = [new for word in words for new in _STAND_INS.get(word, [word])]
    return ["shards=2" if word.startswith("shards=") else word for word in dict.fromkeys(words)]


def _script(name, words):
    assert SCRIPTS[name].load()(words) == 0, [name, *words]


def _output(command, folder=None):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)
