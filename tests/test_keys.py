"""Edits that must change the key of a function, a press or a model, and things that must not."""

import copy
import functools
import importlib
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kvcomp
import presses
from kvcomp import keys
from kvcomp.evaluation.sweep.identity import NO_EFFECT
from kvcomp.model.identity import edits_key, weights_key
from kvcomp.model.parts import ModelParts
from tests.support.tiny import tiny_model, tiny_tokenizer

LIBRARY = """
import torch
THRESHOLD, SETTINGS, VECTOR, UNUSED = 0, {"credit": [0]}, torch.zeros(3), 0
def thresholded(): return THRESHOLD
def credited(): return SETTINGS["credit"][0]
def steered(): return VECTOR[1].item()
def late():
    from library import THRESHOLD
    return THRESHOLD
def make(function): return lambda: function()
class Base:
    weight = 0
class Weighted(Base):
    def __call__(self): return self.weight
class Wrap:
    def __init__(self, function): self.function = function
    def __call__(self): return self.function()
"""
METRICS = {
    "cached helper": "@functools.cache\ndef helper(): return VALUE\nmetric = lambda: helper()",
    "partial helper": "def f(): return VALUE\ng = functools.partial(f)\nmetric = lambda: g()",
    "bound helper": "class A:\n def f(self): return VALUE\ng = A().f\nmetric = lambda: g()",
    "decorated": "@torch.no_grad()\ndef metric(): return VALUE",
    "slots": "class A:\n __slots__ = 'x',\n def __call__(s): return s.x\n"
    "metric = A(); metric.x = VALUE",
    "factory": "metric = library.make(lambda: VALUE)",
    "wrapper": "metric = library.Wrap(lambda: VALUE)",
    "named wrapper": "metric = functools.wraps(len)(library.Wrap(lambda: VALUE))",
    "file beside a log": "np.savetxt('x.txt', [VALUE])\n"
    "def metric(): Path('log').write_text(''); return np.loadtxt('x.txt')",
    "default": "x = VALUE\ndef metric(y=x): return y",
    "function attribute": "def metric(): return metric.x\nmetric.x = VALUE",
    "constant": "library.THRESHOLD = VALUE; metric = library.thresholded",
    "nested dict": "library.SETTINGS['credit'][0] = VALUE; metric = library.credited",
    "tensor": "library.VECTOR.data[1] = VALUE; metric = library.steered",
    "base class": "library.Base.weight = VALUE; metric = library.Weighted()",
    "through a module": "library.THRESHOLD = VALUE; metric = lambda: library.thresholded()",
    "late import": "library.THRESHOLD = VALUE; metric = library.late",
    "importlib": "library.THRESHOLD = VALUE\n"
    "metric = lambda: importlib.import_module('library').THRESHOLD",
    "getattr": "library.THRESHOLD = VALUE; metric = lambda: getattr(library, 'THRES' + 'HOLD')",
    "environment": "os.environ['CREDIT'] = 'VALUE'; metric = lambda: int(os.environ['CREDIT'])",
    "file": "Path('credit.txt').write_text('VALUE')\n"
    "metric = lambda: int(Path('credit.txt').read_text())",
    "file in a folder": "Path('d').mkdir(exist_ok=True); HOME = Path('d')\n"
    "(HOME / 'x.txt').write_text('VALUE'); metric = lambda: int((HOME / 'x.txt').read_text())",
    "array": "x = np.full(3, VALUE); metric = lambda: x[1]",
    "pattern": "import re; x = re.compile('VALUE'); metric = lambda: int(x.pattern)",
    "dict subclass": "import collections; x = collections.defaultdict(int, a=VALUE)\n"
    "metric = lambda: x['a']",
    "table": "table = pd.DataFrame({'x': [VALUE]}); metric = lambda: table.x[0]",
    "judge": "judge = torch.nn.Linear(1, 1, bias=False); judge.weight.data.fill_(VALUE)\n"
    "metric = lambda: judge(torch.ones(1)).item()",
}  # fmt: skip


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Runs source in a new notebook, which has imported a module `library` of the user's."""
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CREDIT", "")
    imported = {"library": importlib.import_module("library"), "pd": pd, "np": np, "Path": Path}
    imported |= {x.__name__: x for x in (functools, importlib, kvcomp, os, torch)}

    def run(source):
        exec(source, notebook := {"__name__": "__main__", **imported})
        return notebook

    yield run
    del sys.modules["library"]


