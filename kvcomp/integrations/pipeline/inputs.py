"""The pipeline's inputs: each a context with its questions, tokenised and checked."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.request import check_fits
from kvcomp.integrations.adapter.checks import check_decodes_on_device, settings_of
from kvcomp.integrations.pipeline import selectors
from kvcomp.integrations.pipeline.compressed_context import CompressedContext
from kvcomp.integrations.pipeline.options import Options
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.identity import check_same_model
from kvcomp.press.base import Press
from kvcomp.press.selector import SelectorPress
from kvcomp.prompt import images
from kvcomp.prompt.builder import Prompt, PromptBuilder
from kvcomp.prompt.messages import is_messages, remove_added_nulls
from kvcomp.prompt.questions import Question, tokenize_question

FOR_THE_CONTEXT = ("max_context_length", "prefill_chunk_size", "bits", "system_prompt", "tools")
_FRAMING = ("system_prompt", "tools")
_OF_AN_ITEM = ("question", "questions", "answer_prefix", *_FRAMING)
_OF_THE_CALL = sorted({x.name for x in fields(Options)} - {*_OF_AN_ITEM, "generation"})


@dataclass(frozen=True, eq=False)
class Item:
    """One input, ready for the engine."""

    # One prompt with all the questions, or a prompt for each question if the press is to see it.
    prompts: list[tuple[Prompt, list[Question]]]
    context: Context | None  # if it is compressed already
    options: Options
    template: ChatTemplate

    @property
    def questions(self) -> list[Question]:
        return [question for _, own in self.prompts for question in own]

    @property
    def prompt_tokens(self) -> list[int]:
        """For each question: its tokens and its context's, evicted ones included."""
        return [len(prompt.tokens) + len(x.lead) for prompt, own in self.prompts for x in own]

    @property
    def decoding_press(self) -> Press | None:
        return decoding_press(self.context, self.options)

    def contexts(self) -> Iterator[tuple[Context | PlannedContext, list[Question]]]:
        """Each call plans them anew, so that an item never keeps a compressed context alive."""
        options = self.options
        how = options.press, options.bits, options.prefill_chunk_size, self.template
        for prompt, questions in self.prompts:
            context = self.context or PlannedContext(prompt, *how, in_16_bits=options._in_16_bits)
            yield context, questions


@dataclass(frozen=True, eq=False)
class GivenContext:
    """The context of an input, with the options and the builder for what is asked of it."""

    name: str  # for messages
    prompt: Prompt
    context: Context | None  # if it is compressed already
    options: Options
    builder: PromptBuilder

    def to_compress(self) -> Item:
        return self._item([(self.prompt, [])])

    def to_answer(self) -> Item:
        asked = {"The question": "" if self.options.question is None else self.options.question}
        if self.options.questions is not None:
            asked = {f"Question {i}": x for i, x in enumerate(self.options.questions)}
        prompts = [self._tokenized(question, name) for name, question in asked.items()]
        if not (prompts and self.options.sees_question):
            prompts = [(self.prompt, [question for _, [question] in prompts])]
        return self._item(prompts)

    def to_score(self, continuations: Any) -> Item:
        if self.options.questions is not None:
            raise ValueError("Continuations follow one question. Give `question`, not `questions`.")
        if isinstance(continuations, str | Mapping | set) or not hasattr(continuations, "__len__"):
            raise TypeError(
                "continuations must be a list of texts, such as [' yes', ' no']; got "
                f"{continuations!r:.60}."
            )
        question = "" if self.options.question is None else self.options.question
        return self._item([self._tokenized(question, "The question", continuations)])

    def _tokenized(
        self, question: Any, name: str, continuations: Sequence[str] | None = None
    ) -> tuple[Prompt, list[Question]]:
        return tokenize_question(
            self.builder,
            self.prompt,
            question,
            self.options.answer_prefix,
            continuations,
            query_aware=self.options.sees_question,
            is_compressed=self.context is not None,
            name=name,
            context_name=self.name,
        )

    def _item(self, prompts: list[tuple[Prompt, list[Question]]]) -> Item:
        item = Item(prompts, self.context, self.options, self.builder.template)
        parts, length = self.builder.parts, self.options.max_new_tokens
        for context, questions in item.contexts():
            check_fits(parts, self.name, context, questions, length, item.decoding_press)
        return item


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
        _check_selector(context, options, name)
    if options.sees_question and (context is not None or not asking):
        raise ValueError(
            "With query_aware, or a press that needs the question, context and question are "
            "compressed together. Pass both to the pipeline in one call."
        )
    return GivenContext(name, prompt, context, options, builder)


def given_selector(context: Context, options: Options) -> SelectorPress | None:
    """The selector, if any, that takes the place of a compressed context's own."""
    press = options.press
    if press is None or not options._press_is_default:
        return None if press is None else press.query_selector
    is_wanted = selectors.lacks_its_selector(context)
    return (
        press.query_selector if is_wanted and selectors.was_compressed_by(context, press) else None
    )


def _check_selector(context: Context, options: Options, name: str) -> None:
    given, decoding = given_selector(context, options), decoding_press(context, options)
    check_decodes_on_device(given or context.selector, decoding)
    if given is None:
        selectors.check_has_its_selector(context, name)
    elif (
        decoding
        and decoding.query_selector
        and settings_of(decoding.query_selector) != settings_of(given)
    ):
        raise ValueError(
            f"{name} goes on under {type(decoding).__name__}, which has a selector of its own. "
            f"Pass such a press with {type(given).__name__} inside it."
        )


def check_nothing_to_compress(arguments: dict[str, Any], context: Context | None = None) -> None:
    """Of a call's own arguments, where its context is compressed already."""
    if context is not None and selectors.can_be_asked_under(context, arguments.get("press")):
        arguments = arguments | {"press": None}
    for name in ("press", *FOR_THE_CONTEXT):
        if arguments.get(name) is not None and not getattr(arguments[name], "decodes", False):
            raise ValueError(f"This context is compressed already, so `{name}` would not be used.")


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


def _warn_of_unused_keys(item: Mapping[str, Any], options: Options) -> None:
    """A data set may have any other columns, but one named as an argument looks like a request."""
    for key in _OF_THE_CALL:
        if item.get(key) is not None and item[key] != getattr(options, key):
            warnings.warn(
                f"An item's own `{key}` has no effect. Pass it to the pipeline, for all items.",
                stacklevel=1,
            )
