"""Subclasses of the stand-in's two bases, in the pipeline and under `with press(model)`."""

import weakref
from dataclasses import dataclass, field
from importlib import import_module

import pytest
import torch
import transformers

import kvcomp
from kvcomp.integrations.kvpress.base import BasePress, ScorerPress
from kvcomp.integrations.kvpress.call import get_prerope_key_states, get_prerope_query_states
from presses import AdaKVPress, ComposedPress, DecodingPress, KnormPress
from tests.support.marks import no_warnings, slow_after
from tests.support.reference import attention_modules
from tests.support.runs import ask, compress, feed, kept_sets, left_pad, model_state
from tests.support.tiny import random_ids, tiny_model

TEXTS = ["The gate is red, and the door is blue.", "A ferry leaves at 7:40 from pier 3, daily."]
IDS = random_ids(1, 20)


@dataclass
class ShortKeys(ScorerPress):
    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        return -keys.norm(dim=-1)


@dataclass
class Delegating(BasePress):
    press: ScorerPress

    @property
    def compression_ratio(self):
        return self.press.compression_ratio

    @compression_ratio.setter
    def compression_ratio(self, ratio):
        self.press.compression_ratio = ratio

    def compress(self, *arguments):
        return self.press.compress(*arguments)


class Calling(ScorerPress):
    def __init__(self, function):
        super().__init__(0.5)
        self.function = function

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        scores = self.function(module, hidden_states, keys, values, attentions, kwargs)
        return keys[..., 0] if scores is None else scores


def kept(model, press, ids=IDS):
    return kept_sets(model, compress(model, press, ids))


def masks(context):
    return torch.stack([context.kept_mask(layer) for layer in context.layers])


@pytest.mark.parametrize(
    "name", slow_after(1, ["OutlierKeysPress", "RecentQueriesPress", "UnevenHeadsPress"])
)
def test_the_three_presses_conform(stand_in, name):
    press = getattr(import_module("experiments.kvpress_stand_in.three_presses"), name)
    kvcomp.check_press(press(0.5))


def test_a_scorer_keeps_what_its_port_keeps(model):
    ported = kept(model, KnormPress(0.5))
    assert kept(model, ShortKeys(0.5)) == kept(model, Delegating(ShortKeys(0.5))) == ported
    headwise = kept(model, AdaKVPress(KnormPress(0.5)))
    assert kept(model, AdaKVPress(ShortKeys(0.5))) == headwise != ported


def test_a_scorer_spends_nothing_on_what_a_window_has_left():
    model = tiny_model("mistral")
    assert kept(model, ShortKeys(0.75)) == kept(model, KnormPress(0.75))


@pytest.mark.parametrize("tokens, ratio, count", [(100, 0.9, 9), (10, 0.7, 3), (3, 0.9, 1)])
def test_counts_are_those_seen_under_kvpress(model, tokens, ratio, count):
    press = ShortKeys()
    press.compression_ratio = ratio
    assert len(kept(model, press, random_ids(1, tokens))[0][0]) == count


def test_resizing_leaves_the_original_alone():
    press = Delegating(ShortKeys(0.5))
    assert (press.resized(0.25).compression_ratio, press.compression_ratio) == (0.25, 0.5)
    with pytest.raises(TypeError, match="no budget"):
        press.resized(budget=4)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3"])
