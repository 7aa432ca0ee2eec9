"""What stands around a message: the chat template's text, and the marks of a model's reasoning.

For a context of plain text, a template is rendered around markers, and not around the user's text,
so that text cannot be taken for a part of it. Text that it would change is rendered as a message.

Benchmarks and `kvcomp-score` use this module, so it imports neither torch nor transformers.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from kvcomp.errors import UnsupportedError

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
# `apply_chat_template` takes these for itself, or kvcomp sets them.
_NO_VARIABLES = {
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation",
    "max_length", "messages", "padding", "return_dict", "return_tensors", "tokenize", "tools",
    "truncation",
}  # fmt: skip

# A tokenizer takes about 250 bytes for each character, so this many take 4 GB.
_MAX_CHARACTERS = 2**24

Marks = tuple[str, str]  # what opens a part of a reply, and what closes it

# gpt-oss writes in channels, and only the final one is its answer.
_CHANNELS = ("<|channel|>", "<|channel|>final<|message|>")
KNOWN_MARKS: tuple[Marks, ...] = (
    ("<think>", "</think>"),  # Qwen3, DeepSeek-R1, GLM, SmolLM3, Phi-4, OLMo 3, Granite
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),  # EXAONE Deep
    ("<Thought>", "</Thought>"),  # Marco-o1
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),  # Magistral, Ministral
    ("<seed:think>", "</seed:think>"),  # Seed-OSS
    ("◁think▷", "◁/think▷"),  # Kimi
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    _CHANNELS,
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker
)
# What some of these families put around the answer itself.
ANSWER_MARKS: tuple[Marks, ...] = (
    ("<answer>", "</answer>"),
    ("<Output>", "</Output>"),
    ("<response>", "</response>"),
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
)
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")  # of a message that has reasoning


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    processor: Any = None  # a vision model's; its template takes lists of parts
    enable_thinking: bool = False
    wanted: bool = True  # if not, text is fed as it is
    now: datetime | None = None  # what a template that prints the date sees; None is the clock
    # The template's own, such as `reasoning_effort`. None: as a compressed context was built.
    variables: Mapping[str, Any] | None = field(default=None, hash=False)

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
        return fixed.before_reply() + fixed.after_answer()

    @property
    def prints_date(self) -> bool:
        return self.exists and "strftime_now" in self._source

    @property
    def can_think(self) -> bool:
        """Whether `enable_thinking` means anything to it."""
        return self.exists and "enable_thinking" in self._source

    def check_variables(self) -> None:
        """A mistyped name would leave the template's default in force."""
        sources = self._source + self._source_with_tools if self.exists else ""
        for name in (self.variables or ()) if self.wanted else ():
            if not re.search(rf"\b{re.escape(name)}\b", sources):
                raise ValueError(
                    f"chat_template_kwargs sets {name!r}, but the model has no chat template that "
                    "reads such a variable."
                )

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before any plain text, such as GLM-4's two tokens."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return list(encoded["input_ids"][: encoded["special_tokens_mask"].index(0)])

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token after the assistant's last word, or else the one that opens the next turn."""
        if not self.exists:
            return None
        turns = [
            {"role": role, "content": self.content([MARKER.format(i)])}
            for i, role in enumerate(("user", "assistant", "user"))
        ]
        for count in (2, 3):  # gpt-oss ends its last turn with another token than earlier ones
            with suppress(Exception):  # a template may raise anything on turns that it dislikes
                after = self.render(turns[:count], opens_answer=False).split(MARKER.format(1))[1]
                ids = self.tokenizer.encode(MARKERS.split(after)[0], add_special_tokens=False)
                if (token := next(filter(self._is_mark, ids), None)) is not None:
                    return int(token)
        return None

    def _is_mark(self, token: int) -> bool:
        text = self.tokenizer.decode([token]).strip()
        is_special = text and not self.tokenizer.decode([token], skip_special_tokens=True)
        return bool(is_special or _TAG.fullmatch(text)) and token != self.tokenizer.unk_token_id

    @cached_property
    def reasoning(self) -> "Reasoning":
        return Reasoning(self.tokenizer)

    @cached_property
    def reasoning_only(self) -> dict[str, Any] | None:
        """A response template that sets the reasoning apart, if the model has marks for it."""
        if not self.exists:
            return None
        added = self.tokenizer.get_added_vocab()
        own = (x for x in self.reasoning.marks if x[1] in self._source or x[1] in added)
        if (marks := next(own, None)) is None:
            return None
        reasoning, content = {"open": marks[0], "close": marks[1]}, {}
        if marks == _CHANNELS:
            reasoning = {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"}
            content = {"open": marks[1]}
        read = (x for x in REASONING_FIELDS if re.search(rf"[.'\"]{x}\b", self._source))
        opening = re.escape(content.get("open", marks[0]))
        return {
            # Of the prompt, only an opening mark at its very end belongs to the reply.
            "start_anchor_pattern": rf"(?s)\A(?:.*(?={opening}\s*\Z)|.*)",
            "fields": {next(read, "reasoning_content"): reasoning, "content": content},
        }

    def around_context(self, is_image: Sequence[bool]) -> list[str | int]:
        """A user turn up to the end of its context: template text, and the index of each text.

        An image appears as the processor's placeholder, within the template text.
        """
        if not self.exists:
            placeholder = self.processor.image_token if any(is_image) else ""
            pieces = [placeholder if image else index for index, image in enumerate(is_image)]
            return ["".join(self.tokenizer.convert_ids_to_tokens(self.start_ids)), *pieces]
        parts = [None if image else MARKER.format(i) for i, image in enumerate(is_image)]
        pieces = MARKERS.split(self._render([parts], markers=is_image.count(False)))[:-1]
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]

    @cached_property
    def trimming(self) -> tuple[bool, bool]:
        """Whether it drops the white space that a user's message starts with, and ends with."""
        marker = MARKER.format(0)
        text = self._render([[f"\t{marker}\t"]], markers=1)
        return f"\t{marker}" not in text, f"{marker}\t" not in text

    def rewrites(self, text: str) -> bool:
        """Whether a user's message with this text would not show it as it is."""
        if not self.exists:
            return False
        before, _, after = MARKERS.split(self._render([[MARKER.format(0)]], markers=1))
        shown = self.render([{"role": "user", "content": self.content([text])}])
        return shown != before + text + after

    def before_answer(self) -> str:
        """What ends the user's turn and opens the assistant's answer, with no reasoning open."""
        text = self.before_reply()
        return text + self.reasoning.closing_after(text) if self.exists else text

    def before_reply(self) -> str:
        """What ends the user's turn and opens the assistant's, and perhaps its reasoning."""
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
        if self.exists and self._owner is self.processor:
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
        if not self.exists:  # only a conversation of plain questions comes here
            ends = {"user": self.before_reply(), "assistant": self.after_answer()}
            return "".join(x["content"] + ends[x["role"]] for x in messages)
        options: dict[str, Any] = {"tools": tools} if tools else {}
        source = self._source_with_tools if tools else self._source
        if "enable_thinking" in source:  # a processor warns about a variable that is not used
            options["enable_thinking"] = self.enable_thinking
        options |= {name: x for name, x in (self.variables or {}).items() if name in source}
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


