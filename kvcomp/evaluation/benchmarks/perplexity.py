"""The perplexity of a user's text: after a compressed context, or streamed under a budget."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample, drawn
from kvcomp.evaluation.benchmarks.built_in import BuiltIn, Draw
from kvcomp.evaluation.benchmarks.lengths import Meter
from kvcomp.evaluation.data.fields import Columns, Reader
from kvcomp.evaluation.data.user_data import UserData
from kvcomp.evaluation.data.values import as_text, as_trimmed_text
from kvcomp.evaluation.option_checks import check_positive

log = logging.getLogger(__name__)

_READERS: dict[str, Reader] = {"text": as_text, "id": as_trimmed_text}
_CONTEXT_TOKENS, _CONTINUATION_TOKENS = 2048, 256
_EMPTY = Sample("", "perplexity", "", "", (), max_new_tokens=0, use_chat_template=False)

_USUAL_CHARACTERS = 5  # of a token: the first guess at how much text to tokenise
_MARGIN = 16  # tokens, for those at the edge of a slice may differ from the whole text's


@dataclass(kw_only=True)
class Perplexity(UserData, BuiltIn):
    name = "perplexity"

    columns: Mapping[str, Any] | None = None  # our name -> the table's
    context_tokens: int | None = None  # 2048, or when streamed the model's limit
    continuation_tokens: int | None = None  # 256
    streamed_chunk_size: int | None = None  # if set, each window is read and scored in such chunks
    join_texts: bool = False  # all rows or documents are one text, with blank lines between them

    def check(self) -> None:
        for name in ("context_tokens", "continuation_tokens", "streamed_chunk_size"):
            check_positive(f"benchmark.{name}", getattr(self, name), optional=True)
        if not isinstance(self.join_texts, bool):
            raise ValueError(
                f"benchmark.join_texts must be true or false; got {self.join_texts!r}."
            )
        if self.streamed_chunk_size and self.continuation_tokens:
            raise ValueError(
                "A streamed text is scored as it is read, and has no continuation. Give "
                "benchmark.streamed_chunk_size or benchmark.continuation_tokens, not both."
            )
        if self.streamed_chunk_size and self.context_tokens:
            self._check_chunk_fits(self.context_tokens)
        if not self._texts:
            raise ValueError(f"{self._source} has no text.")

    def _samples(self, draw: Draw) -> list[Sample]:
        """`limit` counts windows."""
        meter = draw.meter
        lengths = self._lengths(meter, draw.max_length)
        samples, left_out = [], []
        for name, text in self._texts.items():
            if own := list(self._windows(_Windows(text, meter), *lengths)):
                samples += [replace(x, id=f"{name}-{number}") for number, x in enumerate(own, 1)]
            else:
                left_out.append(name)
        if not samples:
            raise ValueError(
                f"{self._source} has no text that is long enough to predict a token in."
            )
        if left_out:
            log.warning(
                f"{len(left_out)} of {len(self._texts)} texts of {self._source} are too short to "
                f"predict a token in, and are left out. The first is {left_out[0]}."
            )
        chosen = drawn(samples, draw.limit, draw.seed)
        self._check_lengths(chosen, meter, lengths[0])
        return chosen

    def _lengths(self, meter: Meter, max_length: int | None) -> tuple[int | None, int]:
        """The tokens of a context, or None for a whole text, and those of a continuation."""
        room = None if max_length is None else max_length - meter.reserved(_EMPTY)
        context, continuation = self.context_tokens, self.continuation_tokens or 0
        if self.streamed_chunk_size:
            context = context or room
        elif room is None:
            return context or _CONTEXT_TOKENS, continuation or _CONTINUATION_TOKENS
        else:
            left = room // 2 if context is None else room - context
            continuation = continuation or max(min(_CONTINUATION_TOKENS, left), 1)
            context = context or max(min(_CONTEXT_TOKENS, room - continuation), 1)
        if room is not None and context is not None:
            if context + continuation > room:
                raise ValueError(
                    f"A window has {context + continuation} tokens, but the model's limit of "
                    f"{max_length} leaves room for {room}. Lower benchmark.context_tokens"
                    f"{' or benchmark.continuation_tokens' * bool(continuation)}."
                )
            self._check_chunk_fits(context)
        return context, continuation

    def _check_chunk_fits(self, length: int) -> None:
        if self.streamed_chunk_size and self.streamed_chunk_size >= length:
            raise ValueError(
                f"benchmark.streamed_chunk_size is {self.streamed_chunk_size}, so a window of "
                f"{length} tokens would be scored before any press runs. Lower it."
            )

    def _windows(self, windows: "_Windows", length: int | None, continued: int) -> Iterator[Sample]:
        if self.streamed_chunk_size is None:
            for context, continuation in windows.continued(length or _CONTEXT_TOKENS, continued):
                if _has_two_tokens(context, windows.meter):  # one is held back from the press
                    yield replace(_EMPTY, context=context, continuation=continuation)
        elif _has_two_tokens(windows.text, windows.meter):
            for text in [windows.text] if length is None else windows.streamed(length):
                yield replace(_EMPTY, context=text, streamed_chunk_size=self.streamed_chunk_size)

    def _check_lengths(self, samples: list[Sample], meter: Meter, length: int | None) -> None:
        """Corpora such as WikiText have a row for each line, which leaves a press little to do."""
        least = self.streamed_chunk_size or (length or 0) // 2
        counts = [meter.count(sample.context) for sample in samples]
        short = [count for count in counts if count <= least]
        joining = " benchmark.join_texts=true reads the texts as one." * (len(self._texts) > 1)
        if self.streamed_chunk_size and sum(short) > sum(counts) / 2:
            raise ValueError(
                f"{len(short)} of {len(counts)} texts of {self._source} have at most {least} "
                "tokens, so most tokens would be scored before any press runs. Lower "
                f"benchmark.streamed_chunk_size.{joining}"
            )
        if len(short) > len(counts) / 2:
            log.info(
                f"{len(short)} of {len(counts)} contexts have at most {least} tokens, as the texts "
                f"of {self._source} are short.{joining}"
            )

    @cached_property
    def _texts(self) -> dict[str, str]:
        """By their ids if all differ, and otherwise by their rows' numbers."""
        columns = Columns(_READERS, self.columns)
        rows = list(self._read(columns, any_suffix=True))
        if not rows:
            return {}
        columns.check_present(
            list(dict.fromkeys(x for row in rows for x in row.fields)), self._source
        )
        for row in rows:
            if row.fields and not columns.has_main(row):
                raise row.error(f"it needs {columns.wanted}, and has: {', '.join(row.fields)}")
        values = [columns.values(row) for row in rows]
        names = [own.get("id", "") for own in values]
        if len(set(names) - {""}) < len(names):
            names = [str(number) for number in range(1, len(names) + 1)]
        texts = {
            name: own["text"] for name, own in zip(names, values, strict=True) if "text" in own
        }
        return {"all": "\n\n".join(texts.values())} if self.join_texts and texts else texts


