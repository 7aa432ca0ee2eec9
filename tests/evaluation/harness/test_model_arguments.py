"""Naming a press, what is refused, the response cache and the command."""

import json
import shutil
import sys
from dataclasses import dataclass
from functools import partialmethod
from importlib.metadata import entry_points

import pytest
import transformers
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from kvcomp import UnsupportedError
from kvcomp.evaluation.harness import cli
from kvcomp.evaluation.harness.model import KVCompLM
from presses import AdaKVPress, KnormPress, PerLayerCompressionPress, SnapKVPress
from tests.evaluation.harness.asking import ask, ours, responses, scores, stock
from tests.evaluation.harness.texts import PROMPT, STORY
from tests.support.engine import shapes_fed
from tests.support.tiny import tiny_model

PAIR = PROMPT, "A"


@pytest.mark.parametrize(
    "arguments, press",
    [
        ({"press": "knorm"}, KnormPress(0.5)),
        (
            {"press": "ada_snapkv", "budget": 20, "press.press.window_size": 8},
            AdaKVPress(SnapKVPress(budget=20, window_size=8)),
        ),
        (
            {"press": "per_layer_knorm", "press.compression_ratios": [0.1, 0.5, 0.9]},
            PerLayerCompressionPress(KnormPress(), [0.1, 0.5, 0.9]),
        ),
    ],
)
def test_a_config_gives_the_scores_of_its_press(model, arguments, press):
    expected = scores(ours(model, press=press), PAIR)
    assert scores(ours(model, **arguments), PAIR) == expected != scores(ours(model), PAIR)


def test_a_users_own_config_folder_or_file(model, tmp_path):
    (tmp_path / "press").mkdir()
    (tmp_path / "own_harness_press.py").write_text("from presses import KnormPress as Own\n")
    config = "_target_: own_harness_press.Own\ncompression_ratio: ${ratio}\n"
    for file in ("press/own.yaml", "own.yaml"):
        (tmp_path / file).write_text(config)
    expected = scores(ours(model, press=KnormPress(0.8)), PAIR)
    for named in ({"press": "own", "config_dir": tmp_path}, {"press": tmp_path / "own.yaml"}):
        lm = ours(model, ratio=0.8, **named)
        del sys.modules["own_harness_press"]
        assert scores(lm, PAIR) == expected
        assert lm.get_model_info()["kvcomp"]["press"] == "own"


def test_an_option_that_the_config_leaves_out_can_be_added(model, tmp_path):
    (file := tmp_path / "bare.yaml").write_text("_target_: presses.KnormPress\n")
    lm = ours(model, press=file, **{"+press.compression_ratio": 0.8})
    assert scores(lm, PAIR) == scores(ours(model, press=KnormPress(0.8)), PAIR)


