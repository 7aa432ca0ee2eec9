"""What a step's logits come to: each row's next token, or the likelihood of given tokens."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.transfer import Download, upload
from kvcomp.engine.stop_strings import StopStrings, StopWatcher
from kvcomp.errors import UnsupportedError
from kvcomp.model import generation
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.generation import StockRules, generation_option
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens

StopReason = Literal["end_token", "max_new_tokens", "stop_string", "stopping_criteria"]


_POSITIONS_AT_ONCE = 256  # bounds the float32 copy of a large vocabulary's logits


class Decoding:
    """How answers are written. Requests that share one object have their tokens chosen together.

    `options` are the stock `generate`'s: `do_sample`, `temperature`, `stop_strings` and so on.
    As there, the checkpoint's generation config fills in the rest: see `only_as_given`.
    `StopStrings` says what `stops_only_in_answer` and `reasoning_end` do.
    """

    stops_only_in_answer = False

    def __init__(
        self,
        parts: ModelParts,
        tokenizer: Any,
        max_new_tokens: int,
        options: Mapping[str, Any],
        processor: Any = None,
        reasoning_end: str | None = None,
    ) -> None:
        self._parts, self.max_new_tokens = parts, max_new_tokens
        template = ChatTemplate(tokenizer, processor)
        self._settings = generation.settings_for(parts.root, template, options)
        self._settings["max_new_tokens"] = max(1, max_new_tokens)
        if (mode := generation.needs_stock_loop(parts.root, self._settings)) is not None:
            raise UnsupportedError(f"The engine chooses one token at a time, so not by {mode}.")
        self.samples: bool = self._settings["do_sample"]
        self.end_tokens = frozenset(self._settings.get("eos_token_id") or ())
        strings = generation_option(parts.root, self._settings, "stop_strings")
        how = self.stops_only_in_answer, reasoning_end
        self.stop_strings = StopStrings(template.tokenizer, strings, *how) if strings else None
        self.rules = self.rules_for(upload([[0]], parts.input_device))
        self.reads_history = self.rules.read_history
        self.is_plain_greedy = not (self.samples or self.reads_history or self.rules.processors)

    def new_seed(self) -> int | None:
        """For a sampled row, from torch's own generator: `torch.manual_seed` repeats a run."""
        return int(torch.randint(2**62, (), device="cpu")) if self.samples else None

    def rules_for(self, prompt: Tensor) -> StockRules:
        return StockRules.of(self._parts.root, prompt, self._settings)


class TokenChooser:
    """One row's state: its tokens so far, and a random stream of its own."""

    def __init__(
        self,
        decoding: Decoding,
        context: Tokens,
        question: Tokens,
        seed: int | None,
        device: Any,
        top_tokens: int | None = None,
    ) -> None:
        """With `top_tokens`, each of its `ids` gets one of its `likelihoods`: see `Request`."""
        self.decoding, self.ids = decoding, list[int]()
        self.top_tokens, self.likelihoods = top_tokens, list[Likelihood]()
        if seed is None and decoding.samples:
            raise ValueError("A request that samples needs a seed, such as decoding.new_seed().")
        self._random = random.Random(seed or 0)
        # For the next token. A step that fails does not use it up.
        self.draw = self._random.random()
        self.rules, self._history, stops = decoding.rules, None, decoding.stop_strings
        self.watcher = None if stops is None else StopWatcher(stops, context, question)
        if decoding.reads_history:
            prompt = (context + question).plain_ids()
            self._prompt_length = len(prompt)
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

    def draw_again(self) -> None:
        self.draw = self._random.random()


