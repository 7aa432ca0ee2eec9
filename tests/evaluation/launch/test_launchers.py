"""Killed, sharded and parallel sweeps give the rows of one undisturbed job."""

import json
import multiprocessing
import os
import random
import time
from dataclasses import make_dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import hydra
import pytest
import torch
import transformers
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from pandas.testing import assert_frame_equal

from kvcomp.evaluation.cli import main
from kvcomp.evaluation.launch import run
from kvcomp.evaluation.launch.plan import plan
from kvcomp.evaluation.sweep import model
from kvcomp.evaluation.sweep.spec import Outcome
from tests.evaluation.command import samples
from tests.support.pretend import PretendCuda

SWEEP = ["press=ada_snapkv", "ratio=0.5,0.75", "batch_size=4"]


@pytest.fixture(scope="module")
def first_run():
    return []


@pytest.fixture
def undisturbed(command, monkeypatch, first_run):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command.use(samples(contexts=8))
    if not first_run:
        first_run.append(command(*SWEEP, out="undisturbed"))
    return first_run[0]


def start(command, *overrides):
    """The command in a process of its own, forked from one that has done the slow imports."""
    processes = multiprocessing.get_context("forkserver")
    slow = ["kvcomp.evaluation.sweep.job", "kvcomp.evaluation.results.plots.lines"]
    processes.set_forkserver_preload([*slow, "transformers.models.llama.modeling_llama"])
    process = processes.Process(target=main, args=[command.arguments(*overrides)])
    process.start()
    return process


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.slow
def test_a_killed_sweep_resumes(command, undisturbed, shards):
    chance, left = random.Random(shards), []
    for _ in range(3):
        goal = len(command.records("row")) + chance.choice([1, 4, 7])
        process = start(command, *SWEEP, f"shards={shards}")
        while process.is_alive() and len(command.records("row")) < goal:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.05))
        process.kill()
        process.join()
        left.append(len(command.records("row")))
    assert any(0 < rows < len(undisturbed) for rows in left), "no kill came halfway"
    assert_frame_equal(command(*SWEEP, f"shards={shards}"), undisturbed)
    assert len(command.records("row")) == len(undisturbed)


@pytest.mark.slow
def test_two_commands_share_a_folder(command, undisturbed):
    processes = [start(command, SWEEP[0], f"ratio={ratio}") for ratio in (0.5, 0.75)]
    for process in processes:
        process.join()
    assert_frame_equal(command.results(), undisturbed)


@pytest.mark.parametrize(
    ("launcher", "plugin", "shards"),
    [
        ("local hydra.launcher.n_jobs=2", "hydra_joblib_launcher", 4),
        ("submitit_local", "hydra_submitit_launcher", 2),
    ],
)
@pytest.mark.slow
def test_shards_on_a_launcher(command, undisturbed, compressed, launcher, plugin, shards):
    pytest.importorskip(f"hydra_plugins.{plugin}")
    results = command(*SWEEP, f"shards={shards}", *f"hydra/launcher={launcher}".split())
    assert_frame_equal(results, undisturbed)
    assert not compressed, "the work was done in other processes"
    assert [job["answers"] for job in command.records("job")] == [48 // shards] * shards
    logs = [log.read_text() for log in command.folder.glob("out/logs/*/*/kvcomp.log")]
    assert [log.count("answers to compute") for log in logs] == [1] * shards


@pytest.mark.slow
def test_no_worker_is_left_from_an_earlier_call(command, monkeypatch, tmp_path_factory):
    joblib = pytest.importorskip("joblib")
    with monkeypatch.context() as earlier:
        earlier.chdir(elsewhere := tmp_path_factory.mktemp("elsewhere"))
        (elsewhere / "samples.json").write_text(json.dumps(samples(contexts=3)))
        joblib.Parallel(n_jobs=2)(joblib.delayed(os.getcwd)() for _ in range(2))
    results = command("press=none", "shards=2", "hydra/launcher=local")
    assert sorted(results["sample_id"]) == [sample["id"] for sample in command.samples]
    assert not [x for x in multiprocessing.active_children() if x.name.startswith("Loky")]


@pytest.mark.parametrize(("words", "workers"), [([], 3), (["hydra.launcher.n_jobs=2"], 2)])
def test_a_launchers_jobs_know_how_many_share_the_machine(command, monkeypatch, words, workers):
    joblib, seen = pytest.importorskip("hydra_plugins.hydra_joblib_launcher._core"), []
    one_by_one = joblib.Parallel(n_jobs=1)
    monkeypatch.setattr(joblib, "Parallel", lambda **_: one_by_one)
    monkeypatch.setattr(run, "_set_up_and_run", lambda job, **_: seen.append(job) or Outcome())
    assert command.run("hydra/launcher=local", "shards=3", *words) == 0
    assert [(job.shard, job.workers) for job in seen] == [(n, workers) for n in range(3)]


def test_a_launcher_that_fails_is_reported_as_failed_work(command, monkeypatch):
    joblib = pytest.importorskip("hydra_plugins.hydra_joblib_launcher._core")
    monkeypatch.setattr(joblib, "Parallel", Mock(side_effect=RuntimeError("no worker starts")))
    assert command.run("hydra/launcher=local") == 1
    assert "The launcher stopped. RuntimeError: no worker starts" in command.stderr


def test_an_option_of_hydras_for_a_job_is_acted_on(command, monkeypatch):
    seen = []
    monkeypatch.setattr(
        run, "_set_up_and_run", lambda job, **_: seen.append(os.getenv("MINE")) or Outcome()
    )
    assert command.run("+hydra.job.env_set.MINE=set") == 0
    assert seen == ["set"]


def test_the_slurm_config_requeues_jobs(command):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    assert command.run("hydra/launcher=slurm", "--cfg=hydra", "--package=hydra.launcher") == 0
    assert "SlurmLauncher" in command.stdout
    assert "max_num_timeout: 20" in command.stdout


def test_workers_spread_over_the_gpus(tmp_path):
    claims = [model._claim(["a", "b", "c"], tmp_path) for _ in range(4)]
    assert [index for index, _ in claims] == [0, 1, 2, 0]
    claims[1][1].release()
    assert model._claim(["c", "b"], tmp_path)[0] == 1  # the free one, under another numbering


def test_an_automatic_device_map_gets_a_workers_share_of_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(model.tempfile, "gettempdir", lambda: tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10, 20))
    claims, gpu, own = [], torch.device("cuda", 3), model._own_gpu.__wrapped__
    monkeypatch.setattr(model, "_own_gpu", lambda n: claims.append(own(n)) or claims[-1])
    shares = [list(model._memory_to_map("auto", gpu, workers=2)) for _ in range(2)]
    assert shares == [[0, 1, "cpu"], [2, 3, "cpu"]]
    assert list(model._memory_to_map("cuda:3", gpu, workers=1)) == [3, "cpu"]
    assert model._memory_to_map("auto", gpu, workers=1) is None


