"""What a decode step on a GPU needs, as far as a CPU can check it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import StaticCache

import kvcomp
from kvcomp.integrations.adapter import call
from tests.support import flash_stand_in
from tests.support.runs import ask, compress, feed, headwise
from tests.support.tiny import random_ids, tiny_model

FA2 = "flash_attention_2"
IDS = random_ids(2, 46)
STEPS = [token.clone() for token in IDS[:, 40:].split(1, dim=1)]
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.__name__.split(".")[0])
        if operation.__name__.startswith("index."):
            assert all(x is None or x.dtype != torch.bool for x in args[1]), "a mask index waits"
        return operation(*args, **(kwargs or {}))


@pytest.fixture
def kernel():
    with flash_stand_in.installed("torch") as calls:
        yield calls


def compressed(model, device="cpu"):
    cache = StaticCache(model.config, 46)
    return compress(model, headwise(), IDS[:, :40].to(device), cache, FA2)


def stepwise(model, device="cpu"):
    cache = compressed(model, device)
    return [ask(model, cache, token.to(device), FA2) for token in STEPS]


def test_a_captured_step_waits_for_nothing_and_has_no_loop_over_heads(kernel, monkeypatch):
    counts = []
    for heads in (2, 8):
        model = tiny_model(num_attention_heads=2 * heads, num_key_value_heads=heads).half()
        cache = compressed(model)
        with monkeypatch.context() as patch, kvcomp.attach(model, FA2), Operations() as run:
            patch.setattr(call, "_is_capturing", lambda: True)
            feed(model, cache, STEPS[0])
        assert not [name for name in run.names if name.startswith(WAITS)]
        assert run.names.count("_flash_attention_forward") == 3 * (1 + len(IDS))
        counts.append(len(run.names))
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_replaying_one_recorded_step_decodes(kernel, monkeypatch):
    """As a CUDA graph does: the same operations on the same addresses, and no Python."""
    model = tiny_model().half()
    expected, cache = stepwise(model), compressed(model)
    monkeypatch.setattr(call, "_is_capturing", lambda: True)
    with kvcomp.attach(model, FA2):
        graph = make_fx(lambda ids: feed(model, cache, ids))(STEPS[0])
    with torch.no_grad():
        assert all(torch.equal(graph(x), y) for x, y in zip(STEPS[1:], expected[1:], strict=True))
    assert cache.get_seq_length() == 46


@pytest.mark.slow
def test_the_flash_step_compiles_with_no_graph_break(kernel):
    torch.compiler.reset()
    model = tiny_model().half()
    expected, cache = stepwise(model), compressed(model)
    step = torch.compile(model, fullgraph=True, backend="eager")
    with kvcomp.attach(model, FA2), torch._dynamo.config.patch(error_on_recompile=True):
        assert all(
            torch.equal(feed(step, cache, x), y) for x, y in zip(STEPS, expected, strict=True)
        )


@pytest.mark.gpu
def test_a_cuda_graph_decodes():
    model = tiny_model().to("cuda", torch.float16)
    expected, cache = stepwise(model, "cuda"), compressed(model, "cuda")
    token, graph = STEPS[0].cuda(), torch.cuda.CUDAGraph()
    with kvcomp.attach(model, FA2), torch.cuda.graph(graph):
        logits = feed(model, cache, token)
    for step, wanted in zip(STEPS, expected, strict=True):
        token.copy_(step)
        graph.replay()
        torch.testing.assert_close(logits, wanted)
