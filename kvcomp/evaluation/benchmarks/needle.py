"""A needle in a haystack: recall one 7-digit number, by its depth and the prompt's length.

The haystack is prose about a river town, drawn from a small grammar. It holds no digits.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from string import Template
from typing import Generic, TypeVar

from kvcomp.evaluation.benchmarks.base import Sample, evenly
from kvcomp.evaluation.benchmarks.built_in import Draw, Questions
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.benchmarks.ruler import MATCH_ANY
from kvcomp.evaluation.option_checks import check_positive, listed, positive_list

T = TypeVar("T")

_TASKS = {"needle": Task(MATCH_ANY)}


@dataclass(kw_only=True)
class Needle(Questions):
    name = "needle"
    TASKS = _TASKS

    lengths: int | Sequence[int] = (512, 1024)  # tokens: the whole prompt and its answer
    depths: float | Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9)  # the share of text before it
    repeats: int = 2

    def check(self) -> None:
        positive_list("benchmark.lengths", self.lengths)
        check_positive("benchmark.repeats", self.repeats)
        for depth in listed(self.depths) or [self.depths]:
            if isinstance(depth, bool) or not isinstance(depth, int | float) or not 0 <= depth <= 1:
                raise ValueError(
                    f"benchmark.depths must be from 0 (the start) to 1 (the end); got {depth!r}."
                )

    def _samples(self, draw: Draw) -> list[Sample]:
        lengths, depths = listed(self.lengths), listed(self.depths)
        draw.check_lengths(lengths)
        # Each length starts at another depth, so that a small limit still sees all depths.
        grid = [
            (length, float(depths[(step + row * len(depths) // len(lengths)) % len(depths)]), run)
            for row, length in enumerate(lengths)
            for run in range(self.repeats)
            for step in range(len(depths))
        ]
        points = sorted(evenly(grid, draw.limit, lambda point: point[0]))
        return [_sample(draw, *point) for point in points]


def _sample(draw: Draw, length: int, depth: float, run: int) -> Sample:
    name = f"{length}-{depth}-{run}"
    number = str(random.Random(f"{draw.seed}/{name}/number").randrange(10**6, 10**7))
    haystack = Supply(sentences, f"{draw.seed}/{name}")

    def build(size: int) -> Sample:
        text = haystack.first(size)
        text.insert(round(depth * size), f"The secret number is {number}.")
        return Sample(
            id=name,
            task="needle",
            context=" ".join(text),
            question="\n\nWhat is the secret number?",
            answer_prefix="The secret number is",
            references=[number],
            max_new_tokens=12,
            details={"depth": depth, "length": length},
        )

    return draw.meter.largest(build, length)


_PHRASES = {
    "person": "the miller|an old ferryman|the schoolteacher|a travelling tailor|the baker's niece|"
    "the harbour clerk|a young shepherd|the widow next door|the doctor|a retired sailor|"
    "the innkeeper|my grandfather|the blacksmith|a quiet stranger|the mayor's cousin|our neighbour",
    "place": "the market square|the lower meadow|the stone bridge|the old orchard|the boat yard|"
    "the chapel garden|the north road|the reading room|the salt marsh|the railway halt|"
    "the mill pond|the village green|the timber wharf|the upper pasture",
    "time": "early in the spring|after the harvest|on most evenings|before the rain came|"
    "late in the autumn|during the long winter|at first light|toward the end of summer|"
    "on market days|once the fog had lifted|in the heat of the afternoon|shortly after supper",
    "thing": "a basket of pears|a broken lantern|a bundle of letters|a copper kettle|"
    "a roll of blue cloth|an unfinished map|a sack of barley|a pair of muddy boots|"
    "a jar of dark honey|a borrowed ladder|a wooden flute|a coil of wet rope",
    "did": "mended the fences|swept the steps|argued about the weather|watched the barges pass|"
    "planted beans and onions|painted the shutters|told the same long story|fed the geese|"
    "sharpened the tools|sang under the trees|stacked the firewood|waited for the post",
    "view": "the river would rise again|good bread takes patience|the roads were better once|"
    "nothing useful is learned in a hurry|the swallows had come early|the roof could wait|"
    "a garden is never finished|the town was growing too quickly|the well needed cleaning",
    "scene": "smoke drifted over the rooftops|the bells rang across the valley|"
    "the wind smelled of cut hay|a thin frost covered the grass|the lamps were lit along the quay|"
    "rooks gathered in the elms|the water ran brown and fast|carts rattled over the cobbles",
}
_SENTENCES = [
    "$time, $person $did near $place.",
    "$person carried $thing all the way to $place.",
    "It was widely believed that $view, though $person never agreed.",
    "$scene, and $person $did as usual.",
    "Nobody could say who had left $thing beside $place.",
    "$person liked to remark that $view.",
    "While $scene, the children ran down to $place.",
    "$time, $scene.",
    "In exchange for $thing, $person $did without complaint.",
    "Visitors who stopped at $place were often told that $view.",
    "When $person came home with $thing, the whole street talked about it.",
    "The path to $place was slow going $time, so few people took it.",
]
_CHOICES = {slot: phrases.split("|") for slot, phrases in _PHRASES.items()}


def sentences(rng: random.Random) -> Iterator[str]:
    """Endless filler prose."""
    while True:
        phrases = {slot: rng.choice(choices) for slot, choices in _CHOICES.items()}
        sentence = Template(rng.choice(_SENTENCES)).substitute(phrases)
        yield sentence[0].upper() + sentence[1:]


class Supply(Generic[T]):
    """The first items of an endless series, each drawn once, so that a longer text only adds."""

    def __init__(self, series: Callable[[random.Random], Iterator[T]], seed: str) -> None:
        self._series = series(random.Random(seed))
        self._drawn: list[T] = []

    def first(self, count: int) -> list[T]:
        self._drawn += islice(self._series, max(count - len(self._drawn), 0))
        return self._drawn[:count]
