"""Checking the arguments of presses."""

from typing import Any

from kvcomp import Press, check_count


def check_seed(seed: int | None) -> None:
    if seed is not None:
        check_count("seed", seed)


def check_odd(name: str, width: int) -> None:
    check_count(name, width, least=1)
    if width % 2 == 0:
        raise ValueError(f"{name} must be odd, to have a centre; got {width}.")


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        bounds = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise ValueError(f"{name} must be a number, {bounds}; got {value!r}.")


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
