"""Running a press over the rows of one layer, and storing what it keeps."""

from collections.abc import Callable
from typing import Any

import torch

from kvcomp.cache.kept import Kept
from kvcomp.hooks.layer_call import CALL_KEYWORD
from kvcomp.press.source import Source
from kvcomp.press.view import LayerView


@torch.no_grad()
def apply_to_rows(
    compress: Callable[[LayerView], LayerView],
    name: str,
    module: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    call = kwargs.get(CALL_KEYWORD)
    if call is None or call.step is None or call.step.press is None:
        raise RuntimeError(f"{name}.forward_hook ran outside `with press(model):`, which sets it.")
    index = module.layer_idx
    layer = call.step.cache.layers[index]
    rows = []
    for row, seen in enumerate(layer.ledger.totals().tolist()):
        keys, values, positions = layer.row(row)
        source = Source(module, args, kwargs, row)
        if not len(source.query_positions):  # only padding was fed
            rows.append(Kept.pack(keys, values, positions, positions >= 0))
            continue
        view = compress(
            LayerView(index, keys, values, positions, seen, slice(0, len(keys)), source)
        )
        if not isinstance(view, LayerView) or len(view.keys) != len(keys):
            raise TypeError(
                f"{name}.compress, in layer {index}, must return a LayerView of all heads, "
                f"such as layer.keep(mask); got {type(view).__name__}."
            )
        rows.append(Kept.pack(view.keys, view.values, view.positions, view.reachable))
    layer.retain(Kept.join(rows))
    call.compressed = True
