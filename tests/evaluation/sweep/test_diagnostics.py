"""The evicted attention and the output's error, against the stock model's eager attention."""

import shutil

import pytest
import torch

from kvcomp.engine.diagnostics import diagnose
from kvcomp.engine.forward import ForwardCall
from kvcomp.engine.request import Request
from presses import AdaKVPress, KeyDiffPress, SnapKVPress
from tests.evaluation.command import samples
from tests.support.engine import Bench
from tests.support.reference import attention_modules, eager_twin
from tests.support.tiny import tiny_model, tiny_pipeline

OPEN, CLOSE = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
PRESSES = {"none": None, "keydiff": KeyDiffPress(0.5), "ada_snapkv": AdaKVPress(SnapKVPress(0.5))}


@torch.no_grad()
def expected(pipe, sample, press):
    """`[layer][kv_head]` of each, from the weights and values of one pass over everything."""
    compressed, model = pipe.compress(sample["context"], press=press), eager_twin(pipe.model)
    ids = pipe.tokenizer.encode(OPEN + sample["context"] + sample["question"] + CLOSE)
    values, length = [], compressed.num_tokens
    for module in attention_modules(model).values():
        module.v_proj.register_forward_hook(lambda _, __, output: values.append(output[0]))
    attentions = model(torch.tensor([ids]), output_attentions=True).attentions
    evicted, errors = [], []
    for layer, (weights, own_values) in enumerate(zip(attentions, values, strict=True)):
        weights = weights[0, :, length:].unflatten(0, (2, 2))  # [kv_head, group, query, key]
        own_values = own_values.unflatten(1, (2, -1)).transpose(0, 1)[:, None]
        kept = torch.nn.functional.pad(compressed.kept_mask(layer), (0, len(ids) - length), value=1)
        left = weights * kept[:, None, None]
        exact, changed = weights @ own_values, left / left.sum(-1, keepdim=True) @ own_values
        evicted.append(1 - left.sum(-1).mean((1, 2)))
        errors.append((changed - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1))
    return torch.stack(evicted), torch.stack(errors)


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma3_text", marks=pytest.mark.slow)])
def test_each_head_equals_the_stock_attention(command, family):
    pipe = tiny_pipeline(tiny_model(family))
    command.model = shutil.copytree(command.model, command.folder / "model")
    pipe.model.save_pretrained(command.model)
    results = command("press=keydiff,ada_snapkv", "diagnostics=true")
    for row, sample in zip(results.itertuples(), command.samples * 3, strict=True):
        found = row.evicted_attention_by_head, row.attention_error_by_head
        means = row.evicted_attention, row.attention_error
        wanted = expected(pipe, sample, PRESSES[row.press])
        for by_head, mean, stock in zip(found, means, wanted, strict=True):
            torch.testing.assert_close(torch.tensor(by_head).float(), stock, rtol=1e-3, atol=1e-5)
            assert mean == pytest.approx(stock.mean().item(), abs=1e-5)
        assert (row.attention_error > 0.01) == (row.press != "none")


def test_a_hybrid_models_rows_all_ask_with_the_same_queries(monkeypatch):
    """Chunk by chunk, a press also changes the recurrent states of later layers."""
    bench, asked, attend = Bench(tiny_model("qwen3_5_text")), [], ForwardCall.attend_layer
    text = samples()[0]["context"]
    plans = [bench.plans(text, [press], chunk_size=16)[0] for press in (None, KeyDiffPress(0.75))]
    whole, compressed = (answer.context for answer in bench.run(map(Request, plans)))

    def spy(self, new):
        asked.append(new.queries)
        return attend(self, new)

    monkeypatch.setattr(ForwardCall, "attend_layer", spy)
    diagnose(bench.engine.runtime, whole, [compressed], bench.question("Who?"))
    assert len(asked) == 2
    for of_whole, of_compressed in asked:
        torch.testing.assert_close(of_whole, of_compressed)


def test_quantisation_has_an_error_and_evicts_nothing(command):
    results = command("press=none", "bits=4", "diagnostics=true", "limit=1")
    assert results["evicted_attention"].tolist() == [0, 0]
    assert (results["attention_error"] > 0.01).tolist() == [False, True]


def test_it_is_added_to_stored_rows_and_they_lose_nothing(command, compressed):
    words = ["press=knorm", "limit=1"]
    before = command(*words, "fidelity=true")
    assert "attention_error" not in before
    after = command(*words, "diagnostics=true")
    assert after["attention_error"].notna().all()
    assert after[["prediction", "kl_divergence"]].equals(before[["prediction", "kl_divergence"]])
    command(*words, "diagnostics=true", "fidelity=true")
    assert len(compressed) == 2


@pytest.mark.parametrize("fields", [{"choices": ["A", "Bc"]}, {"continuation": "more text"}])
def test_texts_that_are_scored_are_diagnosed_too(command, fields):
    command.use(samples(1, 1, references=[], **fields))
    results = command("press=knorm", "diagnostics=true")
    assert (results["evicted_attention"] > 0.05).tolist() == [False, True]
