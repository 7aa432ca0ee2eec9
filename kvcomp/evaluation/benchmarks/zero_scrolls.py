"""ZeroSCROLLS (arXiv 2305.14196). Its rows carry their prompts."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.lengths import Rule, cut_end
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
from kvcomp.evaluation.benchmarks.published import (
    Published,
    archived_rows,
    hub_file,
    is_prepared,
    local_path,
    prepared,
)
from kvcomp.evaluation.data.rows import DataRow

_NEW_TOKENS = {
    "gov_report": 1024,
    "summ_screen_fd": 512,
    "qmsum": 512,
    "squality": 512,
    "qasper": 128,
    "narrative_qa": 64,
    "musique": 32,
    "quality": 10,
    "space_digest": 36,
    "book_sum_sort": 256,
}


@dataclass(kw_only=True)
class ZeroScrolls(Published):
    name = "zero_scrolls"

    path: str = "tau/zero_scrolls"

    def _rule(self) -> Rule:
        return cut_end

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        """`datasets` refuses this repository's script, so its archives are read directly."""
        local = local_path(str(self.path))
        for task in tasks:
            name = f"{task}.zip"
            archive = local / name if local else hub_file(self.path, name, self.revision)
            if archive.is_file():
                yield from ((task, row) for row in archived_rows(archive, "validation.jsonl"))

    def _rows(self) -> Iterator[tuple[str, DataRow]]:
        """Rows with one id are one question with several references."""
        merged: dict[tuple[str, object], DataRow] = {}
        for task, row in super()._rows():
            first = DataRow(row.place, {**row.fields, "references": []})
            kept = merged.setdefault((task, row.fields.get("id") or row.place), first)
            if "output" in row or "answer" in row:
                kept["references"].extend(filter(None, row.values("output", "answer")))
        return ((task, row) for (task, _), row in merged.items())

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample = prepared(task, row) if is_prepared(row) else _split(task, row)
        yield replace(sample, references=row["references"], max_new_tokens=_NEW_TOKENS[task])


def _split(task: str, row: DataRow) -> Sample:
    text, document, query = row.text("input"), row["document_end_index"], row["query_end_index"]
    if not (isinstance(document, int) and isinstance(query, int) and 0 <= document <= len(text)):
        raise row.error(f"the offsets {document} and {query} are not within 'input'")
    query = max(document, query)  # a summary has no query
    return Sample(
        id="",
        task=task,
        context=text[:document],
        question=text[document:query],
        answer_prefix=text[query:].strip(),
        references=[],
        details={"wording": "data", "separator": row.text("truncation_seperator")},
    )


# ---- ZeroSCROLLS' metrics, as its paper describes them.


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
