"""Presses that keep the cache, and choose what each query reads.

Once a context is stored, the engine calls `tables` and `index` on each layer. In every later call
it gives `index` the pages that the new tokens complete, and then asks `select` what to read.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.parts import ModelParts
from kvcomp.model.rope import Rope
from kvcomp.press.base import Press
from kvcomp.press.budget import check_count
from kvcomp.press.layer_view import LayerView
from kvcomp.press.query_view import QueryView, Selection
from kvcomp.press.scorer import SizedPress, check_not_overwritten


@dataclass
class SelectorPress(SizedPress):
    """The base class of a press that evicts nothing, and chooses what each query reads.

    A subclass defines `select`, and usually `index`. Layers with a sliding window are read whole.

    Args:
        compression_ratio: The share of a head's entries that a query does not read.
        budget: The number of entries that a query reads. Give this or the ratio, not both.
        dense_layers: The number of first layers in which every query reads everything.
        dense_question: Whether the question reads everything, so that only the answer selects.
        on_host: Whether keys and values lie in host memory, with only the index on the device.
    """

    dense_layers: int = field(default=0, kw_only=True)
    dense_question: bool = field(default=False, kw_only=True)
    on_host: bool = field(default=False, kw_only=True)

    page_size = 1
    """This many neighbouring entries of a head make a page, which has one line in the index."""

    takes_any_size = False
    """Set this if `index` and `select` know the press's size only through the view.

    Rows with different budgets are then served by one call. Like `in_bulk`, it does not pass to a
    subclass, and every press inside this one must set it too.
    """

    in_bulk = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_not_overwritten(cls, "dense_layers", "dense_question", "on_host")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("page_size", self.page_size, least=1)
        check_count("dense_layers", self.dense_layers)

    @property
    def query_selector(self) -> "SelectorPress":
        return self

    def compress(self, layer: LayerView) -> LayerView:
        return layer

    @property
    def only_selects(self) -> bool:
        """This is true if the press stores all that it is given, as it is.

        It may then follow any press, or be used on a context that is compressed already.
        """
        compresses = getattr(self.compress, "__func__", None) is not SelectorPress.compress
        return not (compresses or self.has_finish or self.decodes or self._has_own_hook)

    @property
    def _stores_all_as_it_is(self) -> bool:
        return self.only_selects

    def with_room_for(self, tokens: int) -> Press:
        return self  # its budget is of what is read

    def page_size_for(self, tokens: int) -> int:
        """Return the page size for a context of so many tokens. By default it is `page_size`."""
        return self.page_size

    def tables(self, context: "ContextKeys") -> Mapping[str, Tensor]:
        """Return named tensors of any shape that describe one layer of a whole context.

        They are made once, and do not grow with the answer. By default there are none.
        """
        return {}

    def index(self, pages: "Pages") -> Mapping[str, Tensor]:
        """Return named tensors `[B, H, P, ...]`, with a line for each page. By default, none.

        A line must depend on its own page alone, and on the tables.
        """
        return {}

    def select(self, step: QueryView) -> Selection:
        """Return what the queries of one layer read, usually as `step.top(scores)`.

        It runs for a whole batch at once, and on a GPU inside a CUDA graph. So it must not read a
        tensor's numbers in Python, as `.item()` or `if tensor:` would.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define select(step).")

    def _check_inside(self, outermost: Press) -> None:
        name, used = type(self).__name__, outermost.query_selector
        if used is None or not any(part is self for part in used.walk()):
            raise UnsupportedError(
                f"{name} chooses what each query reads, and would not do so inside "
                f"{type(outermost).__name__}. Make it the last press of a ComposedPress, and the "
                "only selector there."
            )
        if self.on_host and (self.dense_question or outermost.decodes):
            reader = "A dense question" if self.dense_question else "A press that acts in decoding"
            raise UnsupportedError(
                f"{reader} needs all entries on the device, and {name} has on_host=True."
            )


@dataclass(frozen=True, eq=False)
class ContextKeys:
    """One layer of a stored context, as [`tables`][kvcomp.SelectorPress.tables] sees it."""

    layer: int
    """The layer's index in the model."""

    keys: Tensor
    """The keys `[H, T, D]` as they are stored, decoded. A shorter head ends with zeros."""

    positions: Tensor
    """Their positions `[H, T]` in the original text, with -1 where a head has ended."""

    tokens: int
    """The context's length, evicted tokens included."""

    page_size: int
    """What `page_size_for` gave for this context."""

    _rope: Rope | None  # None if a press has moved the keys from their positions

    def rotated(self, vectors: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Return `vectors` `[H, T, D]`, turned by RoPE from positions `old` to `new`, `[H, T]`."""
        if self._rope is None:
            raise UnsupportedError(
                "A selector turns the keys by their original positions, and a press has moved them."
            )
        return self._rope.move(vectors, old, new)


@dataclass(frozen=True, eq=False)
class Pages:
    """Some pages of one layer, as [`index`][kvcomp.SelectorPress.index] sees them."""

    layer: int
    """The layer's index in the model."""

    keys: Tensor
    """The keys `[B, H, P, page_size, D]` after RoPE, for B rows and H KV heads."""

    tables: Mapping[str, Tensor]
    """The rows' tables, as in [`QueryView.tables`][kvcomp.QueryView.tables]."""


def selecting_layers(press: SelectorPress, parts: ModelParts) -> tuple[int, ...]:
    """The layers in which the press selects. It raises if the model allows none."""
    name = type(press).__name__
    if parts.slot_read_by or any(layer.latent for layer in parts.layers.values()):
        kind = "layers with shared KV" if parts.slot_read_by else "latent attention"
        raise UnsupportedError(f"{name} cannot select entries in a model that has {kind}.")
    whole = [i for i in parts.layers if i not in parts.windowed_layers]
    if not whole:
        raise UnsupportedError(
            f"{name} selects in layers that see the whole context, and every layer of this model "
            f"has a window of {parts.window} tokens."
        )
    if max(whole) < press.dense_layers:
        raise ValueError(f"dense_layers={press.dense_layers} leaves {name} no layer to select in.")
    return tuple(i for i in whole if i >= press.dense_layers)


def checked_tensors(found: Any, method: str, layer: int, start: tuple[int, ...] = ()) -> Any:
    """What `index` or `tables` has returned, if it is named tensors whose shapes `start` so."""
    wanted = f"{method}, in layer {layer}, must return a dict of tensors"
    if not isinstance(found, Mapping):
        raise TypeError(f"{wanted}; got {type(found).__name__}.")
    for name, tensor in found.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            hint = " Use .amin and .amax, or .values." if hasattr(tensor, "indices") else ""
            raise TypeError(f"{wanted}; {name!r} is of type {type(tensor).__name__}.{hint}")
        if tensor.shape[: len(start)] != start:
            raise ValueError(
                f"{wanted} that begin with [B, H, P] = {list(start)}; {name!r} has "
                f"shape {list(tensor.shape)}."
            )
    return found
