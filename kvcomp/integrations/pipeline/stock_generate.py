"""Beams, and the other rare modes that need the stock `generate`'s own loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MaxLengthCriteria, StaticCache, StoppingCriteria, StoppingCriteriaList

from kvcomp.engine.context import Context
from kvcomp.engine.sampling import StopReason
from kvcomp.engine.stop_strings import StopStrings, StopWatcher
from kvcomp.integrations.adapter.attachment import attached
from kvcomp.integrations.adapter.cache import state_of
from kvcomp.integrations.adapter.convert import cache_of
from kvcomp.integrations.pipeline.inputs import decoding_press
from kvcomp.integrations.pipeline.options import Options
from kvcomp.model import caches, calls, generation
from kvcomp.model.calls import evaluating, modules_in_training
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.generation import generation_option
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import EMBEDDED, Tokens

_QUESTIONS_AT_ONCE = 32


class Completion(NamedTuple):
    ids: list[int]  # without the end token
    stop_reason: StopReason

    @property
    def token_count(self) -> int:
        """Of all that the model chose, an end token included."""
        return len(self.ids) + (self.stop_reason == "end_token")


Completions = list[Completion]  # one question's return sequences


def answer(
    parts: ModelParts,
    template: ChatTemplate,
    context: Context,
    questions: Sequence[Tokens],
    options: Options,
) -> list[Completions]:
    size = 1 if parts.recurrent else _QUESTIONS_AT_ONCE  # recurrent layers cannot skip padding
    return [
        completions
        for start in range(0, len(questions), size)
        for completions in _generate(
            parts, template, context, questions[start : start + size], options
        )
    ]


def _generate(
    parts: ModelParts,
    template: ChatTemplate,
    context: Context,
    questions: Sequence[Tokens],
    options: Options,
) -> list[Completions]:
    model, past = parts.root, context.prompt.tokens
    settings = generation.settings_for(model, template, options.generation)
    settings |= {"max_new_tokens": options.max_new_tokens, "use_cache": True}
    settings["disable_compile"] = "compile_config" not in settings  # each call has its own shapes
    if "streamer" in settings:
        settings["streamer"] = _CompletionOnly(settings["streamer"])
    endings = _Endings(past, questions, settings)
    criteria = StoppingCriteriaList(
        x if isinstance(x, MaxLengthCriteria) else _Noted(x, "stopping_criteria", endings)
        for x in settings.get("stopping_criteria") or ()
    )
    if strings := generation_option(model, settings, "stop_strings"):
        at_stop = _AtStopString(StopStrings(template.tokenizer, strings), past, questions)
        criteria.append(_Noted(at_stop, "stop_string", endings))
    if options.cancel is not None:
        criteria.append(_Cancelling(options))
    if criteria:
        settings |= {"stop_strings": None, "stopping_criteria": criteria}
    capacity = None if options.cache is None else caches.capacity(options.cache, parts.window)
    empty = None if capacity is None else StaticCache(parts.decoder.config, capacity)
    cache = cache_of(context, parts, empty)

    # The mask pads between context and question. The ids close that gap, for the sake of logits
    # processors that read them, and so the cache must not hold them to what it was fed.
    if (state := state_of(cache)) is not None:
        state.forget_ids()
    asked = _left_padded([torch.ones_like(question.ids) for question in questions], 0)
    mask = torch.cat([asked.new_ones(len(asked), len(past)), asked], dim=1)
    rows = [(past + question).plain_ids() for question in questions]
    ids = _left_padded(rows, int(rows[0][0]))  # a token that every row has anyway
    inputs = {
        "input_ids": ids.to(parts.input_device),
        "attention_mask": mask.to(parts.input_device),
    }
    with attached(model, decoding_press(context, options), options.backend), ExitStack() as block:
        block.enter_context(evaluating(modules_in_training(model)))
        block.enter_context(_embeddings_fed(parts, questions))
        if settings["disable_compile"]:
            block.enter_context(torch.inference_mode())
        output = model.generate(**inputs, **{calls.CACHE_KEYWORD: cache}, **settings)
    by_question = output[:, ids.shape[1] :].unflatten(0, (len(questions), -1)).tolist()
    return [[endings.completion(i, row) for row in own] for i, own in enumerate(by_question)]


def _left_padded(rows: list[Tensor], value: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")


@contextmanager
def _embeddings_fed(parts: ModelParts, rows: Sequence[Tokens]) -> Iterator[None]:
    """Put the rows' embeddings in place in the model's next call, which takes only their ids."""
    given = [embeddings for row in rows for embeddings in row.embeddings]
    if not given:
        yield
        return
    places = _left_padded([row.ids for row in rows], 0) == EMBEDDED

    def substitute(module: Any, args: Any, output: Tensor) -> Tensor:
        handle.remove()
        copies = output.unflatten(0, (len(rows), -1)).transpose(0, 1).clone()  # one for each beam
        copies[:, places.to(output.device)] = torch.cat(given).to(output)
        return copies.transpose(0, 1).flatten(0, 1)

    with parts.root.get_input_embeddings().register_forward_hook(substitute) as handle:
        yield


class _Endings:
    """Why each reply ended. The output cannot tell, as `generate` pads it with end tokens."""

    def __init__(
        self, context: Tokens, questions: Sequence[Tokens], settings: dict[str, Any]
    ) -> None:
        self._prompt_length = len(context) + max(map(len, questions))
        self._questions, self._most = len(questions), settings["max_new_tokens"]
        self._end_tokens = set(settings.get("eos_token_id") or ())
        self._halted: dict[tuple[int, ...], StopReason] = {}  # by the question's number and reply

    def note(self, input_ids: Tensor, halts: Any, reason: StopReason) -> None:
        rows_each = len(input_ids) // self._questions
        for row in torch.as_tensor(halts).expand(len(input_ids)).nonzero()[:, 0].tolist():
            if self._end_tokens.isdisjoint(reply := input_ids[row, self._prompt_length :].tolist()):
                self._halted[(row // rows_each, *reply)] = reason

    def completion(self, question: int, row: list[int]) -> Completion:
        ids = list(takewhile(lambda x: x not in self._end_tokens, row))
        if (reason := self._halted.get((question, *ids))) is not None:
            return Completion(ids, reason)
        if len(ids) < len(row):
            return Completion(ids, "end_token")
        return Completion(ids, "max_new_tokens" if len(ids) >= self._most else "stopping_criteria")


class _Noted(StoppingCriteria):
    """A criterion that tells the `endings` which replies it halts."""

    def __init__(self, criterion: Any, reason: StopReason, endings: _Endings) -> None:
        self._criterion, self._reason, self._endings = criterion, reason, endings

    def __call__(self, input_ids: Tensor, scores: Any, **others: Any) -> Any:
        halts = self._criterion(input_ids, scores, **others)
        self._endings.note(input_ids, halts, self._reason)
        return halts


class _AtStopString(StoppingCriteria):
    """It reads each reply from its start, as beams change their places and drafts are undone."""

    def __init__(self, stops: StopStrings, context: Tokens, questions: Sequence[Tokens]) -> None:
        self._stops, self._context, self._questions = stops, context, questions
        self._prompt_length = len(context) + max(map(len, questions))

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        replies = input_ids[:, self._prompt_length :].tolist()
        rows_each, ended = len(replies) // len(self._questions), []
        for row, reply in enumerate(replies):
            watcher = StopWatcher(self._stops, self._context, self._questions[row // rows_each])
            ended.append(any(map(watcher.ends_at, reply)))
        return torch.tensor(ended, device=input_ids.device)


class _Cancelling(StoppingCriteria):
    def __init__(self, options: Options) -> None:
        self._options = options

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        self._options.check_not_cancelled()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class _CompletionOnly:
    """Gives a streamer an empty prompt, so that it never prints the context."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._started = streamer, False

    def put(self, tokens: Tensor) -> None:
        self._streamer.put(tokens if self._started else tokens[:, :0])
        self._started = True

    def end(self) -> None:
        self._streamer.end()
