"""Time and memory with a large results folder: 100 cells of RULER's 6,500 questions.

    python experiments/large_store.py WORK --tree now=. --tree before=../an-older-clone

Each tree gets a folder of its own in WORK, since a cell's key depends on the code. The real command
starts that folder, and made-up rows in the documented format complete it. The trees then take
turns in each round, and the medians are printed. Nothing is downloaded.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

TASKS = [
    *(f"niah_{kind}_{n}" for kind in ("single", "multikey") for n in (1, 2, 3)),
    *("niah_multivalue", "niah_multiquery", "vt", "cwe", "fwe", "qa_1", "qa_2"),
]
PRESSES = "knorm,keydiff,snapkv,tova,random,streaming_llm,expected_attention,ada_snapkv,pyramidkv"
RATIOS = "0.1,0.2,0.25,0.3,0.4,0.5,0.6,0.7,0.75,0.8,0.9"  # 99 cells, and the baseline
RESUMED = "answers to compute"  # a job logs this once it knows what is left to do
LOAD = """
import sys, time, kvcomp
load, start = kvcomp.load_results, time.perf_counter()
print(len(load(sys.argv[1])), time.perf_counter() - start)
"""
Record = dict[str, Any]


@dataclass
class Run:
    output: str = ""
    seconds: float = 0
    peak_mb: float = 0
    resumed_mb: float = 0  # the peak until the job had resumed


@dataclass
class Tree:
    name: str
    source: Path
    work: Path

    @property
    def out(self) -> Path:
        return self.work / self.name / "results"

    def python(self, *arguments: str, stop_when_resumed: bool = False) -> Run:
        paths = os.pathsep.join([str(self.work / self.name / "site"), str(self.source)])
        run, start = Run(), time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=self.work,
            env=os.environ | {"PYTHONPATH": paths},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            threading.Thread(target=watch_memory, args=(process, run), daemon=True).start()
            for line in process.stdout or ():
                run.output += line
                if RESUMED in line:
                    run.resumed_mb = run.peak_mb
                    if stop_when_resumed:
                        process.kill()
                        return run
        if process.returncode:
            raise RuntimeError(f"{self.name} failed:\n{run.output}")
        run.seconds = time.perf_counter() - start
        return run

    def sweep(self, stop_when_resumed: bool = False) -> Run:
        words = [f"press={PRESSES}", f"ratio={RATIOS}", "model.name=model", f"out={self.out}"]
        words += ["benchmark=ruler", "benchmark.path=ruler.jsonl"]
        return self.python("-m", "kvcomp", "-m", *words, stop_when_resumed=stop_when_resumed)

    def install(self) -> None:
        """Put the tree's configs where an installed kvcomp has them, before any that is."""
        package = self.work / self.name / "site" / "kvcomp"
        shutil.copytree(self.source / "kvcomp", package)
        shutil.copytree(self.source / "configs", package / "configs")


def watch_memory(process: "subprocess.Popen[str]", run: Run) -> None:
    try:
        watched = psutil.Process(process.pid)
        while process.returncode is None:
            run.peak_mb = max(run.peak_mb, watched.memory_info().rss / 1e6)
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        return