def template_variables(given: Any, thinking: bool | None) -> tuple[Any, bool | None]:
    """`chat_template_kwargs` as JSON values, and `enable_thinking`, which may stand among them."""
    if given is None:
        return None, thinking
    if not isinstance(given, Mapping):
        raise TypeError(f"chat_template_kwargs must be a mapping; got {given!r:.60}.")
    try:
        variables = json.loads(json.dumps(dict(given)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"chat_template_kwargs must hold JSON values. {error}") from None
    for name in sorted(variables.keys() & _NO_VARIABLES):
        raise ValueError(f"chat_template_kwargs cannot set {name!r}, as kvcomp does.")
    if (own := variables.pop("enable_thinking", None)) is None:
        return variables, thinking
    if thinking not in (None, own):
        raise ValueError(f"enable_thinking is {thinking}, but {own} in chat_template_kwargs.")
    return variables, own


class Reasoning:
    """The marks with which a model sets its reasoning apart from its answer.

    They are those of the known families, and any that its tokenizer shows.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template = str(tokenizer.chat_template)

    @cached_property
    def marks(self) -> list[Marks]:
        shown = [*self._declared(), *self._rendered(), *self._named()]
        return list(dict.fromkeys([*KNOWN_MARKS, *shown]))

    @cached_property
    def own_closings(self) -> set[str]:
        """Any other mark is ordinary text to this model, which it may quote from its context."""
        added = [x for x in self._tokenizer.get_added_vocab() if x.strip()]
        return {
            closing
            for opening, closing in (*self.marks, *ANSWER_MARKS)
            if (opening, closing) not in (*KNOWN_MARKS, *ANSWER_MARKS)
            or closing in self._template
            or any(token in closing for token in added)
        }

    def left_open(self, text: str) -> Marks | None:
        """The marks of the reasoning that `text` ends within, if it does."""
        return next((x for x in self.marks if x[0] in text.rpartition(x[1])[2]), None)

    def opened_by(self, reply: str) -> Marks | None:
        """The marks of the reasoning that a reply begins with, if it does."""
        return next((x for x in self.marks if reply.lstrip().startswith(x[0])), None)

    def closing_after(self, text: str) -> str:
        """What takes the model from the end of this text of a template straight to its answer."""
        if (marks := self.left_open(text)) is not None and marks != _CHANNELS:
            return f"\n{marks[1]}\n\n" if text.endswith("\n") else marks[1]
        has_channels = _CHANNELS[1] in self._template and _CHANNELS[1] not in text
        return _CHANNELS[1] if has_channels else ""

    def is_written_in(self, text: str) -> bool:
        """Whether a given start of a reply has its own reasoning, which it opens or closes."""
        return bool(self.opened_by(text)) or any(closing in text for _, closing in self.marks)

    def _declared(self) -> Iterator[Marks]:
        """Those that a checkpoint names in its tokenizer's `response_template`."""
        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        for name in REASONING_FIELDS:
            opening, closing = (fields.get(name, {}).get(end) for end in ("open", "close"))
            if isinstance(opening, str) and isinstance(closing, str):
                yield opening, closing

    def _named(self) -> Iterator[Marks]:
        """Pairs of added tokens, such as `<|think_start|>` and `<|think_end|>`."""
        ends: dict[tuple[str, bool], str] = {}
        for token in sorted(filter(_OF_REASONING.search, self._tokenizer.get_added_vocab())):
            name = re.sub("start|begin|end|[^a-z]", "", token.lower())
            ends[name, "/" in token or "end" in token.lower()] = token
        for (name, closes), token in ends.items():
            if closes and (name, False) in ends:
                yield ends[name, False], token

    def _rendered(self) -> Iterator[Marks]:
        """The tags that the chat template puts around the reasoning of a finished reply."""
        if not any(name in self._template for name in REASONING_FIELDS):
            return
        thought, text = "kvcompthought", ""
        reply = {"role": "assistant", "content": "."} | dict.fromkeys(REASONING_FIELDS, thought)
        with suppress(Exception):  # a template may raise anything on a message that it dislikes
            text = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": "?"}, reply], tokenize=False
            )
        before, found, after = text.partition(thought)
        if found and not any(closing in after for _, closing in KNOWN_MARKS):
            opening, closing = _TAG.findall(before)[-1:], _TAG.match(after.lstrip())
            if opening and closing and before.rstrip().endswith(opening[0]):
                yield opening[0], closing[0]


