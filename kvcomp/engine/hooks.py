"""How a model's attention layers reach kvcomp: an attention function, and two hooks on each.

The first hook looks up the forward call that the cache belongs to, and puts a `_LayerCall` among
the module's arguments. The attention function and the second hook take it from there.
A call of the engine in which no press runs, as most steps are, does without the hooks.

Either way, a layer goes from `_attention_function` to its call's `attend_layer`. In the engine,
that leads to `ForwardCall.attend_and_keep`, and from there to a kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.backend import attend
from kvcomp.attention.inputs import AttentionInput, AttentionRule, Layout
from kvcomp.attention.plan import EMPTY_PLAN
from kvcomp.cache.gradients import gradients_on
from kvcomp.errors import UnsupportedError
from kvcomp.model import calls
from kvcomp.model.attention_interface import ATTENTION_NAME, MaskSpec, register_attention
from kvcomp.model.config import chunk_size
from kvcomp.model.limits import check_attended
from kvcomp.model.parts import ModelParts
from kvcomp.model.projections import LatentMaps
from kvcomp.press.base import LAYER_CALL_KEYWORD, Press

uncompiled = torch.compiler.disable(
    reason="kvcomp compiles only calls onto a compressed StaticCache of fixed capacity. "
    "Compress with the uncompiled model, or compile without fullgraph=True."
)


@dataclass(frozen=True, eq=False)
class NewEntries:
    """What an attention module passes to its attention function."""

    module: Any
    queries: Tensor  # [B, H, G, Q, D]
    keys: Tensor  # [B, H, Q, D]; a stock cache has put its earlier entries in front
    values: Tensor
    rule: AttentionRule
    mask: MaskSpec

    @property
    def layer(self) -> int:
        return int(self.module.layer_idx)

    def in_one_dtype(self) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, which autocast may have left in different dtypes."""
        dtype = self.values.dtype
        if self.queries.dtype == self.keys.dtype == dtype:
            return self.queries, self.keys, self.values
        return self.queries.to(dtype), self.keys.to(dtype), self.values

    def future_mask(self) -> Tensor | None:
        if torch.compiler.is_compiling():
            return None
        mask = self.mask.future_mask(self.rule.window, self.rule.chunked)
        return None if mask is None else mask.to(self.keys.device)


class HookedCall:
    """One forward call, as the hooks see it. This base computes what the bare model would."""

    traceable = False  # whether a compiler can follow `attend_layer`
    compresses = False  # whether `store` is to run after each layer
    hooked_press: Press | None = None  # if set, its `forward_hook` decides how `store` is called

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.has_gradients = torch.is_grad_enabled()

    def attend_layer(self, new: NewEntries) -> tuple[Tensor, Any]:
        """The output `[B, Q, H, G, D]`, and what `store` needs of this layer."""
        queries, keys, values = new.in_one_dtype()
        first_query, first_key = map(int, new.mask.offsets)
        rows, end, padding = len(keys), first_query + queries.shape[3], new.mask.padding
        keys, values = keys[:, :, : end - first_key], values[:, :, : end - first_key]
        if keys.shape[2] != end - first_key:
            raise UnsupportedError(
                f"A layer attends to {keys.shape[2]} keys where its cache reports "
                f"{end - first_key}."
            )
        slots = torch.arange(end, device=keys.device).expand(rows, -1)  # they serve as positions
        padded = padding is not None and not padding[:, :end].all()
        if padding is not None and padded:
            real = F.pad(padding, (0, end - padding.shape[1]))
            slots = slots.to(real.device) - (new.mask.left_padding() if new.rule.chunked else 0)
            slots = slots.masked_fill(~real, -1).to(keys.device)
        layout = Layout(slots[:, first_query:], slots[:, first_key:], end, padded)
        inputs = AttentionInput(
            queries, keys, values, layout, new.rule, EMPTY_PLAN, new.layer, new.future_mask()
        )
        return attend(inputs, self.backend).movedim(3, 1), None

    def store(
        self, attended: Any, hidden_states: Tensor, presses: Sequence[Press | None] | None
    ) -> None:
        """Run the rows' presses on a layer that has attended, or `presses` in their place."""


