"""One side of the race, in a process of its own. It runs in kvpress's environment too.

It takes a job as JSON, and runs one round each time that the referee gives it a turn.
"""

import importlib.metadata
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

from experiments.race.meters import measured, now

TASK = "kv-press-text-generation"
_REFEREE = os.fdopen(os.dup(sys.stdout.fileno()), "w")


def take_turn(result: dict[str, float] | None) -> None:
    """Report a round, or readiness, and wait until the others have had theirs."""
    print(json.dumps(result), file=_REFEREE, flush=True)
    if not sys.stdin.readline():
        sys.exit()


class Contestant:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.side = job, job["side"]
        self.presses = importlib.import_module("kvpress" if self.side == "kvpress" else "presses")
        self.options = {"max_new_tokens": job["new_tokens"]}
        if self.side == "kvcomp":
            self.options |= job["options"]
        self.calls: list[tuple[float, int, int]] = []  # when each began, its rows and tokens
        self.on_question: Callable[[], None] = lambda: None

    def load(self) -> Any:
        job = self.job
        if job["random_weights"]:
            config = transformers.AutoConfig.from_pretrained(job["model"])
            with torch.device(job["device"]):
                model = transformers.AutoModelForCausalLM.from_config(
                    config, dtype=getattr(torch, job["dtype"])
                )
            model.generation_config = transformers.GenerationConfig.from_pretrained(job["model"])
            source = {"model": model.eval(), "tokenizer": job["model"]}
        else:
            source = {"model": job["model"], "dtype": getattr(torch, job["dtype"])}
        pipe = transformers.pipeline(TASK, **source, device=job["device"])  # type: ignore[call-overload]
        pipe("A first call sets things up.", question=job["question"], max_new_tokens=2)
        pipe.model.get_input_embeddings().register_forward_pre_hook(self._note_call)
        return pipe

    def _note_call(self, module: Any, args: tuple[torch.Tensor, ...]) -> None:
        if 1 < args[0].shape[1] < self.job["tokens"]:
            self.on_question()
        self.calls.append((now(), args[0].shape[0], args[0].shape[1]))

    def press(self, name: str | None, ratio: float) -> Any:
        if name is None or self.side == "stock":
            return None
        if name == "ada_snapkv":
            return self.presses.AdaKVPress(self.press("snapkv", ratio))
        classes = {"knorm": "Knorm", "keydiff": "KeyDiff", "snapkv": "SnapKV", "kvzip": "KVzip"}
        return getattr(self.presses, f"{classes[name]}Press")(compression_ratio=ratio)

    def check_work(self, answers: int) -> None:
        """Every side must read the same tokens, and write as many."""
        steps = sum(rows for _, rows, tokens in self.calls if tokens == 1)
        assert steps == answers * (self.job["new_tokens"] - 1), (self.side, steps)
        self.calls.clear()

    def stock_inputs(self, pipe: Any, question: str | None) -> torch.Tensor:
        message = [{"role": "user", "content": self.job["context"] + (question or "")}]
        text = pipe.tokenizer.apply_chat_template(
            message, add_generation_prompt=True, tokenize=False
        )
        ids = pipe.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        return ids[:, : None if question else self.job["tokens"]].to(pipe.device)

    # The kinds of work.

    def sweep(self) -> None:
        """Every press at every ratio: ours through the command, the peer's cell by cell."""
        run = self._command() if self.side == "kvcomp" else self._cell_by_cell(self.load())
        take_turn(None)
        while True:
            with measured() as result:
                answers = run()
            self.check_work(answers)
            take_turn(result)

    def _cell_by_cell(self, pipe: Any) -> Callable[[], int]:
        job = self.job

        def run() -> int:
            if self.side == "stock":
                pipe.model.generate(self.stock_inputs(pipe, job["question"]), **self.options)
                return 1
            for name in job["presses"]:
                for ratio in job["ratios"]:
                    pipe(
                        job["context"],
                        question=job["question"],
                        press=self.press(name, ratio),
                        **self.options,
                    )
            assert self.calls[0][2] == job["tokens"]
            return len(job["presses"]) * len(job["ratios"])

        return run

    def _command(self) -> Callable[[], int]:
        main = importlib.metadata.entry_points(group="console_scripts")["kvcomp"].load()
        job, folder, pipe = self.job, Path(self.job["scratch"]), self.load()
        # Loading the model is timed on no side. transformers replaces its module as it loads.
        vars(sys.modules["transformers"])["pipeline"] = lambda *_, **__: pipe

        def run(context: str = job["context"]) -> int:
            out = Path(tempfile.mkdtemp(dir=folder))
            row = {"context": context, "question": job["question"], "answer": "none"}
            (out / "data.jsonl").write_text(json.dumps(row))
            words = [
                f"press={','.join(job['presses'])}",
                f"ratio={','.join(map(str, job['ratios']))}",
            ]
            words += [
                "benchmark=file",
                f"benchmark.path={out}/data.jsonl",
                f"model.name={job['model']}",
            ]
            words += [f"benchmark.max_new_tokens={job['new_tokens']}", f"out={out}/results"]
            assert main(["-m", *words]) == 0
            assert context != job["context"] or self.calls[0][2] == job["tokens"]
            return len(job["presses"]) * len(job["ratios"]) + 1  # with the baseline

        run("A first command imports what it needs.")
        self.calls.clear()
        return run

    def prefill(self) -> None:
        pipe, job = self.load(), self.job
        press, options = self.press(job["presses"][0], job["ratios"][0]), job["options"]
        if "budget" in job:
            press = press.resized(budget=job["budget"])
        contexts = [job["context"]] * job["rows"]
        take_turn(None)
        while True:
            with measured() as result, torch.no_grad():
                if self.side == "stock":
                    pipe.model.base_model(self.stock_inputs(pipe, None), use_cache=True)
                else:
                    pipe.compress(contexts, press=press, batch_size=len(contexts), **options)
            assert sum(tokens for _, _, tokens in self.calls) == job["tokens"]
            self.calls.clear()
            take_turn(result)

    def answer(self) -> None:
        """One prefill, which is not timed, and then a round of questions at each turn."""
        pipe, job = self.load(), self.job
        press, asked = self.press(job["presses"][0], job["ratios"][0]), job["questions"]

        def round_over() -> None:
            end, steps = now(), [b[0] - a[0] for a, b in pairwise(self.calls) if a[2] == b[2] == 1]
            result = {"seconds": end - self.calls[0][0], "step": statistics.median(steps)}
            self.check_work(len(asked))
            take_turn(result)

        if self.side == "kvpress":  # it keeps no context between calls, so it waits in mid-call
            numbers = iter(range(10**6))

            def between_rounds() -> None:
                if (number := next(numbers)) == 0:
                    assert self.calls.pop()[2] == job["tokens"]
                    take_turn(None)
                elif number % len(asked) == 0:
                    round_over()

            self.on_question = between_rounds
            pipe(job["context"], questions=asked * (job["rounds"] + 1), press=press, **self.options)
        ask = self._stock_asker(pipe) if self.side == "stock" else self._our_asker(pipe, press)
        assert self.calls.pop()[2] == job["tokens"]
        take_turn(None)
        while True:
            ask()
            round_over()

    def _our_asker(self, pipe: Any, press: Any) -> Callable[[], Any]:
        context = pipe.compress(self.job["context"], press=press, **self.job["options"])
        return lambda: pipe(context, questions=self.job["questions"], **self.options)

    @torch.no_grad()
    def _stock_asker(self, pipe: Any) -> Callable[[], Any]:
        output = pipe.model.base_model(self.stock_inputs(pipe, None), use_cache=True)
        [(keyword, cache)] = [x for x in output.items() if isinstance(x[1], transformers.Cache)]

        def ask() -> None:
            for question in self.job["questions"]:
                ids = self.stock_inputs(pipe, question)
                pipe.model.generate(ids, **{keyword: cache}, **self.options)
                cache.crop(self.job["tokens"] - cache.get_seq_length())

        return ask


if __name__ == "__main__":
    work = json.loads(Path(sys.argv[1]).read_text())
    with redirect_stdout(sys.stderr):
        getattr(Contestant(work), work["kind"])()
