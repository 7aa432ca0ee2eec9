"""The last boxed answer, compared as a number (AIME) or symbolically (MATH-500)."""

import re
import threading
from decimal import Decimal

from kvcomp.evaluation.metrics.metric import Tasks, best

_SECONDS = 5  # for one expression: a model can write a tower of powers
_AFTER_HASHES = r"(?<!#)#### *\$?(-?[0-9][0-9,]*(?:\.[0-9]+)?)\.?"
_NUMBER_WITH_UNIT = re.compile(
    r"""\(?\s*(-?\ *[0-9]+(?:\.[0-9]*)?)\s*\)?\s*
    (?: \^\s*\\circ | \\degree | ° | \\?% | [A-Za-z]{2}[A-Za-z\s]*(?:\^\s*[23])? )? \s*\.?""",
    re.VERBOSE,
)


def last_boxed(text: str) -> str | None:
    """The contents of the last box that is closed."""
    opened: list[int | None] = []  # where each open brace's contents start, if it is a box
    last = None
    for token in re.finditer(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", text):
        if token[1] or token[0] == "{":
            opened.append(token.end() if token[1] else None)
        elif token[0] == "}" and opened and (start := opened.pop()) is not None:
            last = text[start : token.start()]
    return last


def worked_result(solution: str, may_go_on: bool = False) -> str | None:
    """The result that a worked solution marks: after GSM8K's ####, or in MATH's last box."""
    end = r" *(?:\n|$)" if may_go_on else r"\s*(?:The answer .*)?$"  # or it may be a heading
    marked = re.search(_AFTER_HASHES + end, solution)
    return marked[1] if marked else last_boxed(solution)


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
