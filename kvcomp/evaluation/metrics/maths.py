"""The last boxed answer, compared as a number (AIME) or symbolically (MATH-500)."""

import re
import threading
from decimal import Decimal

from kvcomp.evaluation.metrics.infinitebench import number
from kvcomp.evaluation.metrics.metric import Tasks, best

_SECONDS = 5  # for one expression: a model can write a tower of powers


def _last_boxed(text: str) -> str | None:
    """The contents of the last box that is closed."""
    opened: list[int | None] = []  # where each open brace's contents start, if it is a box
    last = None
    for token in re.finditer(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", text):
        if token[1] or token[0] == "{":
            opened.append(token.end() if token[1] else None)
        elif token[0] == "}" and opened and (start := opened.pop()) is not None:
            last = text[start : token.start()]
    return last


def _integer(prediction: str, reference: str) -> float:
    expected = number(reference)
    bare = re.sub(r"\\(?:text|math)[a-z]*|\\[,;! ]|[{}$\s]", "", _last_boxed(prediction) or "")
    found = re.fullmatch(r"\(?([0-9]+(?:\.[0-9]*)?)\)?", bare)
    return float(found is not None and Decimal(found[1]) == expected)


def _equivalent(prediction: str, reference: str) -> float:
    from math_verify import LatexExtractionConfig, parse, verify

    boxed = _last_boxed(prediction)
    if boxed is None:
        return 0.0
    # The library times out by a signal, which only the main thread can receive.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    expected, given = (
        parse(text, [LatexExtractionConfig()], parsing_timeout=seconds)
        for text in (f"${reference}$", f"\\boxed{{{boxed}}}")
    )
    return float(boxed.strip() == reference or verify(expected, given, timeout_seconds=seconds))


AIME_TASKS: Tasks = {"aime25": {"accuracy": best(_integer)}}
MATH_TASKS: Tasks = {"math500": {"accuracy": best(_equivalent, "math_verify")}}
