"""How many positions a sample takes in a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvcomp.evaluation.benchmark import PROMPT_DATE, Sample
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.tokenizer import in_standard_form

_SEAMS = 4  # pieces are counted apart, and may take a token more each once joined


@dataclass(frozen=True)
class Meter:
    tokenizer: Any

    def count(self, text: str) -> int:
        return len(self._encode(text)["input_ids"])

    def starts(self, text: str) -> list[int]:
        """The character at which each token starts."""
        encoded = self._encode(text, return_offsets_mapping=True)
        return [start for start, _ in encoded["offset_mapping"]]

    def asked(self, sample: Sample) -> int:
        """The tokens of text that follow the context."""
        turns = [text for turn in sample.history for text in turn]
        return sum(map(self.count, [*turns, sample.question, sample.answer_prefix]))

    def reserved(self, sample: Sample) -> int:
        """The tokens of the template and of the answer."""
        first, later = self._templates[sample.use_chat_template]
        return first + later * len(sample.history) + sample.max_new_tokens

    def total(self, sample: Sample) -> int:
        return self.count(sample.context) + self.asked(sample) + self.reserved(sample)

    def largest(self, build: Callable[[int], Sample], length: int) -> Sample:
        """`build(size)` at the largest size that fits in `length` positions."""
        best = build(0)
        least = self.total(best)
        if least > length:
            raise ValueError(
                f"The task {best.task} needs at least {least} tokens for its prompt and its "
                f"answer, but its length is {length}. Raise benchmark.lengths."
            )
        low, high, size = 0, None, 16  # `low` fits and `high` does not
        while high is None or high - low > 1:
            total = self.total(sample := build(size))
            if total <= length:
                low, best = size, sample
            else:
                high = size
            # Tokens grow in step with the size, so aiming takes fewer tries than halving.
            aim = size * (length - least) // max(total - least, 1)
            size = max(low + 1, min(aim, 64 * size if high is None else high - 1))
        return best

    def _encode(self, text: str, **options: Any) -> Any:
        return in_standard_form(self.tokenizer)(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False, **options
        )

    @cached_property
    def _templates(self) -> dict[bool, tuple[int, int]]:
        """With and without the chat template: its tokens in the first turn and in a later one."""
        sizes = {}
        for wanted in (True, False):
            # Some templates grow when thinking is on, and some when it is off.
            modes = [
                ChatTemplate(self.tokenizer, None, thinks, wanted, now=PROMPT_DATE)
                for thinks in (False, True)
            ]
            opening = max(self._template(*x.around_context([False])) for x in modes)
            closing = max(self._template(x.before_answer()) for x in modes)
            between = max(self._template(x.after_answer()) for x in modes)
            sizes[wanted] = (opening + closing + _SEAMS, between + closing + _SEAMS)
        return sizes

    def _template(self, *pieces: str | int) -> int:
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        return len(in_standard_form(self.tokenizer).encode(text, add_special_tokens=False))


def check_lengths(lengths: list[int], max_length: int | None) -> None:
    if max_length is not None and max(lengths) > max_length:
        raise ValueError(
            f"benchmark.lengths asks for {max(lengths)} tokens, but the model's limit is "
            f"{max_length}. Choose lengths up to that."
        )
