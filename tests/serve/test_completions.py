"""`/v1/completions`, against the stock model and the reference."""

import json

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.evaluation.serve import completions
from tests.support.engine import shapes_fed, slow
from tests.support.reference import assert_equal_logits, reference_greedy, reference_logits
from tests.support.serving import serving
from tests.support.tiny import VOCABULARY, random_ids, tiny_model, tiny_tokenizer

IDS = random_ids(30)
SCORING = {"prompt": IDS.tolist(), "echo": True, "logprobs": 2, "max_tokens": 0}


def streaming_llm():
    """After `length` tokens, it keeps what `kept_after` says."""
    return kvcomp.ProtectedPress(p.StreamingLLMPress(budget=8, n_sink=2))


def kept_after(length):
    return length, {layer: [[0, 1, *range(length - 6, length)]] for layer in range(3)}


@pytest.fixture(scope="module")
def plain():
    model, tokenizer = tiny_model(attention="sdpa"), tiny_tokenizer()
    with serving(model, tokenizer, backend="sdpa") as server:
        server.model, server.tokenizer = model, tokenizer
        yield server


def post(server, **body):
    return server.http.post("/completions", json={"temperature": 0, **body})


def complete(server, **body):
    response = post(server, **body)
    assert response.status_code == 200, response.text
    return response.json()


def assert_scores(logprobs, logits, ids, first):
    """Those before the token `first` are null, and the others are the reference's."""
    expected = logits.log_softmax(-1)[first - 1 : len(ids) - 1]
    assert logprobs["token_logprobs"][:first] == logprobs["top_logprobs"][:first] == [None] * first
    own = expected.gather(1, ids[first:, None])[:, 0]
    assert_equal_logits(torch.tensor(logprobs["token_logprobs"][first:]), own)
    tops = [list(top.values())[:2] for top in logprobs["top_logprobs"][first:]]
    assert_equal_logits(torch.tensor(tops), expected.topk(2).values)


