"""Each press against its formula, worked out from the stock model and the raw files."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DynamicCache

import kvcomp
import presses
from tests.presses.learned import published
from tests.presses.learned.stock import best, insides, rotation
from tests.support.reference import assert_equal_logits
from tests.support.runs import CACHE, ask, compress, feed, kept_sets, model_state
from tests.support.tiny import random_ids, tiny_model, tiny_tokenizer

N = 60
IDS = random_ids(1, N)


def kept_by(model, press, ids=IDS):
    cache = DynamicCache(config=model.config)
    with press(model, tokenizer=tiny_tokenizer()):
        feed(model, cache, ids)
    return kept_sets(model, cache)


class Spy(kvcomp.Press):
    """Notes a scorer's scores: on the whole layer, and on one whose first head has lost five."""

    def __init__(self, scorer):
        self.scorer, self.whole, self.uneven = scorer, [], []

    def compress(self, layer):
        mask = torch.ones_like(layer.positions, dtype=torch.bool)
        mask[0, 10:15] = False
        self.uneven.append(self.scorer.scores(layer.keep(mask)))
        self.whole.append(self.scorer.scores(layer))
        return layer


def check_scores(model, scorer, expected):
    compress(model, spy := Spy(scorer), IDS)
    expected = torch.stack(expected)
    torch.testing.assert_close(torch.stack(spy.whole), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.stack(spy.uneven)[:, 1], expected[:, 1], atol=1e-4, rtol=1e-4)


def test_qfilter(model, files):
    filters = load_file(files["qfilter"] / "model.safetensors")["q_filters"]
    layers = zip(insides(model, IDS), filters, strict=True)
    expected = [-(layer.k * f[:, None]).sum(-1) for layer, f in layers]
    check_scores(model, presses.QFilterPress(weights=files["qfilter"]), expected)


