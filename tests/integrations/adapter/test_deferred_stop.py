"""On CUDA, `generate` compiles its step for a StaticCache, and learns of a stop one step late.

It has then made one more forward call, which it takes back by cropping the cache.
"""

import pytest
import torch
from transformers import CompileConfig, StaticCache
from transformers.generation.utils import DeferredStopCheck

from presses import DecodingPress, KeyDiffPress
from tests.support.reference import assert_equal_logits, reference_greedy, reference_logits
from tests.support.runs import ask, generate, headwise, kept_sets
from tests.support.tiny import random_ids, tiny_model

IDS = random_ids(1, 30, seed=2)


class FinishedEvent:
    def __init__(self, **options):
        pass

    record = synchronize = __init__


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def undone(monkeypatch):
    """Makes a CPU defer by a GPU's rules. Gives the steps that each such `generate` took back."""
    steps, is_supported, finish = [], DeferredStopCheck.is_supported, DeferredStopCheck.finish
    deferring = torch.device("mps")  # on which every version of transformers does

    def note(check):
        steps.append(finish(check))
        return steps[-1]

    monkeypatch.setattr(
        DeferredStopCheck, "is_supported", lambda _, *x, **y: is_supported(deferring, *x, **y)
    )
    monkeypatch.setattr(DeferredStopCheck, "finish", note)
    monkeypatch.setattr(torch, "Event", FinishedEvent)
    return steps


def compiled():
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    return config


def stop_at_the_fourth_token(model, press, ids=IDS, **options):
    """The cache, the output, and the output of a run on a growing cache that does not stop."""
    with press(model):
        whole = generate(model, None, ids, 8)
    new = whole[0, ids.shape[1] :].tolist()
    assert new[3] not in new[:3]
    cache = StaticCache(config=model.config, max_cache_len=48)
    with press(model):
        output = generate(model, cache, ids, 8, eos_token_id=new[3], **options)
    return cache, output, whole


@pytest.mark.slow
def test_the_extra_step_leaves_no_trace(model, undone):
    cache, output, _ = stop_at_the_fourth_token(model, headwise(), compile_config=compiled())
    assert undone[-1] == 1 and hasattr(model, "_compiled_call")
    assert cache.get_seq_length() == 33
    evictions = [(30, kept_sets(model, cache, before=30))]
    assert output[0, 30:].tolist() == reference_greedy(model, IDS, evictions, 4)
    ids = torch.cat([output, random_ids(1, 5, seed=1)], 1)
    expected = reference_logits(model, ids, evictions)[33:]
    assert_equal_logits(ask(model, cache, ids[:, 33:])[0], expected)


def test_a_decoding_press_never_evicts_in_a_step_that_is_taken_back(model, undone):
    press = DecodingPress(KeyDiffPress(), compression_interval=4, target_size=12)  # due in step 4
    cache, output, whole = stop_at_the_fourth_token(model, press)
    assert torch.equal(output, whole[:, :34])
    assert kept_sets(model, cache)[0][0] == list(range(33))


@pytest.mark.gpu
def test_generate_compiles_and_stops_by_itself_on_a_gpu():
    model, ids = tiny_model(attention="sdpa", num_hidden_layers=1).cuda(), IDS.cuda()
    cache, output, whole = stop_at_the_fourth_token(model, headwise(), ids)
    assert hasattr(model, "_compiled_call")
    assert torch.equal(output, whole[:, :34]) and cache.get_seq_length() == 33