@pytest.mark.parametrize("name", METRICS)
def test_a_function_is_keyed_by_what_it_computes(run_cell, name):
    def key(value):
        metric = run_cell(METRICS[name].replace("VALUE", str(value)))["metric"]
        assert metric() == value
        return keys.of_object(metric)

    assert key(0) == key(0) != key(1)


def test_docstrings_layout_and_what_is_not_read_do_not_count(run_cell):
    plain = "class A(kvcomp.Press):\n def f(self): return library.thresholded() + 1"
    edited = (
        "library.UNUSED = 1\n\nclass A(kvcomp.Press):\n 'A press.'\n def f(self):\n  'Adds.'\n"
        "  # one\n  return (library.thresholded()\n   + 1)"
    )
    assert keys.of_press(run_cell(plain)["A"]()) == keys.of_press(run_cell(edited)["A"]())


def test_a_file_that_code_only_writes_does_not_count(run_cell):
    metric = run_cell("LOG = 'log.txt'\ndef metric(): Path(LOG).write_text('scored')")["metric"]
    before = keys.of_object(metric)
    metric()
    assert keys.of_object(metric) == before


def test_a_file_that_is_replaced_while_code_runs_is_an_edit_and_a_filled_cache_is_none(run_cell):
    Path("gates.pt").write_text("first")
    metric = run_cell("seen = []\ndef f(): seen.append(Path('gates.pt').read_text())")["f"]
    found = []
    for content in ("first", "second", "second"):
        with keys.in_use(lambda: keys.of_object(metric)) as key:
            metric()
            Path("gates.pt").write_text(content)
        found.append(key)
    assert found[0] == found[1] != found[2]


def test_a_triton_kernel_is_keyed_by_its_function(run_cell):
    """This stand-in has what triton's `JITFunction` has: the function, and a lock."""

    def key(value):
        kernel = type("JITFunction", (), {"__module__": "triton.runtime.jit"})()
        kernel.fn, kernel.lock = run_cell(f"def f(): return {value}")["f"], threading.RLock()
        return keys.of_object([kernel])

    assert key(0) == key(0) != key(1)


def test_what_cannot_be_read_never_counts_as_unchanged(caplog):
    keys.objects._warn_of_unreadable.cache_clear()
    held = {"lock": threading.Lock(), "log": logging.getLogger("any")}
    assert keys.of_object(held) != keys.of_object(held)
    assert keys.of_object(held, "one sweep") == keys.of_object(held, "one sweep")
    assert caplog.text.count("cannot be compared") == 1


def test_equal_tables_have_one_key():
    table = pd.DataFrame({"a": [1, 2], "b": [{8, 0}, {1}]})
    assert keys.of_object(table) == keys.of_object(table[["a"]].assign(b=[{0, 8}, {1}]))


def built_in_keys():
    kinds = (getattr(presses, name) for name in presses.__all__)
    return [keys.of_press(x) for x in kinds if isinstance(x, type)]


def test_every_built_in_press_can_be_read_and_has_a_key_of_its_own():
    found = built_in_keys()
    assert found == built_in_keys() and len(set(found)) == len(found)


@pytest.mark.slow
def test_another_process_finds_the_same_keys():
    found = "built_in_keys(), keys_of(tiny_model(), tiny_tokenizer())"
    program = f"from tests.test_keys import *; print(({found}))"
    root = Path(__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True)
    assert printed.strip() == str((built_in_keys(), keys_of(tiny_model(), tiny_tokenizer())))


@pytest.mark.parametrize("owner", [presses.KnormPress, kvcomp.ScorerPress])
def test_a_method_that_is_set_from_outside_counts(monkeypatch, owner):
    found = {keys.of_press(presses.KnormPress)}
    for score in (lambda _, layer: layer.positions, lambda _, layer: -layer.positions):
        monkeypatch.setattr(owner, "score", score)
        found.add(keys.of_press(presses.KnormPress))
    assert len(found) == 3


def test_a_folder_that_only_a_default_names_counts(run_cell, tmp_path):
    (tmp_path / "gates").mkdir()
    build, found = run_cell("def press(weights='gates'): return kvcomp.Press()")["press"], []
    for content in "010":
        (tmp_path / "gates" / "heads").write_text(content)
        found.append(keys.of_press(build))
    assert found[0] == found[2] != found[1]


def test_one_byte_anywhere_in_a_large_file_counts(tmp_path):
    with (path := tmp_path / "weights").open("wb") as file:
        file.truncate(2**27)
    before = keys.of_files([path])
    with path.open("r+b") as file:
        file.seek(2**16 + 5)
        file.write(b"1")
    assert keys.of_files([path]) != before


