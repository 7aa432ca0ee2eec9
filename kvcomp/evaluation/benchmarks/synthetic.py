"""A generated suite with RULER's tasks and metrics, in our own words.

Its scores are not comparable with published RULER.
"""

import random
import string
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat

from kvcomp.evaluation.benchmarks.base import Sample, evenly
from kvcomp.evaluation.benchmarks.built_in import Draw, Questions
from kvcomp.evaluation.benchmarks.needle import Supply, sentences
from kvcomp.evaluation.benchmarks.ruler import Ruler
from kvcomp.evaluation.option_checks import check_positive, chosen_tasks, listed, positive_list


@dataclass(kw_only=True)
class Synthetic(Questions):
    name = "synthetic"
    TASKS = Ruler.TASKS

    tasks: str | Sequence[str] | None = None
    lengths: int | Sequence[int] = (4096,)  # tokens: the whole prompt and its answer
    repeats: int = 20  # samples for each task and length
    max_new_tokens: int | None = None  # a cap on RULER's budgets

    def check(self) -> None:
        chosen_tasks(self.name, self.tasks, self.TASKS)
        positive_list("benchmark.lengths", self.lengths)
        check_positive("benchmark.repeats", self.repeats)
        check_positive("benchmark.max_new_tokens", self.max_new_tokens, optional=True)

    def _samples(self, draw: Draw) -> list[Sample]:
        draw.check_lengths(listed(self.lengths))
        grid = [
            (task, length, run)
            for task in chosen_tasks(self.name, self.tasks, self.TASKS)
            for run in range(self.repeats)
            for length in listed(self.lengths)
        ]
        points = evenly(grid, draw.limit, lambda point: point[0])
        return [self._sample(draw, *point) for point in points]

    def _sample(self, draw: Draw, task: str, length: int, run: int) -> Sample:
        name = f"{task}-{length}-{run}"
        prompt_of = _PROMPTS[task](f"{draw.seed}/{name}")
        budget = min(filter(None, [self.TASKS[task].max_new_tokens, self.max_new_tokens]))

        def build(size: int) -> Sample:
            prompt = vars(prompt_of(size))
            return Sample(name, task, max_new_tokens=budget, details={"length": length}, **prompt)

        return draw.meter.largest(build, length)


@dataclass(frozen=True)
class _Prompt:
    context: str
    question: str
    answer_prefix: str
    references: list[str]


_Build = Callable[[int], _Prompt]  # a task's prompt, for a haystack of any size
_Maker = Callable[[random.Random], str]
_NOISE = "The tide comes in. The tide goes out. The gulls keep watch. Nothing else happens."


def _word(rng: random.Random) -> str:
    """Six letters that can be said aloud."""
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3))


def _label(rng: random.Random) -> str:
    return f"{_word(rng)}-{_word(rng)}"


def _number(rng: random.Random) -> str:
    return str(rng.randrange(10**6, 10**7))


def _uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _capitals(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_uppercase, k=5))


def _distinct(make: _Maker, rng: random.Random) -> Iterator[str]:
    """No value comes twice, until so many are used that longer ones are needed."""
    seen: set[str] = set()
    while True:
        value = make(rng) if len(seen) < 200_000 else make(rng) + make(rng)
        if value not in seen:
            seen.add(value)
            yield value


def _take(values: Iterator[str], count: int) -> list[str]:
    return list(islice(values, count))


def _hidden(lines: Sequence[str], haystack: list[str], seed: str) -> list[str]:
    """The lines in their order, at depths that do not depend on the haystack's size."""
    rng = random.Random(f"{seed}/depths")
    places = sorted(round(rng.random() * len(haystack)) for _ in lines)
    for place, line in reversed(list(zip(places, lines, strict=True))):
        haystack.insert(place, line)
    return haystack


def _needles(
    filler: str, key: _Maker, value: _Maker, keys: int, values: int, asked: int, seed: str
) -> _Build:
    rng = random.Random(seed)
    new_keys, new_values = _distinct(key, rng), _distinct(value, rng)
    codes = {name: _take(new_values, values) for name in _take(new_keys, keys)}
    lines = [f"Locker {name} opens with the code {x}." for name in codes for x in codes[name]]
    rng.shuffle(lines)
    names = list(codes)[:asked]
    pairs = zip(new_keys, new_values, strict=False)
    series = {
        "noise": lambda _: repeat(_NOISE),
        "prose": sentences,
        "decoys": lambda _: (f"Locker {name} opens with the code {x}." for name, x in pairs),
    }
    haystack = Supply(series[filler], f"{seed}/haystack")
    lockers = f"locker{'s' * (asked > 1)} {', '.join(names)}"
    noun, verb = ("codes", "are") if asked * values > 1 else ("code", "is")

    def build(size: int) -> _Prompt:
        text = (" " if filler == "prose" else "\n").join(_hidden(lines, haystack.first(size), seed))
        return _Prompt(
            f"These notes give codes for lockers. You will need them later.\n\n{text}",
            f"\n\nWhat {verb} the {noun} for {lockers}?",
            f"The {noun} for {lockers} {verb}",
            [code for name in names for code in codes[name]],
        )

    return build


