"""Every task of every benchmark with a right answer, and in a sweep whose model writes that."""

import json
from importlib.resources import files

import hydra
import pytest
import torch
from omegaconf import OmegaConf

import kvcomp
from kvcomp.errors import FailedWorkError
from kvcomp.evaluation.benchmarks.base import drawn
from kvcomp.evaluation.benchmarks.longbench import LongBench
from kvcomp.evaluation.benchmarks.needle import Needle
from kvcomp.evaluation.benchmarks.registry import built_in_tasks
from kvcomp.evaluation.benchmarks.synthetic import Synthetic
from kvcomp.evaluation.results.plots import lines as overview
from tests.support.tiny import tiny_model, tiny_tokenizer

PROSE, CHINESE = "Gulls follow the old ferry home", "海鸥跟着渡船回家"
FUNCTION = "def tide(hour):\n    return hour % 12 + 1"
FENCED = f"Here it is:\n```python\n{FUNCTION}\n```"
KEY, OPTIONS = "5e6b7b90-710d-4953", ["Dover", "Calais", "Ostend", "Hull"]
CLOZE = {"<mask-0>": "Ann Lee"}
# By task: the references in the data, and a right reply. Any other task takes `PROSE` for both.
ANSWERS = {
    **dict.fromkeys(["multifieldqa_zh", "dureader", "vcsum", "lsht"], ([CHINESE], CHINESE)),
    **dict.fromkeys(["longbook_qa_chn", "qa_chn"], ([CHINESE], f"{CHINESE}。")),
    **dict.fromkeys(["trec", "triviaqa", "samsum"], ([PROSE], f" {PROSE}\nNext: a bus")),
    **dict.fromkeys(["lcc", "repobench-p"], (["    return x"], "    return x\n\ndef g():")),
    **dict.fromkeys(["passkey", "number_string", "math_find", "mf"], (["71432"], " 71432.")),
    **dict.fromkeys(["longbook_choice_eng", "choice_eng"], (["Calais"], "**B**")),
    **dict.fromkeys(["kv_retrieval", "kv", "prefix_suffix"], ([KEY], f"`{KEY}`")),
    **dict.fromkeys(["vt", "cwe", "niah_multivalue"], (["FITJT", "VGCAO"], " VGCAO, FITJT.")),
    **dict.fromkeys(["repoqa", "repoqa_and_kv"], ([FUNCTION], FENCED)),
    "passage_count": (["12"], "12"),
    "passage_retrieval_en": (["Paragraph 7"], "Paragraph 7"),
    "passage_retrieval_zh": (["段落7"], "段落7"),
    "longbench_v2": (["B"], "The correct answer is (B)"),
    "longdialogue_qa_eng": (["THE BRIDE", "Beatrix Kiddo"], " Beatrix Kiddo."),
    "code_debug": (["Calais"], " B"),
    "code_run": (["-4"], " -4.\n\nThis is"),
    "math_calc": (["4", "8", "3"], " [1, 4, 8, 3]"),
    "shortdep_cloze": ([json.dumps(CLOZE)], f" {CLOZE}\n\nIn this retelling"),
    "quality": (["(B) Calais"], " B"),
    "longhealth": (["Calais"], "The correct answer is B: Calais."),
    "space_digest": (["60%"], " 60%"),
    "book_sum_sort": (["2, 3, 1"], " 2, 3, 1"),
    "math500": ([r"\frac{1}{2}"], r"So it is $\boxed{0.5}$."),
    "aime25": ([r"336^\circ"], r"\boxed{m + n = 336}"),
    "file": (["It has 3*6=<<3*6=18>>18 seats.\n#### 18"], "3 rows of 6 make 18."),
}


