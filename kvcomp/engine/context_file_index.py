"""A selector's index in a saved context, as docs/formats.md gives it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.consistency import form, require
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.context import Context
from kvcomp.engine.selection.index import Index, IndexPart, entry_counts, page_lines
from kvcomp.model.parts import ModelParts
from kvcomp.press.selector import SelectorPress

_KINDS = ("lines", "tables")
_HEADER_TYPES = {"selector": str, "made_by": str, "page_size": int, "parts": list}


def written(context: Context) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of its index, and the header's `index`."""
    index, press = context.index, context.selector
    assert index is not None
    tensors, parts = {}, []
    for number, part in enumerate(index.parts):
        tensors[f"index.{number}.pages"] = torch.tensor(part.pages, dtype=torch.int32)
        for kind in _KINDS:
            tensors |= {f"index.{number}.{kind}.{k}": x for k, x in getattr(part, kind).items()}
        names = {kind: list(getattr(part, kind)) for kind in _KINDS}
        halved = dict(zip(_KINDS, part.halved, strict=True))
        parts.append({"layers": part.layers, **names, "halved": halved})
    return tensors, {
        "selector": context.selector_name if press is None else type(press).__name__,
        "press": context.press_settings,
        "made_by": index.made_by,
        "page_size": index.page_size,
        "parts": parts,
    }


def taken(tensors: dict[str, Tensor], header: dict[str, Any], stack: SegmentStack) -> Index:
    """Remove the index from `tensors`. It raises a ValueError unless it fits the entries."""
    for key, kind in _HEADER_TYPES.items():
        require(type(header.get(key)) is kind, f"its index's `{key}` is {header.get(key)!r}")
    size = header["page_size"]
    require(size >= 1, f"its index's `page_size` is {size}")
    try:
        parts = tuple(
            _part(tensors, f"index.{number}.", own, stack, size)
            for number, own in enumerate(header["parts"])
        )
    except KeyError as error:
        raise ValueError(f"in its index, {error} is missing") from error
    index = Index(header["made_by"], size, parts)
    require(0 < len(index.layers) == len(set(index.layers)), f"its index is of {index.layers}")
    return index


def _part(
    tensors: dict[str, Tensor], prefix: str, header: dict[str, Any], stack: SegmentStack, size: int
) -> IndexPart:
    layers = tuple(header["layers"])
    is_held = layers and all(type(x) is int and x in stack.layers for x in layers)
    require(is_held, f"its index is of the layers {list(layers)}, which do not all hold entries")
    pages = np.stack([entry_counts(stack.layers[layer]) // size for layer in layers])
    require(
        tensors.pop(prefix + "pages").tolist() == pages.tolist(),
        f"`{prefix}pages` is not the number of pages of {size} that each head has finished",
    )
    found = []
    for kind, count in zip(_KINDS, (int(pages.sum()), len(layers)), strict=True):
        own = {name: tensors.pop(f"{prefix}{kind}.{name}") for name in header[kind]}
        for name, x in own.items():
            what = f"`{prefix}{kind}.{name}`"
            require(x.shape[:1] == (count,), f"{what} is {form(x)}, and must begin with {count}")
            require(not x.isnan().any(), f"{what} holds a NaN")
        for name in header["halved"][kind]:
            is_half = own[name].dtype in (torch.float16, torch.bfloat16)
            require(is_half, f"`{prefix}{kind}.{name}` is {form(own[name])}, and not halved")
        found.append(own)
    halved = tuple(header["halved"]["lines"]), tuple(header["halved"]["tables"])
    return IndexPart(layers, pages, found[0], found[1], halved)


@torch.no_grad()
def has_the_form_of(context: Context, press: SelectorPress, parts: ModelParts) -> bool:
    """Whether a saved index has the pages and lines that the press makes, which no file tells."""
    index = context.index
    assert index is not None
    if press.page_size_for(context.length) != index.page_size:
        return False
    for part in index.parts:
        layer, heads = part.layers[0], part.pages.shape[1]
        segment, device = context.stack.slab_of[layer].segment, parts.device(layer)
        shape = heads, index.page_size, parts.layers[layer].key_size
        keys = torch.ones(shape, dtype=segment.dtype, device=device)
        lines = _widened({name: x[:0] for name, x in part.lines.items()}, part.halved[0])
        tables = _widened({k: x[0].to(device) for k, x in part.tables.items()}, part.halved[1])
        made = page_lines(press, layer, keys, np.zeros(heads, int), index.page_size, tables)
        if {k: form(x) for k, x in made.items()} != {k: form(x) for k, x in lines.items()}:
            return False
    return True


def _widened(tensors: dict[str, Tensor], halved: tuple[str, ...]) -> dict[str, Tensor]:
    return {name: x.float() if name in halved else x for name, x in tensors.items()}
