"""The template's text around a question that follows chat messages."""

from dataclasses import dataclass, replace
from typing import Any

from kvcomp.errors import UnsupportedError


@dataclass(frozen=True)
class QuestionFrame:
    """It is worked out once, with the context, as it may depend on any of the messages."""

    before: str | None  # None if the template would rewrite the context, were a question to follow
    after: str  # up to where the answer starts
    unasked: str  # all that follows the context where there is no question
    trims_start: bool  # whether the template drops the white space that a question starts with
    trims_end: bool

    def around(self, segments: list[Any], name: str) -> tuple[str, list[Any], str]:
        """What precedes the question, the question as the template would show it, and the rest."""
        segments = trimmed(segments, self.trims_start, self.trims_end)
        if all(isinstance(segment, str) and not segment for segment in segments):
            return self.unasked, [], ""
        if self.before is None:
            raise UnsupportedError(
                f"{name} cannot follow the tool's result: the chat template would refuse it, or "
                "rewrite earlier messages. Leave it empty, or end the context with a user message."
            )
        return self.before, segments, self.after

    def opening_a_turn(self, before: str) -> "QuestionFrame":
        """For a question that is a whole message, after an answer in a conversation."""
        return replace(self, before=before, unasked=before + self.after, trims_start=self.trims_end)


def trimmed(segments: list[Any], start: bool, end: bool) -> list[Any]:
    segments = list(segments)
    if start and segments and isinstance(segments[0], str):
        segments[0] = segments[0].lstrip()
    if end and segments and isinstance(segments[-1], str):
        segments[-1] = segments[-1].rstrip()
    return segments
