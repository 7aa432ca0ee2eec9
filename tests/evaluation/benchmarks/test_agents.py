"""The benchmarks that are conversations: LongMemEval on made-up rows, and `tool_use`."""

import json
import re

import pytest

import kvcomp
from kvcomp.errors import FailedWorkError
from kvcomp.evaluation.benchmarks.longmemeval import LongMemEval
from kvcomp.evaluation.benchmarks.tool_use import ToolUse
from kvcomp.evaluation.launch import run
from tests.prompt.test_messages import say
from tests.support.agents import RESPONSE_TEMPLATE, TEMPLATE, agent_tokenizer
from tests.support.scripted import scripted

MAY, JUNE = "2023/05/20 (Sat) 14:30", "2023/06/01 (Thu) 09:00"
ROW = {
    "question_id": "q1",
    "question_type": "knowledge-update",
    "question": "How many boats have I?",
    "question_date": "2023/07/01 (Sat) 10:00",
    "answer": 3,
    "haystack_dates": [JUNE, MAY],
    "haystack_sessions": [
        [say("assistant", "Hello again."), say("user", "Now 3.") | {"has_answer": True}],
        [say("user", "I have 2 boats."), say("assistant", "Fine.")],
    ],
}


def test_sessions_become_one_conversation_in_the_order_of_their_dates(jsonl, tokenizer, tmp_path):
    jsonl("longmemeval_s_cleaned.json", [ROW, ROW | {"question_id": "q2_abs"}])
    benchmark = LongMemEval(path=str(tmp_path))
    [sample] = benchmark.samples(tokenizer)
    assert sample.messages == [
        say("user", f"A new session begins on {MAY}.\n\nI have 2 boats."),
        say("assistant", "Fine."),
        say("user", f"A new session begins on {JUNE}."),
        say("assistant", "Hello again."),
    ]
    assert sample.context == "Now 3." and sample.question.startswith("\n\nIt is now 2023/07/01")
    assert [benchmark.score(x, sample) for x in ("3", "2")] == [1, 0]
    [other] = LongMemEval(path=str(tmp_path), tasks="abstention").samples(tokenizer)
    assert other.details["question_id"] == "q2_abs"


def test_a_conversation_that_is_too_long_loses_its_oldest_turns(jsonl, tokenizer):
    session = [say(role, f"{role} {n}") for n in range(40) for role in ("user", "assistant")]
    path = jsonl("rows.json", [ROW | {"haystack_dates": [MAY], "haystack_sessions": [session]}])
    [sample] = LongMemEval(path=path).samples(tokenizer, max_length=1000)
    assert sample.messages == session[2 * sample.details["dropped_turns"] :]
    asked = [*sample.messages, say("user", sample.question)]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    assert 850 < len(ids) + sample.max_new_tokens <= 1000
    with pytest.raises(ValueError, match="no room for even its last turn"):
        LongMemEval(path=path, max_prompt_tokens=100).samples(tokenizer)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"haystack_dates": [MAY]}, "2 sessions and 1 dates"),
        ({"haystack_dates": [MAY, "01/06/2023"]}, "a date must read like"),
        ({"haystack_sessions": [[], [say("bot", "")]]}, r"role in .*haystack_sessions\[1\]\[0\]"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(jsonl, fields, message):
    with pytest.raises(ValueError, match=message):
        LongMemEval(path=jsonl("rows.json", [ROW | fields])).check()


def test_the_right_call_follows_from_the_conversation():
    tokenizer, benchmark = agent_tokenizer(), ToolUse(lookups=[1, 5], conversations=2)
    samples = benchmark.samples(tokenizer)
    assert len(samples) == 8 and samples != benchmark.samples(tokenizer, seed=1)
    assert all(x in samples for x in benchmark.samples(tokenizer, limit=3))
    for sample in samples:
        results = [json.loads(x["content"]) for x in sample.messages if x["role"] == "tool"]
        if sample.task == "system_prompt":
            code = int(re.search("[0-9]+", sample.messages[0]["content"])[0])
            call = {"arguments": {"code": code}, "name": "open_safe"}
        else:
            [order] = [x["order"] for x in results if f" {x['customer']}." in sample.question]
            call = {"arguments": {"order": order}, "name": "cancel_order"}
        assert len(results) == sample.details["lookups"]
        wrong = [[], [call, call], [call | {"name": "find_order"}]]
        assert [benchmark.score(json.dumps(x), sample) for x in [[call], *wrong]] == [1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("opens_call", [True, False])
def test_a_sweep_scores_the_call_that_is_parsed(tmp_path, monkeypatch, opens_call):
    monkeypatch.setattr(run, "_summarize", lambda *arguments: None)
    right, _ = ToolUse(lookups=1, conversations=1).samples(agent_tokenizer())
    call = f"<call>{right.references[0][1:-1]}</call>"
    start, rest = (" ", call.removeprefix(right.answer_prefix)) if opens_call else ("\n", call)
    model, tokenizer = scripted([start, f"{rest} ", "<|im_end|>"], TEMPLATE)
    words = "benchmark=tool_use", "benchmark.lookups=1", "limit=2", "press=none"
    words += f"benchmark.opens_call={opens_call}", "benchmark.max_new_tokens=1"
    given = {"model": model, "tokenizer": tokenizer, "out": tmp_path}
    with pytest.raises(FailedWorkError, match=r"model\.response_template"):
        kvcomp.run_sweep(*words, **given)
    tokenizer.response_template = RESPONSE_TEMPLATE
    results = kvcomp.run_sweep(*words, **given).set_index("task")
    assert results["score"].to_dict() == {"earlier_result": 1, "system_prompt": 0}
    assert results["prediction"]["earlier_result"] == right.references[0]
    assert set(results["reply"]) == {f"{rest} "}
