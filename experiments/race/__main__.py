"""Race kvcomp against kvpress and the stock model: `python -m experiments.race [event ...]`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers

from experiments.race import events, setup

ROOT = Path(__file__).resolve().parents[2]
SUITES: dict[str, tuple[dict[str, events.Event], str, str, str]] = {
    "cpu": (events.cpu_events(), "smollm", "cpu", "float32"),
    "scaling": (events.scaling_events(), "smollm", "cpu", "float32"),
    "gpu": (events.gpu_events(), "llama_8b", "cuda", "bfloat16"),
    "gpu-rehearsal": (events.gpu_events(1 / 64, "sdpa"), "tiny", "cpu", "bfloat16"),
}
UNITS = {"seconds": ("s", 1), "step": ("ms per step", 1000), "megabytes": ("MB", 1)}
Results = dict[str, list[dict[str, float]]]


class SideError(Exception):
    """A side's name, and its log."""


def race_all(jobs: dict[str, Any], rounds: int, scratch: Path, together: bool) -> Results:
    """Three large models and their caches do not fit on one GPU, so there they run in turn."""
    heats = [jobs] if together else [{side: job} for side, job in jobs.items()]
    try:
        return {k: v for heat in heats for k, v in race(heat, rounds, scratch).items()}
    except SideError as error:
        side, log = error.args
        if side == "kvcomp":
            sys.exit(log[-3000:])
        print(f"{side} failed, and is left out: {log.splitlines()[-1]}")
        return race_all({k: v for k, v in jobs.items() if k != side}, rounds, scratch, together)


def race(jobs: dict[str, tuple[Path, dict[str, Any]]], rounds: int, scratch: Path) -> Results:
    """Each side sets up alone. Then they take turns, a round each, so that noise hits all alike."""
    with ExitStack() as undo:
        processes: dict[str, subprocess.Popen[str]] = {}

        def report(side: str) -> Any:
            if not (line := processes[side].stdout.readline()):  # type: ignore[union-attr]
                raise SideError(side, (scratch / f"{side}.log").read_text().strip())
            return json.loads(line)

        for side, (python, job) in jobs.items():
            (scratch / "job.json").write_text(json.dumps(job))
            command = [str(python), "-m", "experiments.race.contestant", str(scratch / "job.json")]
            log = undo.enter_context((scratch / f"{side}.log").open("w"))
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            processes[side] = undo.enter_context(
                subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
            )
            report(side)
        results: Results = {side: [] for side in jobs}
        for _ in range(rounds):
            for side, process in processes.items():
                print(file=process.stdin, flush=True)
                results[side].append(report(side))
        return results


def summary(results: Results, measure: str) -> str:
    """Each side's median and range, and its ratio to ours."""
    (unit, factor), parts, ours = UNITS[measure], [], 0.0
    for side, rounds in results.items():
        values = [factor * x[measure] for x in rounds]
        median = statistics.median(values)
        ours = ours or median
        spread = f" ({min(values):.1f}-{max(values):.1f})" if len(values) > 1 else ""
        ratio = f" = {median / ours:.2f}x" if side != "kvcomp" and ours else ""
        parts.append(f"{side} {median:.1f}{spread}{ratio}")
    return f"{unit}: {', '.join(parts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", nargs="*", help="by default, all of the suite")
    parser.add_argument("--suite", choices=SUITES, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer", type=Path, default=ROOT / ".venv" / "peer", help="kvpress's environment"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave kvpress out")
    args = parser.parse_args()
    known, model, device, dtype = SUITES[args.suite]
    if unknown := set(args.events) - known.keys():
        parser.error(f"no event {min(unknown)}; there are {', '.join(known)}")

    peer = None
    if not args.no_peer and args.suite != "scaling":
        peer = setup.peer_python(args.peer.resolve(), install=args.suite == "cpu")
        if peer is None:
            print(f"kvpress is left out: it is not installed in {args.peer}.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = setup.model_folder(model, scratch / "model")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        for title in args.events or known:
            event = known[title]
            rounds = args.rounds + event.extra_rounds
            job = {"model": str(folder), "random_weights": model != "smollm", "device": device}
            job |= {"dtype": dtype, "new_tokens": 32, "question": events.QUESTION, "rounds": rounds}
            job |= {"context": setup.context_of(tokenizer, event.tokens), "scratch": name}
            job |= {"rows": 1, "options": {}, **vars(event), **event.settings}
            pythons = {x: peer if x == "kvpress" else Path(sys.executable) for x in event.sides}
            jobs = {x: (python, {**job, "side": x}) for x, python in pythons.items() if python}
            results = race_all(jobs, rounds, scratch, together=device == "cpu")
            for measure in event.shown:
                print(f"{title:18} {summary(results, measure)}", flush=True)


if __name__ == "__main__":
    main()
