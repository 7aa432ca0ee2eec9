"""From the tensors that `compress` returns to the entries that they are.

A press for kvpress returns rows in any order, and no indices. So each row is looked up among the
layer's entries by a hash, and then compared with the entry bit for bit. H is the KV heads, T the
entries that the press was given, and N the rows that it returned for each head.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcomp.integrations.kvpress.call import refusal
from kvcomp.press.layer_view import LayerView

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the bytes of a float
_HASHED_AT_ONCE = 8192  # rows of each head, as hashing takes 8 bytes for each channel
_MASKED_HASH = torch.iinfo(torch.int64).max


class _Match(NamedTuple):
    slots: Tensor  # [H, N]: the entry that each row is; meaningless for a masked row
    found: bool  # every row equals its entry
    repeats: bool  # two rows are one entry
    has_twins: bool  # a row equals several entries
    splits_twins: bool  # of several equal entries, some were returned more often than others


def stored_view(where: str, layer: LayerView, returned: Any, masked: Any) -> LayerView:
    """`where` names the call in errors, and `masked` is the module's `masked_key_indices`."""
    keys, values = _checked(where, layer, returned)
    live = _unmasked(where, keys, masked)  # [H, N]
    same_length = keys.shape[1] == layer.seen
    in_place = [False, False]
    if same_length:
        in_place = [_equal(keys, layer.keys, live), _equal(values, layer.values, live)]
    if all(in_place):
        return _kept(layer, layer.positions, live, keys, values, edited=False)

    sides = [(keys, layer.keys), (values, layer.values)]
    hashes = [(_hashes(new, side), _hashes(old, side)) for side, (new, old) in enumerate(sides)]
    both = (hashes[0][0] + hashes[1][0], hashes[0][1] + hashes[1][1])
    match = _match(*both, sides, live)
    if match.found and not (same_length and match.repeats):
        if match.splits_twins and not layer._all_reachable:
            raise refusal(
                f"{where} kept some of several equal entries. Which it kept cannot be told, and "
                "in a sliding window that matters."
            )
        return _kept(layer, match.slots, live, keys, values, edited=False)
    if any(in_place) or match.found:
        return _kept(layer, layer.positions, live, keys, values, edited=True)

    # It edited the entries, and perhaps chose among them. A side that it left alone tells which.
    for name, side, own_hashes in zip(("keys", "values"), sides, hashes, strict=True):
        match = _match(*own_hashes, [side], live)
        if match.found and (match.has_twins or match.repeats):
            raise refusal(
                f"{where} both edited and moved or evicted entries, so only their {name} tell "
                f"their positions, and some of those {name} are equal. In layer 0, a token that "
                "repeats has the same value each time."
            )
        if match.found:
            return _kept(layer, match.slots, live, keys, values, edited=True)
    if same_length:
        return _kept(layer, layer.positions, live, keys, values, edited=True)
    raise refusal(
        f"{where} returned {keys.shape[1]} rows for {layer.seen} entries, and changed both keys "
        "and values or added rows, so their positions cannot be told."
    )


def _checked(where: str, layer: LayerView, returned: Any) -> tuple[Tensor, Tensor]:
    """Keys and values `[H, N, D]`, in the cache's dtype."""
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if not is_pair or not all(isinstance(x, Tensor) for x in returned):
        raise TypeError(f"{where} must return two tensors, keys and values; got {returned!r:.80}.")
    keys, values = returned
    rows = keys.shape[2] if keys.ndim == 4 else "N"
    wanted = [[1, len(x), rows, x.shape[2]] for x in (layer.keys, layer.values)]
    if (shapes := [list(keys.shape), list(values.shape)]) != wanted:
        raise ValueError(
            f"{where} must return keys and values of shapes {wanted[0]} and {wanted[1]}; "
            f"got {shapes[0]} and {shapes[1]}."
        )
    return keys[0].to(layer.keys), values[0].to(layer.values)