def test_the_numbers_of_gpus_in_max_memory_stay_numbers(command, monkeypatch):
    limits, real = [], transformers.pipeline

    def load(*arguments, model_kwargs, **options):
        limits.append(model_kwargs["max_memory"])
        return real(*arguments, **options)

    monkeypatch.setattr("transformers.pipeline", load)
    command("press=none", "limit=1", "+model.kwargs.max_memory={0:1GB,cpu:2GB}")
    assert limits == [{0: "1GB", "cpu": "2GB"}]


def test_an_automatic_device_map_keeps_to_the_named_device(command, monkeypatch):
    pytest.importorskip("accelerate")
    limits, real = [], transformers.pipeline

    def load(*arguments, **options):
        limits.append(list(options["model_kwargs"]["max_memory"]))
        return real(*arguments, **options)

    monkeypatch.setattr("transformers.pipeline", load)
    assert len(command("model.device=cpu", "+model.kwargs.device_map=auto", "limit=1")) == 2
    assert limits == [["cpu"]]


def test_a_jobs_peak_of_memory_counts_every_gpu(command, monkeypatch):
    load = transformers.pipeline

    def use_40_megabytes(module, _):
        module.elsewhere.repeat(10**7)

    def spread(*arguments, **options):
        pipe = load(*arguments, **options)
        pipe.model.elsewhere = torch.nn.Parameter(torch.ones(1, device="cuda:1"))
        pipe.model.register_forward_pre_hook(use_40_megabytes)
        return pipe

    monkeypatch.setattr("transformers.pipeline", spread)
    with PretendCuda(devices=2):
        command("press=none", "limit=1", "model.device=cuda:0", "model.dtype=float32")
    assert 40e6 < command.records("job")[0]["peak_memory_bytes"] < 45e6


def test_questions_without_a_context_are_sharded_and_resampled_one_by_one(command):
    command.use(samples(contexts=1, questions=4, context=" "))
    assert command("press=none", "shards=2")["context_id"].nunique() == 4
    assert [job["answers"] for job in command.records("job")] == [2, 2]


def test_the_callers_own_hydra_application_is_left_as_it_was(command, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    monkeypatch.setattr(run, "_set_up_and_run", lambda job, objects: Outcome())
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", make_dataclass("Schema", [("rate", float, 0.1)]))
    names = list(store.repo)
    with hydra.initialize(version_base="1.3"):
        config = hydra.compose("config", return_hydra_config=True)
        monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
        HydraConfig.instance().set_config(config)
        assert command.run("hydra/launcher=local") == 0, command.stderr
        plan(["press=mine"], press_configs={"mine": {"_target_": "presses.KnormPress"}})
        assert HydraConfig.get() == config.hydra
        assert sorted(ConfigStore.instance().repo) == sorted(names)
        assert hydra.compose("config") == {"rate": 0.1}
