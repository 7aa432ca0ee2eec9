"""Whether a sample can be asked. A user's own benchmark may give anything."""

import json
from collections.abc import Mapping
from typing import Any

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.errors import SweepError
from kvcomp.evaluation.sweep.plan import Setting
from kvcomp.press.budget import check_count
from kvcomp.prompt.messages import checked_messages, tool_schemas

_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("id", "task", "context", "question", "answer_prefix"), (str, "text")),
    **dict.fromkeys(("references", "history", "messages", "choices"), (list | tuple, "a list")),
    **dict.fromkeys(("generation", "details"), (Mapping, "a dict")),
    "continuation": (str | None, "text"),
}
_STORED = ("references", "generation", "details", "messages", "tools")


def check_sample(sample: Any) -> None:
    if not isinstance(sample, Sample):
        raise TypeError(f"it must be a kvcomp.Sample; got {type(sample).__name__}.")
    for name, (kind, in_words) in _TYPES.items():
        if not isinstance(value := getattr(sample, name), kind):
            raise TypeError(f"`{name}` must be {in_words}; got {value!r:.60}.")
    for name in _STORED:
        try:
            value = getattr(sample, name)
            json.dumps(dict(value) if isinstance(value, Mapping) else value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"`{name}` is stored as JSON, and cannot be: {error}.") from None
    check_count("max_new_tokens", sample.max_new_tokens)
    checked_messages(sample.messages, "its context")
    tool_schemas(sample.tools)
    for turn in sample.history:
        if not (isinstance(turn, list | tuple) and list(map(type, turn)) == [str, str]):
            raise TypeError(f"a turn of `history` is (question, answer); got {turn!r:.60}.")
    _check_what_is_scored(sample)


def _check_what_is_scored(sample: Sample) -> None:
    is_streamed = sample.streamed_chunk_size is not None
    if bool(sample.choices) + (sample.continuation is not None) + is_streamed > 1:
        raise ValueError("give only one of `choices`, `continuation` and `streamed_chunk_size`.")
    if not all(isinstance(choice, str) and choice for choice in sample.choices):
        raise ValueError(f"each of its `choices` must be some text; got {sample.choices!r:.80}.")
    for reference in sample.references:
        if sample.choices and reference not in sample.choices:
            raise ValueError(f"its reference {reference!r:.60} is not the text of any choice.")
    if sample.continuation == "":
        raise ValueError("its `continuation` is empty, so there is nothing to score.")
    if sample.measures_perplexity and sample.references:
        raise ValueError("it measures perplexity, so its `references` would not be used.")
    if is_streamed:
        check_count("streamed_chunk_size", sample.streamed_chunk_size, least=1)
        asks = sample.question or sample.answer_prefix or sample.history
        if asks or sample.messages or sample.tools or sample.use_chat_template:
            raise ValueError(
                "a streamed text is scored as it stands, so give it use_chat_template=False, and "
                "no question, answer prefix, history, messages or tools."
            )


def check_suits(sample: Sample, setting: Setting) -> None:
    """Refuse an option that could not be honoured for this sample."""
    name = f"sample {sample.id!r} of the task {sample.task}"
    if not (sample.use_chat_template and setting.model["use_chat_template"]):
        framing = {
            "system_prompt": setting.system_prompt is not None,
            "tools": setting.tools or sample.tools,
            "A context of chat messages": sample.messages,
        }
        if option := _first_set(framing):
            raise SweepError(f"{option} needs the chat template, and {name} is asked without it.")
    if sample.measures_perplexity and setting.cost:
        raise SweepError(
            f"cost=true times the writing of answers, and {name} measures perplexity. Measure the "
            "cost on a benchmark with questions, such as needle."
        )
    if sample.streamed_chunk_size is not None:
        options = ("fidelity", "diagnostics", "query_aware", "prefill_chunk_size")
        if option := _first_set({x: getattr(setting, x) for x in options}):
            raise SweepError(
                f"{option} is for a context with something after it, and {name} is a text that is "
                "streamed in chunks of its own."
            )


def _first_set(options: Mapping[str, Any]) -> str | None:
    return next((name for name, value in options.items() if value), None)
