import pandas as pd
import pytest

from kvcomp.evaluation.benchmarks.file import File

TEXTS = ["north", "south", "east"]

LOGGED = {"message": {"content": "A reply that was logged."}}


@pytest.fixture
def read(jsonl, tokenizer):
    def read(*questions, **options):
        rows = [{"context": "c", "question": "q", "choices": c, "answer": a} for c, a in questions]
        return File(path=jsonl("a.jsonl", rows), **options).samples(tokenizer)

    return read


def rights(samples):
    return [x.references for x in samples]


@pytest.mark.parametrize("answer", ["south", " South", "B", "b", "(B)", 1, "1E+00", 1.0, ["B"]])
@pytest.mark.parametrize(
    "choices",
    [
        TEXTS,
        str(TEXTS),
        {"text": TEXTS, "label": list("ABC")},
        {"A": "north", "B": "south", "C": "east", "D": None},
        [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)],
    ],
    ids=["list", "printed", "two lists", "mapping", "records"],
)
def test_an_answer_names_a_choice_by_text_letter_or_index(read, choices, answer):
    sample, _ = read((choices, answer), (choices, 0))
    assert (sample.choices, sample.references) == (TEXTS, ["south"])


def test_own_labels_and_several_answers(read):
    numbered = {"text": TEXTS, "label": ["1", "2", "3"]}
    samples = read((numbered, "1"), (TEXTS, [0, 2]), (TEXTS, None))
    assert rights(samples) == [["north"], ["north", "east"], []]


def test_an_answer_with_two_meanings_is_settled_by_the_other_rows_or_an_option(read):
    doubtful = (["1", "2", "4"], 2)
    with pytest.raises(ValueError, match=r"line 1: .*\['2'\] .*format=text.*\['4'\] .*=index"):
        read(doubtful)
    assert rights(read(doubtful, (TEXTS, 0))) == [["4"], ["north"]]
    assert rights(read(doubtful, (TEXTS, "east"))) == [["2"], ["east"]]
    assert rights(read(doubtful, answer_format="index")) == [["4"]]
    with pytest.raises(ValueError, match="answer_format=letter"):
        read((["B", "A"], "A"))


@pytest.mark.parametrize(("choices", "answer"), [([10, 2, 0], "0.0"), (["10.0", "2.0", "0.0"], 0)])
def test_a_number_in_another_spelling_is_not_just_taken_for_an_index(read, choices, answer):
    with pytest.raises(ValueError, match="may mean"):
        read((choices, answer))
    assert rights(read((choices, answer), answer_format="text")) == [[str(choices[2])]]


def test_indices_from_one_are_never_misread_in_silence(read):
    assert rights(read((TEXTS, 0), (TEXTS, 1))) == [["north"], ["south"]]
    for other in (2, "east"):
        with pytest.raises(ValueError, match=r"line 1: .*from 0 or from 1.*=index_from_1"):
            read((TEXTS, 1), (TEXTS, other))
    assert rights(read((TEXTS, 1), answer_format="index")) == [["south"]]
    with pytest.raises(ValueError, match=r"line 2: .*answer_format=index_from_1"):
        read((TEXTS, 1), (TEXTS, 3))
    samples = read((TEXTS, 1), (TEXTS, 3), answer_format="index_from_1")
    assert rights(samples) == [["north"], ["east"]]


@pytest.mark.parametrize(
    ("choices", "answer", "options", "message"),
    [
        (TEXTS, "west", {}, "line 1: the answer 'west' is not .* 3 choices"),
        (TEXTS, -1, {}, "line 1: the answer '-1' is not"),
        (TEXTS, "B", {"answer_format": "text"}, "is not the text of"),
        ("north|south", "A", {}, "line 1: 'choices' must be a list.*columns.choices=false"),
        (["north"], "A", {}, "line 1: .* only one choice"),
        (["north", " "], "A", {}, "line 1: .* an empty choice"),
        ({"text": TEXTS, "label": ["A", "B"]}, "A", {}, "line 1: .* label for each choice"),
        (TEXTS, "A", {"temperature": 0.5}, "temperature is for answers that the model writes"),
        (TEXTS, "A", {"metric": "contains"}, "metric is for answers that the model writes"),
        (None, "A", {"answer_format": "letter"}, "has no choices"),
    ],
)
def test_a_bad_question_is_refused(read, choices, answer, options, message):
    with pytest.raises(ValueError, match=message):
        read((choices, answer), columns={"choices": "choices"}, **options)


