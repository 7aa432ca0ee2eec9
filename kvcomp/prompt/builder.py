"""Turning a context or a question, given as segments, into tokens inside the chat template."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.limits import check_embeddings
from kvcomp.model.parts import ModelParts, embedding_format
from kvcomp.model.peft_adapters import virtual_tokens
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt import images
from kvcomp.prompt.chat import QuestionFrame, RenderedChat, ToolData, trimmed
from kvcomp.prompt.encoder import TextEncoder
from kvcomp.prompt.messages import Message, checked_messages, is_messages, with_system_prompt

_Piece = tuple[str, Span] | Tokens

_SPEAKERS = ("user", "system", "developer", "assistant")  # any other role is a tool's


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
            said = {"role": "user", "content": self._segments(context, name)}
            prompt = self._from_messages(
                with_system_prompt([said], system_prompt, name), tools, name
            )
            if system_prompt is None and not tools:
                prompt = self._as_plain_text(prompt)
        else:
            prompt = self._from_segments(context, name)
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
        return replace(prompt, tokens=Tokens.of_embeddings(self._virtual_tokens) + prompt.tokens)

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
            return Prompt(prompt.tokens, pending=end)
        return prompt

    @cached_property
    def _virtual_tokens(self) -> Tensor | None:
        """Of a prompt-tuned model, which reads them before even the chat template's opening."""
        return virtual_tokens(self.parts)

    def _from_messages(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], name: str
    ) -> Prompt:
        messages = [
            x | {"content": self._content(x, f"Message {number} of {name[0].lower()}{name[1:]}")}
            for number, x in enumerate(messages)
        ]
        chat = RenderedChat(messages, tools, self.template, self.encoder, self.escape, name)
        if chat.images:
            images.check_processor(self.parts, self.template.processor)
        pieces: list[_Piece] = []
        remaining = iter(chat.images)
        for piece in chat.pieces():
            if isinstance(piece, Tensor):
                pieces.append(Tokens.of_embeddings(piece))
            elif chat.images and piece[1] == Span.TEMPLATE:
                pieces += self._with_images(piece[0], remaining)
            else:
                pieces.append(piece)
        if next(remaining, None) is not None:
            raise UnsupportedError("The chat template left out an image of the context.")
        return Prompt(self._encode(pieces, at_start=True), frame=chat.frame)

    def _content(self, message: Message, name: str) -> Any:
        """As segments. What a tool has returned as data stays so, for the template to print."""
        content = message["content"]
        parts = content if isinstance(content, list | tuple) else [content]
        if content is None:
            return None
        if message["role"] not in _SPEAKERS and not isinstance(content, str):
            are_segments = (isinstance(x, Tensor) or images.is_image(x) for x in parts)
            if not any(are_segments) and all(_segment_of(x) is x for x in parts):
                return ToolData(content) if parts is content else content
        return self._segments([_segment_of(part) for part in parts], name)

    def _from_segments(self, context: Any, name: str) -> Prompt:
        segments = self._segments(context, name)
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
        remaining = iter(pictures)
        around = self.template.around_context([images.is_image(group) for group in groups])
        # Start tokens are not spelled, as a text may be tokenised otherwise after a special token.
        start = Tokens.of([] if self.template.exists else self.template.start_ids, Span.TEMPLATE)
        for item in around if self.template.exists else around[1:]:
            if isinstance(item, int):
                pieces += self._pieces(groups[item], Span.TEXT)
            else:
                pieces += (
                    self._with_images(item, remaining) if pictures else [(item, Span.TEMPLATE)]
                )
        if next(remaining, None) is not None:
            raise UnsupportedError("The chat template left out an image of the context.")
        prompt = self._prompt(pieces, at_start=True)
        return replace(prompt, tokens=start + prompt.tokens)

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
            pieces = [(template.opening.rstrip(" "), Span.TEMPLATE)]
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
        segments = self._segments(question, name)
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
        if (given := answer_prefix + continuation) and self.template.exists:
            end = self.template.reasoning.closing_after(closing if segments else opening + closing)
            if not self.template.reasoning.is_written_in(given):
                closing += end
        pieces = [
            (opening, Span.TEMPLATE),
            *self._pieces(segments, Span.QUESTION),
            (closing, Span.TEMPLATE),
            (answer_prefix, Span.ANSWER),
        ]
        if continuation:
            pieces.append((continuation, Span.TEXT))
        return self._encode(pieces, at_start=False)

    def next_turn(self, after: Prompt) -> Prompt:
        """What ends an answer, and opens the next question of a conversation on that prompt."""
        text = self.template.after_answer()
        if after.frame is None:
            return self._prompt([(text, Span.TEMPLATE)], at_start=False)
        # A last line break may form one token with those that a question begins with.
        end = self.encoder.offsets(text)[-1][1] if text[-1:].isspace() else len(text)
        tokens = self._encode([(text[:end], Span.TEMPLATE)], at_start=False)
        return Prompt(tokens, frame=after.frame.opening_a_turn(text[end:]))

    def _segments(self, given: Any, name: str) -> list[Any]:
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
        return [(x, span) if isinstance(x, str) else Tokens.of_embeddings(x) for x in segments]

    def _with_images(self, text: str, pictures: Iterator[Any]) -> Iterator[_Piece]:
        processor = self.template.processor
        for index, between in enumerate(text.split(processor.image_token)):
            if index:
                yield images.tokens_of(self.parts, processor, next(pictures))
            yield between, Span.TEMPLATE

    def _prompt(self, pieces: list[_Piece], at_start: bool) -> Prompt:
        pieces = [piece for piece in pieces if isinstance(piece, Tokens) or piece[0]]
        pending = ""
        if pieces and not isinstance(last := pieces[-1], Tokens) and last[1] == Span.TEMPLATE:
            text = last[0].rstrip(" ")
            pieces[-1], pending = (text, Span.TEMPLATE), last[0][len(text) :]
        return Prompt(self._encode(pieces, at_start), pending)

    def _encode(self, pieces: Sequence[_Piece], at_start: bool) -> Tokens:
        tokens = Tokens.of([], Span.TEXT)
        run: list[Any]
        for is_text, group in groupby(pieces, lambda piece: isinstance(piece, tuple)):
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
        return Tokens.of(known[:1], Span.TEMPLATE)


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
    return replace(prompt, tokens=kept, pending="", truncated=len(tokens) - length, frame=frame)
