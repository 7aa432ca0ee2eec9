"""The axis `byte_fraction`, against the bytes of saved contexts and of stock caches."""

import re
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file

import kvcomp
import presses
from kvcomp.cache import segment
from kvcomp.engine.scheduler import Scheduler
from kvcomp.evaluation.sweep import byte_fraction as byte_model
from kvcomp.evaluation.sweep import cost
from kvcomp.evaluation.sweep.model import Model
from tests.evaluation.command import samples
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline, tiny_tokenizer

AT_BUDGET = {
    "kvzip": lambda budget: presses.KVzipPress(budget=budget),
    "keydiff": lambda budget: presses.KeyDiffPress(budget=budget),
    "ada_keydiff": lambda budget: presses.AdaKVPress(presses.KeyDiffPress(budget=budget)),
    "attention_matching": lambda budget: presses.AttentionMatchingPress(budget=budget),
    "snapkv_then_think": lambda budget: presses.ComposedPress(
        [presses.SnapKVPress(budget=budget), presses.ThinKPress(0.5)]
    ),
}
CALLS = []
SLOW = pytest.mark.slow


@dataclass
class CountingPress(kvcomp.ScorerPress):
    """Notes when it loads its weights, and when it scores."""

    _weights: torch.Tensor | None = field(default=None, init=False)

    def prepare(self, model):
        if self._weights is None:
            CALLS.append("load")
            self._weights = torch.ones(16)

    def score(self, layer):
        CALLS.append(layer.seen)
        return layer.keys @ self._weights


@dataclass
class CountingSelfSizedPress(kvcomp.Press):
    byte_fraction: float | None = 1 / 32

    @kvcomp.shared
    def ranks(self, layer):
        CALLS.append(layer.seen)
        return layer.rank(layer.positions)

    def compress(self, layer):
        return layer.keep_top(self.ranks(layer), int(0.9 * self.byte_fraction * layer.length))


class ClingingPress(presses.KeyDiffPress):
    """Also keeps the letter z, which the probe's text lacks."""

    def compress(self, layer):
        z = layer.token_ids == tiny_tokenizer().convert_tokens_to_ids("z")
        return layer.keep(layer.top(self.rank(layer), self.quota(layer)) | z)


@dataclass
class StudyingPress(kvcomp.SizedPress):
    """Notes each context on which it gets past its costly call."""

    call: str = "training"
    own_bits: int | None = None
    edits = True

    def compress(self, layer):
        return layer

    def finish(self, context):
        if self.call == "generate":
            context.generate([context.encode("a")], 1)
        elif self.call == "logits":
            context.logits([context.encode("a")])
        else:
            with context.training():
                pass
        CALLS.append(len(context.token_ids))
        for index, layer in context.layers.items():
            layer = layer.keep_top(layer.rank(-layer.positions), self.quota(layer))
            layer = layer if self.gives_no_bias else layer.edit(bias=layer.bias + 1)
            codec = self.own_bits and kvcomp.RotatedCodec(self.own_bits)
            context.layers[index] = layer.encode(codec, codec)


class UnbiasedPress(StudyingPress):
    gives_no_bias = True


def use_contexts(command, *texts, **fields):
    rows = samples(len(texts), 1, max_new_tokens=2, **fields)
    command.use([row | {"context": text} for row, text in zip(rows, texts, strict=True)])


def text_of(length):
    return samples(1, 1, length)[0]["context"]


def saved_model(folder, family):
    model = tiny_model(family, "sdpa")
    model.save_pretrained(folder / family)
    tiny_tokenizer().save_pretrained(folder / family)
    return model


def sweep(command, *overrides, **presses):
    arguments = [x for x in command.arguments(*overrides) if not x.startswith("out=")]
    return kvcomp.run_sweep(*arguments, out=command.folder / "out", presses=presses)


def stock_bytes(model, tokens):
    """Of the keys and values that transformers' own cache holds."""
    with torch.no_grad():
        layers = model(random_ids(1, tokens), use_cache=True).past_key_values.layers
    return sum(x.keys.nbytes + x.values.nbytes for x in layers if hasattr(x, "keys"))


def saved_bytes(context, path):
    """In memory, a segment has an int32 offset for each head and one more, not `lengths`."""
    context.save(path)
    kept = {name: x for name, x in load_file(path).items() if name.startswith("kept.")}
    return sum(
        4 * len(x) + 4 if name.endswith(".lengths") else x.nbytes for name, x in kept.items()
    )


