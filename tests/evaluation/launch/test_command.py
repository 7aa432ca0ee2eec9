"""The command line: what a sweep's cells are, and what it prints and saves."""

import re
from importlib.metadata import distribution

import pandas as pd
import pytest
from PIL import Image

from kvcomp.evaluation.cli import main


def cells(results, *columns):
    unique = results[["press", *columns]].drop_duplicates().astype(object)
    return set(unique.where(unique.notna(), None).itertuples(index=False, name=None))


def test_a_sweep_stores_every_cell_and_shows_a_table_and_a_plot(drawing_command):
    command = drawing_command
    words = ["press=keydiff,ada_snapkv", "ratio=0.5,0.75", "benchmark=needle", "limit=2"]
    results = command("-m", *words, "benchmark.lengths=256")

    presses = {(press, ratio) for press in ("keydiff", "ada_snapkv") for ratio in (0.5, 0.75)}
    assert cells(results, "ratio") == {("none", 0.0), *presses}
    assert len(results) == 5 * 2
    assert (results["kept_fraction"] - (1 - results["ratio"])).abs().max() < 0.01
    baseline = results[results["press"] == "none"]
    per_token = 3 * 2 * 16 * 2 * 4  # layers, heads, head size, keys and values, float32
    assert (baseline["cache_bytes"] / baseline["context_tokens"] / per_token).between(1, 1.1).all()
    assert results["config"][0]["model"]["dtype"] == "float32"

    assert "10/10" in command.stderr
    assert [line.split()[0] for line in command.stdout.splitlines()[2:8]] == [
        *("press", "none", "ada_snapkv", "ada_snapkv", "keydiff", "keydiff")
    ]
    assert Image.open(command.folder / "out/score.png").width > 600
    assert len(pd.read_csv(command.folder / "out/summary.csv")) == 5


def test_a_single_run_has_its_baseline_and_a_budget_needs_no_ratio(command):
    results = command("press=snapkv", "budget=64")
    assert cells(results, "ratio", "budget") == {("none", 0.0, None), ("snapkv", None, 64.0)}
    kept = results[results["press"] == "snapkv"].eval("kept_fraction * context_tokens")
    assert kept.tolist() == pytest.approx([64] * 4)


def test_options_tell_cells_apart_and_apply_to_the_presses_that_have_them(command):
    command.summarizes = True
    results = command("press=snapkv,knorm,pyramidkv", "press.window_size=4,8", "press.beta=2")
    assert cells(results, "press_options") == {
        ("none", ""),
        ("knorm", ""),
        *((press, f"window_size={size}") for press in ("snapkv", "pyramidkv") for size in (4, 8)),
    }
    assert "window_size=8" in command.stdout
    assert "press.window_size is no option of knorm" in command.stderr
    assert {x["press"]["beta"] for x in results.query("press == 'pyramidkv'")["config"]} == {2}


def test_a_press_without_a_ratio_runs_once(command, compressed):
    results = command("press=halving,none,knorm", "ratio=0.25,0.5")
    assert cells(results, "ratio") == {
        *(("none", 0.0), ("halving", None), ("knorm", 0.25), ("knorm", 0.5))
    }
    assert [len(presses) for _, presses in compressed] == [4, 4]
    assert "`ratio` does not reach halving:" in command.stderr


def test_a_press_that_rounds_is_swept_over_its_own_bits(command):
    results = command("press=turboquant", "press.bits=2,4", "ratio=0.25,0.5")
    assert cells(results, "ratio", "press_options") == {
        *(("none", 0.0, ""), ("turboquant", None, "bits=2"), ("turboquant", None, "bits=4"))
    }
    assert results.groupby("press_options")["cache_bytes"].mean().is_unique


def test_other_axes_are_settings_with_baselines_of_their_own(command):
    results = command("press=random", "seed=0,1", "limit=1")
    assert cells(results, "setting", "press_options") == {
        (press, f"seed={seed}", "") for press in ("none", "random") for seed in (0, 1)
    }


def test_a_path_needs_no_quotes_for_hydra(command):
    assert len(command("limit=1", out="mes données (1)")) == 2


@pytest.mark.slow
def test_the_study_for_a_gpu_runs_every_press_that_it_names(command):
    results = command(
        "experiment=equal_bytes_qwen3", "benchmark=needle", "byte_fraction=1/8", "limit=1"
    )
    assert results.query("byte_fraction == 1 / 8")["kl_divergence"].count() == 10


@pytest.mark.parametrize(
    ("model", "name"),
    [("qwen3_8b", "Qwen/Qwen3-8B"), ("llama3_1_8b", "meta-llama/Llama-3.1-8B-Instruct")],
)
def test_a_config_can_be_shown(command, capsys, model, name):
    assert main([f"model={model}", "--cfg", "job"]) == 0
    assert f"name: {name}\n" in capsys.readouterr().out


def test_the_config_of_a_sweep_is_shown_with_its_first_values(command):
    assert command.run("press=snapkv,knorm", "ratio=0.25,0.5", "--cfg=job", "--resolve") == 0
    assert "SnapKVPress\n  compression_ratio: 0.25\n" in command.stdout


def test_the_help_is_short_and_names_the_configs_and_the_other_commands(command):
    assert command.run("--help") == 0
    scripts = {x.name for x in distribution("kvcomp").entry_points.select(group="console_scripts")}
    assert set(re.findall(r"kvcomp(?:-[a-z-]+)?", command.stdout)) == scripts
    assert {"ada_snapkv", "halving", "needle", "qwen3_8b"} <= set(
        re.findall(r"\w+", command.stdout)
    )
    assert len(command.stdout.splitlines()) < 45


@pytest.mark.parametrize("name", ["report", "table", "score", "calibrate", "lm-eval", "serve"])
def test_another_commands_name_points_to_it(capsys, name):
    assert main([name, "results/first", "--help"]) == 2
    assert f"run the command kvcomp-{name}." in capsys.readouterr().err


def test_each_job_has_a_log_file_and_the_console_has_each_line_once(command):
    command("press=none", "shards=2")
    for shard in (0, 1):
        [log] = command.folder.glob(f"out/logs/*/{shard}/kvcomp.log")
        assert re.findall(r"shard (\d) of 2", log.read_text()) == [str(shard + 1)]
    assert re.findall(r"shard (\d) of 2", command.stderr) == ["1", "2"]
