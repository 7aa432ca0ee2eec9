"""Checking the arguments of presses."""

from kvcomp import check_count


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
