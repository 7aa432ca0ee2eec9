"""A sweep's rows against answers reached without it."""

import json
import shutil
import sys

import pytest
import torch

import kvcomp
from kvcomp.evaluation.sweep.model import Model
from presses import AdaKVPress, DecodingPress, FinchPress, KeyDiffPress, KnormPress, SnapKVPress
from tests.evaluation.command import samples
from tests.support.scripted import saved
from tests.support.tiny import tiny_model, tiny_tokenizer

PRESSES = {
    "none": lambda ratio: None,
    "knorm": KnormPress,
    "keydiff": KeyDiffPress,
    "snapkv": SnapKVPress,
    "ada_snapkv": lambda ratio: AdaKVPress(SnapKVPress(ratio)),
}
SIXTEEN = ["press=knorm,keydiff,snapkv,ada_snapkv", "ratio=0.25,0.5,0.75,0.9"]
OPEN, CLOSE = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


def rows(command, *overrides, **options):
    by_id = {sample["id"]: sample for sample in command.samples}
    results = command(*overrides, **options)
    return [(row, by_id[row.sample_id]) for row in results.itertuples()]


def ids(text):
    return torch.tensor([tiny_tokenizer().encode(text, add_special_tokens=False)])


def stock_answer(model, prompt):
    fed = ids(prompt)
    return model.generate(fed, max_new_tokens=5, do_sample=False)[:, fed.shape[1] :]


def text(tokens):
    return tiny_tokenizer().decode(tokens[0], skip_special_tokens=True)


def test_each_cell_equals_the_pipeline_alone(command, pipe):
    first, second, third, _ = command.samples
    command.use([first, second | {"answer_prefix": "So", "max_new_tokens": 3}, third])
    found = rows(command, SIXTEEN[0], "ratio=0.25,0.9")
    assert len(found) == 9 * 3
    for row, sample in found:
        alone = pipe.compress(sample["context"], press=PRESSES[row.press](row.ratio))
        asked = {
            x: sample[x] for x in ("question", "answer_prefix", "max_new_tokens") if x in sample
        }
        assert row.prediction == pipe(alone, **asked)["answer"]
        assert (row.kept_fraction, row.cache_bytes) == (alone.kept_fraction, alone.cache_bytes)
        assert row.score == any(letter in row.prediction.lower() for letter in sample["references"])
    assert len({row.prediction for row, _ in found}) > len(found) / 2
    assert {row.score for row, _ in found} == {0, 1}


def test_16_cells_share_one_load_and_one_prefill_per_context(command, monkeypatch):
    loads, widths, load = [], [], Model._load

    def watched(self):
        loads.append(pipe := load(self))
        mlp = pipe.model.model.layers[0].mlp
        mlp.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[:2]))
        return pipe

    monkeypatch.setattr(Model, "_load", watched)
    command.use(samples(contexts=3, questions=1, length=1000))
    lengths = command(*SIXTEEN)["context_tokens"].unique()
    assert len(loads) == 1
    prefills = [x.numel() for x in widths if x[1] >= 1000]
    assert prefills == [lengths[0] + lengths[1], lengths[2]]  # two fit in one call


def rows_of_each_step(monkeypatch):
    counts, load = [], Model._load

    def watched(self):
        pipe = load(self)
        pipe.model.lm_head.register_forward_pre_hook(
            lambda _, args: counts.append(args[0].shape[:2].numel())
        )
        return pipe

    monkeypatch.setattr(Model, "_load", watched)
    return counts


@pytest.mark.slow
def test_a_cap_limits_the_batch_and_changes_no_row(command, monkeypatch):
    counts = rows_of_each_step(monkeypatch)
    free = command("press=knorm,snapkv", out="free")
    assert max(counts) == 2 * 2 * 3  # contexts, questions and cells
    for cap, most in (("batch_size=5", 5), ("memory_limit_gb=0.00001", 1)):
        counts.clear()
        assert command("press=knorm,snapkv", cap, out=str(most)).equals(free)
        assert max(counts) == most


