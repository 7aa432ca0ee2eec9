"""A sweep stores what its tables must say of a press."""

from dataclasses import dataclass

import pandas as pd
import pytest
import torch

import kvcomp
import presses
from kvcomp.evaluation.results.comparison import with_compared_sizes
from tests.support.tiny import tiny_model, tiny_tokenizer


@dataclass
class Simplified(presses.KnormPress):
    @property
    def differs_from_paper(self):
        return "no head budgets"


def test_a_sweep_stores_its_presses_remarks(command, capsys):
    """The two contexts have about 100 tokens, and the second has 7 more than the first."""
    length = command("press=none", out="plain")["context_tokens"].min()
    own = {
        "inner": presses.ComposedPress([Simplified(0.5)]),
        "roomy": presses.KnormPress(budget=int(length)),
        "never_due": presses.DecodingPress(presses.KnormPress(), 500, 50),
        "due": presses.DecodingPress(presses.KnormPress(), 1, 50),
    }
    words = [x for x in command.arguments(f"press={','.join(own)}") if not x.startswith("out=")]
    command.summarizes = True
    results = kvcomp.run_sweep(*words, presses=own, out=command.folder / "out")
    assert dict(kvcomp.summarize(results)[["press", "remarks"]].to_numpy()) == {
        "none": "",
        "inner": "no head budgets",
        "roomy": "changed nothing on 2 of 4 questions",
        "never_due": "changed nothing",
        "due": "",
    }
    assert "inner (no head budgets)" in capsys.readouterr().out


def test_a_cell_in_fewer_bits_says_that_its_press_was_idle(command):
    results = command("press=knorm,none", "budget=500", "bits=4")
    assert dict(results[["press", "no_effect"]].to_numpy()) == {
        "none": "",
        "quantized": "",
        "knorm": "did nothing beyond bits",
    }


@pytest.mark.slow
def test_a_cell_that_rounds_long_answers_is_measured_at_its_peak(tmp_path):
    model = tiny_model(head_dim=32, num_hidden_layers=1)
    letter = torch.tensor([70])  # which it then writes for ever
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, letter, 99))
    data = pd.DataFrame({"context": ["Add up."], "question": "Go.", "answer": "3"})
    results = kvcomp.run_sweep(
        "press=kivi,knorm", "benchmark.max_new_tokens=420",
        model=model, tokenizer=tiny_tokenizer(), data=data, out=tmp_path,
    )  # fmt: skip
    sizes = with_compared_sizes(results).set_index("press")
    assert dict(sizes["at_peak"]) == {"none": False, "kivi": True, "knorm": False}
    assert sizes.loc["kivi", "cache_bytes"] == sizes.loc["none", "cache_bytes"]
    assert sizes.loc["kivi", "cache_fraction"] < 0.8
