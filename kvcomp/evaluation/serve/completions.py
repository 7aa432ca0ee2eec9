"""`/v1/completions`: raw prompts, with log-probabilities for them and for what is written.

A prompt's first tokens are compressed, and the others are read on what the press has kept. The last
token is always among those, or the first token of the answer would not feel the press.

Within one call, every token attends to all before it, whatever the press keeps afterwards. So the
log-probabilities that a prefill gives are the uncompressed model's, and are never passed off as the
press's: the request says where compression stops, or the prompt is read in several chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.decode import FORCED_AT_ONCE
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.runtime import lock_of
from kvcomp.evaluation.serve.jobs import Job
from kvcomp.evaluation.serve.logprobs import MOST_TOP_TOKENS, Spelling, scored, written
from kvcomp.evaluation.serve.model import ServedModel, usage_of
from kvcomp.evaluation.serve.protocol import (
    MOST_NEW_TOKENS,
    ApiError,
    Neutral,
    Sampling,
    parsed,
    refusing,
)
from kvcomp.evaluation.serve.text import Continuing, Detokenizer, StreamedText, before_stop, decoded
from kvcomp.model.tokens import Role, Span, Tokens
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.encoder import Text
from kvcomp.prompt.questions import Question

# docs/server.md states these.
MOST_COMPLETIONS = 1024  # in one request: its prompts times `n`
MOST_ECHOED = 2**22  # tokens in one reply, the likeliest ones beside them included

_Ids = Annotated[list[int], Field(fail_fast=True)]


class Body(Sampling):
    neutral: ClassVar[Neutral] = {
        **Sampling.neutral,
        "best_of": (1,),
        "suffix": ("",),
    }

    prompt: list[str | _Ids] = Field(min_length=1, max_length=MOST_COMPLETIONS, fail_fast=True)
    max_tokens: int = Field(16, ge=0, le=MOST_NEW_TOKENS)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_TOKENS)
    context_tokens: int | None = Field(None, ge=1)  # by default, all but the last are compressed

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if is_ids or isinstance(prompt, str) else prompt

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


@dataclass(frozen=True)
class _Prompt:
    given: str | list[int]
    ids: list[int]


def answer(model: ServedModel, raw: bytes, job: Job) -> dict[str, Any] | None:
    body = parsed(Body, raw)
    model.check_name(body.model)
    prompts = _prompts(model, body, job)
    writing, scoring = _requests(model, body, prompts, job)
    envelope = model.envelope("text_completion", "cmpl")
    choices = [_Choice(model, body, i, prompts[i // body.n]) for i in range(len(writing))]

    def send_text(index: int, token: int) -> None:
        if text := choices[index].add(token):
            choice = {"index": index, "text": text, "logprobs": None, "finish_reason": None}
            job.send({**envelope, "choices": [choice]})

    answers = model.answers([*writing, *scoring.values()], job, send_text if body.stream else None)
    answers, scores = answers[: len(writing)], answers[len(writing) :]
    by_prompt, spelling = dict(zip(scoring, scores, strict=True)), Spelling(model.tokenizer)
    ended = [
        choice.ended(own, by_prompt.get(choice.index // body.n), spelling)
        for choice, own in zip(choices, answers, strict=True)
    ]
    unwritten = (replace(x, ids=[]) for x in scores)
    usage = usage_of(sum(len(x.ids) for x in prompts), [*answers, *unwritten])
    if not body.stream:
        return {**envelope, "choices": ended, "usage": usage}
    job.send_last(envelope, ended, usage, body.stream_options.include_usage)
    return None


def _prompts(model: ServedModel, body: Body, job: Job) -> list[_Prompt]:
    if (count := len(body.prompt) * body.n) > MOST_COMPLETIONS:
        raise ApiError(f"The prompts times n are {count}, and the limit is {MOST_COMPLETIONS}.")
    prompts, vocabulary = list[_Prompt](), model.parts.decoder.config.vocab_size
    for given in body.prompt:
        job.check_is_wanted()
        ids = _ids_of(model, given) if isinstance(given, str) else given
        prompts.append(_Prompt(given, ids))
        model.check_count(len(ids))
        if not ids:
            raise ApiError("A prompt has no tokens.", "prompt")
        if min(ids) < 0 or max(ids) >= vocabulary:
            raise ApiError(f"A token id must be from 0 to {vocabulary - 1}.", "prompt")
        if (body.context_tokens or 0) >= len(ids):
            raise ApiError(
                f"context_tokens must leave a prompt's last token, and one has only {len(ids)}.",
                "context_tokens",
            )
    echoed = sum(len(x.ids) for x in prompts) * body.n * (1 + (body.logprobs or 0))
    if body.echo and echoed > MOST_ECHOED:
        raise ApiError(f"The reply would echo {echoed:,} tokens; the limit is {MOST_ECHOED:,}.")
    return prompts


def _ids_of(model: ServedModel, text: str) -> list[int]:
    model.check_text(text)
    with model.tokenizing, refusing("prompt"):
        tokens = model.builder.encoder.encode([Text(text, Span.TEXT)], at_start=True, escape=True)
        return model.builder.template.start_ids + tokens.ids.tolist()


def _requests(
    model: ServedModel, body: Body, prompts: Sequence[_Prompt], job: Job
) -> tuple[list[Request], dict[int, Request]]:
    """One for each choice, and by prompt those that score what follows `context_tokens`."""
    writing, scoring = list[Request](), dict[int, Request]()
    contexts: dict[tuple[int, ...], Context | PlannedContext] = {}  # equal ones share a prefill
    scores_prefill = body.scores_prompt and body.context_tokens is None
    for number, ids in enumerate(x.ids for x in prompts):
        stop = body.context_tokens or len(ids) - 1
        key = tuple(ids if scores_prefill else ids[:stop])
        if key not in contexts and not stop:
            contexts[key] = _empty_context(model, ids, job)
        elif key not in contexts:
            options = _scoring(model, body, ids) if scores_prefill else {}
            contexts[key] = _planned(model, ids[:stop], **options)
        context, rest = contexts[key], Tokens.of(ids[stop:], Span.QUESTION, Role.USER)
        writing += model.requests(context, Question(rest), body, body.max_tokens)
        if body.scores_prompt and len(rest) > 1:
            question = Question(rest.cut(0, 1), ids[stop + 1 :])
            model.check_fits(context, question, 0)
            seed, top_tokens = model.settings.seed, body.logprobs
            scoring[number] = Request.of(context, question, seed=seed, top_tokens=top_tokens)
    return [replace(x, top_tokens=body.logprobs) for x in writing], scoring


def _planned(model: ServedModel, ids: list[int], **options: Any) -> PlannedContext:
    """All of it counts as the user's. A press that replays it uses no chat template."""
    prompt = Prompt(Tokens.of(ids, Span.TEXT, Role.USER), templated=False)
    with refusing("prompt"):
        return model.plan(prompt, template=replace(model.template, wanted=False), **options)


