import json
import logging
import sys
from pathlib import Path

import matplotlib as mpl
import pytest
from markdown_it import MarkdownIt

from tests.manual import servers
from tests.manual.commands import ROOT, run

pytestmark = [pytest.mark.manual, pytest.mark.real]

_PROSE = "The ferry leaves at 7:40 from pier 3, and the gulls follow it to the island. "
_ROW = {"context": _PROSE, "input": "Which pier?", "answers": ["3"], "all_classes": ["3", "4"]}
_QUESTION = {"id": "1", "question": "Which pier?", "answers": [{"text": "3"}]}
_ARTICLE = {"title": "Ferry", "paragraphs": [{"context": _PROSE * 4, "qas": [_QUESTION]}]}
_CHOICE = {"question": "Pier?", "options": list("1234"), "gold_label": 3, "difficult": 1}
_FIVE = {f"answer_{letter}": str(number) for number, letter in enumerate("abcde")}
_PATIENT = {
    "name": "Mudi Gafeba",
    "texts": {"text_0": _PROSE},
    "questions": [{"No": 0, "question": "Pier?", "correct": "3", **_FIVE}],
}
FILES = {
    "QuALITY.v1.0.1/QuALITY.v1.0.1.htmlstripped.dev": json.dumps(
        {"article": _PROSE, "questions": [_CHOICE]}
    ),
    "LongHealth/data/benchmark_v5.json": json.dumps({"patient_01": _PATIENT}),
    "mine.jsonl": json.dumps({"context": _PROSE, "question": "Which pier?", "answer": "3"}),
    "questions.jsonl": json.dumps({"context": _PROSE * 12, "question": "Pier?", "answer": "3"}),
    "mine.csv": f'Body,Question,Gold\n"{_PROSE}",Which pier?,3\n',
    "report.txt": _PROSE,
    "book.txt": _PROSE * 20,
    "pride_and_prejudice.txt": _PROSE * 20,
    "dev-v1.1.json": json.dumps({"data": [_ARTICLE]}),
    "predictions.jsonl": json.dumps(_ROW | {"pred": "3"}),
    "LongBench/data/qasper.jsonl": json.dumps(_ROW),
    "LongBench/data/trec.jsonl": json.dumps(_ROW),
    "LongBench/data/trec_e.jsonl": json.dumps(_ROW | {"length": 16}),
    "LongBench/config/dataset2prompt.json": json.dumps(
        dict.fromkeys(["qasper", "trec"], "{context}\n{input}")
    ),
}
# Folders that a page reads, and another page made.
FOLDERS = {
    "results/first": "kvcomp press=keydiff,snapkv ratio=0.5 out=results/first",
    "results/mine": "kvcomp benchmark=file benchmark.path=mine.jsonl out=results/mine",
}


def blocks_of(page):
    tokens = MarkdownIt().parse(page.read_text())
    return [x for x in tokens if x.type in ("fence", "code_block") and x.info != "text"]


PAGES = [x for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(x)]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.path_importer_cache, ".", raising=False)  # it was another page's folder
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    mpl.use("agg")
    for name, text in FILES.items():
        write(name, text)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))  # where inspect_ai keeps its traces
    yield
    servers.stop_all()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_blocks_run(page, readers_folder, model_folder):
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        for folder, command in FOLDERS.items():
            if folder in block.content.replace(f"out={folder}", "") and not Path(folder).exists():
                run(command, model_folder)
        language, _, title = block.info.partition(" title=")
        if title:
            write(json.loads(title), block.content)
        elif language == "python":
            exec(compile(servers.redirected(block.content), page.name, "exec"), names)
        else:
            assert language == "console"
            for line in block.content.replace("\\\n", " ").splitlines():
                run(servers.redirected(line), model_folder)