def save_model(folder: Path) -> None:
    """It is never asked anything, so that the store is what is timed."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "</s>": 1}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=3, num_hidden_layers=1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def questions(per_task: int) -> dict[str, Record]:
    """By their sample id."""
    draw = random.Random(0)
    return {
        f"{task}-{number}": {
            "task": task,
            "context": f"Text {number} of {task}. " + "The grass is green. " * 10,
            "question": f"What are all the special magic numbers for key-{draw.getrandbits(64):x} "
            "mentioned in the provided text? ",
            "answer_prefix": "They are",
            "answer": [str(draw.randrange(10**6, 10**7)) for _ in range(1 + index % 4)],
        }
        for index, task in enumerate(TASKS)
        for number in range(per_task)
    }


def rows(cells: list[Record], digests: Record, asked: Record, fidelity: bool) -> Iterator[Record]:
    """In a job's order. With fidelity, a row is written when it ends and again when measured."""
    draw = random.Random(0)
    for sample_id, digest in digests.items():
        question = asked[sample_id]
        for cell in cells:
            kept = 1 - cell["ratio"]
            row = {
                "cell": cell["cell"],
                "digest": digest,
                "sample_id": sample_id,
                "context_id": digest,
                "task": question["task"],
                "question": question["question"],
                "references": question["answer"],
                "details": {"wording": "data", "truncated_tokens": 0},
                "prediction": f" {draw.randrange(10**7)}." + " The grass is green." * 5,
                "context_tokens": 3900,
                "kept_fraction": kept,
                "cache_bytes": int(5e8 * kept),
                "peak_cache_bytes": int(5.1e8 * kept),
                "mean_cache_bytes": 5.05e8 * kept,
                "evicts_while_decoding": False,
                "generated_tokens": 30,
                "stop_reason": "end_token",
                "score": float(draw.random() < kept),
            }
            yield row
            if fidelity:
                yield row | {"kl_divergence": draw.random(), "top1_agreement": draw.random()}


def fill(tree: Tree, asked: Record, fidelity: bool) -> None:
    """Add every row to the file that the stopped command began."""
    [path] = (tree.out / "records").glob("*.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    cells = [record for record in records if record["kind"] == "cell"]
    [digests] = [record["digests"] for record in records if record["kind"] == "samples"]
    with path.open("a") as file:
        for row in rows(cells, digests, asked, fidelity):
            file.write(json.dumps({"kind": "row", "time": time.time(), **row}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", type=Path, help="a new folder; it takes about 1 GB for each tree")
    parser.add_argument("--tree", action="append", help="NAME=CLONE; default: this clone")
    parser.add_argument("--per-task", type=int, default=500, help="questions in each of 13 tasks")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fidelity", action="store_true", help="write each row twice")
    options = parser.parse_args()
    work = options.work.absolute()
    named = [x.partition("=") for x in options.tree or [f"now={Path(__file__).parents[1]}"]]
    trees = [Tree(name, Path(source).absolute(), work) for name, _, source in named]

    work.mkdir(parents=True)
    save_model(work / "model")
    asked = questions(options.per_task)
    (work / "ruler.jsonl").write_text("".join(json.dumps(x) + "\n" for x in asked.values()))
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def note(tree: Tree, name: str, value: float) -> None:
        figures[name][tree.name].append(value)
        print(f"{tree.name}: {name}: {value:.1f}", file=sys.stderr, flush=True)

    empty_mb = {}
    for tree in trees:
        tree.install()
        empty_mb[tree.name] = tree.sweep(stop_when_resumed=True).resumed_mb
        fill(tree, asked, options.fidelity)
        note(tree, "first command after new rows, s (one run)", tree.sweep().seconds)
    for _ in range(options.rounds):
        for tree in trees:
            load = tree.python("-c", LOAD, str(tree.out))
            count, seconds = load.output.split()[-2:]
            idle = tree.sweep()
            if int(count) != 100 * len(asked) or f" 0 {RESUMED}" not in idle.output:
                raise RuntimeError(f"{tree.name} lacks rows: it loaded {count}.\n{idle.output}")
            note(tree, "load_results, s", float(seconds))
            note(tree, "load_results, peak MB", load.peak_mb)
            note(tree, "command with nothing to do, s", idle.seconds)
            note(tree, "resume, MB above an empty folder's", idle.resumed_mb - empty_mb[tree.name])

    print(f"{f'{100 * len(asked):,} rows':44}", *(f"{tree.name:>10}" for tree in trees))
    for name, values in figures.items():
        print(f"{name:44}", *(f"{median(values[tree.name]):10.1f}" for tree in trees))


if __name__ == "__main__":
    main()
