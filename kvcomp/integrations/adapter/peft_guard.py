"""The calls of a PEFT wrapper, inside a `with` block, that would come out silently wrong."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter.convert import state_of
from kvcomp.model import adapters, calls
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
