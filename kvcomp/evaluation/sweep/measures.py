"""The columns of a stored row, from the engine's answers.

A new column takes a line here, and an entry in `results/columns.py`.
"""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from torch import Tensor

from kvcomp.cache.segment import TAIL_LIMIT
from kvcomp.engine.context import Context
from kvcomp.engine.diagnostics import Diagnosis
from kvcomp.engine.request import Answer
from kvcomp.engine.sampling import Decoding, Likelihood
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.final_answer import ReplyReader
from kvcomp.evaluation.results.names import joined
from kvcomp.evaluation.sweep.byte_fraction import Sizing
from kvcomp.evaluation.sweep.prompts import TokenizedSample
from kvcomp.evaluation.sweep.read_fraction import ReadSearch, read_fraction
from kvcomp.model.replies import reply_message, response_template_of
from kvcomp.model.tokens import Span
from kvcomp.press.base import Press
from kvcomp.prompt.encoder import TextEncoder

log = logging.getLogger(__name__)

_POSITIONS_AT_ONCE = 64  # bounds the float64 copies of a large vocabulary


class Measurer:
    """For the answers of one job. It counts those that the user should be warned of."""

    def __init__(self, encoder: TextEncoder, config: Any, turn_by_turn: bool) -> None:
        """`config` is the model's."""
        self._config, self._turn_by_turn = config, turn_by_turn
        self._encoder, self._reader = encoder, ReplyReader(encoder.tokenizer)
        self._unfinished = 0  # replies that ended in their reasoning
        self._marked = 0  # replies with special tokens that are no known marks of reasoning
        self._fallen_short: set[tuple[str, str]] = set()  # cells that left many bytes unused

    def columns(
        self,
        sample: Sample,
        tokens: TokenizedSample,
        decoding: Decoding | None,
        sizing: Sizing,
        search: ReadSearch | None,
        answers: list[Answer],
    ) -> dict[str, Any]:
        """Of one cell on one sample. There is one answer, or one for each choice."""
        context = answers[0].context
        likelihoods = [x.likelihood for x in answers if x.likelihood is not None]
        if decoding is not None:
            prediction = self._reply_columns(tokens.prompt_end, decoding, answers[0])
            if sample.predicts_calls:
                reply = prediction.get("reply", prediction["prediction"])
                prediction |= {
                    "prediction": self._calls(sample, tokens, answers[0]),
                    "reply": reply,
                }
        elif sample.choices:
            prediction = _choice_columns(sample, likelihoods)
        elif sample.continuation is not None:
            prediction = _perplexity_columns(likelihoods[0], len(sample.continuation.encode()))
        else:
            prediction = self._streamed_columns(sample, context)
        peak = max(x.peak_cache_bytes for x in answers)
        if self._turn_by_turn and (sizing.press is not None or context.bits):
            peak = max(peak, context.peak_bytes)  # the baseline is read at once
        return {
            **prediction,
            "context_tokens": context.length,
            "kept_fraction": context.kept_fraction,
            "cache_bytes": context.cache_bytes,
            "device_bytes": context.cache_bytes - context.host_bytes,
            "host_bytes": context.host_bytes,
            "read_fraction": read_fraction(answers),
            "selects": context.selector is not None,
            "peak_cache_bytes": peak,
            "mean_cache_bytes": fmean(x.mean_cache_bytes for x in answers),
            "evicts_while_decoding": context.decoding_press is not None,
            "rounds_long_answer": bool(context.bits or context.answer_rounding)
            and max(len(x.ids) for x in answers) > max(context.length, TAIL_LIMIT),
            **self._size_columns(sizing, search),
            **_press_columns(sizing.press, answers),
        }

    def log_warnings(self) -> None:
        if self._unfinished:
            log.warning(
                f"{self._unfinished} replies ended after some reasoning and before any answer, and "
                "are graded as empty: see the column `ended_in_reasoning`. Raise "
                "benchmark.max_new_tokens."
            )
        if self._marked:
            log.warning(
                f"{self._marked} replies hold special tokens within their text: see the column "
                "`reply`. Marks of reasoning can be named in the tokenizer's response_template."
            )
        for cell, column in sorted(self._fallen_short):
            log.warning(
                f"{cell} left over a tenth of its bytes unused on some contexts: see the column "
                f"`{column}`."
            )

    def _reply_columns(self, prompt_end: str, decoding: Decoding, answer: Answer) -> dict[str, Any]:
        stop_strings = () if decoding.stop_strings is None else decoding.stop_strings.strings
        reply = self._reader.read(answer.ids, prompt_end, stop_strings)
        self._unfinished += reply.ended_in_reasoning
        self._marked += reply.has_unknown_marks
        return {
            "prediction": reply.final_answer,
            **({} if reply.whole == reply.final_answer else {"reply": reply.whole}),
            **({"ended_in_reasoning": True} if reply.ended_in_reasoning else {}),
            "generated_tokens": len(answer.ids),
            "stop_reason": answer.stop_reason,
        }

    def _calls(self, sample: Sample, tokens: TokenizedSample, answer: Answer) -> str:
        lead, tokenizer = tokens.questions[0].lead.after_users_text(), self._encoder.tokenizer
        message = reply_message(
            tokenizer, self._response_template, answer.ids, lead, sample.tools, answer.stop_reason
        )
        calls = (call["function"] for call in message.get("tool_calls", ()))
        made = [{"name": x["name"], "arguments": x.get("arguments", {})} for x in calls]
        return json.dumps(made, ensure_ascii=False)

    @cached_property
    def _response_template(self) -> Mapping[str, Any] | None:
        return response_template_of(self._encoder.tokenizer, self._config)

    def _streamed_columns(self, sample: Sample, context: Context) -> dict[str, Any]:
        """Nothing predicts the first token. It is the text's own, unless the tokenizer adds one."""
        assert context.likelihood is not None
        tokens = context.prompt.tokens
        virtual = int((tokens.spans == Span.EMBEDDING).sum())
        start_tokens = int((tokens.spans[virtual:] == Span.TEMPLATE).cumprod(0).sum())
        first = tokens.cut(virtual, virtual + 1)
        unscored = self._encoder.decode(first.ids.tolist()) if first.spans[0] == Span.TEXT else ""
        scored_bytes = max(1, len(sample.context.encode()) - len(unscored.encode()))
        skipped = virtual + max(start_tokens - 1, 0)
        return _perplexity_columns(context.likelihood, scored_bytes, skipped)

    def _size_columns(self, sizing: Sizing, search: ReadSearch | None) -> dict[str, Any]:
        if sizing.falls_short and sizing.spec.byte_fraction is not None:
            self._fallen_short.add((str(sizing.spec), "measured_byte_fraction"))
        if search is not None and search.falls_short:
            self._fallen_short.add((str(sizing.spec), "read_fraction"))
        columns = {"measured_byte_fraction": sizing.measured}
        if search is not None and sizing.spec.read_paths:
            columns["found_read_budget"] = search.size
        if sizing.size is not None:
            columns |= {"found_budget": sizing.size.budget, "found_ratio": sizing.size.ratio}
        return columns