def test_of_kvcomp_only_the_code_behind_a_row_counts(tmp_path, monkeypatch):
    counts = {"engine/decode": True, "a_new/kernel": True, "evaluation/results/plots/style": False}
    monkeypatch.setattr(kvcomp, "_IMPORTED_AT", float("inf"))
    key = functools.partial(keys.of_kvcomp.__wrapped__, *NO_EFFECT, home=tmp_path)
    for name, matters in counts.items():
        (file := tmp_path / f"{name}.py").parent.mkdir(parents=True)
        file.write_text("x = 1")
        before = key()
        file.write_text('"""Documented."""\nx = (1)  # and commented')
        assert key() == before
        file.write_text("x = 2")
        assert (key() != before) == matters, name
    unedited = key()
    monkeypatch.setattr(kvcomp, "_IMPORTED_AT", 0.0)
    assert key() != unedited, "files that are newer than the process may not be what runs"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_tensor_is_keyed_by_every_value_and_its_place(dtype):
    weight = (torch.randn(256, 256, generator=torch.Generator().manual_seed(0)) * 30).to(dtype)
    edited = [weight.clone() for _ in range(5)]
    edited[0][131, 77] += 1
    edited[1][-1, -1] += 1
    edited[2][:, 7] *= -1  # only the top bit of some words changes
    edited[3][[3, 4]] = weight[[4, 3]]
    edited[4][:, [8, 16]] = weight[:, [16, 8]]
    found = set(map(keys.of_object, [weight, weight.T, -weight, weight.view(128, 512), *edited]))
    assert len(found) == 9
    shifted = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view(256, 256)
    assert {keys.of_object(x) for x in (shifted, weight.T.contiguous().T)} == {
        keys.of_object(weight)
    }


def test_the_weights_digest_notices_tuning_that_keeps_every_sum(model):
    before = kvcomp.weights_digest(model)
    assert kvcomp.weights_digest(copy.deepcopy(model)) == before
    weight = model.lm_head.weight.data
    weight[[3, 4]] = weight[[4, 3]]
    assert kvcomp.weights_digest(model) != before


def keys_of(model, tokenizer):
    parts = ModelParts.of(model)
    return weights_key(parts), edits_key(parts, tokenizer)


def forward_under_accelerate(model, patch):
    mlp = model.model.layers[1].mlp
    mlp._hf_hook, mlp._old_forward, mlp.forward = object(), lambda x: x, mlp.forward


def replaced_rotation(model, patch):
    disguised = functools.wraps(modeling_llama.rotate_half)(lambda x: x)
    patch.setattr(modeling_llama, "rotate_half", disguised)


def hook_on_every_module(model, patch):
    patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, lambda m, x, y: y)


EDITS = {
    "scale": lambda m, _: setattr(m.model.layers[1].self_attn, "scaling", 0.01),
    "module": lambda m, _: setattr(m.model.layers[1].mlp, "act_fn", torch.nn.Tanh()),
    "tensor": lambda m, _: setattr(m.model.norm, "direction", torch.ones(3)),
    "array": lambda m, _: setattr(m.model.norm, "direction", np.ones(3)),
    "buffer": lambda m, _: m.model.rotary_emb.inv_freq.mul_(1.1),
    "rounded buffer": lambda m, _: m.model.rotary_emb.bfloat16(),
    "config": lambda m, _: setattr(m.config, "final_logit_softcapping", 3.0),
    "generation": lambda m, _: setattr(m.generation_config, "repetition_penalty", 2.0),
    "one value": lambda m, _: m.lm_head.weight.data[200, 3].add_(1e-6),
    "forward": lambda m, _: setattr(m.model.norm, "forward", torch.no_grad()(lambda x: x)),
    "class": lambda m, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda s, x: x),
    "accelerate": forward_under_accelerate,
    "rotation": replaced_rotation,
    "global hook": hook_on_every_module,
}


@pytest.mark.parametrize("name", EDITS)
def test_a_model_is_keyed_by_any_edit(pipe, name, monkeypatch):
    before = keys_of(pipe.model, pipe.tokenizer)
    pipe("Running it is no edit.", question="?", max_new_tokens=1)
    assert keys_of(copy.deepcopy(pipe.model).train(), tiny_tokenizer()) == before
    EDITS[name](pipe.model, monkeypatch)
    assert keys_of(pipe.model, pipe.tokenizer) != before


