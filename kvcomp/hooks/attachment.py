"""Putting kvcomp's hooks on a model, and taking them off again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from kvcomp.attention.backends import backend_for, check_backend
from kvcomp.cache.convert import ledger_of
from kvcomp.compat import calls, masks
from kvcomp.compat.model import ModelParts
from kvcomp.hooks import forward, pressing
from kvcomp.hooks.generate import guard_generate
from kvcomp.hooks.layer_call import CALL_KEYWORD, LayerCall, attention_function
from kvcomp.hooks.step import Mode, Step

if TYPE_CHECKING:
    from kvcomp.press.base import Press

_ATTACHED: dict[nn.Module, "Attachment"] = {}  # by decoder, while a block is open


def attach(model: nn.Module, backend: str | None = None) -> AbstractContextManager[None]:
    """Let `model` go on from a compressed or hand-cropped cache, for one `with` block.

    Nothing is compressed, and a plain cache stays plain. `backend` is "eager", "sdpa" or
    "flash_attention_2"; by default it follows the model's `attn_implementation`.
    """
    return attached(model, backend=backend)


@contextmanager
def attached(
    model: nn.Module, press: "Press | None" = None, backend: str | None = None, **mode: Any
) -> Iterator[None]:
    """`attach`, with a press and the other fields of a `Mode`. In nested blocks the inner rules."""
    check_backend(backend)
    parts = ModelParts.of(model)
    with ExitStack() as undo:
        if press is not None:
            pressing.check_nesting(press)
            for part in press.walk():
                part.prepare(parts.root)
        attachment = _ATTACHED.get(parts.decoder)
        if attachment is None:
            attachment = Attachment(parts)
            attachment.install(undo)
        outer = attachment.mode
        if press is not None and outer.press is not None:
            raise RuntimeError(
                f"{type(outer.press).__name__} is already on this model. Leave its `with` block "
                "before using another press, or the pipeline, which takes `press=`."
            )
        inner = replace(outer, backend=backend or outer.backend, press=press or outer.press, **mode)
        with attachment.switch(inner):
            yield


class Attachment:
    """The hooks on one model. They hold no state of a run: that is in the cache."""

    def __init__(self, parts: ModelParts) -> None:
        self.parts = parts
        self.mode = Mode(backend_for(parts.attention_name))
        self._names = [calls.parameter_names(module.forward) for module in parts.stack]
        self._open: list[Step] = []

    @contextmanager
    def switch(self, mode: Mode) -> Iterator[None]:
        outer, self.mode = self.mode, mode
        try:
            yield
        finally:
            self.mode = outer

    def install(self, undo: ExitStack) -> None:
        parts = self.parts
        masks.register(attention_function)
        _ATTACHED[parts.decoder] = self
        undo.callback(_ATTACHED.pop, parts.decoder)
        undo.callback(self._abandon_open_steps)
        undo.enter_context(parts.attention_named(masks.ATTENTION_NAME))
        if hasattr(parts.root, "generate"):
            undo.enter_context(guard_generate(parts, lambda: self.mode))

        def hook(module: nn.Module, before: Any, after: Any, always: bool) -> None:
            undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(
                module.register_forward_hook(after, with_kwargs=True, always_call=always)
            )

        # A caller may enter at any depth: the whole model, its base, or the text decoder.
        for depth, module in enumerate(parts.stack):
            hook(module, partial(self._enter, depth), partial(self._leave, depth), always=True)
        for module in parts.attention.values():
            hook(module, self._before_attention, self._after_attention, always=False)

    def _enter(
        self, depth: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = {**dict(zip(self._names[depth], args, strict=False)), **kwargs}
        cache = calls.take_cache(kwargs)
        step = _step_of(cache)
        if step is not None and step.depth >= depth:  # left open by a KeyboardInterrupt
            self._close(step, failed=True)
            step = None
        if step is None:
            cache, step = forward.begin(self.parts, self.mode, depth, cache, kwargs)
            if step is not None and step.undo is not None:
                step.switch = self.switch
                self._open.append(step)
        if step is not None:
            forward.place(self.parts, step, kwargs, depth == len(self._names) - 1)
        kwargs[calls.CACHE_KEYWORD] = cache
        return (), kwargs

    def _leave(
        self, depth: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        step = _step_of(calls.find_cache(args, kwargs))
        if step is not None and step.depth == depth:
            self._close(step, failed=output is None)

    def _close(self, step: Step, failed: bool) -> None:
        if step.undo is not None:
            self._open.remove(step)
        if failed:
            step.abandon()
        else:
            forward.finish(self.parts, step)

    def _abandon_open_steps(self) -> None:
        while self._open:
            self._close(self._open[-1], failed=True)

    def _before_attention(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        step = _step_of(calls.find_cache(args, kwargs))
        return args, {**kwargs, CALL_KEYWORD: LayerCall(self.mode.backend, step)}

    def _after_attention(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        step = kwargs[CALL_KEYWORD].step
        if step is None or step.press is None:
            return None
        return pressing.run_hook(step.press, module, args, kwargs, output)


def _step_of(cache: Any) -> Step | None:
    ledger = ledger_of(cache)
    return None if ledger is None else ledger.step
