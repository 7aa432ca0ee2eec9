"""Every training-free press, alone and in each sensible pairing. Learned ones: see learned/."""

import re

import pytest
import torch

import kvcomp
import presses as p
from tests.support.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Keys that")

SCORERS = [
    p.RandomPress(0.5, seed=0),
    p.KnormPress(0.5),
    p.StreamingLLMPress(0.5),
    p.KeyDiffPress(0.5),
    p.SnapKVPress(0.5, window_size=4),
    p.PyramidKVPress(0.5, window_size=4, beta=2),
    p.TOVAPress(0.5),
    p.ObservedAttentionPress(0.5),
    p.ExpectedAttentionPress(0.5),
    p.CapPress(0.5),
    p.LagKVPress(0.5, lag_size=8),
    p.CURPress(0.5, use_random_leverage=True, seed=0),
    p.CriticalKVPress(p.SnapKVPress(0.5, window_size=4)),
    p.NonCausalAttnPress(0.5, chunk_size=16),
    p.LeverageScorePress(0.5, sketch_dimension=6, seed=0),
    p.CompactorPress(0.5, chunk_size=16, sketch_dimension=6, seed=0),
]
SNAP, ADA = SCORERS[4], p.AdaKVPress(SCORERS[4])
ANY, ALL = {"kept_fraction": (0.02, 1)}, {"kept_fraction": (1, 1)}
ROUGH = {"kept_fraction": (0.45, 0.55)}


def decoding(inner):
    return p.DecodingPress(inner, 3, 30, hidden_states_buffer_size=6)


def after_knorm(press):
    return p.ComposedPress([p.AdaKVPress(p.KnormPress(0.2)), press])


