"""How far a row's position ids will go, worked out before the model runs.

The model's limit is on position ids. They count the tokens seen, unless a press re-rotates the
keys that it keeps: the next token then follows the last of those. This forecast goes by the size
that such a press declares. Where it keeps more, as in the longest head under AdaKV, the call that
would pass the limit is refused instead, by `check_next_call`.
"""

from dataclasses import dataclass, replace

from kvcomp.engine.rows import Row
from kvcomp.model.config import position_limit
from kvcomp.model.limits import check_length
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press, Progress


@dataclass(frozen=True)
class PositionSpan:
    """Where a row stands after some calls, and the furthest that any of them has gone."""

    seen: int = 0  # tokens, evicted ones included
    next_id: int = 0  # the position id of the next token
    needed: int = 0  # the most positions that any call so far has taken

    @classmethod
    def of_row(cls, row: Row) -> "PositionSpan":
        """Entries that a press adds, as RestoreKV does, are not held against the user's input."""
        next_id = row.seen + min(row.press_rope_offset, 0)
        return cls(row.seen, next_id, next_id)

    def after_prompt(
        self, tokens: int, press: Press | None, chunk_size: int | None, scored: bool = False
    ) -> "PositionSpan":
        """Where a prompt is `scored`, a decoding press runs after each chunk but the first."""
        if not closes_gaps(press):
            return self._fed(tokens)
        assert press is not None
        span, size = self, chunk_size or max(tokens, 1)
        for start in range(0, tokens, size):
            decoding = scored and start > 0 and press.decodes
            span = span._fed(min(size, tokens - start))._pressed(press, decoding)
        return span

    def after_turn(self, tokens: int, press: Press | None, decoding: bool) -> "PositionSpan":
        """Under a press that closes gaps, a turn is fed in pieces that fit."""
        if press is None or press.position_ids_in_use(self.seen, decoding) is None:
            return self._fed(tokens)
        span = self._fed(tokens)._pressed(press, decoding)
        return replace(span, needed=max(self.needed, span.next_id))

    def after_answer(self, question: int, answer: int, press: Press | None) -> "PositionSpan":
        """The question is one call, and each token of the answer another."""
        span = self._fed(question)
        if press is None or not closes_gaps_while_decoding(press):
            return span._fed(answer)
        wait = _calls_until_due(press, Progress(1, question, question, span.seen), answer)
        if wait >= answer:
            return span._fed(answer)
        span, left = span._fed(wait)._pressed(press, decoding=True), answer - wait
        period = 1 + _calls_until_due(press, Progress(1, 1, 1, span.seen + 1), left)
        rounds, rest = divmod(left, period)
        if rounds:  # what a press keeps does not shrink, so the last rounds go furthest
            skipped = (rounds - 1) * period
            span = replace(span._fed(skipped)._pressed(press, True), needed=span.needed)
            span = span._fed(period)._pressed(press, decoding=True)
        return span._fed(rest)

    def _fed(self, tokens: int) -> "PositionSpan":
        next_id = self.next_id + tokens
        return PositionSpan(self.seen + tokens, next_id, max(self.needed, next_id))

    def _pressed(self, press: Press, decoding: bool) -> "PositionSpan":
        in_use = press.position_ids_in_use(self.seen, decoding)
        return self if in_use is None else replace(self, next_id=min(self.next_id, in_use))


def closes_gaps(press: Press | None) -> bool:
    """Whether it takes position ids back, in a prefill or while decoding."""
    in_prefill = press is not None and press.position_ids_in_use(1, decoding=False) is not None
    return in_prefill or closes_gaps_while_decoding(press)


def closes_gaps_while_decoding(press: Press | None) -> bool:
    return press is not None and press.position_ids_in_use(1, decoding=True) is not None


def _calls_until_due(press: Press, first: Progress, most: int) -> int:
    """How many calls of one token follow the `first`, until the press runs after one."""
    for more in range(most):
        new = 1 if more else first.new
        if press.due(Progress(first.calls + more, first.tokens + more, new, first.seen + more)):
            return more
    return most


def check_position_span(
    parts: ModelParts,
    name: str,
    context: PositionSpan,
    question: int,
    answer: int,
    press: Press | None,
) -> None:
    """Refuse a request that is sure to pass the model's limit. `press` acts while decoding."""
    limit = position_limit(parts.decoder.config)
    if limit is not None and context.seen + question + answer > limit:
        needed = context.after_answer(question, answer, press).needed
        check_length(parts, name, context.seen, question, answer, needed)


def room_for(parts: ModelParts, row: Row) -> int | None:
    """How many tokens the row's next call may feed; None if the model states no limit."""
    limit = position_limit(parts.decoder.config)
    return None if limit is None else limit - PositionSpan.of_row(row).next_id


def check_next_call(parts: ModelParts, row: Row, count: int) -> None:
    """For a row whose press closes gaps. For any other, `check_position_span` is enough."""
    if (room := room_for(parts, row)) is not None and count > room:
        next_id = PositionSpan.of_row(row).next_id
        raise ValueError(
            f"After {row.seen} tokens, what the press has kept takes {next_id} positions in its "
            f"longest head. {count} more tokens would make that {next_id + count}, but the model's "
            f"limit is {next_id + room}. Lower the budget, the chunk size or the interval."
        )
