"""What several texts, or lists of tokens, begin with."""

from typing import TypeVar

Run = TypeVar("Run", str, list[int])


def shared_start(*runs: Run) -> Run:
    first, last = min(runs), max(runs)  # all that sort between these begin as they do
    differences = (i for i, (x, y) in enumerate(zip(first, last, strict=False)) if x != y)
    return first[: next(differences, len(first))]
