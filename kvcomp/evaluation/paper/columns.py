"""The columns of a paper's table: tasks, their average, and further metrics."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd

from kvcomp.evaluation.results.names import checked_names
from kvcomp.evaluation.results.statistics import is_pooled
from kvcomp.evaluation.results.units import Metric, described, has_values

AVERAGE = "average"


@dataclass(frozen=True)
class Column:
    name: str  # what the user calls it
    heading: str
    metric: Metric
    task: str | None = None  # None for a column over all the table's tasks


def choose_columns(
    results: pd.DataFrame,
    main: Metric,
    chosen: str | Iterable[str] | None,
    digits: int | None,
    lower_is_better: str | Iterable[str],
) -> tuple[list[Column], pd.DataFrame]:
    """The columns, and the results of the tasks among them; of all tasks, if there is none."""
    numbers = [x for x in results.select_dtypes(["number", "bool"]).columns if isinstance(x, str)]
    lower = checked_names("lower_is_better", lower_is_better, numbers)

    def adjusted(metric: Metric) -> Metric:
        return replace(
            metric,
            sign=-1 if metric.column in lower else metric.sign,
            digits=metric.digits if digits is None else digits,
            significant=metric.significant if digits is None else 0,
        )

    tasks = list(results.loc[results[main.column].notna(), "task"].unique())
    heading = "Overall" if is_pooled(results, main.column) else "Average"
    average = Column(AVERAGE, heading, adjusted(main))
    by_task = {task: Column(task, task, adjusted(main), task) for task in tasks}
    if chosen is None:
        columns = [*by_task.values(), average] if len(tasks) > 1 else list(by_task.values())
        if lacking := [task for task in results["task"].unique() if task not in by_task]:
            warnings.warn(
                f"These tasks have no {main.column}, and are left out: {', '.join(lacking)}. "
                "For a table of them, choose a metric that they have.",
                stacklevel=3,
            )
    else:
        metrics = [adjusted(described(x)) for x in numbers if has_values(results, x)]
        offered = by_task.copy()  # a task keeps its name, even if a metric has the same
        for column in (average, *(Column(x.column, x.label, x) for x in metrics)):
            offered.setdefault(column.name, column)
        columns = [offered[name] for name in checked_names("columns", chosen, offered)]
    if not columns:
        raise ValueError(f"columns must name a task, a metric or {AVERAGE!r}; got none.")

    if shown_tasks := [column.task for column in columns if column.task is not None]:
        results = results[results["task"].isin(shown_tasks)]
    for column in columns:
        if not has_values(results, column.metric.column):
            raise ValueError(f"columns names {column.name!r}, which the tasks beside it lack.")
    return columns, results
