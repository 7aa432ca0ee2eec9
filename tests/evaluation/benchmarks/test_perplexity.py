import gzip
from itertools import accumulate

import datasets
import pandas as pd
import pytest
import tokenizers
import transformers

from kvcomp.evaluation.benchmarks.perplexity import Perplexity

NUMBERS = " ".join(map(str, range(300)))
MIXED = "".join(f"Boat {n} leaves at dawn.\n\n  汉字😀 é<|im_end|>{n * n}\n" for n in range(40))


@pytest.fixture(scope="module")
def merging():
    """A tokenizer whose tokens are words, parts of words, and parts of characters."""
    core = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    core.train_from_iterator([MIXED], vocab_size=275, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)


def of(*texts, **options):
    return Perplexity(path=pd.DataFrame({"text": texts}), **options)


def pairs(samples):
    return [(x.context, x.continuation) for x in samples]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcdefghijkl", [("abcd", "ef"), ("ghij", "kl")]),
        ("abcdefg", [("abcd", "ef"), ("cdef", "g")]),
        ("abcdefghij", [("abcd", "ef"), ("efgh", "ij")]),
        ("abc", [("ab", "c")]),
        (" a\n", [(" a", "\n")]),
    ],
)
def test_windows_follow_one_another_to_the_end_of_the_text(tokenizer, text, expected):
    samples = of(text, context_tokens=4, continuation_tokens=2).samples(tokenizer)
    assert pairs(samples) == expected
    assert {(x.question, x.max_new_tokens, x.use_chat_template) for x in samples} == {
        ("", 0, False)
    }


@pytest.mark.parametrize("length", [7, 20, 61])
def test_a_cut_divides_no_token_and_no_character(merging, length):
    def ids(text):
        return merging.encode(text)

    samples = of(MIXED, context_tokens=length, continuation_tokens=9).samples(merging)
    *pieces, _ = (x.context + x.continuation for x in samples)
    assert MIXED.startswith("".join(pieces))
    last = samples[-1].context + samples[-1].continuation
    assert MIXED.endswith(last) and len("".join(pieces) + last) >= len(MIXED) - 4
    for x in samples:
        assert length - 5 <= len(ids(x.context)) <= length and 0 < len(ids(x.continuation)) <= 9
        assert ids(x.context) + ids(x.continuation) == ids(x.context + x.continuation)


@pytest.mark.parametrize("limit", [20, 64, None])
def test_streamed_windows_fit_the_model_and_join_to_give_the_text(merging, limit):
    samples = of(MIXED, streamed_chunk_size=8).samples(merging, limit)
    assert "".join(x.context for x in samples) == MIXED
    assert {(x.streamed_chunk_size, x.continuation) for x in samples} == {(8, None)}
    sizes = [len(merging.encode(x.context)) for x in samples]
    assert limit - 8 <= max(sizes) <= limit if limit else len(sizes) == 1


def test_a_last_streamed_window_has_a_token_to_predict(tokenizer):
    samples = of("abcdefghi", context_tokens=4, streamed_chunk_size=2).samples(tokenizer)
    assert [x.context for x in samples] == ["abcd", "efg", "hi"]


@pytest.mark.parametrize(
    ("options", "limit", "sizes"),
    [
        ({}, None, (2048, 256)),
        ({}, 8192, (2048, 256)),
        ({}, 1024, (764, 256)),
        ({}, 104, (50, 50)),
        ({"context_tokens": 90}, 104, (90, 10)),
        ({"continuation_tokens": 90}, 104, (10, 90)),
    ],
)
def test_the_default_lengths_give_way_to_the_models_limit(tokenizer, options, limit, sizes):
    first = of(NUMBERS * 3, **options).samples(tokenizer, limit)[0]
    assert (len(first.context), len(first.continuation)) == sizes


def test_a_higher_limit_only_adds_windows(tokenizer):
    benchmark = of(NUMBERS, MIXED, context_tokens=200, continuation_tokens=50)
    every = benchmark.samples(tokenizer)
    drawn = [benchmark.samples(tokenizer, limit=n) for n in (1, 3, 8)]
    assert list(map(len, drawn)) == [1, 3, 8] and len({x.id for x in every}) == len(every)
    assert all(x in b for a, b in zip(drawn, [*drawn[1:], every], strict=True) for x in a)
    assert drawn[1] != benchmark.samples(tokenizer, limit=3, seed=1)


