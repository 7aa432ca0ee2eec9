"""Quest's step in half precision is replayed from a graph, its product in float32 included."""

from unittest import mock

import pytest

from kvcomp.engine import cuda_graphs, decode
from presses import QuestPress
from tests.device.test_graphs import assert_close, logits_of, on_gpu
from tests.device.test_graphs import cuda as cuda


@pytest.mark.slow
def test_a_replayed_step_of_quest_equals_the_plain_one(cuda, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_STEPS_PER_RECORDING", 2)
    model, presses = on_gpu(), [QuestPress(budget=16, page_size=4, dense_layers=0)]
    with mock.patch.object(decode, "GraphCall", wraps=decode.GraphCall) as replays:
        replayed = logits_of(model, presses, [8, 3], cuda_graphs=True)
    assert replays.call_count >= 3
    assert_close(replayed, logits_of(model, presses, [8, 3], cuda_graphs=False))