def test_fidelity_is_measured_for_many_cells_in_a_call(command, monkeypatch):
    counts = rows_of_each_step(monkeypatch)
    assert command(*SIXTEEN, "fidelity=true", "limit=3")["kl_divergence"].notna().all()
    assert len(counts) == 5 + 2  # the answers; the baseline's logits, and then all the others'


def test_a_decoding_press_is_measured_as_the_baseline_is(command):
    command.use(samples(contexts=1, questions=1, length=224, max_new_tokens=12))
    plain, pressed = command("press=rkv", "press.budget=32").itertuples()
    assert (plain.evicts_while_decoding, pressed.evicts_while_decoding) == (False, True)
    assert pressed.kept_fraction == 32 / 230
    assert pressed.cache_bytes / plain.cache_bytes == pytest.approx(32 / 230, abs=0.001)
    assert pressed.mean_cache_bytes < pressed.peak_cache_bytes < 0.35 * plain.peak_cache_bytes
    assert (plain.generated_tokens, plain.stop_reason) == (12, "max_new_tokens")


def test_a_sweep_leaves_the_process_as_it_was(command):
    command.use(samples(generation={"do_sample": True}))
    path, state = list(sys.path), torch.get_rng_state()
    command("press=halving,random")
    assert sys.path == path
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("template", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_query_aware_cells_equal_the_pipeline(command, pipe, template):
    presses = {"finch": FinchPress(0.5), "snapkv": SnapKVPress(0.5), "none": None}
    overrides = ["press=finch,snapkv", "query_aware=true", f"model.use_chat_template={template}"]
    command.use(samples(contexts=1))
    for row, sample in rows(command, *overrides):
        asked = {"question": sample["question"], "use_chat_template": template, "max_new_tokens": 5}
        alone = pipe(sample["context"], press=presses[row.press], query_aware=True, **asked)
        assert row.prediction == alone["answer"]


def test_a_decoding_press_runs_in_the_same_sweep(command, pipe):
    decoding = DecodingPress(KeyDiffPress(), compression_interval=2, target_size=16)
    presses = {"none": None, "knorm": KnormPress(0.5), "decoding_keydiff": decoding}
    options = ["press.compression_interval=2", "press.target_size=16", "limit=2"]
    found = {}
    for row, sample in rows(command, "press=knorm,decoding_keydiff", *options):
        asked = {"question": sample["question"], "press": presses[row.press], "max_new_tokens": 5}
        assert row.prediction == pipe(sample["context"], **asked)["answer"]
        found[row.press] = found.get(row.press, "") + row.prediction
    assert len(set(found.values())) == 3


def test_chunked_prefill_is_a_setting_of_its_own(command, pipe):
    found = {}
    for row, sample in rows(command, "press=keydiff", "prefill_chunk_size=null,16", "limit=2"):
        size, press = row.config["prefill_chunk_size"], PRESSES[row.press](row.ratio)
        asked = {"question": sample["question"], "press": press, "max_new_tokens": 5}
        assert row.prediction == pipe(sample["context"], prefill_chunk_size=size, **asked)["answer"]
        found.setdefault((row.press, row.setting), []).append(row.prediction)
    assert found["keydiff", "prefill_chunk_size=16"] != found["keydiff", "prefill_chunk_size=null"]


def test_a_query_aware_press_compresses_the_question_too(command, pipe):
    for row, sample in rows(command, "press=snapkv", "query_aware=true"):
        joined = sample["context"] + sample["question"]
        press = PRESSES[row.press](row.ratio)
        assert row.prediction == pipe(joined, press=press, max_new_tokens=5)["answer"]
        assert row.context_tokens == ids(OPEN + joined).shape[1]


def test_a_query_aware_question_keeps_a_last_character_that_joins_what_follows(command, compressed):
    """A base model's question is followed by a line break, and many have one token for "?\\n"."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["?\n"])
    tokenizer.chat_template = None
    model = tiny_model(vocab_size=len(tokenizer))
    [first] = samples(1, 1, context="Ann ran. ", question="Who?")
    command.use([first, first | {"id": "later", "history": [["Who?", "Ann"]]}])
    command.model = saved("base", model, tokenizer)
    results = command("press=none", "query_aware=true")
    assert "".join(tokenizer.decode(x.tokens.ids) for x, _ in compressed) == "Ann ran. Who?\nAnn\n"
    fed = torch.tensor([tokenizer.encode("Ann ran. Who?\n")])
    answer = model.generate(fed, max_new_tokens=5, do_sample=False)[0, fed.shape[1] :]
    assert results["prediction"][0] == tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize("query_aware", [False, True])
def test_later_turns_see_the_reference_history(command, model, query_aware):
    first = command.samples[0]
    histories = [[], [["Q0", "A0"]], [["Q0", "A0"], ["Q1", "A1"]], [["Q0", "other"]]]
    command.use(
        [
            first | {"id": str(i), "question": f"Q{len(x)}", "history": x}
            for i, x in enumerate(histories)
        ]
    )
    for row, sample in rows(command, "press=none", f"query_aware={query_aware}"):
        turns = "".join(f"{q}{CLOSE}{a}<|im_end|>\n{OPEN}" for q, a in sample["history"])
        prompt = OPEN + sample["context"] + turns + sample["question"] + CLOSE
        assert row.prediction == text(stock_answer(model, prompt))


def test_a_model_that_samples_by_default_is_evaluated_greedily(command, model):
    folder = shutil.copytree(command.model, command.folder / "sampler")
    config = json.loads((folder / "generation_config.json").read_text())
    config |= {"do_sample": True, "temperature": 50.0, "num_beams": 3}
    (folder / "generation_config.json").write_text(json.dumps(config))
    for row, sample in rows(command, "press=none", f"model.name={folder}"):
        prompt = OPEN + sample["context"] + sample["question"] + CLOSE
        assert row.prediction == text(stock_answer(model, prompt))


def test_sampling_follows_the_seed_and_not_the_company(command):
    command.use(samples(contexts=1, generation={"do_sample": True, "temperature": 5.0}))
    together = command("press=knorm,keydiff", "seed=0,1").query("press == 'knorm'")
    alone = command("press=knorm", "limit=1", out="alone").query("press == 'knorm'")
    same = together.query("seed == 0 and sample_id == '0-0'")
    assert alone["prediction"].tolist() == same["prediction"].tolist()
    assert together["prediction"].nunique() == 4


def test_model_kwargs_reach_the_config(command):
    results = command("press=none", "+model.kwargs.num_hidden_layers=1", "limit=1")
    whole = command("press=none", "limit=1", out="whole")
    assert 3 * results["cache_bytes"][0] == whole["cache_bytes"][0]


@torch.no_grad()
def test_text_without_labels_gets_fidelity(command):
    """The stock model, with the odd positions of the context masked, is the reference."""
    command.summarizes = True
    command.use(samples(references=[]))
    model = tiny_model(attention="eager")
    for row, sample in rows(command, "press=halving"):
        prompt = OPEN + sample["context"] + sample["question"] + CLOSE
        answer = stock_answer(model, prompt)
        fed, context = torch.cat([ids(prompt), answer[:, :-1]], 1), row.context_tokens
        hidden = torch.ones(fed.shape[1], fed.shape[1], dtype=torch.bool).triu(1)
        hidden[context:, 1:context:2] = row.press == "halving"
        mask = torch.zeros(hidden.shape).masked_fill(hidden, -1e30)[None, None]
        full, masked = (
            model(fed, attention_mask=x).logits[0, -answer.shape[1] :] for x in (None, mask)
        )
        p, q = (torch.distributions.Categorical(logits=x) for x in (full, masked))
        expected = torch.distributions.kl_divergence(p, q).mean().item()
        assert row.kl_divergence == pytest.approx(expected, abs=1e-4)
        assert row.top1_agreement == pytest.approx((masked.argmax(-1) == answer[0]).float().mean())
        assert (expected > 0.05) == (row.press == "halving")
    assert "top-1" in command.stdout
    assert kvcomp.summarize(command.results()).empty


@pytest.mark.gpu
def test_a_gpu_is_chosen_with_a_half_precision_dtype(command):
    results = command("press=ada_snapkv")
    assert results["config"][0]["model"]["dtype"] in ("bfloat16", "float16")
    assert command.records("job")[0]["peak_memory_bytes"] > 0
