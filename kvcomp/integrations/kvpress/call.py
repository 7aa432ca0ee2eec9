"""What a method that was written for kvpress is called with, and the helpers that it calls."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from kvcomp.errors import UnsupportedError
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span
from kvcomp.press.layer_view import LayerView

MASKED = "masked_key_indices"
_CACHE_NAMES = ("past_key_values", "past_key_value")

_model_in_use: ContextVar[ModelParts | None] = ContextVar("kvcomp_kvpress_model", default=None)


class Arguments(NamedTuple):
    """Those of `score` and `compress`, for a batch of one row."""

    module: Any
    hidden_states: Tensor  # [1, T, width]
    keys: Tensor  # [1, H, T, D]; a contiguous copy, which the press may write to
    values: Tensor
    attentions: Tensor | None  # [1, heads, T, T], under the eager back end
    kwargs: dict[str, Any]


@contextmanager
def arguments_for(name: str, layer: LayerView) -> Iterator[Arguments]:
    """Within the block, the module has the attributes that the press `name` expects."""
    _check_whole(name, layer)
    parts = layer._inputs.parts
    module, attentions = parts.layers[layer.index].module, None
    if layer._inputs.backend == "eager":
        weights = torch.cat(list(layer.attention_weights()), dim=2)
        attentions = weights.flatten(0, 1)[None].to(layer.values.dtype)
    keys, values = (
        x[None].clone(memory_format=torch.contiguous_format) for x in (layer.keys, layer.values)
    )
    kwargs = _Kwargs(name, layer)
    with _dressed(name, parts, module), _using(parts):
        yield Arguments(module, kwargs["hidden_states"], keys, values, attentions, kwargs)


def _check_whole(name: str, layer: LayerView) -> None:
    tokens = layer.seen
    is_first_call = layer.new_tokens == tokens == layer.keys.shape[1] == len(layer.hidden_states)
    if not is_first_call or not (layer._is_even or (layer.positions >= 0).all()):
        raise refusal(
            f"{name} was written for kvpress, and takes a whole context, at positions 0 to T - 1. "
            f"Here it would get only a part of the {tokens} tokens of layer {layer.index}, as "
            "happens after another press, in a chunk or in a later call."
        )


class _Kwargs(dict[str, Any]):
    """The attention module's keyword arguments. Reading one that cannot be given is an error."""

    def __init__(self, name: str, layer: LayerView) -> None:
        inputs, slots = layer._inputs, torch.arange(layer.seen, device=layer.keys.device)
        super().__init__(
            hidden_states=layer.hidden_states[None],
            cache_position=slots,
            attention_mask=None,
            use_cache=True,
        )
        self._name = name
        self._withheld = dict.fromkeys(_CACHE_NAMES, "kvcomp's cache has another layout.")
        if inputs.parts.multi_axis_rope and (inputs.tokens.spans == Span.IMAGE).any():
            on_a_grid = "An image's positions lie on a grid."
            self._withheld.update(position_ids=on_a_grid, position_embeddings=on_a_grid)
            return
        position_ids = slots + inputs.rope_offset
        self["position_ids"] = position_ids[None]
        try:
            cos, sin = (table[None] for table in inputs.rope._tables(position_ids))
        except UnsupportedError:
            self._withheld["position_embeddings"] = "This model has no cos and sin tables."
            return
        if inputs.rope._complex:
            self["position_embeddings"] = torch.complex(cos, sin)
        else:
            self["position_embeddings"] = cos.to(layer.hidden_states), sin.to(layer.hidden_states)

    def __missing__(self, key: str) -> NoReturn:
        if key in self._withheld:
            raise refusal(
                f"{self._name} reads kwargs[{key!r}], which the stand-in for kvpress cannot give. "
                + self._withheld[key]
            )
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._withheld else super().get(key, default)


@contextmanager
def _dressed(name: str, parts: ModelParts, module: nn.Module) -> Iterator[None]:
    """Through `vars`, as torch would make the rotary embedding a part of the module."""
    others = [other for other in parts.attention_modules if other is not module]
    rotary = getattr(parts.decoder, "rotary_emb", None)
    with ExitStack() as undo:
        if rotary is not None and not hasattr(module, "rotary_emb"):
            # A copy, as a call with later positions changes a length-dependent RoPE for good.
            config = getattr(rotary, "config", None)
            vars(module)["rotary_emb"] = copy.deepcopy(rotary, {id(config): config})
            undo.callback(vars(module).pop, "rotary_emb", None)
        vars(module)[MASKED] = None
        undo.callback(_unmask, [module, *others])
        yield
        if any(vars(other).get(MASKED) is not None for other in others):
            raise refusal(
                f"{name} sets {MASKED} on another layer than the one that it is compressing. "
                "A budget across layers belongs in a kvcomp press's `finish`."
            )


def _unmask(modules: list[Any]) -> None:
    for module in modules:
        vars(module).pop(MASKED, None)


@contextmanager
def initializing(name: str, parts: ModelParts) -> Iterator[None]:
    """Around `post_init_from_model`. Hooks that it puts on the model are taken off, and refused."""
    modules = list(parts.root.modules())
    tables = [x for m in modules for x in (m._forward_hooks, m._forward_pre_hooks)]
    known_hooks = [set(table) for table in tables]
    forwards = {module: vars(module).get("forward") for module in modules}
    with _using(parts):
        yield
    hooked = False
    for table, known in zip(tables, known_hooks, strict=True):
        for key in table.keys() - known:
            del table[key]
            hooked = True
    for module, forward in forwards.items():
        if vars(module).get("forward") is not forward:
            vars(module).pop("forward", None)
            vars(module).update({} if forward is None else {"forward": forward})
            hooked = True
    if hooked:
        raise refusal(
            f"{name}.post_init_from_model hooks or patches the model. kvcomp feeds the model "
            "several contexts end to end, for several presses at once, so a hook would see those."
        )


@contextmanager
def _using(parts: ModelParts) -> Iterator[None]:
    before = _model_in_use.set(parts)
    try:
        yield
    finally:
        _model_in_use.reset(before)


def get_prerope_query_states(module: nn.Module, hidden_states: Tensor) -> Tensor:
    """`[batch, heads, T, D]` from `[batch, T, width]`: after any bias and norm, before RoPE."""
    return torch.stack([x.flatten(0, 1) for x, _ in _before_rope(module, hidden_states)])


def get_prerope_key_states(module: nn.Module, hidden_states: Tensor) -> Tensor:
    """`[batch, kv_heads, T, D]` from `[batch, T, width]`: after any bias and norm, before RoPE."""
    return torch.stack([keys for _, keys in _before_rope(module, hidden_states)])


def _before_rope(module: nn.Module, hidden_states: Tensor) -> list[tuple[Tensor, Tensor]]:
    parts = _model_in_use.get()
    specs = () if parts is None else parts.layers.values()
    rope = next((spec.rope for spec in specs if spec.module is module), None)
    if rope is None:
        raise UnsupportedError(
            "The stand-in's kvpress.utils work while kvcomp runs a press's `score`, `compress` or "
            "`post_init_from_model`, and on an attention module of that model."
        )
    if hidden_states.ndim != 3:
        raise ValueError(
            f"hidden_states must have shape [batch, T, width]; got {list(hidden_states.shape)}."
        )
    # They may be any of the context's tokens, so nothing that depends on a position is applied.
    positions = hidden_states.new_zeros(hidden_states.shape[1], dtype=torch.long)
    return [rope.before_rope(row, positions) for row in hidden_states]


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{reason} See 'Port a press' in docs/from-kvpress.md.")