def _variables(seed: str) -> _Build:
    rng = random.Random(seed)
    names, value = _take(_distinct(_capitals, rng), 5), str(rng.randrange(10**4, 10**5))
    lines = [f"Set {x} to {y}." for x, y in zip(names, [value, *names], strict=False)]

    def build(size: int) -> _Prompt:
        text = "\n".join(_hidden(lines, [_NOISE] * size, seed))
        return _Prompt(
            f"These notes set variables, some to the value of another.\n\n{text}",
            f"\n\nWhich variables end up holding {value}? Name them all.",
            f"The five variables that hold {value} are",
            names,
        )

    return build


def _common_words(seed: str) -> _Build:
    words = Supply(partial(_distinct, _word), seed)

    def build(size: int) -> _Prompt:
        common, rare = words.first(10), words.first(10 + size)[10:]
        entries = common * min(30, 6 + size // 5) + rare * 3
        random.Random(seed).shuffle(entries)
        text = " ".join(f"{number}. {word}" for number, word in enumerate(entries, 1))
        return _Prompt(
            f"Ten words come up far more than the others in this list.\n\n{text}",
            "\n\nWhich ten words come up most?",
            "The ten words that come up most are",
            common,
        )

    return build


def _frequent_words(seed: str) -> _Build:
    words = Supply(partial(_distinct, _word), seed)

    def build(size: int) -> _Prompt:
        top = 64 + size  # from here up, the first five ranks all have different counts
        ranked = ["...", *words.first(int(top**0.5) - 1)]
        entries = [word for rank, word in enumerate(ranked, 1) for _ in range(top // rank**2)]
        random.Random(seed).shuffle(entries)
        return _Prompt(
            f"Count how often each made-up word is used here.\n\n{' '.join(entries)}",
            "\n\nLeaving out the dots, which three words are used most?",
            "The three words used most are",
            ranked[1:4],
        )

    return build


def _records(hops: int, seed: str) -> _Build:
    """Who keeps a boat, and where that keeper was born."""
    rng = random.Random(seed)
    names = (name.title() for name in _distinct(_word, rng))
    filler = sentences(rng)

    def pair(boat: str, keeper: str, town: str) -> list[str]:
        facts = [f"The boat {boat} is kept by {keeper}.", f"{keeper} was born in {town}."]
        return [f"{next(filler)} {fact}" for fact in facts]

    boat, keeper, town = _take(names, 3)
    gold = rng.sample(pair(boat, keeper, town), 2)
    others = Supply(lambda _: (x for _ in repeat(0) for x in pair(*_take(names, 3))), seed)
    asked = f"Who keeps the boat {boat}?", f"Where was the keeper of the boat {boat} born?"

    def build(size: int) -> _Prompt:
        records = others.first(size)
        random.Random(seed).shuffle(records)
        text = "\n\n".join(
            f"Record {n}: {x}" for n, x in enumerate(_hidden(gold, records, seed), 1)
        )
        return _Prompt(
            f"These are a harbour's records.\n\n{text}",
            f"\n\n{asked[hops - 1]} Reply with the name alone.",
            "",
            [keeper if hops == 1 else town],
        )

    return build


# For each task, from a seed.
_PROMPTS: dict[str, Callable[[str], _Build]] = {
    "niah_single_1": partial(_needles, "noise", _label, _number, 1, 1, 1),
    "niah_single_2": partial(_needles, "prose", _label, _number, 1, 1, 1),
    "niah_single_3": partial(_needles, "prose", _label, _uuid, 1, 1, 1),
    "niah_multikey_1": partial(_needles, "prose", _label, _number, 4, 1, 1),
    "niah_multikey_2": partial(_needles, "decoys", _label, _number, 1, 1, 1),
    "niah_multikey_3": partial(_needles, "decoys", _uuid, _uuid, 1, 1, 1),
    "niah_multivalue": partial(_needles, "prose", _label, _number, 1, 4, 1),
    "niah_multiquery": partial(_needles, "prose", _label, _number, 4, 1, 4),
    "vt": _variables,
    "cwe": _common_words,
    "fwe": _frequent_words,
    "qa_1": partial(_records, 1),
    "qa_2": partial(_records, 2),
}
