"""Metrics for a user's own answers, in any language."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

from kvcomp.evaluation.metrics.maths import worked_result
from kvcomp.evaluation.metrics.metric import Metric, best
from kvcomp.evaluation.metrics.overlap import english_f1, f1

# Scripts that are written without spaces: Thai and Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_NUMBER = re.compile(r"((?:(?<![\w.)%-])-)?[0-9]+(?:[.,][0-9]+)*(?:e[+-][0-9]{2}\b)?)")
# Within a formula, one number with any words and units beside it.
_AMONG_WORDS = re.compile(r"[^\d\\^-]*(-?[0-9]+(?:[.,][0-9]+)*)(?:[^\d\\^]+(?:\^[23])?)?")
_GROUPING_SPACE = re.compile(r"(?<=[0-9])[\u00a0\u2009\u202f](?=[0-9]{3}\b)")
_ARTICLES = {"a", "an", "the"}


def _number(text: str) -> str:
    """One spelling for 1,200, 1200.0 and 1.2e+03, and for 3,5 and 3.50."""
    if re.fullmatch(r"-?[0-9]+([.,][0-9]+)?e.*", text):
        text = format(Decimal(text.replace(",", ".")), "f")
    elif re.fullmatch(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"-?[1-9][0-9]{0,2}(\.[0-9]{3})+(\.[0-9]{3}|,[0-9]+)", text):
        text = text.replace(".", "")
    decimal = re.fullmatch(r"(-?[0-9]+)[.,]([0-9]+)", text)
    return f"{decimal[1]}.{decimal[2]}".rstrip("0").rstrip(".") if decimal else text


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", _GROUPING_SPACE.sub("", text))
    text = text.casefold().replace("\u2212", "-")
    words = []
    for index, piece in enumerate(_NUMBER.split(re.sub("['’]", "", text))):
        if index % 2:
            words.append(_number(piece))
        else:
            letters = (x if unicodedata.category(x)[0] in "LMN" else " " for x in piece)
            words += _UNSPACED.sub(r" \g<0> ", "".join(letters)).split()
    return words


def _both(prediction: str, reference: str) -> tuple[list[str], list[str]]:
    given, expected = _words(prediction), _words(reference)
    if not expected:  # an answer such as "+"
        return prediction.split(), reference.split()
    if set(expected) <= _ARTICLES:  # an answer such as option "A"
        return given, expected
    return [x for x in given if x not in _ARTICLES], [x for x in expected if x not in _ARTICLES]


def _f1(prediction: str, reference: str) -> float:
    return f1(*_both(prediction, reference))


def _exact_match(prediction: str, reference: str) -> float:
    given, expected = _both(prediction, reference)
    return float(given == expected)


def _contains(prediction: str, reference: str) -> float:
    both = _both(prediction, worked_result(reference) or reference)
    given, expected = (f" {' '.join(words)} " for words in both)
    return float(expected in given)


def _formula(text: str) -> str:
    """One spelling for what TeX prints alike. As words, 1/2 would equal 2/1, and x+y equal x-y."""
    text = re.sub(r"\\[dt]frac", r"\\frac", text).replace("{,}", ",")
    text = re.sub(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\left|\\right|\^\s*\{?\\circ\}?|\\[,;:! $%]|[\s$%~]", "", text)
    text = re.sub(r"^[A-Za-z]=", "", text)
    return re.sub(r"\{(\w)\}", r"\1", text).casefold().removesuffix(".")


def _on_results(pair: Callable[[str, str], float]) -> Metric:
    """Where the reference is a worked solution, only its result and the prediction's count."""

    def score(prediction: str, reference: str) -> float:
        if not (expected := worked_result(reference)):
            return pair(prediction, reference)
        given = worked_result(prediction, may_go_on=True)
        if not _NUMBER.fullmatch(formula := _formula(expected)):
            return float(_formula(given) == formula) if given else pair(prediction, expected)
        if not given:
            return float(list(map(_number, _NUMBER.findall(prediction)[-1:])) == [_number(formula)])
        found = _AMONG_WORDS.fullmatch(_formula(given))
        return float(found is not None and _number(found[1]) == _number(formula))

    return best(score)


METRICS: dict[str, Metric] = {
    "f1": _on_results(_f1),
    "exact_match": _on_results(_exact_match),
    "contains": best(_contains),
    "squad_f1": _on_results(english_f1),
}
