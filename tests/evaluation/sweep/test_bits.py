"""The bit width as an axis."""

import pytest
import transformers

import kvcomp
from kvcomp.evaluation.results.plots import lines as overview
from kvcomp.evaluation.results.summary import summary
from kvcomp.evaluation.sweep.model import Model
from kvcomp.integrations.pipeline.pipeline import TASK
from presses import KeyDiffPress


def test_bit_widths_share_a_prefill_and_give_what_the_pipeline_gives(command, compressed):
    command.summarizes = True
    results = command("press=none,keydiff", "bits=null,8,4", "limit=1", "fidelity=true")
    assert [len(presses) for _, presses in compressed] == [6]
    assert list(zip(results["press"], results["bits"].fillna(0), strict=True)) == [
        ("none", 0),
        *(("keydiff", bits) for bits in (0, 8, 4)),
        *(("quantized", bits) for bits in (8, 4)),
    ]
    pipe, sample = transformers.pipeline(TASK, model=str(command.model)), command.samples[0]
    for row in results.fillna({"bits": 0}).itertuples():
        press = KeyDiffPress(0.5) if row.press == "keydiff" else None
        alone = pipe.compress(sample["context"], press=press, bits=int(row.bits) or None)
        answer = pipe(alone, question=sample["question"], max_new_tokens=5)["answer"]
        assert (row.cache_bytes, row.prediction) == (alone.cache_bytes, answer)
        assert (row.kl_divergence > 0) == (row.press != "none")
    assert kvcomp.compare(results)["press_against"].tolist() == ["none"] * 5
    assert len(kvcomp.compare(results, against="quantized")) == 2 * 5

    shares = results["cache_bytes"] / results["cache_bytes"][0]
    lines = [x.split() for x in command.stdout.splitlines() if "keydiff" in x or "quantized" in x]
    assert [x[-1] for x in lines] == [f"{100 * x:.1f}" for x in sorted(shares[1:], reverse=True)]
    drawn = {
        x.get_label(): x.get_xdata()
        for x in overview.overview_figure(summary(results)).axes[0].lines
    }
    assert drawn["keydiff bits=4"] == pytest.approx([1 - shares[3]])


def test_the_baseline_runs_unquantized_and_a_width_can_be_added(command, compressed):
    assert command("bits=8", "limit=1")["bits"].fillna(0).tolist() == [0, 8]
    assert command("bits=8,4", "limit=1")["bits"].fillna(0).tolist() == [0, 8, 4]
    assert [len(presses) for _, presses in compressed] == [2, 1]


@pytest.mark.parametrize(
    ("override", "message"),
    [("bits=8,16", "bits must be 8, 4, or null"), ("cost=2", "cost must")],
)
def test_bad_input_is_refused_before_the_model_is_read(command, monkeypatch, override, message):
    monkeypatch.setattr(Model, "__init__", lambda *_: pytest.fail("the model was read"))
    assert command.run(override) == 2
    assert message in command.stderr
