"""Which metric scores which task."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from kvcomp.evaluation.benchmarks import metrics as general
from kvcomp.evaluation.benchmarks.metrics import Metric, Tasks
from kvcomp.evaluation.options import check_choice


@cache
def built_in_tasks() -> Mapping[str, Tasks]:
    from kvcomp.evaluation.benchmarks import (
        infinitebench,
        longbench,
        loogle,
        maths,
        ruler,
        scbench,
        zero_scrolls,
    )

    return {
        "aime25": maths.AIME_TASKS,
        "file": {"file": general.METRICS},  # and any other task that the file names
        "infinitebench": infinitebench.TASKS,
        "longbench": longbench.TASKS,
        "longbench_e": longbench.E_TASKS,
        "longbench_v2": longbench.V2_TASKS,
        "loogle": loogle.TASKS,
        "math500": maths.MATH_TASKS,
        "needle": ruler.NEEDLE,
        "ruler": ruler.TASKS,
        "scbench": scbench.TASKS,
        "synthetic": ruler.TASKS,
        "zero_scrolls": zero_scrolls.TASKS,
    }


def metric_names(benchmark: str) -> list[str]:
    check_choice("benchmark", benchmark, built_in_tasks())
    return list(
        dict.fromkeys(x for metrics in built_in_tasks()[benchmark].values() for x in metrics)
    )


def find_metric(benchmark: str, task: str, name: str | None) -> Metric:
    """The metric of that name, or the task's default if only other tasks have that one."""
    names = metric_names(benchmark)
    if name is not None:
        check_choice(f"{benchmark} metric", name, names)
    task = "file" if benchmark == "file" else task
    check_choice(f"{benchmark} task", task, built_in_tasks()[benchmark])
    metrics = built_in_tasks()[benchmark][task]
    return metrics.get(name or "") or next(iter(metrics.values()))


def check_metrics(benchmark: str, tasks: Iterable[str], name: str | None) -> None:
    for task in tasks:
        find_metric(benchmark, task, name).check(f"{benchmark} {task}")


def score_row(
    benchmark_name: str,
    task: str,
    prediction: str,
    references: Sequence[Any],
    details: Mapping[str, Any],
) -> float | None:
    """The benchmark's own score, from 0 to 1; None if the row has no label.

    `details["metric"]` names the metric, where a task has several. A row with a
    `details["wording"]` is a reply to a sweep's prompt, and any other gets the official rule.
    """
    metric = find_metric(benchmark_name, task, details.get("metric"))
    references = [references] if isinstance(references, str) else list(references)
    if not references:
        return None
    score = metric.score_reply if metric.score_reply and "wording" in details else metric.score
    prefix = details.get("answer_prefix", "") if metric.reads_prefix else ""
    return float(score(prefix + prediction, references, details))
