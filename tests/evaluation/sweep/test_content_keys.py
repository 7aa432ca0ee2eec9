"""Edits that must change the key of a user's own metric or model, and things that must not."""

import copy
import functools
import importlib
import sys

import pandas as pd
import pytest
import torch
from transformers.models.llama import modeling_llama

from kvcomp.evaluation.sweep import live_code
from kvcomp.evaluation.sweep.content_keys import code_and_state, fingerprint, table_rows
from kvcomp.evaluation.sweep.loaded_model import LoadedModel

LIBRARY = """
THRESHOLD = 0
def thresholded(prediction, references): return THRESHOLD
def make(function): return lambda prediction, references: function(prediction)
class Wrap:
    def __init__(self, function): self.function = function
    def __call__(self, prediction, references): return self.function(prediction)
"""
METRICS = {
    "cached helper": "@functools.cache\ndef helper(): return VALUE\nmetric = lambda p, r: helper()",
    "partial helper": "def f(): return VALUE\ng = functools.partial(f)\nmetric = lambda p, r: g()",
    "bound helper": "class A:\n def f(self): return VALUE\ng = A().f\nmetric = lambda p, r: g()",
    "slots": "class A:\n __slots__ = 'x',\n def __call__(s, p, r): return s.x\n"
    "metric = A(); metric.x = VALUE",
    "factory": "metric = library.make(lambda p: VALUE)",
    "wrapper": "metric = library.Wrap(lambda p: VALUE)",
    "constant": "library.THRESHOLD = VALUE; metric = library.thresholded",
    "table": "table = pd.DataFrame({'x': [VALUE]}); metric = lambda p, r: table.x[0]",
}


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("kvcomp._IMPORTED_AT", float("inf"))  # as if it had been there all along
    yield importlib.import_module("library")
    del sys.modules["library"]


@pytest.mark.parametrize("name", METRICS)
def test_a_notebooks_metric_is_keyed_by_what_it_computes(library, name):
    def key(value):
        notebook = {"__name__": "__main__", "functools": functools, "library": library, "pd": pd}
        exec(METRICS[name].replace("VALUE", str(value)), notebook)
        assert notebook["metric"]("", []) == value
        return fingerprint(code_and_state(notebook["metric"]))

    assert key(0) == key(0) != key(1)


def test_equal_tables_have_one_key():
    table = pd.DataFrame({"a": [1, 2], "b": [{8, 0}, {1}]})
    rebuilt = pd.DataFrame({"a": [1, 2]}).assign(b=[{0, 8}, {1}])
    assert fingerprint(table_rows(table)) == fingerprint(table_rows(rebuilt))
    assert live_code.described(table, ()) == live_code.described(rebuilt.copy(), ())


def set_forward_under_accelerate(layer, patch):
    layer.mlp._hf_hook, layer.mlp.forward = object(), lambda x: x


def replace_rotation(layer, patch):
    disguised = functools.wraps(modeling_llama.rotate_half)(lambda x: x)
    patch.setattr(modeling_llama, "rotate_half", disguised)


EDITS = [
    lambda layer, _: setattr(layer.self_attn, "scaling", 0.01),
    lambda layer, _: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    lambda layer, _: setattr(layer.mlp, "direction", torch.ones(3)),
    lambda layer, _: layer.register_buffer("mask", torch.ones(3), persistent=False),
    set_forward_under_accelerate,
    replace_rotation,
]


@pytest.mark.parametrize("edit", EDITS)
def test_a_model_is_keyed_by_edits_that_change_no_weight(pipe, edit, monkeypatch):
    def key(model):
        return fingerprint(LoadedModel(model, pipe.tokenizer).edits())

    before = key(pipe.model)
    assert key(copy.deepcopy(pipe.model).train()) == before
    edit(pipe.model.model.layers[1], monkeypatch)
    assert key(pipe.model) != before


def test_a_hook_that_mentions_the_model_does_not_read_its_weights_again(pipe, monkeypatch):
    notebook, read = {"__name__": "__main__", "model": pipe.model, "vector": torch.ones(64)}, []
    exec("def steer(_, __, output): return output + vector.to(model.device)", notebook)
    pipe.model.model.layers[0].mlp.register_forward_hook(notebook["steer"])
    monkeypatch.setattr(live_code, "_fingerprint", lambda item: read.append(item))
    list(LoadedModel(pipe, None).edits())
    assert len(read) == 1 and read[0] is notebook["vector"]
