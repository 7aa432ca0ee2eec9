"""Choosing each row's next token, and telling whether its answer ends there."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import StopStringCriteria

from kvcomp.cache.transfer import upload
from kvcomp.errors import UnsupportedError
from kvcomp.model import calls, generation
from kvcomp.model.generation import StockRules
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens

StopReason = Literal["end_token", "max_new_tokens", "stop_string", "stopping_criteria"]
_NO_TOKEN = 2**31  # to `StopStringCriteria`, an id beyond the vocabulary matches no text


class Decoding:
    """How answers are written. Requests that share one object have their tokens chosen together.

    `options` are the stock `generate`'s: `do_sample`, `temperature`, `stop_strings` and so on.
    As there, a stop string may begin in the prompt, unless `stops_only_in_answer` is set.
    """

    stops_only_in_answer = False

    def __init__(
        self, parts: ModelParts, tokenizer: Any, max_new_tokens: int, options: Mapping[str, Any]
    ) -> None:
        self._parts, self.max_new_tokens = parts, max_new_tokens
        self._settings = generation.settings_for(parts.root, tokenizer, options)
        self._settings["max_new_tokens"] = max(1, max_new_tokens)
        if (mode := generation.needs_stock_loop(parts.root, self._settings)) is not None:
            raise UnsupportedError(f"The engine chooses one token at a time, so not by {mode}.")
        self.samples: bool = self._settings["do_sample"]
        self.end_tokens = frozenset(self._settings.get("eos_token_id") or ())
        strings = calls.generation_option(parts.root, self._settings, "stop_strings")
        self.stop_strings = StopStringCriteria(tokenizer, strings) if strings else None
        self.rules = self.rules_for(upload([[0]], parts.input_device))

    def new_seed(self) -> int | None:
        """For a sampled row, from torch's own generator: `torch.manual_seed` repeats a run."""
        return int(torch.randint(2**62, (), device="cpu")) if self.samples else None

    def rules_for(self, prompt: Tensor) -> StockRules:
        return StockRules.of(self._parts.root, prompt, self._settings)


class TokenChooser:
    """One row's state: its tokens so far, and a random stream of its own."""

    def __init__(
        self, decoding: Decoding, context: Tokens, question: Tokens, seed: int | None, device: Any
    ) -> None:
        self.decoding, self.ids = decoding, list[int]()
        if seed is None and decoding.samples:
            raise ValueError("A request that samples needs a seed, such as decoding.new_seed().")
        self._random = random.Random(seed or 0)
        # For the next token. A step that fails does not use it up.
        self.draw = self._random.random()
        self.rules, self._history, self.last_ids = decoding.rules, None, list[int]()
        if decoding.rules.read_history or decoding.stop_strings is not None:
            prompt = (context + question).plain_ids()
            self._prompt_length = len(prompt)
            if decoding.stop_strings is not None:
                self.last_ids = [_NO_TOKEN] * decoding.stop_strings.maximum_token_len
                if not decoding.stops_only_in_answer:
                    self.last_ids = (self.last_ids + prompt.tolist())[-len(self.last_ids) :]
            if decoding.rules.read_history:
                room = prompt.new_zeros(decoding.max_new_tokens)
                self._history = upload(torch.cat([prompt, room])[None], device)
                self.rules = decoding.rules_for(self.history())

    def history(self, candidate: Tensor | None = None) -> Tensor:
        """`[1, tokens]` on the device: the prompt, the answer so far, and any `candidate`."""
        assert self._history is not None
        length = self._prompt_length + len(self.ids)
        if candidate is not None:
            self._history[0, length] = candidate
        return self._history[:, : length + (candidate is not None)]

    def accept(self, token: int) -> None:
        self.ids.append(token)
        self.last_ids = [*self.last_ids, token][1:]
        self.draw = self._random.random()


