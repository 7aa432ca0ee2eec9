"""Rows of unequal length as one input."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvcomp.cache.ledger import EMBEDDED, PADDING
from kvcomp.compat.model import ModelParts
from kvcomp.tokens import Span, Tokens


def left_padded(rows: Sequence[Tensor], value: int) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side="left")


def padding_mask(rows: Sequence[Tokens]) -> Tensor:
    return (left_padded([row.ids for row in rows], PADDING) != PADDING).long()


def input_ids(rows: Sequence[Tokens]) -> Tensor:
    """Left-padded ids. Gaps repeat a token of their row, so repetition penalties are unchanged."""
    ids = left_padded([row.ids for row in rows], PADDING)
    for padded, row in zip(ids, rows, strict=True):
        own = row.ids[(row.ids >= 0) & (row.spans != Span.IMAGE)]
        padded[padded < 0] = own[0] if len(own) else 0
    return ids


@contextmanager
def embeddings_fed(parts: ModelParts, rows: Sequence[Tokens]) -> Iterator[None]:
    """Put the rows' embeddings in place in the model's next call, which takes only their ids.

    Unlike `inputs_embeds`, this leaves the model the ids that it needs to place images.
    """
    given = [embeddings for row in rows for embeddings in row.embeddings]
    if not given:
        yield
        return
    places = left_padded([row.ids for row in rows], PADDING) == EMBEDDED

    def substitute(module: Any, args: Any, output: Tensor) -> Tensor:
        handle.remove()
        copies = output.unflatten(0, (len(rows), -1)).transpose(0, 1).clone()  # one for each beam
        copies[:, places.to(output.device)] = torch.cat(given).to(output)
        return copies.transpose(0, 1).flatten(0, 1)

    with parts.root.get_input_embeddings().register_forward_hook(substitute) as handle:
        yield
