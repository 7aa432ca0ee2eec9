"""The suites, and the track that their events run on: the sides' folders and the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import transformers

from experiments.race import events, figures, installs, setup
from experiments.race.events import Event
from experiments.race.job import Entry, Job, Measures
from experiments.race.referee import Outcome, Referee


@dataclass(frozen=True)
class Suite:
    events: Callable[[int | None], dict[str, Event]]
    model: str
    device: str
    dtype: str
    # One process for all of a side's events, each with a warm-up. Otherwise each event gets a fresh
    # one, as on a CPU the memory that earlier work freed would change its figures.
    one_process: bool = False


SUITES = {
    "cpu": Suite(events.cpu_events, "smollm", "cpu", "float32"),
    "scaling": Suite(events.scaling_events, "smollm", "cpu", "float32"),
    "host": Suite(events.host_events, "thin", "cpu", "float32", one_process=True),
    "gpu": Suite(events.gpu_events, "llama_8b", "cuda", "bfloat16", one_process=True),
    "cpu-rehearsal": Suite(events.cpu_rehearsal_events, "tiny", "cpu", "float32"),
    "gpu-rehearsal": Suite(
        events.gpu_rehearsal_events, "tiny", "cpu", "bfloat16", one_process=True
    ),
}


class Track:
    """The sides' processes start when an event first needs them, and end with the `with` block."""

    def __init__(
        self,
        suite: Suite,
        pythons: dict[str, Path],
        scratch: Path,
        against: str | None = None,
        split_peer: bool = False,
    ) -> None:
        """`pythons` has the sides that take part. `against` is the kvcomp of the side `earlier`."""
        self._suite, self._sides, self._split_peer = suite, list(pythons), split_peer
        for side in pythons:
            (scratch / side).mkdir()
        if "kvcomp" in pythons:
            installs.install(installs.ROOT, scratch / "kvcomp")
        if "earlier" in pythons and against:
            installs.install_earlier(against, scratch / "earlier")
        folder = setup.model_folder(suite.model, scratch / "model")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = (str(folder), suite.model != "smollm", suite.device, suite.dtype)
        self.referee = Referee(
            {side: (pythons[side], Entry(side, str(scratch / side), *model)) for side in pythons}
        )

    def __enter__(self) -> "Track":
        return self

    def __exit__(self, *error: object) -> None:
        self.referee.stop()

    def run(self, title: str, event: Event, rounds: int, seconds: float = math.inf) -> Outcome:
        """Each round is printed as it ends, so that a run that is cut off still tells something."""

        def print_round(number: int, lanes: dict[str, Measures]) -> None:
            alone = {lane: [measures] for lane, measures in lanes.items()}
            print(
                f"{title:18}   round {number}, {figures.summary(alone, event.shown[0])}", flush=True
            )

        sides = [side for side in self._sides if side in event.sides]
        outcome = self.referee.race(self._job(event, rounds), sides, print_round, seconds)
        if not self._suite.one_process:
            self.referee.stop()
        return outcome

    def _job(self, event: Event, rounds: int) -> Job:
        shared = {x.name: getattr(event, x.name) for x in fields(Job) if hasattr(event, x.name)}
        lengths = enumerate(event.context_tokens)
        return Job(
            **shared,
            contexts=[setup.context_of(self._tokenizer, tokens, seed) for seed, tokens in lengths],
            rounds=rounds + event.extra_rounds,
            warm_up=self._suite.one_process,
            split_peer=self._split_peer,
        )
