"""The text that a chat template puts around a message.

For a context of plain text, a template is rendered around markers, and not around the user's text,
so that text can neither be trimmed by the template nor be taken for a part of it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from kvcomp.errors import UnsupportedError
from kvcomp.model.tokenizer import in_standard_form

MARKER = "kvcompmarker{}x"
MARKERS = re.compile(r"kvcompmarker(\d+)x")
_FIXED_DAY = datetime(2000, 1, 2)  # saved contexts depend on it
_TIME_DIRECTIVES = re.compile(r"%-?[aAbBcdDeFGhHIjklmMpRSTuUVwWxXyYzZ]")
# transformers passes no function into a template, so a macro hides the one that reads the clock.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for directive, value in DIRECTIVES.items() %}"
    "{% set result.text = result.text.replace(directive, value) %}"
    "{% endfor %}{{ result.text.replace('%%', '%') }}{% endmacro %}\n"
)


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    processor: Any = None  # a vision model's; its template takes lists of parts
    enable_thinking: bool = False
    wanted: bool = True  # if not, text is fed as it is
    now: datetime | None = None  # what a template that prints the date sees; None is the clock

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", in_standard_form(self.tokenizer))

    @cached_property
    def opening(self) -> str:
        """What stands before a context, as it reads on one fixed day."""
        pieces = replace(self, now=_FIXED_DAY).around_context([False])
        return "".join(piece for piece in pieces if isinstance(piece, str))

    @cached_property
    def between_turns(self) -> str:
        """What surrounds an answer in a conversation, likewise."""
        fixed = replace(self, now=_FIXED_DAY)
        return fixed.before_answer() + fixed.after_answer()

    @property
    def prints_date(self) -> bool:
        return self.exists and "strftime_now" in self._source

    @property
    def can_think(self) -> bool:
        """Whether `enable_thinking` means anything to it."""
        return self.exists and "enable_thinking" in self._source

    def around_context(self, is_image: Sequence[bool]) -> list[str | int]:
        """A user turn up to the end of its context: template text, and the index of each text.

        An image appears as the processor's placeholder, within the template text.
        """
        if not self.exists:
            placeholder = self.processor.image_token if any(is_image) else ""
            pieces = [placeholder if image else index for index, image in enumerate(is_image)]
            starts = self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]
            return [self.tokenizer.bos_token if starts else "", *pieces]
        parts = [None if image else MARKER.format(i) for i, image in enumerate(is_image)]
        pieces = MARKERS.split(self._render([parts], markers=is_image.count(False)))[:-1]
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]

    def before_answer(self) -> str:
        """What ends the user's turn and opens the assistant's."""
        if not self.exists:
            return "\n" if self.wanted else ""
        return MARKERS.split(self._render([[MARKER.format(0)]], markers=1))[-1]

    def after_answer(self) -> str:
        """What ends the assistant's turn and opens the user's next."""
        if not self.exists:
            return "\n"
        turns = [[MARKER.format(turn)] for turn in range(3)]
        return MARKERS.split(self._render(turns, markers=3))[4]

    @property
    def exists(self) -> bool:
        owners = (self.processor, self.tokenizer)
        return self.wanted and any(getattr(x, "chat_template", None) for x in owners)

    @property
    def _owner(self) -> Any:
        return self.processor if getattr(self.processor, "chat_template", None) else self.tokenizer

    @property
    def _source(self) -> str:
        source = self._owner.chat_template
        return source.get("default", "") if isinstance(source, dict) else source

    def content(self, parts: Sequence[str | None]) -> Any:
        """A message's texts and images, the latter as None, in the form that the template takes."""
        if self._owner is self.processor:
            return [{"type": "image"} if x is None else {"type": "text", "text": x} for x in parts]
        if None in parts:
            raise UnsupportedError(
                "The processor has no chat template that says where an image goes."
            )
        return "".join(filter(None, parts))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        opens_answer: bool = True,
    ) -> str:
        options: dict[str, Any] = {"tools": tools} if tools else {}
        source = self._source_with_tools if tools else self._source
        if "enable_thinking" in source:  # a processor warns about a variable that is not used
            options["enable_thinking"] = self.enable_thinking
        if self.now is not None and "strftime_now" in source:
            options["chat_template"] = _with_fixed_clock(source, self.now)
        return self._owner.apply_chat_template(
            messages, add_generation_prompt=opens_answer, tokenize=False, **options
        )

    @property
    def _source_with_tools(self) -> str:
        source = self._owner.chat_template
        return source.get("tool_use", self._source) if isinstance(source, dict) else source

    def _render(self, turns: Sequence[Sequence[str | None]], markers: int) -> str:
        text = self.render(
            [
                {"role": ("user", "assistant")[i % 2], "content": self.content(parts)}
                for i, parts in enumerate(turns)
            ]
        )
        if len(MARKERS.findall(text)) != markers:
            raise UnsupportedError(
                "The chat template drops or repeats a message's text, so a context cannot be "
                "placed in it. Set another `chat_template` on the tokenizer."
            )
        return text


def _with_fixed_clock(source: str, now: datetime) -> str:
    values = {directive: now.strftime(directive) for directive in _TIME_DIRECTIVES.findall(source)}
    return _FIXED_CLOCK.replace("DIRECTIVES", json.dumps(values)) + source
