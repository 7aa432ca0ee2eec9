"""Measures of overlap that several benchmarks share."""

import re
import string
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stderr
from functools import cache
from typing import Any

# The official scripts leave out the opening 《, so it counts as a character.
_CHINESE_MARKS = (
    "！？｡。＂＃＄％＆＇（）＊＋，－／：；＜＝＞＠［＼］＾＿｀｛｜｝～｟｠｢｣､、〃》"
    "「」『』【】〔〕〖〗〘〙〚〛〜〝〞〟〰〾〿–—‘’‛“”„‟…‧﹏"
)
_NO_ASCII_MARKS = str.maketrans("", "", string.punctuation)
_NO_MARKS = str.maketrans("", "", string.punctuation + _CHINESE_MARKS)
DIGITS = re.compile(r"[0-9]+")


def english_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_ASCII_MARKS)).split()


def chinese_characters(text: str) -> str:
    return "".join(text.lower().translate(_NO_MARKS).split())


def f1(predicted: Sequence[str], expected: Sequence[str]) -> float:
    shared = (Counter(predicted) & Counter(expected)).total()
    return 2 * shared / (len(predicted) + len(expected)) if shared else 0.0


def english_f1(prediction: str, reference: str) -> float:
    return f1(english_words(prediction), english_words(reference))


def contains(prediction: str, reference: str) -> float:
    return float(reference.lower() in prediction.lower())


def share_found(prediction: str, references: Sequence[Any]) -> float:
    return sum(contains(prediction, str(reference)) for reference in references) / len(references)


def blanked(text: str, marks: Sequence[str]) -> str:
    for mark in marks:
        text = text.replace(mark, " ")
    return text


def distinct_rouge(prediction: str, reference: str, kind: str, statistic: str) -> float:
    """ROUGE by the `rouge` package, which counts distinct words and minds case."""
    from rouge import Rouge

    try:
        [scores] = Rouge(metrics=[kind]).get_scores([prediction], [reference])
    except (ValueError, RecursionError):  # no words, or a huge sentence: officially 0
        return 0.0
    return float(scores[kind][statistic])


def rouge_f(prediction: str, reference: str, kind: str) -> float:
    """ROUGE by the `rouge-score` package, without stemming."""
    return float(_rouge_scorer(kind).score(reference, prediction)[kind].fmeasure)


@cache
def _rouge_scorer(kind: str) -> Any:
    # It imports absl, which keeps `sys.stderr` and closes a redirected one when logging is set up.
    with redirect_stderr(sys.__stderr__):
        from rouge_score import rouge_scorer, tokenizers

    # Given no tokenizer, it logs through absl, which then takes over the root logger.
    return rouge_scorer.RougeScorer([kind], tokenizer=tokenizers.DefaultTokenizer(False))
