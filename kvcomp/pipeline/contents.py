"""The contents of a compressed context, and their way out of and into a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvcomp.cache import convert
from kvcomp.cache.kept import Kept
from kvcomp.cache.ledger import digest_of
from kvcomp.compat import caches
from kvcomp.compat.model import ModelParts
from kvcomp.pipeline.prompt import Prompt
from kvcomp.press.base import Press


@dataclass(frozen=True, eq=False)
class Contents:
    """One row. Nothing here is ever written."""

    prompt: Prompt
    kept: dict[int, Kept]  # by attention layer
    states: dict[int, dict[str, Tensor]]  # by recurrent layer
    shift: int  # the next position id, less the number of tokens
    move: int  # what a press has added to that
    model: dict[str, Any]  # see `identify`
    bits: int | None = None  # that its entries are stored in
    decoder_name: str | None = None  # of a press that is to go on evicting while decoding
    decoder: Press | None = None  # that press, unless this was loaded from a file

    def __len__(self) -> int:
        return len(self.prompt.tokens)


def take_out(cache: Any, prompts: Sequence[Prompt], model: dict[str, Any]) -> list[Contents]:
    """The rows of a cache that was just compressed."""
    ledger, layers = convert.ledger_of(cache), convert.ragged_layers(cache)
    assert ledger is not None
    states = {
        i: caches.recurrent_states(x) for i, x in enumerate(cache.layers) if caches.is_recurrent(x)
    }
    return [
        Contents(
            prompt,
            {i: layer.kept.select([row]) for i, layer in layers.items() if layer.kept is not None},
            {
                i: {k: v[row : row + 1].clone() for k, v in x.items()}
                for i, x in states.items()
                if x
            },
            int(ledger.shifts[row]),
            int(ledger.moves[row]),
            model,
            ledger.bits,
        )
        for row, prompt in enumerate(prompts)
    ]


def cache_of(contents: Contents, parts: ModelParts) -> Any:
    """A new cache that shares the entries."""
    cache = DynamicCache(config=parts.decoder.config)
    put_in(cache, [contents], parts)
    return cache


def put_in(cache: Any, rows: Sequence[Contents], parts: ModelParts) -> None:
    """Fill an empty cache, as if the rows had been fed with padding on the left."""
    counts = torch.tensor([len(row) for row in rows], device=parts.input_device)
    seen = int(counts.max())
    caches.check_room(seen, caches.capacity(cache, parts.window))
    ledger = convert.make_ragged(cache, parts, counts, seen)
    ledger.bits = ledger.bits or rows[0].bits
    ledger.shifts = counts.new_tensor([row.shift for row in rows])
    ledger.moves = counts.new_tensor([row.move for row in rows])
    ledger.digests = torch.cat([digest_of(row.prompt.tokens.ids) for row in rows]).to(counts.device)
    for index, layer in convert.ragged_layers(cache).items():
        device = parts.device(index)
        layer.retain(Kept.join([row.kept[index].to(device) for row in rows]))
    for index, names in rows[0].states.items():
        device = parts.device(index)
        states = {x: torch.cat([row.states[index][x].to(device) for row in rows]) for x in names}
        caches.load_recurrent_states(cache.layers[index], states, seen)
    convert.seal(cache, ledger)
