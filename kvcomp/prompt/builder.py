"""Turning a context or a question, given as segments, into tokens inside the chat template."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.limits import check_embeddings
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt import images
from kvcomp.prompt.encoder import TextEncoder

_Piece = tuple[str, Span] | Tokens


@dataclass(frozen=True, eq=False)
class Prompt:
    """Tokens that stop inside a user's turn."""

    tokens: Tokens
    pending: str = ""  # spaces that the template ended in: they join the next word's token
    truncated: int = 0
    templated: bool = True  # how it was built, which its questions follow
    thinking: bool = False
    # The template's texts of these names. Older files have neither; only a conversation has both.
    opening: str | None = None
    between_turns: str | None = None


@dataclass(frozen=True)
class PromptBuilder:
    parts: ModelParts
    template: ChatTemplate
    encoder: TextEncoder
    escape: bool

    def context(self, context: Any, max_length: int | None, name: str) -> Prompt:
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
        for item in self.template.around_context([images.is_image(group) for group in groups]):
            if isinstance(item, int):
                pieces += self._pieces(groups[item], Span.TEXT)
            else:
                pieces += (
                    self._with_images(item, remaining) if pictures else [(item, Span.TEMPLATE)]
                )
        if next(remaining, None) is not None:
            raise UnsupportedError("The chat template left out an image of the context.")
        prompt = self._prompt(pieces, at_start=True)
        if not len(prompt.tokens):
            prompt = replace(prompt, tokens=self._start_token())
        prompt = replace(
            prompt,
            templated=self.template.wanted,
            thinking=self.template.enable_thinking,
            opening=self.template.opening,
        )
        return prompt if max_length is None else _truncated(prompt, max_length)

    def following(
        self, prompt: Prompt, templated: bool | None, thinking: bool | None
    ) -> "PromptBuilder":
        """The builder for questions on a context: as that was built, unless the caller says."""
        if templated not in (None, prompt.templated):
            raise ValueError(
                f"This context was compressed with use_chat_template={prompt.templated}."
            )
        template = replace(self.template, wanted=prompt.templated, enable_thinking=prompt.thinking)
        self._check_same_template(prompt, template)
        if thinking is not None and thinking != prompt.thinking:
            as_built, template = template, replace(template, enable_thinking=thinking)
            if template.opening != as_built.opening:
                raise ValueError(
                    f"This context was compressed with enable_thinking={prompt.thinking}, which "
                    "the chat template writes before the context. Compress it again."
                )
        return replace(self, template=template)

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
                warnings.warn(
                    "This context does not begin as the chat template does, so it seems to have "
                    "been compressed under another. Compress it again.",
                    stacklevel=1,
                )

    def question(self, question: Any, answer_prefix: str, pending: str, name: str) -> Tokens:
        """The rest of the user's turn, the assistant's header and the answer's first words."""
        segments = self._segments(question, name)
        if any(map(images.is_image, segments)):
            raise UnsupportedError(f"{name} holds an image. Put images in the context.")
        pieces = [
            (pending, Span.TEMPLATE),
            *self._pieces(segments, Span.QUESTION),
            (self.template.before_answer(), Span.TEMPLATE),
            (answer_prefix, Span.ANSWER),
        ]
        return self._encode(pieces, at_start=False)

    def next_turn(self) -> Prompt:
        return self._prompt([(self.template.after_answer(), Span.TEMPLATE)], at_start=False)

    def _segments(self, given: Any, name: str) -> list[Any]:
        """Check the segments, and give embeddings the model's dtype."""
        segments = list(given) if isinstance(given, list | tuple) else [given]
        weight = self.parts.root.get_input_embeddings().weight
        for index, segment in enumerate(segments):
            label = f"Segment {index} of {name[0].lower()}{name[1:]}"
            if isinstance(segment, Tensor):
                if segment.ndim == 3 and len(segment) == 1:
                    segment = segment[0]
                if segment.ndim != 2 or not segment.is_floating_point():
                    raise ValueError(
                        f"{label} must be floating-point embeddings [tokens, {weight.shape[1]}]; "
                        f"got {segment.dtype} of shape {list(segment.shape)}."
                    )
                segments[index] = segment.detach().to(self.parts.input_device, weight.dtype)
                check_embeddings(segments[index], weight.shape[1], label)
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


def with_question(prompt: Prompt, question: Tokens) -> tuple[Prompt, Tokens]:
    """Move the user's part of a question into the context, for a press to see.

    At least one token stays behind, as the answer starts from its logits.
    """
    own = (question.spans == Span.QUESTION) | (question.spans == Span.EMBEDDING)
    count = min(int(own.nonzero().max()) + 1 if own.any() else 0, max(0, len(question) - 1))
    seen = question.cut(0, count)
    seen.spans[own[:count]] = Span.QUESTION
    return replace(prompt, tokens=prompt.tokens + seen, pending=""), question.cut(
        count, len(question)
    )


def check_question(question: Tokens, name: str) -> None:
    if not len(question):
        raise ValueError(f"{name} has no tokens, and no template adds any. Give a question.")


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
    kept = replace(tokens.cut(0, length), images=tokens.images)
    return replace(prompt, tokens=kept, pending="", truncated=len(tokens) - length)
