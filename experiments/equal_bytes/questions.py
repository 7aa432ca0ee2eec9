"""Write the study's questions: `python -m experiments.equal_bytes.questions SQUAD OUT.jsonl`.

A context is a section of a SQuAD article, with codes and lists of words hidden between its
paragraphs. Only questions that the uncompressed model answers correctly are kept, as a press cannot
lose an answer that the model never had.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

import kvcomp

Row = dict[str, Any]
_TUNING_ARTICLES = 3  # the first of the file. The figures come from the others.
_CANDIDATES = 4  # SQuAD questions that are tried for each one that is wanted
_PLACES = ("library", "garage", "bakery", "museum", "harbour", "theatre", "stadium", "cellar")
_WORDS = {
    "fruit": ("apple", "pear", "plum", "cherry", "lemon", "peach", "grape", "mango"),
    "animal": ("dog", "cat", "horse", "sheep", "goat", "rabbit", "fox", "mouse"),
}


def sections(articles: list[Row], words: int) -> Iterator[list[Row]]:
    """Runs of paragraphs of about so many words, from each article in turn."""

    def of(article: Row) -> Iterator[list[Row]]:
        section: list[Row] = []
        for paragraph in article["paragraphs"]:
            section.append(paragraph)
            if sum(len(x["context"].split()) for x in section) >= words:
                yield section
                section = []

    return (x for turn in zip_longest(*map(of, articles)) for x in turn if x is not None)


def candidates(section: list[Row], squad_questions: int, rng: random.Random) -> list[Row]:
    paragraphs, rows = [x["context"].strip() for x in section], []
    for line, row in _hidden(rng):
        paragraphs.insert(rng.randrange(len(paragraphs) + 1), line)
        rows.append(row)
    asked = [item for paragraph in section for item in paragraph["qas"]]
    for item in rng.sample(asked, min(squad_questions, len(asked))):
        answers = sorted({answer["text"] for answer in item["answers"]})
        rows.append(_row("squad", item["question"], "", answers, tokens=24))
    return [row | {"context": "\n\n".join(paragraphs)} for row in rows]


def _hidden(rng: random.Random) -> Iterator[tuple[str, Row]]:
    """A line for the context, and the question that it answers."""
    places = iter(rng.sample(_PLACES, 6))
    for task, noun in [("number", "phone number"), ("string", "password")] * 3:
        value = str(rng.randrange(10**6, 10**7)) if task == "number" else rng.randbytes(9).hex()
        subject = f"{noun} of the {next(places)}"
        row = _row(task, f"What is the {subject}?", f"The {subject} is", [value], len(value) + 2)
        yield f"The {subject} is {value}.", row
    for kind, words in _WORDS.items():
        most, *others = rng.sample(words, 5)
        middle = [most] * 14 + others  # with a smaller lead, SmolLM2-135M can only guess
        rng.shuffle(middle)
        listed = ", ".join([others[0], *middle, others[1]])  # so that neither end gives it away
        question = f"Which {kind} occurs most often in the list of {kind}s?"
        row = _row("counting", question, f"The {kind} that occurs most often is the", [most], 2)
        yield f"Here is a list of {kind}s: {listed}.", row


def _row(task: str, question: str, prefix: str, answers: list[str], tokens: int) -> Row:
    asked = {"question": question, "answer_prefix": prefix, "max_new_tokens": tokens}
    return {"task": task, "answer": answers, **asked}


def answered(rows: pd.DataFrame, model: str) -> pd.Series:
    """Whether the uncompressed model's answer contains the right one."""
    with tempfile.TemporaryDirectory() as folder:
        rows.to_json(path := Path(folder, "candidates.jsonl"), orient="records", lines=True)
        data = "benchmark=file", f"benchmark.path={path}", "benchmark.metric=contains"
        results = kvcomp.run_sweep(
            *data, "press=none", f"model.name={model}", out=Path(folder, "r")
        )
    return rows["id"].isin(results.loc[results["score"] == 1, "sample_id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path, help="a file in SQuAD's layout")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contexts", type=int, default=16)
    parser.add_argument("--words", type=int, default=350, help="of SQuAD in a context, at least")
    parser.add_argument("--squad-questions", type=int, default=6, help="for a context, at most")
    parser.add_argument("--tuning", action="store_true", help="take the articles kept for tuning")
    options = parser.parse_args()
    articles = json.loads(kvcomp.read_text(options.squad))["data"]
    part = slice(_TUNING_ARTICLES) if options.tuning else slice(_TUNING_ARTICLES, None)
    found = []
    for number, section in enumerate(
        islice(sections(articles[part], options.words), options.contexts)
    ):
        rng = random.Random(f"{options.tuning}/{options.words}/{number}")
        own = candidates(section, _CANDIDATES * options.squad_questions, rng)
        found += [row | {"id": f"{options.words}-{number}-{i}"} for i, row in enumerate(own)]
    if not found:
        parser.error(f"No article in that part of {options.squad} has {options.words} words.")
    rows = pd.DataFrame(found)
    is_answered = answered(rows, options.model)
    print(is_answered.groupby(rows["task"]).agg(["sum", "count"]))
    rows = rows[is_answered]
    is_spare = rows.groupby(["context", "task"]).cumcount() >= options.squad_questions
    rows = rows[~is_spare | (rows["task"] != "squad")]
    rows.to_json(options.out, orient="records", lines=True)
    print(f"Wrote {len(rows)} questions to {options.out}.")


if __name__ == "__main__":
    main()
