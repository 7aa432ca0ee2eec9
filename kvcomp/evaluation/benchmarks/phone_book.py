"""A phone book of invented names and numbers, in which any line may be asked for.

No line says anything about another, so the score shows how much a press really keeps. An answer
is opened with the line up to its area code, as in "Mudi Gafeba: 412-". From the name alone,
SmolLM2-135M finds only a quarter of the numbers, even with the whole cache.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

from kvcomp.evaluation.benchmarks.base import Sample, evenly
from kvcomp.evaluation.benchmarks.built_in import Draw, Questions, Sampling
from kvcomp.evaluation.benchmarks.metrics import best
from kvcomp.evaluation.benchmarks.needle import Supply
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.option_checks import check_positive, listed, positive_list

_NUMBER = re.compile(r"[0-9]+(?:[-., ][0-9]+)*")  # a model may write its digits in groups
_SPARE_TOKENS = 5  # beyond one for each digit, so that a number which goes on is seen to


def _first_number(reply: str) -> str:
    found = _NUMBER.search(reply)
    return re.sub("[^0-9]", "", found[0]) if found else ""


def _is_the_number(reply: str, number: str) -> float:
    return float(_first_number(reply) == number)


_EXACT = best(_is_the_number, extract=lambda reply, *_: _first_number(reply))
_TASKS = {"phone_book": Task({"exact_match": _EXACT})}


@dataclass(kw_only=True)
class PhoneBook(Sampling, Questions):
    name = "phone_book"
    TASKS = _TASKS

    lengths: int | Sequence[int] = (512,)  # tokens: the whole prompt and its answer
    books: int = 8  # of each length
    questions: int = 8  # on each book
    digits: int = 7  # in a number, after its area code

    def check(self) -> None:
        self._check_sampling()
        positive_list("benchmark.lengths", self.lengths)
        for name in ("books", "questions", "digits"):
            check_positive(f"benchmark.{name}", getattr(self, name))

    def _samples(self, draw: Draw) -> list[Sample]:
        """A limit takes whole books first, since a book's questions share its compression."""
        lengths = list(dict.fromkeys(listed(self.lengths)))
        draw.check_lengths(lengths)
        grid = [
            (length, book, question)
            for length in lengths
            for book in range(self.books)
            for question in range(self.questions)
        ]
        points = sorted(evenly(grid, draw.limit, lambda point: point[0]))
        return [
            run
            for (length, book), asked in groupby(points, lambda point: point[:2])
            for sample in self._questions_on(draw, length, book)[: len(list(asked))]
            for run in self._repeated(sample)
        ]

    def _questions_on(self, draw: Draw, length: int, book: int) -> list[Sample]:
        seed = f"{draw.seed}/{length}-{book}"
        supply = Supply(partial(_entries, self.digits), seed)

        def ask(text: str, size: int, line: int) -> Sample:
            entry = supply.first(line + 1)[line]
            return Sample(
                id=f"{length}-{book}-{line}",
                task="phone_book",
                context=text,
                question=f"\n\nWhat is the phone number of {entry.person}?",
                answer_prefix=entry.opening,
                references=[entry.number],
                max_new_tokens=self.digits + _SPARE_TOKENS,
                details={"length": length, "line": line, "lines": size},
            )

        @cache
        def question_tokens(line: int) -> int:
            return draw.meter.asked(ask("", 0, line))

        def with_longest_question(size: int) -> Sample:
            lines = (entry.opening + entry.number for entry in supply.first(size))
            text = "\n".join(["Here is a phone book.\n", *lines])
            return ask(text, size, max(range(size), key=question_tokens, default=0))

        fullest = draw.meter.largest(with_longest_question, length)
        size = fullest.details["lines"]
        if size < self.questions:
            raise ValueError(
                f"A phone book of {length} tokens has only {size} lines, and benchmark.questions "
                f"is {self.questions}. Lower that, or raise benchmark.lengths."
            )
        order = random.Random(f"{seed}/questions").sample(range(size), size)
        return [ask(fullest.context, size, line) for line in order[: self.questions]]


class _Entry(NamedTuple):
    person: str
    area_code: int
    number: str

    @property
    def opening(self) -> str:
        return f"{self.person}: {self.area_code}-"


def _entries(digits: int, rng: random.Random) -> Iterator[_Entry]:
    """Endless names, of which none comes twice, each with a number."""
    seen: set[str] = set()
    while True:
        person = f"{invented_name(rng, 2)} {invented_name(rng, 3)}"
        if person not in seen:
            seen.add(person)
            number = rng.randrange(10 ** (digits - 1), 10**digits)
            yield _Entry(person, rng.randrange(100, 1000), str(number))


def invented_name(rng: random.Random, syllables: int) -> str:
    sounds = (rng.choice("bdfghjklmnprstvz") + rng.choice("aeiou") for _ in range(syllables))
    return "".join(sounds).capitalize()
