"""The last boxed answer, compared as a number (AIME) or symbolically (MATH-500)."""

import re
import threading
from decimal import Decimal

from kvcomp.evaluation.benchmarks.metrics import (
    Tasks,
    best,
    last_boxed,
)

_SECONDS = 5  # for one expression: a model can write a tower of powers
_NUMBER_WITH_UNIT = re.compile(
    r"""\(?\s*(-?\ *[0-9]+(?:\.[0-9]*)?)\s*\)?\s*
    (?: \^\s*\\circ | \\degree | ° | \\?% | [A-Za-z]{2}[A-Za-z\s]*(?:\^\s*[23])? )? \s*\.?""",
    re.VERBOSE,
)


def _plain_number(text: str) -> Decimal | None:
    """From `140`, `m+n = 140`, `140^\\circ` or `140 \\text{ ways}`, but not from two values."""
    bare = re.sub(r"\\(?:text|math|box)[a-z]*|\\left|\\right|\\[,;:! $]|[{}$~]", " ", text)
    if re.search(r"[,;<>!]|\b(?:or|and|not)\b", bare):
        return None
    found = _NUMBER_WITH_UNIT.fullmatch(re.split("[=:]", bare)[-1].strip())
    return found and Decimal(found[1].replace(" ", ""))


def _integer(prediction: str, reference: str) -> float:
    if (expected := _plain_number(reference)) is None:
        raise ValueError(f"the reference {reference!r:.60} is not a number")
    return float(_plain_number(last_boxed(prediction) or "") == expected)


def _equivalent(prediction: str, reference: str) -> float:
    from math_verify import LatexExtractionConfig, parse, verify

    boxed = last_boxed(prediction)
    if boxed is None:
        return 0.0
    # MATH's own script drops a per cent sign, which many of its references leave out.
    if len({text.strip().removesuffix(r"\%") for text in (boxed, reference)}) == 1:
        return 1.0
    # The library times out by a signal, which only the main thread can receive.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    expected, given = (
        parse(text, [LatexExtractionConfig()], parsing_timeout=seconds)
        for text in (f"${reference}$", f"\\boxed{{{boxed}}}")
    )
    return float(verify(expected, given, timeout_seconds=seconds))


_BOXED = {"reads_prefix": True, "right_answer": r"\boxed{{{}}}"}
AIME_TASKS: Tasks = {"aime25": {"accuracy": best(_integer, **_BOXED)}}
MATH_TASKS: Tasks = {"math500": {"accuracy": best(_equivalent, "math_verify", **_BOXED)}}
