"""The metrics of LongBench, LongBench-E and LongBench-v2."""

import difflib
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from kvcomp.evaluation.benchmarks.metrics import (
    Details,
    Metric,
    Tasks,
    best,
    chinese_characters,
    detail,
    distinct_rouge,
    english_f1,
    f1,
)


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


def length_bucket(length: float) -> str:
    """LongBench-E reports by the data's `length` field."""
    return "0-4k" if length < 4000 else "4-8k" if length < 8000 else "8k+"


_F1 = {"f1": best(english_f1)}
_ROUGE = {"rouge_l": best(_rouge_l, "rouge")}
_CHINESE_ROUGE = {"rouge_l": best(_chinese_rouge_l, "rouge", "jieba")}
_CLASSES = {"accuracy": _on_first_line(Metric(_classification))}
_RETRIEVAL = {"accuracy": best(_retrieval)}
_CODE = {"difflib": best(_difflib), "indel": best(_indel, "rapidfuzz")}

TASKS: Tasks = {
    "narrativeqa": _F1,
    "qasper": _F1,
    "multifieldqa_en": _F1,
    "multifieldqa_zh": {"f1": best(_chinese_f1, "jieba")},
    "hotpotqa": _F1,
    "2wikimqa": _F1,
    "musique": _F1,
    "dureader": _CHINESE_ROUGE,
    "gov_report": _ROUGE,
    "qmsum": _ROUGE,
    "multi_news": _ROUGE,
    "vcsum": _CHINESE_ROUGE,
    "trec": _CLASSES,
    "triviaqa": {"f1": _on_first_line(_F1["f1"])},
    "samsum": {"rouge_l": _on_first_line(_ROUGE["rouge_l"])},
    "lsht": _CLASSES,
    "passage_count": {"accuracy": best(_count)},
    "passage_retrieval_en": _RETRIEVAL,
    "passage_retrieval_zh": _RETRIEVAL,
    "lcc": _CODE,
    "repobench-p": _CODE,
}
_NOT_IN_E = {"narrativeqa", "musique", "qmsum", "dureader", "vcsum", "lsht"}
E_TASKS: Tasks = {
    task: metrics
    for task, metrics in TASKS.items()
    if task not in _NOT_IN_E and not task.endswith("_zh")
}
_V2_CHOICE = best(_choice, reads_prefix=True, right_answer="The correct answer is ({})")
V2_TASKS: Tasks = {"longbench_v2": {"accuracy": _V2_CHOICE}}
