"""A call's tokens lie end to end. Attention takes them in blocks `[rows, tokens]`.

A step has one block for the rows that feed a single token, and one for the questions of the rows
that have just joined. A prefill has a block for each context.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvcomp.attention.interface import Layout
from kvcomp.cache.reads import Reads
from kvcomp.cache.row_table import Row, RowTable
from kvcomp.cache.transfer import upload


def by_token(tensor: Tensor) -> Tensor:
    """`[B, ..., Q, D]` as `[B * Q, ..., D]`."""
    return tensor.squeeze(-2) if tensor.shape[-2] == 1 else tensor.movedim(-2, 1).flatten(0, 1)


def counting_from(firsts: ArrayLike, counts: ArrayLike) -> np.ndarray:
    """`counts[i]` consecutive numbers from each `firsts[i]` on, laid end to end."""
    counts = np.asarray(counts)
    ends = counts.cumsum()
    return np.repeat(np.asarray(firsts) + counts - ends, counts) + np.arange(ends[-1])


def last_tokens(starts: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    """Among a call's, where row `i` has those from `starts[i]` up to `starts[i + 1]`."""
    return counting_from(np.subtract(starts[1:], counts), counts)


class Block:
    def __init__(
        self,
        rows: Sequence[Row],
        counts: Sequence[int],
        start: int,
        table: RowTable | None,
        device: torch.device,
        call_shape: tuple[int, int],
    ) -> None:
        """The rows feed `counts` tokens, from the call's token `start` on.

        Without a table there is one row, whose new tokens are its whole tail.
        """
        self._tokens, self._shape = slice(start, start + sum(counts)), (len(rows), max(counts))
        # As in most steps. Tensors then pass as they are, since even a view costs the host time.
        self.is_whole_call = self._shape == call_shape
        self.reads = Reads([rows[0].stacks]) if table is None else table.reads(rows)
        new = np.array(counts)
        held, seen = new + [row.tail_length for row in rows], new + [row.seen for row in rows]
        self._tail_length, is_even = int(held.max()), min(counts) == self._shape[1]
        query_positions = _newest_positions(new, seen)
        self.layout = Layout(
            upload(query_positions, device),
            upload(_newest_positions(held, seen), device),
            span=int(seen.max()),
            padded=not is_even or int(held.min()) < self._tail_length,
        )

        slots = [row.slot for row in rows]
        self._slots: slice | Tensor | None = None
        if table is not None:
            in_order = slots == list(range(slots[0], slots[0] + len(slots)))
            self._slots = slice(slots[0], slots[-1] + 1) if in_order else upload(slots, device)
        # Where rows differ in length: each place's token, and each token's place.
        self._padding: tuple[Tensor, Tensor] | None = None
        if not is_even:
            real = query_positions.flatten() >= 0
            self._padding = upload(real.cumsum() - 1, device), upload(real.nonzero()[0], device)

    def queries(self, queries: Tensor) -> Tensor:
        """`[B, H, G, Q, D]` from the call's own, which have the shape of its ids."""
        if self.is_whole_call:
            return queries
        queries = by_token(queries)[self._tokens]
        if self._padding is not None:
            queries = queries.index_select(0, self._padding[0].to(queries.device))
        return queries.unflatten(0, self._shape).movedim(1, 3)

    def tails(
        self, keys: Tensor, values: Tensor, buffers: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """Keys and values `[B, H, T, D]`, from the call's own or from the table's buffers."""
        if self._slots is None or buffers is None:
            keys, values = (x[None, self._tokens].transpose(1, 2) for x in (keys, values))
            return keys, values
        slots = self._slots if isinstance(self._slots, slice) else self._slots.to(keys.device)
        return buffers[0][slots, :, : self._tail_length], buffers[1][slots, :, : self._tail_length]

    def tokens_of(self, output: Tensor) -> Tensor:
        """`[tokens, H, G, D]` from `[B, H, G, Q, D]`, without the padding."""
        output = by_token(output)
        if self._padding is None:
            return output
        return output.index_select(0, self._padding[1].to(output.device))


def _newest_positions(counts: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """`[rows, longest]`: the positions of each row's last `counts` tokens, and then -1."""
    columns = np.arange(counts.max())
    return np.where(columns < counts[:, None], (seen - counts)[:, None] + columns, -1)
