"""The clients that researchers use."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.agents import TIDE

pytestmark = pytest.mark.slow  # each takes seconds to import

INSPECT = """
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import tool

def stay_local(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        looked_up.append(arguments[0])
        raise OSError("This test has no network.")

days, looked_up = [], []
sys.addaudithook(stay_local)

@tool
def tide():
    async def execute(day: int):
        '''High water.

        Args:
            day: Of the month.
        '''
        days.append(day)
        return "6:00"
    return execute

solver = [system_message("You know the harbour."), use_tools(tide()), generate()]
samples = [Sample("When?", target="six"), Sample("When? " * 2000, target="six")]
task = Task(dataset=samples, solver=solver, scorer=includes(), message_limit=8)
[log] = eval(task, "openai-api/kvcomp/tiny", sys.argv[1], {"strict_tools": False}, display="none")
assert log.status == "success", log.error
short, long = log.samples
assert (days, short.scores["includes"].value, looked_up) == ([3], "C", [])
assert short.messages[2].content[0].reasoning == "Look it up."
assert long.output.stop_reason == "model_length"
"""


@pytest.fixture
def client(caller):
    import openai

    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=caller.url, api_key="-", max_retries=0, http_client=http) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_package_runs_a_tool_loop(client, stream):
    def ask():
        request = {"model": client.models.list().data[0].id, "messages": messages, "tools": [TIDE]}
        if not stream:
            return client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as x:
            return x.get_final_completion()

    messages = [{"role": "user", "content": "When is high water?"}]
    first = ask()
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Look it up.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"day": 3})
    assert re.fullmatch("[0-9a-zA-Z]{9}", call.id) and first.usage.completion_tokens == 7

    result = {"role": "tool", "tool_call_id": call.id, "content": "6:00"}
    for echoed in (choice.message, choice.message.model_dump()):  # the second has its nulls
        messages[1:] = [echoed, result]
        second = ask()
        [answer] = second.choices
        assert (answer.finish_reason, answer.message.content) == ("stop", "At six o'clock.")
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.context_tokens
        assert second.usage.cache_bytes > first.usage.cache_bytes > 0


def test_the_openai_package_raises_its_own_errors(client):
    import openai

    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt2")
    with pytest.raises(openai.BadRequestError) as raised:
        messages = [{"role": "user", "content": "x" * 9000}]
        client.chat.completions.create(model="tiny", messages=messages, stream=True)
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="inspect_ai needs Python 3.11")
def test_inspect_ai_scores_a_task_with_a_tool(caller, tmp_path):
    """In a process of its own, whose home is this test's folder."""
    environment = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "KVCOMP_API_KEY": "-"}
    command = [sys.executable, "-c", INSPECT, caller.url]
    environment["PATH"] = os.defpath
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=120)
