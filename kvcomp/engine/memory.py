"""How much may be in flight at once: rows, tokens in one call, and bytes."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable

import psutil
import torch

from kvcomp.cache.segment import TAIL_LIMIT
from kvcomp.engine.context import Context, PlannedContext, outcome_of
from kvcomp.engine.request import Request
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press

# Beyond these, a step gains little. A longer context or question still goes in, alone.
MOST_ROWS = 256
_MOST_TOKENS = {"cpu": 2048, "other": 8192}
_SHARE_OF_FREE = {"cuda": 0.8, "other": 0.25}  # the host's memory has other users
_ACTIVATIONS_PER_WIDTH = 32  # values that a token has alive at once, within one layer
_BYTES_PER_LOGIT = 24  # the logits, and the copies that sampling or scoring makes of them
_FIRST_GUESS_TOKENS = 1024  # that a decoding press is taken to hold, until it has been watched
# For presses in bulk. A GPU needs about so large a view for its work to outlast the host's, and a
# CPU is fastest on one that stays in its cache.
_BULK_BYTES = {"cpu": 2**24, "other": 2**30}
_HELD_BYTES = {"cpu": 2**27, "other": 2**30}  # of the layers that wait for them, in all rows
_SHRUNK_SECONDS = 60  # after running out of memory, in a batch that calls keep joining
_BULK_SHARE = 16  # either is at most this part of a GPU's free memory, as a press makes copies


class MemoryPlan:
    def __init__(
        self, parts: ModelParts, max_rows: int | None, limit_bytes: int | None, held_bytes: int = 0
    ) -> None:
        """`held_bytes` of the cache are in memory already, and so take none of what is free."""
        kind = "cpu" if parts.input_device.type == "cpu" else "other"
        self.max_tokens, self._device_limit = _MOST_TOKENS[kind], usable_bytes(parts) + held_bytes
        self.max_rows = max_rows or MOST_ROWS
        self.cache_limit = self._given_limit = math.inf if limit_bytes is None else limit_bytes
        itemsize, config = parts.root.dtype.itemsize, parts.decoder.config
        self._itemsize, self._bytes_per_token = itemsize, bytes_per_token(parts)
        self._activation_bytes = _ACTIVATIONS_PER_WIDTH * config.hidden_size * itemsize
        self._logit_bytes = _BYTES_PER_LOGIT * config.vocab_size
        # For the entries that lie in host memory. On a CPU they are part of the cache.
        self._has_host = parts.input_device.type == "cuda"
        self._host_limit = _usable_on(torch.device("cpu")) if self._has_host else math.inf
        self._peaks: dict[int, int] = {}  # by decoding press: the most that one row has held
        self._parts, self._shrunk_at = parts, -math.inf

    def renew(self, held_bytes: int) -> None:
        """Measure again, as a call joins a batch that holds so much. A batch may run for days."""
        share = _SHARE_OF_FREE["cuda" if self._has_host else "other"]
        self._device_limit = usable_bytes(self._parts) + int(share * held_bytes)
        if self._has_host:
            self._host_limit = _usable_on(torch.device("cpu"))
        self._peaks.clear()
        if time.monotonic() - self._shrunk_at > _SHRUNK_SECONDS:
            self.restore()

    def fits(self, cache_bytes: int, tokens: int = 0, logits: int = 0) -> bool:
        """Whether the cache fits beside a call with so many tokens and rows of logits."""
        workspace = tokens * self._activation_bytes + logits * self._logit_bytes
        return cache_bytes <= min(self.cache_limit, self._device_limit - workspace)

    def fits_on_host(self, host_bytes: int) -> bool:
        return host_bytes <= self._host_limit

    def host_bytes(self, context: Context) -> int:
        """The part of its `cache_bytes` that takes none of the model's devices' memory."""
        return context.host_bytes if self._has_host else 0

    def prefill_host_bytes(self, plans: Iterable[PlannedContext]) -> int:
        """What they may come to put in host memory. Those that keep a whole prompt share a copy."""
        copies = {}
        for plan in plans if self._has_host else ():
            past = None if plan.past is None else outcome_of(plan.past)
            selector = None if plan.press is None else plan.press.query_selector
            selector = selector or (past.selector if isinstance(past, Context) else None)
            if selector is not None and selector.on_host:
                copies[plan if self._makes_copy(plan) else plan.prompt] = self._whole_bytes(plan)
        return sum(copies.values())

    def prefill_bytes(self, plans: Collection[PlannedContext]) -> int:
        """For plans that share a row. Before a press has run, it is taken to keep everything.

        Presses that only evict refer to one whole cache. The others each make a copy. Under
        one that re-rotates keys, a head holds no more entries than it has position ids.
        """
        copies = sum(map(self._makes_copy, plans))
        whole = max(
            self._whole_bytes(x) if x.is_turn else x.position_span.needed * self._bytes_per_token
            for x in plans
        )
        return whole if len(plans) == 1 else whole * (1 + copies)

    def _whole_bytes(self, plan: PlannedContext) -> int:
        """If nothing more is evicted. A turn follows what is left of its past."""
        past = None if plan.past is None else outcome_of(plan.past)
        if isinstance(past, Context):
            return past.cache_bytes + len(plan.prompt.tokens) * self._bytes_per_token
        return plan.length * self._bytes_per_token

    def _makes_copy(self, plan: PlannedContext) -> bool:
        is_coded = plan.bits or (plan.in_16_bits and self._itemsize > 2)
        if is_coded or (press := plan.press) is None:
            return bool(is_coded)
        selects_in_part = press.query_selector is not None and press.query_selector is not press
        return selects_in_part or press.having("edits") is not None

    def row_bytes(self, request: Request, context: Context | None = None) -> int:
        """What a row may come to hold beside its context."""
        asked, answer = len(request.question or ()), request.most_new_tokens
        if not request.needs_row:
            return 0
        tail = min(TAIL_LIMIT, asked + answer) * self._bytes_per_token  # its slot in the table
        whole = (asked + answer) * self._bytes_per_token
        if context is None:
            return tail + whole
        press = request.decoding_press or context.decoding_press
        if press is None:
            copied = context.cache_bytes if context.is_rounded_later else context.state_bytes
            return tail + whole + copied
        # It makes a copy of what it keeps, and keeps far less than a long answer.
        guess = context.cache_bytes + (asked + _FIRST_GUESS_TOKENS) * self._bytes_per_token
        return tail + max(min(context.cache_bytes + whole, guess), self._peaks.get(id(press), 0))

    def watch(self, press: Press, peak_bytes: int) -> None:
        self._peaks[id(press)] = max(peak_bytes, self._peaks.get(id(press), 0))

    def shrink(self, cache_bytes: int) -> None:
        """After running out of memory with this much cache in flight, allow half of it.

        The limit is in bytes and not in rows, so that short contexts still fill a batch.
        """
        self.cache_limit = min(self.cache_limit, cache_bytes // 2)
        self._shrunk_at = time.monotonic()

    def restore(self) -> None:
        self.cache_limit = self._given_limit


def lane_bytes(rows: Iterable[tuple[Request, Context]]) -> int:
    """For the copies of their indices that rows which select have in `selection/lanes.py`.

    The lanes of one selector are as long as the longest, and their number is a power of two.
    """
    by_selector: dict[type, list[int]] = {}
    for request, context in rows:
        if context.index is not None and context.selector is not None:
            size = context.index.lane_bytes(len(request.question or ()) + request.most_new_tokens)
            by_selector.setdefault(type(context.selector), []).append(size)
    return sum(max(sizes) << (len(sizes) - 1).bit_length() for sizes in by_selector.values())


def bytes_per_token(parts: ModelParts) -> int:
    """Of its plain keys and values, in all layers."""
    widths = sum(x.kv_heads * (x.key_size + x.value_size) for x in parts.layers.values())
    return widths * parts.root.dtype.itemsize


def bulk_bytes(device: torch.device) -> int:
    """The most that the entries and queries of one view may take, unless it is of one layer."""
    return _within_share(_BULK_BYTES, device)


def held_back_bytes(device: torch.device, rows: int) -> int:
    """The most that a call holds back for presses in bulk. More than a view a row gains nothing."""
    return min(_within_share(_HELD_BYTES, device), rows * bulk_bytes(device))


def tokens_of_shared_replays(parts: ModelParts) -> int:
    """The most in one call. Their queries, keys, values and inputs are held for all layers."""
    width = 2 * parts.decoder.config.hidden_size * parts.root.dtype.itemsize
    per_token = bytes_per_token(parts) + width * len(parts.layers)
    return _within_share(_HELD_BYTES, parts.input_device) // per_token


def _within_share(limits: dict[str, int], device: torch.device) -> int:
    if device.type == "cpu":
        return limits["cpu"]
    share = max(1, _usable_on(device) // _BULK_SHARE)
    # A power of two, so that layers are grouped alike from one run to the next.
    return min(limits["other"], 1 << share.bit_length() - 1)


def usable_bytes(parts: ModelParts) -> int:
    """For the cache of all layers. The fullest of a model's devices decides."""
    layers_on = Counter(parts.device(index) for index in parts.layers)
    return min(_usable_on(x) * len(parts.layers) // count for x, count in layers_on.items())


def _usable_on(device: torch.device) -> int:
    if device.type != "cuda":
        return int(_SHARE_OF_FREE["other"] * psutil.virtual_memory().available)
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_SHARE_OF_FREE["cuda"] * (torch.cuda.mem_get_info(device)[0] + reusable))
