"""What the stock model computes, as plain arrays for working a formula out by hand."""

from types import SimpleNamespace

import numpy as np
import torch
from transformers import DynamicCache

import kvcomp
from tests.support.reference import eager_twin
from tests.support.runs import CACHE


@torch.no_grad()
def stock_layers(model, ids):
    """For each layer: `keys` and `values` [H, T, D], and `attention` [H, G, T, T]."""
    cache = DynamicCache()
    output = eager_twin(model)(ids, output_attentions=True, **{CACHE: cache})
    return [
        SimpleNamespace(
            keys=layer.keys[0].double().numpy(),
            values=layer.values[0].double().numpy(),
            attention=weights[0].unflatten(0, (layer.keys.shape[1], -1)).double().numpy(),
        )
        for layer, weights in zip(cache.layers, output.attentions, strict=True)
    ]


def best(scores, count):
    return sorted(np.argsort(-np.asarray(scores), kind="stable")[:count].tolist())


def pooled(values, width):
    return np.convolve(values, np.ones(width) / width, mode="same")


def softmax(values):
    powers = np.exp(values - values.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def standardised(values):
    return (values - values.mean()) / values.std(ddof=1)


class Reading(kvcomp.Press):
    """Records `read(layer)` for each layer."""

    def __init__(self, read):
        self.read, self.found = read, {}

    def compress(self, layer):
        self.found[layer.index] = self.read(layer)
        return layer