def test_a_bad_row_among_good_ones_is_refused_though_the_column_is_not_named(read):
    with pytest.raises(ValueError, match="line 1: 'choices' must be a list"):
        read(("north|south", "A"), (TEXTS, "A"))


@pytest.mark.parametrize("choices", [4, "4", [LOGGED], [LOGGED, LOGGED]])
def test_a_column_of_that_name_with_another_purpose_must_be_turned_off(read, choices):
    with pytest.raises(ValueError, match=r"line 1: 'choices' .*columns\.choices=false"):
        read((choices, "B"))
    assert read((choices, "B"), columns={"choices": False}) == read((None, "B"))


@pytest.mark.parametrize(
    ("choices", "options"),
    [("north|south", {}), (TEXTS, {"metric": "contains"}), (TEXTS, {"stop_strings": "."})],
)
def test_choices_are_not_dropped_unless_the_user_says_so(read, choices, options):
    with pytest.raises(ValueError, match=r"benchmark\.columns\.choices=false"):
        read((choices, "B"), **options)


def test_a_row_that_has_lost_its_choices_is_refused(read):
    with pytest.raises(ValueError, match="line 2: the answer B names a choice"):
        read((TEXTS, "B"), (None, "B"))
    assert rights(read((TEXTS, "B"), (None, "west"))) == [["south"], ["west"]]


def test_the_column_can_be_ignored(read):
    assert read((TEXTS, "B"), columns={"choices": False}) == read((None, "B"))


def test_options_for_written_answers_leave_choices_alone(read, caplog):
    caplog.set_level("INFO")
    chosen, *written = read((TEXTS, "B"), ([], "B"), temperature=1, repeats=2, stop_strings="x")
    assert [chosen] == read((TEXTS, "B"))
    assert [(x.id, x.references) for x in written] == [("2-0", ["B"]), ("2-1", ["B"])]
    assert "1 of 2 rows" in caplog.text and "have no choices" in caplog.text


def test_a_column_for_each_choice(tmp_path, tokenizer):
    path = tmp_path / "a.csv"
    path.write_text("question,C,B,A,answer\nq,east,south,north,C\nq,,None,0,B\n")
    samples = File(path=path, columns={"choices": list("ABC")}).samples(tokenizer)
    assert [x.choices for x in samples] == [TEXTS, ["0", "None"]]
    assert rights(samples) == [["east"], ["None"]]
    path.write_text("question,A,B,C,answer\nq,north,,east,C\n")
    with pytest.raises(ValueError, match=r"row 2: 'A, B, C' has an empty choice"):
        File(path=path, columns={"choices": list("ABC")}).check()


def test_a_context_or_a_question_is_enough(tokenizer):
    frame = pd.DataFrame({"stem": ["Go"], "choices": [TEXTS], "answer": ["A"]})
    [asked] = File(path=frame, columns={"question": "stem"}).samples(tokenizer, 100)
    assert (asked.context, asked.question) == ("", "Go")
    with pytest.raises(ValueError, match=r"question is missing.*columns\.question=false"):
        File(path=frame, columns={"context": "stem"}).check()
    [ended] = File(path=frame, columns={"context": "stem", "question": False}).samples(tokenizer)
    assert (ended.context, ended.question) == ("Go", "")


def test_a_conversation_that_ends_with_a_reply_needs_a_question():
    said = [{"role": "user", "content": "Which pier?"}, {"role": "assistant", "content": "3"}]
    with pytest.raises(ValueError, match="ends with a reply"):
        File(path=pd.DataFrame({"context": [said]}), columns={"question": False}).check()


def test_the_longest_choice_has_room(tokenizer, positions):
    row = {"context": "x" * 500, "question": "q", "choices": ["a", "b" * 90], "answer": "a"}
    [sample] = File(path=pd.DataFrame([row]), truncation="end").samples(tokenizer, 300)
    assert 290 < positions(sample) + 90 <= 300
