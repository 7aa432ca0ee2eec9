"""SCBench's metrics. In a mixed task, each turn is scored by its `subtask`."""

from collections.abc import Sequence
from typing import Any

from kvcomp.evaluation.benchmarks.metrics import (
    Details,
    Metric,
    Tasks,
    best,
    contains,
    detail,
    share_found,
)
from kvcomp.evaluation.metrics import infinitebench
from kvcomp.evaluation.metrics.repoqa import REPOQA


def _variables(prediction: str, references: Sequence[Any], details: Details) -> float:
    return round(share_found(prediction, references), 2)


def _mixed(**parts: Metric) -> Metric:
    def score(prediction: str, references: Sequence[Any], details: Details) -> float:
        subtask = detail(details, "subtask")
        if subtask not in parts:
            raise ValueError(f"the turn's task {subtask!r} is not one of {', '.join(parts)}")
        return parts[subtask].score(prediction, references, details)

    return Metric(score, tuple(module for part in parts.values() for module in part.needs))


_VERBATIM = best(lambda prediction, reference: float(reference in prediction))
_SUMMARY = infinitebench.TASKS["longbook_sum_eng"]
_PASSKEY = infinitebench.TASKS["passkey"]["accuracy"]

TASKS: Tasks = {
    "kv": {"accuracy": _VERBATIM},
    "prefix_suffix": {"accuracy": _VERBATIM},
    "vt": {"accuracy": Metric(_variables)},
    "qa_eng": {"accuracy": best(contains)},
    "qa_chn": infinitebench.TASKS["longbook_qa_chn"],
    "choice_eng": infinitebench.TASKS["longbook_choice_eng"],
    "many_shot": {"accuracy": best(contains)},
    "mf": infinitebench.TASKS["math_find"],
    "summary": _SUMMARY,
    "repoqa": {"accuracy": REPOQA},
    "summary_with_needles": {"mixed": _mixed(summary=_SUMMARY["rouge_lsum"], passkey=_PASSKEY)},
    "repoqa_and_kv": {"mixed": _mixed(repoqa=REPOQA, kv=_VERBATIM)},
}
