"""One layer on its way to being stored, as its chunks are chosen from and fitted in turn."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import HalfCodec, LayerView, RotatedCodec
from presses.fitting.least_squares import fitted
from presses.fitting.offsets import as_constant_offset
from presses.fitting.references import References


class Draft:
    def __init__(self, layer: LayerView, key_bits: int | None, value_bits: int | None) -> None:
        """A side without bits stays as it is. Keys are coded first, so that the fit sees that."""
        self._layer, self._value_bits = _coded(layer, "keys", key_bits), value_bits
        self._keep_mask = torch.zeros_like(layer.positions, dtype=torch.bool)
        self._fits: list[tuple[Tensor, Tensor, Tensor]] = []  # slots, added bias and values

    def keep(self, mask: Tensor) -> None:
        self._keep_mask |= mask

    def fit(self, mask: Tensor, longest: int, references: References) -> None:
        """Fit the entries that `mask` marks, which are at most `longest` in a head."""
        layer = self._layer
        slots = (~mask).argsort(dim=1, stable=True)[:, :longest]
        present = mask.gather(1, slots)
        keys, values = (x.take_along_dim(slots[..., None], 1) for x in (layer.keys, layer.values))
        positions = layer.positions.gather(1, slots).where(present, -1)[:, None, None]
        logits = layer.logits(references.queries, keys) + layer.bias.gather(1, slots)[:, None, None]
        logits = logits.float().masked_fill_(positions < references.oldest, -torch.inf)
        added_bias, values = fitted(references, logits, values)
        self._fits.append((slots.where(present, mask.shape[1]), added_bias, values.to(keys.dtype)))

    def result(self) -> LayerView:
        layer = self._layer
        # One more slot takes what was fitted for no entry.
        bias, values = F.pad(layer.bias.float(), (0, 1)), F.pad(layer.values, (0, 0, 0, 1))
        for slots, added_bias, own in self._fits:
            bias.scatter_add_(1, slots, added_bias)
            values.scatter_(1, slots[..., None].expand_as(own), own)
        values, bias = values[:, :-1], bias[:, :-1].half()
        if self._fits:
            values = as_constant_offset(values, layer.values)
            bias = as_constant_offset(bias, layer.bias)
        layer = layer.edit(values=values, bias=bias)
        return _coded(layer.keep(self._keep_mask), "values", self._value_bits)


@torch.no_grad()
def fit_chunk(
    drafts: Mapping[int, Draft], masks: Mapping[int, Tensor], references: Mapping[int, References]
) -> None:
    """Fit the entries that `masks` mark in each layer, with one wait for the device."""
    counts = [masks[index].sum(1).max() for index in drafts]
    longests = torch.stack([count.to(counts[0].device) for count in counts]).tolist()
    for (index, draft), longest in zip(drafts.items(), longests, strict=True):
        if longest:
            draft.fit(masks[index], longest, references[index])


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
