"""Going on from a compressed context, turn by turn."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvcomp.pipeline.context import CompressedContext
from kvcomp.pipeline.decode import answer, decoding_press
from kvcomp.pipeline.options import COMPRESSION_ARGUMENTS, check_repeatable
from kvcomp.pipeline.prefill import extend
from kvcomp.pipeline.request import check_length, is_one_context
from kvcomp.tokens import Span, Tokens

if TYPE_CHECKING:
    from kvcomp.pipeline.pipeline import KVPressPipeline

_FOR_THE_CONTEXT = {"max_context_length", "prefill_chunk_size", "bits"}


class Conversation:
    """What `pipe.chat` returns. Each question sees the context and all earlier turns."""

    def __init__(
        self,
        pipe: "KVPressPipeline",
        context: CompressedContext,
        recompress: bool,
        arguments: dict[str, Any],
    ) -> None:
        self._pipe, self._context = pipe, context
        self._recompress, self._arguments = recompress, arguments

    @classmethod
    def _start(
        cls, pipe: "KVPressPipeline", context: Any, recompress: bool, arguments: dict[str, Any]
    ) -> "Conversation":
        _refuse(arguments, {"question", "questions", "cache"})
        press = pipe._options(arguments).press
        if recompress:
            if press is None:
                raise ValueError("recompress=True needs a press.")
            check_repeatable(press, "recompress")
        if not is_one_context(context):
            raise ValueError("A conversation has one context, and several were given.")
        if recompress and isinstance(context, CompressedContext):
            _refuse(arguments, _FOR_THE_CONTEXT)
        else:
            own = {name: arguments[name] for name in arguments.keys() & COMPRESSION_ARGUMENTS}
            context = pipe.compress(context, **own)
        return cls(pipe, context, recompress, arguments)

    @property
    def context(self) -> CompressedContext:
        """All that has been said: save it, or ask it questions that leave no trace."""
        return self._context

    def fork(self) -> "Conversation":
        """A conversation that goes its own way from here. Nothing is copied."""
        return copy.copy(self)

    def ask(self, question: Any, **arguments: Any) -> str:
        """Answer, and remember the turn. If this fails, the conversation is as it was."""
        _refuse(arguments, {"questions", "cache", "press", *_FOR_THE_CONTEXT})
        pipe = self._pipe
        options = pipe._options({**self._arguments, **arguments, "question": question})
        if options.sequences(pipe.model) > 1:
            raise ValueError("A conversation goes on from one answer. Fork it to try several.")
        with pipe._exclusive():
            past = self._context._contents
            builder = pipe._builder(options)
            builder = builder.following(
                past.prompt, options.use_chat_template, options.enable_thinking
            )
            request = pipe.preprocess(self._context, builder, options, True, None)
            closing = builder.next_turn()
            room = options.max_new_tokens + len(closing.tokens)
            check_length(builder, request, room, "The conversation")
            [[[ids]]] = answer(builder.parts, pipe.tokenizer, [past], [request.questions], options)

            # Feeding the finished turn in one call shows a press all of its queries.
            turn = request.questions[0] + Tokens.of(ids, Span.ANSWER) + closing.tokens
            press = options.press if self._recompress else decoding_press(past, options)
            contents = extend(
                builder,
                past,
                replace(closing, tokens=turn),
                press,
                self._recompress,
                options,
            )
        self._context = CompressedContext(contents)
        return pipe._text(ids)


def _refuse(arguments: dict[str, Any], names: set[str]) -> None:
    for name in sorted(arguments.keys() & names):
        raise TypeError(f"A conversation takes no argument {name!r} here.")
