"""A job's samples: drawn from any benchmark, checked, and given the sweep's system prompt."""

import inspect
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmarks.base import Benchmark, Sample, drawn, name_of
from kvcomp.evaluation.sweep.options import Setting
from kvcomp.files import read_text
from kvcomp.model.chat import ChatTemplate
from kvcomp.press.budget import check_count
from kvcomp.prompt.messages import checked_messages, tool_schemas, with_system_prompt

log = logging.getLogger(__name__)

_OFFERED = ("tokenizer", "max_length", "limit", "seed", "query_aware")

_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("id", "task", "context", "question", "answer_prefix"), (str, "text")),
    **dict.fromkeys(("references", "history", "messages", "choices"), (list | tuple, "a list")),
    **dict.fromkeys(("generation", "details"), (Mapping, "a dict")),
    "continuation": (str | None, "text"),
}
_STORED = ("references", "generation", "details", "messages", "tools")


def draw_samples(
    benchmark: Benchmark,
    setting: Setting,
    tokenizer: Any,
    max_length: int | None,
    limit: int | None,
) -> list[Sample]:
    """`max_length` is the model's limit, of which the system prompt and the tools take some."""
    tools, system_prompt = read_tools(setting), setting.system_prompt
    variables = setting.model.chat_template_kwargs
    ChatTemplate(tokenizer, variables=variables).check_variables()
    if system_prompt is not None or tools or variables:
        added = _tokens_added(tokenizer, system_prompt, tools, variables)
        max_length = None if max_length is None else max_length - added
    values = tokenizer, max_length, limit, setting.seed, setting.query_aware
    offered: dict[str, Any] = dict(zip(_OFFERED, values, strict=True))
    arguments = {name: offered[name] for name in wanted_arguments(benchmark)}
    samples = _checked(benchmark, benchmark.samples(**arguments))
    if "limit" not in inspect.signature(benchmark.samples).parameters:
        samples = drawn(samples, limit, setting.seed)
    for sample in samples:
        _check_suits(sample, setting)
    if setting.turn_by_turn and not any(map(_has_turns, samples)):
        log.warning("turn_by_turn has no effect: none of these questions follows an earlier turn.")
    if system_prompt is None and not tools:
        if not setting.query_aware:
            _check_choices_have_contexts(samples)
        return samples
    return [_framed(sample, system_prompt, tools) for sample in samples]


def wanted_arguments(benchmark: Benchmark) -> list[str]:
    """The names of those that its `samples` takes."""
    signature = inspect.signature(benchmark.samples)
    takes_any = any(x.kind == x.VAR_KEYWORD for x in signature.parameters.values())
    wanted = [name for name in _OFFERED if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise ValueError(
            f"{type(benchmark).__name__}.samples may take any of {', '.join(_OFFERED)}, by "
            f"name, and must need no others: {error}."
        ) from None
    return wanted


def read_tools(setting: Setting) -> list[dict[str, Any]]:
    tools = setting.tools
    try:
        if isinstance(tools, str):
            tools = json.loads(read_text(Path(tools).expanduser()))
        return [] if tools is None else tool_schemas(tools)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"tools={setting.tools} is no JSON list of schemas. {error}") from None


def _checked(benchmark: Benchmark, given: Any) -> list[Sample]:
    if given is None or isinstance(given, Sample | Mapping | str):
        raise ValueError(
            f"{type(benchmark).__name__}.samples must give a list of kvcomp.Sample; got "
            f"{type(given).__name__}."
        )
    samples = list(given)
    if not samples:
        raise ValueError("The benchmark has no questions.")
    for number, sample in enumerate(samples):
        try:
            _check_sample(sample)
        except (TypeError, ValueError) as error:
            name = repr(sample.id) if isinstance(sample, Sample) else number
            raise ValueError(f"Sample {name} of {name_of(benchmark)}: {error}") from None
    [(name, count)] = Counter(sample.id for sample in samples).most_common(1)
    if count > 1:
        raise ValueError(f"The benchmark gives {count} questions the id {name!r}.")
    return samples


def _check_choices_have_contexts(samples: Sequence[Sample]) -> None:
    for x in samples:
        if x.choices and not (x.context or x.messages or x.tools or x.history):
            raise ValueError(
                f"Sample {x.id!r} has no context, so no press could change its score. Give it one "
                "(benchmark.columns.context names a file's column), or set query_aware=true to "
                "compress its question."
            )


def _framed(sample: Sample, system_prompt: str | None, tools: list[dict[str, Any]]) -> Sample:
    name = f"Sample {sample.id!r}"
    if tools and sample.tools:
        raise ValueError(f"{name} has tools of its own, and `tools` gives others.")
    messages = with_system_prompt([dict(x) for x in sample.messages], system_prompt, name)
    return replace(sample, messages=messages, tools=tools or sample.tools)


def _tokens_added(
    tokenizer: Any, system_prompt: str | None, tools: Sequence[Any], variables: Mapping[str, Any]
) -> int:
    """To every prompt. A benchmark that cuts its contexts to the model's limit leaves this room."""
    if not tokenizer.chat_template:
        raise ValueError("system_prompt and tools need a chat template, and this model has none.")

    def length(messages: Sequence[Any], tools: Sequence[Any], **own: Any) -> int:
        text = tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **own
        )
        return len(tokenizer.encode(text, add_special_tokens=False))

    plain = [{"role": "user", "content": "."}]
    framed = length(with_system_prompt(plain, system_prompt, ""), tools, **variables)
    return max(0, framed - length(plain, ()))


def _check_sample(sample: Any) -> None:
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
    if sample.predicts_calls and (sample.choices or sample.measures_perplexity):
        raise ValueError("it asks for a likelihood, so there is no reply for `predicts_calls`.")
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


def _check_suits(sample: Sample, setting: Setting) -> None:
    """Refuse an option that could not be honoured for this sample."""
    name = f"sample {sample.id!r} of the task {sample.task}"
    if not (sample.use_chat_template and setting.model.use_chat_template):
        framing = {
            "system_prompt": setting.system_prompt is not None,
            "tools": setting.tools or sample.tools,
            "A context of chat messages": sample.messages,
        }
        if option := _first_set(framing):
            raise ValueError(f"{option} needs the chat template, and {name} is asked without it.")
    if sample.measures_perplexity and setting.cost:
        raise ValueError(
            f"cost=true times the writing of answers, and {name} measures perplexity. Measure the "
            "cost on a benchmark with questions, such as needle."
        )
    if sample.streamed_chunk_size is not None:
        options = ("fidelity", "diagnostics", "query_aware", "prefill_chunk_size", "turn_by_turn")
        if option := _first_set({x: getattr(setting, x) for x in options}):
            raise ValueError(
                f"{option} is for a context with something after it, and {name} is a text that is "
                "streamed in chunks of its own."
            )


def _has_turns(sample: Sample) -> bool:
    return bool(sample.history) or any(x["role"] == "assistant" for x in sample.messages)


def _first_set(options: Mapping[str, Any]) -> str | None:
    return next((name for name, value in options.items() if value), None)
