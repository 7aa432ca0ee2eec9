"""One row of a layer that has just attended, and the `LayerView` that a press gets of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.rule import AttentionRule
from kvcomp.cache.recent import TokenInputs
from kvcomp.cache.segment import Segment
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
        return RecentTokens(queries.movedim(0, 2), hidden_states, positions)


def view_of(
    inputs: LayerInputs, segments: Sequence[Segment], tail: AttendedLayer | None = None
) -> LayerView:
    """The segments and then the tail. Only the first segment may be uneven, or have notes."""
    pieces = [segment.padded() for segment in segments]
    if tail is not None:
        heads, count = tail.tail_keys.shape[:2]
        positions = torch.arange(inputs.seen - count, inputs.seen, device=tail.tail_keys.device)
        pieces.append((tail.tail_keys, tail.tail_values, positions.expand(heads, -1)))
    keys, values, positions = (
        torch.cat(piece, dim=1) if len(piece) > 1 else piece[0]
        for piece in zip(*pieces, strict=True)
    )
    noted = segments[0].padded_notes() if segments else {}
    notes = {
        name: F.pad(note, (0, keys.shape[1] - note.shape[1]), value=torch.nan)
        for name, note in noted.items()
    }
    channels = segments[0].channels if segments and len(pieces) == 1 else None
    heads_slice = slice(0, len(keys))
    return LayerView(
        inputs.index, keys, values, positions, inputs.seen, heads_slice, notes, inputs,
        _channels=channels, _even_positions=positions if all(x.is_even for x in segments) else None,
    )  # fmt: skip
