"""Gradients of ours and of the stock model, as one flat tensor each."""

import torch
import torch.nn.functional as F
import transformers

import kvcomp
from tests.support import reference
from tests.support.runs import CACHE, kept_sets
from tests.support.tiny import random_ids, tiny_tokenizer

CONTEXT = 30
IDS = random_ids(1, CONTEXT + 7)
CALLS = [CONTEXT, 4, 1, 2]
TOKENIZER = tiny_tokenizer()


def gradient(logits, parameters):
    """Of a loss that every logit has a part in."""
    loss = F.cross_entropy(logits, random_ids(len(logits), seed=5))
    found = torch.autograd.grad(loss, list(parameters), materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


def assert_equal_gradients(actual, expected):
    assert expected.norm() > 1e-3
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def run(model, press, backend=None, cache=None, calls=CALLS):
    """The logits after the context, the evictions that they came after, and the cache.

    With no `backend`, it is the default one of a model that uses SDPA.
    """
    model.set_attn_implementation("sdpa" if backend is None else "eager")
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    logits, evictions, seen = [], [], 0
    with press(model, backend=backend, tokenizer=TOKENIZER):
        for ids in IDS.split(calls, dim=1):
            logits.append(model(ids, **{CACHE: cache}).logits[0])
            seen += ids.shape[1]
            evictions.append((seen, kept_sets(model, cache)))
    model.set_attn_implementation("eager")  # for the reference
    return torch.cat(logits[1:]), evictions, cache


def masked_logits(model, evictions, ids=IDS, context=CONTEXT):
    """The reference, with the gradients of this very model, whose attention must be eager."""
    return reference.masked_logits(model, ids, evictions)[context:]


def edited_logits(model, edit):
    """The stock model, on a stock cache in which `edit` has replaced the context's entries.

    `edit(index, keys, values)` gives keys, values and what to add to the mask, `[H, T]`.
    """
    cache, added = transformers.DynamicCache(), {}
    model(IDS[:, :CONTEXT], **{CACHE: cache})
    for index, layer in enumerate(cache.layers):
        keys, values, added[index] = edit(index, layer.keys[0], layer.values[0])
        layer.keys, layer.values = keys[None], values[None]

    def add(module, args, kwargs):
        own = F.pad(added[module.layer_idx], (0, IDS.shape[1] - CONTEXT)).repeat_interleave(2, 0)
        return args, {**kwargs, "attention_mask": kwargs["attention_mask"] + own[:, None]}

    modules = reference.attention_modules(model).values()
    hooks = [module.register_forward_pre_hook(add, with_kwargs=True) for module in modules]
    logits = model(IDS[:, CONTEXT:], **{CACHE: cache}).logits[0]
    for hook in hooks:
        hook.remove()
    return logits


def hidden(evictions, index):
    """`[H, T]`: -inf for what the prefill evicted, and else 0."""
    kept = evictions[0][1][index]
    visible = torch.stack([torch.isin(torch.arange(CONTEXT), torch.tensor(x)) for x in kept])
    return torch.where(visible, 0.0, -torch.inf)


def largest_saved(function):
    """The most numbers in any tensor that autograd saves while `function` runs."""
    sizes = [0]

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function()
    return max(sizes)


class Step(kvcomp.Press):
    """A press whose `compress` is the given function."""

    edits = True

    def __init__(self, step):
        self.step = step

    def compress(self, layer):
        return self.step(layer)
