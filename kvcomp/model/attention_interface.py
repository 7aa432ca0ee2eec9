"""The two functions of a model that kvcomp replaces: the one that attends, and its mask's.

transformers builds one mask for each type of layer, sized from one layer. kvcomp's mask function
returns a description instead, a `MaskSpec`, and each layer builds what its own entries need.

All else in an attention module runs as the user has it. So the two functions that are replaced, and
those that they call, must be transformers' own, which `check_attention_is_stock` sees to. No test
of their outputs could stand in for that, as a sparse method equals dense attention on short texts.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.masking_utils import sdpa_mask
from transformers.models.llama import modeling_llama

from kvcomp.errors import UnsupportedError
from kvcomp.model.calls import attention_input, attention_named, evaluating, modules_in_training
from kvcomp.model.rope import Temperature

ATTENTION_NAME = "kvcomp"
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
# Where `kernels` is installed, transformers has it wrap every attention module's forward.
_SPECS = map(find_spec, ("transformers", "torch", "kernels"))
_LIBRARIES = tuple(os.path.dirname(x.origin) + os.sep for x in _SPECS if x and x.origin)
_DENSE = re.compile("sdpa|flash|flex|eager")  # transformers also has sparse functions
_LLAMAS = dict(vars(modeling_llama))
_instructions = attrgetter("co_code", "co_consts", "co_names")

_PROBE_NAME, _PROBE_TOKENS = "kvcomp_each_token", 8
_PROBED: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()  # a module, and its forward's id

_OWN_MASKS = (
    "A model that builds its own masks, or that attends by itself, is not supported. An attention "
    "`forward` must pass its mask on to transformers' attention interface."
)


def register_attention(attention: Callable[..., Any]) -> None:
    """Make the name known. No model uses it outside `attach`."""
    AttentionInterface.register(ATTENTION_NAME, attention)
    AttentionMaskInterface.register(ATTENTION_NAME, _describe)


class MaskSpec:
    """What the model asked of the mask function."""

    ndim = 4  # to transformers: a finished mask, to pass on as it is

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        if isinstance(request["q_offset"], Tensor):  # a StaticCache advances it in place
            request["q_offset"] = request["q_offset"].clone()
        self._future_masks: dict[int | None, Tensor | None] = {}
        self._customised = not request.get("allow_is_causal_skip", True)
        self._window: int | None = request.get("local_size")
        self.padding: Tensor | None = request.get("attention_mask")  # [B, slots], True for tokens
        if self.padding is not None:
            missing = request["kv_offset"] + request["kv_length"] - self.padding.shape[1]
            self.padding = F.pad(self.padding, (0, max(0, missing)))

    def __getitem__(self, index: Any) -> "MaskSpec":
        """`mask[:, :, -n:, :]`, which layers with shared KV take to skip most of a prompt."""
        others = [*index[:2], *index[3:]] if isinstance(index, tuple) and len(index) > 2 else [0]
        if any(x != slice(None) for x in others) or not isinstance(index[2], slice):
            raise UnsupportedError(_OWN_MASKS)
        kept = range(self._request["q_length"])[index[2]]
        if len(kept) == self._request["q_length"]:
            return self
        moved = {"q_offset": self._request["q_offset"] + kept.start, "q_length": len(kept)}
        return MaskSpec(self._request | moved)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        raise UnsupportedError(_OWN_MASKS)

    @property
    def dtype(self) -> Any:
        raise UnsupportedError(_OWN_MASKS)

    @property
    def offsets(self) -> tuple[Any, int]:
        """The slots of the first query and of the first key, in a stock cache."""
        return self._request["q_offset"], self._request["kv_offset"]

    def window(self, declared: int | None) -> int | None:
        """The window, or the chunk. A customised mask may hide it; the layer then declares it."""
        return declared if self._window is None and self._customised else self._window

    def left_padding(self) -> Tensor | int:
        """`[B, 1]`: the slots before each row's first token, from which chunks are counted."""
        return 0 if self.padding is None else (self.padding.cumsum(1) == 0).sum(1, keepdim=True)

    def future_mask(self, window: int | None, chunked: bool) -> Tensor | None:
        """`[B, Q, Q]`: the later tokens that a token sees, as within an image in Gemma3."""
        if not self._customised or self._request["q_length"] == 1:
            return None
        if window not in self._future_masks:
            self._future_masks[window] = self._compare_with_causal(window, chunked)
        return self._future_masks[window]

    def _compare_with_causal(self, window: int | None, chunked: bool) -> Tensor | None:
        unpadded: dict[str, Any] = {"attention_mask": None, "allow_is_bidirectional_skip": False}
        mask = sdpa_mask(**self._request | unpadded)
        assert mask is not None
        mask = mask[:, 0]
        first_query, first_key = map(int, self.offsets)
        queries = torch.arange(mask.shape[1], device=mask.device) + first_query
        distance = queries[:, None] - torch.arange(mask.shape[2], device=mask.device) - first_key
        span: Any = window or 2**62
        if chunked:
            span = ((queries - self.left_padding()) % span + 1)[..., None]
        causal = (distance >= 0) & (distance < span)
        future = mask & (distance < 0)
        if ((mask & ~future) != causal).any() or (first_query and future.any()):
            raise UnsupportedError(
                "The model asks for a mask that is neither causal nor a window or a chunk, "
                "as for packed sequences. Pass each sequence as a row of its own."
            )
        return future[:, :, : mask.shape[1]] if future.any() else None


