"""`kvcomp-score`: score stored results or a benchmark's own prediction file, without torch."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from kvcomp.errors import as_command
from kvcomp.evaluation.benchmarks.longbench import length_bucket
from kvcomp.evaluation.benchmarks.loogle import entities
from kvcomp.evaluation.benchmarks.published import task_in_name
from kvcomp.evaluation.benchmarks.registry import built_in_tasks, check_metrics, score_row
from kvcomp.evaluation.data.rows import DataRow, record_rows
from kvcomp.evaluation.final_answer import holds_reasoning
from kvcomp.evaluation.option_checks import check_choice

# LongBench-v2's files hold the model's text as `response`, and a letter taken from it as `pred`.
_PREDICTIONS = ("prediction", "response", "pred")
_REFERENCES = ("references", "answers", "outputs", "ground_truth", "label", "answer")

_GROUPS = ("bucket", "difficulty", "subtask", "turn")


@dataclass(frozen=True)
class _Prediction:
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


@as_command("kvcomp-score")
def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="kvcomp-score",
        description="Score a results folder again, or a prediction file in a benchmark's format. "
        "For a file, the last line printed is the score, from 0 to 100. Nothing is written.",
    )
    parser.add_argument(
        "path", type=Path, help="a results folder, or a JSONL, JSON or Parquet file"
    )
    parser.add_argument("--benchmark", help=f"one of: {', '.join(built_in_tasks())}")
    parser.add_argument("--task", help="default: what the rows or the file's name say")
    parser.add_argument("--metric", help="where a task has several, e.g. indel for lcc")
    options = parser.parse_args(words)
    if not options.path.exists():
        raise FileNotFoundError(f"There is nothing at {options.path.absolute()}.")
    report = _score_folder if options.path.is_dir() else _score_file
    print(report(options.path, options.benchmark, options.task, options.metric))


def _score_folder(path: Path, benchmark: str | None, task: str | None, metric: str | None) -> str:
    from kvcomp.evaluation.results.load import load_results
    from kvcomp.evaluation.results.summary import summary
    from kvcomp.evaluation.results.tables import as_text

    results = load_results(path)
    for column, value in (("benchmark", benchmark), ("task", task)):
        if value is not None:
            check_choice(column, value, list(results[column].unique()))
            results = results[results[column] == value]
    if results.empty:
        raise ValueError(f"{path} has no results.")
    rows = results.to_dict("records")
    predictions = [_to_score_again(path, row, metric) for row in rows]
    for name, own_task in dict.fromkeys((x.benchmark, x.task) for x in predictions if x):
        check_metrics(name, [own_task], metric)
    scores = [x.score() if x else row["score"] for x, row in zip(predictions, rows, strict=True)]
    rescored = results.assign(score=scores).astype({"score": float})
    changed = (rescored["score"].fillna(-1) != results["score"].fillna(-1)).sum()
    verdict = f"{changed} of {len(scores)} scores differ from those stored."
    if left := predictions.count(None):
        verdict += (
            f" {left} were left as they are, since only a sweep scores choices, a perplexity, or "
            "by code of your own."
        )
    return f"{as_text(summary(rescored))}\n\n{verdict}"


def _to_score_again(path: Path, row: Mapping[Any, Any], metric: str | None) -> _Prediction | None:
    is_likelihood = row.get("choice_log_likelihoods") or row.get("scored_tokens", 0) > 0
    if is_likelihood or (metric is None and "metric_fingerprint" in row["config"]):
        return None
    return _Prediction(
        place=f"{path}, sample {row['sample_id']}",
        benchmark=row["benchmark"] if row["benchmark"] in built_in_tasks() else "file",
        **{name: row[name] for name in ("task", "prediction", "references")},
        details={**row["details"], **({"metric": metric} if metric else {})},
    )


def _score_file(path: Path, benchmark: str | None, task: str | None, metric: str | None) -> str:
    if benchmark is None:
        raise ValueError(
            f"A prediction file needs --benchmark: one of {', '.join(built_in_tasks())}."
        )
    check_choice("benchmark", benchmark, built_in_tasks())
    if task is not None and benchmark != "file":
        check_choice(f"{benchmark} task", _task_name(benchmark, task), built_in_tasks()[benchmark])
    answers = list(_read_predictions(path, benchmark, task and _task_name(benchmark, task), metric))
    check_metrics(benchmark, {answer.task for answer in answers}, metric)
    if places := [answer.place for answer in answers if holds_reasoning(answer.prediction)]:
        raise ValueError(
            f"{len(places)} predictions hold reasoning, first at {places[0]}. It would be graded "
            "with the answer, so cut it out first."
        )

    tasks: dict[str, list[tuple[_Prediction, float]]] = defaultdict(list)
    for answer in answers:
        if (score := answer.score()) is not None:
            tasks[answer.task].append((answer, score))
    if not tasks:
        raise ValueError(f"{path} has no rows with a reference" + f" for {task}" * bool(task) + ".")
    lines = []
    for name, scored in tasks.items():
        lines.append(f"{name}: {_percent(scored):.2f} ({len(scored)} rows)")
        for field in _GROUPS:
            groups = defaultdict(list)
            for answer, score in scored:
                if field in answer.details:
                    groups[str(answer.details[field])].append((answer, score))
            for value, group in sorted(groups.items()):
                lines.append(f"  {field} {value}: {_percent(group):.2f} ({len(group)} rows)")
    if unlabelled := len(answers) - sum(map(len, tasks.values())):
        lines.append(f"without a reference, and left out: {unlabelled} rows")
    return "\n".join([*lines, f"{fmean(map(_percent, tasks.values())):.2f}"])


def _percent(scored: list[tuple[_Prediction, float]]) -> float:
    weights = [answer.weight() for answer, _ in scored]
    total = sum(score * weight for (_, score), weight in zip(scored, weights, strict=True))
    return round(100 * total / sum(weights), 2)


def _read_predictions(
    path: Path, benchmark: str, task: str | None, metric: str | None
) -> Iterator[_Prediction]:
    rows = [question for row in record_rows(path) for question in _questions(row)]
    valid = list(built_in_tasks()[benchmark])
    usual = task or (valid[0] if len(valid) == 1 else task_in_name(path, valid))
    functions: dict[str, list[str]] = defaultdict(list)  # RepoQA: the targets in each repository
    for row in rows:
        if "func_name" in row:
            functions[row["repo"]] += row.values(*_REFERENCES)
    for row in rows:
        own = _task_name(benchmark, row.text("task")) if "task" in row else None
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
            yield _Prediction(row.place, benchmark, name, _prediction(row), references, details)


def _task_name(benchmark: str, name: str) -> str:
    if benchmark == "longbench_e":
        return name.removesuffix("_e")
    return name.removeprefix("scbench_") if benchmark == "scbench" else name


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


if __name__ == "__main__":
    sys.exit(main())
