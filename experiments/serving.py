"""Measure many clients, long chats and the server's memory: `python -m experiments.serving`.

A real `kvcomp-serve` runs in a process of its own, on loopback. This process has a pipeline with
the same model and press. What is compared takes turns, so only one of the two is ever busy.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import httpx
import psutil
import transformers

import kvcomp
from experiments.race.setup import SMOLLM
from presses import KeyDiffPress

Messages = list[dict[str, str]]
Ask = Callable[[str], int]  # takes one turn, and returns the bytes that the cache then holds

_TASK, _SERVE = "kv-press-text-generation", "kvcomp-serve"
_SYSTEM = {"role": "system", "content": "Be brief."}
_CLIENTS, _THREADS = 16, 8
_EARLY_TURN, _TIMED_TURNS, _TOKENS_IN_A_TURN = 10, 5, 4
_CONTEXTS_IN_THE_POOL = 16
_SAMPLES = 20  # of the server's memory
_MOST_GROWTH_MB = 20  # which counts as flat


class Sides:
    """The pipeline and the server, each started when it is first needed."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.press = kvcomp.ProtectedPress(KeyDiffPress(budget=args.budget))
        self._words = [f"model.name={args.model}", f"model.device={args.device}"]
        self._words += [f"model.dtype={args.dtype}", "press=keydiff", f"budget={args.budget}"]

    @cached_property
    def pipe(self) -> Any:
        args = self.args
        return transformers.pipeline(_TASK, model=args.model, device=args.device, dtype=args.dtype)  # type: ignore[call-overload]

    @contextmanager
    def server(self, *words: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
        program = shutil.which(_SERVE, path=sysconfig.get_path("scripts")) or shutil.which(_SERVE)
        if program is None:
            sys.exit(f"{_SERVE} is not installed: pip install -e '.[serve]'")
        command = [program, *self._words, "port=0", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout is not None
                if (line := next((x for x in process.stdout if "http://" in x), None)) is None:
                    sys.exit("The server did not start.")
                with httpx.Client(base_url=line.split()[-1], timeout=600, trust_env=False) as http:
                    yield http, psutil.Process(process.pid)
            finally:
                process.terminate()


def chat_completion(http: httpx.Client, messages: Messages, max_tokens: int) -> dict[str, Any]:
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    return dict(http.post("/chat/completions", json=body).raise_for_status().json())


def at_once(work: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list[Any]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} s ({min(values):.3g}-{max(values):.3g})"


def verdict(is_met: bool) -> str:
    return "MET" if is_met else "MISSED"


# Requests at once, against one list.


def story(number: int, sentences: int) -> Messages:
    """No two are alike, so the server's pool has none of them."""
    facts = (
        f"Ship {number} took {(number * 7 + day * 13) % 90 + 10} crates to pier {day}."
        for day in range(sentences)
    )
    return [_SYSTEM, {"role": "user", "content": f"{' '.join(facts)} Retell this as a long story."}]


def against_one_list(sides: Sides, count: int, answer_one: Callable[[Messages], str]) -> str:
    args = sides.args

    def as_list(stories: list[Messages]) -> list[str]:
        results = sides.pipe(stories, press=sides.press, max_new_tokens=args.new_tokens)
        return [x["answer"] for x in results]

    def together(stories: list[Messages]) -> list[str]:
        return at_once(answer_one, stories, count)

    seconds: dict[Callable[..., Any], list[float]] = {as_list: [], together: []}
    for side in seconds:  # which loads the model, and compiles the kernels
        side([story(number, args.sentences) for number in range(2)])
    equal = 0
    for number in range(args.rounds):
        stories = [story(100 + number * count + x, args.sentences) for x in range(count)]
        answers = []
        for side in reversed(seconds) if number % 2 else seconds:
            took, own = timed(side, stories)
            seconds[side].append(took)
            answers.append([x.strip() for x in own])
        equal += sum(first == second for first, second in zip(*answers, strict=True))
    ratio = statistics.median(seconds[together]) / statistics.median(seconds[as_list])
    return (
        f"{count} at once {spread(seconds[together])}, one list {spread(seconds[as_list])} = "
        f"{ratio:.2f}x, at most 1.25x: {verdict(ratio <= 1.25)}; {equal} of {count * args.rounds} "
        f"answers equal: {verdict(equal == count * args.rounds)}"
    )


def clients(sides: Sides) -> Iterator[str]:
    with sides.server() as (http, _):

        def answer_one(messages: Messages) -> str:
            reply = chat_completion(http, messages, sides.args.new_tokens)
            return str(reply["choices"][0]["message"]["content"])

        yield against_one_list(sides, _CLIENTS, answer_one)


def threads(sides: Sides) -> Iterator[str]:
    def answer_one(messages: Messages) -> str:
        result = sides.pipe(messages, press=sides.press, max_new_tokens=sides.args.new_tokens)
        return str(result["answer"])

    yield against_one_list(sides, _THREADS, answer_one)


# A late turn, against an early one.


def turns(sides: Sides) -> Iterator[str]:
    def new_chat() -> Ask:
        options = {"recompress": True, "max_new_tokens": _TOKENS_IN_A_TURN}
        chats: list[Any] = []

        def ask(text: str) -> int:
            said = [{"role": "user", "content": text}]
            if not chats:
                chats.append(sides.pipe.chat([_SYSTEM, *said], press=sides.press, **options))
                said = []
            chats[0].ask(said)
            return int(chats[0].context.cache_bytes)

        return ask

    yield f"chat: {late_against_early(sides.args, new_chat)}"
    with sides.server() as (http, _):

        def new_client() -> Ask:
            messages = [_SYSTEM]

            def ask(text: str) -> int:
                messages.append({"role": "user", "content": text})
                reply = chat_completion(http, messages, _TOKENS_IN_A_TURN)
                messages.append(reply["choices"][0]["message"])
                return int(reply["usage"]["cache_bytes"])

            return ask

        yield f"server: {late_against_early(sides.args, new_client)}"


def late_against_early(args: argparse.Namespace, new_conversation: Callable[[], Ask]) -> str:
    """One conversation goes on through all rounds, and each round has a new one beside it."""
    numbers = iter(range(1000, 10_000))  # so that all turns are equally long, and no two alike

    def note() -> str:
        return f"Parcel {next(numbers)} has left the north pier. Describe its journey at length."

    def just_before(turn: int) -> Ask:
        ask = new_conversation()
        for _ in range(turn - 1 - _TIMED_TURNS // 2):
            ask(note())
        return ask

    late, medians, sizes = just_before(args.turn), list[list[float]](), list[list[int]]()
    for _ in range(args.rounds):
        early = just_before(_EARLY_TURN)
        pairs = [[timed(ask, note()) for ask in (early, late)] for _ in range(_TIMED_TURNS)]
        by_side = list(zip(*pairs, strict=True))
        medians.append([statistics.median(took for took, _ in own) for own in by_side])
        sizes.append([own[_TIMED_TURNS // 2][1] for own in by_side])
    first, last = zip(*medians, strict=True)
    first_bytes, last_bytes = map(max, zip(*sizes, strict=True))
    ratio = statistics.median(last) / statistics.median(first)
    return (
        f"turn {args.turn} {spread(last)}, turn {_EARLY_TURN} {spread(first)} = {ratio:.2f}x, at "
        f"most 1.2x: {verdict(ratio <= 1.2)}; {last_bytes:,} and {first_bytes:,} bytes, the same: "
        f"{verdict(last_bytes == first_bytes)}"
    )


# The server's memory.


def send_one(http: httpx.Client, number: int) -> None:
    """Of ten requests, two are cancelled and two are bad. It raises on an unexpected status."""
    text, path, kind = f"Count from {number}.", "/chat/completions", number % 10
    said = [_SYSTEM, {"role": "user", "content": text}]
    body: dict[str, Any] = {"messages": said, "max_tokens": 2, "seed": number}
    if kind == 0:  # the client leaves a stream after its first token
        with http.stream("POST", path, json=body | {"stream": True, "max_tokens": 200}) as response:
            events = filter(None, response.raise_for_status().iter_lines())
            next(events), next(events)
        return
    if kind == 1:  # or stops waiting
        with suppress(httpx.ReadTimeout):
            timeout = httpx.Timeout(600, read=0.05)
            http.post(path, json=body | {"max_tokens": 200}, timeout=timeout).raise_for_status()
        return
    if kind == 2:
        body |= {"max_tokens": 2**20}
    elif kind == 3:
        body |= {f"unknown_{number}": 1}
    elif kind == 4:
        path, body = "/completions", {"prompt": text, "max_tokens": 2, "logprobs": 2, "n": 2}
    elif kind == 5:
        said += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Do."}]
    elif kind == 6:
        body |= {"stream": True, "temperature": 0.5 + number / 1e6, "stop": f"{number}!"}
    response = http.post(path, json=body)
    if response.status_code != (400 if kind in (2, 3) else 200):
        raise RuntimeError(f"Request {number} got {response.status_code}: {response.text}")


def memory(sides: Sides) -> Iterator[str]:
    """The first quarter is left out of the verdict, as it fills the pool and the allocators."""
    one = sides.pipe.compress([_SYSTEM, {"role": "user", "content": "Count."}], press=sides.press)
    pool_bytes, count = _CONTEXTS_IN_THE_POOL * one.cache_bytes, sides.args.requests
    sizes = []
    with sides.server(f"pool_gb={pool_bytes / 1e9}") as (http, process):
        start = time.perf_counter()
        for sample in range(_SAMPLES):
            numbers = range(count * sample // _SAMPLES, count * (sample + 1) // _SAMPLES)
            at_once(lambda number: send_one(http, number), numbers, _CLIENTS)
            sizes.append(process.memory_info().rss / 1e6)
        took = time.perf_counter() - start
    quarter = _SAMPLES // 4
    growth = statistics.median(sizes[-quarter:]) - statistics.median(sizes[quarter : 2 * quarter])
    yield f"resident MB, {count} requests in {took:.0f} s: {' '.join(f'{x:.0f}' for x in sizes)}"
    yield (
        f"from the second quarter to the last {growth:+.1f} MB, with a pool of "
        f"{pool_bytes / 1e6:.1f} MB, at most {_MOST_GROWTH_MB} MB: "
        f"{verdict(growth <= _MOST_GROWTH_MB)}"
    )


_PARTS = {part.__name__: part for part in (clients, threads, turns, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default, all of {', '.join(_PARTS)}")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--budget", type=int, default=128, help="of the press, KeyDiff")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sentences", type=int, default=12, help="in a client's prompt")
    parser.add_argument("--new-tokens", type=int, default=32, help="in a client's answer")
    parser.add_argument("--turn", type=int, default=100, help="the late turn")
    parser.add_argument("--requests", type=int, default=2000, help="while memory is watched")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - _PARTS.keys():
        parser.error(f"no part {min(unknown)}; there are {', '.join(_PARTS)}")
    if min(args.rounds, args.sentences, args.new_tokens, args.turn, args.requests) < 1:
        parser.error("every count must be at least 1")
    sides = Sides(args)
    for name in args.parts or _PARTS:
        for line in _PARTS[name](sides):
            print(f"{name:8} {line}", flush=True)


if __name__ == "__main__":
    main()
