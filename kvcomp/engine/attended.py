"""One row of a layer that has just attended, and the `LayerView` that a press gets of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp.attention.rule import AttentionRule
from kvcomp.cache.dense import unpack
from kvcomp.cache.recent import TokenInputs
from kvcomp.cache.segment import Segment
from kvcomp.model.latent import joined_keys
from kvcomp.press.base import Press
from kvcomp.press.layer_inputs import LayerInputs, RecentTokens
from kvcomp.press.layer_view import LayerView


@dataclass(frozen=True, eq=False)
class AttendedLayer:
    """Padding is left out of everything here."""

    index: int
    rule: AttentionRule
    tail_keys: Tensor  # [H, T, D]: the row's newest entries, which are in no segment yet
    tail_values: Tensor
    new: TokenInputs  # of the tokens that this call fed
    future_mask: Tensor | None = None  # [Q, Q]
    presses: Sequence[Press | None] | None = None  # what a `forward_hook` asked to run instead

    def recent(self, seen: int, earlier: Sequence[TokenInputs] = ()) -> RecentTokens:
        queries, hidden_states = self.new
        if earlier:
            queries, hidden_states = map(torch.cat, zip(*earlier, self.new, strict=True))
        positions = torch.arange(seen - len(queries), seen, device=queries.device)
        queries = queries.movedim(0, 2)
        if self.rule.latent is not None:
            queries = self.rule.latent.absorbed(queries)
        return RecentTokens(queries, hidden_states, positions)


def view_of(
    inputs: LayerInputs, segments: Sequence[Segment], tail: AttendedLayer | None = None
) -> LayerView:
    """The entries of the segments, and then of the tail."""
    newest = None
    if tail is not None:
        heads, count = tail.tail_keys.shape[:2]
        positions = torch.arange(inputs.seen - count, inputs.seen, device=tail.tail_keys.device)
        newest = tail.tail_keys, tail.tail_values, positions.expand(heads, -1)
        if inputs.parts.layers[inputs.index].readers:  # they are yet to read these, press or none
            newest = newest[0].clone(), newest[1].clone(), newest[2]
    layer = unpack(segments, newest)
    lengths = {sum(own) for own in zip(*(x.lengths for x in segments), strict=True)}
    return LayerView(
        inputs.index,
        layer.keys if inputs.rule.latent is None else joined_keys(layer.keys, layer.values),
        layer.values,
        layer.positions,
        inputs.seen,
        slice(0, len(layer.keys)),
        layer.notes,
        inputs,
        _channels=layer.channels,
        _even_positions=layer.positions if len(lengths) <= 1 else None,
        _bias=layer.bias,
        _key_codes=layer.key_codes,
        _value_codes=layer.value_codes,
    )._marked_unedited()
