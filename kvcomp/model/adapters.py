"""What a PEFT adapter adds to a model, and which adapters kvcomp can honour.

The engine calls the transformers model inside a PEFT wrapper, and never the wrapper. An adapter
that lies in the layers runs there by itself. Virtual tokens are read from the wrapper, and become
the start of each prompt. Any other kind needs the wrapper's own `forward`, and is refused.

Nothing here imports peft, which is optional.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from kvcomp.errors import UnsupportedError
from kvcomp.model.parts import ModelParts
from kvcomp.model.training import evaluating, modules_in_training

# By peft's name for the method. Each of these maps a token's state with no look at other tokens.
_IN_LAYERS = {
    "ADALORA", "ADAMSS", "ADAPTION_PROMPT", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT",
    "FROD", "GLORA", "GRALORA", "HIRA", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS",
    "OFT", "OSF", "PACA", "PEANUT", "PSOFT", "PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING",
    "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT",
}  # fmt: skip
_VIRTUAL_TOKENS = {"PROMPT_TUNING", "P_TUNING", "CPT"}
# These work under `with press(model)`, where the caller runs the wrapper.
_NEED_THE_WRAPPER = {
    "ALORA": "activated LoRA, which the wrapper switches on where it finds the invocation tokens",
    "LILY": "Lily, whose routers average over all tokens of a call, so rows would mix",
    "MULTITASK_PROMPT_TUNING": "multitask prompt tuning, which needs task_ids for each row",
    "POLY": "Poly, which needs task_ids for each row",
}
_NO_CACHE_TO_COMPRESS = {
    "CARTRIDGE": "a cartridge, which swaps the cache for one that holds its trained entries",
    "PREFIX_TUNING": "prefix tuning, which swaps the cache for one that holds its trained entries",
    "SHADOW": "ShadowPEFT, which runs a second network with a cache of its own",
    "XLORA": "X-LoRA, which runs the model twice for each call, and keeps no cache",
}


def kind_of(config: Any) -> str:
    """peft's name for the method, but activated LoRA has one of its own."""
    if getattr(config, "alora_invocation_tokens", None):
        return "ALORA"
    return str(getattr(config.peft_type, "value", config.peft_type))


def check_runs_in_engine(configs: Iterable[Any]) -> None:
    """For the pipeline, sweeps and lm-evaluation-harness."""
    for config in configs:
        check_can_be_pressed([config])
        name, kind = type(config).__name__, kind_of(config)
        if kind in _NEED_THE_WRAPPER:
            raise UnsupportedError(
                f"This peft adapter ({name}) is {_NEED_THE_WRAPPER[kind]}. The pipeline, sweeps "
                "and lm-evaluation-harness cannot run it. Call the wrapper's own `generate` under "
                "`with press(model)`."
            )
        if config.is_prompt_learning:
            if kind not in _VIRTUAL_TOKENS or config.task_type != "CAUSAL_LM":
                raise UnsupportedError(
                    f"This peft adapter ({name}, with task_type={config.task_type}) changes the "
                    "model's input in a way that kvcomp does not know. It knows prompt tuning, "
                    'p-tuning and CPT, with task_type="CAUSAL_LM".'
                )
        elif kind not in _IN_LAYERS:
            raise UnsupportedError(
                f"kvcomp does not know this peft adapter ({name}). It would run the adapted layers "
                "without the wrapper, which may give other answers. Merge the adapter with "
                "merge_and_unload(), or call the wrapper's `generate` under `with press(model)`."
            )


def check_can_be_pressed(configs: Iterable[Any]) -> None:
    for config in configs:
        if (what := _NO_CACHE_TO_COMPRESS.get(kind_of(config))) is not None:
            raise UnsupportedError(
                f"This peft adapter ({type(config).__name__}) is {what}. kvcomp cannot compress "
                "such a model. docs/tuned-models.md lists the adapters that work."
            )


def peft_wrappers(parts: ModelParts) -> list[Any]:
    """The `PeftModel`s around the model, outermost first, whether they are switched on or not."""
    outside = takewhile(lambda module: module is not parts.root, parts.outermost.modules())
    return [module for module in outside if is_peft_wrapper(module)]


def is_peft_wrapper(module: Any) -> bool:
    return hasattr(type(module), "active_peft_config")  # instances pass unknown names on


def adds_virtual_tokens(wrapper: Any) -> bool:
    """Whether its next call puts something before the input, as embeddings or as cache entries."""
    return _is_on(wrapper) and bool(wrapper.active_peft_config.is_prompt_learning)


def _is_on(wrapper: Any) -> bool:
    return not getattr(wrapper, "_adapters_disabled", False)


def active_configs(parts: ModelParts) -> list[Any]:
    """Of the adapters that are switched on. transformers can load one without any wrapper."""
    configs = [x.active_peft_config for x in peft_wrappers(parts) if _is_on(x)]
    if in_layers := getattr(parts.root, "peft_config", None):
        names = {name for _, name in layers_in_force(parts)}
        configs += [config for name, config in in_layers.items() if name in names]
    return list({id(config): config for config in configs}.values())


def layers_in_force(parts: ModelParts) -> Iterator[tuple[nn.Module, str]]:
    """Each adapted layer, with the name of each adapter that is switched on in it."""
    for module in parts.root.modules():
        is_tuned = isinstance(getattr(type(module), "disable_adapters", None), property)
        if is_tuned and not module.disable_adapters:
            for name in module.active_adapters:
                yield module, name


def virtual_token_count(config: Any) -> int:
    return int(config.num_virtual_tokens) if config.is_prompt_learning else 0


@torch.inference_mode(False)  # CPT writes to its weights as it is read
@torch.no_grad()
def virtual_tokens(parts: ModelParts) -> Tensor | None:
    """`[tokens, width]`: the embeddings that the wrappers put before any input, if there are any.

    They are read anew each time, as the caller may train or switch the adapter between calls.
    """
    found = []
    for wrapper in filter(adds_virtual_tokens, reversed(peft_wrappers(parts))):
        check_runs_in_engine([wrapper.active_peft_config])
        with evaluating(modules_in_training(wrapper.prompt_encoder)):
            found.append(wrapper.get_prompt(batch_size=1)[0].to(parts.input_device))
    return torch.cat(found) if found else None
