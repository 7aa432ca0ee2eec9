"""What a right answer is under a selector. This file shares no code with the engine.

The stock model runs once, with eager attention and no cache. Each query that follows the context
gets a mask of its own, from a formula that sees one query and one head at a time.
"""

import sys
from dataclasses import dataclass
from unittest import mock

import torch

import kvcomp
from tests.support.reference import attention_modules, eager_twin


@torch.no_grad()
def selected_logits(model, ids, length, choose, stored=None, first=None):
    """`[tokens, vocabulary]` for `ids`, of which the first `length` are the context.

    `choose(layer, head, queries [G, D], keys [n, D])` gives a mask `[G or 1, n]` of what is read,
    or numbers to add to the logits, or None for everything. The last key is the query's own.
    It is asked from position `first` on, which is by default `length`. `stored[layer]` has the
    `keys`, `values`, `positions` and `bias` that a press left of the context, decoded.
    """
    model = eager_twin(model)
    modeling = sys.modules[type(next(iter(attention_modules(model).values()))).__module__]
    stock, first = modeling.eager_attention_forward, length if first is None else first

    def attention(module, query, key, value, attention_mask, **options):
        before = stock(module, query, key, value, attention_mask, **options)[0]
        key, value, heads = key.clone(), value.clone(), key.shape[1]
        added = torch.zeros(heads, query.shape[1] // heads, len(ids), len(ids))
        for head, queries in enumerate(query[0].unflatten(0, (heads, -1))):
            held = torch.arange(len(ids))
            if stored is not None:
                layer = stored[module.layer_idx]
                own = layer.positions[head] >= 0
                kept = layer.positions[head, own]
                key[0, head, kept] = layer.keys[head, own]
                value[0, head, kept] = layer.values[head, own]
                added[head, ..., :length] = -torch.inf
                added[head, ..., kept] = layer.bias[head, own].float()
                held = torch.cat([kept, held[length:]])
            for position in range(first, len(ids)):
                seen = held[held <= position]
                chosen = choose(module.layer_idx, head, queries[:, position], key[0, head, seen])
                if chosen is not None:
                    is_mask = chosen.dtype == torch.bool
                    added[head, :, position, seen] += chosen.float().log() if is_mask else chosen
        mask = attention_mask + added.flatten(0, 1).clamp(min=-1e30)
        after = stock(module, query, key, value, mask, **options)[0]
        return torch.cat([before[:, :length], after[:, length:]], dim=1), None

    with mock.patch.object(modeling, "eager_attention_forward", attention):
        return model(ids[None], use_cache=False).logits[0]


@dataclass
class MeanPages(kvcomp.SelectorPress):
    """The simplest selector with an index: it scores a page by its mean key."""

    page_size: int = 4
    by_group: bool = False
    takes_any_size = True

    def index(self, pages):
        return {"mean": pages.keys.mean(3)}

    def select(self, step):
        scores = torch.einsum("bhgqd,bhpd->bhgqp", step.queries, step.index["mean"])
        return step.top(scores.sum(2, keepdim=True) if self.by_group else scores)

    def formula(self, layer, head, queries, keys):
        """For `selected_logits`."""
        size, count = self.page_size, len(keys)
        budget = self.budget or kvcomp.kept_count(count, self.compression_ratio)
        if layer < self.dense_layers or count <= budget:
            return None
        scores = torch.stack([queries @ page.mean(0) for page in keys.split(size)], dim=1)
        scores = scores.sum(0, keepdim=True) if self.by_group else scores
        if count % size:
            scores[:, -1] = torch.inf
        ranks = scores.argsort(descending=True).argsort()
        return (ranks < max(1, budget // size)).repeat_interleave(size, dim=1)[:, :count]