def test_expected_attention_stats(model, files):
    folder = files["expected_attention_stats"]
    stored, turn = load_file(folder / "model.safetensors"), rotation(model, N + torch.arange(512))
    expected = []
    for index, layer in enumerate(insides(model, IDS)):
        scores = torch.zeros(2, N)
        for head in range(4):
            mean = turn @ stored["query_mean"][index, head]
            covariance = turn @ stored["query_cov"][index, head] @ turn.T
            logits = [mean @ k / 4 + k @ covariance @ k / 32 for k in layer.k[head // 2, 4:]]
            scores[head // 2, 4:] += torch.stack(logits).softmax(0) / 2
        expected.append(scores * layer.v.norm(dim=-1))
    check_scores(model, presses.ExpectedAttentionStatsPress(stats_folder=folder), expected)


@pytest.mark.parametrize("kind", ["linear", "mlp"])
@torch.no_grad()
def test_kvzap(model, files, kind):
    folder, nn = files["kvzap" if kind == "mlp" else "kvzap_linear"], torch.nn
    maps = [
        nn.Sequential(nn.Linear(64, 24), nn.GELU(), nn.Linear(24, 2))
        if kind == "mlp"
        else nn.Linear(64, 2)
        for _ in range(3)
    ]
    nn.ModuleDict({"layers": nn.ModuleList(maps)}).load_state_dict(
        load_file(folder / "model.safetensors")
    )
    expected = [f(layer.x).T for f, layer in zip(maps, insides(model, IDS), strict=True)]
    check_scores(model, presses.KVzapPress(model_type=kind, weights=folder), expected)


def gate_scores(model, path):
    def normal(u, gain):
        return gain * u / (u.square().mean(1, keepdim=True) + 1e-6).sqrt()

    scores = torch.zeros(3, 2, N)
    gates = torch.load(path, weights_only=False)["module"]  # this test's own file
    for index, (layer, gate) in enumerate(zip(insides(model, IDS), gates, strict=True)):
        queries = (layer.x @ gate["q_proj.weight"].T + gate["q_proj.bias"]).split(16, 1)
        keys = (layer.x @ gate["k_proj.weight"].T).split(16, 1)
        for head, member in ((0, 0), (0, 1), (1, 0), (1, 1)):
            u = normal(queries[2 * head + member], gate["q_norm.weight"])
            own = (u * normal(keys[head], gate["k_norm.weight"])).sum(1) / 4
            own = (own + gate["b"][head, 0, member]).exp()
            others = (u @ gate["k_base"][head, 0].T / 4).exp().sum(1)
            scores[index, head] += own / (own + others) / 2
    return scores


@pytest.mark.parametrize("layerwise", [False, True])
def test_fast_kvzip(model, files, layerwise):
    press = presses.FastKVzipPress(0.62, layerwise, window_ratio=0.1, weights=files["fast_kvzip"])
    scores = gate_scores(model, files["fast_kvzip"])
    check_scores(model, press, list(scores))
    scores[..., :4] = scores[..., -6:] = 2
    pools = scores.view(3 if layerwise else 1, -1)
    pools.scatter_(1, pools.topk(int(pools.shape[1] * 0.62), largest=False).indices, -1)
    expected = {i: [(x >= 0).nonzero()[:, 0].tolist() for x in scores[i]] for i in range(3)}
    assert kept_by(model, press) == expected


def test_lukv(model, files):
    press = presses.LUKVPress(presses.KnormPress(), 0.35, 2, 3, weights=files["lukv"])
    # The table asks for 55.8, 32.7; 28.5, 36.9; 45.3, 34.8: in all 88.5, 65.4 and 80.1.
    kept = kept_by(model, press)
    counts = [list(map(len, kept[index])) for index in range(3)]
    assert counts[0] in ([56, 32], [56, 33]) and counts[1:] == [[28, 37], [45, 35]]
    for index, layer in enumerate(insides(model, IDS)):
        scores = -layer.k.norm(dim=-1)
        scores[:, :2] = scores[:, -3:] = 1
        assert kept[index] == [best(x, n) for x, n in zip(scores, counts[index], strict=True)]


def test_lukv_meets_a_budget_beyond_its_table(model, files):
    kept = kept_by(model, presses.LUKVPress(budget=5, weights=files["lukv"]), random_ids(1, 1000))
    # The last row keeps 18, 7; 5, 9; 13, 8 of 1,000. Half of that is 12.5, 7 and 10.5 a layer.
    totals = [sum(map(len, kept[index])) for index in range(3)]
    assert totals == pytest.approx([12.5, 7, 10.5], abs=0.5) and len(kept[0][0]) == 9


@pytest.mark.parametrize(
    ("ratio", "streaming"),
    [
        (0, []),
        (0.17, [(2, 0)]),
        (0.5, [(2, 0), (0, 1), (1, 0)]),
        (0.67, [(2, 0), (0, 1), (1, 0), (2, 1)]),
    ],
)
def test_duo_attention(model, files, ratio, streaming):
    window = [*range(4), *range(N - 8, N)]
    expected = {
        i: [window if (i, h) in streaming else list(range(N)) for h in range(2)] for i in range(3)
    }
    press = presses.DuoAttentionPress(ratio, weights=files["duo_attention"])
    assert kept_by(model, press) == expected


@pytest.mark.parametrize(("sliding", "first"), [(False, 44), (True, 54)])
def test_duo_attention_slides_if_asked(model, files, sliding, first):
    press = presses.DuoAttentionPress(
        0.17, sink_size=0, recent_size=6, sliding=sliding, weights=files["duo_attention"]
    )
    cache = DynamicCache(config=model.config)
    with press(model):
        for ids in IDS.split([50] + [1] * 10, dim=1):
            feed(model, cache, ids)
    assert kept_sets(model, cache)[2] == [list(range(first, N)), list(range(N))]


def test_duo_attention_on_the_fly(model_folder):
    model, texts = AutoModelForCausalLM.from_pretrained(model_folder), ["One text.", "And another!"]
    turns, scores = [rotation(model, torch.tensor([p])) for p in range(500)], torch.zeros(3, 2)
    for text in texts:
        ids = tiny_tokenizer()(text, return_tensors="pt").input_ids
        for index, layer in enumerate(insides(model, ids)):
            for head in range(4):
                keys = torch.stack(turns) @ layer.raw_k[head // 2].mean(0)
                logits = keys @ (turns[-1] @ layer.raw_q[head].mean(0)) / 4
                scores[index, head // 2] += logits.softmax(0).cumsum(0).mean()
    for count in range(1, 6):
        press = presses.DuoAttentionPress(count / 6, True, sink_size=1, recent_size=2, texts=texts)
        sizes = [len(head) for layer in kept_by(model, press).values() for head in layer]
        assert [i for i, size in enumerate(sizes) if size == 3] == best(-scores.flatten(), count)


def test_duo_attention_measures_a_tuned_model_again(model_folder):
    press = presses.DuoAttentionPress(0.5, True, sink_size=1, recent_size=2, texts=["One text."])
    used, fresh = (AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    before = kept_by(used, press)
    for block in (*used.model.layers, *fresh.model.layers):
        block.self_attn.q_proj.weight.data.neg_()
    assert kept_by(used, press) == kept_by(fresh, press) != before


@pytest.mark.parametrize(("options", "scale"), [({}, 2), ({"use_rslora": True}, 8 / math.sqrt(4))])
@torch.no_grad()
def test_restorekv(tmp_path, options, scale):
    """The stock model with the adapter merged in reads the embeddings; a mask does the evicting."""
    model, folder = tiny_model(), published.restorekv(tmp_path, **options)
    state, question = model_state(model), random_ids(1, 5, seed=1)
    cache = DynamicCache(config=model.config)
    with presses.RestoreKVPress(0.3, weights=folder)(model, tokenizer=tiny_tokenizer()):
        feed(model, cache, IDS)
    kept = kept_by(model, presses.KVzipPress(budget=42 - 8))
    assert kept_sets(model, cache) == {i: [[*x, *[N - 1] * 8] for x in kept[i]] for i in kept}
    assert model_state(model) == state
    actual = ask(model, cache, question)

    merged, adapter = copy.deepcopy(model), load_file(folder / "adapter_model.safetensors")
    for name, module in merged.named_modules(prefix="base_model.model"):
        if f"{name}.lora_A.weight" in adapter:
            down, up = adapter[f"{name}.lora_A.weight"], adapter[f"{name}.lora_B.weight"]
            module.weight += scale * up @ down
    stock = DynamicCache(config=model.config)
    model(IDS, **{CACHE: stock})
    embeddings = load_file(folder / "restore_embeddings.safetensors")["restore_embeddings"]
    merged(inputs_embeds=embeddings[None], **{CACHE: stock})

    def hide(module, args, kwargs):
        mask = kwargs["attention_mask"].repeat(1, 4, 1, 1)
        for head in range(4):
            mask[0, head, :, sorted(set(range(N)) - set(kept[module.layer_idx][head // 2]))] = -1e9
        return args, {**kwargs, "attention_mask": mask}

    for block in model.model.layers:
        block.self_attn.register_forward_pre_hook(hide, with_kwargs=True)
    assert_equal_logits(actual, model(question, **{CACHE: stock}).logits)


@pytest.mark.parametrize("ratio", [0, 0.9])
def test_restorekv_is_kvzip_with_no_work_or_no_room(model, files, ratio):
    press = presses.RestoreKVPress(ratio, weights=files["restorekv"])
    assert kept_by(model, press) == kept_by(model, presses.KVzipPress(ratio))
