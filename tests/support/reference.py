"""What a right answer is. This file shares no code with the engine.

The stock model runs once, with eager attention and no cache, over the whole sequence. In each
layer a mask per head hides the evicted tokens from the rows that came after their eviction.
"""

import contextlib
import copy

import torch
import transformers


def attention_modules(model):
    return {
        module.layer_idx: module
        for module in model.get_decoder().modules()
        if type(module).__name__.endswith("Attention") and hasattr(module, "layer_idx")
    }


def eager_twin(model):
    twin = copy.deepcopy(model).float()
    twin.set_attn_implementation("eager")
    return twin


@torch.no_grad()
def reference_logits(model, ids, evictions=(), **inputs):
    """`[tokens, vocabulary]` for one row.

    Each eviction is `(length, kept)`: after `length` tokens, `kept[layer][kv_head]` remained.
    """
    return masked_logits(eager_twin(model), ids, evictions, **inputs)


def masked_logits(model, ids, evictions, **inputs):
    """The reference on this very model, in its own precision and with its gradients."""
    if ids is not None:
        inputs["input_ids"] = ids.view(1, -1)
    heads = model.config.get_text_config().num_attention_heads

    def hide(module, args, kwargs):
        stock = kwargs["attention_mask"]
        mask = stock.expand(1, heads, -1, -1).clone()
        for length, kept in evictions:
            by_head = kept[module.layer_idx]
            for head in range(heads):
                gone = sorted(set(range(length)) - set(by_head[head * len(by_head) // heads]))
                mask[0, head, length:, gone] = torch.finfo(mask.dtype).min
        return args, {**kwargs, "attention_mask": mask}

    with contextlib.ExitStack() as hooks:
        for module in attention_modules(model).values():
            hooks.enter_context(module.register_forward_pre_hook(hide, with_kwargs=True))
        return model(**inputs, use_cache=False).logits[0]


@torch.no_grad()
def reference_logits_over(model, stored, length, ids):
    """`[tokens, vocabulary]` for `ids` after a context of `length` tokens that a press has edited.

    `stored[layer]` has the `keys`, `values`, `positions` and `bias` that the press left, decoded.
    """
    model, cache, added = eager_twin(model), transformers.DynamicCache(), {}
    for index, layer in stored.items():
        heads, slots = (layer.positions >= 0).nonzero().T
        places = heads, layer.positions[heads, slots]
        keys, values = (torch.zeros(len(x), length, x.shape[2]) for x in (layer.keys, layer.values))
        keys[places], values[places] = (x[heads, slots].float() for x in (layer.keys, layer.values))
        cache.update(keys[None], values[None], index)
        added[index] = torch.zeros(len(keys), length + len(ids))
        added[index][:, :length] = -torch.inf
        added[index][places] = layer.bias[heads, slots].float()

    def add(module, args, kwargs):
        own = added[module.layer_idx]
        own = own.repeat_interleave(model.config.num_attention_heads // len(own), 0)
        return args, {**kwargs, "attention_mask": kwargs["attention_mask"] + own[:, None]}

    for module in attention_modules(model).values():
        module.register_forward_pre_hook(add, with_kwargs=True)
    name = "past_key_values" if transformers.__version__ == "5.17.0" else "cache"
    return model(ids[None], **{name: cache}).logits[0]


def reference_greedy(model, ids, evictions, count, **inputs):
    """The next `count` tokens, each from a fresh pass over everything."""
    ids = ids.flatten()
    for _ in range(count):
        best = reference_logits(model, ids, evictions, **inputs)[-1].argmax()
        ids = torch.cat([ids, best[None]])
    return ids[-count:].tolist()


def assert_equal_logits(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected.cpu(), atol=1e-4, rtol=0)
