"""Going on from a compressed context, turn by turn."""

import copy
import threading
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from kvcomp.engine.request import check_fits
from kvcomp.integrations.adapter.selection import as_it_is_now
from kvcomp.integrations.pipeline.compressed_context import CompressedContext
from kvcomp.integrations.pipeline.inputs import FOR_THE_CONTEXT, is_one_context
from kvcomp.integrations.pipeline.options import COMPRESSION_ARGUMENTS
from kvcomp.integrations.pipeline.selectors import press_settings
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.base import check_repeatable

# Or two threads would answer from the same past. They are held here, so that a copy has its own.
_LOCKS: "WeakKeyDictionary[Conversation, threading.RLock]" = WeakKeyDictionary()


class Conversation:
    """A conversation that [`pipe.chat`][kvcomp.KVPressPipeline.chat] has started.

    Each question sees the context and all earlier turns.
    """

    def __init__(
        self,
        pipe: Any,
        context: CompressedContext,
        recompress: bool,
        arguments: dict[str, Any],
    ) -> None:
        self._pipe, self._context = pipe, context
        self._recompress, self._arguments = recompress, arguments

    @classmethod
    def _start(
        cls, pipe: Any, context: Any, recompress: bool, arguments: dict[str, Any]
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
            _refuse(arguments, {*FOR_THE_CONTEXT})
        else:
            own = {name: arguments[name] for name in arguments.keys() & COMPRESSION_ARGUMENTS}
            context = pipe.compress(context, **own)
        is_default = "press" not in arguments and not recompress
        held = {"press": as_it_is_now(press), "_press_is_default": is_default}
        return cls(pipe, context, recompress, arguments | held)

    @property
    def context(self) -> CompressedContext:
        """All that has been said so far. Save it, or ask it questions that leave no trace."""
        return self._context

    def fork(self) -> "Conversation":
        """Return a conversation that goes its own way from here. No entry is copied."""
        return copy.copy(self)

    def ask(self, question: Any, **arguments: Any) -> str:
        """Return the answer to a question, and remember the turn.

        If this fails, the conversation stays as it was.
        """
        _refuse(arguments, {"questions", "cache", "press", *FOR_THE_CONTEXT})
        with _LOCKS.setdefault(self, threading.RLock()):
            return self._take_turn(question, arguments)

    def _take_turn(self, question: Any, arguments: dict[str, Any]) -> str:
        pipe = self._pipe
        options = pipe._options({**self._arguments, **arguments, "question": question})
        if options.sequences(pipe.model) > 1:
            raise ValueError("A conversation goes on from one answer. Fork it to try several.")
        run, past = pipe._run(options), self._context._context
        with run.lock:
            builder = run.builder.following(
                past.prompt, options.use_chat_template, options.enable_thinking
            )
            item = pipe.preprocess(self._context, run, True, None)
            closing = builder.next_turn(past.prompt)
        decoding, length = item.decoding_press, options.max_new_tokens + len(closing.tokens)
        check_fits(builder.parts, "The conversation", past, item.questions, length, decoding)
        [answered] = run.answer([item], batch_size=None, keep_contexts=True)
        [[(ids, _)]] = answered.completions
        past = answered.context or past  # under the chat's selector

        # Feeding the finished turn in one call shows a press all of its queries.
        turn = replace(
            closing, tokens=item.questions[0].lead + Tokens.of(ids, Span.ANSWER) + closing.tokens
        )
        press = options.press if self._recompress else decoding
        context = run.engine.extend(past, turn, press, self._recompress, builder.template)
        said = replace(context.prompt, between_turns=builder.template_of(past.prompt).between_turns)
        answer = builder.encoder.decode(ids)
        settings = press_settings(press) or past.press_settings
        self._context = CompressedContext(replace(context, prompt=said, press_settings=settings))
        return answer


def _refuse(arguments: dict[str, Any], names: set[str]) -> None:
    for name in sorted(arguments.keys() & names):
        raise TypeError(f"A conversation takes no argument {name!r} here.")