def choose_tokens(
    choosers: Sequence[TokenChooser], logits: Tensor
) -> list[tuple[int, StopReason | None]]:
    """From logits `[rows, vocabulary]`. This is the one place where a step reads the device."""
    groups: dict[Decoding, list[int]] = {}
    for row, chooser in enumerate(choosers):
        groups.setdefault(chooser.decoding, []).append(row)
    on_device = []
    for decoding, rows in groups.items():
        own = logits if len(groups) == 1 else logits[upload(rows, logits.device)]
        on_device.append(_choose(decoding, [choosers[row] for row in rows], own))
    found = iter(torch.cat(on_device).tolist())

    chosen: dict[int, tuple[int, StopReason | None]] = {}
    for decoding, rows in groups.items():
        tokens, halted = zip(*(next(found) for _ in rows), strict=True)
        if min(tokens) < 0:
            raise ValueError(
                "No token can be chosen, as the logits hold a NaN or allow nothing. In float16, "
                "the model may have overflowed: try bfloat16."
            )
        matched = _matches_stop_string(decoding, [choosers[row] for row in rows], tokens)
        for row, token, halts, matches in zip(rows, tokens, halted, matched, strict=True):
            chosen[row] = token, _stop_reason(choosers[row], token, halts, matches)
    return [chosen[row] for row in range(len(choosers))]


def _choose(decoding: Decoding, choosers: list[TokenChooser], logits: Tensor) -> Tensor:
    """`[rows, 2]`: the token, and whether a stopping criterion ends the answer with it."""
    scores, one_by_one = logits, decoding.rules.read_history
    if one_by_one:
        scores = logits.to(choosers[0].history().device, torch.float32, copy=True)
        pairs = zip(choosers, scores.split(1), strict=True)
        scores = torch.cat([x.rules.processors(x.history(), own) for x, own in pairs])
    elif decoding.rules.processors:
        no_history = logits.new_empty(len(logits), 0, dtype=torch.long)
        scores = decoding.rules.processors(no_history, logits.to(torch.float32, copy=True))
    tokens = _sample(scores, [x.draw for x in choosers]) if decoding.samples else _best(scores)
    halted = torch.zeros_like(tokens)
    if one_by_one:
        for row, (chooser, token) in enumerate(zip(choosers, tokens.clamp(min=0), strict=True)):
            history = chooser.history(token)
            if chooser.rules.criteria:
                halted[row : row + 1] = chooser.rules.criteria(history, None)
    return torch.stack([tokens, halted], dim=1).to(logits.device)


def _best(scores: Tensor) -> Tensor:
    """Each row's highest token; -1 where a score is NaN, which `max` would pick."""
    highest, tokens = scores.max(-1)
    return tokens.masked_fill(highest.isnan(), -1)


def _sample(scores: Tensor, draws: list[float]) -> Tensor:
    """The token at which each row's cumulative probability passes its draw; -1 if there is none.

    So a row takes one number a step from its own stream, whatever the batch and the device.
    """
    dtype = torch.float32 if scores.is_mps else torch.float64  # Apple's GPUs have no float64
    cumulative = scores.to(dtype).softmax(-1).cumsum(-1)
    total = cumulative[:, -1:]
    targets = upload(draws, scores.device, dtype)[:, None] * total
    tokens = torch.searchsorted(cumulative, targets, right=True).clamp(max=scores.shape[1] - 1)
    return tokens.masked_fill(total.isnan(), -1)[:, 0]


def _matches_stop_string(
    decoding: Decoding, choosers: list[TokenChooser], tokens: Sequence[int]
) -> list[bool]:
    """On the host, where the tokens are by now, in one call for all rows."""
    if decoding.stop_strings is None:
        return [False] * len(tokens)
    ends = [[*x.last_ids, token] for x, token in zip(choosers, tokens, strict=True)]
    return decoding.stop_strings(torch.tensor(ends, device="cpu"), None).tolist()


def _stop_reason(
    chooser: TokenChooser, token: int, halts: bool, matches: bool
) -> StopReason | None:
    if token in chooser.decoding.end_tokens:
        return "end_token"
    if matches:
        return "stop_string"
    if halts:
        return "stopping_criteria"
    return "max_new_tokens" if len(chooser.ids) + 1 >= chooser.decoding.max_new_tokens else None
