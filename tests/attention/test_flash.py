"""Each test runs on the CPU stand-ins, and on the real kernel where there is a GPU."""

import pytest
import torch

from kvcomp import UnsupportedError, attach
from kvcomp.attention.gpu import flash
from presses import KnormPress, PerLayerCompressionPress
from tests.support import flash_stand_in
from tests.support.reference import masked_logits, reference_logits
from tests.support.runs import Scripted, ask, compress, feed, go_on, headwise, kept_sets, left_pad
from tests.support.tiny import random_ids, tiny_model

FA2 = "flash_attention_2"


@pytest.fixture(params=["torch", "flash_attn", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        with flash_stand_in.installed(request.param):
            yield "cpu"


def check_close(model, actual, ids, length, kept, reference=reference_logits):
    """Within twice the rounding error of the stock model in the same precision."""
    error = (feed(model, None, ids.view(1, -1))[0] - reference_logits(model, ids)).abs().max()
    expected = reference(model, ids, [(length, kept)])[length:]
    assert (actual - expected).abs().max() < 2 * error
    assert (reference_logits(model, ids)[length:] - expected).abs().max() > 4 * error


def random_sets(seed):
    masks = torch.rand(3, 2, 40, generator=torch.Generator().manual_seed(seed)) < 0.3
    masks[seed % 3, seed % 2] = False
    return Scripted([[head.nonzero().flatten().tolist() for head in layer] for layer in masks])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "press",
    [KnormPress(0.5), PerLayerCompressionPress(KnormPress(), [0.8, 0, 1]), headwise()]
    + [random_sets(seed) for seed in range(3)],
)
def test_equals_the_reference(device, dtype, press):
    model, ids = tiny_model().to(device, dtype), random_ids(1, 48).to(device)
    cache = compress(model, press, ids[:, :40], backend=FA2)
    kept = kept_sets(model, cache)
    check_close(model, go_on(model, cache, ids[:, 40:], FA2)[0], ids, 40, kept)


@pytest.mark.parametrize(
    "family, reference",
    [
        ("mistral", reference_logits),
        ("gemma2", reference_logits),
        ("gpt_oss", reference_logits),
        ("gpt_bigcode", reference_logits),
        ("gemma4_text", reference_logits),
        ("deepseek_v3", reference_logits),
        # With this mask, the stock Llama 4 in float16 is itself at the bound's distance from
        # float32. So this case is compared with the stock model in float16.
        ("llama4_text", masked_logits),
    ],
)
def test_every_kind_of_layer(device, family, reference):
    model, ids = tiny_model(family).to(device, torch.float16), random_ids(1, 38).to(device)
    cache = compress(model, headwise(0.8), ids[:, :30], backend=FA2)
    kept = kept_sets(model, cache)
    check_close(model, go_on(model, cache, ids[:, 30:], FA2)[0], ids, 30, kept, reference)


def test_padded_rows_that_share_contexts(device):
    model = tiny_model().to(device, torch.float16)
    contexts = [random_ids(n, seed=n).to(device) for n in (30, 12)]
    questions = [random_ids(n, seed=n).to(device) for n in (1, 5, 3, 2)]
    ids, mask = left_pad(contexts)
    cache = compress(model, headwise(), ids, backend=FA2, attention_mask=mask)
    kept = [kept_sets(model, cache, row) for row in range(2)]
    ids, mask = left_pad(questions)
    for column in (slice(0, 1), slice(1, 5)):  # in the first call, three rows have no query
        logits = ask(model, cache, ids[:, column], FA2, attention_mask=mask[:, column])
    for row, question in enumerate(questions):
        context, count = contexts[row // 2], min(4, len(question))
        whole = torch.cat([context, question])
        expected = reference_logits(model, whole, [(len(context), kept[row // 2])])
        error = (feed(model, None, whole[None])[0] - reference_logits(model, whole)).abs().max()
        assert (logits[row, -count:] - expected[-count:]).abs().max() < 2 * error


@pytest.mark.parametrize("provider", ["torch", "flash_attn"])
def test_one_kernel_call_per_segment_reads_only_stored_entries(provider):
    model, segment = tiny_model().half(), (2 * 20, 1, 16)
    model.config._attn_implementation_internal = FA2  # as if loaded so on a GPU
    with flash_stand_in.installed(provider) as calls:
        cache = compress(model, headwise(0.5), random_ids(2, 40))
        assert len(calls) == 3
        calls.clear()
        ask(model, cache, random_ids(2, 1))
        # The tails, then one query for each KV head of a segment, with the group as its heads.
        assert (
            calls == [((2, 1, 4, 16), (2, 1, 2, 16), True), *[((2, 2, 16), segment, True)] * 2] * 3
        )
        cache.batch_repeat_interleave(3)
        calls.clear()
        ask(model, cache, random_ids(6, 5))
    assert calls[1:3] == [((2, 3 * 2 * 5, 16), segment, True)] * 2, "rows that share read it once"


@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("padded", [False, True])
def test_a_step_splits_the_keys_of_its_segments_and_of_a_long_tail(kv_heads, padded):
    model, length = tiny_model(num_key_value_heads=kv_heads).half(), 300
    mask = torch.ones(1, length, dtype=torch.long)
    mask[0, 3] = not padded
    with flash_stand_in.installed("torch") as calls:
        cache = compress(model, headwise(0.5), random_ids(1, 40), backend=FA2)
        ask(model, cache, random_ids(1, length), FA2, attention_mask=mask)
        calls.clear()
        ask(model, cache, random_ids(1, 1), FA2)
    tails, segments = calls[::2], calls[1::2]
    assert [call.keys.numel() for call in tails] == [(length + 1) * kv_heads * 16] * 3
    assert all(call.splits_keys for call in segments)
    assert all(call.splits_keys for call in tails) or (padded and kv_heads == 4)


def test_refusals_name_the_way_out(device):
    model = tiny_model().to(device)
    with pytest.raises(UnsupportedError, match=r"float16 or bfloat16.*sdpa"):
        compress(model, headwise(), random_ids(1, 9).to(device), backend=FA2)
    with pytest.raises(UnsupportedError, match="no gradient"), attach(model.half(), FA2):
        model(random_ids(1, 9).to(device)).logits.sum().backward()


def test_without_a_gpu_the_error_says_so(monkeypatch):
    monkeypatch.setattr(flash, "flash_attn", lambda: None)
    with pytest.raises(UnsupportedError, match="needs a CUDA GPU"):
        compress(tiny_model().half(), headwise(), random_ids(1, 9), backend=FA2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_the_masked_back_ends_on_a_gpu(backend):
    model, ids = tiny_model().to("cuda", torch.float16), random_ids(1, 48).cuda()
    cache = compress(model, headwise(), ids[:, :40], backend=backend)
    kept = kept_sets(model, cache)
    check_close(model, go_on(model, cache, ids[:, 40:], backend)[0], ids, 40, kept)
