"""Predictions to score, from files as the benchmarks' own scripts write them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmarks.data_row import DataRow
from kvcomp.evaluation.benchmarks.formats import record_rows
from kvcomp.evaluation.benchmarks.sources import task_in_name
from kvcomp.evaluation.metrics import score_row
from kvcomp.evaluation.metrics.longbench import length_bucket
from kvcomp.evaluation.metrics.loogle import entities
from kvcomp.evaluation.metrics.registry import BENCHMARKS

# LongBench-v2's files hold the model's text as `response`, and a letter taken from it as `pred`.
_PREDICTIONS = ("prediction", "response", "pred")
_REFERENCES = ("references", "answers", "outputs", "ground_truth", "label", "answer")


@dataclass(frozen=True)
class Prediction:
    place: str
    benchmark: str
    task: str
    prediction: str
    references: list[Any]
    details: dict[str, Any]

    def score(self) -> float | None:
        try:
            return score_row(
                self.benchmark, self.task, self.prediction, self.references, self.details
            )
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.place}: {str(error).rstrip('.')}.") from None

    def weight(self) -> int:
        """LooGLE's cloze task counts masks, and every other task rows."""
        is_cloze = (self.benchmark, self.task) == ("loogle", "shortdep_cloze")
        return len(entities(self.references[0])) if is_cloze else 1


def task_name(benchmark: str, name: str) -> str:
    if benchmark == "longbench_e":
        return name.removesuffix("_e")
    return name.removeprefix("scbench_") if benchmark == "scbench" else name


def read_predictions(
    path: Path, benchmark: str, task: str | None, metric: str | None
) -> Iterator[Prediction]:
    rows = [question for row in record_rows(path) for question in _questions(row)]
    valid = list(BENCHMARKS[benchmark])
    usual = task or (valid[0] if len(valid) == 1 else task_in_name(path, valid))
    functions: dict[str, list[str]] = defaultdict(list)  # RepoQA: the targets in each repository
    for row in rows:
        if "func_name" in row:
            functions[row["repo"]] += row.values(*_REFERENCES)
    for row in rows:
        own = task_name(benchmark, row.text("task")) if "task" in row else None
        details = {**_details(benchmark, row), "metric": metric}
        if benchmark == "scbench" and own:  # there it names the turn's kind
            details["subtask"], own = own, None
        if "func_name" in row:
            details["functions"] = functions[row["repo"]]
        name = own or usual
        if name is None:
            raise ValueError(f"{path} does not name its task. Give --task: {', '.join(valid)}.")
        if task in (None, name):
            references = row.values(*_REFERENCES, "output")
            yield Prediction(row.place, benchmark, name, _prediction(row), references, details)


def _questions(row: DataRow) -> list[DataRow]:
    """LooGLE writes a row for each document, with lists of predictions and references."""
    if "llm_output" not in row:
        return [row]
    given, expected = row.values("llm_output"), row.values("output")
    if len(given) != len(expected):
        raise row.error(f"{len(given)} predictions have {len(expected)} references")
    pairs = zip(given, expected, strict=True)
    return [DataRow(row.place, {"prediction": x, "references": [y]}) for x, y in pairs]


def _prediction(row: DataRow) -> str:
    """A run that got no answer may have stored null."""
    name = next((name for name in _PREDICTIONS if name in row.fields), None)
    return "" if name is not None and name not in row else row.text(*_PREDICTIONS)


def _details(benchmark: str, row: DataRow) -> dict[str, Any]:
    details = row.pick("all_classes", "difficulty", "lang")
    if benchmark == "longbench_e":
        if not isinstance(row["length"], int | float):
            raise row.error(f"'length' must be a number; got {row['length']!r}")
        details["bucket"] = length_bucket(row["length"])
    elif benchmark == "longbench_v2" and "length" in row:
        details["bucket"] = row["length"]
    if isinstance(row.fields.get("turn_idx"), int):
        details["turn"] = row["turn_idx"] + 1
    return details
