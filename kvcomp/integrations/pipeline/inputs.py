"""The pipeline's inputs: each a context with its questions, tokenised and checked."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

from kvcomp.engine.context import Context
from kvcomp.engine.position_span import PositionSpan, check_position_span, closes_gaps
from kvcomp.integrations.pipeline.compressed_context import CompressedContext
from kvcomp.integrations.pipeline.options import Options
from kvcomp.model.identity import check_same_model
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press
from kvcomp.prompt import images
from kvcomp.prompt.builder import Prompt, PromptBuilder, check_text
from kvcomp.prompt.messages import is_messages, remove_added_nulls
from kvcomp.prompt.questions import (
    Continuation,
    check_question,
    split_off_continuation,
    with_last_space_pending,
    with_last_token_held_back,
    with_question_seen,
)

# ---- An item of the pipeline's input: one context with its questions, tokenised and checked.

FOR_THE_CONTEXT = ("max_context_length", "prefill_chunk_size", "bits", "system_prompt", "tools")
_FRAMING = ("system_prompt", "tools")
_OF_AN_ITEM = ("question", "questions", "answer_prefix", *_FRAMING)
_OF_THE_CALL = sorted({x.name for x in fields(Options)} - {*_OF_AN_ITEM, "generation"})


@dataclass(frozen=True, eq=False)
class Item:
    prompt: Prompt
    context: Context | None  # if it is compressed already
    questions: list[Tokens]
    plural: bool  # asked with `questions`

    @property
    def longest_question(self) -> int:
        return max(map(len, self.questions), default=0)


def decoding_press(context: Context | None, options: Options) -> Press | None:
    """The press, if any, that evicts while a context's answers are written."""
    if options.press is not None and options.press.decodes:
        return options.press
    return None if context is None else context.decoding_press


def is_one_context(inputs: Any) -> bool:
    """A list is many contexts, unless it holds chat messages, embeddings or an image."""
    if hasattr(type(inputs), "itertuples"):  # whose items would be the names of its columns
        raise TypeError('Give the rows of a DataFrame as frame.to_dict("records").')
    if isinstance(inputs, list | tuple):
        return is_messages(inputs) or any(
            isinstance(item, Tensor) or images.is_image(item) for item in inputs
        )
    many = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    return isinstance(inputs, str | bytes | Tensor | Mapping) or not many


def as_written(inputs: Any) -> Any:
    """The rows of a `datasets.Dataset` without the nulls that it has added, or any other input."""
    datasets = sys.modules.get("datasets")  # nobody has a data set who has not imported it
    if datasets is None or not isinstance(inputs, datasets.Dataset) or inputs.format["type"]:
        return inputs
    rows = list(inputs)
    for field in inputs.features.arrow_schema:
        if field.name in ("context", "tools"):
            try:
                remove_added_nulls((row.get(field.name) for row in rows), field.type)
            except ValueError as error:
                raise ValueError(f"The column {field.name!r} {error}.") from None
    return rows


@dataclass(frozen=True, eq=False)
class GivenContext:
    """The context of an item, with the options and the builder for what is asked of it."""

    name: str  # for messages
    prompt: Prompt
    context: Context | None  # if it is compressed already
    options: Options
    builder: PromptBuilder

    def check_fits(self, question: int, answer: int) -> None:
        """Refuse a question and an answer of so many tokens, if they pass the model's limit."""
        options, tokens = self.options, len(self.prompt.tokens)
        press, chunk_size = options.press, options.prefill_chunk_size
        if self.context is not None:
            span = self.context.position_span
        elif options.sees_question and question and closes_gaps(press):
            span, question = (
                PositionSpan().after_prompt(tokens + question - 1, press, chunk_size),
                1,
            )
        else:
            span = PositionSpan().after_prompt(tokens, press, chunk_size)
        decoding = decoding_press(self.context, options)
        check_position_span(self.builder.parts, self.name, span, question, answer, decoding)


def read_context(
    item: Any,
    builder: PromptBuilder,
    options: Options,
    model_identity: Mapping[str, Any],
    asking: bool,
    number: int | None,
) -> GivenContext:
    """`item` is a context, or a mapping that gives a context its own questions."""
    name = "The context" if number is None else f"Context {number}"
    if isinstance(item, Mapping):
        if "context" not in item:
            hint = " Chat messages go in a list." * ("role" in item)
            raise ValueError(f"{name} is a mapping with no 'context', only {sorted(item)}.{hint}")
        _warn_of_unused_keys(item, options)
        own = {x: item[x] for x in _OF_AN_ITEM if item.get(x) is not None}
        own = {x: value for x, value in own.items() if x not in _FRAMING or value not in ("", [])}
        if isinstance(item["context"], CompressedContext):
            check_nothing_to_compress(own)
        if own.keys() & {"question", "questions"}:
            options = replace(options, question=None, questions=None)
        options, item = replace(options, **own), item["context"]

    context = item._context if isinstance(item, CompressedContext) else None
    if context is None:
        framing = options.system_prompt, options.tools or ()
        prompt = builder.context(item, options.max_context_length, name, *framing)
        if prompt.truncated:
            warnings.warn(
                f"max_context_length={options.max_context_length} cut off the last "
                f"{prompt.truncated} tokens of a context.",
                stacklevel=1,
            )
    else:
        check_same_model(context.model, model_identity)
        prompt = context.prompt
        if prompt.frame is None:  # then not even the pipeline's defaults were compressed with it
            check_nothing_to_compress({"system_prompt": options.system_prompt})
            check_nothing_to_compress({"tools": options.tools or None})
        builder = builder.following(prompt, options.use_chat_template, options.enable_thinking)
        if context.decoding_press_name and decoding_press(context, options) is None:
            raise ValueError(
                f"{name} was saved under {context.decoding_press_name}, which goes on evicting "
                "while decoding. Pass it again as `press`."
            )
    if options.sees_question and (context is not None or not asking):
        raise ValueError(
            "With query_aware, or a press that needs the question, context and question are "
            "compressed together. Pass both to the pipeline in one call."
        )
    return GivenContext(name, prompt, context, options, builder)


def check_nothing_to_compress(arguments: dict[str, Any]) -> None:
    """Of a call's own arguments, where its context is compressed already."""
    for name in ("press", *FOR_THE_CONTEXT):
        if arguments.get(name) is not None and not getattr(arguments[name], "decodes", False):
            raise ValueError(f"This context is compressed already, so `{name}` would not be used.")


def build_item(given: GivenContext, asking: bool) -> Item:
    prompt, options, builder = given.prompt, given.options, given.builder
    asked = {"The question": "" if options.question is None else options.question}
    if options.questions is not None:
        asked = {f"Question {index}": question for index, question in enumerate(options.questions)}
    questions = [
        builder.question(question, options.answer_prefix, prompt, label)
        for label, question in asked.items()
        if asking
    ]
    for label, question in zip(asked, questions, strict=False):
        check_question(question, label)
    built = Item(prompt, given.context, questions, options.questions is not None)
    answer = options.max_new_tokens if questions else 0
    given.check_fits(built.longest_question, answer)
    return built


def _warn_of_unused_keys(item: Mapping[str, Any], options: Options) -> None:
    """A data set may have any other columns, but one named as an argument looks like a request."""
    for key in _OF_THE_CALL:
        if item.get(key) is not None and item[key] != getattr(options, key):
            warnings.warn(
                f"An item's own `{key}` has no effect. Pass it to the pipeline, for all items.",
                stacklevel=1,
            )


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
