"""A stream's pieces join to the reply that the same request gives whole."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvcomp.evaluation.serve.chat_reply import ReplyFormat, ReplyStream
from kvcomp.evaluation.serve.text import Detokenizer, decoded
from kvcomp.model.replies import response_template_of
from tests.support.agents import RESPONSE_TEMPLATE, TIDE, agent_tokenizer
from tests.support.serving import chat
from tests.support.tiny import tiny_config, tiny_tokenizer

TOKENIZER = agent_tokenizer()
TEMPLATES = {
    "none": None,
    "ours": RESPONSE_TEMPLATE,
    "qwen3": response_template_of(tiny_tokenizer(), tiny_config("qwen3")),
}
CALL = '{"name": "tide", "arguments": {"day": "\\ud800é"}}'
PIECES = [
    *("<think>", "</think>", "<call>", "</call>", "<tool_call>", "</tool_call>", "<|im_start|>"),
    *(
        f"<call>{CALL}</call>",
        f"<tool_call>{CALL}</tool_call>",
        "{",
        "a",
        "b",
        " ",
        "\n",
        "é",
        "🌊",
    ),
]


def streamed(ids, template, stops=(), lead="", skips=True):
    """The whole message, and the deltas, of which the last is sent after the answer's end."""
    lead = TOKENIZER.encode(f"<|im_start|>assistant\n{lead}")
    form = ReplyFormat(TOKENIZER, template, lead, [TIDE], stops, skips, "key")
    stream, (message, _) = ReplyStream(form), form.read(SimpleNamespace(ids=ids, stop_reason=""))
    return message, [*map(stream.add, ids), stream.rest_of(message)]


def joined(deltas):
    message = defaultdict(str)
    for delta in deltas:
        for name, value in delta.items():
            if name == "tool_calls":
                assert [x.pop("index") for x in value] == list(range(len(value)))
            message[name] = message[name] + value if isinstance(value, str) else value
    return {name: value for name, value in message.items() if value}


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(PIECES), max_size=8),
    st.sampled_from(sorted(TEMPLATES)),
    st.lists(st.sampled_from(["ab", "b", "\n\n", "🌊a", "\na", "b ", " "]), max_size=2),
    st.sampled_from(["", "<think>\n", "<think>\n\n</think>\n\n"]),
    st.integers(0, 2),
    st.booleans(),
)
@example(["<think>a</think>", "b ", "<call>", "{"], "ours", [], "", 0, True)
@example(["a", f"<call>{CALL}</call>", "\n", "b"], "ours", [], "", 0, True)
def test_the_pieces_join_to_the_whole(pieces, template, stops, lead, cut, skips):
    ids = TOKENIZER.encode("".join(pieces))
    message, deltas = streamed(ids[: len(ids) - cut], TEMPLATES[template], stops, lead, skips)
    assert joined([{"role": "assistant"}, *deltas]) == {k: x for k, x in message.items() if x}
    assert not any(stop in (message["content"] or "") for stop in stops)
    json.dumps(message, ensure_ascii=False).encode()


@pytest.mark.parametrize("name", ["ours", "qwen3"])
def test_text_is_sent_as_it_is_written(name):
    ids = TOKENIZER.encode("\n<think>\nSo é.\n</think>\n\nAt six 🌊 STOP")
    message, deltas = streamed(ids, TEMPLATES[name], ["STOP"])
    assert message == {"role": "assistant", "reasoning_content": "So é.", "content": "At six 🌊 "}
    assert joined(deltas[:-1]) == {"reasoning_content": "So é.", "content": "At six 🌊 "}


@pytest.mark.parametrize(
    ("written", "stop", "content"),
    [
        ("Look.\nResult: ", "Result: ", "Look.\n"),
        ("<think>a</think>\n\nAt six.\n", ".\n", "At six"),
        ("\nQuestion:", "\nQuestion:", ""),
        ("\n<think>a</think>\n\nAt six\n", "\n", "At six"),
    ],
)
def test_a_stop_string_is_left_out_though_the_parser_strips_some_of_it(written, stop, content):
    message, deltas = streamed(TOKENIZER.encode(written), TEMPLATES["qwen3"], [stop])
    assert message["content"] == joined(deltas).get("content", "") == content


def test_a_call_that_is_cut_off_stays_text_though_its_half_could_be_parsed():
    template = response_template_of(tiny_tokenizer(), tiny_config("qwen3_5_text"))
    call = "<tool_call><function=tide><parameter=day>3</parameter></function></tool_call>"
    for length in range(1, len(call) + 1):
        message, _ = streamed(TOKENIZER.encode(call[:length]), template)
        assert message["content"] == (call[:length] if length < len(call) else None)
    assert message["tool_calls"][0]["function"] == {"name": "tide", "arguments": '{"day": 3}'}


def test_a_character_that_is_cut_off_takes_back_nothing_of_sentencepieces_bytes():
    vocabulary = {"a": 0, "<0xC3>": 1, "<0xA9>": 2}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    tokenizer, ids = SimpleNamespace(backend_tokenizer=backend), [1, 2, 0, 1, 2, 1]
    sent = "".join(map(Detokenizer(tokenizer, True).add, ids))
    assert sent == "éa" and decoded(tokenizer, ids, True).startswith(sent)


def test_a_servers_stream_has_each_choice_its_stop_and_the_usage(server):
    body = {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 24, "logprobs": True}
    unstopped = chat(server, **body).json()["choices"][0]["message"]["content"]
    body["stop"] = stop = next(x for x in unstopped[4:] if x.isascii() and x.isalnum())
    whole = chat(server, **body).json()
    first = whole["choices"][0]
    assert first["message"]["content"] == unstopped.partition(stop)[0]
    assert first["finish_reason"] == "stop" and whole["usage"]["completion_tokens"] < 48

    *events, done, _ = chat(server, **body, stream=True).text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    for choice in whole["choices"]:
        own = [x for chunk in chunks for x in chunk["choices"] if x["index"] == choice["index"]]
        assert joined(x["delta"] for x in own) == choice["message"]
        assert [x["finish_reason"] for x in own[-2:]] == [None, choice["finish_reason"]]
        assert len(own[-1]["logprobs"]["content"]) == len(choice["logprobs"]["content"])
    assert (done, chunks[-1]["usage"]) == ("data: [DONE]", whole["usage"])