def padding_of(mask: Any) -> Tensor | None:
    """The 2D padding mask in a model's `attention_mask`, which `generate` may have prepared."""
    if isinstance(mask, dict):
        specs = [spec for spec in mask.values() if isinstance(spec, MaskSpec)]
        mask = specs[0] if specs else next(iter(mask.values()))
    if isinstance(mask, MaskSpec):
        return mask.padding
    if mask is not None and mask.ndim != 2:
        raise UnsupportedError(
            f"attention_mask has shape {tuple(mask.shape)}. Each layer builds its own 4D mask, "
            "so pass the 2D padding mask."
        )
    return None if mask is None else mask.bool()


def _describe(**request: Any) -> MaskSpec:
    given = request.get("attention_mask")
    if not torch.compiler.is_compiling():
        _check_mask_rule(request.get("mask_function"))
    return given if isinstance(given, MaskSpec) else MaskSpec(request)


def _check_mask_rule(rule: Any) -> None:
    """`rule` tells from a query's and a key's place whether the one sees the other."""
    for function in _with_enclosed(rule):
        _check(function, "A rule of this model's attention mask")


def forwards_that_attend(module: Any) -> list[Any]:
    """Those that look up an attention function: its own, and any that it may pass the call to."""
    given = [vars(module).get("forward"), *(vars(x).get("forward") for x in type(module).__mro__)]
    found = (x for forward in given if forward is not None for x in _with_enclosed(forward))
    return [x for x in found if _REGISTRY in x.__code__.co_names]


def check_attention_is_stock(decoder: Any, modules: Sequence[Any]) -> None:
    kinds: dict[tuple[Any, Any, str], Any] = {}
    for module in modules:
        name = getattr(module, "config", decoder.config)._attn_implementation or "eager"
        if name != ATTENTION_NAME:  # else a block is open, which was checked as it began
            kinds.setdefault((type(module), _forward_of(module), name), module)
    for (_, own, name), module in kinds.items():
        for forward in forwards_that_attend(module):
            _check_attention(forward, name)
        is_stock = _is_stock(own) and all(map(_is_stock, _with_enclosed(own)))
        if not is_stock and _PROBED.get(module) != id(own):
            _check_takes_tokens_apart(decoder, modules, module)
            _PROBED[module] = id(own)
    for forward in _with_enclosed(type(decoder).forward):
        for name, function in _functions_named_in(forward).items():
            if hasattr(masking_utils, name):
                _check(function, f"This model's {name}")


def _check_attention(forward: Any, name: str) -> None:
    registry = forward.__globals__.get(_REGISTRY, transformers.AttentionInterface())
    plain = name if name in registry else name.removeprefix("paged|")
    if plain in registry:
        functions = [registry[plain]]
    else:
        functions = [x for key, x in _functions_named_in(forward).items() if "eager" in key]
    role = f"This model's attention function (attn_implementation={name!r})"
    if not functions:
        raise _refusal(role, f"chosen by {_name_of(forward)}")
    for function in functions:
        _check_with_helpers(function, role)
        if not _DENSE.search(function.__name__):
            raise _refusal(role, _name_of(function))
    if "sdpa" in functions[0].__name__:
        fused = torch.nn.functional.scaled_dot_product_attention
        if _is_function(fused):
            _check(fused, "torch's scaled_dot_product_attention")

    masks, role = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, f"The mask function for {name!r}"
    if plain in masks:
        _check_with_helpers(masks[plain], role)
    elif not name.startswith("paged|"):
        raise _refusal(role, "missing")


class _Probed(Exception):
    """Ends a forward call once the module in question has run."""


