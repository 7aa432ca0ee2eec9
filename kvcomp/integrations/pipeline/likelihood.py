"""One call of `pipe.log_likelihood`: each continuation goes to the engine as a request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Answer, Request
from kvcomp.integrations.pipeline.items import (
    GivenContext,
    check_nothing_to_compress,
    decoding_press,
    read_context,
)
from kvcomp.integrations.pipeline.run import Run
from kvcomp.prompt.builder import check_text
from kvcomp.prompt.continuations import (
    Continuation,
    split_off_continuation,
    with_last_space_pending,
    with_last_token_held_back,
    with_question_seen,
)


def log_likelihoods(
    run: Run,
    items: Iterable[tuple[int | None, Any]],
    continuations: Sequence[str] | None,
    arguments: dict[str, Any],
    batch_size: int | None,
) -> list[list[float]]:
    """`[context][continuation]`. Every item is checked before the first is run."""
    prepared, identity = [], run.engine.runtime.model_identity
    for number, item in items:
        own = item.get("continuations") if isinstance(item, Mapping) else None
        with run.lock:  # a tokenizer serves one thread at a time
            given = read_context(item, run.builder, run.options, identity, True, number)
            prepared.append(_tokenised(given, continuations if own is None else own))
        if given.context is not None:
            check_nothing_to_compress(arguments)

    found = [[0.0] * len(own) for _, own in prepared]
    max_rows = None if batch_size is None else batch_size * max([1, *map(len, found)])
    for request, answer in run.engine.generate(_requests(prepared), max_rows):
        assert isinstance(answer, Answer) and answer.likelihood is not None
        context, continuation = request.tag
        found[context][continuation] = answer.likelihood.total
        del request, answer  # they hold a context
    return found


def _tokenised(given: GivenContext, texts: Any) -> tuple[GivenContext, list[Continuation]]:
    prompt, options = given.prompt, given.options
    if options.questions is not None:
        raise ValueError("Continuations follow one question. Give `question`, not `questions`.")
    if isinstance(texts, str | Mapping | set) or not hasattr(texts, "__len__"):
        raise TypeError(
            f"continuations must be a list of texts, such as [' yes', ' no']; got {texts!r:.60}."
        )
    question, continuations = "" if options.question is None else options.question, []
    if given.context is None and isinstance(question, str) and not question + options.answer_prefix:
        prompt = with_last_space_pending(prompt, given.builder.encoder)
    for index, text in enumerate(texts):
        check_text(text, name := f"Continuation {index} of {given.name.lower()}")
        tokens = given.builder.question(
            question, options.answer_prefix, prompt, "The question", text
        )
        own = split_off_continuation(tokens, name)
        replace(given, prompt=prompt).check_fits(
            len(own.lead), len(own.ids) - 1
        )  # all but the last
        continuations.append(own)

    if given.context is not None:
        if not all(len(x.lead) for x in continuations):
            raise ValueError(
                f"{given.name} is compressed already, and no token lies between it and a "
                "continuation. Give the end of the text as `question`, or pass the text itself."
            )
    elif continuations:
        if options.sees_question:
            prompt, continuations = with_question_seen(prompt, continuations)
        prompt, continuations = with_last_token_held_back(prompt, continuations)
    return replace(given, prompt=prompt), continuations


def _requests(prepared: Sequence[tuple[GivenContext, list[Continuation]]]) -> Iterator[Request]:
    for number, (given, continuations) in enumerate(prepared):
        options = given.options
        how = options.press, options.bits, options.prefill_chunk_size, given.builder.template
        context = given.context or PlannedContext(given.prompt, *how)
        for index, continuation in enumerate(continuations):
            yield Request(
                context,
                continuation.lead,
                continuation=continuation.ids,
                decoding_press=decoding_press(given.context, options),
                tag=(number, index),
            )
