import pytest
import torch

import kvcomp
from kvcomp.attention import scores
from tests.support.reference import attention_modules
from tests.support.runs import compress, left_pad
from tests.support.tiny import FAMILIES, random_ids, tiny_model

IDS = random_ids(1, 30)


class Look(kvcomp.Press):
    def __init__(self, read):
        self.read, self.seen = read, {}

    def compress(self, layer):
        self.seen[layer.index] = self.read(layer)  # of the last row
        return layer


def look(model, read):
    press = Look(read)
    ids, mask = left_pad([random_ids(37, seed=1), IDS[0]])
    compress(model, press, ids, attention_mask=mask, backend="sdpa")
    return press.seen


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_weights_are_the_models_own(family, monkeypatch):
    monkeypatch.setattr(scores, "_CPU_TILE_ELEMENTS", 1000)
    model, stock = tiny_model(family), {}
    seen = look(model, lambda layer: list(layer.attention_weights()))
    for module in attention_modules(model).values():
        module.register_forward_hook(lambda m, _, out: stock.update({m.layer_idx: out[1][0]}))
    model(IDS, use_cache=False)
    for index, tiles in seen.items():
        assert len(tiles) > 1
        torch.testing.assert_close(
            torch.cat(tiles, 2).flatten(0, 1), stock[index], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_attention_sums_and_peaks_are_of_the_models_own_weights(family):
    factors = torch.linspace(0.5, 2, 7)
    model, stock = tiny_model(family), {}
    seen = look(model, lambda x: (x.attention_sums(), x.attention_peaks(7, query_weights=factors)))
    for module in attention_modules(model).values():
        module.register_forward_hook(lambda m, _, out: stock.update({m.layer_idx: out[1][0]}))
    model(IDS, use_cache=False)
    for index, (sums, peaks) in seen.items():
        expected = stock[index].sum(1), (stock[index][:, -7:] * factors[:, None]).amax(1)
        actual = sums.flatten(0, 1), peaks.flatten(0, 1)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("weights", [torch.ones(6), torch.ones(1, 7), [1.0] * 7])
def test_query_weights_must_be_one_for_each_query(model, weights):
    with pytest.raises(ValueError, match=r"one number for each query, of shape \[7\]"):
        look(model, lambda layer: layer.attention_sums(7, weights))


def test_keep_is_of_the_mask_and_the_notes_as_they_were(model):
    def narrowed(layer):
        mask, layer.notes["early"] = layer.positions < 3, layer.positions + 0.5
        kept = layer.keep(mask)
        mask.fill_(True)
        layer.notes["late"] = layer.notes.pop("early")
        return kept.positions.tolist(), {name: x.tolist() for name, x in kept.notes.items()}

    assert look(model, narrowed)[0] == ([[0, 1, 2]] * 2, {"early": [[0.5, 1.5, 2.5]] * 2})


def test_queries_and_keys_before_rope_include_the_norm():
    model = tiny_model("qwen3")
    hidden, queries, keys = look(
        model, lambda x: (x.hidden_states, x.queries_before_rope, x.keys_before_rope)
    )[0]
    layer = model.model.layers[0]
    torch.testing.assert_close(hidden, layer.input_layernorm(model.model.embed_tokens(IDS[0])))
    attention = layer.self_attn
    expected = attention.q_norm(attention.q_proj(hidden).view(30, 2, 2, 16)).permute(1, 2, 0, 3)
    torch.testing.assert_close(queries, expected)
    torch.testing.assert_close(
        keys, attention.k_norm(attention.k_proj(hidden).view(30, 2, 16)).transpose(0, 1)
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_the_output_projection_rebuilds_the_attention_output(family):
    def output(layer):
        weights = torch.cat(list(layer.attention_weights()), 2)
        return torch.einsum("hgqt,htd,hgdw->qw", weights, layer.values, layer.output_projection)

    model, stock = tiny_model(family), []
    seen = look(model, output)
    attention_modules(model)[0].register_forward_hook(lambda m, _, out: stock.append(out[0][0]))
    model(IDS)
    torch.testing.assert_close(seen[0], stock[0], atol=1e-4, rtol=0)


def test_a_view_has_no_padding(model):
    ids, positions = look(model, lambda layer: (layer.token_ids, layer.positions))[2]
    assert ids.tolist() == IDS.tolist() * 2
    assert positions.tolist() == [list(range(30))] * 2


def test_the_pipeline_marks_spans(pipe):
    press = Look(
        lambda layer: [
            layer.span(x)[0].nonzero().flatten().tolist() for x in ("template", "text", "embedding")
        ]
    )
    pipe.compress(["ab", torch.ones(3, 64), "c"], press=press)
    assert press.seen[0] == [list(range(6)), [6, 7, 11], [8, 9, 10]]  # <|im_start|>user\n


def uneven(layer):
    """Head 0 keeps the even positions, and head 1 all from 10 on."""
    return layer.keep(torch.stack([layer.positions[0] % 2 == 0, layer.positions[1] >= 10]))


def held(layer):
    return [[x for x in head if x >= 0] for head in layer.positions.tolist()]


def test_sections_are_kept_by_position(model):
    sections = (0, 3), (9, 12), (28, 99)
    whole, survivors, none = look(
        model,
        lambda x: [
            x.keep_sections(*sections),
            uneven(x).keep_sections(*sections),
            x.keep_sections(),
        ],
    )[0]
    assert held(whole) == [[0, 1, 2, 9, 10, 11, 28, 29]] * 2
    assert held(survivors) == [[0, 2, 10, 28], [10, 11, 28, 29]]
    assert held(none) == [[], []]


def test_entries_per_head_leaves_out_empty_slots(model):
    counts = look(model, lambda x: (x.entries_per_head, uneven(x).entries_per_head))[0]
    assert counts == (30, (15 + 20) // 2)


def test_taking_slots_equals_keeping_them(model):
    layer, slots = look(model, lambda x: x)[0], torch.tensor([[-1, -1, 4, 7], [0, 1, 5, 29]])
    taken = layer.take(slots)
    kept = layer.keep(torch.stack([torch.isin(torch.arange(30), x) for x in slots]))
    assert taken.positions.equal(kept.positions) and not taken.is_edited
    assert taken.keys[slots >= 0].equal(kept.keys[slots >= 0])
    for wrong in ([3, 2], [2, 2], [2, -1]):
        with pytest.raises(ValueError, match="slots that rise in each head; in layer 0, 2 do"):
            layer.take(torch.tensor([wrong, wrong]))