class ChosenTokens:
    """A token for each row. They can feed the next step before the host has read them."""

    def __init__(self, choosers: Sequence[TokenChooser], logits: Tensor) -> None:
        """From logits `[rows, vocabulary]`. No chooser changes."""
        self._choosers, self._groups = choosers, defaultdict[Decoding, list[int]](list)
        for row, chooser in enumerate(choosers):
            self._groups[chooser.decoding].append(row)
        # If so, these must be read before the rows' next step, and the caller's own processors
        # never see a step beyond an answer's end.
        self.reads_history = any(decoding.reads_history for decoding in self._groups)
        self._halts: dict[int, Tensor] = {}
        together: dict[Decoding | None, list[int]] = {}
        for decoding, rows in self._groups.items():
            together.setdefault(None if decoding.is_plain_greedy else decoding, []).extend(rows)
        if len(together) == 1:
            [shared], in_order = together, range(len(choosers))
            self.on_device = self._choose(shared, in_order, logits)  # [rows]; -1 if there is none
        else:
            found = [
                self._choose(shared, rows, logits[upload(rows, logits.device)])
                for shared, rows in together.items()
            ]
            places = np.argsort(np.concatenate(list(together.values())))
            self.on_device = torch.cat(found)[upload(places, logits.device)]
        halts = [x.to(self.on_device).view(1) for x in self._halts.values()]
        self._download = Download(torch.cat([self.on_device, *halts]) if halts else self.on_device)
        self._scored = {i: x.top_tokens for i, x in enumerate(choosers) if x.top_tokens is not None}
        if self._scored:
            own = upload(list(self._scored), logits.device)
            tokens, tops = self.on_device[own].clamp(min=0), list(self._scored.values())
            self._measured = MeasuredLikelihoods(logits[own], tokens, [1] * len(tops), tops)

    def _choose(self, decoding: Decoding | None, rows: Sequence[int], logits: Tensor) -> Tensor:
        if decoding is None:
            return _best(logits)
        choosers = [self._choosers[row] for row in rows]
        scores = _processed(decoding, choosers, logits)
        tokens = _sample(scores, [x.draw for x in choosers]) if decoding.samples else _best(scores)
        if decoding.reads_history:
            for row, chooser, token in zip(rows, choosers, tokens.clamp(min=0), strict=True):
                history = chooser.history(token)
                if chooser.rules.criteria:
                    self._halts[row] = chooser.rules.criteria(history, None)
        return tokens.to(logits.device)

    def read(self) -> dict[TokenChooser, StopReason | ValueError]:
        """Add each token to its chooser's `ids`, and say why the answers that end there do so."""
        choosers, tokens = self._choosers, self._download.tolist()
        halts = zip(self._halts, tokens[len(choosers) :], strict=True)
        stops: dict[int, StopReason] = {row: "stopping_criteria" for row, halt in halts if halt}
        ends: dict[TokenChooser, StopReason | ValueError] = {}
        measured = zip(self._scored, self._measured.read(), strict=True) if self._scored else ()
        for row, likelihood in measured:
            if isinstance(likelihood, ValueError):
                tokens[row] = -1
            else:
                choosers[row].likelihoods.append(likelihood)
        for decoding, rows in self._groups.items():
            for row in rows:
                chooser, token = choosers[row], tokens[row]
                if token < 0:
                    ends[chooser] = ValueError(
                        "No token can be chosen, as the logits hold a NaN or allow nothing. In "
                        "float16, the model may have overflowed: try bfloat16."
                    )
                    continue
                chooser.ids.append(token)
                if token in decoding.end_tokens:
                    ends[chooser] = "end_token"
                elif chooser.watcher is not None and chooser.watcher.ends_at(token):
                    ends[chooser] = "stop_string"
                elif row in stops or len(chooser.ids) >= decoding.max_new_tokens:
                    ends[chooser] = stops.get(row, "max_new_tokens")
        return ends