def _check_takes_tokens_apart(decoder: Any, modules: Sequence[Any], module: Any) -> None:
    """kvcomp packs rows end to end, and hides the cache. So but for the attention function,
    a user's `forward` must give the same for tokens in one row as for each in a row of its own.
    """
    if Temperature.of(module) is not None:  # it goes by a token's place, and kvcomp corrects it
        return
    transformers.AttentionInterface.register(_PROBE_NAME, _attend_to_itself)
    inputs, outputs = list[Tensor](), list[Tensor]()

    def same_input(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs.append(attention_input(args, kwargs))
        first = inputs[0].reshape(inputs[-1].shape)  # recurrent layers may have come before
        return ((first, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": first})

    def stop(_: Any, args: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output).flatten().float())
        raise _Probed

    offloaded = decoder.device.type == "meta"  # then its hooks move the input
    ids = torch.arange(_PROBE_TOKENS, device="cpu" if offloaded else decoder.device)
    name = f"The forward of {type(module).__name__} ({_name_of(_forward_of(module))})"
    with ExitStack() as undo, torch.no_grad(), evaluating(modules_in_training(decoder)):
        undo.enter_context(attention_named([decoder, *modules], _PROBE_NAME))
        undo.enter_context(module.register_forward_pre_hook(same_input, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(stop, prepend=True))
        for own in (ids[None], ids[:, None]):
            try:
                decoder(input_ids=own + 1, position_ids=own, use_cache=False)
            except _Probed:
                pass
            except (TypeError, AttributeError, IndexError, KeyError) as error:
                raise UnsupportedError(
                    f"{name} fails without a mask and a cache, so it seems that it attends by "
                    f"itself. Leave both to transformers' attention interface. {error}"
                ) from error
    if not outputs:  # the model passes this layer over, which its first call will refuse
        return
    together, apart = outputs
    if (together - apart).norm() > max(1e-4, 2 * torch.finfo(inputs[0].dtype).eps) * apart.norm():
        raise UnsupportedError(
            f"{name} attends by itself, or treats a token by its place in the call. On a "
            "compressed cache, it would give other results. Mix tokens only in transformers' "
            "attention interface, and take their places from position_ids."
        )


def _attend_to_itself(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = (query.float() * key).sum(-1, keepdim=True) * (options.get("scaling") or 1)
    return (value * logits.asinh().to(value)).transpose(1, 2).contiguous(), None


def _check_with_helpers(function: Any, role: str) -> None:
    _check(function, role)
    for name, helper in _functions_named_in(inspect.unwrap(function)).items():
        _check(helper, f"{role} calls {name}, which")


def _check(function: Any, role: str) -> None:
    if not _is_stock(function):
        raise _refusal(role, _name_of(function))


def _is_stock(function: Any) -> bool:
    """A model's own file usually has copies of Llama's functions, which count as stock."""
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__  # which, unlike `__module__`, no decorator takes from another function
    if code.co_filename.startswith(_LIBRARIES):
        return not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__)
    original = getattr(_LLAMAS.get(code.co_name), "__code__", None)
    if original is None or not original.co_filename.startswith(_LIBRARIES):
        return False
    return _instructions(code) == _instructions(original)


def _forward_of(module: Any) -> Any:
    """Without the wrapper by which accelerate moves a module's input to its device."""
    own = vars(module).get("forward", type(module).forward)
    if hasattr(module, "_hf_hook") and isinstance(own, partial):
        own = module._old_forward
    return getattr(own, "__func__", own)


def _is_function(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType | partial)


def _functions_named_in(function: Any) -> dict[str, Any]:
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in named.items() if _is_function(value)}


def _with_enclosed(value: Any, depth: int = 8) -> Iterator[Any]:
    """A function, and those that it wraps or was composed of."""
    inner: list[Any] = []
    if isinstance(value, FunctionType):
        yield value
        inner = [getattr(value, "__wrapped__", None), *map(_held_by, value.__closure__ or ())]
    elif isinstance(value, MethodType):
        inner = [value.__func__]
    elif isinstance(value, partial):
        inner = [value.func]
    elif isinstance(value, tuple):
        inner = list(value)
    for own in inner if depth else ():
        yield from _with_enclosed(own, depth - 1)


def _held_by(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None


def _name_of(function: Any) -> str:
    if isinstance(function, FunctionType):
        return f"{function.__code__.co_name} from {function.__code__.co_filename}"
    return f"{function!r:.100}"


def _refusal(role: str, found: str) -> UnsupportedError:
    return UnsupportedError(
        f"{role} is {found}. kvcomp attends with its own kernels, which equal only transformers' "
        "stock attention and masks, so it would run another model than yours. Put the stock "
        'function back, or call model.set_attn_implementation("sdpa"). A method that chooses or '
        "changes cache entries can be written as a press."
    )
