"""Each rule on a case worked out from its definition."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcomp.evaluation.benchmarks.registry import built_in_tasks, check_metrics, score_row

CLOZE = {"<mask-0>": "Ann Lee", "<mask-1>": "Rome"}
CASES = [
    ("needle/needle", " 1234567.", ["1234567"], 1),
    ("needle/needle", " 123456", ["1234567"], 0),
    ("ruler/vt", "abc and XYZ", ["ABC", "DEF", "xyz", "GHI"], 0.5),
    ("ruler/niah_single_1", "12\x0034", ["1234"], 0),
    ("zero_scrolls/qasper", "Łódź, Straße 2×2", ["lodz strasse 2x2"], 1),
    ("zero_scrolls/musique", "北京", ["北海"], 0.5),
    ("longbench/qasper", "The red, red fox", ["a red fox"], 0.8),
    ("longbench/triviaqa", "\n\nParis\nLondon", ["Paris"], 1),
    ("longbench/samsum", "Ann came home\nmore words", ["Ann came home"], 1),
    ("longbench/gov_report", "", ["Text."], 0),
    ("longbench/passage_count", "7, or 07, or 8, or 7", ["7"], 0.5),
    ("longbench/lcc", "\n# note\n  x = 1\ny", ["x = 1"], 0.83),
    ("longbench/lcc/indel", "abcd", ["acbd"], 0.75),
    ("longbench_v2/longbench_v2", "The correct answer is **(B)**", ["B"], 1),
    ("longbench_v2/longbench_v2", "The correct answer is A. The correct answer is B", ["B"], 0),
    ("infinitebench/math_calc", "[3, 5, 0, 9]", [3, 5, 7, 9], 0.5),
    ("infinitebench/math_calc", "3 5", [["3", "5"]], 1),
    ("infinitebench/code_run", "9" * 5000, ["4"], 0),
    ("infinitebench/longbook_choice_eng", "I think the answer is: B", ["B"], 1),
    ("infinitebench/longdialogue_qa_eng", "Sam", ["ACE", "SAM"], 0),
    ("loogle/shortdep_qa", "one two six seven eight", ["one two three four"], 0.5),
    ("loogle/shortdep_qa/rouge_2", "one two six", ["one two three"], 0.5),
    ("loogle/shortdep_qa/bleu_1", "one two", ["one two three four"], math.exp(-1)),
    ("loogle/shortdep_qa/bleu_4", "a b c d x", ["a b c d e"], 0.5),
    ("loogle/shortdep_cloze", "{'<mask-0>': 'Ann', '<mask-1>': 'Rome'}", [CLOZE], 0.5),
    ("loogle/shortdep_cloze/partial_match", '{"<mask-0>": "Ann"}', [CLOZE], 0.5),
    ("loogle/shortdep_cloze", "{'<mask-1>': 'Ro' + 'me'}", [CLOZE], 0),
    ("loogle/shortdep_cloze", "[" * 5000, [CLOZE], 0),
    ("zero_scrolls/qmsum", "x y z w", ["x y w z"], (1 * 1 / 3 * 3 / 4) ** (1 / 3)),
    ("zero_scrolls/quality", "Clearly (B), not A", ["(B) it rains"], 1),
    ("zero_scrolls/space_digest", "About 60% or 1%", ["80%"], 0.25),
    ("zero_scrolls/space_digest", "Most", ["80%"], 0),
    ("zero_scrolls/book_sum_sort", "Order: 2, 1, 3", ["1, 2, 3"], 2 / 3),
    ("zero_scrolls/book_sum_sort", "1, 2, 2", ["1, 2, 3"], 0),
    ("scbench/kv", "it is AB", ["ab"], 0),
    ("scbench/vt", "aa", ["AA", "BB", "CC"], 0.33),
    ("scbench/many_shot", "n", ["No"], 0),
    ("aime25/aime25", r"\boxed{1} no: \boxed{\textbf{(070)}}", ["70"], 1),
    ("aime25/aime25", r"\boxed{\frac{7}{0}} 70", ["70"], 0),
    *[
        ("aime25/aime25", rf"\boxed{{{x}}}", [r"140^{\circ}"], 1)
        for x in ("140°", r"140^\circ", "m+n = 137+3 = 140", r"140 \text{ cm}^2", r"\$140.")
    ],
    *[
        ("aime25/aime25", rf"\boxed{{{x}}}", ["140"], 0)
        for x in ("-140", "140^2", "140!", r"140\pi", "140i", r"x=3 \text{ or } x=140", "n<=140")
    ],
    ("file/any", "So 2 * 600 = $1,200.", ["It is 2*600=<<2*600=1200>>1200\n#### 1,200"], 1),
    ("file/any/squad_f1", "18 less 2 is 16.", ["3*6=18\n#### 18"], 0),
    ("file/any/exact_match", "#### 18\nI checked it 2 times.", ["3*6=18\n#### 18"], 1),
    ("file/any/contains", "It is 18, in 3 rows.", ["3*6=18\n#### 18\nThe answer is: 18"], 1),
    ("file/any/exact_match", r"Thus \boxed{x+1}.", [r"We expand, and get $\boxed{x + 1}$."], 1),
    ("file/any", r"\boxed{\frac{1}{2}}", [r"It is \boxed{2}"], 0),
    *[
        ("file/any", rf"\boxed{{{given}}}", [rf"So it is \boxed{{{expected}}}."], score)
        for given, expected, score in [
            ("70{,}000", "70000", 1),
            (r"\$70\,000", r"70,\!000", 1),
            (r"\left( 1, \dfrac{1}{2} \right)", r"(1,\frac12)", 1),
            ("even", r"\text{Even}", 1),
            (r"x = \frac{1}{2}", r"\frac{1}{2}", 1),
            (r"\frac{2}{1}", r"\frac{1}{2}", 0),
            (r"-\frac{1}{2}", r"\frac{1}{2}", 0),
            (r"\frac{1}{23}", r"\frac{12}{3}", 0),
            ("x-y", "x+y", 0),
            (r"\sqrt{2}", "2", 0),
            (r"2\pi", "2", 0),
            ("2^3", "2", 0),
            (r"\text{Area: } 25 \text{ cm}^2", "25", 1),
            (r"\text{It is } -5", "5", 0),
            (r"18 \text{ eggs}", "18", 1),
        ]
    ],
    ("file/any", "Notes 4", ["#### 4 Notes"], 1),
    ("math500/math500", r"\boxed{2} so \boxed{\dfrac{2}{4}}", [r"\frac{1}{2}"], 1),
    ("math500/math500", r"\boxed{\{2, 1\}} and \boxed{3", [r"\{1,2\}"], 1),
    ("math500/math500", r"\boxed{\frac{1}{3}}", [r"\frac{1}{2}"], 0),
    ("math500/math500", r"\boxed{10\%}", ["10"], 1),
    ("math500/math500", "It is 2.", ["2"], 0),
    ("file/any", "在厦门大学", ["厦门大学。"], 8 / 9),
    ("file/any", "35", ["3.5"], 0),
    ("file/any", "3", ["-3"], 0),
    ("file/any/squad_f1", "35", ["3.5"], 1),
    ("file/any", "A.", ["a"], 1),
    ("file/any", "+", ["+"], 1),
    ("file/any/exact_match", "The CAFÉ’s", ["cafe\u0301's"], 1),
    ("file/any/contains", "It was in 1987-1990.", ["1990"], 1),
    ("file/any/contains", "It has 420 seats.", ["42"], 0),
    *[
        ("file/any/exact_match", "1250.5", [x], 1)
        for x in ("1,250.50", "1250,5", "1.250,5", "1\xa0250,5", "1.2505E+03", "１２５０.５")
    ],
]


@pytest.mark.parametrize(
    ("name", "prediction", "references", "expected"), CASES, ids=range(len(CASES))
)
def test_rule(name, prediction, references, expected):
    benchmark, task, *metric = name.split("/")
    details = {"metric": metric[0]} if metric else {}
    assert score_row(benchmark, task, prediction, references, details) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("task", "reply", "references", "official", "in_a_sweep"),
    [
        ("code_debug", "B", ["B"], 0, 1),
        ("code_debug", " Option B: repack", ["repack", "B"], 0, 1),
        ("code_debug", "`repack`", ["repack", "B"], 0, 1),
        ("code_debug", "repack_all", ["repack", "B"], 0, 0),
        ("code_debug", "B or C", ["B"], 0, 0),
        ("code_debug", " C. B is fine", ["B"], 0, 0),
        ("longbook_choice_eng", "Answer: C", ["C"], 0, 1),
        ("longbook_choice_eng", "Based on it, (C)", ["B"], 1, 0),
        ("longbook_choice_eng", "A dog.", ["A dog", "C"], 0, 1),
        ("longdialogue_qa_eng", " the Bride's", ["THE BRIDE"], 0, 1),
        ("longdialogue_qa_eng", " Grace", ["ACE"], 0, 0),
        ("code_run", " **7**", ["7"], 0, 1),
        ("code_run", " 7 + 2 = 9", ["7"], 0, 0),
        ("code_run", " 7 + 2 = 9", ["9"], 1, 1),
        ("kv_retrieval", "**ab-12**", ["ab-12"], 0, 1),
        ("kv_retrieval", "ab-123", ["ab-12"], 0, 0),
        ("math_calc", "[1, 3, -1, 0]", ["[3, -1, 5, 6]"], 0, 0.5),
    ],
)
def test_a_reply_is_read_as_its_prompt_invites(task, reply, references, official, in_a_sweep):
    assert score_row("infinitebench", task, reply, references, {}) == official
    assert score_row("infinitebench", task, reply, references, {"wording": "data"}) == in_a_sweep


@pytest.mark.parametrize(
    "name",
    [
        "file/x",
        "ruler/qa_1",
        "longbench/hotpotqa",
        "longbench/qmsum",
        "longbench/lcc",
        "infinitebench/longbook_qa_eng",
        "zero_scrolls/squality",
        "scbench/qa_eng",
    ],
)
def test_the_best_reference_counts(name):
    assert score_row(*name.split("/"), "old mill", ["new bridge", "old mill"], {}) == pytest.approx(
        1
    )


def test_classification_spares_the_entry_after_a_removal():
    def score(*classes):
        return score_row("longbench", "trec", "ab", ["ab"], {"all_classes": classes})

    assert (score("a", "ab", "b"), score("a", "b", "ab")) == (1, 0.5)


def test_a_prediction_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    details = {"all_classes": ["x"], "lang": "python", "functions": ["x y"]}
    references = {"shortdep_cloze": CLOZE, "quality": "A", "space_digest": "5%"}
    for benchmark, tasks in built_in_tasks().items():
        for task in tasks:
            reference = references.get(
                task, "Paragraph 987654321987" if "passage" in task else "987654321987"
            )
            details["subtask"] = task.partition("_")[0]
            for text in (
                code,
                f"\\boxed{{{code}}}",
                f"\\boxed{{\\text{{{code}}}}}",
                "=1",
                "<script>",
            ):
                assert score_row(benchmark, task, text, [reference], details) < 0.2
    assert not (tmp_path / "ran").exists()


def test_maths_can_be_scored_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        scored = pool.submit(score_row, "math500", "math500", r"\boxed{0.5}", [r"\frac12"], {})
    assert scored.result() == 1


@pytest.mark.parametrize(
    ("language", "function"),
    [
        ("python", "def f(a, b):\n    return a + b"),
        ("cpp", "int f(int a) { return a + 1; }"),
        ("go", "func f(a int) int { return a + 1 }"),
        ("java", "int f(int a) { return a + 1; }"),
        ("rust", "fn f(a: i32) -> i32 { a + 1 }"),
        ("typescript", "function f(a: number) { return a + 1; }"),
    ],
)
def test_repoqa_takes_the_first_function_in_a_fenced_block(language, function):
    def score(text):
        details = {"lang": language, "functions": ["a b c d e", function]}
        return score_row("scbench", "repoqa", text, [function], details)

    later = function.replace("f(", "g(")
    assert score(f"Here:\n```\n\n```\n```{language}\n{function}\n{later}\n```\nDone.") == 1
    assert score(f"{function}\n{later}") == 0  # unfenced, all of it is compared


def test_meteor_counts_stems_and_synonyms():
    try:
        check_metrics("loogle", ["shortdep_qa"], "meteor")
    except FileNotFoundError as error:
        pytest.skip(str(error))
    score = score_row("loogle", "shortdep_qa", "cats auto", ["cat car"], {"metric": "meteor"})
    assert score == pytest.approx(1 - 0.5 * (1 / 2) ** 3)  # all words match, in one chunk


def test_unknown_names_list_the_valid_ones():
    with pytest.raises(ValueError, match=r"Did you mean 'longbench'.*aime25, file"):
        score_row("longbnch", "trec", "", ["x"], {})
    with pytest.raises(ValueError, match=r"Unknown ruler task 'x'.*qa_1, qa_2"):
        score_row("ruler", "x", "", ["x"], {})
