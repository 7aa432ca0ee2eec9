"""LooGLE (arXiv 2311.04939): a prepared copy, or the original's old or current rows.

Its own scripts execute a cloze answer. Here it is only parsed.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.metrics import Details, Metric, best, distinct_rouge
from kvcomp.evaluation.benchmarks.published import Templated
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data.rows import DataRow
from kvcomp.files import parse_literal

_ANSWER = "Source text:\n{context}\n\nA question about that text: {question}\nIts answer:"
_CLOZE = (
    "Source text:\n{context}\n\nIn this retelling, names are hidden:\n{question}\n"
    'A JSON object with the name behind each mask, in the form {{"<mask-0>": "a name"}}:'
)
_SUMMARY = "longdep_summarization"


def entities(reference: Any) -> dict[str, Any]:
    """A cloze reference: the entity behind each mask."""
    masks = parse_literal(reference) if isinstance(reference, str) else reference
    if not isinstance(masks, dict) or not masks:
        raise ValueError(f"the reference {reference!r} does not map masks to entities")
    return masks


def _cloze(matches: Callable[[str, str], bool]) -> Metric:
    def score(prediction: str, references: Sequence[Any], details: Details) -> float:
        expected, given = entities(references[0]), parse_literal(prediction)
        if not isinstance(given, dict):
            return 0.0
        hits = [matches(str(given[x]), str(expected[x])) for x in expected.keys() & given.keys()]
        return sum(hits) / len(expected)

    def score_reply(prediction: str, references: Sequence[Any], details: Details) -> float:
        """Without a chat template, a model writes on after its answer."""
        mapping = re.search(r"\{[^{}]*\}", prediction)
        return score(mapping[0] if mapping else prediction, references, details)

    return Metric(score, score_reply=score_reply, reads_prefix=True)


def _recall(kind: str, prediction: str, reference: str) -> float:
    return distinct_rouge(prediction or "None", reference, kind, "r")


def _bleu(weights: tuple[int, ...], prediction: str, reference: str) -> float:
    from nltk.translate.bleu_score import sentence_bleu

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that it is unsmoothed
        return float(sentence_bleu([reference.split()], (prediction or "None").split(), weights))


def _meteor(prediction: str, reference: str) -> float:
    from nltk.translate.meteor_score import single_meteor_score

    # Officially sets, whose order changes from run to run. Here words keep their first place.
    expected, given = (dict.fromkeys(text.split()) for text in (reference, prediction or "None"))
    return float(single_meteor_score(list(expected), list(given)))


def _check_wordnet() -> None:
    from nltk.corpus import wordnet

    try:
        wordnet.ensure_loaded()
    except LookupError:
        raise FileNotFoundError(
            "METEOR needs WordNet. Get it with: python -m nltk.downloader wordnet"
        ) from None


_TEXT = {
    **{f"rouge_{n}": best(partial(_recall, f"rouge-{n}"), "rouge") for n in "l1"},
    # Many answers are too short for one n-gram, and METEOR has a penalty even for a perfect match.
    "rouge_2": best(partial(_recall, "rouge-2"), "rouge", right_answer=None),
    "bleu_1": best(partial(_bleu, (1, 0, 0, 0)), "nltk"),
    "bleu_4": best(partial(_bleu, (0, 0, 0, 1)), "nltk", right_answer=None),
    "meteor": best(_meteor, "nltk", probe=_check_wordnet, right_answer=None),
}

_MASKS = {
    "exact_match": _cloze(lambda given, expected: given == expected),
    "partial_match": _cloze(lambda given, expected: bool({*given.split()} & {*expected.split()})),
}
_TASKS = {
    "shortdep_qa": Task(_TEXT, 300, _ANSWER),
    "longdep_qa": Task(_TEXT, 500, _ANSWER),
    "shortdep_cloze": Task(_MASKS, 50, _CLOZE),
    _SUMMARY: Task(_TEXT, 500, "A paper:\n{context}\n\nIts abstract:"),
}


@dataclass(kw_only=True)
class Loogle(Templated):
    name = "loogle"
    version = 2
    TASKS = _TASKS
    _DOCUMENT_FIELDS = ("context", "input")

    path: str = "simonjegou/loogle"
    metric: str | None = None  # None: rouge_l, and exact_match for the cloze task

    def _metric(self) -> str | None:
        return self.metric

    def _data_names(self, task: str) -> list[str]:
        names = [task, "summarization"] if task == _SUMMARY else [task]
        return names[::-1] if str(self.path).startswith("bigai") else names

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        for sample, answer in self._questions(task, row):
            if task == "shortdep_cloze":
                try:
                    answer = entities(answer)
                except ValueError as error:
                    raise row.error(str(error)) from None
            yield replace(sample, references=[answer], use_chat_template=False)

    def _questions(self, task: str, row: DataRow) -> Iterator[tuple[Sample, object]]:
        if sample := self._prepared(task, row):
            yield sample, row["answer"]
            return
        if "qa_pairs" not in row:
            pairs = [(row.fields.get("question") or "", row["answer"])]
        elif task == _SUMMARY:
            pairs = [("", row["output"])]
        else:
            written = row["qa_pairs"]
            parsed = parse_literal(written) if isinstance(written, str) else written
            if not isinstance(parsed, list):
                raise row.error("'qa_pairs' is not a literal list of questions")
            records = DataRow(row.place, {"qa_pairs": parsed}).rows("qa_pairs")
            pairs = [(record.text("Q"), record["A"]) for record in records]
        text = row.text("context", "input")
        for asked, answer in pairs:
            yield (
                self._from_template(task, row, context=text, input=text, question=asked, Q=asked),
                answer,
            )
