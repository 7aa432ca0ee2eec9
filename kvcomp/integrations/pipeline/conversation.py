"""Going on from a compressed context, turn by turn.

For each question, the chat template renders all messages anew. The conversation then goes on from
the newest of its contexts whose text that still begins with.
"""

import copy
import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from kvcomp.engine.context import Context
from kvcomp.engine.request import check_fits
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter.selection import as_it_is_now
from kvcomp.integrations.pipeline.compressed_context import CompressedContext
from kvcomp.integrations.pipeline.inputs import (
    FOR_THE_CONTEXT,
    Item,
    decoding_press,
    is_one_context,
)
from kvcomp.integrations.pipeline.options import COMPRESSION_ARGUMENTS
from kvcomp.integrations.pipeline.reply import Reply
from kvcomp.integrations.pipeline.run import Run
from kvcomp.integrations.pipeline.selectors import press_settings
from kvcomp.integrations.pipeline.stock_generate import Completion
from kvcomp.model.replies import reply_message, response_template_of
from kvcomp.model.tokens import EMBEDDED, Span
from kvcomp.press.base import check_repeatable
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.messages import Message, Transcript
from kvcomp.prompt.questions import Question
from kvcomp.prompt.transcripts import expected_after, transcript_of, with_question
from kvcomp.prompt.turns import Turns

log = logging.getLogger(__name__)

_NAME = "The conversation"
# Or two threads would answer from the same past. They are held here, so that a copy has its own.
_LOCKS: "WeakKeyDictionary[Conversation, threading.RLock]" = WeakKeyDictionary()


class _Stage(NamedTuple):
    """The conversation's cache at the start, or at the end of a turn."""

    context: Context
    transcript: Transcript