def _empty_context(model: ServedModel, ids: list[int], job: Job) -> Context:
    """For a prompt of one token. Only a prefill tells how the model and the press store entries."""
    [compressed] = model.answers([Request(_planned(model, ids))], job)
    with lock_of(model.parts):
        return compressed.context.emptied(model.parts)


def _scoring(model: ServedModel, body: Body, ids: list[int]) -> dict[str, Any]:
    """The options of a prefill that scores the whole prompt. Its chunks bound the logits."""
    size, press = model.settings.prefill_chunk_size, model.press
    # A decoding press first runs after the second chunk.
    whole_chunks = 2 if press is not None and press.decodes else 1
    if press is None and model.settings.bits is None:
        size = min(size or FORCED_AT_ONCE, FORCED_AT_ONCE)
    elif size is None or whole_chunks * size >= len(ids) - 1:
        raise ApiError(
            "This prompt would be read before anything is compressed, so its log-probabilities "
            "would be the uncompressed model's. Give context_tokens, the number of first tokens to "
            "compress, or start the server with a prefill_chunk_size far below the prompt's "
            "length. For lm-eval, use kvcomp-lm-eval, which knows where a continuation begins.",
            "echo",
        )
    scored_to_the_end = {"scores_tokens": True, "next_token": ids[-1]}
    return {**scored_to_the_end, "chunk_size": size, "top_tokens": body.logprobs}


class _Choice:
    """In a stream, the last chunk has the rest of its text, and all its log-probabilities."""

    def __init__(self, model: ServedModel, body: Body, index: int, prompt: _Prompt) -> None:
        self.index, self._body, self._prompt, self._tokenizer = index, body, prompt, model.tokenizer
        self._continuing = Continuing(model.tokenizer, body.skip_special_tokens)
        self._detokenizer, self._stream = self._continuing.detokenizer(), StreamedText(body.stop)
        # A text has no special tokens but those that the tokenizer has put before it.
        self._skips_in_prompt = body.skip_special_tokens or isinstance(prompt.given, str)
        echo = prompt.given if body.echo else ""
        if not isinstance(echo, str):
            echo = decoded(model.tokenizer, echo, self._skips_in_prompt)
        self._echo = self._unsent_echo = echo

    def add(self, token: int) -> str:
        """What a stream can send now."""
        echo, self._unsent_echo = self._unsent_echo, ""
        return echo + self._stream.add(self._detokenizer.add(token))

    def ended(self, answer: Answer, scoring: Answer | None, spelling: Spelling) -> dict[str, Any]:
        """`scoring` is of the prompt's last tokens, if the prefill has not scored them all."""
        whole = self._continuing.decoded(answer.ids)
        text = before_stop(whole, self._body.stop)
        is_cut_off = answer.stop_reason == "max_new_tokens" and text == whole
        wanted = self._body.logprobs is not None
        return {
            "index": self.index,
            "text": self._unsent_echo + self._stream.rest_of(text),
            "logprobs": self._logprobs(answer, scoring, spelling) if wanted else None,
            "finish_reason": "length" if is_cut_off else "stop",
        }

    def _logprobs(
        self, answer: Answer, scoring: Answer | None, spelling: Spelling
    ) -> dict[str, Any]:
        tokens, detokenizer = written(answer), self._continuing.detokenizer()
        offsets = _offsets(detokenizer, [token.id for token in tokens], len(self._echo))
        if self._body.echo:
            likelihood = answer.context.likelihood if scoring is None else scoring.likelihood
            ids, detokenizer = self._prompt.ids, Detokenizer(self._tokenizer, self._skips_in_prompt)
            tokens = scored(ids, likelihood) + tokens
            offsets = _offsets(detokenizer, ids, 0) + offsets
        return {**spelling.for_completions(tokens), "text_offset": offsets}


def _offsets(detokenizer: Detokenizer, ids: Sequence[int], start: int) -> list[int]:
    """The character at which each token begins."""
    return list(accumulate((len(detokenizer.add(token)) for token in ids), initial=start))[:-1]
