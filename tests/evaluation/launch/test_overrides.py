"""What is typed as text arrives as that text, and what is typed as a list is an axis."""

import pytest
from omegaconf import OmegaConf

from kvcomp.evaluation.launch import overrides


def values(word):
    item = overrides.parse(overrides.quoted(word))
    found = list(item.sweep_iterator()) if item.is_sweep_override() else [item.value()]
    plain = [getattr(value, "text", value) for value in found]
    return OmegaConf.to_container(OmegaConf.create(plain), resolve=True)


@pytest.mark.parametrize(
    "text",
    [
        "In one word, which pier?",
        "yes,no",
        "Who's there",
        '"Hamlet" is by whom?',
        "'Tis so",
        "[1]",
        "{a:b}",
        "007",
        "true",
        "range(1,3)",
        r"Is ${HOME} \${x} or \\${",
        " two\nlines = 2, é\\",
    ],
)
def test_a_question_is_taken_literally(text):
    assert values(f"benchmark.question={text}") == [text]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("benchmark.question='a, b','c'", ["a, b", "c"]),
        ("benchmark.question=null", [None]),
        ("benchmark.columns.question=q1,q2", ["q1", "q2"]),
        ("benchmark.path=it's.csv,données (1).csv", ["it's.csv", "données (1).csv"]),
        ("benchmark.path=a,b [2].csv", ["a,b [2].csv"]),
        ("benchmark.tasks=qasper, trec", ["qasper", "trec"]),
        ("benchmark.stop_strings=Q,A", ["Q,A"]),
        ("benchmark.stop_strings=[Q,A]", [["Q", "A"]]),
        ("+press.cue=Now, say it again", ["Now, say it again"]),
        ("press.window_size=range(1, 3)", [1, 2]),
    ],
)
def test_other_values(word, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a,b [2].csv").touch()
    assert values(word) == expected


def test_the_model_is_asked_the_question_as_typed(command):
    question = 'In short, what\'s ${this} "text"?\\'
    (command.folder / "a,b.txt").write_text("A notice.")
    words = "benchmark.path=a,b.txt", f"benchmark.question={question}", "benchmark.max_new_tokens=1"
    results = command("benchmark=file,file", "press=none", *words)
    assert results["question"].str.strip().tolist() == [question]
