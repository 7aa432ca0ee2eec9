"""The calls of a PEFT wrapper, inside a `with` block, that cannot come out right."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter.convert import state_of
from kvcomp.model import adapters, calls
from kvcomp.model.caches import PassThroughCache
from kvcomp.model.parts import ModelParts


@contextmanager
def guard_wrappers(parts: ModelParts) -> Iterator[None]:
    def check(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _check_adds_nothing(wrapper, calls.find_cache(args, kwargs))

    with ExitStack() as undo:
        for wrapper in adapters.peft_wrappers(parts):
            if any(config.is_prompt_learning for config in wrapper.peft_config.values()):
                undo.enter_context(wrapper.register_forward_pre_hook(check, with_kwargs=True))
        yield


@contextmanager
def guard_rows(parts: ModelParts) -> Iterator[None]:
    """A press may run a layer again on one row, while the wrapper has set it up for the batch."""
    per_row = {"ALORA": "activated LoRA", "POLY": "Poly"}
    kinds = per_row.keys() & set(map(adapters.kind_of, adapters.active_configs(parts)))
    call = threading.local()

    def note_rows(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not isinstance(calls.find_cache(args, kwargs), PassThroughCache):
            given = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
            call.rows = next((len(x) for x in given if x is not None), 1)

    def check(module: Any, args: tuple[Any, ...]) -> None:
        if args and args[0].ndim == 3 and len(args[0]) == 1 < getattr(call, "rows", 1):
            raise UnsupportedError(
                f"This press runs a layer again on one row, and peft's {per_row[min(kinds)]} has "
                f"set that layer up for all {call.rows} rows. Pass one row at a time."
            )

    with ExitStack() as undo:
        if kinds and adapters.peft_wrappers(parts):
            undo.enter_context(parts.decoder.register_forward_pre_hook(note_rows, with_kwargs=True))
            for layer in {layer for layer, _ in adapters.layers_in_force(parts)}:
                undo.enter_context(layer.register_forward_pre_hook(check))
        yield


def check_generate(parts: ModelParts, cache: Any) -> None:
    """While a wrapper generates, its method stands in for that of the model inside."""
    wrapper = getattr(parts.root.prepare_inputs_for_generation, "__self__", None)
    if adapters.is_peft_wrapper(wrapper):
        _check_adds_nothing(wrapper, cache)


def _check_adds_nothing(wrapper: Any, cache: Any) -> None:
    state = state_of(cache)
    if state is not None and adapters.adds_virtual_tokens(wrapper) and state.seen:
        raise UnsupportedError(
            f"This peft adapter ({type(wrapper.active_peft_config).__name__}) takes each call for "
            "the first, and this cache holds its virtual tokens already. Go on from the cache with "
            "the model inside the wrapper, `model.get_base_model()`, or use the pipeline."
        )


def check_can_replay(parts: ModelParts) -> None:
    """Activated LoRA counts back from the end of the wrapper's call, and a replay is another."""
    if any(adapters.kind_of(config) == "ALORA" for config in adapters.active_configs(parts)):
        raise UnsupportedError(
            "This press runs the model over more tokens, and peft's activated LoRA would adapt "
            "the wrong ones among them. Use a press that does not replay the context."
        )
