"""ZeroSCROLLS (arXiv 2305.14196), scored as its paper describes. Its rows carry their prompts."""

import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.lengths import Rule, cut_end
from kvcomp.evaluation.benchmarks.metrics import (
    DIGITS,
    Details,
    Metric,
    best,
    english_words,
    f1,
    rouge_f,
)
from kvcomp.evaluation.benchmarks.published import (
    OFFLINE_ADVICE,
    Published,
    is_prepared,
    local_path,
    prepared,
)
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data.rows import DataRow, json_rows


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


_ROUGE = {"rouge": Metric(_rouge, ("rouge_score",))}
_F1 = {"f1": best(_ascii_f1, "anyascii")}
_TASKS = {
    "gov_report": Task(_ROUGE, 1024),
    "summ_screen_fd": Task(_ROUGE, 512),
    "qmsum": Task(_ROUGE, 512),
    "squality": Task(_ROUGE, 512),
    "qasper": Task(_F1, 128),
    "narrative_qa": Task(_F1, 64),
    "musique": Task(_F1, 32),
    "quality": Task({"accuracy": best(_letter)}, 10),
    "space_digest": Task({"similarity": best(_percentage)}, 36),
    "book_sum_sort": Task({"concordance": best(_order)}, 256),
}


@dataclass(kw_only=True)
class ZeroScrolls(Published):
    name = "zero_scrolls"
    TASKS = _TASKS

    path: str = "tau/zero_scrolls"

    def _rule(self) -> Rule:
        return cut_end

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        """`datasets` refuses this repository's script, so its archives are read directly."""
        local = local_path(str(self.path))
        for task in tasks:
            name = f"{task}.zip"
            archive = local / name if local else _hub_file(self.path, name, self.revision)
            if archive.is_file():
                yield from ((task, row) for row in _archived_rows(archive, "validation.jsonl"))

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
        yield replace(sample, references=row["references"])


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


def _hub_file(source: str, name: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        found = huggingface_hub.hf_hub_download(
            source, name, repo_type="dataset", revision=revision
        )
    except Exception as error:  # its errors share no base class
        raise ValueError(
            f"Could not download {name} of {source}: {error}\n{OFFLINE_ADVICE}"
        ) from error
    return Path(found)


def _archived_rows(path: Path, name: str) -> Iterator[DataRow]:
    """The rows of the JSONL file of that name, anywhere in a zip archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = next((x for x in archive.namelist() if x.rpartition("/")[2] == name), None)
            if member is None:
                raise ValueError(f"{path} holds no {name}.")
            yield from json_rows(zipfile.Path(archive, member))
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a readable zip archive: {error}") from None
