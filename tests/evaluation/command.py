"""The kvcomp command, run in this process on a tiny model and a small benchmark."""

import json
import random
import string
from pathlib import Path

import kvcomp
from kvcomp.evaluation.cli import main
from kvcomp.evaluation.launch.plan import plan
from kvcomp.evaluation.sweep.model import Model
from kvcomp.evaluation.sweep.options import ModelOptions

USER = Path(__file__).parent / "user"


def samples(contexts=2, questions=2, length=80, **fields):
    def text(seed, size):
        return "".join(random.Random(seed).choices(string.ascii_letters + " ", k=size))

    return [
        {
            "id": f"{context}-{question}",
            "task": "needle",
            "context": text(context, length + 7 * context),
            "question": text(f"{context} {question}", 5 + 3 * question),
            "references": list("abcdef"),
            "max_new_tokens": 5,
            **fields,
        }
        for context in range(contexts)
        for question in range(questions)
    ]


def saved_model(folder, **kwargs):
    """As a job has it, before any weights are read."""
    options = {"name": str(folder), "revision": None, "device": "cpu", "dtype": "float32"}
    return Model(ModelOptions.model_construct(**options, kwargs=kwargs, chat_template_kwargs={}))


class Command:
    def __init__(self, folder, model, capsys):
        self.folder, self.model, self._capsys = folder, model, capsys
        self.summarizes = False
        self.use(samples())

    def use(self, rows):
        self.samples = rows
        (self.folder / "samples.json").write_text(json.dumps(rows))

    def arguments(self, *overrides, out="out"):
        own = any(word.startswith("benchmark=") for word in overrides)
        listed = ["benchmark=listed", "benchmark.path=samples.json"]
        named = any(word.startswith(("model=", "model.name=")) for word in overrides)
        return [
            f"--config-dir={USER}",
            f"out={self.folder / out}",
            *([] if named else [f"model.name={self.model}"]),
            *([] if own else listed),
            *overrides,
        ]

    def plan(self, *overrides):
        """The jobs, of which none runs."""
        return plan(self.arguments(*overrides)).jobs

    def run(self, *overrides, out="out"):
        """The exit code. What was printed is in `stdout` and `stderr`."""
        code = main(self.arguments(*overrides, out=out))
        self.stdout, self.stderr = self._capsys.readouterr()
        return code

    def __call__(self, *overrides, out="out"):
        """The results of a run that must succeed."""
        assert self.run(*overrides, out=out) == 0, self.stderr
        return self.results(out)

    def results(self, out="out"):
        return kvcomp.load_results(self.folder / out)

    def records(self, kind, out="out"):
        """Every finished line of this kind, read without the store's code."""
        files = (self.folder / out).glob("records/*.jsonl")
        lines = [line for file in files for line in file.read_text().split("\n")[:-1]]
        return [record for record in map(json.loads, lines) if record.get("kind") == kind]
