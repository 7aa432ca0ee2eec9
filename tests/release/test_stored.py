"""What a release stored opens whole, and gives the values that the release gave."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from safetensors.torch import load_file

import kvcomp
from tests.release import stored
from tests.release.releases import (
    each_release,
    each_stored,
    recorded,
    run_command,
)
from tests.support.reference import assert_equal_logits


@pytest.fixture(scope="module")
def pipe():
    return stored.counting_pipeline()


@pytest.fixture
def results(release, tmp_path, monkeypatch):
    """A copy of the release's results folder, in the working folder beside its questions."""
    shutil.copytree(release / "sweep", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "results"


def assert_holds(actual, expected, place="the top"):
    """Equal, but for rounding and for new keys, such as new columns."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), f"Keys are missing at {place}."
        for key, value in expected.items():
            assert_holds(actual[key], value, f"{place}, {key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"The length differs at {place}."
        for index, value in enumerate(expected):
            assert_holds(actual[index], value, f"{place}, {index}")
    else:
        wanted = pytest.approx(expected, abs=1e-9) if isinstance(expected, float) else expected
        assert actual == wanted, f"The value differs at {place}."


@each_stored("contexts")
def test_a_saved_context_gives_the_same_logits_and_answers(pipe, tmp_path, release, name, record):
    loaded = kvcomp.CompressedContext.load(release / "contexts" / f"{name}.safetensors")
    loaded.save(tmp_path / "again")
    press = stored.press_to_pass_again(name)
    for context in (loaded, kvcomp.CompressedContext.load(tmp_path / "again")):
        assert stored.observe_context(pipe, context, press) == record
        expected = load_file(release / "logits.safetensors")[name]
        assert_equal_logits(stored.logits_after(pipe, context, press), expected)


@each_stored("contexts")
def test_a_saved_context_equals_one_that_is_compressed_now(pipe, release, name, record):
    loaded = kvcomp.CompressedContext.load(release / "contexts" / f"{name}.safetensors")
    fresh = pipe.compress(stored.CONTEXT, **stored.CONTEXTS[name])
    assert (fresh.num_tokens, fresh.cache_bytes) == (record["num_tokens"], loaded.cache_bytes)
    press = stored.press_to_pass_again(name)
    assert_equal_logits(*(stored.logits_after(pipe, x, press) for x in (loaded, fresh)))


@each_stored("contexts")
def test_a_chat_goes_on_from_a_saved_context(pipe, release, name, record):
    loaded = kvcomp.CompressedContext.load(release / "contexts" / f"{name}.safetensors")
    options = {"press": stored.press_to_pass_again(name), "max_new_tokens": 2}
    chat, question = pipe.chat(loaded, **options), stored.QUESTIONS[0]
    assert chat.ask(question) == pipe(loaded, question=question, **options)["answer"]
    assert chat.messages[-2]["content"].endswith(stored.CONTEXT + question)


@each_stored("calibrations")
def test_a_calibration_keeps_the_same_tokens(pipe, release, name, record):
    path = release / "calibrations" / f"{name}.safetensors"
    assert stored.observe_calibration(pipe, name, path) == record


@each_release
def test_a_results_folder_gives_the_same_rows_and_statistics(release, results):
    """Intervals are no part of a folder. Their coverage is tested by simulation."""
    expected = recorded(release)["results"]
    for name in ("summary", "fidelity_by_task", "comparison"):
        for row in expected[name]:
            del row["low"], row["high"]
    assert_holds(stored.observe_results(results), expected)


@each_release
def test_a_results_folder_is_scored_again_to_the_same_scores(release, results):
    rows = recorded(release)["results"]["rows"]
    printed = run_command("kvcomp-score", results, "--benchmark", "file")
    assert f"0 of {len(rows)} scores differ" in printed


@each_release
@pytest.mark.slow
def test_a_report_shows_every_cell_and_the_passages(release, results):
    summary = recorded(release)["results"]["summary"]
    page = kvcomp.write_report(results).read_text("utf-8")
    board = pd.read_csv(results / "leaderboard.csv")
    assert sorted(board["press"]) == sorted(cell["press"] for cell in summary)
    assert all(cell["press"] in page for cell in summary)
    assert stored.CONTEXT.strip() in page


@each_release
@pytest.mark.slow
def test_a_new_sweep_adds_to_a_results_folder_and_loses_no_row(release, results):
    stored.save_counting_model(results.parent)
    run_command("kvcomp", "-m", *stored.SWEEP, "press=keydiff", "ratio=0.5,0.25")
    now = {(x["cell_id"], x["sample_id"]): x for x in stored.as_rows(kvcomp.load_results(results))}
    old = recorded(release)["results"]["rows"]
    for row in old:
        del row["setting"], row["press_options"]  # these labels grow as the folder does
        assert_holds(now.pop((row["cell_id"], row["sample_id"])), row)
    added = [row["sample_id"] for row in now.values() if row["ratio"] == 0.25]
    assert sorted(added) == sorted({row["sample_id"] for row in old})


@pytest.mark.parametrize("release", [Path(__file__).parent / "0.8.0"])
def test_a_frame_that_was_saved_before_reads_were_counted_gives_the_same_tables(results):
    rows = kvcomp.load_results(results)
    later = ["target_read_fraction", "read_fraction", "found_read_budget", "selects"]
    saved = rows.drop(columns=[*later, "device_bytes", "host_bytes"])
    for function in (kvcomp.summarize, kvcomp.compare):
        pd.testing.assert_frame_equal(function(saved), function(results=rows))
    with pytest.warns(UserWarning, match="cannot be marked"):
        assert kvcomp.paper_table(saved) == kvcomp.paper_table(rows)
    one = saved[saved["setting"] == saved["setting"].iloc[0]]
    assert kvcomp.plot_tradeoff(one, Figure().subplots()).has_data()
