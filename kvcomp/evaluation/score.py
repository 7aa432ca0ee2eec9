"""`kvcomp-score`: score stored results or a benchmark's own prediction file, without torch."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from kvcomp.evaluation.final_answer import holds_reasoning
from kvcomp.evaluation.metrics.registry import BENCHMARKS, check_metrics
from kvcomp.evaluation.options import check_choice
from kvcomp.evaluation.predictions import Prediction, read_predictions, task_name

_GROUPS = ("bucket", "difficulty", "subtask", "turn")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kvcomp-score",
        description="Score a results folder again, or a prediction file in a benchmark's format. "
        "For a file, the last line printed is the score, from 0 to 100. Nothing is written.",
    )
    parser.add_argument(
        "path", type=Path, help="a results folder, or a JSONL, JSON or Parquet file"
    )
    parser.add_argument("--benchmark", help=f"one of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--task", help="default: what the rows or the file's name say")
    parser.add_argument("--metric", help="where a task has several, e.g. indel for lcc")
    options = parser.parse_args(arguments)
    try:
        if not options.path.exists():
            raise FileNotFoundError(f"There is nothing at {options.path.absolute()}.")
        report = _score_folder if options.path.is_dir() else _score_file
        print(report(options.path, options.benchmark, options.task, options.metric))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"kvcomp-score: {error}", file=sys.stderr)
        return 2
    return 0


def _score_file(path: Path, benchmark: str | None, task: str | None, metric: str | None) -> str:
    if benchmark is None:
        raise ValueError(f"A prediction file needs --benchmark: one of {', '.join(BENCHMARKS)}.")
    benchmark = "math500" if benchmark == "math" else benchmark
    check_choice("benchmark", benchmark, BENCHMARKS)
    if task is not None and benchmark != "file":
        check_choice(f"{benchmark} task", task_name(benchmark, task), BENCHMARKS[benchmark])
    answers = list(read_predictions(path, benchmark, task and task_name(benchmark, task), metric))
    check_metrics(benchmark, {answer.task for answer in answers}, metric)
    if places := [answer.place for answer in answers if holds_reasoning(answer.prediction)]:
        raise ValueError(
            f"{len(places)} predictions hold reasoning, first at {places[0]}. It would be graded "
            "with the answer, so cut it out first."
        )

    tasks: dict[str, list[tuple[Prediction, float]]] = defaultdict(list)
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


def _percent(scored: list[tuple[Prediction, float]]) -> float:
    weights = [answer.weight() for answer, _ in scored]
    total = sum(score * weight for (_, score), weight in zip(scored, weights, strict=True))
    return round(100 * total / sum(weights), 2)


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


def _to_score_again(path: Path, row: Mapping[Any, Any], metric: str | None) -> Prediction | None:
    is_likelihood = row.get("choice_log_likelihoods") or row.get("scored_tokens", 0) > 0
    if is_likelihood or (metric is None and "metric_fingerprint" in row["config"]):
        return None
    return Prediction(
        place=f"{path}, sample {row['sample_id']}",
        benchmark=row["benchmark"] if row["benchmark"] in BENCHMARKS else "file",
        **{name: row[name] for name in ("task", "prediction", "references")},
        details={**row["details"], **({"metric": metric} if metric else {})},
    )


if __name__ == "__main__":
    sys.exit(main())
