"""Multiple choice and perplexity in a sweep, against the stock model under a mask."""

import json
import math

import pytest
import torch

import kvcomp
from presses import KnormPress
from tests.evaluation.command import samples
from tests.support.reference import reference_logits
from tests.support.runs import kept_sets

OPEN, CLOSE = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
CHOICES = ["A", "B", "a much longer choice"]
PLAIN = {"question": "", "references": [], "use_chat_template": False}


def evictions_of(pipe, context, ratio, **arguments):
    compressed = pipe.compress(context, press=KnormPress(ratio), **arguments)
    return [(compressed.num_tokens, kept_sets(pipe.model, compressed.to_cache(pipe.model)))]


def summed(pipe, before, text, evictions):
    """The tiny tokenizer has a token for each byte."""
    ids, count = torch.tensor(pipe.tokenizer.encode(before + text)), len(text)
    scores = reference_logits(pipe.model, ids, evictions).log_softmax(-1)[-count - 1 : -1]
    return scores.gather(1, ids[-count:, None]).sum().item()


def rows(command, *overrides):
    by_id = {sample["id"]: sample for sample in command.samples}
    return [(row, by_id[row.sample_id]) for row in command(*overrides).itertuples()]


@pytest.mark.parametrize("prefix, space", [("", ""), ("Answer:", " ")])
def test_the_likeliest_choice_is_the_prediction(command, pipe, compressed, prefix, space):
    command.use(samples(choices=CHOICES, references=["B"], answer_prefix=prefix))
    found = rows(command, "press=knorm", "ratio=0.75")
    assert [len(presses) for _, presses in compressed] == [2, 2]
    for row, sample in found:
        before = OPEN + sample["context"] + sample["question"] + CLOSE + prefix
        evictions = evictions_of(pipe, sample["context"], row.ratio)
        totals = {x: summed(pipe, before, space + x, evictions) for x in CHOICES}
        for total, choice in zip(row.choice_log_likelihoods, CHOICES, strict=True):
            assert total == pytest.approx(totals[choice], abs=1e-4 * len(choice))
        assert row.prediction == max(CHOICES, key=totals.get)
        assert row.score == (row.prediction == "B")
        assert row.normalized_accuracy == (max(CHOICES, key=lambda x: totals[x] / len(x)) == "B")
    assert {row.score for row, _ in found} == {0, 1}
    assert any(row.score != row.normalized_accuracy for row, _ in found)


def test_choices_without_a_label_are_judged_by_fidelity(command):
    command.use(samples(1, choices=CHOICES, references=[]))
    results = command("press=knorm", "ratio=0.75")
    assert results["score"].isna().all()
    assert (results["kl_divergence"] > 1e-3).tolist() == [False, False, True, True]


def test_the_perplexity_of_a_continuation(command, pipe):
    command.use(samples(questions=1, continuation="what follows it", **PLAIN))
    found = rows(command, "press=knorm", "ratio=0.5")
    for row, sample in found:
        evictions = evictions_of(pipe, sample["context"][:-1], row.ratio, use_chat_template=False)
        total = summed(pipe, sample["context"], "what follows it", evictions)
        assert (row.scored_tokens, row.scored_bytes) == (15, 15)
        assert row.loss == pytest.approx(-total / 15, abs=1e-4)
        assert row.perplexity == pytest.approx(math.exp(row.loss))
        assert row.bits_per_byte == pytest.approx(row.loss / math.log(2))
        assert math.isnan(row.kl_divergence)
    assert len({round(row.loss, 3) for row, _ in found}) == 4


def test_a_streamed_text_sees_earlier_chunks_as_the_press_has_left_them(command, pipe):
    """StreamingLLM keeps the first 4 tokens and the latest 8, after each chunk of 16."""
    command.use(samples(questions=1, streamed_chunk_size=16, **PLAIN))
    for row, sample in rows(command, "press=streaming_llm", "budget=12"):
        text, evictions = sample["context"], []
        if row.press != "none":
            ends = range(16, len(text), 16)
            evictions = [(n, {x: [[0, 1, 2, 3, *range(n - 8, n)]] for x in range(3)}) for n in ends]
            assert row.kept_fraction == pytest.approx(12 / len(text))
        assert row.scored_tokens == row.scored_bytes == len(text) - 1
        per_token = 3 * 2 * 2 * 16 * 4  # layers, KV heads, key and value, channels, bytes
        held = len(text) if row.press == "none" else 12 + 16
        assert row.peak_cache_bytes == pytest.approx(held * per_token, rel=0.02)  # + positions
        total = summed(pipe, text[0], text[1:], evictions)
        assert row.loss == pytest.approx(-total / (len(text) - 1), abs=1e-4)


