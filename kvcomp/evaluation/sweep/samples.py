"""A job's samples: drawn from any benchmark, checked, and given the sweep's system prompt."""

import inspect
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmark import Benchmark, Sample, name_of
from kvcomp.evaluation.benchmarks.selection import drawn
from kvcomp.evaluation.sweep.errors import SweepError
from kvcomp.evaluation.sweep.plan import Setting
from kvcomp.evaluation.sweep.sample_checks import check_sample, check_suits
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.prompt.messages import tool_schemas, with_system_prompt
from kvcomp.text_files import read_text

_OFFERED = ("tokenizer", "max_length", "limit", "seed", "query_aware")


def draw_samples(
    benchmark: Benchmark,
    setting: Setting,
    tokenizer: Any,
    max_length: int | None,
    limit: int | None,
) -> list[Sample]:
    tools, system_prompt = read_tools(setting), setting.system_prompt
    variables = setting.model.get("chat_template_kwargs") or {}
    ChatTemplate(tokenizer, variables=variables).check_variables()
    if system_prompt is not None or tools or variables:
        added = _tokens_added(tokenizer, system_prompt, tools, variables)
        max_length = None if max_length is None else max_length - added
    values = tokenizer, max_length, limit, setting.seed, setting.query_aware
    wanted = wanted_arguments(benchmark)
    if wanted is None:
        samples = _checked(benchmark, benchmark.samples(*values))
    else:
        offered: dict[str, Any] = dict(zip(_OFFERED, values, strict=True))
        samples = _checked(benchmark, benchmark.samples(**{x: offered[x] for x in wanted}))
        if "limit" not in inspect.signature(benchmark.samples).parameters:
            samples = drawn(samples, limit, setting.seed)
    for sample in samples:
        check_suits(sample, setting)
    if system_prompt is None and not tools:
        if not setting.query_aware:
            _check_choices_have_contexts(samples)
        return samples
    return [_framed(sample, system_prompt, tools) for sample in samples]


def wanted_arguments(benchmark: Benchmark) -> list[str] | None:
    """The names of those that its `samples` takes, or None if it takes all five by their places."""
    signature = inspect.signature(benchmark.samples)
    parameters = signature.parameters.values()
    by_place = [
        x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
    ]
    has_other_names = len(by_place) >= len(_OFFERED) and not set(_OFFERED) <= set(by_place)
    if has_other_names or any(x.kind in (x.VAR_POSITIONAL, x.POSITIONAL_ONLY) for x in parameters):
        return None
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters)
    wanted = [name for name in _OFFERED if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise SweepError(
            f"{type(benchmark).__name__}.samples may take any of {', '.join(_OFFERED)}, but it "
            f"is {error}."
        ) from None
    return wanted


def read_tools(setting: Setting) -> list[dict[str, Any]]:
    tools = setting.tools
    try:
        if isinstance(tools, str):
            tools = json.loads(read_text(Path(tools).expanduser()))
        return [] if tools is None else tool_schemas(tools)
    except (OSError, ValueError, TypeError) as error:
        raise SweepError(f"tools={setting.tools} is no JSON list of schemas. {error}") from None


def _checked(benchmark: Benchmark, given: Any) -> list[Sample]:
    if given is None or isinstance(given, Sample | Mapping | str):
        raise SweepError(
            f"{type(benchmark).__name__}.samples must give a list of kvcomp.Sample; got "
            f"{type(given).__name__}."
        )
    samples = list(given)
    if not samples:
        raise SweepError("The benchmark has no questions.")
    for number, sample in enumerate(samples):
        try:
            check_sample(sample)
        except (TypeError, ValueError) as error:
            name = repr(sample.id) if isinstance(sample, Sample) else number
            raise SweepError(f"Sample {name} of {name_of(benchmark)}: {error}") from None
    [(name, count)] = Counter(sample.id for sample in samples).most_common(1)
    if count > 1:
        raise SweepError(f"The benchmark gives {count} questions the id {name!r}.")
    return samples


def _check_choices_have_contexts(samples: Sequence[Sample]) -> None:
    for x in samples:
        if x.choices and not (x.context or x.messages or x.tools or x.history):
            raise SweepError(
                f"Sample {x.id!r} has no context, so no press could change its score. Give it one "
                "(benchmark.columns.context names a file's column), or set query_aware=true to "
                "compress its question."
            )


def _framed(sample: Sample, system_prompt: str | None, tools: list[dict[str, Any]]) -> Sample:
    name = f"Sample {sample.id!r}"
    if tools and sample.tools:
        raise SweepError(f"{name} has tools of its own, and `tools` gives others.")
    messages = with_system_prompt([dict(x) for x in sample.messages], system_prompt, name)
    return replace(sample, messages=messages, tools=tools or sample.tools)


def _tokens_added(
    tokenizer: Any, system_prompt: str | None, tools: Sequence[Any], variables: Mapping[str, Any]
) -> int:
    """To every prompt. A benchmark that cuts its contexts to the model's limit leaves this room."""
    if not tokenizer.chat_template:
        raise SweepError("system_prompt and tools need a chat template, and this model has none.")

    def length(messages: Sequence[Any], tools: Sequence[Any], **own: Any) -> int:
        text = tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **own
        )
        return len(tokenizer.encode(text, add_special_tokens=False))

    plain = [{"role": "user", "content": "."}]
    framed = length(with_system_prompt(plain, system_prompt, ""), tools, **variables)
    return max(0, framed - length(plain, ()))