# Wrappers that hand their scorer views of different kinds, so each meets every scorer.
PROBING = [
    (p.AdaKVPress, {}),
    (lambda x: p.ChunkPress(x, 50), ROUGH),
    (lambda x: p.BlockPress(x, 25), {}),
    (after_knorm, {"kept_fraction": (0.37, 0.42)}),
]
OTHER_WRAPPERS = [
    (p.CriticalKVPress, {}),
    (p.CriticalAdaKVPress, {}),
    (lambda x: p.ChunkKVPress(x, 6), {}),
    (p.EntropyGatedChunkKVPress, {}),
    (lambda x: p.DMSPress(x, 0.01, 8), ANY),
    (lambda x: p.DMSPress(x, 0.01, 3, decoding=True), ANY),
    (lambda x: p.CAMPress(x, 3, 30, 6, merge_budget=4, seed=0), ALL),
]
AROUND_ANY_PRESS = [
    (lambda x: x.resized(budget=40), {}),
    (lambda x: p.PerLayerCompressionPress(x, [0, 1, 0.5]), {}),
    (lambda x: p.ChunkPress(x.resized(budget=60), 40), {}),
    (p.KeyRerotationPress, {}),
    (lambda x: p.MergingPress(x, merge_fraction=0.7), {}),
    (lambda x: p.ComposedPress([x, p.ThinKPress(0.5)]), ROUGH),
    (lambda x: p.CompressionRatioDecodingPress(x, 2, 6), ALL),
    (lambda x: p.PrefillDecodingPress(ADA, decoding(x)), ROUGH),
    (lambda x: p.PrefillDecodingPress(p.KeyRerotationPress(x), decoding(x)), ROUGH),
]
KVZIP = p.KVzipPress(0.5, chunk_size=50)
ECHO, MATCHING = p.EchoPress(0.5, chunk_size=50), p.AttentionMatchingPress(0.5, chunk_size=70)
CONDENSE = p.CondensePress(1 / 4, chunk_size=70)
FIT = p.FitPress(KVZIP, key_bits=4, value_bits=3, questions=False, chunk_size=50)
STANDALONE = [
    (p.SimLayerKVPress(0.05, n_last=2, n_recent=20), {"kept_fraction": (0.2, 0.8)}),
    (p.CAKEPress(60, window_size=4), ROUGH),
    (p.CAKEPress(window_size=4, cascading=True, compression_ratio=0.5), {}),
    (p.ThinKPress(0.5), ALL),
    (p.FinchPress(0.5), {}),
    (p.FinchPress(0.5, chunk_length=40, rerotate_keys=False), {}),
    (p.FastVPress(0.5, prune_layer=1), {"kept_fraction": (0.76, 0.77)}),
    (KVZIP, {}),
    (p.KVzipPress(budget=30, layerwise=True, kvzip_plus_normalization=True), {}),
    (p.KVgradPress(0.5, chunk_size=70), {}),
    (p.KVComposePress(compression_ratio=0.5, add_v_norm=True), {}),
    (p.KVComposePress(False, 0.5, "mean", task_prompts=["Why?", "Who"]), {}),
    (p.RKVPress(30, 4, compression_interval=3), {}),
    (p.DropKVPress(0.5, window_size=4), {}),
    (p.H2OPress(0.5, compression_interval=3), {}),
    (p.KIVIPress(2, 8, 10), ALL),
    (p.TurboQuantPress(), ALL),
    (ECHO, {}),
    (MATCHING, {}),
    (CONDENSE, ROUGH),  # an entry takes 30 of its 64 bytes
    (FIT, {}),
    (p.FitPress(ADA, questions=False), {}),
    (after_knorm(CONDENSE), {"kept_fraction": (0.37, 0.42)}),
    (after_knorm(p.KIVIPress(4, 8, 10)), {}),
    (after_knorm(p.TurboQuantPress(3)), {}),
    (after_knorm(ECHO), {}),
    (after_knorm(MATCHING), {"kept_fraction": (0.37, 0.42)}),
    (after_knorm(KVZIP), {}),
    (
        after_knorm(p.CAKEPress(window_size=4, compression_ratio=0.5)),
        {"kept_fraction": (0.37, 0.42)},
    ),
    (p.PrefillDecodingPress(KVZIP, p.CAMPress(SNAP, 3, 30, seed=0)), ROUGH),
    (
        p.PrefillDecodingPress(p.ThinKPress(0.5), p.RKVPress(30, 4, compression_interval=3)),
        ALL,
    ),
]
CASES = [
    *[(x, {}) for x in SCORERS],
    *[(wrap(x), own) for wrap, own in PROBING for x in SCORERS],
    *[(decoding(x), ALL) for x in [*SCORERS, ADA] if not x.prefill_only],
    *[(wrap(x), own) for wrap, own in OTHER_WRAPPERS for x in (SCORERS[1], SNAP, SCORERS[8])],
    *[(wrap(x), own) for wrap, own in AROUND_ANY_PRESS for x in (SCORERS[3], ADA)],
    *STANDALONE,
]
LEARNED = {
    "QFilter",
    "ExpectedAttentionStats",
    "DuoAttention",
    "LUKV",
    "KVzap",
    "FastKVzip",
    "RestoreKV",
    "TriAttention",
}


def name(case):
    return "-".join(type(x).__name__.removesuffix("Press") for x in case[0].walk())


@pytest.mark.parametrize("case", CASES, ids=name)
def test_conforms(case):
    assert kvcomp.check_press(case[0], **case[1]) is None


def test_no_press_is_left_out():
    covered = {part for case in CASES for part in name(case).split("-")} | LEARNED
    assert {f"{x}Press" for x in covered} == {x for x in p.__all__ if x.endswith("Press")}
    assert len(covered) == 56


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_5_text", "phi3"])
@pytest.mark.parametrize(
    "case",
    [
        (KVZIP, {}), (p.KVgradPress(0.5), {}), (decoding(p.AdaKVPress(SCORERS[8])), {}),
        (p.CAKEPress(window_size=4, budget=60), {}), (p.KVComposePress(True, 0.5), {}),
        (p.ChunkKVPress(SCORERS[-1], 6), {}),
    ],
    ids=name,
)  # fmt: skip
def test_on_windows_sinks_and_recurrent_layers(family, case):
    assert kvcomp.check_press(case[0], tiny_model(family), tiny_tokenizer(), **case[1]) is None