def _processed(decoding: Decoding, choosers: list[TokenChooser], logits: Tensor) -> Tensor:
    if decoding.reads_history:
        scores = logits.to(choosers[0].history().device, torch.float32, copy=True)
        pairs = zip(choosers, scores.split(1), strict=True)
        return torch.cat([x.rules.processors(x.history(), own) for x, own in pairs])
    if decoding.rules.processors:
        no_history = logits.new_empty(len(logits), 0, dtype=torch.long)
        return decoding.rules.processors(no_history, logits.to(torch.float32, copy=True))
    return logits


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


@dataclass(frozen=True)
class Likelihood:
    """How likely the model finds tokens that it is given, with one entry for each."""

    log_probabilities: tuple[float, ...] = ()
    is_greedy: tuple[bool, ...] = ()  # whether it was the model's own first choice
    # If they were asked for: the likeliest tokens in its place, each with its log-probability.
    top: tuple[tuple[tuple[int, float], ...], ...] = ()

    @classmethod
    def joined(cls, parts: Sequence["Likelihood"]) -> "Likelihood":
        return cls(
            tuple(x for part in parts for x in part.log_probabilities),
            tuple(x for part in parts for x in part.is_greedy),
            tuple(x for part in parts for x in part.top),
        )

    @property
    def total(self) -> float:
        return math.fsum(self.log_probabilities)


class MeasuredLikelihoods:
    """Those of several rows, on their way to the host. The device is read once for all."""

    def __init__(
        self, logits: Tensor, ids: Tensor, counts: Sequence[int], top_tokens: Sequence[int | None]
    ) -> None:
        """From logits `[tokens, vocabulary]` and ids `[tokens]`, of which rows have `counts`."""
        self._most = min(max(x or 0 for x in top_tokens), logits.shape[1])
        found = []
        parts = (x.split(_POSITIONS_AT_ONCE) for x in (logits, ids))
        for scores, tokens in zip(*parts, strict=True):
            of_all = scores.log_softmax(-1, dtype=torch.float32)
            lines = [of_all.gather(1, tokens[:, None])[:, 0], (scores.argmax(-1) == tokens).float()]
            if self._most:
                highest, top_ids = of_all.topk(self._most)
                lines += [*top_ids.float().T, *highest.T]  # float32 is exact up to 16 million
            found.append(torch.stack(lines))
        self._download = Download(torch.cat(found, dim=1))
        places = starmap(slice, pairwise([0, *accumulate(counts)]))
        self._rows = list(zip(places, top_tokens, strict=True))

    @classmethod
    def of_given(
        cls,
        logits: Sequence[Tensor],
        ids: Sequence[Sequence[int]],
        top_tokens: Sequence[int | None],
    ) -> "MeasuredLikelihoods":
        """From each row's logits `[tokens, vocabulary]`."""
        whole = logits[0] if len(logits) == 1 else torch.cat(list(logits))
        targets = upload([token for own in ids for token in own], whole.device)
        return cls(whole, targets, [len(own) for own in ids], top_tokens)

    def read(self) -> list[Likelihood | ValueError]:
        log_probabilities, is_greedy, *lines = self._download.tolist()
        top_ids, highest = lines[: self._most], lines[self._most :]

        def of_row(own: slice, top_tokens: int | None) -> Likelihood | ValueError:
            if any(map(math.isnan, log_probabilities[own])):
                return ValueError(
                    "The logits hold a NaN, so no likelihood can be measured. If the model "
                    "overflows in float16, load it in bfloat16 or float32."
                )
            ranks = list(zip(top_ids, highest, strict=True))[:top_tokens]
            places = () if top_tokens is None else range(own.start, own.stop)
            top = tuple(tuple((int(ids[i]), scores[i]) for ids, scores in ranks) for i in places)
            return Likelihood(tuple(log_probabilities[own]), tuple(map(bool, is_greedy[own])), top)

        return list(starmap(of_row, self._rows))

    def read_or_raise(self) -> list[Likelihood]:
        found = []
        for outcome in self.read():
            if isinstance(outcome, ValueError):
                raise outcome
            found.append(outcome)
        return found