class _SharedLayer(NamedTuple):
    new: NewEntries  # as its module passed them
    attended: Any


class StoringCall(HookedCall):
    """A call whose entries kvcomp stores, with every kind of layer brought to one form.

    A subclass only writes keys and values to its tails, and attends. Here, a latent layer's keys
    and values become its latents. A reader, which is a layer with shared KV, is given the entries
    of the layer that it reads, as they were before any press ran.
    """

    cache: Any  # each layer that caches has a `PassThroughLayer` in it
    # [B, Q]: of the call's tokens in their own rows, once a press has closed gaps
    positions: Tensor

    def __init__(self, parts: ModelParts, backend: str) -> None:
        super().__init__(backend)
        self.parts = parts
        self.attended: dict[int, None] = {}  # the layers that have run
        self._shared: dict[int, _SharedLayer] = {}  # until their last readers have run

    def attend_and_keep(self, new: NewEntries) -> tuple[Tensor, Any]:
        """As `attend_layer`, for a layer that caches. The entries are new, and as stored."""
        raise NotImplementedError

    def attend_again(
        self, attended: Any, queries: Tensor, rule: AttentionRule
    ) -> tuple[Tensor, Any]:
        """As `attend_layer`, with another layer's queries over what a layer has `attended` to."""
        inputs = attended.asked_by(queries, rule)
        return attend(inputs, self.backend).movedim(3, 1), inputs

    def attend_layer(self, new: NewEntries) -> tuple[Tensor, Any]:
        if new.layer in self.parts.slot_read_by:
            return self._attend_as_reader(new, self.parts.slot_read_by[new.layer])
        output, attended = self.attend_and_keep(self._as_stored(new))
        self.attended[new.layer] = None
        if self.parts.layers[new.layer].readers:
            self._shared[new.layer] = _SharedLayer(new, attended)
        return output, attended

    def _as_stored(self, new: NewEntries) -> NewEntries:
        spec, slot = self.parts.layers[new.layer], self.cache.layers[new.layer]
        cached = slot.take_update()
        if spec.temperature is not None:
            queries = spec.temperature.corrected(new.queries, slot.get_seq_length(), self.positions)
            new = replace(new, queries=queries)
        if cached is not None and cached[0] is new.keys and cached[1] is new.values:
            if not spec.latent:
                return new
        elif cached is not None and spec.latent:
            return _as_latents(new, *cached)
        raise UnsupportedError(
            f"{type(new.module).__name__} does not attend to the keys and values that it caches, "
            "or to latents that kvcomp can read, so its entries cannot be evicted."
        )

    def _attend_as_reader(self, new: NewEntries, slot: int) -> tuple[Tensor, Any]:
        shared = self._shared.get(slot)
        if shared is None or not _reads(new, shared.new):
            raise UnsupportedError(
                f"Layer {new.layer} ({type(new.module).__name__}) has shared KV, but does not "
                f"attend to the keys and values of layer {slot} under that layer's mask."
            )
        if new.layer == max(self.parts.layers[slot].readers):
            del self._shared[slot]
        # On a model that is spread over devices, the queries go to the entries.
        queries = new.queries.to(shared.new.values)
        output, attended = self.attend_again(shared.attended, queries, new.rule)
        return output.to(new.queries.device), attended


def _as_latents(new: NewEntries, latents: Tensor, rope_keys: Tensor) -> NewEntries:
    """All the module's heads become the query heads of one KV head."""
    maps = LatentMaps.of(new.module, latents, new.values)
    stored = rope_keys.to(new.values.dtype), latents.to(new.values.dtype)
    maps.check_once(new.module, stored, (new.keys, new.values))
    queries, sinks = new.queries.flatten(1, 2)[:, None], new.rule.sinks
    sinks = None if sinks is None else sinks.view(1, -1)
    rule = replace(new.rule, group=queries.shape[2], sinks=sinks, latent=maps)
    return NewEntries(new.module, queries, *stored, rule, new.mask)


def _reads(reader: NewEntries, owner: NewEntries) -> bool:
    if (reader.rule.window, reader.rule.chunked) != (owner.rule.window, owner.rule.chunked):
        return False
    if reader.keys.device != owner.keys.device:  # it was given a copy
        return reader.keys.shape == owner.keys.shape
    return reader.keys is owner.keys and reader.values is owner.values


