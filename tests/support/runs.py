"""Short ways to drive the engine through its public names."""

import gc
import types

import torch
import transformers

import kvcomp
from presses import AdaKVPress, KeyDiffPress
from tests.support.reference import assert_equal_logits, attention_modules, reference_logits

CACHE = "past_key_values" if transformers.__version__ == "5.17.0" else "cache"
MASKED_BACKENDS = ["eager", "sdpa"]


def headwise(ratio=0.6):
    return AdaKVPress(KeyDiffPress(ratio), alpha_safeguard=0.1)


class Scripted(kvcomp.Press):
    """Keeps exactly `kept[layer][kv_head]`."""

    def __init__(self, kept):
        self.kept = kept

    def compress(self, layer):
        rows = zip(layer.positions, self.kept[layer.index], strict=True)
        return layer.keep(torch.stack([torch.isin(x, x.new_tensor(kept)) for x, kept in rows]))


@torch.no_grad()
def feed(model, cache, ids=None, **inputs):
    """Also the logits of a call that is compressed, which a user cannot read."""
    logits = model(ids, **{CACHE: cache}, **inputs).logits
    return getattr(logits, "_scores", logits)


def compress(model, press, ids=None, cache=None, backend=None, **inputs):
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    with press(model, backend=backend):
        feed(model, cache, ids, **inputs)
    return cache


def ask(model, cache, ids=None, backend=None, **inputs):
    with kvcomp.attach(model, backend=backend):
        return feed(model, cache, ids, **inputs)


def generate(model, cache, ids=None, count=4, **arguments):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, **arguments}
    return model.generate(ids, **{CACHE: cache}, **settings)


def kept_sets(model, cache, row=0, before=10**9):
    """`[layer][kv_head]`, as the reference takes them."""
    return {
        index: [
            [p for p in head if p < before] for head in kvcomp.kept_positions(cache, index)[row]
        ]
        for index in attention_modules(model)
    }


def go_on(model, cache, ids, backend=None, steps=3):
    """The logits of a many-token question and then `steps` single tokens."""
    pieces = [ids[:, :-steps], *ids[:, -steps:].split(1, dim=1)]
    return torch.cat([ask(model, cache, piece, backend) for piece in pieces], dim=1)


def check_against_reference(model, press, ids, length, backend=None, cache=None):
    cache = compress(model, press, ids[:, :length], cache, backend)
    kept = kept_sets(model, cache)
    expected = reference_logits(model, ids, [(length, kept)])[length:]
    assert_equal_logits(go_on(model, cache, ids[:, length:], backend)[0], expected)
    return kept


def left_pad(rows):
    width = max(map(len, rows))
    ids = torch.stack([torch.cat([row.new_zeros(width - len(row)), row]) for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    return ids, mask.to(ids.device)


def reachable_storages(root):
    """`{address: bytes}` of every tensor that the garbage collector can reach from an object."""
    seen, stack, storages = set(), [root], {}
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            assert item.grad_fn is None, "an autograd graph holds more"
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        else:
            stack += gc.get_referents(item)
    return storages


def model_state(model):
    """All that a `with` block may change on a model."""
    return [
        (name, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
        for name, m in model.named_modules()
    ], model.config.get_text_config()._attn_implementation
