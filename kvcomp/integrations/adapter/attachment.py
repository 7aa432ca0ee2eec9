"""Putting kvcomp's hooks on a model, and taking them off again."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from kvcomp.attention.backends import backend_for, check_backend
from kvcomp.engine.hooks import HookedCall, attention_hooked
from kvcomp.integrations.adapter import forward
from kvcomp.integrations.adapter.call import BlockSettings, CacheCall
from kvcomp.integrations.adapter.convert import state_of
from kvcomp.integrations.adapter.generate import guard_generate
from kvcomp.model import calls
from kvcomp.model.caches import PassThroughCache
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press, prepare_press

_ATTACHED: dict[nn.Module, "Attachment"] = {}  # by decoder, while a block is open


def attach(model: nn.Module, backend: str | None = None) -> AbstractContextManager[None]:
    """Let `model` go on from a compressed or hand-cropped cache, for one `with` block.

    Nothing is compressed, and a plain cache stays plain. `backend` is "eager", "sdpa" or
    "flash_attention_2"; by default it follows the model's `attn_implementation`.
    """
    return attached(model, backend=backend)


@contextmanager
def attached(
    model: nn.Module,
    press: Press | None = None,
    backend: str | None = None,
    tokenizer: Any = None,
    prompts: Sequence[Tokens] | None = None,
) -> Iterator[None]:
    """`attach`, with a press. In nested blocks the inner one rules."""
    check_backend(backend)
    parts = ModelParts.of(model)
    with ExitStack() as undo:
        if press is not None:
            prepare_press(press, parts.root)
            check_no_press_is_on(parts)
        attachment = _ATTACHED.get(parts.decoder)
        if attachment is None:
            attachment = Attachment(parts)
            attachment.install(undo)
        outer = attachment.settings
        undo.callback(setattr, attachment, "settings", outer)
        template = outer.template if tokenizer is None else ChatTemplate(tokenizer)
        attachment.settings = BlockSettings(
            backend or outer.backend, press or outer.press, template, prompts
        )
        yield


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


class Attachment:
    """The hooks on one model. They hold no state of a run: that is in the cache."""

    def __init__(self, parts: ModelParts) -> None:
        self.parts = parts
        self.settings = BlockSettings(backend_for(parts.attention_name))
        self._names = [calls.parameter_names(module.forward) for module in parts.stack]
        self._open: list[CacheCall] = []

    def install(self, undo: ExitStack) -> None:
        parts = self.parts
        _ATTACHED[parts.decoder] = self
        undo.callback(_ATTACHED.pop, parts.decoder)
        undo.callback(self._abandon_open_calls)
        undo.enter_context(attention_hooked(parts, self._hooked_call))
        if hasattr(parts.root, "generate"):
            undo.enter_context(guard_generate(parts, lambda: self.settings))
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
        return _call_on(cache) or HookedCall(self.settings.backend)

    def _enter(
        self, depth: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(calls.find_cache(args, kwargs), PassThroughCache):
            return args, kwargs
        kwargs = {**dict(zip(self._names[depth], args, strict=False)), **kwargs}
        cache = calls.take_cache(kwargs)
        call = _call_on(cache)
        if call is not None and call.depth >= depth:  # left open by a KeyboardInterrupt
            self._close(call, failed=True)
            call = None
        if call is None:
            cache, call = forward.begin(self.parts, self.settings, depth, cache, kwargs)
            if call is not None and call.undo is not None:
                self._open.append(call)
        if call is not None:
            forward.place(self.parts, call, kwargs, depth == len(self._names) - 1)
        kwargs[calls.CACHE_KEYWORD] = cache
        return (), kwargs

    def _leave(
        self, depth: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        call = _call_on(calls.find_cache(args, kwargs))
        if call is not None and call.depth == depth:
            self._close(call, failed=output is None)

    def _close(self, call: CacheCall, failed: bool) -> None:
        if call.undo is not None:
            self._open.remove(call)
        if failed:
            call.abandon()
        else:
            forward.finish(call)

    def _abandon_open_calls(self) -> None:
        while self._open:
            self._close(self._open[-1], failed=True)


def _call_on(cache: Any) -> CacheCall | None:
    state = state_of(cache)
    return None if state is None else state.call