def likeliest(values: Sequence[float]) -> int:
    """Of equals, the first."""
    return max(range(len(values)), key=values.__getitem__)


def _choice_columns(sample: Sample, likelihoods: Sequence[Likelihood]) -> dict[str, Any]:
    """As in lm-evaluation-harness, a choice's length is counted in characters."""
    totals = [likelihood.total for likelihood in likelihoods]
    columns: dict[str, Any] = {
        "prediction": sample.choices[likeliest(totals)],
        "choice_log_likelihoods": json.dumps(totals),
    }
    if sample.references:
        by_length = [total / len(x) for total, x in zip(totals, sample.choices, strict=True)]
        is_right = sample.choices[likeliest(by_length)] in sample.references
        columns["normalized_accuracy"] = float(is_right)
    return columns


def _perplexity_columns(
    likelihood: Likelihood, scored_bytes: int, skipped: int = 0
) -> dict[str, Any]:
    """Sums, and not means, so that rows of any lengths add up to a corpus's perplexity.

    The first `skipped` scores are left out: those that virtual tokens and start tokens have added.
    """
    likelihood = Likelihood(likelihood.log_probabilities[skipped:], likelihood.is_greedy[skipped:])
    return {
        "prediction": "",
        "log_likelihood": likelihood.total,
        "scored_tokens": len(likelihood.log_probabilities),
        "scored_bytes": scored_bytes,
    }


def _press_columns(press: Press | None, answers: list[Answer]) -> dict[str, Any]:
    """What tables must say beside the name of the press that gave these answers."""
    if press is None:
        return {}
    changes = [answers[0].context.change, *(answer.change for answer in answers)]
    columns: dict[str, Any] = {"press_changed_nothing": not any(x.happened for x in changes)}
    if remarks := joined(part.differs_from_paper for part in press.walk()):
        columns["differs_from_paper"] = remarks
    return columns


# What is measured against the baseline, once a cell has answered.


def fidelity(baseline: Tensor, compressed: Tensor) -> dict[str, float]:
    """Mean KL(baseline ‖ compressed) in nats, and top-1 agreement, of `[positions, vocabulary]`."""
    total = 0.0
    parts = (logits.split(_POSITIONS_AT_ONCE) for logits in (baseline, compressed))
    for ours, theirs in zip(*parts, strict=True):
        p, q = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        total += float((p.exp() * (p - q)).where(~p.isneginf(), 0).sum())
    if not math.isfinite(total):  # NaNs would all agree on the first token
        raise ValueError(
            "The logits are not finite, so fidelity cannot be measured. If the model overflows in "
            "float16, set model.dtype to bfloat16 or float32."
        )
    agreed = baseline.argmax(-1) == compressed.argmax(-1)
    return {
        "kl_divergence": max(total / len(baseline), 0.0),
        "top1_agreement": float(agreed.double().mean()),
    }


def diagnosis_columns(diagnosis: Diagnosis) -> dict[str, Any]:
    """The mean of each measure, and its values by head, as JSON text and to 4 digits."""
    columns: dict[str, Any] = {}
    for name, layers in vars(diagnosis).items():
        texts = (",".join(f"{value:.4g}" for value in heads) for heads in layers)
        columns[f"{name}_by_head"] = f"[{','.join(f'[{text}]' for text in texts)}]"
        columns[name] = fmean(value for heads in layers for value in heads)
    return columns