def test_texts_and_ids_are_continued_as_the_model_does(plain):
    texts = ["A fox", "I", "A fox jumps."]  # the second has no token to compress
    batch = [plain.tokenizer.encode(text) for text in texts]
    assert len(batch[1]) == 1
    expected = [reference_greedy(plain.model, torch.tensor(ids), (), 3) for ids in batch]
    expected = plain.tokenizer.batch_decode(expected, skip_special_tokens=True)
    for prompt in (texts, batch):
        reply = complete(plain, prompt=prompt, max_tokens=3, n=2)
        found = [(x["index"], x["text"], x["finish_reason"]) for x in reply["choices"]]
        assert found == [(index, expected[index // 2], "length") for index in range(6)]
        assert [reply["usage"][f"{x}_tokens"] for x in ("prompt", "completion")] == [18, 18]
    for prompt in (texts[0], batch[0]):
        [choice] = complete(plain, prompt=prompt, max_tokens=3, echo=True)["choices"]
        assert choice["text"] == texts[0] + expected[0]


def test_a_text_never_becomes_a_special_token(plain):
    text = f"é{plain.tokenizer.eos_token}"
    [choice] = complete(plain, **{**SCORING, "prompt": text})["choices"]
    assert choice["text"] == text and choice["logprobs"]["tokens"][2:] == list(text[1:])
    assert choice["logprobs"]["text_offset"] == [0, *range(len(text))]  # é takes two tokens


def test_a_long_echo_is_scored_a_chunk_at_a_time(plain, monkeypatch):
    monkeypatch.setattr(completions, "FORCED_AT_ONCE", 12)
    lengths = []
    with plain.model.lm_head.register_forward_hook(lambda *x: lengths.append(x[2].shape[1])):
        [choice] = complete(plain, **{**SCORING, "max_tokens": 2})["choices"]
    assert lengths == [12, 12, 5, 1, 1]
    ids = torch.cat([IDS, torch.tensor(reference_greedy(plain.model, IDS, (), 2))])
    assert_scores(choice["logprobs"], reference_logits(plain.model, ids), ids, first=1)


@pytest.mark.slow
def test_an_end_token_has_its_log_probability(model):
    """lm-eval drops the last entry, which would otherwise be its continuation's."""
    [model.generation_config.eos_token_id] = reference_greedy(model, IDS, (), 1)
    with serving(model, tiny_tokenizer(), backend="sdpa") as server:
        [choice] = complete(server, **{**SCORING, "max_tokens": 5})["choices"]
    assert choice["finish_reason"] == "stop"
    assert len(choice["logprobs"]["token_logprobs"]) == len(IDS) + 1


@pytest.mark.slow
def test_a_stream_joins_to_the_whole_reply_and_a_seed_repeats_it(plain):
    body = {"prompt": "Hi", "temperature": 1, "seed": 3, "n": 2, "echo": True, "logprobs": 1}
    first, second = (x["text"] for x in complete(plain, **body)["choices"])
    stop = next(x for x in first[4:] if x.isascii() and x not in first[2:4])
    reply = complete(plain, **body, stop=stop)
    assert first != second and reply["choices"][0]["text"] == first[: first.index(stop, 2)]
    assert reply["choices"][0]["finish_reason"] == "stop"
    response = post(plain, **body, stop=stop, stream=True, stream_options={"include_usage": True})
    *events, done = (x.removeprefix("data: ") for x in response.text.split("\n\n")[:-1])
    *chunks, last = map(json.loads, events)
    assert done == "[DONE]" and last["usage"] == reply["usage"] and len(chunks) > 4
    *_, unasked, _, _ = post(plain, **body, stop=stop, stream=True).text.split("\n\n")
    assert json.loads(unasked.removeprefix("data: "))["usage"] == reply["usage"]
    for whole in reply["choices"]:
        own = [x for chunk in chunks for x in chunk["choices"] if x["index"] == whole["index"]]
        assert {**own[-1], "text": "".join(x["text"] for x in own)} == whole


def test_under_a_press_only_what_follows_the_context_is_scored(model):
    shapes = shapes_fed(model)
    with serving(model, tiny_tokenizer(), streaming_llm(), backend="sdpa") as server:
        refusal = post(server, **SCORING)
        assert refusal.status_code == 400 and "kvcomp-lm-eval" in refusal.text and not shapes
        other = torch.cat([IDS[:20], IDS[:4]])
        prompts = [IDS.tolist(), other.tolist()]
        reply = complete(server, **{**SCORING, "prompt": prompts}, context_tokens=20)
        assert shapes[0] == (1, 20)  # the two share their prefill
        written = complete(server, prompt=IDS.tolist(), max_tokens=1, logprobs=0)
    for choice, ids in zip(reply["choices"], [IDS, other], strict=True):
        assert_scores(choice["logprobs"], reference_logits(model, ids, [kept_after(20)]), ids, 21)
    names = "context_tokens", "kept_fraction", "completion_tokens"
    assert [reply["usage"][name] for name in names] == [20, 8 / 20, 0]
    assert written["usage"]["context_tokens"] == 29
    best = reference_logits(model, IDS, [kept_after(29)])[-1].log_softmax(-1).max()
    [score] = written["choices"][0]["logprobs"]["token_logprobs"]
    assert_equal_logits(torch.tensor(score), best)


@pytest.mark.slow
def test_each_chunk_is_scored_on_what_the_press_kept_of_the_earlier_ones(model):
    settings = {"backend": "sdpa", "prefill_chunk_size": 10}
    with serving(model, tiny_tokenizer(), streaming_llm(), **settings) as server:
        [choice] = complete(server, **SCORING)["choices"]
        assert post(server, **{**SCORING, "prompt": IDS[:11].tolist()}).status_code == 400
    logits = reference_logits(model, IDS, [kept_after(10), kept_after(20)])
    assert_scores(choice["logprobs"], logits, IDS, first=1)


@pytest.mark.parametrize(
    "press, settings",
    slow((None, {"bits": 4}), (p.DecodingPress(p.KnormPress(), 2, 4), {"prefill_chunk_size": 15})),
)
def test_a_prompt_that_would_feel_no_compression_is_not_scored(model, press, settings):
    with serving(model, tiny_tokenizer(), press, **settings) as server:
        refusal = post(server, **SCORING)
    assert refusal.status_code == 400 and "uncompressed" in refusal.text


@pytest.mark.parametrize(
    "family, press, bits",
    slow(
        ("qwen3_5_text", None, None),
        ("gemma3_text", p.SnapKVPress(0.5), 8),
        ("llama", p.QuestPress(budget=64, dense_layers=0), None),
        ("llama", p.KIVIPress(), None),
    ),
)
def test_a_prompt_of_one_token_leaves_nothing_to_compress(family, press, bits):
    model, tokenizer = tiny_model(family, "sdpa"), tiny_tokenizer()
    with serving(model, tokenizer, press, bits=bits) as server:
        reply = complete(server, prompt=IDS[:1].tolist(), max_tokens=4, skip_special_tokens=False)
    assert reply["choices"][0]["text"] == tokenizer.decode(reference_greedy(model, IDS[:1], (), 4))
    assert reply["usage"]["context_tokens"] == 0


@pytest.mark.parametrize(
    "body, named",
    [
        ({"prompt": [5, VOCABULARY]}, "token id"),
        ({"prompt": [[5], [-1]]}, "token id"),
        ({"prompt": [5, True]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ""}, "no tokens"),
        ({"prompt": "abc", "context_tokens": 3}, "last token"),
        ({"prompt": "abc", "logprobs": 21}, "logprobs"),
        ({"prompt": "abc", "suffix": "d"}, "suffix"),
        ({"prompt": ["a"] * 9, "n": 128}, "limit is 1024"),
        ({"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20}, "would echo"),
        ({"prompt": "abc", "max_tokens": 100_000}, "context_length_exceeded"),
    ],
)
def test_a_bad_request_is_refused(plain, body, named):
    response = post(plain, **body)
    assert response.status_code == 400 and named in response.text