def test_a_model_that_is_yet_to_be_loaded_has_its_patches(monkeypatch):
    before = keys.patches_of_transformers()
    EDITS["class"](None, monkeypatch)
    assert keys.patches_of_transformers().keys() - before.keys() == {"LlamaMLP.forward"}


def test_a_private_attribute_counts_if_a_hook_reads_it(model):
    norm = model.model.norm
    norm.register_forward_hook(lambda module, _, output: output * module._gain)
    found = []
    for norm._gain, norm._unread in ((1, 1), (1, 2), (2, 2)):
        found.append(keys.of_model(model))
    assert found[0] == found[1] != found[2]


HOOKS = {
    "lambda m, x, y: seen.append(y.detach().shape)": False,
    "lambda m, x, y: named.update({m.layer_idx: y})": False,
    "def hook(m, x, y): named[m.layer_idx] = y[0].clone()": False,
    "def hook(m, x, y):\n if len(seen) > 3: raise KeyError": False,
    "def hook(m, x, y):\n global n; n = os.times(), x[0].shape": False,
    "lambda m, x, y: seen.extend(x[0][0].tolist())": False,
    "lambda m, x, y: seen.append(tokenizer.decode(x[0][0]))": False,
    "lambda m, x, y: named.setdefault(m.layer_idx, []).append(y)": False,
    "def hook(m, x, y): seen.append([round(np.abs(z.numpy()).max(), 2) @ gain for z in y])": False,
    "def hook(m, x, y):\n global last; last = torch.nn.functional.softmax(y, -1)": False,
    "class A:\n def __call__(self, m, x, y): self.last = y.cpu()\nhook = A()": False,
    "class A:\n def __call__(self, m, x, y): m.last = y\nhook = A()": True,
    "class A:\n def add(s, y): y += 1\n def __call__(s, m, x, y): s.add(y)\nhook = A()": True,
    "def hook(m, x, y): [z.mul_(2) for z in y]": True,
    "def hook(m, x, y): [library.thresholded(z) for z in y]": True,
    "def hook(m, x, y): torch.nn.functional.relu(y, inplace=True)": True,
    "def hook(m, x, y): y.numpy().fill(0)": True,
    "def turn_up(): gain.mul_(2)\ndef hook(m, x, y): turn_up()": True,
    "def hook(m, x, y): gain.mul_(2)": True,
    "lambda m, x, y: seen.append(y) or torch.abs(y)": True,
    "lambda m, x, y: y.add(1)": True,
    "lambda m, x, y: seen.append(y.mul_(2))": True,
    "def hook(m, x, y): y += 1": True,
    "def hook(m, x, y): y[0] = 0": True,
    "def hook(m, x, y): y[:2] = 0": True,
    "def hook(m, x, y): y[seen] = 0": True,
    "def hook(m, x, y): m.scaling = 0": True,
    "def hook(m, x, y): torch.neg(y, out=y)": True,
    "def hook(m, x, y): library.thresholded(y)": True,
    "def hook(m, x, kwargs): kwargs.update(attention_mask=None)": True,
    "def hook(m, x, y): return y if seen else None": True,
}


@pytest.mark.parametrize("source", HOOKS)
def test_a_hook_counts_unless_it_only_watches(run_cell, source):
    cell = run_cell(
        "seen, named, gain = [], {}, torch.ones(1)\n" + source.replace("lambda", "hook = lambda")
    )
    cell["tokenizer"] = tiny_tokenizer()
    (layer := torch.nn.Linear(1, 1)).register_forward_hook(cell["hook"])
    assert ("code" in keys.of_model(layer)) == HOOKS[source]


def test_an_observer_counts_where_another_hook_could_read_its_notes():
    layers, seen, found = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(3))), [], []
    layers[2].register_forward_hook(lambda m, x, y: seen[-1])
    for source in layers[:2]:
        with source.register_forward_hook(lambda m, x, y: seen.append(y)):
            found.append(keys.of_model(layers))
    assert found[0] != found[1]


def test_offloaded_weights_are_read_where_they_rest(model_folder, tmp_path):
    places = {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    places |= {"model.embed_tokens": "disk", "model.layers": "disk"}
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, model_folder)
    offloaded = load(device_map=places, offload_folder=tmp_path)
    assert offloaded.model.layers[0].mlp.up_proj.weight.is_meta
    assert keys.of_model(offloaded) == keys.of_model(load())
