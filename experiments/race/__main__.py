"""Time kvcomp, kvpress and the stock model: `python -m experiments.race [workload ...]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from experiments.race import figures, installs, setup
from experiments.race.job import SIDES
from experiments.race.runner import Runner
from experiments.race.workloads import SUITES, Workload


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Workload]]:
    """The options, with `sides` narrowed to those that have work, and the chosen workloads."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="by default, all of the suite")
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
        "--peer", type=Path, default=setup.PEER_FOLDER, help="kvpress's environment"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave kvpress out")
    parser.add_argument(
        "--split-peer",
        action="store_true",
        help="deal kvpress's calls in a sweep out over the rounds, and scale each round's time up",
    )
    args = parser.parse_intermixed_args()

    known = SUITES[args.suite].workloads(args.contexts)
    if unknown := set(args.workloads) - known.keys():
        parser.error(f"no workload {min(unknown)}; there are {', '.join(known)}")
    chosen = {title: known[title] for title in args.workloads or known}

    wanted = set(args.sides.split(",") if args.sides else SIDES)
    if unknown := wanted - set(SIDES):
        parser.error(f"no side {min(unknown)!r}; there are {', '.join(SIDES)}")
    if not args.against:
        if args.sides and "earlier" in wanted:
            parser.error("the side earlier needs --against")
        wanted.discard("earlier")
    if args.no_peer:
        wanted.discard("kvpress")
    wanted &= {side for workload in chosen.values() for side in workload.sides}
    if not wanted:
        parser.error("none of these sides takes part in these workloads")
    args.sides = [side for side in SIDES if side in wanted]
    return args, chosen


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def race(args: argparse.Namespace, chosen: dict[str, Workload], scratch: Path) -> bool:
    """Print each workload's figures as it ends. Returns whether our sides finished them all."""
    pythons = dict.fromkeys(args.sides, Path(sys.executable))
    if "kvpress" in pythons:
        if peer := setup.peer_python(args.peer.resolve(), install=args.suite == "cpu"):
            pythons["kvpress"] = peer
        else:
            print(f"kvpress is left out: it is not installed in {args.peer}.")
            del pythons["kvpress"]
    try:
        runner = Runner(SUITES[args.suite], pythons, scratch, args.against, args.split_peer)
    except installs.SourceError as error:
        sys.exit(f"--against: {error}.")
    with runner:
        for title, workload in chosen.items():
            for line in figures.lines(workload, runner.run(title, workload, args.rounds)):
                print(f"{title:18} {line}", flush=True)
    return not runner.workers.ours_failed


def main() -> None:
    args, chosen = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if not race(args, chosen, Path(scratch)):
            sys.exit(1)


if __name__ == "__main__":
    main()