def test_the_perplexity_benchmark_on_a_text_file(command, pipe):
    command.summarizes = True
    text = " ".join(sample["context"] for sample in samples(3, 1))[:200]
    (command.folder / "book.txt").write_text(text)
    sizes = ["benchmark.context_tokens=80", "benchmark.continuation_tokens=20"]
    results = command("benchmark=perplexity", "benchmark.path=book.txt", *sizes, "press=none")
    assert results["log_likelihood"].iloc[0] == pytest.approx(
        summed(pipe, text[:80], text[80:100], ()), abs=20e-4
    )
    assert "perplexity" in command.stdout


def test_a_text_of_two_tokens_is_left_out(command):
    (command.folder / "texts.csv").write_text("text\nab\nabcdefghij\n")
    results = command("benchmark=perplexity", "benchmark.path=texts.csv", "press=none")
    assert results["sample_id"].tolist() == ["2-1"]
    assert "1 of 2 texts" in command.stderr


@pytest.mark.real
@pytest.mark.parametrize("query_aware", [False, True])
def test_a_space_before_a_choice_is_tokenised_with_it(command, smollm, query_aware):
    start, end = "Some facts.", " The capital of France is"
    ids = torch.tensor(smollm.tokenizer.encode(f"{start}{end} Paris"))
    with torch.no_grad():
        stock = smollm.model(ids[None]).logits[0, -2].log_softmax(-1)[ids[-1]].item()
    splits = [(start + end, ""), (f"{start}{end} ", ""), (start, f"{end} ")]

    class Capitals(kvcomp.Benchmark):
        def samples(self):
            plain = {"choices": ["Paris", "Lyon"], "use_chat_template": False}
            return [kvcomp.Sample(str(n), "x", *x, "Paris", **plain) for n, x in enumerate(splits)]

    words = ["press=none", f"query_aware={query_aware}"]
    results = kvcomp.run_sweep(*words, out="out", model=smollm, benchmark=Capitals())
    found = [totals[0] for totals in results["choice_log_likelihoods"]]
    for context, question in splits[1:]:
        options = {"question": question, "query_aware": query_aware, "use_chat_template": False}
        found += smollm.log_likelihood(context, ["Paris"], **options)
    assert found == pytest.approx([stock] * 5, abs=1e-4)


def test_a_choices_column_and_a_rerun_that_computes_nothing(command, compressed):
    lines = [
        {"context": x["context"], "question": x["question"], "choices": CHOICES, "answer": 1}
        for x in samples()
    ]
    (command.folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = ["benchmark=file", "benchmark.path=quiz.jsonl", "benchmark.answer_format=index"]
    results, prefills = command(*words, "press=knorm"), len(compressed)
    assert results["score"].tolist() == (results["prediction"] == "B").tolist()
    assert command(*words, "press=knorm")["prediction"].equals(results["prediction"])
    assert len(compressed) == prefills


@pytest.mark.parametrize(
    "fields, option, message",
    [
        ({"choices": CHOICES}, "seed=0", "Sample '0-0' of needle: its reference 'a' is not"),
        ({"choices": ["a", ""]}, "seed=0", "each of its `choices` must be some text"),
        ({"continuation": "", **PLAIN}, "seed=0", "its `continuation` is empty"),
        ({"continuation": "x", **PLAIN}, "cost=true", "cost=true times the writing of answers"),
        ({"streamed_chunk_size": 8, "references": []}, "seed=0", "scored as it stands"),
        ({"streamed_chunk_size": 8, **PLAIN}, "fidelity=true", "fidelity is for a context"),
        ({"streamed_chunk_size": 8, **PLAIN}, "diagnostics=true", "diagnostics is for a context"),
    ],
)
def test_what_cannot_be_scored_is_refused(command, compressed, fields, option, message):
    command.use(samples(**fields))
    assert command.run("press=knorm", option) != 0
    assert message in command.stderr and not compressed
