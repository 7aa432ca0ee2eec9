"""Putting kvcomp's hooks on a model, and taking them off again."""

import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from kvcomp.attention.backend import backend_for, check_backend
from kvcomp.engine.hooks import HookedCall, attention_hooked, uncompiled
from kvcomp.engine.runtime import lock_of
from kvcomp.integrations.adapter import checks
from kvcomp.integrations.adapter.cache import state_of
from kvcomp.integrations.adapter.call import (
    BlockSettings,
    CacheCall,
    begin_call,
    finish_call,
    set_position_ids,
)
from kvcomp.integrations.adapter.convert import restored_on_failure
from kvcomp.integrations.adapter.generate import guard_generate, refuse_after_block
from kvcomp.model import calls
from kvcomp.model.caches import PassThroughCache
from kvcomp.model.calls import check_no_checkpointing
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.peft_adapters import active_configs, check_can_be_pressed
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press, prepare_press
from kvcomp.press.selector import selecting_layers

log = logging.getLogger(__name__)

_GENERATE = -1  # as a depth: it lies outside every forward call
_ATTACHED: dict[nn.Module, "_Attachment"] = {}  # by decoder, while a block is open


def attach(model: nn.Module, backend: str | None = None) -> AbstractContextManager[None]:
    """Let `model` go on from a compressed or hand-cropped cache, for one `with` block.

    Nothing is compressed, and a plain cache stays plain. `backend` is "eager", "sdpa" or
    "flash_attention_2"; by default it follows the model's `attn_implementation`.
    """
    return attached(model, backend=backend)


def attached(
    model: nn.Module,
    press: Press | None = None,
    backend: str | None = None,
    tokenizer: Any = None,
    prompts: Sequence[Tokens] | None = None,
) -> AbstractContextManager[None]:
    """`attach`, with a press. Of the blocks that are open, in any thread, the latest rules."""

    @contextmanager
    def entered() -> Iterator[None]:
        if_never_entered.detach()
        template = None if tokenizer is None else ChatTemplate(tokenizer)
        with _opened(ModelParts.of(model), _WithBlock(press, backend, template, prompts)):
            yield

    manager = entered()
    if_never_entered = weakref.finalize(manager, checks.warn_of_no_block, press)
    return manager


@contextmanager
def _opened(parts: ModelParts, block: "_WithBlock") -> Iterator[None]:
    check_backend(block.backend)
    if (press := block.press) is not None:
        check_can_be_pressed(active_configs(parts))
        prepare_press(press, parts.root)
        if press.query_selector is not None:
            selecting_layers(press.query_selector, parts)
    with ExitStack() as undo:
        undo.enter_context(checks.guard_wrappers(parts))
        with lock_of(parts):  # the engine's steps, in other threads, hook the model too
            if press is not None:
                check_no_press_is_on(parts)
            attachment = _ATTACHED.get(parts.decoder) or _Attachment(parts)
            undo.callback(attachment.close, block)
            attachment.open(block)
        if press is not None:
            undo.enter_context(checks.guard_rows(parts))
        yield
    if press is not None and not attachment.was_called:
        checks.refuse_no_call(press)


def check_no_press_is_on(parts: ModelParts) -> None:
    attachment = _ATTACHED.get(parts.decoder)
    if attachment is not None and (press := attachment.settings.press) is not None:
        raise RuntimeError(
            f"{type(press).__name__} is already on this model. Leave its `with` block "
            "before using another press, or the pipeline, which takes `press=`."
        )


def backend_in_force(parts: ModelParts) -> str | None:
    """That of an open block, which has hidden the model's own `attn_implementation`."""
    attachment = _ATTACHED.get(parts.decoder)
    return None if attachment is None else attachment.settings.backend


@dataclass(frozen=True, eq=False)
class _WithBlock:
    """What one `with` block asks for."""

    press: Press | None
    backend: str | None
    template: ChatTemplate | None
    prompts: Sequence[Tokens] | None


