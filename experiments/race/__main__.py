"""Race kvcomp against kvpress and the stock model: `python -m experiments.race [event ...]`."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import transformers

from experiments.race import events, installs, setup
from experiments.race.events import Event
from experiments.race.job import SIDES, Entry, Job
from experiments.race.referee import Referee, Results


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
    "gpu": Suite(events.gpu_events, "llama_8b", "cuda", "bfloat16", one_process=True),
    "gpu-rehearsal": Suite(events.rehearsal_events, "tiny", "cpu", "bfloat16", one_process=True),
}
UNITS = {"seconds": ("s", 1), "step": ("ms per step", 1000), "megabytes": ("MB", 1)}


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Event]]:
    """The options, with `sides` narrowed to those that have work, and the chosen events."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", nargs="*", help="by default, all of the suite")
    parser.add_argument("--suite", choices=SUITES, default="cpu")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument(
        "--contexts", type=positive, metavar="N", help="how many, in the sweeps of many contexts"
    )
    parser.add_argument(
        "--against", metavar="REVISION_OR_FOLDER", help="add that kvcomp, as the side 'earlier'"
    )
    parser.add_argument("--sides", metavar="A,B", help=f"only these, of {','.join(SIDES)}")
    parser.add_argument(
        "--peer", type=Path, default=installs.ROOT / ".venv" / "peer", help="kvpress's environment"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave kvpress out")
    args = parser.parse_intermixed_args()

    known = SUITES[args.suite].events(args.contexts)
    if unknown := set(args.events) - known.keys():
        parser.error(f"no event {min(unknown)}; there are {', '.join(known)}")
    chosen = {title: known[title] for title in args.events or known}

    wanted = set(args.sides.split(",") if args.sides else SIDES)
    if unknown := wanted - set(SIDES):
        parser.error(f"no side {min(unknown)!r}; there are {', '.join(SIDES)}")
    if not args.against:
        if args.sides and "earlier" in wanted:
            parser.error("the side earlier needs --against")
        wanted.discard("earlier")
    if args.no_peer:
        wanted.discard("kvpress")
    wanted &= {side for event in chosen.values() for side in event.sides}
    if not wanted:
        parser.error("none of these sides takes part in these events")
    args.sides = [side for side in SIDES if side in wanted]
    return args, chosen


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def prepare_sides(args: argparse.Namespace, scratch: Path) -> dict[str, Path]:
    """Give each side a folder, with its kvcomp if it has one, and return its Python."""
    pythons = dict.fromkeys(args.sides, Path(sys.executable))
    for side in pythons:
        (scratch / side).mkdir()
    if "kvcomp" in pythons:
        installs.install(installs.ROOT, scratch / "kvcomp")
    if "earlier" in pythons:
        try:
            installs.install_earlier(args.against, scratch / "earlier")
        except installs.SourceError as error:
            sys.exit(f"--against: {error}.")
    if "kvpress" in pythons:
        if peer := setup.peer_python(args.peer.resolve(), install=args.suite == "cpu"):
            pythons["kvpress"] = peer
        else:
            print(f"kvpress is left out: it is not installed in {args.peer}.")
            del pythons["kvpress"]
    return pythons


def job_of(event: Event, tokenizer: Any, rounds: int, warm_up: bool) -> Job:
    shared = {x.name: getattr(event, x.name) for x in fields(Job) if hasattr(event, x.name)}
    contexts = [setup.context_of(tokenizer, x, seed) for seed, x in enumerate(event.context_tokens)]
    return Job(**shared, contexts=contexts, rounds=rounds + event.extra_rounds, warm_up=warm_up)


def summary(results: Results, measure: str) -> str:
    """Each side's median and range, and its ratio to today's kvcomp."""
    (unit, factor), parts, ours = UNITS[measure], [], 0.0
    for side, rounds in results.items():
        values = [factor * x[measure] for x in rounds]
        median = statistics.median(values)
        digits = 2 if median < 10 else 1
        part = f"{side} {median:.{digits}f}"
        if len(values) > 1:
            part += f" ({min(values):.{digits}f}-{max(values):.{digits}f})"
        if side == "kvcomp":
            ours = median
        elif ours:
            part += f" = {median / ours:.2f}x"
        parts.append(part)
    return f"{unit}: {', '.join(parts)}"


def race(args: argparse.Namespace, chosen: dict[str, Event], scratch: Path) -> bool:
    """Print each event's figures as it ends. Returns whether our sides finished all of theirs."""
    suite, pythons = SUITES[args.suite], prepare_sides(args, scratch)
    folder = setup.model_folder(suite.model, scratch / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = (str(folder), suite.model != "smollm", suite.device, suite.dtype)
    referee = Referee({x: (pythons[x], Entry(x, str(scratch / x), *model)) for x in pythons})
    try:
        if suite.one_process:
            referee.start(pythons)
        for title, event in chosen.items():
            job = job_of(event, tokenizer, args.rounds, warm_up=suite.one_process)
            if results := referee.race(job, [side for side in pythons if side in event.sides]):
                for measure in event.shown:
                    print(f"{title:18} {summary(results, measure)}", flush=True)
            if not suite.one_process:
                referee.stop()
    finally:
        referee.stop()
    return not referee.ours_failed


def main() -> None:
    args, chosen = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if not race(args, chosen, Path(scratch)):
            sys.exit(1)


if __name__ == "__main__":
    main()
