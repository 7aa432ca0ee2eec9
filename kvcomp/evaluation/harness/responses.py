"""What is recorded of a run: its responses, if the press has changed any, and its caches' sizes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from statistics import fmean
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, hash_args
from lm_eval.models.huggingface import HFLM

from kvcomp import keys
from kvcomp.engine.request import Answer
from kvcomp.errors import UnsupportedError
from kvcomp.evaluation.harness.arguments import Settings
from kvcomp.evaluation.harness.requests import Item
from kvcomp.evaluation.sweep.identity import NO_EFFECT
from kvcomp.model.identity import edits_key, weights_key
from kvcomp.model.parts import ModelParts

_ADVICE = {
    "loglikelihood": (
        "A press that acts while decoding needs a task in which the model writes. Any other needs "
        "a budget below the contexts' length, and a question_pattern that does not match too early."
    ),
    "loglikelihood_rolling": "Lower rolling_chunk_size, or the press's budget.",
    "generate_until": (
        "Lower its budget or its compression_interval, or see that question_pattern does not match "
        "too early."
    ),
}
_SELECTOR_ADVICE = (
    "A selector needs a budget below the prompts' length, and with dense_question, answers of more "
    "than one token."
)
_NOTE = "kvcomp_press_has_acted"
_HFLM_SETTINGS = (
    "add_bos_token",
    "max_gen_toks",
    "max_length",
    "mixed_precision_dtype",
    "prefix_token_id",
    "softmax_dtype",
    "think_end_token",
    "tokenizer_name",
    "truncation",
)


class Effect:
    """Refuses scores that a press cannot have touched, before any of them is stored.

    The harness's table would show the uncompressed model's score under the press's name. So the
    responses of one call go through `store` to the harness's cache.
    """

    def __init__(
        self, settings: Settings, kind: str, requests: Sequence[Instance], cache: CacheHook
    ) -> None:
        self._settings, self.kind, self._cache = settings, kind, cache
        self._tasks = [request.task_name for request in requests]
        self._held: list[tuple[Any, Any]] = []
        # A resumed run asks only for what it lacks, and may have stored all that the press changes.
        stored = () if cache.dbdict is None else cache.dbdict
        self._resumed = {x for x in set(self._tasks) if hash_args(_NOTE, [kind, x]) in stored}
        self._is_shown = not settings.compresses  # that the press has an effect
        self.changed: Counter[str] = Counter()  # answers, by task

    def check_reach(self, sizes: Iterable[tuple[Item, int, bool]], cause: str) -> None:
        """`sizes` has each item, its weight in the score, and whether a press can reach it."""
        lead: Counter[str | None] = Counter()
        for item, weight, is_reached in sizes:
            lead[self._tasks[item.number]] += weight if is_reached else -weight
        for task, margin in lead.items():
            if margin < 0 and self._settings.compresses and task not in self._resumed:
                raise UnsupportedError(f"Task {task}: {cause}" if task else cause)

    def note(self, item: Item, answer: Answer) -> None:
        is_rounded = answer.context.bits is not None
        is_changed = is_rounded or _is_changed(item, answer)
        self.changed[str(self._tasks[item.number])] += is_changed
        if is_changed and not self._is_shown:
            self._is_shown = True
            for task in set(self._tasks):
                self._cache.add_partial(_NOTE, [self.kind, task], True)

    def store(self, arguments: Any, response: Any) -> None:
        """Responses wait until the press has changed one."""
        self._held.append((arguments, response))
        while (self._is_shown or self._resumed) and self._held:
            self._cache.add_partial(self.kind, *self._held.pop())

    def check_shown(self) -> None:
        if self.changed and not (self._is_shown or self._resumed):
            press = self._settings.press
            advice = _SELECTOR_ADVICE if press and press.query_selector else _ADVICE[self.kind]
            raise UnsupportedError(
                f"{self._settings.spec.name} has changed nothing in any {self.kind} request, so "
                f"the scores would be those of the uncompressed model. {advice}"
            )


def _is_changed(item: Item, answer: Answer) -> bool:
    """A selector has no effect if every query of the answer has read everything."""
    context, selector = answer.context, answer.context.selector
    if selector is None or context.decoding_press is not None:
        return (context.change | answer.change).happened
    assert answer.bytes_read is not None and item.question is not None
    read, uncompressed = answer.bytes_read
    seen = context.length + len(item.question.lead) + len(answer.ids)
    may_skip = selector.budget < seen if selector.budget else selector.compression_ratio > 0
    # More than the whole is the price of an index, so the budget must tell.
    return context.change.happened or read < uncompressed or (read > uncompressed and may_skip)


@dataclass
class CacheSizes:
    """Sums over the contexts of one kind of request. A shared context counts once."""

    requests: int = 0
    contexts: int = 0
    context_tokens: int = 0
    kept_tokens: float = 0.0  # by the mean head
    cache_bytes: int = 0
    uncompressed_16_bit_bytes: int = 0
    host_bytes: int = 0
    read_fractions: list[float] = field(default_factory=list)  # of the requests that had a step
    peak_cache_bytes: int = 0  # the most of any request, with its question and its answer
    changed: Counter[str] = field(default_factory=Counter)  # requests, by task

    def add(self, answer: Answer, is_first_on_context: bool) -> None:
        self.requests += 1
        self.peak_cache_bytes = max(self.peak_cache_bytes, answer.peak_cache_bytes)
        if answer.bytes_read is not None:
            self.read_fractions.append(answer.bytes_read.read / answer.bytes_read.uncompressed)
        if is_first_on_context:
            context = answer.context
            self.contexts += 1
            self.context_tokens += context.length
            self.kept_tokens += context.kept_fraction * context.length
            self.cache_bytes += context.cache_bytes
            self.host_bytes += context.host_bytes
            self.uncompressed_16_bit_bytes += context.uncompressed_16_bit_bytes

    def describe(self) -> dict[str, Any]:
        """For the results file, under the names of a sweep's columns."""
        return {
            "requests": self.requests,
            "contexts": self.contexts,
            "context_tokens": self.context_tokens / self.contexts,
            "kept_fraction": self.kept_tokens / self.context_tokens,
            "cache_bytes": self.cache_bytes / self.contexts,
            "measured_byte_fraction": self.cache_bytes / self.uncompressed_16_bit_bytes,
            "host_bytes": self.host_bytes / self.contexts,
            "read_fraction": fmean(self.read_fractions) if self.read_fractions else None,
            "peak_cache_bytes": self.peak_cache_bytes,
            "changed_requests": dict(self.changed),
        }


def use_own_table(responses: Any, lm: HFLM, settings: Settings) -> None:
    """Give each setting a table of its own in the file of `--use_cache`.

    `responses` is the `SqliteDict` that the harness reads before it asks the model. It keys them by
    a request's text alone, so a second press would be handed the scores of the first.
    """
    table = f"kvcomp_{_key(lm, settings)}"
    type(responses)(responses.filename, tablename=table).close()  # opening it creates it
    responses.tablename = table


def _key(lm: HFLM, settings: Settings) -> str:
    parts = ModelParts.of(lm.model)
    return keys.digest(
        [
            settings.describe() | {"press_config": keys.of_press(settings.press)},
            weights_key(parts),
            edits_key(parts, lm.tokenizer),
            {name: str(getattr(lm, name, None)) for name in _HFLM_SETTINGS},
            keys.of_kvcomp(*NO_EFFECT),
            [version(name).partition("+")[0] for name in ("lm-eval", "torch", "transformers")],
        ]
    )
