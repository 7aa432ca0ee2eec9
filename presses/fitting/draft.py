"""One layer on its way to being stored, as its chunks are chosen from and fitted in turn."""

from collections.abc import Mapping, Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import HalfCodec, LayerView, RotatedCodec
from presses._maths import head_tiles
from presses.fitting.least_squares import fitted
from presses.fitting.references import References


class Draft:
    def __init__(self, layer: LayerView, key_bits: int | None, value_bits: int | None) -> None:
        """A side without bits stays as it is. Keys are coded first, so that the fit sees that."""
        self._layer, self._value_bits = _coded(layer, "keys", key_bits), value_bits
        self._keep_mask = torch.zeros_like(layer.positions, dtype=torch.bool)
        self._fits: list[
            tuple[slice, Tensor, Tensor, Tensor]
        ] = []  # heads, slots, added bias and values

    def keep(self, mask: Tensor) -> None:
        self._keep_mask |= mask

    def fit(self, mask: Tensor, counts: Sequence[int], references: References) -> None:
        """Fit the entries that `mask` marks, of which each head has `counts`."""
        layer, marked_first = self._layer, (~mask).argsort(dim=1, stable=True)
        queries, bias = references.queries.shape[1:3].numel(), layer.bias
        for heads in head_tiles(len(mask), queries * max(counts), mask.device):
            if not (longest := max(counts[heads])):
                continue
            slots, own = marked_first[heads, :longest], References(*(x[heads] for x in references))
            present = mask[heads].gather(1, slots)
            keys, values = (
                x[heads].take_along_dim(slots[..., None], 1) for x in (layer.keys, layer.values)
            )
            positions = layer.positions[heads].gather(1, slots).where(present, -1)[:, None, None]
            logits = layer.logits(own.queries, keys) + bias[heads].gather(1, slots)[:, None, None]
            logits = logits.float().masked_fill_(positions < own.oldest, -torch.inf)
            added_bias, values = fitted(own, logits, values)
            slots = slots.where(present, mask.shape[1])
            self._fits.append((heads, slots, added_bias, values.to(keys.dtype)))

    def result(self) -> LayerView:
        layer = self._layer
        # One more slot takes what was fitted for no entry.
        bias, values = F.pad(layer.bias.float(), (0, 1)), F.pad(layer.values, (0, 0, 0, 1))
        for heads, slots, added_bias, own in self._fits:
            bias[heads].scatter_add_(1, slots, added_bias)
            values[heads].scatter_(1, slots[..., None].expand_as(own), own)
        values, bias = values[:, :-1], bias[:, :-1].half()
        # A fit has no gradient. Storing it without one has a backward pass through it refused.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._fits):
            values, bias = (x.detach() if self._fits else x for x in (values, bias))
            layer = layer.edit(values=values, bias=bias)
        return _coded(layer.keep(self._keep_mask), "values", self._value_bits)


@torch.no_grad()
def fit_chunk(
    drafts: Mapping[int, Draft], masks: Mapping[int, Tensor], references: Mapping[int, References]
) -> None:
    """Fit the entries that `masks` mark in each layer, with one wait for the device."""
    sums = [masks[index].sum(1) for index in drafts]
    counts = iter(torch.cat([own.to(sums[0].device) for own in sums]).tolist())
    for index, draft in drafts.items():
        draft.fit(masks[index], list(islice(counts, len(masks[index]))), references[index])


def check_bits(**widths: int | None) -> None:
    for name, bits in widths.items():
        if bits is not None and (type(bits) is not int or not 2 <= bits <= 8):
            raise ValueError(f"{name} must be None, or a whole number from 2 to 8; got {bits!r}.")


def _coded(layer: LayerView, side: str, bits: int | None) -> LayerView:
    """The first token takes so much attention that it stays in 16 bits."""
    if bits is None:
        return layer
    layer = layer.encode(**{side: HalfCodec()}, where=layer.positions == 0)
    return layer.encode(**{side: RotatedCodec(bits)}, where=layer.positions > 0)
