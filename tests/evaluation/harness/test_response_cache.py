"""The file of `--use_cache` never gives the responses of a model or a press that has changed."""

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM

from kvcomp import ScorerPress
from kvcomp.evaluation.harness.model import KVCompLM
from tests.support.tiny import tiny_tokenizer

REQUESTS = [Instance("loglikelihood", {}, ("The ferry leaves from pier", " three"), 0)]
SETTINGS = {"sign": 1}


class AgePress(ScorerPress):
    def score(self, layer):
        return SETTINGS["sign"] * layer.positions.float()


CHANGES = {
    "one value": lambda m, _: m.lm_head.weight.data[200, 3].add_(50),
    "a hook": lambda m, _: m.model.norm.register_forward_hook(lambda _, x, y: torch.tanh(y)),
    "a scale": lambda m, _: setattr(m.model.layers[0].self_attn, "scaling", 1.0),
    "a global of the press": lambda _, patch: patch.setitem(SETTINGS, "sign", -1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_answered_anew(model, tmp_path, monkeypatch, name):
    def harness():
        return KVCompLM(model, tokenizer=tiny_tokenizer(), press=AgePress(0.5))

    kept = CachingLM(harness(), str(tmp_path / "responses"))
    before = kept.loglikelihood(REQUESTS)
    CHANGES[name](model, monkeypatch)
    assert kept.loglikelihood(REQUESTS) == harness().loglikelihood(REQUESTS) != before