def test_files_folders_and_tables_give_the_same_windows(tmp_path, jsonl, tokenizer):
    texts = {"a.txt": "One text.\n", "deep/b.raw": "And\nanother.", "deep/c.md.gz": "A third."}
    for name, text in {**texts, ".hidden": "No.", "empty.txt": ""}.items():
        path = tmp_path / "books" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = text.replace("\n", "\r\n").encode("utf-8-sig")
        path.write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    rows = [{"id": name, "Body": text} for name, text in texts.items()]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")

    expected = Perplexity(path=tmp_path / "books").samples(tokenizer)
    assert {x.id: x.context + x.continuation for x in expected} == {
        f"{name}-1": text for name, text in texts.items()
    }
    assert Perplexity(path=f"{tmp_path}/books/*/*").samples(tokenizer) == expected[1:]
    for path in (jsonl("a.jsonl", rows), tmp_path / "a.csv", datasets.Dataset.from_list(rows)):
        assert Perplexity(path=path, columns={"text": "body"}).samples(tokenizer) == expected


def test_a_table_of_one_column_has_no_delimiter(tmp_path, tokenizer):
    texts = ["ls | wc", "a; b|", "c,\td"]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.csv", index=False)
    samples = Perplexity(path=tmp_path / "a.csv").samples(tokenizer)
    assert [x.context + x.continuation for x in samples] == texts


def test_short_texts_are_pointed_out_and_can_be_joined(tokenizer, caplog):
    lines = ["a", "", None, "Two.", "Three."]
    caplog.set_level("INFO")
    assert [x.id for x in of(*lines).samples(tokenizer)] == ["4-1", "5-1"]
    assert "1 of 3 texts of the DataFrame are too short" in caplog.text
    assert "at most 1024 tokens" in caplog.text and "join_texts" in caplog.text
    with pytest.raises(ValueError, match=r"before any press runs.*join_texts"):
        of(*lines, streamed_chunk_size=8).samples(tokenizer)
    assert len(of(*lines, "A much longer line.", streamed_chunk_size=8).samples(tokenizer)) == 3
    [joined] = of(*lines, join_texts=True).samples(tokenizer)
    assert joined.context + joined.continuation == "a\n\nTwo.\n\nThree."


def test_long_tokens_still_fill_a_window():
    words = [f"{n:040} " for n in range(200)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    by_word = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    samples = of("".join(words), context_tokens=60, continuation_tokens=30).samples(by_word)
    whole = ["", *accumulate(words)]
    assert pairs(samples) == [
        (whole[b].removeprefix(whole[a]), "".join(words[b:c]))
        for a, b, c in [(0, 60, 90), (90, 150, 180), (120, 180, 200)]
    ]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([NUMBERS], {"context_tokens": 200}, "limit of 100 leaves room for 96"),
        ([NUMBERS], {"context_tokens": 0}, "context_tokens must be a whole number"),
        ([NUMBERS], {"streamed_chunk_size": 96}, "scored before any press runs"),
        ([NUMBERS], {"streamed_chunk_size": 8, "continuation_tokens": 8}, "not both"),
        ([NUMBERS], {"columns": {"text": "body"}}, "columns.text is 'body', but .*: text"),
        (["Fine.", ["a"]], {}, r"row 2 \(index 1\): 'text' must be text"),
        ([" "], {}, "has no text"),
        (["a"], {}, "no text that is long enough"),
    ],
)
def test_what_cannot_be_measured_is_refused(tokenizer, texts, options, message):
    with pytest.raises(ValueError, match=message):
        of(*texts, **options).samples(tokenizer, 100)


def test_a_row_without_the_column_is_named(jsonl):
    path = jsonl("a.jsonl", [{"text": "Fine."}, {"body": "Lost."}])
    with pytest.raises(ValueError, match=r"line 2: .*benchmark\.columns\.text.*has: body"):
        Perplexity(path=path).check()