class _Attachment:
    """The hooks on one model. They hold no state of a run: that is in the cache."""

    def __init__(self, parts: ModelParts) -> None:
        self.parts = parts
        self.settings = self._models_own = BlockSettings(backend_for(parts.attention_name))
        self.was_called = False  # since a press's block was last opened
        self._names = [calls.parameter_names(module.forward) for module in parts.stack]
        self._blocks: list[_WithBlock] = []
        self._open: list[CacheCall] = []
        self._without_cache = weakref.WeakSet[CacheCall]()  # whose callers have asked for none
        self._lock = lock_of(parts)
        self._threads = _CallingThreads(self._lock)
        self._hooks, self._press_guard = ExitStack(), ExitStack()

    def open(self, block: _WithBlock) -> None:
        self._blocks.append(block)
        if len(self._blocks) == 1:
            self._install(self._hooks)
        self._combine_blocks()
        if block.press is not None:
            self.was_called = False
            self._press_guard.enter_context(self._forward_hooked())
            if hasattr(self.parts.root, "generate"):
                self._press_guard.enter_context(self._generate_bound_to(block.press))

    def close(self, block: _WithBlock) -> None:
        """Threads may leave their blocks in any order. The last takes the hooks off."""
        with self._lock:
            try:
                if block.press is not None or len(self._blocks) == 1:
                    self._threads.wait_for_others()
            finally:
                if block.press is not None:
                    self._press_guard.close()
                self._blocks.remove(block)
                self._combine_blocks()
                if not self._blocks:
                    self._hooks.close()

    def _combine_blocks(self) -> None:
        settings = self._models_own
        for block in self._blocks:
            settings = BlockSettings(
                block.backend or settings.backend,
                block.press or settings.press,
                block.template or settings.template,
                block.prompts,
            )
        self.settings = settings

    def _forward_hooked(self) -> AbstractContextManager[None]:
        """peft calls `model.forward` itself, which runs no hook, and its labels must be seen."""
        root, stock = self.parts.root, self.parts.root.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            cache = calls.find_cache(args, kwargs)
            is_hooked = isinstance(cache, PassThroughCache) or _call_on(cache) is not None
            if is_hooked or self.settings.press is None:
                return stock(*args, **kwargs)
            output = None
            try:
                args, kwargs = self._enter(0, root, args, kwargs)
                output = stock(*args, **kwargs)
            finally:
                output = self._leave(0, root, args, kwargs, output)
            return output

        return calls.shadowed(root, "forward", forward)

    def _generate_bound_to(self, press: Press) -> AbstractContextManager[None]:
        """A `model.generate` that is looked up in a press's block never runs without the press."""
        parts, guarded = self.parts, self.parts.root.generate

        def generate(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                current = _ATTACHED.get(parts.decoder)
                if current is None or current.settings.press is not press:
                    refuse_after_block(press, kwargs.get("streamer"))
                self._threads.enter(_GENERATE)  # before the block can end
            try:
                return (guarded if current is self else parts.root.generate)(*args, **kwargs)
            finally:
                self._threads.leave(_GENERATE)

        return calls.shadowed(parts.root, "generate", generate)

    @contextmanager
    def _generating(self, cache: Any) -> Iterator[None]:
        self._threads.enter(_GENERATE)
        try:
            self._abandon_call_on(cache)
            checks.check_generate(self.parts, cache)
            with restored_on_failure(self.parts, cache):
                try:
                    yield
                finally:  # first, as undoing one step puts the cache in the middle of the run
                    self._abandon_call_on(cache)
        finally:
            self._threads.leave(_GENERATE)

    def _install(self, undo: ExitStack) -> None:
        parts = self.parts
        _ATTACHED[parts.decoder] = self
        undo.callback(_ATTACHED.pop, parts.decoder)
        undo.callback(self._abandon_open_calls)
        undo.enter_context(attention_hooked(parts, self._hooked_call))
        if hasattr(parts.root, "generate"):
            undo.enter_context(guard_generate(parts, lambda: self.settings, self._generating))
        # A caller may enter at any depth: the whole model, its base, or the text decoder.
        for depth, module in enumerate(parts.stack):
            enter, leave = partial(self._enter, depth), partial(self._leave, depth)
            undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            undo.enter_context(
                module.register_forward_hook(leave, with_kwargs=True, always_call=True)
            )

    def _hooked_call(self, cache: Any) -> HookedCall | None:
        if isinstance(cache, PassThroughCache):  # the engine is at work, as in a replay
            return None
        if cache is None and self._open:  # the layer may have lost it
            check_no_checkpointing(self.parts.decoder)
        return _call_on(cache) or HookedCall(self.settings.backend)

    def _enter(
        self, depth: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(calls.find_cache(args, kwargs), PassThroughCache):
            if self.settings.press is not None:  # its replay, inside the caller's own call
                checks.check_can_replay(self.parts)
            return args, kwargs
        self.was_called = True
        if not torch.compiler.is_compiling():
            self._threads.enter(depth)
            if not self._blocks:
                raise RuntimeError("The `with` block ended as this call of the model began.")
        kwargs = {**dict(zip(self._names[depth], args, strict=False)), **kwargs}
        cache = calls.take_cache(kwargs)
        call = _call_on(cache)
        if call is not None and call.depth >= depth:  # left open by a KeyboardInterrupt
            self._close(call, failed=True)
            call = None
        if call is None:
            wants_cache = cache is not None or kwargs.get("use_cache")
            cache, call = begin_call(self.parts, self.settings, depth, cache, kwargs)
            if call is not None and call.undo is not None:
                self._open.append(call)
                if not wants_cache:
                    self._without_cache.add(call)
        if call is not None:
            set_position_ids(self.parts, call, kwargs, depth == len(self._names) - 1)
        kwargs[calls.CACHE_KEYWORD] = cache
        return (), kwargs

    def _leave(
        self, depth: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        cache = calls.find_cache(args, kwargs)
        try:
            call, is_decoder = _call_on(cache), depth == len(self._names) - 1
            has_lost_graph = call is not None and call.state.lost_graph and torch.is_grad_enabled()
            if has_lost_graph and is_decoder and output is not None:
                checks.refuse_backward(output)
            if call is not None and call.depth == depth:
                self._close(call, failed=output is None)
                if call.prefills and output is not None:
                    return self._withheld(call, kwargs, output)
            return output
        finally:
            if not (torch.compiler.is_compiling() or isinstance(cache, PassThroughCache)):
                self._threads.leave(depth)

    @uncompiled
    def _withheld(self, call: CacheCall, kwargs: dict[str, Any], output: Any) -> Any:
        assert call.hooked_press is not None
        positions, goes_on = call.layout.query_positions, call not in self._without_cache
        return checks.withheld(output, call.hooked_press, positions, kwargs, goes_on)

    def _close(self, call: CacheCall, failed: bool) -> None:
        if call.undo is not None:
            self._open.remove(call)
        if failed:
            call.abandon()
        else:
            finish_call(call)

    def _abandon_call_on(self, cache: Any) -> None:
        """torch runs no hook after a KeyboardInterrupt, which so leaves its call open."""
        if (call := _call_on(cache)) is not None:
            self._close(call, failed=True)

    def _abandon_open_calls(self) -> None:
        while self._open:
            self._close(self._open[-1], failed=True)


def _call_on(cache: Any) -> CacheCall | None:
    state = state_of(cache)
    return None if state is None else state.call


class _CallingThreads:
    """The threads that are inside a call of one model, for which its hooks must stay on."""

    def __init__(self, lock: threading.RLock) -> None:
        self._changed = threading.Condition(lock)
        self._depths: dict[threading.Thread, int] = {}  # of each one's outermost call

    def enter(self, depth: int) -> None:
        thread = threading.current_thread()
        with self._changed:
            self._depths[thread] = min(depth, self._depths.get(thread, depth))

    def leave(self, depth: int) -> None:
        thread = threading.current_thread()
        with self._changed:
            if self._depths.get(thread) == depth:
                del self._depths[thread]
                self._changed.notify_all()

    def wait_for_others(self) -> None:
        with self._changed:
            if others := self._others():
                log.warning(
                    f"A `with` block is ending while {others[0].name} is still calling the model. "
                    "It waits for that call. Join the thread inside the block."
                )
            while self._others():
                self._changed.wait(timeout=1)  # a thread that is killed tells nobody

    def _others(self) -> list[threading.Thread]:
        return [x for x in self._depths if x is not threading.current_thread() and x.is_alive()]
