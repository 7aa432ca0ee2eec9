"""`budget=` reaches the presses that always have one."""

import kvcomp
from presses import DecodingPress, KnormPress, RKVPress


def sizes(rows):
    pressed = rows[rows.press != "none"]
    return set(zip(pressed.press, pressed.budget.fillna(0), strict=True))


def test_a_budget_reaches_decoding_configs(command):
    names = ["rkv", "decoding_keydiff", "cam_streaming_llm"]
    rows = command(f"press={','.join(names)}", "budget=16,32", "limit=1")
    assert sizes(rows) == {(name, budget) for name in names for budget in (16, 32)}
    means = rows[rows.press != "none"].pivot(
        index="press", columns="budget", values="mean_cache_bytes"
    )
    assert means.loc["rkv", 16] < means.loc["rkv", 32]


def test_defaults_stay_without_a_budget(command):
    rows = command("press=rkv,decoding_keydiff", "limit=1")
    assert sizes(rows) == {("rkv", 128), ("decoding_keydiff", 0)}


def test_a_size_that_was_chosen_stays_and_is_reported(command):
    assert sizes(command("press=rkv", "press.budget=128", "budget=16", "limit=1")) == {("rkv", 128)}
    assert "budget=16 does not reach rkv" in command.stderr


def test_a_budget_reaches_objects_with_a_default_size(command, tmp_path):
    presses = {"plain": DecodingPress(KnormPress()), "chosen": RKVPress(20)}
    words = command.arguments("press=plain,chosen", "budget=16", "limit=1")
    words = [word for word in words if not word.startswith("out=")]
    rows = kvcomp.run_sweep(*words, out=tmp_path / "objects", presses=presses)
    assert sizes(rows) == {("plain", 16), ("chosen", 20)}


def test_a_ratio_that_does_not_reach_a_press_is_reported(command):
    command("press=rkv,knorm", "ratio=0.25", "limit=1")
    assert "`ratio` does not reach rkv:" in command.stderr