@pytest.fixture
def without_weights(model_folder, tmp_path):
    """Loading this model would fail with another message."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return str(shutil.copytree(model_folder, tmp_path / "model", ignore=ignore))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"press": "snapvk"}, "no press 'snapvk'. Did you mean 'snapkv'"),
        ({"press": ""}, "no press ''"),
        ({"press": "knorm,snapkv"}, "a run has one press"),
        ({"press": "missing.yaml"}, "press names a YAML file"),
        ({"press": KnormPress}, "press must be"),
        ({"press": "snapkv", "press.window": 4}, "no option 'press.window'"),
        ({"press": "knorm", "ratio": 1.5}, "ratio is the share"),
        ({"press": "knorm", "ratio": 0.5, "budget": 4}, "ratio or budget"),
        ({"press": "kivi", "ratio": 0.5}, "ratio=0.5 would have no effect, as kivi"),
        ({"budget": 8}, "budget=8 would have no effect, as no press"),
        ({"press": KnormPress(), "ratio": 0.5}, "ratio is for a press that is named"),
        ({"bits": 3}, "bits must"),
        ({"config_dir": "missing"}, "config_dir must be a folder"),
        ({"press": "finch"}, "FinchPress needs .* question_pattern"),
        ({"press": "kvzip", "prefill_chunk_size": 8}, "KVzipPress .* prefill_chunk_size"),
        ({"rolling_chunk_size": 0}, "rolling_chunk_size must"),
        ({"question_pattern": "("}, "question_pattern.* no regular expression"),
        ({"question_pattern": "Q:|"}, "question_pattern.* matches empty text"),
        ({"question_pattern": 1.0}, "question_pattern must be text"),
        ({"batch_size": "many"}, "batch_size must"),
        ({"cuda_graphs": "no"}, "cuda_graphs must"),
        ({"byte_fraction": 0.1}, "byte_fraction is not supported"),
        ({"press": "knorm", "compression_ratio": 0.5}, "compression_ratio .* Give ratio"),
        ({"query_aware": False}, "query_aware is not supported"),
        ({"backend": "seq2seq"}, "backend=seq2seq"),
        ({"tp_plan": "auto"}, "tp_plan"),
        ({"mixed_precision_dtype": "bfloat16"}, "mixed_precision_dtype"),
        ({"softmax_dtype": "float16"}, "softmax_dtype"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_loads(without_weights, arguments, message):
    with pytest.raises((ValueError, UnsupportedError), match=message):
        KVCompLM(without_weights, device="cpu", **arguments)


def test_other_models_and_launchers_are_refused_before_loading(without_weights, monkeypatch):
    transformers.T5Config().save_pretrained(without_weights)
    with pytest.raises(UnsupportedError, match=r"pretrained model \(t5\) has an encoder"):
        KVCompLM(without_weights, device="cpu")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UnsupportedError, match="one of 2 processes"):
        KVCompLM(without_weights, device="cpu")


def test_prefix_tuning_is_refused(model, without_weights, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    config.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="PrefixTuningConfig"):
        KVCompLM(without_weights, peft=str(tmp_path), device="cpu")
    with pytest.raises(UnsupportedError, match="PrefixTuningConfig"):
        ours(peft.get_peft_model(model, config))


def test_an_adapters_folder_is_given_as_peft(tmp_path):
    peft = pytest.importorskip("peft")
    peft.LoraConfig(base_model_name_or_path="the/base").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Give pretrained=the/base,peft="):
        KVCompLM(tmp_path, device="cpu")


def test_a_mistyped_or_missing_argument_is_named(model_folder):
    with pytest.raises(ValueError, match=r"^pres is no argument .* Did you mean 'press'"):
        KVCompLM(model_folder, pres="knorm", device="cpu")
    with pytest.raises(ValueError, match="pretrained is missing"):
        KVCompLM(press="knorm")


def test_a_loaded_model_drops_no_argument(model):
    with pytest.raises(ValueError, match=r"ration is no argument .* Did you mean 'ratio'"):
        ours(model, ration=0.5)
    with pytest.raises(ValueError, match="max_length=9000"):
        ours(model, max_length=9000)


@pytest.mark.parametrize(
    "arguments, kind, request_, message",
    [
        ({"press": "kvzip"}, "loglikelihood_rolling", (STORY,), "KVzipPress .* perplexity"),
        ({"question_pattern": "Q:"}, "loglikelihood", PAIR, "'Q:' is not found"),
        ({"max_length": 8}, "loglikelihood", (PROMPT, STORY), "max_length=8"),
        ({}, "loglikelihood", (PROMPT, ""), "has 0"),
        ({"max_length": 8}, "generate_until", (PROMPT, {}), "max_gen_toks"),
        ({}, "generate_until", (PROMPT, {"max_length": 5}), "max_length=5"),
        ({}, "generate_until", (PROMPT, {"num_beams": 2}), "beam search"),
        ({}, "generate_until", (PROMPT, {"num_return_sequences": 2}), "num_return_sequences"),
        ({}, "generate_until", (PROMPT, {"tempreature": 2}), "tempreature"),
        ({}, "generate_until", ("A", {}), "too short"),
    ],
)
def test_bad_requests_are_refused_before_any_runs(model, arguments, kind, request_, message):
    lm, fed = ours(model, **arguments), shapes_fed(model)
    with pytest.raises((ValueError, UnsupportedError), match=message):
        ask(lm, kind, request_)
    assert not fed


@pytest.mark.parametrize("task", ["letters", "writing"])
def test_a_refusal_names_the_document(evaluate, model, task):
    with pytest.raises(ValueError, match=f"^Task {task}, doc_id 1: question_pattern='Which'"):
        evaluate(ours(model, question_pattern="Which"), [task])


@dataclass
class NeedsLongContexts(KnormPress):
    shortest: int = 0

    def compress(self, layer):
        if layer.keys.shape[1] < self.shortest:
            raise ValueError("This context is too short.")
        return super().compress(layer)


@pytest.mark.parametrize("task", ["letters", "text", "writing"])
def test_a_press_that_fails_names_the_document_of_the_batch(evaluate, model, fallbacks, task):
    """The stories of documents 2 and 3 are the shorter ones."""
    press = NeedsLongContexts(0.01, shortest=len(STORY) - 1)
    lm = ours(model, press=press, question_pattern="\nQ", rolling_chunk_size=len(STORY) - 1)
    with pytest.raises(ValueError, match=f"^Task {task}, doc_id 2: .* is too short") as raised:
        evaluate(lm, [task])
    assert "in compress" in str(raised.value.__cause__)
    assert "split in two" in fallbacks[0]


def test_the_longest_and_the_shortest_context_are_tried_first(model):
    lm, fed = ours(model, press=NeedsLongContexts(0.5, shortest=5), batch_size=1), shapes_fed(model)
    with pytest.raises(ValueError, match=r"^Request 1: "):
        scores(lm, *(("x" * length, "A") for length in (10, 4, 30, 20)))
    assert fed == [(1, 29), (1, 1), (1, 3)]


@pytest.mark.slow
def test_the_response_cache_serves_only_the_same_settings(evaluate, model, tmp_path):
    def run(lm):
        results = evaluate(lm, ["letters"], limit=1, use_cache=str(tmp_path / "responses"))
        return responses(results, "letters")

    def builders():
        yield ours(model, press="knorm", ratio=0.5)
        yield stock(model)
        yield ours(model, press="knorm", ratio=0.5, question_pattern="\nQ")
        yield ours(model, press="knorm", ratio=0.5, bits=4)
        yield ours(model, press="knorm", ratio=0.5, max_length=40)
        yield ours(model, press=AdaKVPress(KnormPress(0.7)))
        yield ours(model, press=AdaKVPress(KnormPress(0.8)))
        yield ours(tiny_model(seed=1), press="knorm", ratio=0.5)

    first = list(map(run, builders()))
    assert len(set(map(repr, first))) == len(first)
    again, fed = list(builders()), shapes_fed(model)
    assert list(map(run, again)) == first and not fed


@pytest.mark.parametrize(
    "task", ["letters", *(pytest.param(x, marks=pytest.mark.slow) for x in ("text", "writing"))]
)
def test_an_interrupted_run_goes_on_from_the_response_cache(evaluate, model, tmp_path, task):
    def run(**options):
        fed.clear()
        lm = ours(model, press=KnormPress(0.5), batch_size=1, rolling_chunk_size=32)
        return responses(evaluate(lm, [task], **options), task), len(fed)

    def interrupt(*_):
        if len(fed) == calls:
            raise KeyboardInterrupt

    fed, cache = shapes_fed(model), str(tmp_path / "responses")
    expected, calls = run()
    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(use_cache=cache)
    resumed, later_calls = run(use_cache=cache)
    assert resumed == expected and later_calls < calls


@pytest.fixture
def run_command(task_folder, model_folder, monkeypatch):
    """Without the harness's own tasks, which take seconds to list."""
    own_only = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", own_only)
    monkeypatch.setattr("lm_eval.__main__.setup_logging", lambda: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # the harness sets it

    def run(model_args, *flags):
        words = ["--model", "kvcomp", "--model_args", f"pretrained={model_folder},{model_args}"]
        return cli.main([*words, "--include_path", str(task_folder), "--device", "cpu", *flags])

    return run


def test_the_command_writes_the_scores_of_its_press(run_command, evaluate, model, tmp_path):
    arguments = r"press=snapkv,ratio=0.5,press.window_size=4,question_pattern=\nQuestion:"
    flags = ["--tasks", "text,words", "--batch_size", "auto", "--output_path", str(tmp_path)]
    assert run_command(f"{arguments},rolling_chunk_size=16", *flags) == 0
    [file] = tmp_path.rglob("results*.json")
    written = json.loads(file.read_text())
    press = SnapKVPress(0.5, window_size=4)
    lm = ours(model, press=press, question_pattern="\nQuestion:", rolling_chunk_size=16)
    expected = evaluate(lm, ["text", "words"])
    for task, metric in (("text", "bits_per_byte,none"), ("words", "acc,none")):
        assert written["results"][task][metric] == pytest.approx(expected["results"][task][metric])
    assert written["config"]["kvcomp"]["measured"] == expected["config"]["kvcomp"]["measured"]
    assert written["config"]["kvcomp"]["query_aware"] is False
    assert get_model("hf") is HFLM


def test_the_command_explains_bad_input(run_command, capsys):
    assert run_command("press=snapvk", "--tasks", "words") == 2
    assert "kvcomp-lm-eval: There is no press 'snapvk'" in capsys.readouterr().err


def test_the_command_says_how_to_install_the_harness(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert cli.main(["--help"]) == 2
    assert "pip install '.[lm-eval]'" in capsys.readouterr().err


def test_the_entry_point_names_the_model():
    assert entry_points(group="lm_eval.models")["kvcomp"].load() is KVCompLM
