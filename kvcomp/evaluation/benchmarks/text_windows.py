"""Cutting a text into windows of so many tokens, without cutting a character."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from kvcomp.evaluation.benchmarks.length import Meter

_USUAL_CHARACTERS = 5  # of a token: the first guess at how much text to tokenise
_MARGIN = 16  # tokens, for those at the edge of a slice may differ from the whole text's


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


@dataclass(frozen=True)
class Windows:
    """A text is tokenised a window at a time, so it may be of any length."""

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