def _has_two_tokens(text: str, meter: Meter) -> bool:
    return meter.count(text[:1000]) > 1


@dataclass(frozen=True)
class _Windows:
    """Cuts a text into windows of so many tokens, without cutting a character.

    It is tokenised a window at a time, so it may be of any length.
    """

    text: str
    meter: Meter

    def streamed(self, length: int) -> Iterator[str]:
        """Pieces of up to `length` tokens, which join to give the text."""
        start = 0
        while start < len(self.text):
            end = self._forward(start, length)
            if end < len(self.text) and self._forward(end, 1) == len(self.text):
                # A last token would have nothing to be predicted from.
                end = self._backward(end, 1, start) if length > 2 else end
            end = max(end, self._forward(start, 1))
            yield self.text[start:end]
            start = end

    def continued(self, context_tokens: int, continuation_tokens: int) -> Iterator[tuple[str, str]]:
        """Contexts and their continuations, one pair after another.

        The last pair ends where the text does, and its context reaches back to be of full length.
        """
        start, size = 0, len(self.text)
        while start < size:
            middle = self._forward(start, context_tokens)
            end = self._forward(middle, continuation_tokens)
            if end == size:
                yield self._last_pair(start, context_tokens, continuation_tokens)
                return
            yield self.text[start:middle], self.text[middle:end]
            start = end

    def _last_pair(self, start: int, context: int, continuation: int) -> tuple[str, str]:
        if not start:  # a text that is shorter than a window is divided in the same proportion
            share = self.meter.count(self.text) * continuation // (context + continuation)
            continuation = min(continuation, max(share, 1))
        middle = self._backward(len(self.text), continuation, start)
        return self.text[self._backward(middle, context, 0) : middle], self.text[middle:]

    def _forward(self, start: int, count: int) -> int:
        """The character at which `count` tokens from `start` end."""
        width = (count + _MARGIN) * _USUAL_CHARACTERS
        while True:
            cuts = _Cuts.of(self.text[start : start + width], self.meter)
            if cuts.tokens[-1] >= count + _MARGIN or start + width >= len(self.text):
                return start + cuts.after_first(count)
            width *= 2

    def _backward(self, end: int, count: int, earliest: int) -> int:
        """The character at which the `count` tokens before `end` start."""
        width = (count + _MARGIN) * _USUAL_CHARACTERS
        while True:
            start = max(end - width, earliest)
            cuts = _Cuts.of(self.text[start:end], self.meter)
            if cuts.tokens[-1] >= count + _MARGIN or start == earliest:
                return start + cuts.before_last(count)
            width *= 2


@dataclass(frozen=True)
class _Cuts:
    """The places where a text can be cut: between two tokens that share no character."""

    tokens: list[int]  # before each place. The first place is the start, and the last the end
    characters: list[int]

    @classmethod
    def of(cls, text: str, meter: Meter) -> "_Cuts":
        spans = meter.spans(text)
        tokens, characters = [0], [0]
        for count in range(1, len(spans)):
            end = spans[count - 1][1]
            if characters[-1] < end <= spans[count][0] and end < len(text):
                tokens.append(count)
                characters.append(end)
        return cls([*tokens, len(spans)], [*characters, len(text)])

    def after_first(self, count: int) -> int:
        """Where at most `count` tokens end, but no earlier than the first character."""
        return self.characters[max(bisect_right(self.tokens, count) - 1, 1)]

    def before_last(self, count: int) -> int:
        """Where at most the last `count` tokens start, but no later than the last character."""
        place = bisect_left(self.tokens, self.tokens[-1] - count)
        return self.characters[min(place, len(self.tokens) - 2)]
