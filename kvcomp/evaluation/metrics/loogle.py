"""LooGLE's metrics. Its scripts execute a cloze answer; here it is only parsed."""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvcomp.evaluation.benchmarks.metrics import Details, Metric, Tasks, best, distinct_rouge
from kvcomp.evaluation.data.values import literal


def entities(reference: Any) -> dict[str, Any]:
    """A cloze reference: the entity behind each mask."""
    masks = literal(reference) if isinstance(reference, str) else reference
    if not isinstance(masks, dict) or not masks:
        raise ValueError(f"the reference {reference!r} does not map masks to entities")
    return masks


def _cloze(matches: Callable[[str, str], bool]) -> Metric:
    def score(prediction: str, references: Sequence[Any], details: Details) -> float:
        expected, given = entities(references[0]), literal(prediction)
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
TASKS: Tasks = {
    "shortdep_qa": _TEXT,
    "longdep_qa": _TEXT,
    "shortdep_cloze": {
        "exact_match": _cloze(lambda given, expected: given == expected),
        "partial_match": _cloze(
            lambda given, expected: bool({*given.split()} & {*expected.split()})
        ),
    },
    "longdep_summarization": _TEXT,
}
