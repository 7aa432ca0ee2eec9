"""Turning a context or a question, given as segments, into tokens inside the chat template."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.generation import end_tokens
from kvcomp.model.limits import check_embeddings
from kvcomp.model.parts import ModelParts, embedding_format
from kvcomp.model.peft_adapters import virtual_tokens
from kvcomp.model.tokens import Role, Span, Tokens
from kvcomp.prompt import images
from kvcomp.prompt.chat import QuestionFrame, RenderedChat, ToolData, trimmed
from kvcomp.prompt.encoder import Text, TextEncoder
from kvcomp.prompt.messages import (
    Message,
    Transcript,
    checked_messages,
    is_messages,
    with_system_prompt,
)
from kvcomp.prompt.roles import MessageEnds, role_of

_Piece = Text | Tokens


@dataclass(frozen=True, eq=False)
class Prompt:
    """Tokens that stop where a question may follow."""

    tokens: Tokens
    pending: str = ""  # what follows them, such as spaces, and is tokenised with the next word
    truncated: int = 0
    templated: bool = True  # how it was built, which its questions follow
    thinking: bool = False
    # The template's texts of these names. Older files have neither; only a conversation has both.
    opening: str | None = None
    between_turns: str | None = None
    frame: QuestionFrame | None = None  # after chat messages; it then takes the place of `pending`
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the chat template
    transcript: Transcript | None = None  # of chat messages that hold only text


@dataclass(frozen=True)
class PromptBuilder:
    parts: ModelParts
    template: ChatTemplate
    encoder: TextEncoder
    escape: bool

    def context(
        self,
        context: Any,
        max_length: int | None,
        name: str,
        system_prompt: str | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Prompt:
        """From chat messages, or from the segments of one user's message."""
        if is_messages(context):
            messages = with_system_prompt(checked_messages(context, name), system_prompt, name)
            prompt = self._from_messages(messages, tools, name)
        elif system_prompt is not None or tools or self._is_rewritten(context):
            segments = self.segments(context, name)
            said = {"role": "user", "content": context if isinstance(context, str) else segments}
            prompt = self._from_messages(
                with_system_prompt([said], system_prompt, name), tools, name
            )
            if system_prompt is None and not tools:
                prompt = self._as_plain_text(prompt)
        else:
            prompt = self._from_segments(context, name)
        return self.as_context(prompt, max_length)

    def as_context(self, prompt: Prompt, max_length: int | None = None) -> Prompt:
        """With all that the first tokens of a row need, and the settings of the template."""
        if not len(prompt.tokens):
            prompt = replace(prompt, tokens=self._start_token())
        prompt = replace(
            prompt,
            templated=self.template.wanted,
            thinking=self.template.enable_thinking,
            opening=self.template.opening,
        )
        if self.template.variables and self.template.exists:
            # By these texts, a release that knows no variables refuses the saved context.
            between_turns = self.template.between_turns if prompt.frame is None else None
            prompt = replace(prompt, variables=self.template.variables, between_turns=between_turns)
        if max_length is not None:
            prompt = _truncated(prompt, max_length)
        if self._virtual_tokens is None:
            return prompt
        virtual = Tokens.of_embeddings(self._virtual_tokens, Role.SYSTEM)
        return replace(prompt, tokens=virtual + prompt.tokens)

    def _is_rewritten(self, context: Any) -> bool:
        """Llama 3's template, for one, trims the white space around a message."""
        segments = context if isinstance(context, list | tuple) else [context]
        text = "".join(x if isinstance(x, str) else "x" for x in segments)
        return self.template.rewrites(text)

    def _as_plain_text(self, prompt: Prompt) -> Prompt:
        """A frame would tie its questions to the template's settings, as it does for messages."""
        frame, closing = prompt.frame, self.template.before_reply()
        assert frame is not None
        end = frame.before or ""
        is_plain = (frame.after, frame.unasked) == (closing, end.rstrip() + closing)
        if is_plain and frame.trims_end and _ends_in_users_text(prompt):
            return Prompt(prompt.tokens, pending=end, transcript=prompt.transcript)
        return prompt

    @cached_property
    def _virtual_tokens(self) -> Tensor | None:
        """Of a prompt-tuned model, which reads them before even the chat template's opening."""
        return virtual_tokens(self.parts)

    @cached_property
    def _message_ends(self) -> MessageEnds:
        return MessageEnds(self.encoder, end_tokens(self.parts.root, self.template))

    def rendered(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        name: str,
        is_asked: bool = False,
    ) -> RenderedChat:
        """Of messages that have been checked."""
        messages = [
            x | {"content": self._content(x, f"Message {number} of {name[0].lower()}{name[1:]}")}
            for number, x in enumerate(messages)
        ]
        how = self.template, self.encoder, self._message_ends, self.escape
        return RenderedChat(messages, tools, *how, name, is_asked)

    def check_has_template(self) -> None:
        if not self.template.exists:
            cause = "the tokenizer has none" if self.template.wanted else "use_chat_template is off"
            raise ValueError(f"A system prompt, messages and tools need a chat template: {cause}.")

    def _from_messages(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], name: str
    ) -> Prompt:
        self.check_has_template()
        now, chat = self.template.now or datetime.now(), self.rendered(messages, tools, name)
        if chat.images:
            images.check_processor(self.parts, self.template.processor)
        read, frame = chat.split()
        pieces: list[_Piece] = []
        remaining = iter(chat.images)
        for piece in chat.pieces(0, len(read)):
            if chat.images and isinstance(piece, Text) and piece.span == Span.TEMPLATE:
                pieces += self._with_images(piece, remaining)
            else:
                pieces.append(piece)
        if next(remaining, None) is not None:
            raise UnsupportedError("The chat template left out an image of the context.")
        tokens = self.encode(pieces, at_start=True)
        if role_of(messages[-1]) == Role.TOOL:  # a user's header may begin as the assistant's does
            header = _leading(tokens.roles.flip(0) == Role.ASSISTANT)
            tokens.roles[len(tokens) - header :] = Role.TOOL
        if tokens.embeddings or tokens.images:  # which a compressed context must not keep alive
            return Prompt(tokens, frame=frame)
        transcript = Transcript(deepcopy(messages), deepcopy(tools), read, now)
        return Prompt(tokens, frame=frame, transcript=transcript)

    def _content(self, message: Message, name: str) -> Any:
        """As segments. What a tool has returned as data stays so, for the template to print."""
        content = message["content"]
        parts = content if isinstance(content, list | tuple) else [content]
        if content is None:
            return None
        if role_of(message) == Role.TOOL and not isinstance(content, str):
            are_segments = (isinstance(x, Tensor) or images.is_image(x) for x in parts)
            if not any(are_segments) and all(_segment_of(x) is x for x in parts):
                return ToolData(content) if parts is content else content
        return self.segments([_segment_of(part) for part in parts], name)

    def _from_segments(self, context: Any, name: str) -> Prompt:
        segments = self.segments(context, name)
        pictures = [segment for segment in segments if images.is_image(segment)]
        if pictures:
            images.check_processor(self.parts, self.template.processor)
        groups: list[Any] = []  # each image, and each run of other segments
        for is_image, run in groupby(segments, images.is_image):
            members = list(run)
            groups += members if is_image else [members]
        if not groups or images.is_image(groups[-1]):
            groups.append([])  # where the question will go

        pieces: list[_Piece] = []
        remaining = ((x, Role.USER) for x in pictures)
        around = self.template.around_context([images.is_image(group) for group in groups])
        # Start tokens are not spelled, as a text may be tokenised otherwise after a special token.
        start = Tokens.of([] if self.template.exists else self.template.start_ids, Span.TEMPLATE)
        for item in around if self.template.exists else around[1:]:
            if isinstance(item, int):
                pieces += self._pieces(groups[item], Span.TEXT)
            else:
                text = Text(item, Span.TEMPLATE)
                pieces += self._with_images(text, remaining) if pictures else [text]
        if next(remaining, None) is not None:
            raise UnsupportedError("The chat template left out an image of the context.")
        prompt = self._prompt(pieces)
        tokens = (start + prompt.tokens).said_by(Role.USER)
        tokens.roles[: _leading(tokens.spans == Span.TEMPLATE)] = Role.SYSTEM
        return replace(prompt, tokens=tokens)

    def following(
        self, prompt: Prompt, templated: bool | None, thinking: bool | None
    ) -> "PromptBuilder":
        """The builder for questions on a context: as that was built, unless the caller says."""
        if templated not in (None, prompt.templated):
            raise ValueError(
                f"This context was compressed with use_chat_template={prompt.templated}."
            )
        template = as_built = self.template_of(prompt)
        self._check_same_template(prompt, as_built)
        variables = self.template.variables if as_built.exists else None
        for name, own, asked, option in (
            ("enable_thinking", prompt.thinking, thinking, "enable_thinking"),
            ("variables", prompt.variables, variables, "chat_template_kwargs"),
        ):
            if asked is not None and asked != own:
                template = replace(template, **{name: asked})  # type: ignore[arg-type]
                if template.opening != as_built.opening or prompt.frame is not None:
                    raise ValueError(
                        f"This context was compressed with {option}={own}, which the chat "
                        "template may write before the context. Compress it again."
                    )
        return replace(self, template=template)

    def template_of(self, prompt: Prompt) -> ChatTemplate:
        """With the settings that the prompt was built with."""
        return replace(
            self.template,
            wanted=prompt.templated,
            enable_thinking=prompt.thinking,
            variables=prompt.variables,
        )

    def _check_same_template(self, prompt: Prompt, template: ChatTemplate) -> None:
        for name in ("opening", "between_turns"):
            if (saved := getattr(prompt, name)) is not None and saved != getattr(template, name):
                raise ValueError(
                    f"This context was compressed under another chat template, which wrote "
                    f"{saved!r} where this one writes {getattr(template, name)!r}. Compress it "
                    "again, or put that template back."
                )
        if prompt.opening is None and not template.prints_date:
            pieces = [Text(template.opening.rstrip(" "), Span.TEMPLATE)]
            # The last token may have merged with the context's first word.
            ids = self.encoder.encode(pieces, True, self.escape).ids[:-1][: len(prompt.tokens)]
            if not torch.equal(ids, prompt.tokens.ids[: len(ids)].cpu()):
                raise ValueError(
                    "This context does not begin as the chat template does, so it was compressed "
                    "under another. Compress it again, or put that template back."
                )

    def question(
        self, question: Any, answer_prefix: str, after: Prompt, name: str, continuation: str = ""
    ) -> Tokens:
        """The rest of the user's turn, the assistant's header and the answer's first words.

        If any of the answer is given, reasoning that the template has opened is closed before it.
        """
        segments = self.segments(question, name)
        if any(map(images.is_image, segments)):
            raise UnsupportedError(f"{name} holds an image. Put images in the context.")
        if after.frame is None:
            opening, closing = after.pending, self.template.before_reply()
            if self.template.exists:
                trims_start, trims_end = self.template.trimming
                goes_on = _ends_in_users_text(after)
                segments = trimmed(segments, trims_start and not goes_on, trims_end)
                if trims_end and goes_on and all(isinstance(x, str) and not x for x in segments):
                    opening = opening.rstrip()
        else:
            opening, segments, closing = after.frame.around(segments, name)
        if not segments:
            opening, closing = "", opening + closing
        follows_result = not segments and after.tokens.roles[-1:].tolist() == [Role.TOOL]
        pieces = [
            Text(opening, Span.TEMPLATE, Role.USER),
            *self._pieces(segments, Span.QUESTION),
            *self._between(closing, Role.TOOL if follows_result else Role.USER, Role.ASSISTANT),
            *self.answer_start(closing, answer_prefix, continuation),
        ]
        return self.encode(pieces, at_start=False)

    def answer_start(self, header: str, answer_prefix: str, continuation: str = "") -> list[Text]:
        """What follows the assistant's `header`, which may have opened the reasoning."""
        reasoning, given = self.template.reasoning, answer_prefix + continuation
        closes = given and self.template.exists and not reasoning.is_written_in(given)
        pieces = [
            Text(reasoning.closing_after(header) if closes else "", Span.TEMPLATE, Role.ASSISTANT),
            Text(answer_prefix, Span.ANSWER, Role.ASSISTANT),
            Text(continuation, Span.TEXT, Role.ASSISTANT),
        ]
        return [x for x in pieces if x.text]

    def _between(self, text: str, first: Role, second: Role) -> list[Text]:
        """The template's text from the words of one message to those of the next."""
        end = self._message_ends.length_in(text, first)
        return [Text(text[:end], Span.TEMPLATE, first), Text(text[end:], Span.TEMPLATE, second)]

    def next_turn(self, after: Prompt) -> Prompt:
        """What ends an answer in a conversation on that prompt. A question opens the next turn."""
        end, header = self._between(self.template.after_answer(), Role.ASSISTANT, Role.USER)
        tokens = self.encode([end], at_start=False)
        if after.frame is None:
            return Prompt(tokens, pending=header.text)
        return Prompt(tokens, frame=after.frame.opening_a_turn(header.text))

    def segments(self, given: Any, name: str) -> list[Any]:
        """Check the segments, and give embeddings the model's dtype."""
        segments = list(given) if isinstance(given, list | tuple) else [given]
        for index, segment in enumerate(segments):
            label = f"Segment {index} of {name[0].lower()}{name[1:]}"
            if isinstance(segment, Tensor):
                width, dtype = embedding_format(self.parts)
                if segment.ndim == 3 and len(segment) == 1:
                    segment = segment[0]
                if segment.ndim != 2 or not segment.is_floating_point():
                    raise ValueError(
                        f"{label} must be floating-point embeddings [tokens, {width}]; "
                        f"got {segment.dtype} of shape {list(segment.shape)}."
                    )
                segments[index] = segment.detach().to(self.parts.input_device, dtype)
                check_embeddings(segments[index], width, label)
            elif isinstance(segment, str):
                check_text(segment, label)
            elif not images.is_image(segment):
                raise TypeError(
                    f"{label} must be text, a tensor of embeddings or a PIL image; "
                    f"got {type(segment).__name__}."
                )
        return segments

    def _pieces(self, segments: Iterable[str | Tensor], span: Span) -> list[_Piece]:
        return [
            Text(x, span, Role.USER) if isinstance(x, str) else Tokens.of_embeddings(x, Role.USER)
            for x in segments
        ]

    def _with_images(self, text: Text, pictures: Iterator[tuple[Any, Role]]) -> Iterator[_Piece]:
        processor = self.template.processor
        for index, between in enumerate(text.text.split(processor.image_token)):
            if index:
                picture, role = next(pictures)
                yield images.tokens_of(self.parts, processor, picture).said_by(role)
            yield text._replace(text=between)

    def _prompt(self, pieces: list[_Piece]) -> Prompt:
        pieces = [piece for piece in pieces if isinstance(piece, Tokens) or piece.text]
        pending = ""
        if pieces and isinstance(last := pieces[-1], Text) and last.span == Span.TEMPLATE:
            text = last.text.rstrip(" ")
            pieces[-1], pending = last._replace(text=text), last.text[len(text) :]
        return Prompt(self.encode(pieces, at_start=True), pending)

    def encode(self, pieces: Sequence[_Piece], at_start: bool) -> Tokens:
        tokens = Tokens.of([], Span.TEXT)
        run: list[Any]
        for is_text, group in groupby(pieces, lambda piece: isinstance(piece, Text)):
            run = list(group)
            if is_text:
                run = [self.encoder.encode(run, at_start and not len(tokens), self.escape)]
            tokens = sum(run, tokens)
        return tokens

    def _start_token(self) -> Tokens:
        tokenizer = self.encoder.tokenizer
        known = [x for x in (tokenizer.bos_token_id, tokenizer.eos_token_id) if x is not None]
        if not known:
            raise ValueError("The context is empty, and the tokenizer has no token to start with.")
        return Tokens.of(known[:1], Span.TEMPLATE, Role.SYSTEM)


