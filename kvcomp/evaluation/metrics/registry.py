"""Which metric scores which task."""

from collections.abc import Iterable, Mapping

from kvcomp.evaluation.metrics import (
    general,
    infinitebench,
    longbench,
    loogle,
    maths,
    ruler,
    scbench,
    zero_scrolls,
)
from kvcomp.evaluation.metrics.metric import Metric, Tasks
from kvcomp.evaluation.options import check_choice

BENCHMARKS: Mapping[str, Tasks] = {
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
    check_choice("benchmark", benchmark, BENCHMARKS)
    return list(dict.fromkeys(x for metrics in BENCHMARKS[benchmark].values() for x in metrics))


def find_metric(benchmark: str, task: str, name: str | None) -> Metric:
    """The metric of that name, or the task's default if only other tasks have that one."""
    names = metric_names(benchmark)
    if name is not None:
        check_choice(f"{benchmark} metric", name, names)
    task = "file" if benchmark == "file" else task
    check_choice(f"{benchmark} task", task, BENCHMARKS[benchmark])
    metrics = BENCHMARKS[benchmark][task]
    return metrics.get(name or "") or next(iter(metrics.values()))


def check_metrics(benchmark: str, tasks: Iterable[str], name: str | None) -> None:
    for task in tasks:
        find_metric(benchmark, task, name).check(f"{benchmark} {task}")
