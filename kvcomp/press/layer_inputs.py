"""What the engine puts behind a view: its rows and queries, its call's checks, and a sweep's memo.

A view is of one layer of one row or, in bulk, of several layers of several rows. The heads then lie
row after row, and within a row layer after layer. Each such layer of a row is a *member*.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionRule
from kvcomp.cache.gradients import gradients_on
from kvcomp.cache.transfer import Download
from kvcomp.errors import UnsupportedError
from kvcomp.model.parts import ModelParts
from kvcomp.model.rope import Rope
from kvcomp.model.tokens import Tokens
from kvcomp.press.roles import NO_ROLES, RowRoles


class RowFacts(NamedTuple):
    key: int  # the `id` of its `Row`, by which a check that is read late finds it
    seen: int  # its tokens so far
    rope_offset: int  # the next position id, less `seen`
    tokens: Tokens | None = None  # all of them, where they are known
    prompt_length: int | None = None  # as in `Row`
    roles: RowRoles = NO_ROLES


@dataclass(frozen=True, eq=False)
class RecentTokens:
    """The rows' newest tokens, padding left out. They are gathered only if a press reads them."""

    count: int
    queries: Callable[[], Tensor]  # [heads, G, Q, D], after RoPE
    hidden_states: Callable[[], Tensor]  # [members, Q, width]


class Check(NamedTuple):
    """Of what a press has computed. Making one takes no wait for the device."""

    faults: Tensor  # [rows * layers]: how many entries of each are at fault
    rows: tuple[int, ...]  # as `RowFacts.key`
    layers: tuple[int, ...]
    message: str  # "{layer}" and "{count}" in it stand for a layer at fault, and its faults
    kind: type[Exception]


class Checks:
    """Those of one forward call. On a GPU they are read together, once the call is over."""

    def __init__(self) -> None:
        self.put_off: list[Check] | None = None

    def add(self, check: Check) -> None:
        if self.put_off is not None and not check.faults.is_cpu:
            self.put_off.append(check)
        elif error := _first_error([check]):
            raise error

    @contextmanager
    def putting_off(self) -> Iterator[list[Check]]:
        """Collect the block's checks. If it fails, a check that failed is named as the cause."""
        self.put_off = collected = list[Check]()
        try:
            yield collected
        except Exception:
            if cause := _first_error(collected):
                raise cause from None
            raise
        finally:
            self.put_off = None


class CheckOutcomes:
    """The outcomes of some checks, on their way to the host. Reading them takes one wait."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks, self._counts = checks, None
        if faults := [check.faults.to(checks[0].faults.device) for check in checks]:
            self._counts = Download(faults[0] if len(faults) == 1 else torch.cat(faults))

    def errors(self) -> Iterator[tuple[int, int, Exception]]:
        """For each layer at fault in each row: the check's number, the row and the error."""
        counts = [] if self._counts is None else self._counts.tolist()
        if not any(counts):
            return
        left = iter(counts)
        for number, check in enumerate(self._checks):
            for row, layer in product(check.rows, check.layers):
                if count := next(left):
                    message = check.message.replace("{layer}", str(layer))
                    yield number, row, check.kind(message.replace("{count}", str(count)))


def _first_error(checks: Sequence[Check]) -> Exception | None:
    return next((error for _, _, error in CheckOutcomes(checks).errors()), None)


class Memo:
    """What the cells of a sweep have already worked out, for one layer or one context."""

    def __init__(self) -> None:
        # Of `shared` methods: the key, the result, and the checks on it that were put off.
        self.results: list[tuple[list[Any], Any, list[Check]]] = []
        self._sorts: dict[Any, tuple[list[Tensor], Tensor]] = {}

    def sorted(self, sort: Callable[..., Tensor], *keys: Tensor) -> Tensor:
        """`sort(*keys)`. A press's ratios follow each other, so the last sort is all that is held.

        Keys are compared by value, and copies are held, as a press may write to its own tensors.
        """
        if not keys[0].is_cpu:  # comparing would wait for a GPU, which sorts quickly
            return sort(*keys)
        kind = sort, *((key.shape, key.dtype, key.device) for key in keys)
        if kind not in self._sorts or not all(map(torch.equal, self._sorts[kind][0], keys)):
            self._sorts[kind] = [key.clone() for key in keys], sort(*keys)
        return self._sorts[kind][1].clone()


