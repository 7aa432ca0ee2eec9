"""Reading a model's weights, which a quantiser or an adapter may have made into anything."""

import torch
from torch import nn

from kvcomp.model.parts import ModelParts


def embedding_format(parts: ModelParts) -> tuple[int, torch.dtype]:
    """The width and the dtype of a token's embedding.

    A quantised table's weight has others, and an adapted table may build a copy when it is read.
    """
    table = parts.root.get_input_embeddings()
    weight = table._parameters.get("weight")
    is_plain = isinstance(table, nn.Embedding) and type(weight) is nn.Parameter
    if is_plain and weight.is_floating_point() and weight.element_size() > 1:
        return weight.shape[1], weight.dtype
    with torch.no_grad():  # `forward`, as a hook on the table may be waiting for the real input
        one = table.forward(torch.zeros(1, 1, dtype=torch.long, device=parts.input_device))
    return one.shape[-1], one.dtype