class Conversation:
    """A conversation that [`pipe.chat`][kvcomp.KVPressPipeline.chat] has started.

    Each question sees the context and all earlier turns, as the chat template writes them.
    """

    def __init__(
        self, pipe: Any, first: _Stage, recompress: bool, arguments: dict[str, Any], is_ours: bool
    ) -> None:
        """If the context `is_ours`, it was compressed with these arguments, and can be again."""
        self._pipe, self._recompress, self._arguments = pipe, recompress, arguments
        self._opening = first.transcript if is_ours else None
        # The newest, after any that a user's message would make the template go back to.
        self._stages: tuple[_Stage, ...] = (first,)
        self._context = CompressedContext(first.context)

    @classmethod
    def _start(
        cls, pipe: Any, given: Any, recompress: bool, arguments: dict[str, Any]
    ) -> "Conversation":
        _refuse(arguments, {"question", "questions", "cache", "cancel"})
        press = (options := pipe._options(arguments)).press
        if recompress:
            if press is None:
                raise ValueError("recompress=True needs a press.")
            check_repeatable(press, "recompress")
        if not is_one_context(given):
            raise ValueError("A conversation has one context, and several were given.")
        if recompress and isinstance(given, CompressedContext):
            _refuse(arguments, {*FOR_THE_CONTEXT})
            context = given._context
        else:
            own = {name: arguments[name] for name in arguments.keys() & COMPRESSION_ARGUMENTS}
            context = pipe.compress(given, **own)._context
        run, prompt = pipe._run(options), context.prompt
        with run.lock:
            transcript = transcript_of(run.builder.following(prompt, None, None), prompt)
        is_text = not ((prompt.tokens.ids == EMBEDDED) | (prompt.tokens.spans == Span.IMAGE)).any()
        is_whole = prompt.transcript is not None or (is_text and prompt.frame is None)
        is_default = "press" not in arguments and not recompress
        held = {
            "press": as_it_is_now(press),
            "split_special_tokens": options.split_special_tokens,
            "_press_is_default": is_default,
        }
        is_ours = is_whole and not isinstance(given, CompressedContext)
        return cls(pipe, _Stage(context, transcript), recompress, arguments | held, is_ours)

    @property
    def context(self) -> CompressedContext:
        """All that has been said so far. Save it, or ask it questions that leave no trace."""
        return self._context

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of all that has been said, in the form that `apply_chat_template` takes.

        Of a context with images or embeddings, or one that was cut short, it has only the text.
        """
        return copy.deepcopy(list(self._stages[-1].transcript.messages))

    def fork(self) -> "Conversation":
        """Return a conversation that goes its own way from here. No entry is copied."""
        return copy.copy(self)

    def ask(self, question: Any = "", **arguments: Any) -> Reply:
        """Return the reply to a question, or to a list of messages such as a tool's results.

        A question goes on from a context that ends with the user's words, and is otherwise a new
        message. The turn is remembered. If this fails, the conversation stays as it was.
        """
        _refuse(arguments, {"questions", "cache", "press", *FOR_THE_CONTEXT})
        with _LOCKS.setdefault(self, threading.RLock()):
            options = self._pipe._options({**self._arguments, **arguments})
            if options.sequences(self._pipe.model) > 1:
                raise ValueError("A conversation goes on from one answer. Fork it to try several.")
            if options.split_special_tokens != self._arguments["split_special_tokens"]:
                raise ValueError(
                    "split_special_tokens is for the whole conversation, as the chat template may "
                    "have earlier turns read again. Give it to pipe.chat."
                )
            with self._pipe._preparing(options) as run:
                turn = _Turn(run, question, self._stages, self._opening, self._recompress)
            reply = turn.take()
            self._stages, self._context = turn.stages, CompressedContext(turn.stages[-1].context)
            return reply


class _Turn:
    """One call of `ask`. The conversation takes over its `stages` once all has gone well."""

    def __init__(
        self,
        run: Run,
        question: Any,
        stages: tuple[_Stage, ...],
        opening: Transcript | None,
        recompress: bool,
    ) -> None:
        """Hold the run's lock for this."""
        self._run, self.stages, self._opening, self._recompress = run, stages, opening, recompress
        self._before = before = stages[-1].transcript
        builder = run.read(CompressedContext(stages[-1].context), True, None).builder
        self._builder = replace(builder, template=replace(builder.template, now=before.now))
        self._messages = with_question(self._builder, before.messages, question)
        self._turns = Turns(self._builder, self._messages, before.tools, _NAME)
        run.prepare_decoding()

    def take(self) -> Reply:
        run, options, tools = self._run, self._run.options, self._before.tools
        start = self._read_finished_turns(self._turns, self._messages)
        with run.lock:
            asked = self._turns.question_from(start, options.answer_prefix)
            past = self.stages[-1].context
            closing = self._builder.next_turn(past.prompt).tokens
        item = Item([(past.prompt, [asked])], past, options, self._builder.template)
        length = options.max_new_tokens + len(closing)
        check_fits(self._builder.parts, _NAME, past, [asked], length, item.decoding_press)
        [answered] = run.answer([item], batch_size=None, keep_contexts=True)
        newest = self.stages[-1]._replace(context=answered.context or past)  # with our selector
        self.stages = (*self.stages[:-1], newest)

        # Feeding the finished turn in one call shows a press all of its queries.
        with run.lock:
            reply = self._reply(start, asked, answered.completions[0][0], item.prompt_tokens[0])
            messages = [*self._messages, reply.message]
            turns = Turns(self._builder, [*messages, expected_after(reply.message)], tools, _NAME)
        self._read_finished_turns(turns, messages)
        return reply

    def _reply(
        self, start: int, asked: Question, completion: Completion, prompt_tokens: int
    ) -> Reply:
        builder, tools = self._builder, self._before.tools
        tokenizer, config = builder.encoder.tokenizer, builder.parts.root.config
        form = response_template_of(tokenizer, config) if builder.template.exists else None
        header, prefix = asked.lead.after_users_text(), list[int]()
        if given := self._run.options.answer_prefix:
            header, prefix = self._turns.header_and_prefix(start, given)
        reply = Reply(builder.encoder.decode(completion.ids))
        reply._message = reply_message(
            tokenizer, form, prefix + completion.ids, header, tools, completion.stop_reason
        )
        reply._has_tools, reply._response_template = bool(tools), form
        reply.prompt_tokens, reply.completion_tokens = prompt_tokens, completion.token_count
        reply.stop_reason = completion.stop_reason
        return reply

    def _read_finished_turns(self, turns: Turns, messages: Sequence[Message]) -> int:
        """Bring the newest stage up to the end of the last reply, and return that place."""
        start = self._go_back(turns)
        for stop, count in turns.turn_ends.items():
            if stop <= start:
                continue
            said = replace(self._before, messages=messages[:count], read=turns.text[:stop])
            with self._run.lock:
                tokens, past = turns.turn(start, stop).tokens, self.stages[-1].context.prompt
                between_turns = self._builder.template_of(past).between_turns
                following = replace(self._builder.next_turn(past), between_turns=between_turns)
                lasting = turns.lasting_length
            context = self._extended(replace(following, tokens=tokens, transcript=said))
            stages, start = (*self.stages, _Stage(context, said)), stop
            safe = [x for x in stages if len(x.transcript.read) <= lasting][-1:] or stages[:1]
            self.stages = (*safe, stages[-1]) if stop > lasting else stages[-1:]
        return start

    def _go_back(self, turns: Turns) -> int:
        """Drop the stages that the template has rewritten, and return where the newest ends."""
        if valid := tuple(x for x in self.stages if turns.text.startswith(x.transcript.read)):
            self.stages = valid
            return len(valid[-1].transcript.read)
        oldest = self.stages[0]
        with self._run.lock:
            place, is_exact = turns.place_of(self._opening or oldest.transcript)
        if self._opening is None:
            if not is_exact:
                raise UnsupportedError(
                    "These messages cannot follow the compressed context, as the chat template "
                    "would write it otherwise. Give pipe.chat all the messages instead."
                )
            log.warning("The chat template would rewrite the compressed context, which stays.")
            said, context = oldest.transcript, oldest.context
        else:
            log.info("The chat template has rewritten the context, so it is compressed again.")
            place = len(turns.text[:place].rstrip(" "))  # a space is part of the next word's token
            said, context = self._opening, self._compressed_again(turns, place)
        self.stages = (_Stage(context, replace(said, read=turns.text[:place])),)
        return place

    def _compressed_again(self, turns: Turns, stop: int) -> Context:
        options, before = self._run.options, self.stages[0].context.prompt
        with self._run.lock:
            prompt = replace(before, tokens=turns.opening(stop).tokens, transcript=None)
        how = options.bits, options.prefill_chunk_size, self._builder.template, options.cancel
        [context] = self._run.engine.compress(prompt, [options.press], *how)
        return replace(context, press_settings=press_settings(options.press))

    def _extended(self, turn: Prompt) -> Context:
        past, run, builder = self.stages[-1].context, self._run, self._builder
        press = run.options.press if self._recompress else decoding_press(past, run.options)
        how = self._recompress, builder.template, run.options.cancel
        context = run.engine.extend(past, turn, press, *how)
        said = replace(context.prompt, between_turns=turn.between_turns, transcript=turn.transcript)
        settings = press_settings(press) or past.press_settings
        return replace(context, prompt=said, press_settings=settings)


def _refuse(arguments: Mapping[str, Any], names: set[str]) -> None:
    for name in sorted(arguments.keys() & names):
        raise TypeError(f"A conversation takes no argument {name!r} here.")