@pytest.mark.parametrize(
    ("family", "names", "lengths"),
    [
        ("llama", "attention_matching,snapkv_then_think", (70,)),
        # Within the window, and beyond it.
        pytest.param("gemma3_text", "kvzip,ada_keydiff", (4, 170), marks=pytest.mark.slow),
        ("qwen3_5_text", "keydiff", (90,)),  # whose recurrent states do not count
    ],
)
@pytest.mark.slow
def test_a_float32_run_keeps_the_most_that_fits_in_a_bfloat16_run(command, family, names, lengths):
    model = saved_model(command.folder, family)
    use_contexts(command, *map(text_of, lengths))
    results = command(f"model.name={family}", f"press={names}", "byte_fraction=1/4", "bits=null,4")
    pipe, rows = tiny_pipeline(model.bfloat16()), results[results["press"] != "none"]
    assert len(rows) == 2 * len(lengths) * len(names.split(","))
    assert set(rows["byte_fraction"]) == {0.25} and rows[["ratio", "budget"]].isna().all(axis=None)
    texts = {sample["id"]: sample["context"] for sample in command.samples}
    whole = {tokens: stock_bytes(model, tokens) for tokens in set(rows["context_tokens"])}
    for row in rows.fillna({"bits": 0}).itertuples():
        shares = []
        for budget in (int(row.found_budget), int(row.found_budget) + 1):
            how = {"press": AT_BUDGET[row.press](budget), "bits": int(row.bits) or None}
            stored = saved_bytes(pipe.compress(texts[row.sample_id], **how), command.folder / "x")
            shares.append(stored / whole[row.context_tokens])
        assert row.measured_byte_fraction == shares[0] <= 0.25 < shares[1]


def test_a_long_context_in_chunks_pays_for_its_wider_positions(command, monkeypatch):
    """Here they widen beyond 400 tokens, and not beyond 32,768."""
    for module in (segment, byte_model):
        monkeypatch.setattr(
            module, "position_type", lambda x: torch.int32 if x > 400 else torch.int16
        )
    use_contexts(command, text_of(500))
    row = command("press=streaming_llm", "byte_fraction=1/2", "prefill_chunk_size=200").iloc[1]
    heads = 3 * 2
    assert 0 <= row["context_tokens"] * heads * 64 / 2 - row["cache_bytes"] < heads * (64 + 4)


def test_cells_share_prefills_and_scores_and_the_baseline_stays_exact(command, compressed, pipe):
    CALLS.clear()
    use_contexts(command, text_of(60), text_of(97))
    axes = "press=counting,own", "byte_fraction=1/4,0.125", "bits=null,8", "fidelity=true"
    results = sweep(command, *axes, counting=CountingPress(), own=CountingSelfSizedPress())
    assert [len(own) for _, own in compressed] == [2 * 2, 7, 7], "one probe, and each context once"
    assert CALLS.count("load") <= 4, "only the probe's presses load"
    for tokens in results["context_tokens"].unique():
        assert CALLS.count(tokens) == 2 * 3, "once for each press and layer"
    baseline = results[results["press"] == "none"]
    exact = [pipe.compress(sample["context"]).cache_bytes for sample in command.samples]
    assert baseline["cache_bytes"].tolist() == exact and (baseline["kl_divergence"] == 0).all()
    assert set(results["byte_fraction"].dropna()) == {1 / 4, 1 / 8}


def test_a_conversation_is_sized_before_its_turns_and_timed_as_it_was_sized(command, monkeypatch):
    use_contexts(command, text_of(90))
    first = command.samples[0]
    command.use([first, first | {"id": "later", "history": [(first["question"], "Yes.")]}])
    axes = "press=keydiff", "byte_fraction=1/8", "query_aware=true"
    timed, review = [], Scheduler._accept
    monkeypatch.setattr(cost, "peak_tensor_bytes", lambda run: 0)
    monkeypatch.setattr(
        Scheduler,
        "_accept",
        lambda self, plan, context: (
            timed.append(context.cache_bytes) or review(self, plan, context)
        ),
    )
    results = command(*axes, "cost=true")
    opening, later = results.query("press == 'keydiff'").itertuples()
    assert (
        opening.cache_bytes / (opening.context_tokens * 3 * 2 * 64) == later.measured_byte_fraction
    )
    assert 1 / 8 - 1.1 / opening.context_tokens < later.measured_byte_fraction <= 1 / 8
    turn = later.context_tokens - opening.context_tokens
    offsets = 3 * (2 + 1) * 4  # of the heads, in the turn's own segment of each layer
    assert later.cache_bytes - opening.cache_bytes == turn * 3 * 2 * (64 + 2) + offsets > offsets
    assert results["first_token_seconds"].notna().sum() == 2 and timed[-1] == opening.cache_bytes


def test_a_context_that_comes_out_too_large_is_compressed_again_or_fails(command, fallbacks):
    use_contexts(command, "abc " * 25 + "z" * 6, "abc " * 15 + "z" * 40)
    with pytest.raises(Exception, match="keeps more even at its smallest size") as caught:
        sweep(command, "press=clinging", "byte_fraction=1/4", clinging=ClingingPress())
    [share] = command.results().query("press == 'clinging'")["measured_byte_fraction"]
    assert 0.2 < share <= 0.25 and "compressed again" in fallbacks[0]
    smallest = float(re.search(r"works there is ([\d.]+\d)", str(caught.value))[1])
    assert 40 / 106 < smallest < 43 / 106


