"""ZeroSCROLLS (arXiv 2305.14196). Its rows carry their prompts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.lengths import Rule, cut_end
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