def original_row(name, task, context, references):
    """In the schema that the benchmark's authors publish."""
    one, asked = references[0], {"context": context, "input": "Which?", "options": OPTIONS}
    if name.startswith("longbench") and name != "longbench_v2":
        return asked | {"answers": references, "all_classes": [one, "Hull"], "length": 9}
    if name == "scbench":
        kind = {"summary_with_needles": "summary", "repoqa_and_kv": "repoqa"}.get(task)
        turn = asked | {"answer": references if task == "vt" else one, "task": f"scbench_{kind}"}
        return {"context": context, "lang": "python", "repo": "r", "multi_turns": [turn]}
    if name == "ruler":
        openings = {"niah": "What is the special number?", "qa": "Answer the question based on it."}
        question = openings.get(task.partition("_")[0], "Question: Which?")
        return {"input": context + question, "answer_prefix": " Answer:", "outputs": references}
    if name == "zero_scrolls":
        ends = {"document_end_index": len(context), "query_end_index": len(context) + 4}
        return {
            "input": f"{context}Who? Answer:",
            "output": one,
            "truncation_seperator": "",
            **ends,
        }
    if name == "quality":
        question = {"question": "Which?", "options": OPTIONS, "gold_label": 2}
        return {"article": context, "questions": [question]}
    if name == "longhealth":
        options = {f"answer_{x}": port for x, port in zip("abcde", [*OPTIONS, "Cork"], strict=True)}
        question = {"question": "Which?", "correct": "Calais", **options}
        return {"patient_01": {"texts": {"text_0": context}, "questions": [question]}}
    if name == "infinitebench":
        return asked | {"answer": references}
    choices = {f"choice_{x}": option for x, option in zip("ABCD", OPTIONS, strict=True)}
    problem = {"problem": context} if name in ("math500", "aime25") else {"context": context}
    return problem | choices | {"question": "Which?", "answer": one}


def prepared_row(name, task, context, references):
    """A copy's prompt ends in a cue, and it has only the letter of a choice."""
    references = ["B"] if references == ["Calais"] else references
    row = {"context": context, "question": "Which?", "answer_prefix": "It is", "length": 9}
    if name.startswith("longbench") and name != "longbench_v2":
        return row | {"answers": references, "all_classes": [references[0], "Hull"]}
    return row | {"answer": references if name in ("ruler", "infinitebench") else references[0]}


def model_that_replies(replies, otherwise):
    """It writes `replies[i]` as one token if its prompt holds `§i§`, and then it ends."""
    tokenizer, count = tiny_tokenizer(), len(replies)
    signs = [f"§{index}§" for index in range(count)]
    tokenizer.add_tokens([*signs, *dict.fromkeys([*replies, otherwise])])
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "num_key_value_heads": 4}
    model = tiny_model(attention="sdpa", max_position_embeddings=2048, **sizes)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    written = tokenizer.convert_tokens_to_ids([*replies, otherwise])
    attention = model.model.layers[0].self_attn
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embeddings[:, -1], embeddings[written, -2] = 1, 1
        head[written[-1], -1], head[tokenizer.eos_token_id, -2] = 1, 1e7
        for index, sign in enumerate(tokenizer.convert_tokens_to_ids(signs)):
            embeddings[sign, index] = head[written[index], index] = 1
            attention.v_proj.weight[index, index], attention.o_proj.weight[index, index] = 1, 1e4
    return {"model": model, "tokenizer": tokenizer}


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "overview_png", lambda table: b"")

    def run(name, *words, replies=(), otherwise="Nobody knows"):
        words = [f"benchmark={name}", "press=none", "fidelity=false", *words]
        model = model_that_replies(replies, otherwise)
        return kvcomp.run_sweep(*words, **model, out=tmp_path / "out")

    return run


SCHEMAS = [
    *(
        (x, original_row)
        for x in built_in_tasks()
        if x not in ("needle", "phone_book", "synthetic", "tool_use", "longmemeval")
    ),
    *((x, prepared_row) for x in ("infinitebench", "longbench", "loogle", "aime25")),
]


def rows_and_replies(name, row_of):
    """Two rows for each task, of which the first has the sign of its right reply."""
    replies, rows = [], []
    for index, task in enumerate(built_in_tasks()[name]):
        references, reply = ANSWERS.get(task, ([PROSE], f" {PROSE}"))
        replies.append(reply)
        for context in (f"A text §{index}§ ends.\n", "Another text.\n"):
            row = row_of(name, task, context, references)
            rows.append(row if name == "longhealth" else row | {"task": task})
    return rows, replies


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda x: f"{x[0]}-{x[1].__name__}")
def test_a_right_answer_gets_full_marks_and_a_wrong_one_none(jsonl, tokenizer, schema):
    rows, replies = rows_and_replies(*schema)
    config = OmegaConf.load(files("kvcomp.configs") / f"benchmark/{schema[0]}.yaml")
    benchmark = hydra.utils.get_class(config._target_)(path=jsonl("rows.jsonl", rows))
    for sample, reply in zip(benchmark.samples(tokenizer)[::2], replies, strict=True):
        assert benchmark.score(reply, sample) == pytest.approx(1), sample.task
        assert benchmark.score("Nobody knows", sample) < 0.3, sample.task