@pytest.mark.parametrize(
    ("press", "words", "runs", "entry_bytes"),
    [
        (StudyingPress(), ["key_codec=rotated3", "value_codec=rotated2"], 1, 7 + 5 + 2 + 2),
        pytest.param(
            UnbiasedPress(call="logits"), ["key_codec=rotated2"], 1, 5 + 32 + 2, marks=SLOW
        ),
        # Codecs that the sweep cannot know of take a second run, which errs on the small side.
        pytest.param(StudyingPress(call="generate", own_bits=8), [], 2, 2 * 38, marks=SLOW),
    ],
)
def test_a_costly_press_runs_only_on_real_contexts(
    command, fallbacks, press, words, runs, entry_bytes
):
    CALLS.clear()
    use_contexts(command, text_of(150))
    row = sweep(command, "press=own", "byte_fraction=1/6", *words, own=press).iloc[1]
    assert [row["context_tokens"]] * runs == CALLS and len(fallbacks) == runs - 1
    unused_in_a_head = (1 / 6 - row["measured_byte_fraction"]) * row["context_tokens"] * 64
    assert 0 <= unused_in_a_head < entry_bytes


@SLOW
def test_a_fit_with_bits_of_its_own_fills_its_share_in_one_run(command, fallbacks):
    use_contexts(command, text_of(150))
    press = presses.FitPress(presses.KnormPress(), key_bits=3, value_bits=2)
    row = sweep(command, "press=own", "byte_fraction=1/6", own=press).iloc[1]
    unused_in_a_head = (1 / 6 - row["measured_byte_fraction"]) * row["context_tokens"] * 64
    assert 0 <= unused_in_a_head < 7 + 5 + 2 + 2 and not fallbacks


def test_a_target_below_one_entry_names_the_smallest_that_works(command):
    assert command.run("byte_fraction=1/1000", "limit=1") == 1
    smallest = float(re.search(r"works there is ([\d.]+\d)", command.stderr)[1])
    assert command.run(f"byte_fraction={smallest},{0.99 * smallest}", "limit=1") == 1
    assert command.results()["byte_fraction"].dropna().tolist() == [smallest]


def test_a_press_that_sizes_itself_is_one_cell_with_the_axis_or_without(command, compressed):
    alone = command("press=self_sized", "limit=1")
    assert alone["byte_fraction"].tolist()[1:] == [0.25]
    results = command("press=self_sized", "byte_fraction=1/4,1/2", "limit=1")
    assert [[getattr(x, "byte_fraction", None) for x in own] for _, own in compressed] == [
        [None, 0.25],
        [0.5],
    ]
    assert set(results["press_options"]) == {""} and results["found_budget"].isna().all()
    assert command.run("press=self_sized", "press.spends=1.5", "press.byte_fraction=1/3", "limit=1")
    assert "more than byte_fraction=1/3" in command.stderr


def test_a_press_that_sizes_itself_runs_once_whatever_the_bits(command):
    results = command("press=condense,knorm", "byte_fraction=1/4", "bits=null,4", "limit=1")
    assert "`bits` does not reach condense:" in command.stderr
    assert results.groupby("press")["bits"].agg(["size", "count"]).T.to_dict("list") == {
        "condense": [1, 0],
        "knorm": [2, 1],
        "none": [1, 0],
    }


def test_a_press_with_no_size_runs_once_in_16_bits_and_apart_from_its_other_runs(command):
    results = command("press=halving", "byte_fraction=null,1/4,1/8", "limit=1")
    assert "`byte_fraction` does not reach halving" in command.stderr
    sizes = results.query("press == 'halving'").set_index("press_options")["cache_bytes"]
    entries = 3 * 2 * ((results["context_tokens"][0] + 1) // 2)
    assert sizes.to_dict() == {"": sizes[""], "in_16_bits=true": sizes[""] - 64 * entries}
    assert results["byte_fraction"].isna().all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *((f"byte_fraction=1/8,{x}", "such as 1/32") for x in ("32", "1/0", "nan")),
        ("byte_fraction=1/8 ratio=0.5", "ratio or byte_fraction, not both"),
        ("byte_fraction=1/8 budget=64", "budget or byte_fraction, not both"),
        ("byte_fraction=1/8 press=think", "`ratio` is its key_channel_compression_ratio"),
        ("byte_fraction=1/8 press=h2o", "h2o evicts while decoding"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_read(command, monkeypatch, overrides, message):
    monkeypatch.setattr(Model, "__init__", lambda *_: pytest.fail("the model was read"))
    assert command.run(*overrides.split()) == 2
    assert message in command.stderr