@pytest.mark.parametrize(
    "case",
    [
        (p.H2OPress(budget=8),),
        (p.KIVIPress(2, 4, 2),),
        (ECHO,),
        (MATCHING,),
        (p.CondensePress(1 / 2),),
        (FIT,),
    ],
    ids=name,
)
def test_on_sliding_layers(case):
    assert kvcomp.check_press(case[0], tiny_model("gemma3_text"), tiny_tokenizer()) is None


@pytest.mark.parametrize(
    "case",
    [(p.H2OPress(budget=20),), (after_knorm(p.KIVIPress(2, 8, 10)),), (MATCHING,), (CONDENSE,)],
    ids=name,
)
def test_a_chat_goes_on_alike_from_a_saved_context(pipe, tmp_path, case):
    options = {"press": case[0], "max_new_tokens": 4}
    recompress = not case[0].having("prefill_only")
    chat = pipe.chat("The ferry leaves at 7:40. " * 2, recompress=recompress, **options)
    chat.ask("When?")
    chat.context.save(tmp_path / "saved")
    loaded = kvcomp.CompressedContext.load(tmp_path / "saved")
    assert loaded.cache_bytes == chat.context.cache_bytes and loaded.kept_fraction < 0.9
    asking = {"question": "Why?", "max_new_tokens": 8, "press": case[0].having("decodes")}
    assert pipe(loaded, **asking) == pipe(chat.context, **asking)


@pytest.mark.parametrize(
    "build",
    [
        lambda: p.AdaKVPress(ADA),
        lambda: p.AdaKVPress(p.RKVPress()),
        lambda: p.CriticalKVPress(KVZIP),
        lambda: p.ChunkPress(p.ThinKPress(0.5)),
        lambda: p.PerLayerCompressionPress(KVZIP, [0.5]),
        lambda: p.PerLayerCompressionPress(p.SimLayerKVPress(), [0.5]),
        lambda: p.MergingPress(decoding(SNAP)),
        lambda: p.KeyRerotationPress(p.FinchPress(0.5)),
        lambda: p.ComposedPress([KVZIP, SNAP]),
        lambda: p.ComposedPress([SNAP, decoding(SNAP)]),
        lambda: decoding(p.CompactorPress()),
        lambda: decoding(p.AdaKVPress(p.LeverageScorePress())),
        lambda: decoding(KVZIP),
        lambda: p.CAMPress(ADA),
        lambda: p.ChunkPress(p.MergingPress(SNAP)),
        lambda: p.KeyRerotationPress(p.ComposedPress([SNAP, p.ThinKPress(0.5)])),
        lambda: p.ComposedPress([KVZIP, KVZIP]),
        lambda: p.ComposedPress(SNAP),
        lambda: p.DMSPress(SNAP),
        lambda: p.PrefillDecodingPress(decoding(SNAP), SNAP),
        lambda: p.SnapKVPress(kernel_size=4),
        lambda: p.CURPress(leverage_type="keys"),
        lambda: p.KVComposePress(0.5),
        lambda: p.RKVPress(budget=8),
    ],
)
def test_what_makes_no_sense_is_refused_when_built(build):
    with pytest.raises((TypeError, ValueError), match=r"Press|must|first argument"):
        build()


class Greedy(p.KnormPress):
    def quota(self, layer):
        return super().quota(layer) + 5


class Counting(p.KnormPress):
    calls = 0

    def score(self, layer):
        self.calls += 1
        return super().score(layer).roll(self.calls, 1)


class Doubling(p.KnormPress):
    def compress(self, layer):
        return super().compress(layer.edit(values=2 * layer.values))


class Meddling(p.KnormPress):
    def prepare(self, model):
        model.meddled = True


class Tuning(p.KnormPress):
    def prepare(self, model):
        model.model.layers[1].self_attn.o_proj.weight.data[3] += 1


class Hoarding(p.KnormPress):
    def compress(self, layer):
        layer.notes.update({str(i): torch.zeros(layer.positions.shape) for i in range(9)})
        return super().compress(layer)


class Scribbling(p.KnormPress):
    def compress(self, layer):
        kept = super().compress(layer)
        layer.queries.neg_()
        return kept