@pytest.mark.slow
@pytest.mark.parametrize(("name", "row_of"), SCHEMAS)
def test_a_sweep_gives_full_marks_to_a_right_answer_only(sweep, jsonl, name, row_of):
    rows, replies = rows_and_replies(name, row_of)
    path = jsonl("rows.jsonl", rows)
    found = sweep(name, f"benchmark.path={path}", "benchmark.max_new_tokens=3", replies=replies)
    is_right = found.prediction != "Nobody knows"
    assert dict(zip(found.task[is_right], found.score[is_right], strict=True)) == pytest.approx(
        dict.fromkeys(built_in_tasks()[name], 1)
    )
    assert len(found) == 2 * is_right.sum() and found.score[~is_right].max() < 0.3
    is_own = row_of is original_row and name not in ("ruler", "zero_scrolls")
    wording = None if name == "file" else "kvcomp" if is_own else "data"
    assert {details.get("wording") for details in found.details} == {wording}


@pytest.mark.parametrize("kind", [Needle, pytest.param(Synthetic, marks=pytest.mark.slow)])
def test_generated_tasks_give_full_marks_to_a_right_answer(sweep, tokenizer, kind):
    samples = kind(lengths=1000, repeats=1).samples(tokenizer)
    reply = " ".join(reference for sample in samples for reference in sample.references)
    found = sweep(kind.name, "benchmark.lengths=1000", "benchmark.repeats=1", otherwise=reply)
    assert set(found.task) == set(built_in_tasks()[kind.name]) and set(found.score) == {1}


@pytest.mark.parametrize(
    ("name", "prefix", "reference", "reply"),
    [
        ("longbench_v2", "The correct answer is", "B", " (B)"),
        ("aime25", r"The result is \boxed{", "70", "70}."),
    ],
)
def test_a_reply_goes_on_from_the_opening_in_its_prefix(
    sweep, jsonl, name, prefix, reference, reply
):
    row = {"context": "c", "question": "q", "answer_prefix": prefix, "answer": reference}
    path = f"benchmark.path={jsonl('rows.jsonl', [row])}"
    assert sweep(name, path, "benchmark.max_new_tokens=3", otherwise=reply).score.item() == 1


@pytest.mark.parametrize(
    ("name", "task", "reference", "words", "message"),
    [
        ("aime25", "aime25", "two or three", [], "aime25-0-0 .* is not a number"),
        ("zero_scrolls", "space_digest", "most", [], "has no percentage"),
        ("longbench_v2", "longbench_v2", "1", [], r"1 of the 1 rows .*\['1'\]"),
        ("longbench", "trec", "Dover\nHull", [], "cannot tell a right answer"),
        ("infinitebench", "longbook_sum_eng", CHINESE, [], "cannot tell a right answer"),
        ("ruler", "qa_1", "", [], "cannot tell a right answer"),
        ("file", "file", "A", ["benchmark.metric=squad_f1"], "benchmark.metric"),
    ],
)
def test_a_reference_that_no_answer_meets_is_refused_before_any_is_written(
    sweep, jsonl, compressed, name, task, reference, words, message
):
    path = jsonl("rows.jsonl", [original_row(name, task, "c", [reference]) | {"task": task}])
    with pytest.raises(FailedWorkError, match=message):
        sweep(name, f"benchmark.path={path}", "benchmark.max_new_tokens=3", *words)
    assert not compressed


def test_published_data_runs_though_the_limit_draws_one_of_its_few_odd_rows(sweep, jsonl):
    lines = ["x = 1  # one", *["x = 1"] * 19]
    path = jsonl("lcc.jsonl", [original_row("longbench", "lcc", "a\nb\n", [x]) for x in lines])
    samples = LongBench(path=path).all_samples()
    seed = next(x for x in range(200) if drawn(samples, 1, x) == [samples[0]])
    found = sweep("longbench", f"benchmark.path={path}", "limit=1", f"seed={seed}")
    assert list(found.sample_id) == ["lcc-0"]


def test_choices_with_nothing_to_compress_are_refused(sweep, jsonl):
    row = {"question": "Which port?", "choices": OPTIONS, "answer": "B"}
    path = f"benchmark.path={jsonl('rows.jsonl', [row])}"
    with pytest.raises(FailedWorkError, match=r"no press could change its score.*query_aware=true"):
        sweep("file", path)
    assert sweep("file", path, "query_aware=true").context_tokens.item() > len(row["question"])
