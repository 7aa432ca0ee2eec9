"""One context with its questions, tokenised and checked against the model's limits."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kvcomp.compat.config import position_limit
from kvcomp.pipeline import images
from kvcomp.pipeline.contents import Contents
from kvcomp.pipeline.context import CompressedContext
from kvcomp.pipeline.decode import decoding_press
from kvcomp.pipeline.identity import check_same_model, identify
from kvcomp.pipeline.options import Options
from kvcomp.pipeline.prompt import Prompt, PromptBuilder
from kvcomp.tokens import Tokens


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    contents: Contents | None  # if the context is compressed already
    questions: list[Tokens]
    plural: bool  # asked with `questions`

    @property
    def longest(self) -> int:
        """The context and its longest question."""
        return len(self.prompt.tokens) + max(map(len, self.questions), default=0)


def is_one_context(inputs: Any) -> bool:
    """A list is many contexts, unless it holds embeddings or an image: then it is segments."""
    if isinstance(inputs, list | tuple):
        return any(isinstance(item, Tensor) or images.is_image(item) for item in inputs)
    many = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    return isinstance(inputs, str | bytes | Tensor | Mapping) or not many


def build_request(
    item: Any, builder: PromptBuilder, options: Options, asking: bool, number: int | None
) -> Request:
    """`item` is a context, or a mapping that gives a context its own questions."""
    name = "The context" if number is None else f"Context {number}"
    if isinstance(item, Mapping):
        if "context" not in item:
            raise ValueError(f"{name} is a mapping with no 'context', only {sorted(item)}.")
        own = {
            x: item[x]
            for x in ("question", "questions", "answer_prefix")
            if item.get(x) is not None
        }
        if own.keys() & {"question", "questions"}:
            options = replace(options, question=None, questions=None)
        options, item = replace(options, **own), item["context"]

    contents = item._contents if isinstance(item, CompressedContext) else None
    if contents is None:
        prompt = builder.context(item, options.max_context_length, name)
    else:
        check_same_model(contents.model, identify(builder.parts))
        prompt = contents.prompt
        builder = builder.following(prompt, options.use_chat_template, options.enable_thinking)
        if contents.decoder_name and decoding_press(contents, options) is None:
            raise ValueError(
                f"{name} was saved under {contents.decoder_name}, which goes on evicting while "
                "decoding. Pass it again as `press`."
            )
    if options.sees_question and (contents is not None or not asking):
        raise ValueError(
            "With query_aware, or a press that needs the question, context and question are "
            "compressed together. Pass both to the pipeline in one call."
        )

    asked = {"The question": "" if options.question is None else options.question}
    if options.questions is not None:
        asked = {f"Question {index}": question for index, question in enumerate(options.questions)}
    questions = [
        builder.question(question, options.answer_prefix, prompt.pending, label)
        for label, question in asked.items()
        if asking
    ]
    for label, question in zip(asked, questions, strict=False):
        check_question(question, label)
    request = Request(prompt, contents, questions, options.questions is not None)
    check_length(builder, request, options.max_new_tokens if questions else 0, name)
    return request


def check_question(question: Tokens, name: str) -> None:
    if not len(question):
        raise ValueError(f"{name} has no tokens, and no template adds any. Give a question.")


def check_length(builder: PromptBuilder, request: Request, new_tokens: int, name: str) -> None:
    limit, context = position_limit(builder.parts.decoder.config), len(request.prompt.tokens)
    if limit is not None and request.longest + new_tokens > limit:
        rest = f", its question {request.longest - context} and its answer up to {new_tokens}"
        raise ValueError(
            f"{name} has {context} tokens{rest if request.questions else ''}, but the model's "
            f"limit is {limit}. Shorten it, or pass max_context_length to keep only its start."
        )
