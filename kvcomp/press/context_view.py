"""What a press sees once the whole prefill is over: one row of every layer."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress, islice
from numbers import Real
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AutoTokenizer

from kvcomp.cache.gradients import gradients_on
from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.generation import end_tokens
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.budget import check_count
from kvcomp.press.entries import ranks
from kvcomp.press.layer_inputs import Checks, Memo
from kvcomp.press.layer_view import LayerView

Observer = Callable[[LayerView], None]
Ids = tuple[int, ...]  # of one pass


class PassQueries(NamedTuple):
    """The N queries that some passes brought to the layers of one view, from `ContextView.queries`.

    A query's whole attention follows from these, and from any entries that it is to read.
    """

    queries: Tensor
    """The queries `[H, G, N, D]` after RoPE, pass after pass."""
    oldest: Tensor
    """The first position `[N]` that each query may see. Without a sliding window it is 0."""
    own_log_sums: Tensor
    """The log `[H, G, N, 1]` of the sum of exp(logit), over its own pass and any sink logit."""
    own_outputs: Tensor
    """Its attention output `[H, G, N, D]` under that same softmax. Both are in float32."""


class Sampling(NamedTuple):
    max_new_tokens: int
    temperature: float
    seed: int
    end_tokens: frozenset[int]


class PassRunner(Protocol):
    """How a `ContextView` has the engine run the model after the context."""

    def check_can_run(self, method: str, tokens: int) -> None: ...
    def check_is_constant(self) -> None: ...
    def replay(self, inputs: Tensor, observe: Observer, objective: Any) -> dict[int, Tensor]: ...
    def generate(self, prompts: tuple[Ids, ...], sampling: Sampling) -> list[Tensor]: ...
    def queries(self, passes: tuple[Ids, ...]) -> dict[int, PassQueries]: ...
    def logits(self, passes: tuple[Ids, ...], last: tuple[int, ...]) -> Tensor: ...
    def logits_over(
        self,
        views: Mapping[tuple[int, ...], LayerView],
        next_position_id: int | None,
        passes: tuple[Ids, ...],
        last: tuple[int, ...],
    ) -> Tensor: ...


class ContextView:
    """One row of every layer, which `Press.finish` and `Press.finish_decoding` are given.

    Use it to share a budget across layers, or to run passes of your own over the cache. Shapes are
    written as for `LayerView`: H KV heads, T entries in a head, and Q queries.

    A *pass* is a tensor of ids `[tokens]` that is read straight after the context. Passes do not
    see each other, and are forgotten afterwards. They run in a prefill, and not while decoding.
    """

    def __init__(
        self,
        parts: ModelParts,
        groups: list[tuple[int, ...]],
        tokens: Tokens | None,
        template: ChatTemplate | None,
        views: Callable[[], dict[int, LayerView]],
        runner: PassRunner,
        checks: Checks,
        memo: Memo | None = None,
        was_moved: bool = False,
    ) -> None:
        self._parts, self._known_tokens, self._given_template = parts, tokens, template
        self.was_moved = was_moved
        """This is true if a press has called `continue_at` on this row, after an earlier call."""
        self._views, self._runner, self._memo = views, runner, memo
        self._groups, self._checks = groups, checks  # a group is the layers of one view
        self._as_given: dict[int, tuple[LayerView, dict[str, Tensor]]] = {}
        self._next_position_id: int | None = None
        self._ids: dict[str, list[int]] = {}  # by text

    @cached_property
    def layers(self) -> dict[int, LayerView]:
        """This dict holds a view of each attention layer, by its index in the model.

        What it holds when `finish` returns is stored. These views have no queries or hidden
        states, so put what you need of those into `layer.notes` in `compress`. For a press that
        runs `in_bulk`, a view may hold several layers, and stands under its `index`.
        """
        layers = self._views()
        self._as_given = {index: (layer, dict(layer.notes)) for index, layer in layers.items()}
        return layers

    @property
    def _tokens(self) -> Tokens:
        if self._known_tokens is None:
            raise UnsupportedError("Token ids are known in a prefill, not while decoding.")
        return self._known_tokens

    @property
    def has_encoded_keys(self) -> bool:
        """This is true if a codec stores any key. Unlike `layer.encoded`, it takes no wait."""
        return any(layer._key_codes.tables for layer in self.layers.values())

    @property
    def _is_untouched(self) -> bool:
        """Whether `finish` has so far replaced no layer and no note."""
        return all(
            self.layers.get(index) is layer
            and layer.notes.keys() == notes.keys()
            and all(layer.notes[name] is note for name, note in notes.items())
            for index, (layer, notes) in self._as_given.items()
        )

    @property
    def model(self) -> Any:
        """This is the transformers model whose cache is being compressed."""
        return self._parts.root

    @property
    def complete(self) -> bool:
        """This is true once every layer has run. Only a press that `cascades` is called sooner."""
        return sum(map(len, self._groups)) == len(self._parts.layers)

    def rank(
        self, scores: Mapping[int, Tensor], priorities: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        """Return a distinct rank for every entry of the model, as `[H, T]` for each layer.

        `scores` and `priorities` hold a tensor `[H, T]` for each layer's index. They count as in
        `LayerView.rank`: a higher rank is kept, and a tie goes to the lower layer.
        """
        layers, device = self.layers, self._parts.input_device
        for index, layer in layers.items():
            layer._check_scores(scores[index], None if priorities is None else priorities[index])

        def in_order(key: Mapping[int, Tensor]) -> Tensor:
            """Flat, from the lowest layer to the highest, which a view in bulk may skip among."""
            by_layer: dict[int, Tensor] = {}
            for index, layer in layers.items():
                own = key[index].expand_as(layer.positions).reshape(len(layer.indices), -1)
                by_layer.update(zip(layer.indices, own.to(device), strict=True))
            return torch.cat([by_layer[index] for index in sorted(by_layer)])

        evictable = None
        if not all(layer._all_evictable for layer in layers.values()):
            evictable = {index: layer.evictable for index, layer in layers.items()}
        ranked = ranks(*(in_order(x) for x in (evictable, priorities, scores) if x is not None))
        sizes = {
            i: x.positions.numel() // len(x.indices) for x in layers.values() for i in x.indices
        }
        parts = dict(
            zip(sorted(sizes), ranked.split([sizes[i] for i in sorted(sizes)]), strict=True)
        )
        return {
            index: torch.cat([parts[i] for i in x.indices])
            .view(x.positions.shape)
            .to(x.keys.device)
            for index, x in layers.items()
        }

    def keep_top(self, ranks: Mapping[int, Tensor], count: int) -> None:
        """Keep the `count` highest entries of all layers and heads together, in `layers`.

        `ranks` is what `rank` returned, with a tensor `[H, T]` for each layer.
        """
        least = sum(rank.numel() for rank in ranks.values()) - count
        for index, rank in ranks.items():
            self.layers[index] = self.layers[index].keep(rank >= least)

    def continue_at(self, position_id: int) -> None:
        """Give the next token this position id, as a press does that has re-rotated the keys.

        A layer's `positions` go on counting the original text.
        """
        self._next_position_id = position_id

    def replay(
        self,
        inputs: Tensor,
        observe: Observer,
        objective: Callable[[Tensor], Tensor] | None = None,
    ) -> dict[int, Tensor]:
        """Run ids `[Q]`, or embeddings `[Q, width]`, after the context, and then forget them.

        The cache is as `compress` left it. `observe` gets each layer, with the new entries last.
        An `objective` maps the last block's output `[Q, width]` to a number; the result then holds
        its gradient `[Q, width]` for each layer's attention output.
        """
        self._check_can_run("replay", len(inputs))
        return self._runner.replay(inputs, observe, objective)

    def generate(
        self,
        prompts: Iterable[Tensor],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[Tensor]:
        """Return the model's continuation of each prompt, on the cache as `compress` left it.

        Each prompt is a pass. Each continuation is ids `[tokens]` on the CPU, which stop before an
        end token. A `temperature` of 0 is greedy. Above 0, each prompt samples from the whole
        vocabulary, with a random stream that depends only on the `seed` and its place in the list.
        """
        check_count("max_new_tokens", max_new_tokens)
        check_count("seed", seed)
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or a positive number; got {temperature!r}.")
        if not (ids := self._checked_passes("generate", prompts, max_new_tokens)):
            return []
        ends = frozenset(end_tokens(self.model, self._template))
        sampling = Sampling(int(max_new_tokens), float(temperature), int(seed), ends)
        return self._runner.generate(ids, sampling)

    def queries(self, passes: Iterable[Tensor]) -> dict[int, PassQueries]:
        """Return the queries of some passes, on the cache as `compress` left it.

        They stand under the keys of `layers`, with the same heads, and have no gradients.
        """
        if not (ids := self._checked_passes("queries", passes)):
            raise ValueError("context.queries needs at least one pass.")
        return self._runner.queries(ids)

    def logits(
        self,
        passes: Iterable[Tensor],
        last: int | Sequence[int] | None = None,
        layers: Mapping[int, LayerView] | None = None,
    ) -> Tensor:
        """Return the logits `[sum(last), vocabulary]` of the `last` tokens of each pass.

        `last` is one number, or one for each pass. By default all tokens count. The model reads
        the cache as `compress` left it, or else `layers`, which has a view for each key of
        `self.layers`. Within `training`, the logits have a gradient for what was given to those
        views' `edit` and `extend`. The model's weights never get one.
        """
        ids = self._checked_passes("logits", passes)
        counts = _checked_last(last, ids)
        ids, counts = tuple(compress(ids, counts)), tuple(filter(None, counts))
        if not ids:
            raise ValueError("context.logits needs at least one token whose logits are wanted.")
        if layers is None:
            return self._runner.logits(ids, counts)
        views = self._checked_views(layers)
        if torch.is_grad_enabled():
            self._runner.check_is_constant()
        return self._runner.logits_over(views, self._next_position_id, ids, counts)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Turn gradients on for a `with` block, in which the press trains tensors of its own.

        The context is a constant there, and no graph is stored with it. So if the model's call has
        gradients on, `finish` starts again without them, and the cache refuses a backward pass.
        """
        self._runner.check_can_run("training", 0)
        self._runner.check_is_constant()
        with gradients_on():
            yield

    def _check_can_run(self, method: str, tokens: int) -> None:
        if not self.complete:
            what = "A replay" if method == "replay" else f"context.{method}"
            raise UnsupportedError(f"{what} needs every layer. Wait until `context.complete`.")
        self._runner.check_can_run(method, tokens)

    def _checked_passes(
        self, method: str, passes: Iterable[Tensor], written: int = 0
    ) -> tuple[Ids, ...]:
        """So many tokens may be `written` after each."""
        given, vocabulary = list(passes), self._parts.decoder.config.vocab_size
        for number, own in enumerate(given):
            is_ids = isinstance(own, Tensor) and own.dtype in (torch.int32, torch.int64)
            if not (is_ids and own.ndim == 1 and len(own)):
                got = f"{own.dtype} of shape {list(own.shape)}" if isinstance(own, Tensor) else own
                raise ValueError(
                    f"context.{method} takes a list of tensors, each of one or more token ids; "
                    f"number {number} is {got!s:.80}."
                )
        self._check_can_run(method, max(map(len, given), default=0) + written)
        if not given:
            return ()
        device = next((x.device for x in given if not x.is_cpu), "cpu")  # so that it waits once
        flat = torch.cat([x.to(device, non_blocking=True) for x in given]).tolist()
        if wrong := [x for x in (min(flat), max(flat)) if not 0 <= x < vocabulary]:
            raise ValueError(
                f"context.{method} was given the token id {wrong[0]}, "
                f"but the model's ids run from 0 to {vocabulary - 1}."
            )
        left = iter(flat)
        return tuple(tuple(islice(left, len(own))) for own in given)

    def _checked_views(self, layers: Mapping[int, LayerView]) -> dict[tuple[int, ...], LayerView]:
        """By the layers that each stands for."""
        if set(layers) != (wanted := {group[0] for group in self._groups}):
            raise ValueError(
                f"`layers` must have the keys of context.layers, {sorted(wanted)}; "
                f"got {list(layers)}."
            )
        for index, view in layers.items():
            if not isinstance(view, LayerView):
                raise TypeError(
                    f"layers[{index}] must be a LayerView, such as "
                    f"context.layers[{index}].edit(...); got {type(view).__name__}."
                )
        return {group: layers[group[0]] for group in self._groups}

    @property
    def token_ids(self) -> Tensor:
        """These are the ids `[tokens]` of the whole context, evicted tokens included, on the CPU.

        They are refused for a context that holds images or embeddings, and while decoding.
        """
        if ((self._tokens.spans == Span.IMAGE) | (self._tokens.ids < 0)).any():
            raise UnsupportedError(
                "This press reads the context's token ids, and images or embeddings have none. "
                "Nor have the virtual tokens of a prompt-tuning adapter."
            )
        return self._tokens.ids.to("cpu", copy=True)  # other presses read them too

    def encode(self, text: str) -> Tensor:
        """Return the ids `[tokens]` of a text, on the CPU. No special token is added."""
        if text not in self._ids:
            self._ids[text] = self._template.tokenizer.encode(text, add_special_tokens=False)
        return torch.tensor(self._ids[text], dtype=torch.long)

    @cached_property
    def prefix_length(self) -> int:
        """This many tokens of the chat template stand before the user's text."""
        if (self._tokens.spans == Span.TEMPLATE).any():
            matches = self._tokens.spans == Span.TEMPLATE
        else:
            opening = str(self._template.around_context([False])[0])
            prefix = self.encode(opening)[: len(self._tokens)]
            matches = prefix == self._tokens.ids[: len(prefix)].cpu()
        return int(matches.cumprod(0).sum())

    @property
    def suffix_ids(self) -> Tensor:
        """These ids `[tokens]` end the user's turn and open the assistant's, in the chat template.

        Without a template, they are those of a line break.
        """
        return self.encode(self._suffix)

    @cached_property
    def _suffix(self) -> str:
        return self._template.before_answer() or "\n"

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._given_template is not None:
            return self._given_template
        if not self.model.name_or_path:
            raise ValueError("This press needs a tokenizer: `with press(model, tokenizer=...)`.")
        return ChatTemplate(AutoTokenizer.from_pretrained(self.model.name_or_path))


def _checked_last(last: int | Sequence[int] | None, passes: tuple[Ids, ...]) -> tuple[int, ...]:
    if last is None:
        return tuple(map(len, passes))
    given = last.tolist() if isinstance(last, Tensor) else last
    counts = list(given) if isinstance(given, Iterable) else [given] * len(passes)
    if len(counts) != len(passes):
        raise ValueError(f"`last` has {len(counts)} numbers, for {len(passes)} passes.")
    for number, (count, ids) in enumerate(zip(counts, passes, strict=True)):
        check_count("last", count)
        if count > len(ids):
            raise ValueError(f"`last` is {count} for pass {number}, which has {len(ids)} tokens.")
    return tuple(map(int, counts))