def test_the_arguments_are_the_stock_models(family):
    model, given, stock = tiny_model(family), [], []
    attention = model.model.layers[2].self_attn

    def note(module, hidden, keys, values, attentions, kwargs):
        helpers = (get_prerope_query_states, get_prerope_key_states)
        queries, plain_keys = (helper(module, hidden) for helper in helpers)
        tables = module.rotary_emb(hidden, kwargs["position_ids"])
        rotate = import_module(type(module).__module__).apply_rotary_pos_emb
        queries, rotated = rotate(queries, plain_keys, *tables)
        logits = queries[:, :, -1:] @ rotated.repeat_interleave(2, 1).mT * module.scaling
        torch.testing.assert_close(logits.softmax(-1), attentions[:, :, -1:])
        assert kwargs["cache_position"].tolist() == list(range(20)) and keys.is_contiguous()
        assert kwargs["hidden_states"] is hidden
        given[:] = module, (hidden, kwargs["position_embeddings"], attentions, keys, values)

    def note_stock(module, args, kwargs, output):
        stock.extend([kwargs["hidden_states"], kwargs["position_embeddings"], output[1]])

    cache = transformers.DynamicCache()
    with attention.register_forward_hook(note_stock, with_kwargs=True):
        feed(model, cache, IDS)
    compress(model, Calling(note), IDS)
    assert given[0] is attention
    expected = (*stock, cache.layers[2].keys, cache.layers[2].values)
    torch.testing.assert_close(given[1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma4_text", "llama4_text"])
def test_shared_and_chunked_layers_get_their_own_tables(family):
    model, given, stock = tiny_model(family, "sdpa"), {}, {}

    def note_stock(module, args, kwargs):
        stock[module.layer_idx] = kwargs["position_embeddings"]

    def note(module, hidden, keys, values, attentions, kwargs):
        given[module.layer_idx] = kwargs["position_embeddings"]
        assert get_prerope_key_states(module, hidden).shape == keys.shape

    for module in attention_modules(model).values():
        module.register_forward_pre_hook(note_stock, with_kwargs=True)
    compress(model, Calling(note), IDS)
    assert len(given) > 1
    torch.testing.assert_close(given, {index: stock[index] for index in given})


def test_latent_attention_is_refused():
    with pytest.raises(kvcomp.UnsupportedError, match=r"ShortKeys was written.*latent attention"):
        compress(tiny_model("deepseek_v3"), ShortKeys(0.5), IDS)


def test_attentions_are_none_unless_eager(model):
    seen = []
    compress(model, Calling(lambda *arguments: seen.append(arguments[4])), IDS)
    assert seen == [None] * 3


def test_rotating_later_positions_leaves_a_dynamic_rope_alone():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=32)
    before = model.model.rotary_emb.inv_freq.clone()

    def look_ahead(module, hidden, *others):
        module.rotary_emb(hidden, torch.arange(500)[None])

    compress(model, Calling(look_ahead), IDS)
    assert torch.equal(model.model.rotary_emb.inv_freq, before)


@dataclass
class FirstLayerDecides(ScorerPress):
    """It carries state from layer to layer, in a container and in a counter."""

    by_layer: dict = field(default_factory=dict)
    calls: int = 0

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        self.by_layer[self.calls % 3] = keys[..., 0]
        self.calls += 1
        return self.by_layer[0]


@no_warnings
@pytest.mark.parametrize("wrapper", [lambda x: x, Delegating, AdaKVPress])
def test_state_between_layers_stays_with_its_row(pipe, wrapper):
    press = wrapper(FirstLayerDecides(0.5))
    alone = [masks(pipe.compress(text, press=press)) for text in TEXTS]
    assert all(torch.equal(mask[0], mask[2]) for mask in alone)
    together = pipe.compress([*TEXTS, TEXTS[0]], press=press, batch_size=3)
    assert all(map(torch.equal, map(masks, together), [*alone, alone[0]]))

    rows = [IDS[0, :13], IDS[0].flip(0)]
    ids, mask = left_pad(rows)
    cache = compress(pipe.model, press, ids, attention_mask=mask)
    for number, row in enumerate(rows):
        assert kept_sets(pipe.model, cache, number) == kept(pipe.model, press, row[None])


def test_the_rows_copies_end_with_their_call(pipe):
    press = FirstLayerDecides(0.5, by_layer={0: torch.zeros(1)})
    replaced = weakref.ref(press.by_layer[0])
    contexts = pipe.compress(TEXTS, press=press, batch_size=2)
    assert len(contexts) == 2 and replaced() is None


def test_state_that_rows_would_share_is_refused(pipe):
    class Accumulating(ShortKeys):
        def post_init_from_model(self, model):
            self.total = torch.zeros(())

        def score(self, *arguments):
            self.total += 1
            return super().score(*arguments)

    press = Accumulating(0.5)
    pipe.compress(TEXTS[0], press=press)
    assert press.total == 3
    with pytest.raises(kvcomp.UnsupportedError, match="writes in place"):
        pipe.compress(TEXTS, press=press, batch_size=2)


def test_a_presss_own_names_keep_their_meaning(model):
    class Scoring:  # not a press itself
        def score(self, module, hidden_states, keys, values, attentions, kwargs):
            self.scores = self.lookback = -keys.norm(dim=-1) * self.budget * self.rank
            return self.scores

    @dataclass
    class Mine(Scoring, ScorerPress):
        budget: int = 1
        rank: int = 1

    press = Mine(0.5, 3, 2)
    assert kept(model, press) == kept(model, KnormPress(0.5))
    assert (press.budget, press.rank, press.scores.shape) == (3, 2, (1, 2, 20))
    with pytest.raises(kvcomp.UnsupportedError, match="its own `budget`, which AdaKVPress"):
        kept(model, AdaKVPress(press))


@pytest.mark.parametrize(
    "members, message",
    [
        ({"forward_hook": lambda *_: None}, "its own `forward_hook`.*from-kvpress.md"),
        ({"__call__": lambda *_: None}, "its own `__call__`.*from-kvpress.md"),
        ({"finish": lambda *_: None}, "Mine.finish has a name"),
        ({"__annotations__": {"a": int, "budget": int}, "a": 1, "budget": 2}, "change places"),
    ],
)
def test_an_unfit_class_is_refused_when_it_is_built(members, message):
    kind = dataclass(type("Mine", (ShortKeys,), members))
    with pytest.raises(kvcomp.UnsupportedError, match=message):
        kind(0.5)


@pytest.mark.parametrize(
    "patch",
    [
        lambda module: module.register_forward_hook(print, with_kwargs=True),
        lambda module: setattr(module, "forward", print),
    ],
)
def test_hooks_from_post_init_are_taken_off_and_refused(model, patch):
    class Hooking(ShortKeys):
        def post_init_from_model(self, model):
            patch(model.model.layers[1].self_attn)

    before = model_state(model)
    with pytest.raises(kvcomp.UnsupportedError, match=r"hooks or patches.*from-kvpress\.md"):
        compress(model, Hooking(0.5), IDS)
    assert model_state(model) == before


def test_calls_without_a_whole_context_are_refused(pipe):
    with pytest.raises(ValueError, match="ShortKeys needs the whole context"):
        pipe.compress(TEXTS[0], press=ShortKeys(0.5), prefill_chunk_size=8)
    with pytest.raises(TypeError, match="ShortKeys needs a whole prompt"):
        DecodingPress(ShortKeys())
    with pytest.raises(kvcomp.UnsupportedError, match="positions 0 to T - 1"):
        pipe.compress(TEXTS[0], press=ComposedPress([KnormPress(0.5), ShortKeys(0.5)]))
    with pytest.raises(kvcomp.UnsupportedError, match="holds kvcomp's KnormPress"):
        pipe.compress(TEXTS[0], press=Delegating(KnormPress(0.5)))
    with pytest.raises(kvcomp.UnsupportedError, match="while kvcomp runs"):
        get_prerope_key_states(pipe.model.model.layers[0].self_attn, torch.zeros(1, 2, 64))


def test_later_calls_are_not_compressed(model):
    press = ShortKeys(0.5)
    cache = compress(model, press, IDS)
    with press(model):
        feed(model, cache, IDS[:, :4])
    ask(model, cache, IDS[:, :1])
    assert len(kept_sets(model, cache)[0][0]) == 10 + 4 + 1


def test_a_failing_score_is_named_and_leaves_the_model_as_found(model):
    other, masked = model.model.layers[1].self_attn, ([0], [0], [0])
    faults = {
        r"kwargs\['past_key_values'\]": lambda *x: x[5]["past_key_values"],
        "another layout": lambda *x: x[5].get("past_key_values"),
        r"\[1, 2, 20\]; got \[2, 20\]": lambda *x: x[2][0, ..., 0],
        "NaN for 40": lambda *x: x[2][..., 0] * torch.nan,
        "writes to the keys": lambda *x: x[2].abs_()[..., 0],
        "sets masked_key_indices. Set": lambda *x: setattr(x[0], "masked_key_indices", masked),
        "on another layer": lambda *x: setattr(other, "masked_key_indices", masked),
    }
    before = model_state(model)
    for message, fault in faults.items():
        with pytest.raises((kvcomp.UnsupportedError, ValueError), match=message):
            compress(model, Calling(fault), IDS)
        assert model_state(model) == before
