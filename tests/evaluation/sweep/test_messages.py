"""A system prompt, chat messages and tools in a sweep."""

import json
import shutil

import pytest
import torch

from presses import KnormPress
from tests.evaluation.command import samples
from tests.prompt.test_messages import TOOLS, WITH_TOOLS, say
from tests.support.tiny import tiny_pipeline, tiny_tokenizer

EARLIER = [say("user", "Hello."), say("assistant", "Good day.")]


@pytest.fixture
def chatting(command, model):
    """The command's model, with a template that shows tools."""
    command.model = shutil.copytree(command.model, command.folder / "model")
    tiny_tokenizer(WITH_TOOLS).save_pretrained(command.model)
    (command.folder / "tools.json").write_text(json.dumps(TOOLS))
    return tiny_pipeline(model, tiny_tokenizer(WITH_TOOLS))


def test_the_answers_are_those_of_the_whole_conversation(command, chatting):
    command.use(samples(messages=EARLIER))
    results = command("press=knorm", "system_prompt=Be brief, please.", "tools=tools.json")
    for row, sample in zip(results.itertuples(), command.samples * 2, strict=True):
        context = [say("system", "Be brief, please."), *EARLIER, say("user", sample["context"])]
        if row.press == "knorm":
            asked = {"question": sample["question"], "tools": TOOLS, "max_new_tokens": 5}
            assert row.prediction == chatting(context, press=KnormPress(0.5), **asked)["answer"]
            continue
        context[-1]["content"] += sample["question"]
        ids = chatting.tokenizer.apply_chat_template(
            context, tools=TOOLS, add_generation_prompt=True, return_dict=False
        )
        stock = chatting.model.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :]
        assert row.prediction == chatting.tokenizer.decode(stock, skip_special_tokens=True)


def test_an_edited_prompt_or_tool_is_never_answered_from_old_rows(command, chatting, compressed):
    words, counts = ["press=none", "limit=1", "tools=tools.json"], []
    for prompt, tools in [("a", TOOLS), ("a", TOOLS), ("b", TOOLS), ("b", TOOLS * 2)]:
        (command.folder / "tools.json").write_text(json.dumps(tools))
        results = command(*words, f"system_prompt={prompt}")
        counts.append((len(compressed), len(results)))
    assert counts == [(1, 1), (1, 1), (2, 2), (3, 2)]


def test_the_report_is_given_the_earlier_messages(command):
    command.use(samples(1, 1, context="Pier 3.", messages=EARLIER))
    command("press=none")
    [passage] = command.records("passage")
    assert passage["text"] == "user: Hello.\n\nassistant: Good day.\n\nPier 3."


def test_the_cost_is_that_of_the_same_messages(command, chatting):
    command.use(samples(1, 1, messages=EARLIER))
    results = command("press=none", "tools=tools.json", "cost=true", "batch_size=2")
    assert results["peak_memory_bytes"].item() > results["cache_bytes"].item()


@pytest.mark.parametrize(
    "fields, options, message",
    [
        (
            {"use_chat_template": False},
            ["system_prompt=x"],
            "system_prompt needs the chat template",
        ),
        ({"messages": [say("system", "y")]}, ["system_prompt=x"], "begins with a system message"),
        ({"messages": [{"role": "user"}]}, [], "Sample '0-0' of needle: Message 0 of its context"),
        ({}, ["tools=missing.json"], "tools=missing.json is no JSON list of schemas"),
    ],
)
def test_bad_input_is_refused_before_a_prefill(command, compressed, fields, options, message):
    command.use(samples(**fields))
    assert command.run("press=none", *options) != 0
    assert message in command.stderr and not compressed