def _leading(flags: Tensor) -> int:
    """How many are true before the first that is false."""
    return int(flags.cumprod(0).sum())


def _ends_in_users_text(prompt: Prompt) -> bool:
    return bool((prompt.tokens.spans[-1:] != Span.TEMPLATE).any())


def _segment_of(part: Any) -> Any:
    """From a part of a message as transformers writes it, such as `{"type": "text", ...}`."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    return part[kind] if kind in ("text", "image") and _is_given(kind, part.get(kind)) else part


def _is_given(kind: str, value: Any) -> bool:
    """An image's address is not: kvcomp fetches nothing, and it must not be taken for text."""
    return images.is_image(value) if kind == "image" else value is not None


def check_text(text: Any, name: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be text; got {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has half of a surrogate pair at character {error.start}, which is not text."
        ) from None


def _truncated(prompt: Prompt, length: int) -> Prompt:
    tokens = prompt.tokens
    if len(tokens) <= length:
        return prompt
    if torch.any(tokens.spans[length:] == Span.IMAGE):
        raise ValueError(
            f"max_context_length={length} would cut an image out of a context of {len(tokens)} "
            "tokens. Raise it, or pass smaller images."
        )
    kept, frame = replace(tokens.cut(0, length), images=tokens.images), prompt.frame
    if frame is not None:
        if torch.any(tokens.spans[length:] == Span.TEMPLATE):
            raise ValueError(
                f"max_context_length={length} can only shorten the last message, if that is the "
                f"user's, and these messages have {len(tokens)} tokens. Leave some of them out."
            )
        frame = replace(frame, before="", unasked=frame.after)
    cut_off = len(tokens) - length
    return replace(prompt, tokens=kept, pending="", truncated=cut_off, frame=frame, transcript=None)