def in_standard_form(tokenizer: Any) -> Any:
    """Itself; or for the mistral-common back end, a fast tokenizer that gives the same ids.

    That back end has no character offsets, no chat template as text and no stop strings.
    """
    if not any(base.__name__ == "MistralCommonBackend" for base in type(tokenizer).__mro__):
        return tokenizer
    path = tokenizer._tokenizer_path
    if path.suffix != ".json":
        raise UnsupportedError(
            f"Of mistral-common's tokenizers, kvcomp reads tekken.json, and not {path.name}. "
            "Load this one with AutoTokenizer.from_pretrained(..., mistral_format=False)."
        )
    return _from_tekken(str(path))


@lru_cache(maxsize=2)  # a conversion takes seconds
def _from_tekken(path: str) -> Any:
    from mistral_common.integrations.chat_templates import chat_templates
    from transformers.integrations.mistral import convert_tekken_tokenizer

    # A template file in the same folder is not what mistral-common goes by.
    template = chat_templates.convert_tokenizer_to_chat_template(path)
    converted: Any = convert_tekken_tokenizer(path, template)
    converted.add_bos_token = True
    return converted


def check_characters(name: str, count: int) -> None:
    """Refuse more text than can be tokenised at once."""
    if count > _MAX_CHARACTERS:
        raise ValueError(
            f"{name} has {count:,} characters, and kvcomp's limit is {_MAX_CHARACTERS:,}. "
            "Shorten it, or split it into several."
        )
