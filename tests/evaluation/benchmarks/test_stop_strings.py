from dataclasses import replace
from importlib.resources import files

import hydra
import pytest
from omegaconf import OmegaConf

from kvcomp.evaluation.benchmarks.built_in import Questions
from kvcomp.evaluation.benchmarks.file import File
from kvcomp.evaluation.benchmarks.longbench import LongBench
from kvcomp.evaluation.benchmarks.maths import Aime25
from kvcomp.evaluation.benchmarks.needle import Needle

ROW = {"context": "c", "question": "q", "input": "q", "problem": "p", "answer": "1"}


def test_every_config_takes_stop_strings():
    for path in (files("kvcomp.configs") / "benchmark").iterdir():
        config = OmegaConf.create(path.read_text())
        if "_target_" in config and path.name != "perplexity.yaml":  # which writes no answer
            assert config.stop_strings is None
            assert issubclass(hydra.utils.get_class(config._target_), Questions)


@pytest.mark.parametrize(
    ("benchmark", "options", "own"),
    [
        (File, {}, set()),
        (Aime25, {"temperature": 0.6}, {"do_sample", "temperature", "top_p"}),
        (LongBench, {"tasks": "samsum"}, {"eos_token_id", "min_new_tokens"}),
    ],
)
def test_stop_strings_join_a_samples_own_settings(jsonl, tokenizer, benchmark, options, own):
    pytest.importorskip("rouge")
    labels = {"answers": ["1"]} if benchmark is LongBench else {}
    options = {"path": jsonl("a.jsonl", [ROW | labels]), **options}
    [plain] = benchmark(**options).samples(tokenizer)
    assert set(plain.generation) == own
    assert benchmark(**options, stop_strings=[]).samples(tokenizer) == [plain]
    [stopped] = benchmark(**options, stop_strings="Q:").samples(tokenizer)
    assert stopped == replace(plain, generation={**plain.generation, "stop_strings": ["Q:"]})


def test_a_line_break_can_be_typed(tokenizer):
    needle = Needle(stop_strings=[r"\n\n", "\n", r"\\text", r"\boxed"])
    [sample] = needle.samples(tokenizer, limit=1)
    assert sample.generation == {"stop_strings": ["\n\n", "\n", r"\text", r"\boxed"]}


@pytest.mark.parametrize("value", ["", ["a", ""], [1.0], [["a"]], {"Question": None}, True])
def test_a_stop_string_must_be_text(value):
    with pytest.raises(ValueError, match=r"benchmark\.stop_strings must be texts"):
        Needle(stop_strings=value)
