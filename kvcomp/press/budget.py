"""How many tokens a ratio keeps, and the checks of a size. Commands use them without torch."""

import math
from fractions import Fraction
from numbers import Integral, Real
from typing import Any


def kept_count(tokens: int, compression_ratio: float) -> int:
    """Return how many of `tokens` a compression ratio keeps: max(1, ⌊tokens · (1 − ratio)⌋).

    The ratio is read as the decimal that was typed, so 100 tokens at 0.9 keep 10. In floating point
    they would keep 9.
    """
    share = 1 - Fraction(str(compression_ratio))
    return min(tokens, max(1, math.floor(tokens * share)))


def check_ratio(name: str, ratio: Any) -> None:
    if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 <= float(ratio) < 1:
        raise ValueError(
            f"{name} is the share removed, from 0 up to but not including 1; got {ratio!r}."
        )


def check_count(name: str, value: Any, least: int = 0) -> None:
    """Raise a ValueError unless `value` is a whole number of at least `least`.

    The message calls the value by `name`, so a press can check its arguments with this.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def check_size(compression_ratio: Any, budget: Any) -> None:
    check_ratio("compression_ratio", compression_ratio)
    if budget is not None:
        check_count("budget", budget, least=1)
        if compression_ratio:
            raise ValueError(
                f"Give compression_ratio or budget, not both; got {compression_ratio} and {budget}."
            )
