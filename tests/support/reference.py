"""What a right answer is. This file shares no code with the engine.

The stock model runs once, with eager attention and no cache, over the whole sequence. In each
layer a mask per head hides the evicted tokens from the rows that came after their eviction.
"""

import contextlib
import copy

import torch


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
    model = eager_twin(model)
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


def reference_greedy(model, ids, evictions, count, **inputs):
    """The next `count` tokens, each from a fresh pass over everything."""
    ids = ids.flatten()
    for _ in range(count):
        best = reference_logits(model, ids, evictions, **inputs)[-1].argmax()
        ids = torch.cat([ids, best[None]])
    return ids[-count:].tolist()


def assert_equal_logits(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected.cpu(), atol=1e-4, rtol=0)