@dataclass(eq=False)
class _LayerCall:
    """One call of an attention module."""

    call: HookedCall
    attended: Any = None
    stored: bool = False

    def store(
        self, args: Any, kwargs: dict[str, Any], presses: Sequence[Press | None] | None = None
    ) -> None:
        with gradients_on(self.call.has_gradients):  # also under a `forward_hook` that has none
            self.call.store(self.attended, calls.attention_input(args, kwargs), presses)
        self.stored = True


_routed: ContextVar[HookedCall | None] = ContextVar("kvcomp_routed_call", default=None)


@contextmanager
def attention_routed(parts: ModelParts, call: HookedCall) -> Iterator[None]:
    """Send this thread's attention to a `call` that does not compress, with no hooks."""
    register_attention(_attention_function)
    before = _routed.set(call)
    try:
        with parts.attention_named(ATTENTION_NAME):
            yield
    finally:
        _routed.reset(before)


@contextmanager
def attention_hooked(
    parts: ModelParts, call_on: Callable[[Any], HookedCall | None]
) -> Iterator[None]:
    """`call_on(cache)` is the call in progress on a cache, or None to leave that cache alone."""

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (call := call_on(calls.find_cache(args, kwargs))) is None:
            return None
        return args, {**kwargs, LAYER_CALL_KEYWORD: _LayerCall(call)}

    def after(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        call = call_on(calls.find_cache(args, kwargs))
        if call is None or not call.compresses:
            return None
        return _run_presses(parts, module, args, kwargs, output)

    register_attention(_attention_function)
    with ExitStack() as undo:
        undo.enter_context(parts.attention_named(ATTENTION_NAME))
        for module in parts.attention_modules:
            undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        for layer in parts.layers.values():
            undo.enter_context(layer.module.register_forward_hook(after, with_kwargs=True))
        yield


@uncompiled
def _run_presses(
    parts: ModelParts, module: Any, args: Any, kwargs: dict[str, Any], output: Any
) -> Any:
    layer_call = kwargs[LAYER_CALL_KEYWORD]
    if layer_call.attended is None:
        check_attended(parts, [module.layer_idx], attended=[])
    if (press := layer_call.call.hooked_press) is None:
        layer_call.store(args, kwargs)
        return None
    output = press.forward_hook(module, args, kwargs, output)
    if not layer_call.stored:  # the press passed this layer over, so everything is kept
        layer_call.store(args, kwargs, presses=[None])
    return output


def _attention_function(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`[B, Q, heads, D]` from `[B, heads, Q, D]`, as transformers' attention interface has it."""
    layer_call = options.get(LAYER_CALL_KEYWORD)
    traceable = layer_call is not None and layer_call.call.traceable
    leaves_graph = torch.compiler.is_compiling() and not traceable
    run = _hand_to_call_uncompiled if leaves_graph else _hand_to_call
    return run(layer_call, module, query, key, value, attention_mask, options), None


def _hand_to_call(
    layer_call: _LayerCall | None,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    options: dict[str, Any],
) -> Tensor:
    queries = query.unflatten(1, (key.shape[1], -1))
    calls.check_attention_options(module, options)
    if not isinstance(attention_mask, MaskSpec):
        raise UnsupportedError(
            f"{type(module).__name__} was given a mask that kvcomp did not describe. "
            "Pass a 2D attention_mask; a model that builds its own masks is not supported."
        )
    sinks, scale = options.get("s_aux"), options.get("scaling")
    window = attention_mask.window(options.get("sliding_window"))
    rule = AttentionRule(
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        group=queries.shape[2],
        window=window,
        softcap=options.get("softcap"),
        sinks=None if sinks is None else sinks.view(queries.shape[1:3]),
        chunked=window is not None and chunk_size(module.config, module.layer_idx) is not None,
    )
    new = NewEntries(module, queries, key, value, rule, attention_mask)
    layer_call = layer_call or _LayerCall(_routed.get() or HookedCall("sdpa"))
    output, layer_call.attended = layer_call.call.attend_layer(new)
    return output.flatten(2, 3).contiguous()


_hand_to_call_uncompiled = uncompiled(_hand_to_call)
