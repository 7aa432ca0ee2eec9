"""Answering questions on compressed contexts, through the stock `generate`."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from kvcomp.cache.convert import ledger_of
from kvcomp.compat import calls
from kvcomp.compat.model import ModelParts
from kvcomp.hooks.attachment import attached
from kvcomp.pipeline import batch
from kvcomp.pipeline.contents import Contents, put_in
from kvcomp.pipeline.linears import spread_linears
from kvcomp.pipeline.options import Options
from kvcomp.press.base import Press
from kvcomp.tokens import Tokens

QUESTIONS_AT_ONCE = 32  # per context

Completions = list[list[int]]  # one question's return sequences


def answer(
    parts: ModelParts,
    tokenizer: Any,
    contexts: Sequence[Contents],
    questions: Sequence[Sequence[Tokens]],
    options: Options,
    capacity: int | None = None,
) -> list[list[Completions]]:
    """`[context][question]`. Questions are independent, and share their context's entries."""
    answers: list[list[Completions]] = [[[] for _ in asked] for asked in questions]
    presses = [decoding_press(context, options) for context in contexts]
    kinds = [(id(press), x.bits) for press, x in zip(presses, contexts, strict=True)]
    for group in groups(questions, kinds, same_length=parts.recurrent):
        rows = [(c, q) for c, asked in group for q in asked]
        config = parts.decoder.config
        cache = DynamicCache(config=config) if capacity is None else StaticCache(config, capacity)
        put_in(cache, [contexts[c] for c, _ in group], parts)
        pasts, asked = (
            [contexts[c].prompt.tokens for c, _ in rows],
            [questions[c][q] for c, q in rows],
        )
        completions = complete(parts, tokenizer, cache, pasts, asked, options, presses[rows[0][0]])
        each = len(completions) // len(rows)
        for row, (c, q) in enumerate(rows):
            answers[c][q] = completions[row * each : (row + 1) * each]
    return answers


def decoding_press(context: Contents, options: Options) -> Press | None:
    """The press, if any, that evicts while this context's answers are written."""
    return options.press if options.press and options.press.decodes else context.decoder


def groups(
    questions: Sequence[Sequence[Tokens]], kinds: Sequence[Any], same_length: bool
) -> Iterator[list[tuple[int, list[int]]]]:
    """Batches of (context, its questions), of one kind, with equally many questions each.

    Recurrent layers cannot skip padding, so for them a batch's questions have one length.
    """
    batches = defaultdict(list)
    for context, asked in enumerate(questions):
        by_length = defaultdict(list)
        for index, question in enumerate(asked):
            by_length[len(question) if same_length else 0].append(index)
        for length, indices in by_length.items():
            for start in range(0, len(indices), QUESTIONS_AT_ONCE):
                part = indices[start : start + QUESTIONS_AT_ONCE]
                batches[kinds[context], length, start, len(part)].append((context, part))
    yield from batches.values()


def complete(
    parts: ModelParts,
    tokenizer: Any,
    cache: Any,
    pasts: Sequence[Tokens],
    questions: Sequence[Tokens],
    options: Options,
    press: Press | None = None,
) -> Completions:
    """A completion for each row, and for each of its return sequences."""
    model, settings = parts.root, _settings(parts.root, tokenizer, options)
    if options.max_new_tokens == 0:
        if "streamer" in settings:
            settings["streamer"].end()
        return [[]] * (len(questions) * options.sequences(model))

    # The mask pads between context and question. The ids close that gap, for the sake of logits
    # processors that read them, and so the cache must not hold them to what it was fed.
    if (ledger := ledger_of(cache)) is not None:
        ledger.forget_ids()
    mask = torch.cat([batch.padding_mask(pasts), batch.padding_mask(questions)], dim=1)
    ids = batch.input_ids(
        [past + question for past, question in zip(pasts, questions, strict=True)]
    )
    ids = torch.cat([ids[:, :1].expand(-1, mask.shape[1] - ids.shape[1]), ids], dim=1)
    inputs = {
        "input_ids": ids.to(parts.input_device),
        "attention_mask": mask.to(parts.input_device),
    }
    with attached(model, press, options.backend), ExitStack() as block:
        block.enter_context(batch.embeddings_fed(parts, questions))
        if settings["disable_compile"]:
            block.enter_context(torch.inference_mode())
            block.enter_context(spread_linears(model))
        output = model.generate(**inputs, **{calls.CACHE_KEYWORD: cache}, **settings)
    ends = set(_end_tokens(model, tokenizer, options))
    return [
        list(takewhile(lambda x: x not in ends, row)) for row in output[:, ids.shape[1] :].tolist()
    ]


def _end_tokens(model: Any, tokenizer: Any, options: Options) -> list[int]:
    ends = calls.generation_option(model, options.generation, "eos_token_id")
    ends = tokenizer.eos_token_id if ends is None else ends
    return [] if ends is None else torch.as_tensor(ends).flatten().tolist()


def _settings(model: Any, tokenizer: Any, options: Options) -> dict[str, Any]:
    """Arguments for `generate`: plain greedy decoding, unless the caller asks for more."""
    settings = dict(options.generation)
    config = settings.pop("generation_config", None)
    if config is not None:
        named = {name: getattr(config, name) for name in calls.generation_option_names()}
        settings = {k: copy.copy(v) for k, v in named.items() if v is not None} | settings
        settings.pop("max_length", None)
        settings.pop("transformers_version", None)
    if not settings.setdefault("do_sample", False):
        settings.setdefault("repetition_penalty", 1.0)
    if options.sequences(model) == 1:
        settings.setdefault("num_beams", 1)
    if "streamer" in settings:
        settings["streamer"] = _CompletionOnly(settings["streamer"])
    if settings.get("stop_strings"):
        settings["tokenizer"] = tokenizer
    if ends := _end_tokens(model, tokenizer, options):
        settings |= {"eos_token_id": ends, "pad_token_id": ends[0]}
    return settings | {
        "max_new_tokens": options.max_new_tokens,
        "use_cache": True,
        "cache_implementation": None,
        "return_dict_in_generate": False,
        "disable_compile": "compile_config" not in settings,  # each call has shapes of its own
    }


class _CompletionOnly:
    """Gives a streamer an empty prompt, so that it never prints the context."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._started = streamer, False

    def put(self, tokens: Tensor) -> None:
        self._streamer.put(tokens if self._started else tokens[:, :0])
        self._started = True

    def end(self) -> None:
        self._streamer.end()
