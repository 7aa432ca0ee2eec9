"""LooGLE (arXiv 2311.04939): a prepared copy, or the original's old or current rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.published import Templated
from kvcomp.evaluation.data.rows import DataRow
from kvcomp.evaluation.data.values import literal
from kvcomp.evaluation.metrics.loogle import entities

_ANSWER = "Source text:\n{context}\n\nA question about that text: {question}\nIts answer:"
_SUMMARY = "longdep_summarization"
_TASKS = {  # new tokens, and our wording
    "shortdep_qa": (300, _ANSWER),
    "longdep_qa": (500, _ANSWER),
    "shortdep_cloze": (
        50,
        "Source text:\n{context}\n\nIn this retelling, names are hidden:\n{question}\n"
        'A JSON object with the name behind each mask, in the form {{"<mask-0>": "a name"}}:',
    ),
    _SUMMARY: (500, "A paper:\n{context}\n\nIts abstract:"),
}


@dataclass(kw_only=True)
class Loogle(Templated):
    name = "loogle"
    version = 2
    _OWN_PROMPTS = {task: prompt for task, (_, prompt) in _TASKS.items()}  # noqa: RUF012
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
            yield replace(
                sample, references=[answer], max_new_tokens=_TASKS[task][0], use_chat_template=False
            )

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
            parsed = literal(written) if isinstance(written, str) else written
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
