"""A chat's reply in OpenAI's form: whole, or as the pieces of a stream, which join to the same."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvcomp.engine.request import Answer
from kvcomp.evaluation.serve.text import Detokenizer, StreamedText, before_stop, decoded
from kvcomp.model.chat import REASONING_FIELDS
from kvcomp.model.replies import PARSING_ERRORS, reasoning_in, reply_message, text_fields

# By a response template's name for a text, OpenAI's clients' name for it.
_TEXTS = {"content": "content"} | dict.fromkeys(REASONING_FIELDS, "reasoning_content")


@dataclass(frozen=True)
class ReplyFormat:
    """How the replies to one request are read."""

    tokenizer: Any
    response_template: Mapping[str, Any] | None
    lead: Sequence[int]  # from the assistant's header on
    tools: Sequence[Mapping[str, Any]]
    stops: Sequence[str]
    skip_special_tokens: bool
    key: str  # of the conversation so far, from which the calls' ids are made

    def read(self, answer: Answer) -> tuple[dict[str, Any], str]:
        """The message, and its `finish_reason`."""
        if self.response_template is None:
            text = decoded(self.tokenizer, answer.ids, self.skip_special_tokens)
            said: dict[str, Any] = {"content": text}
            content = before_stop(text, self.stops)
        else:
            said = reply_message(
                self.tokenizer,
                self.response_template,
                answer.ids,
                self.lead,
                self.tools,
                answer.stop_reason,
            )
            content = self._before_stop(said["content"], decoded(self.tokenizer, answer.ids, False))
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := reasoning_in(said):
            message["reasoning_content"] = reasoning
        if calls := said.get("tool_calls"):
            message["content"] = content or None
            message["tool_calls"] = [self._call(x, number) for number, x in enumerate(calls)]
        if answer.stop_reason == "max_new_tokens" and content == said["content"]:
            return message, "length"
        return message, "tool_calls" if calls else "stop"

    def _before_stop(self, content: str, written: str) -> str:
        """The parser strips the `content`, and a stop string may lie partly in that white space."""
        unstripped, words = content, written.rstrip()
        if words.lstrip() == content:
            unstripped = written
        elif content and words.endswith(content):
            unstripped = content + written[len(words) :]
        kept = before_stop(unstripped, self.stops)
        return content if kept == unstripped else kept.lstrip()

    def _call(self, call: Mapping[str, Any], number: int) -> dict[str, Any]:
        """Mistral's templates take only ids of nine letters and digits. A rerun has the same."""
        name, arguments = call["function"]["name"], call["function"].get("arguments", {})
        own = hashlib.sha256(json.dumps([self.key, number]).encode()).hexdigest()[:9]
        # A model may spell half of a surrogate pair as an escape, which must stay one.
        name, text = (
            x.encode(errors="backslashreplace").decode()
            for x in (name, json.dumps(arguments, ensure_ascii=False))
        )
        function = {"name": name, "arguments": text}
        return {"id": call.get("id") or own, "type": "function", "function": function}


class ReplyStream:
    """It sends early only what the whole message is sure to begin with.

    That is the first stretch of the reasoning and of the content, up to the first call. Whether a
    call is one, or stays text, is known only at the end.
    """

    def __init__(self, form: ReplyFormat) -> None:
        tokenizer, template = form.tokenizer, form.response_template
        content = StreamedText(form.stops, strips_start=template is not None)
        self._texts = {"reasoning_content": StreamedText(), "content": content}
        self._detokenizer = Detokenizer(tokenizer, form.skip_special_tokens and template is None)
        self._parser: Any = None
        if template is None:
            return
        fields = template["fields"]
        can_fail = not all(x.get("optional", True) for x in fields.values())
        self._open = set() if can_fail else _TEXTS.keys() & text_fields(template)
        self._begun: set[str] = set()
        self._spaces = ""  # held back, as a text loses those at its end
        self._first_text = ""  # of the reply, up to a token that is not white space
        # From transformers 5.27 on, a mark that is spelled in ordinary tokens stays text.
        self._takes_ids = "token_ids" in inspect.signature(tokenizer.get_response_parser).parameters
        self._unread: list[int] = []
        self._parser = tokenizer.get_response_parser(
            template, prefix=list(form.lead), **({"token_ids": True} if self._takes_ids else {})
        )
        self._events = list(self._parser.initial_events)

    def add(self, token: int) -> dict[str, str]:
        """The `delta` for this token, which may be empty."""
        text = self._detokenizer.add(token)
        delta: dict[str, str] = {}
        for name, piece in [("content", text)] if self._parser is None else self._read(token, text):
            if piece := self._texts[name].add(piece):
                delta[name] = delta.get(name, "") + piece
        return delta

    def rest_of(self, message: Mapping[str, Any]) -> dict[str, Any]:
        rest = {name: x.rest_of(message.get(name) or "") for name, x in self._texts.items()}
        calls = [{"index": i, **call} for i, call in enumerate(message.get("tool_calls", ()))]
        return {name: x for name, x in {**rest, "tool_calls": calls}.items() if x}

    def _read(self, token: int, text: str) -> Iterable[tuple[str, str]]:
        self._unread.append(token)
        if not self._first_text.strip():
            self._first_text += text
        if not (text and self._open):
            return
        events, unread, self._events, self._unread = self._events, self._unread, [], []
        try:
            events += self._parser.feed(unread if self._takes_ids else text)
        except PARSING_ERRORS:
            self._open = set()
        for event in events:
            if (name := event["field"]) == "tool_calls":
                self._open = set()
            elif name in self._open and event["type"] == "region_chunk":
                text = (
                    self._spaces + event["text"] if name in self._begun else event["text"].lstrip()
                )
                piece = text.rstrip()
                self._spaces = text[len(piece) :]
                if piece:
                    if name == "content" and not self._begun:  # a stop string may begin before it
                        piece = self._first_text.removesuffix(self._first_text.lstrip()) + piece
                    self._begun.add(name)
                    yield _TEXTS[name], piece
            elif name in self._begun and event["type"] == "region_close":
                self._open.discard(name)