@dataclass(frozen=True, eq=False)
class LayerInputs:
    parts: ModelParts
    backend: str
    layers: tuple[int, ...]
    rows: tuple[RowFacts, ...]
    rule: AttentionRule  # with the sinks of all the heads
    new: int  # the tokens that this call fed to each row
    known_recent: RecentTokens | None = None
    future_mask: Tensor | None = None  # [Q, Q] later tokens that the queries saw
    ends_turn: bool = False
    memo: Memo | None = None  # where several presses look at this layer
    checks: Checks = field(default_factory=Checks)
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)  # in the model's call

    @cached_property
    def seen(self) -> int:
        """Of the longest row. They differ only for a press that `takes_any_length`."""
        return max(row.seen for row in self.rows)

    @property
    def rope_offset(self) -> int:
        return self.rows[0].rope_offset

    @property
    def members(self) -> int:
        return len(self.rows) * len(self.layers)

    def member(self, number: int, heads: slice) -> "LayerInputs":
        """Of one member, which has these of the heads."""
        if self.members == 1:
            return self
        row, layer = divmod(number, len(self.layers))
        rule, own = self.rule, None
        if (recent := self.known_recent) is not None:
            own = RecentTokens(
                recent.count,
                lambda: recent.queries()[heads],
                lambda: recent.hidden_states()[number, None],
            )
        return replace(
            self,
            layers=(self.layers[layer],),
            rows=(self.rows[row],),
            rule=rule if rule.sinks is None else replace(rule, sinks=rule.sinks[heads]),
            known_recent=own,
        )

    @property
    def tokens(self) -> Tokens:
        return self.tokens_by_row[0]

    @property
    def tokens_by_row(self) -> list[Tokens]:
        known = [row.tokens for row in self.rows if row.tokens is not None]
        if len(known) < len(self.rows):
            raise UnsupportedError(
                "Token ids and spans are known in a prefill, not while decoding."
            )
        return known

    @property
    def recent(self) -> RecentTokens:
        if self.known_recent is None:
            raise UnsupportedError(
                "Queries and hidden states are gone once the prefill is over. "
                "Put what `finish` needs into `layer.notes`, in `compress`."
            )
        return self.known_recent

    @property
    def rope(self) -> Rope:
        return self.parts.layers[self.layers[0]].rope

    def common_rope(self, like: Tensor) -> Rope:
        """For turning the vectors of all layers at once. `like` is any of them."""
        if len({self.parts.layers[layer].rope.turns(like) for layer in self.layers}) > 1:
            raise UnsupportedError(
                f"Layers {list(self.layers)} look alike, but only some of them have RoPE. "
                "Set `press.in_bulk = False` to have the press see them one by one."
            )
        return self.rope

    @cached_property
    def before_rope(self) -> tuple[Tensor, Tensor]:
        """Queries `[heads, G, Q, D]` and keys `[heads, Q, D]`, from each layer's own module."""
        with gradients_on(self.has_gradients):  # whoever happens to ask first
            states, stop = self.recent.hidden_states(), self.seen + self.rope_offset
            ids = torch.arange(stop - self.recent.count, stop, device=states.device)
            found = [
                self.parts.layers[layer].rope.before_rope(own, ids)
                for layer, own in zip(self.layers * len(self.rows), states, strict=True)
            ]
            if len(found) == 1:
                return found[0]
            queries, keys = map(torch.cat, zip(*found, strict=True))
            return queries, keys
