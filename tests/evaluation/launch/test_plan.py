"""The jobs that a command line asks for. None of them runs here."""

import shutil
from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

import kvcomp
from kvcomp.evaluation.launch.plan import plan
from kvcomp.evaluation.sweep.build import build_press
from presses import CondensePress
from tests.evaluation.command import USER

CONFIGS = Path(__file__).parents[3] / "configs" / "press"


def cells(jobs, *fields):
    """But for the baseline."""
    [job] = jobs
    return [(x.name, *(getattr(x, name) for name in fields)) for x in job.presses[1:]]


@pytest.mark.parametrize(
    ("line", "compositions"),
    [("limit=1", 1), ("press=snapkv,tova ratio=0.1,0.2 seed=0,1 model.dtype=auto,float32", 2)],
)
def test_each_choice_of_configs_is_composed_once(command, monkeypatch, line, compositions):
    calls, real = [], ConfigLoaderImpl.load_configuration
    monkeypatch.setattr(
        ConfigLoaderImpl, "load_configuration", lambda *x: calls.append(x) or real(*x)
    )
    command.plan(*line.split())
    assert len(calls) == compositions
    assert not (command.folder / "out").exists()


def test_hydras_ways_to_sweep(command):
    jobs = command.plan("-m", "press=glob(kvzip*)", "budget=range(8,25,8)", "bits=choice(4,8)")
    assert cells(jobs, "budget", "bits") == [
        (name, budget, bits)
        for name in ("kvzip", "kvzip_plus")
        for budget in (8, 16, 24)
        for bits in (4, 8)
    ]


def test_jobs_with_one_model_are_neighbours(command):
    jobs = command.plan("seed=0,1", "model.name=a,b", "shards=2")
    assert [(x.setting.model.name, x.setting.seed, x.shard) for x in jobs] == [
        (name, seed, shard) for name in "ab" for seed in (0, 1) for shard in (0, 1)
    ]


def test_an_experiment_has_axes_which_the_command_overrides(command):
    presses = ("keydiff", "streaming_llm", "knorm", "snapkv")
    jobs = command.plan("experiment=demo")
    assert cells(jobs, "ratio") == [(x, ratio) for x in presses for ratio in (0.25, 0.5, 0.75)]
    assert jobs[0].setting.limit == 10
    jobs = command.plan("experiment=demo", "press=snapkv", "press.window_size=4", "limit=1")
    assert [options["window_size"] for _, options in cells(jobs, "options")] == [4] * 3
    assert jobs[0].setting.limit == 1


def test_a_time_in_the_folders_name_is_the_same_for_all_cells(command):
    [job] = plan(["out='at_${now:%f}'", "ratio=0.25,0.5"]).jobs
    assert Path(job.out).name.removeprefix("at_").isdigit()


def test_the_logs_are_in_the_results_folder_also_under_a_tilde(command, monkeypatch):
    monkeypatch.setenv("HOME", str(command.folder / "home"))
    [job] = plan(["out=~/mine"]).jobs
    assert Path(job.log_file).parents[2] == command.folder / "home/mine/logs"


def test_an_added_option_may_be_read_by_an_interpolation(command):
    jobs = command.plan("press=snapkv", "+window=4", "press.window_size=${window}")
    assert jobs[0].presses[1].config["window_size"] == 4


def test_a_size_is_found_wherever_the_press_reads_it(command):
    words = "press=snapkv_then_think", "byte_fraction=1/8"
    assert cells(command.plan(*words), "size_paths") == [
        ("snapkv_then_think", ["presses.0.budget"])
    ]
    words = "press=snapkv", "budget=64", "+kept=${budget}", "press.budget=${kept}"
    [(_, budget, options)] = cells(command.plan(*words), "budget", "options")
    assert (budget, options["window_size"]) == (64, 64) and "budget" not in options


def test_a_ratio_set_on_the_press_is_the_cells_ratio(command):
    jobs = command.plan("press=knorm", "press.compression_ratio=0.25,0.75")
    only_the_class = {"_target_": "presses.KnormPress"}
    assert cells(jobs, "ratio", "options") == [("knorm", x, only_the_class) for x in (0.25, 0.75)]


def test_a_press_in_the_working_folder_is_named_after_its_class(command):
    shutil.copy(USER / "mine.py", "in_working_folder.py")
    jobs = command.plan("press=none", "+press._target_=in_working_folder.HalvingPress")
    assert cells(jobs) == [("HalvingPress",)]


def test_a_budget_reaches_the_presses_that_always_have_one(command):
    names = ["rkv", "decoding_keydiff", "cam_streaming_llm"]
    jobs = command.plan(f"press={','.join(names)}", "budget=16,32")
    assert cells(jobs, "budget") == [(name, budget) for name in names for budget in (16, 32)]
    assert [build_press(spec).budget for spec in jobs[0].presses[1:]] == [16, 32] * 3


def test_defaults_stay_without_a_budget_and_a_ratio_is_reported(command, caplog):
    jobs = command.plan("press=rkv,decoding_keydiff,knorm", "ratio=0.25")
    assert cells(jobs, "budget") == [("rkv", 128), ("decoding_keydiff", None), ("knorm", None)]
    assert "`ratio` does not reach rkv, decoding_keydiff:" in caplog.text


def test_a_size_that_was_chosen_stays_and_is_reported(command, caplog):
    jobs = command.plan("press=rkv", "press.budget=128", "budget=16")
    assert cells(jobs, "budget") == [("rkv", 128)]
    assert "budget=16 does not reach rkv" in caplog.text


@pytest.mark.slow
def test_every_press_config_builds(command):
    """Weights are read at a press's first use, so those that need them build too."""
    names = {x.stem for x in CONFIGS.glob("*.yaml") if "???" not in x.read_text()} - {"none"}
    [job] = command.plan(f"press={','.join(sorted(names))}", "ratio=0.25")
    assert {spec.name for spec in job.presses[1:]} == names
    for spec in job.presses[1:]:
        assert isinstance(build_press(spec), kvcomp.Press), spec.name
        assert spec.ratio in (0.25, None), spec.name


def own_experiment(command, text):
    """The words that run it."""
    (command.folder / "mine/experiment").mkdir(parents=True)
    (command.folder / "mine/experiment/own.yaml").write_text(f"# @package _global_\n{text}")
    return ["--config-dir=mine", "experiment=own"]


def test_an_experiments_axis_may_make_a_choice_that_it_leaves_open(command):
    words = own_experiment(command, "defaults:\n  - override /press: ???")
    jobs = plan([*words, "+hydra.sweeper.params.press='knorm,tova'"]).jobs
    assert cells(jobs) == [("knorm",), ("tova",)]
    with pytest.raises(ValueError, match="You must specify 'press'"):
        plan(words)


def test_a_press_that_sizes_itself_may_be_reached_by_an_interpolation(command):
    text = """
defaults: [{override /press: none}]
inner: {_target_: presses.CondensePress, byte_fraction: null}
press: {_target_: presses.ComposedPress, presses: ["${inner}"]}
"""
    [(_, config)] = cells(plan(own_experiment(command, text)).jobs, "config")
    default = CondensePress.byte_fraction
    assert config["presses"] == [{"_target_": "presses.CondensePress", "byte_fraction": default}]