def _unmasked(where: str, keys: Tensor, masked: Any) -> Tensor:
    """`[H, N]`. `masked` indexes the rows that were returned, and not the entries."""
    live = torch.ones((1, *keys.shape[:2]), dtype=torch.bool, device=keys.device)
    if masked is None:
        return live[0]
    rule = (
        f"{where} must set masked_key_indices to three lists of whole numbers, (batch, head, "
        f"position), within the shape {list(live.shape)} of what it returns"
    )
    try:
        indices = torch.broadcast_tensors(*(torch.as_tensor(x, device=keys.device) for x in masked))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{rule}. {error}") from error
    if len(indices) != 3:
        raise ValueError(f"{rule}; got {len(indices)} lists.")
    for index, size in zip(indices, live.shape, strict=True):
        if index.numel() and (index.is_floating_point() or index.dtype == torch.bool):
            raise ValueError(f"{rule}; got {index.dtype}.")
        # On a GPU, an index out of range would end the process.
        if (outside := (index < -size) | (index >= size)).any():
            raise ValueError(f"{rule}; got {int(index[outside][0])}.")
    live[tuple(index.long() for index in indices)] = False
    return live[0]


def _kept(
    layer: LayerView, slots: Tensor, live: Tensor, keys: Tensor, values: Tensor, edited: bool
) -> LayerView:
    """The view in which each live row stands at its slot."""
    times = torch.zeros_like(layer.positions).scatter_add_(1, slots, live.long())
    if edited or keys.requires_grad or values.requires_grad:  # gradients go through the rows
        heads, rows = live.nonzero(as_tuple=True)
        places = heads, slots[heads, rows]
        shares = 1 / times[places][:, None]

        def placed(new: Tensor, old: Tensor) -> Tensor:
            own = new[heads, rows]
            if own.requires_grad:  # the copies of one entry share its gradient
                own = own.detach() + (own - own.detach()) * shares.to(own.dtype)
            return old.index_put(places, own)

        layer = layer.edit(placed(keys, layer.keys), placed(values, layer.values))
    if (times > 1).any():  # n copies of an entry draw the attention of one with a bias of log n
        layer = layer.edit(bias=layer.bias + times.clamp(min=1).log())
    return layer.keep(times > 0)


def _match(new: Tensor, old: Tensor, sides: list[tuple[Tensor, Tensor]], live: Tensor) -> _Match:
    """From the hashes of the rows, `[H, N]`, and of the entries, `[H, T]`.

    Equal rows take the entries that they equal in turn, from the earliest.
    """
    new = new.masked_fill(~live, _MASKED_HASH)
    sorted_old, old_order = old.sort(dim=1, stable=True)
    sorted_new, new_order = new.sort(dim=1, stable=True)
    first, equal_entries = _equal_range(sorted_old, new)
    first_row, equal_rows = _equal_range(sorted_new, new)
    turn = new_order.argsort(dim=1) - first_row
    twins = equal_entries.clamp(min=1)
    slots = old_order.gather(1, (first + turn % twins).clamp(max=old.shape[1] - 1))
    differs = [_differ(rows, all_.take_along_dim(slots[..., None], dim=1)) for rows, all_ in sides]
    facts = [torch.stack(differs).any(0), equal_rows > twins, twins > 1, equal_rows % twins > 0]
    lost, repeats, has_twins, splits = (torch.stack(facts) & live).flatten(1).any(1).tolist()
    return _Match(slots, not lost, repeats, has_twins, splits)


def _equal_range(sorted_hashes: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor]:
    """Where each hash first stands among the sorted ones, and how often."""
    first = torch.searchsorted(sorted_hashes, hashes)
    return first, torch.searchsorted(sorted_hashes, hashes, right=True) - first


def _equal(new: Tensor, old: Tensor, live: Tensor) -> bool:
    return not (_differ(new, old) & live).any()


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return (_bits(a) != _bits(b)).any(-1)


def _hashes(vectors: Tensor, seed: int) -> Tensor:
    """`[H, T]` from `[H, T, D]`. Sums of integers are exact in any order, and wrap around."""
    factors = _factors(vectors.shape[2], seed, vectors.device)
    blocks = vectors.split(_HASHED_AT_ONCE, dim=1)
    return torch.cat([(_bits(block) * factors).sum(-1) for block in blocks], dim=1)


def _bits(vectors: Tensor) -> Tensor:
    """Adding zero turns -0.0 into 0.0, which it equals."""
    return (vectors.detach() + 0.0).view(_INTEGERS[vectors.element_size()])


@cache
def _factors(width: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2**63 - 1, (width,), generator=generator, device="cpu").to(device)
