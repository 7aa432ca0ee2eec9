"""Where a model holds its weights, its settings, and any code of the user's."""

import ast
import copy
import inspect
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import AttentionInterface

from kvcomp.keys.code import (
    FUNCTIONS,
    SCALARS,
    is_foreign,
    is_library,
    layers_of,
    package_of,
    patches_of,
)

_IN_EVERY_MODULE = frozenset(vars(nn.Module()))
# Attributes that say where a model came from, or that running it sets.
NO_SETTINGS = {"name_or_path", "hf_device_map", "warnings_issued", "gradient_checkpointing"}
NO_SETTINGS |= {"rope_deltas", "generate", "prepare_inputs_for_generation"}
NO_SETTINGS |= {"_hf_hook", "to", "cuda"}  # accelerate's
NO_SETTINGS |= {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")


def patches_of_transformers() -> dict[str, Any]:
    """The user's code that a model would run once it is loaded."""
    modelling = [name for name in list(sys.modules) if name.startswith("transformers.models.")]
    return _shared_code(modelling, AttentionInterface())


def weights_of(module: Any) -> dict[str, Tensor]:
    """Not from its `state_dict`, which a quantiser may convert its weights for, or refuse."""
    held = module._parameters | module._buffers
    found = {k: x for k, x in held.items() if k not in module._non_persistent_buffers_set}
    weight: Any = found.get("weight")
    # bitsandbytes holds its scales apart. On a CPU, the first call packs and rounds them anew.
    if (state := getattr(weight, "quant_state", None)) is not None:
        scales = state.absmax
        if state.nested:
            functions = sys.modules["bitsandbytes.functional"]
            scales = functions.dequantize_blockwise(scales, state.state2) + state.offset
        if getattr(state, "packing_format_for_cpu", False):
            weight, scales = copy.deepcopy(module).state_dict()["weight"], scales.T.flatten()
        found |= {"weight": weight, "scales": scales.bfloat16()}
    elif hasattr(weight, "SCB"):
        found["scales"] = module.state.SCB if weight.SCB is None else weight.SCB
    return {name: x for name, x in found.items() if x is not None}


def code_in(modules: dict[str, nn.Module], kinds: list[type]) -> dict[str, Any]:
    """The hooks, and whatever has been put in the place of the model's own code."""
    configs = (vars(x).get("config") for x in modules.values())
    attention = {str(getattr(x, "_attn_implementation", None)) for x in configs if x is not None}
    found = _shared_code({x.__module__ for x in kinds}, attention, *kinds)
    for path, module in modules.items():
        found |= _hooks(path, module._forward_pre_hooks, module._forward_hooks)
        for name in vars(module).keys() & {"forward", "_old_forward", "_hf_hook"}:
            if _replaces(vars(module)[name], module):
                found[f"{path} {name} of its own"] = vars(module)[name]
    return found


def _replaces(forward: Any, module: nn.Module) -> bool:
    """Unless the platform only wraps the module's own `forward`, as to compile or to offload it."""
    if is_foreign(forward, type(module).__module__):
        return True
    is_own = layers_of(forward)[-1] is layers_of(type(module).forward)[-1]
    is_own &= getattr(forward, "__self__", module) is module
    return callable(forward) and not is_own and package_of(forward) not in ("kvcomp", "accelerate")


def _hooks(place: str, before: Mapping[int, Any], after: Mapping[int, Any]) -> dict[str, Any]:
    return {
        f"{place} {when} {number:04} hook": hook
        for when, hooks in (("before", before), ("after", after))
        if hooks
        for number, hook in enumerate(filter(is_foreign, hooks.values()))
    }


def _shared_code(modules: Iterable[str], attention: Iterable[str], *kinds: type) -> dict[str, Any]:
    """Hooks on every module, attention functions, and what was replaced in modelling files."""
    held, registered = nn.modules.module, AttentionInterface()
    found = _hooks("every module", held._global_forward_pre_hooks, held._global_forward_hooks)
    found |= {f"{x} attention": registered[x] for x in attention if x in registered}
    for module in sorted(x for x in modules if ".modeling_" in x and x in sys.modules):
        for name, item in vars(sys.modules[module]).items():
            is_layer = isinstance(item, type) and issubclass(item, nn.Module)
            if is_layer and item.__module__ == module:
                kinds += (item,)
            elif (
                (is_layer or isinstance(item, FUNCTIONS))
                and is_foreign(item, module)
                and not name.startswith("__")  # as what torch.compile leaves there
                # The file itself imports kernels, on the machines that have them.
                and (not is_library(package_of(item)) or name in _defined_in(module))
            ):
                found[f"{module}.{name}"] = item
    return {name: x for name, x in found.items() if is_foreign(x)} | patches_of(*kinds)


@cache
def _defined_in(module: str) -> set[str]:
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {x.name for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef)}


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """All that it holds beside its weights and modules, but for what running it sets."""
    own = vars(module)
    found = {name: own[name] for name in sorted(own.keys() - _IN_EVERY_MODULE - NO_SETTINGS)}
    found |= {
        name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)
    }
    if "_old_forward" in own:  # accelerate has wrapped it
        del found["forward"], found["_old_forward"]
    elif "forward" in own and package_of(own["forward"]) == "kvcomp":  # in a press's block
        del found["forward"]
    if "original_max_seq_len" in own:  # some kinds of RoPE follow the length of the last call
        follows = any(x in str(own.get("rope_type")) for x in ("dynamic", "longrope"))
        changing = ("inv_freq", "max_seq_len_cached") if follows else ()
        found = {k: x for k, x in found.items() if "original" in k or not k.endswith(changing)}
    return found


def is_setting(module: nn.Module, name: str, value: Any) -> bool:
    """Such as a scale. A quantiser's layers also hold what they found out about the machine."""
    if name.startswith("_") and name not in _ADAPTER_SWITCHES:
        return False
    inside = value.values() if isinstance(value, dict) else [value]
    if any(isinstance(x, Tensor | np.ndarray) for x in inside) or inspect.isroutine(value):
        return True
    package = type(module).__module__.partition(".")[0]
    is_known = package in ("torch", "transformers", "peft") or not is_library(package)
    return (is_known and _is_plain(value)) or (callable(value) and is_foreign(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*SCALARS, Tensor, np.ndarray, np.generic))