class ScribblingLater(p.KnormPress):
    edits = True

    def compress(self, layer):
        return layer

    def finish(self, context):
        context.layers[0].values.mul_(2)
        for index, layer in context.layers.items():
            context.layers[index] = super().compress(layer)


class Shy(p.KnormPress):
    def score(self, layer):
        return super().score(layer) * (1 if layer._inputs.memo is None else -1)


class Stubborn(p.KnormPress):
    def __post_init__(self):
        self.share = 1 - self.compression_ratio

    def quota(self, layer):
        return max(1, int(self.share * layer.length))


class Nosy(p.TurboQuantPress):
    """Its codes depend on how many rows the model was given."""

    def forward_hook(self, module, args, kwargs, output):
        self.bits = 2 + len(output[0])
        return super().forward_hook(module, args, kwargs, output)


class Averaging(kvcomp.SizedPress):
    def compress(self, layer):
        distances = (layer.keys - layer.keys.mean(1, keepdim=True)).norm(dim=-1)
        return layer.keep_top(layer.rank(distances), self.quota(layer))


@pytest.mark.parametrize(
    "press, rule",
    [
        (Greedy(0.5), "must keep 0.492 to 0.508"),
        (Counting(0.5), "used press must equal a fresh one"),
        (p.RandomPress(0.5), "is it seeded"),
        (Nosy(), "a row in a batch must equal that row alone"),
        (Doubling(0.5), "must not change keys or values"),
        (Meddling(0.5), "left as it was found"),
        (Tuning(0.5), "left as it was found. In layer 1"),
        (Hoarding(0.5), "bytes must be freed"),
        (Scribbling(0.5), "must not write to layer.queries"),
        (ScribblingLater(0.5), "must not write to layer.values"),
        (Shy(0.5), "in a sweep it must store what it stores alone"),
        (Stubborn(0.5), "must follow the size"),
        (Averaging(0.5), "after a head-wise press, it must read only"),
    ],
)
def test_the_check_catches_faults(press, rule):
    with pytest.raises(AssertionError, match=rule) as caught:
        kvcomp.check_press(press)
    assert re.search(r"[Ii]n layer \d|model\.meddled was missing", str(caught.value))


class InLayerOne(p.KnormPress):
    def __init__(self, step, edits=False):
        super().__init__(0.5)
        self.step, self.edits = step, edits

    def compress(self, layer):
        return super().compress(self.step(layer) if layer.index == 1 else layer)


def adding_a_bias(layer):
    if layer._inputs.memo is not None:  # so that only the last of the checks can notice
        layer.model.model.layers[2].self_attn.o_proj.bias = torch.nn.Parameter(torch.ones(64))
    return layer


@pytest.mark.parametrize(
    "press, finding",
    [
        (
            InLayerOne(lambda x: x.edit(values=x.values + 0.25)),
            r"1, the values differ .* 0\.25",
        ),
        (InLayerOne(lambda x: x.edit(bias=x.bias - 3)), "In layer 1, it gives up to 3"),
        (InLayerOne(lambda x: x.keep(x.positions < 30)), r"0\.500 in layer 0, 0\.250 in layer 1"),
        (
            InLayerOne(lambda x: x.edit(bias=torch.rand(x.positions.shape)), edits=True),
            r"seeded\?\)\. In layer 1, attention's outputs differ by up to \d",
        ),
        (InLayerOne(adding_a_bias), r"layers\.2\.self_attn\.o_proj\.bias\.requires_grad was"),
    ],
)
def test_the_check_says_in_which_layer_and_by_how_much(press, finding):
    with pytest.raises(AssertionError, match=finding):
        kvcomp.check_press(press)


@pytest.mark.parametrize(
    "press, said",
    [
        (SNAP, ["keeps 0.500", "In a sweep", "another size", "head-wise press", "on a section"]),
        (CONDENSE, ["or are refused for their byte_fraction"]),
        (KVZIP, ["In a sweep", "Not checked inside wrappers", "after the whole prefill"]),
    ],
)
def test_the_check_says_what_it_checked(press, said, capsys):
    kvcomp.check_press(press)
    printed = capsys.readouterr().out
    assert [words for words in said if words not in printed] == []
