"""The base of every press."""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from kvcomp.hooks.attachment import attached
from kvcomp.press.apply import apply_to_rows
from kvcomp.press.view import LayerView


class Press:
    """A forward hook that prunes each layer's cache after the layer has attended.

    Subclasses write `compress`. A press holds settings only, so one can serve many runs.
    """

    def __call__(
        self, model: nn.Module, backend: str | None = None
    ) -> AbstractContextManager[None]:
        """Within this block, the model's first call into an empty cache is compressed."""
        return attached(model, self, backend)

    def prepare(self, model: Any) -> None:
        """Called as the block opens: raise if this press does not fit the model."""

    def compress(self, layer: LayerView) -> LayerView:
        """What to store of one row of one layer, usually `layer.keep(mask)`."""
        raise NotImplementedError(f"{type(self).__name__} does not define compress(layer).")

    def forward_hook(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        """The hook on each attention module. An override that does not call this one keeps all."""
        apply_to_rows(self.compress, type(self).__name__, module, args, kwargs)
        return output

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> "Press":
        """A copy that removes another share of the tokens, or keeps `budget` per head."""
        raise TypeError(f"{type(self).__name__} takes no compression_ratio or budget.")


def check_press(press: Any) -> None:
    if press is not None and not isinstance(press, Press):
        hint = f" Build one: {press.__name__}(...)." if isinstance(press, type) else ""
        raise TypeError(f"press must be a kvcomp.Press or None; got {press!r}.{hint}")
