"""ZeroSCROLLS' metrics, as its paper describes them."""

import math
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from kvcomp.evaluation.benchmarks.metrics import (
    DIGITS,
    Details,
    Metric,
    Tasks,
    best,
    english_words,
    f1,
    rouge_f,
)


def _rouge(prediction: str, references: Sequence[Any], details: Details) -> float:
    kinds = ("rouge1", "rouge2", "rougeL")
    scores = [max(rouge_f(prediction, str(x), kind) for x in references) for kind in kinds]
    return float(math.prod(scores) ** (1 / 3))


def _ascii_f1(prediction: str, reference: str) -> float:
    return f1(_ascii_words(prediction), _ascii_words(reference))


def _ascii_words(text: str) -> list[str]:
    """As in the official script, a Han character ends a word, and the times sign is an x."""
    from anyascii import anyascii

    spaced = re.sub("[\u3400-\u9fff]", r"\g<0> ", " ".join(english_words(text)))
    return anyascii(spaced.replace("×", "x")).split()


def _letter(prediction: str, reference: str) -> float:
    given, expected = (re.search(r"\b[A-D]\b", text) for text in (prediction, reference))
    if expected is None:
        raise ValueError(f"the reference {reference!r} has no letter from A to D")
    return float(given is not None and given[0] == expected[0])


def _percentage(prediction: str, reference: str) -> float:
    given, expected = (re.search(r"(\d+(?:\.\d+)?) ?%", text) for text in (prediction, reference))
    if expected is None:
        raise ValueError(f"the reference {reference!r} has no percentage")
    return 0.5 ** (abs(float(given[1]) - float(expected[1])) / 10) if given else 0.0


def _order(prediction: str, reference: str) -> float:
    given, expected = ([x.lstrip("0") for x in DIGITS.findall(t)] for t in (prediction, reference))
    if sorted(given) != sorted(expected):
        return 0.0
    pairs = list(combinations(map(given.index, expected), 2))
    return sum(first < second for first, second in pairs) / len(pairs) if pairs else 1.0


TASKS: Tasks = {
    **{
        task: {"rouge": Metric(_rouge, ("rouge_score",))}
        for task in ("gov_report", "summ_screen_fd", "qmsum", "squality")
    },
    **{x: {"f1": best(_ascii_f1, "anyascii")} for x in ("qasper", "narrative_qa", "musique")},
    "quality": {"accuracy": best(_letter)},
    "space_digest": {"similarity": best(_percentage)},
    "book_sum_sort": {"concordance": best(_order)},
}
