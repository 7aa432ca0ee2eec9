"""LongBench and LongBench-E (arXiv 2308.14508), and LongBench-v2 (arXiv 2412.15204)."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.built_in import Draw
from kvcomp.evaluation.benchmarks.metrics import (
    Details,
    Metric,
    best,
    chinese_characters,
    detail,
    distinct_rouge,
    english_f1,
    f1,
)
from kvcomp.evaluation.benchmarks.published import Templated
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data.rows import DataRow

_ANSWER = "Source text:\n{context}\n\nUsing that text, reply in a few words at most.\n{input}"
_SUMMARY = "Source text:\n{context}\n\nCondense that text to about one page."
_EXAMPLES = "Solved cases follow. Finish the last in the same form.\n\n{context}\n\n{input}"


@cache
def _segmenter() -> Any:
    import jieba

    jieba.setLogLevel(logging.WARNING)
    segmenter = jieba.Tokenizer()
    # Left to itself, jieba unmarshals a cache from the temporary folder, which anyone can write.
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


def _chinese_f1(prediction: str, reference: str) -> float:
    def words(text: str) -> list[str]:
        return list(filter(None, map(chinese_characters, _segmenter().cut(text))))

    return f1(words(prediction), words(reference))


def _rouge_l(prediction: str, reference: str) -> float:
    return distinct_rouge(prediction, reference, "rouge-l", "f")


def _chinese_rouge_l(prediction: str, reference: str) -> float:
    return _rouge_l(" ".join(_segmenter().cut(prediction)), " ".join(_segmenter().cut(reference)))


def _classification(prediction: str, references: Sequence[Any], details: Details) -> float:
    named = [name for name in detail(details, "all_classes") if name in prediction]

    def score(reference: str) -> float:
        # The official loop removes from the list that it walks, and so spares the next entry.
        left, removed = [], False
        for name in named:
            removed = not removed and name != reference and name in reference
            if not removed:
                left.append(name)
        return 1 / len(left) if reference in left else 0.0

    return max(score(str(reference)) for reference in references)


def _count(prediction: str, reference: str) -> float:
    numbers = re.findall(r"\d+", prediction)
    return numbers.count(reference) / len(numbers) if numbers else 0.0


def _retrieval(prediction: str, reference: str) -> float:
    paragraph = re.search(r"(?:Paragraph |段落)(\d+)", reference)
    if paragraph is None:
        raise ValueError(f"the reference {reference!r} names no paragraph")
    return _count(prediction, paragraph[1])


def _code_line(prediction: str) -> str:
    lines = prediction.lstrip("\n").split("\n")
    return next((line for line in lines if not re.search("`|#|//", line)), "")


def _difflib(prediction: str, reference: str) -> float:
    line = _code_line(prediction)
    ratio = 1.0 if line == reference else difflib.SequenceMatcher(None, line, reference).ratio()
    return round(100 * ratio) / 100


def _indel(prediction: str, reference: str) -> float:
    from rapidfuzz.distance import Indel

    return round(100 * Indel.normalized_similarity(_code_line(prediction), reference)) / 100


def _on_first_line(metric: Metric) -> Metric:
    def score(prediction: str, references: Sequence[Any], details: Details) -> float:
        return metric.score(prediction.lstrip("\n").split("\n")[0], references, details)

    return replace(metric, score=score)


def _choice(prediction: str, reference: str) -> float:
    text, phrase = prediction.replace("*", ""), "The correct answer is "
    found = re.search(rf"{phrase}\(([A-D])\)", text) or re.search(rf"{phrase}([A-D])", text)
    return float(found is not None and found[1] == reference)


_F1 = {"f1": best(english_f1)}
_ROUGE = {"rouge_l": best(_rouge_l, "rouge")}
_CHINESE_ROUGE = {"rouge_l": best(_chinese_rouge_l, "rouge", "jieba")}
_CLASSES = {"accuracy": _on_first_line(Metric(_classification))}
_RETRIEVAL = {"accuracy": best(_retrieval)}
_CODE = {"difflib": best(_difflib), "indel": best(_indel, "rapidfuzz")}

_TASKS = {
    "narrativeqa": Task(_F1, 128, _ANSWER),
    "qasper": Task(_F1, 128, _ANSWER + '\nIf the text does not say, reply "unanswerable".'),
    "multifieldqa_en": Task(_F1, 64, _ANSWER),
    "multifieldqa_zh": Task(
        {"f1": best(_chinese_f1, "jieba")},
        64,
        "材料：\n{context}\n\n依据材料，用几个字作答。\n{input}",
    ),
    "hotpotqa": Task(_F1, 32, _ANSWER),
    "2wikimqa": Task(_F1, 32, _ANSWER),
    "musique": Task(_F1, 32, _ANSWER),
    "dureader": Task(_CHINESE_ROUGE, 128, "材料：\n{context}\n\n依据材料作答。\n{input}"),
    "gov_report": Task(_ROUGE, 512, _SUMMARY),
    "qmsum": Task(
        _ROUGE, 512, "Record of a meeting:\n{context}\n\nReply in a short paragraph.\n{input}"
    ),
    "multi_news": Task(_ROUGE, 512, _SUMMARY),
    "vcsum": Task(_CHINESE_ROUGE, 512, "会议原文：\n{context}\n\n用一段话概括这次会议。"),
    "trec": Task(_CLASSES, 64, _EXAMPLES),
    "triviaqa": Task({"f1": _on_first_line(_F1["f1"])}, 32, _EXAMPLES),
    "samsum": Task({"rouge_l": _on_first_line(_ROUGE["rouge_l"])}, 128, _EXAMPLES),
    "lsht": Task(_CLASSES, 64, "仿照前面的示例，写出最后一条的类别。\n\n{context}\n\n{input}"),
    "passage_count": Task(
        {"accuracy": best(_count)},
        32,
        "{context}\n\nSome of those paragraphs repeat. How many different ones are there? "
        "Reply with one number.",
    ),
    "passage_retrieval_en": Task(
        _RETRIEVAL,
        32,
        "{context}\n\nOne of those paragraphs is summed up here:\n{input}\n\n"
        "Which one? Reply with the word Paragraph and its number.",
    ),
    "passage_retrieval_zh": Task(
        _RETRIEVAL,
        32,
        "{context}\n\n其中一段的大意是：\n{input}\n\n是哪一段？只写“段落”和它的序号。",
    ),
    "lcc": Task(_CODE, 64, "{context}"),
    "repobench-p": Task(_CODE, 64, "{context}{input}"),
}

_WITHOUT_CHAT = {"trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p"}
_NOT_IN_E = {"narrativeqa", "musique", "qmsum", "dureader", "vcsum", "lsht"}

_E_TASKS = {name: x for name, x in _TASKS.items() if name not in _NOT_IN_E and "_zh" not in name}
_V2_CHOICE = best(_choice, reads_prefix=True, right_answer="The correct answer is ({})")

_V2_PROMPT = (
    "Source text:\n{context}\n\nOne of the four options fits that text.\n{question}\n"
    "(A) {OPTION_A}\n(B) {OPTION_B}\n(C) {OPTION_C}\n(D) {OPTION_D}\n\n"
    'Reply "The correct answer is (X)", with its letter in place of X.'
)
_V2_TASKS = {"longbench_v2": Task({"accuracy": _V2_CHOICE}, 128, _V2_PROMPT)}


@dataclass(kw_only=True)
class LongBench(Templated):
    name = "longbench"
    TASKS = _TASKS

    path: str = "Xnhyacinth/LongBench"
    metric: str | None = None  # for the code tasks: difflib or indel

    def _samples(self, draw: Draw) -> list[Sample]:
        tokenizer = draw.meter.tokenizer
        ends = [tokenizer.eos_token_id, tokenizer.encode("\n", add_special_tokens=False)[-1]]
        one_line = {"eos_token_id": [x for x in ends if x is not None], "min_new_tokens": 1}
        return [
            replace(sample, generation=one_line) if sample.task == "samsum" else sample
            for sample in super()._samples(draw)
        ]

    def _metric(self) -> str | None:
        return self.metric

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample = self._prepared(task, row) or self._from_template(
            task, row, context=row.text("context"), input=row.text("input")
        )
        if not (sample.question or sample.answer_prefix):
            # Code goes straight on, and the model must be fed something after the compression.
            end = sample.context.rstrip().rfind("\n") + 1
            sample = replace(sample, context=sample.context[:end], question=sample.context[end:])
        classes = {"all_classes": row.values("all_classes")} if task in ("trec", "lsht") else {}
        yield replace(
            sample,
            references=row.values("answers"),
            use_chat_template=task not in _WITHOUT_CHAT,
            details={**sample.details, **classes, **row.pick("_id")},
        )


@dataclass(kw_only=True)
class LongBenchE(LongBench):
    name = "longbench_e"
    TASKS = _E_TASKS

    def _data_names(self, task: str) -> list[str]:
        return [f"{task}_e"]

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        [sample] = super()._parse(task, row)
        yield replace(sample, details={**sample.details, "bucket": length_bucket(row["length"])})


def length_bucket(length: float) -> str:
    """LongBench-E reports by the data's `length` field."""
    return "0-4k" if length < 4000 else "4-8k" if length < 8000 else "8k+"


@dataclass(kw_only=True)
class LongBenchV2(Templated):
    name = "longbench_v2"
    version = 2
    TASKS = _V2_TASKS

    path: str = "simonjegou/LongBench-v2"
    max_prompt_tokens: int | None = 120_000

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        original = str(self.path).startswith(("THUDM/", "zai-org/"))
        rows = self._dataset(None, "train") if original else self._dataset("0shot")
        return ((self.name, row) for row in rows)

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample = self._prepared(task, row) or self._from_template(
            task,
            row,
            context=row.text("context").strip(),
            question=row.text("question").strip(),
            **{f"OPTION_{x}": row.text(f"choice_{x}").strip() for x in "ABCD"},
        )
        size = {"bucket": row["length"]} if "length" in row else {}
        yield replace(
            sample,
            references=[row.text("answer")],
            generation={"do_sample": True, "temperature": 0.1},
            details={**sample.details, **size, **row.pick("_id", "domain", "difficulty")},
        )
