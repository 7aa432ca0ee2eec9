"""Fitting samples to a model, so that their questions, template and answers survive."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.benchmarks.length import Meter, chat_json
from kvcomp.model.text_limit import check_characters

# (sample, where its context's tokens start, tokens to keep, tokens that follow) -> context
Rule = Callable[[Sample, list[int], int, int], str]


def cut_middle(sample: Sample, starts: list[int], keep: int, asked: int) -> str:
    """Keep equal halves of the whole prompt. A question longer than a half takes from the first."""
    half = (keep + asked) // 2
    head, tail = min(half, keep), max(half - asked, 0)
    return sample.context[: starts[head]] + (sample.context[starts[-tail] :] if tail else "")


def cut_end(sample: Sample, starts: list[int], keep: int, asked: int) -> str:
    """Keep the start, and mark the cut if the data has words for that."""
    return sample.context[: starts[keep]] + str(sample.details.get("separator", ""))


def fitted_to(
    tokenizer: Any,
    chosen: Sequence[Sample],
    siblings: Sequence[Sample],
    query_aware: bool,
    max_length: int | None,
    max_prompt_tokens: int | None,
    rule: Rule | str,
) -> list[Sample]:
    """`fitted`. Questions that a press sees share no prefill, so each has its own cut."""
    meter = Meter(tokenizer)
    if query_aware:
        chosen, siblings = [with_cue(sample, meter) for sample in chosen], []
    return fitted(chosen, siblings, meter, max_length, max_prompt_tokens, rule)


def fitted(
    chosen: Sequence[Sample],
    siblings: Sequence[Sample],
    meter: Meter,
    max_length: int | None,
    max_prompt_tokens: int | None,
    rule: Rule | str,
) -> list[Sample]:
    """`rule` cuts a context that is too long; or it is the advice with which to refuse one.

    `siblings` are all samples, whatever the limit. Those with one context get one cut, made for
    their longest question, so that they still share a prefill.
    """
    if max_length is None and max_prompt_tokens is None:
        return list(chosen)

    def room(sample: Sample) -> tuple[int, int]:
        """The tokens left for the context, and those of the text after it."""
        answer, asked = meter.reserved(sample), meter.asked(sample)
        limits = [max_prompt_tokens, None if max_length is None else max_length - answer]
        left = min(limit for limit in limits if limit is not None) - asked
        least, chat = int(bool(sample.context)), meter.preceding(sample)
        if left >= least > left - chat:
            raise ValueError(
                f"The messages and tools of sample {sample.id} take {chat} tokens, but only "
                f"{left - least} fit beside its question and its answer. Leave some of them out: "
                "benchmark.truncation shortens only a last message that is the user's."
            )
        if left < least:
            raise ValueError(
                f"Sample {sample.id} leaves no room for its context: the question takes {asked} "
                f"tokens, and the template and the answer {answer}. The model's limit is "
                f"{max_length}, and benchmark.max_prompt_tokens is {max_prompt_tokens}. "
                "Lower benchmark.max_new_tokens, or raise the limit."
            )
        return left - chat, asked

    def prefill(sample: Sample) -> tuple[str, str, str]:
        return sample.task, sample.context, chat_json(sample)

    families: dict[tuple[str, str, str], list[Sample]] = {}
    for sample in siblings:
        if sample.context:  # otherwise there is no cut to agree on
            families.setdefault(prefill(sample), []).append(sample)
    cuts: dict[str, tuple[str, int]] = {}
    for sample in chosen:
        if sample.id not in cuts:
            family = families.get(prefill(sample), [sample])
            cut = _cut(sample, meter, *min(map(room, family)), rule)
            cuts.update((member.id, cut) for member in family)
    return [
        replace(x, context=cuts[x.id][0], details={**x.details, "truncated_tokens": cuts[x.id][1]})
        for x in chosen
    ]


def with_cue(sample: Sample, meter: Meter) -> Sample:
    """Where a press sees the question and no template follows, leave the model a token to read."""
    if sample.use_chat_template or sample.answer_prefix or not sample.question:
        return sample
    last = meter.starts(sample.question)[-1]
    return replace(sample, question=sample.question[:last], answer_prefix=sample.question[last:])


def _cut(sample: Sample, meter: Meter, room: int, asked: int, rule: Rule | str) -> tuple[str, int]:
    check_characters(f"The context of sample {sample.id}", len(sample.context))
    if len(sample.context.encode()) < room:  # a token is at least a byte
        return sample.context, 0
    starts = meter.starts(sample.context)
    if len(starts) <= room:
        return sample.context, 0
    if isinstance(rule, str):
        raise ValueError(
            f"The context of sample {sample.id} has {len(starts)} tokens, but only {room} fit "
            f"beside its question and its answer. {rule}"
        )
    keep = room
    while keep >= 0:
        context = rule(sample, starts, keep, asked)
        count = meter.count(context)
        if count <= room:
            return context, len(starts) - count
        keep -= count - room  # a separator, or a cut that splits into more tokens
    raise ValueError(f"Sample {sample.id} leaves {room} tokens for its context, which is too few.")
