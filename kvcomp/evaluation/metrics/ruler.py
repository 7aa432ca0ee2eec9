"""RULER's string matching, which the generated benchmarks use too."""

import re
from collections.abc import Sequence
from typing import Any

from kvcomp.evaluation.benchmarks.metrics import Details, Metric, Tasks, best, contains, share_found


def _cleaned(prediction: str) -> str:
    return re.sub(r"[\x00-\x1f]", "\n", prediction.strip())


def _all(prediction: str, references: Sequence[Any], details: Details) -> float:
    return share_found(_cleaned(prediction), references)


_ALL = {"match": Metric(_all)}
_ANY = {"match": best(lambda prediction, reference: contains(_cleaned(prediction), reference))}

NEEDLE: Tasks = {"needle": _ANY}
TASKS: Tasks = {
    **{f"niah_{kind}_{level}": _ALL for kind in ("single", "multikey") for level in (1, 2, 3)},
    **dict.fromkeys(["niah_multivalue", "niah_multiquery", "vt", "cwe", "fwe"], _ALL),
    **dict.fromkeys(["qa_1", "qa_2"], _ANY),
}
