"""Presses that lack a `compression_ratio` or a `budget` to set."""

from typing import Any

from kvcomp import Press


class OtherwiseSized(Press):
    """Refuses a ratio or a budget, which nothing would read, and names what to set instead.

    A class declares that as `_sized_by`. It is not inherited, since a subclass may have a size.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        instead = vars(type(self)).get("_sized_by")
        settable = getattr(getattr(type(self), name, None), "fset", None) is not None
        if name in ("compression_ratio", "budget") and instead is not None and not settable:
            raise AttributeError(f"{type(self).__name__} has no {name} to set. Set {instead}.")
        super().__setattr__(name, value)
