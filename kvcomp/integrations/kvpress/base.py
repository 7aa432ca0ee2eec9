"""`kvpress.BasePress` and `kvpress.ScorerPress`.

kvpress and kvcomp both name their methods `score` and `compress`, with different arguments. On
these classes, a call with a `LayerView` is kvcomp's, and is translated into a call of the method.
Any other call, such as a press's own of `self.score(module, ...)`, reaches the method as it is.

A subclass was written without knowing kvcomp's names, and may well have its own `rank`, `scores`
or `budget`. So the translation is made of functions, which look up no such name on the press.
"""

import copy
import inspect
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from kvcomp.integrations.kvpress.call import MASKED, arguments_for, initializing, refusal
from kvcomp.integrations.kvpress.matching import stored_view
from kvcomp.integrations.kvpress.row_state import copied, press_of_row, state_of
from kvcomp.model.parts import ModelParts
from kvcomp.press import scorer
from kvcomp.press.base import Press, attributes
from kvcomp.press.budget import check_ratio
from kvcomp.press.layer_view import LayerView
from kvcomp.press.sharing import shared

_HOOKS = ("forward_hook", "__call__")
# kvcomp calls or reads these on every press, and kvpress leaves the names free.
_RESERVED: tuple[str, ...] = ("prepare", "finish", "walk", "having", "decodes", "cascades")
_RESERVED += ("declared", "has_finish", "has_finish_decoding", "position_ids_in_use")
_RESERVED += ("query_selector",)
# What kvcomp's wrappers call or read on a scorer.
_FOR_WRAPPERS = ("budget", "quota", "rank", "scores", "priorities", "protected", "unpruned")


def _why_unfit(cls: type, base: type) -> str | None:
    """Why a subclass of the stand-in's `base` cannot run, if it cannot."""
    if hook := _redefined(cls, base, _HOOKS):
        return (
            f"{cls.__name__} has its own `{hook}`. Of a press that was written for kvpress, "
            "kvcomp runs `score`, `compress` and `post_init_from_model`, and no hooks."
        )
    if name := _redefined(cls, base, _RESERVED):
        return f"{cls.__name__}.{name} has a name that means something else in kvcomp. Rename it."
    if _moves_budget(cls):
        return (
            f"{cls.__name__} has a field `budget`, which kvcomp's scorers put right after "
            "compression_ratio, so arguments would change places. Declare it first, or rename it."
        )
    return None


def _moves_budget(cls: type) -> bool:
    """A dataclass's field stays in the place that a base first gave to its name."""
    own, inherited = list(inspect.get_annotations(cls)), getattr(cls, "__dataclass_fields__", {})
    if "budget" not in own or "budget" not in inherited:
        return False
    earlier = [*own[: own.index("budget")], *(x for x in inherited if x != "budget")]
    return any(name != "compression_ratio" for name in earlier)


def _redefined(owner: Any, base: type, names: Iterable[str]) -> str | None:
    """The first of these names that a class or an object does not have from `base`."""
    static = inspect.getattr_static
    return next((name for name in names if static(owner, name) is not static(base, name)), None)


@dataclass
class BasePress(Press):
    """Subclasses write `compress`, and perhaps `post_init_from_model`."""

    prefill_only = True
    lookback = 0  # not `Press`'s property, so that a subclass may assign to the name
    _has_row_copies = True  # so it may keep state on itself: see `row_state.py`

    def __init_subclass__(cls) -> None:
        """A class is refused only when it is built, so that the rest of its file stays usable."""
        if (reason := _why_unfit(cls, BasePress)) is not None:

            def refuse(*args: Any, **kwargs: Any) -> NoReturn:
                raise refusal(reason)

            cls.__new__ = staticmethod(refuse)  # type: ignore[method-assign]

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if name in _TRANSLATIONS and callable(found):
            return _EitherCall(self, name, found)
        return found

    def post_init_from_model(self, model: Any) -> None:
        """Called before each run."""

    def compress(  # type: ignore[override]
        self,
        module: nn.Module,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """The keys and values to store, from those of one layer: `[batch, kv_heads, T, D]`."""
        raise NotImplementedError(f"{type(self).__name__} does not define compress.")

    def prepare(self, model: Any) -> None:
        name = type(self).__name__
        if native := next((x for x in self.walk() if not isinstance(x, BasePress)), None):
            raise refusal(
                f"{name} was written for kvpress and holds kvcomp's {type(native).__name__}, "
                "whose methods take other arguments."
            )
        parts = ModelParts.of(model)
        if any(spec.latent for spec in parts.layers.values()):
            raise refusal(
                f"{name} was written for kvpress, and takes keys and values for each head. "
                f"{type(model).__name__} has latent attention, and stores latents in their place."
            )
        if _overrides(self, "post_init_from_model", BasePress):
            with initializing(name, parts):
                self.post_init_from_model(model)

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> Any:
        name = type(self).__name__
        if budget is not None or not hasattr(self, "compression_ratio"):
            wanted = "compression_ratio" if budget is None else "budget"
            raise TypeError(f"{name} was written for kvpress, and has no {wanted} to set.")
        check_ratio("compression_ratio", compression_ratio)
        twin = copied(self)  # the ratio may be a property that sets an inner press's
        try:
            twin.compression_ratio = compression_ratio
        except AttributeError as error:
            raise TypeError(f"{name}'s compression_ratio cannot be set. {error}") from error
        return twin


@dataclass
class ScorerPress(BasePress, scorer.ScorerPress):
    """Subclasses write `score`. Being kvcomp's scorer too, it can stand inside `AdaKVPress`."""

    compression_ratio: float = 0.0
    budget: ClassVar[None] = None  # type: ignore[misc]
    plain_when_wrapped = True
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __post_init__(self) -> None:
        check_ratio("compression_ratio", self.compression_ratio)

    def score(  # type: ignore[override]
        self,
        module: nn.Module,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> Tensor:
        """`[batch, kv_heads, T]`; higher is kept."""
        raise NotImplementedError(f"{type(self).__name__} does not define score.")

    def compress(  # type: ignore[override]
        self,
        module: nn.Module,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """Each head's best rows, from the highest score down."""
        if self.compression_ratio == 0:
            return keys, values
        scores = self.score(module, hidden_states, keys, values, attentions, kwargs)
        _check_shape(f"{type(self).__name__}.score", scores, keys)
        best = _best(scores, self.compression_ratio)[..., None]
        return keys.take_along_dim(best, dim=2), values.take_along_dim(best, dim=2)

    def scores(self, layer: LayerView) -> Tensor:
        return _scores(self, layer)

    @torch.no_grad()
    def rank(self, layer: LayerView) -> Tensor:
        return layer.rank(_scores(self, layer))

    def _check_inside(self, outermost: Press) -> None:
        if isinstance(outermost, BasePress):
            return
        if name := _redefined(self, ScorerPress, _FOR_WRAPPERS):
            raise refusal(
                f"{type(self).__name__} has its own `{name}`, which {type(outermost).__name__} "
                "would take for kvcomp's. Rename it."
            )


class _EitherCall:
    """A press's bound `score` or `compress`, which also takes a `LayerView` alone."""

    def __init__(self, press: BasePress, name: str, method: Callable[..., Any]) -> None:
        self.__self__, self.__name__, self.__wrapped__ = press, name, method
        self.__func__ = getattr(method, "__func__", None)  # which tells whether it is overridden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], LayerView):
            return _TRANSLATIONS[self.__name__](self.__self__, args[0])
        return self.__wrapped__(*args, **kwargs)


def _overrides(press: BasePress, method: str, base: type) -> bool:
    return getattr(getattr(press, method), "__func__", None) is not getattr(base, method)


def _compress(press: Any, layer: LayerView) -> LayerView:
    if not _overrides(press, "compress", ScorerPress):
        return _keep_best(press, layer)
    name = type(press).__name__
    with arguments_for(name, layer) as arguments:
        returned = press_of_row(press, layer).compress(*arguments)
        masked = getattr(arguments.module, MASKED, None)
    return stored_view(f"{name}.compress, in layer {layer.index},", layer, returned, masked)


def _keep_best(press: ScorerPress, layer: LayerView) -> LayerView:
    """`ScorerPress.compress` with no rows to copy and match, and one score for all ratios."""
    if press.compression_ratio == 0:
        return layer
    with torch.no_grad():
        scores = _scores(press, layer)
    if not layer._all_evictable:  # none of the budget goes to what is protected, or out of a window
        scores = layer.rank(scores)
    best = _best(scores, press.compression_ratio, layer.protected_count)
    return layer.keep(torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True))


def _best(scores: Tensor, compression_ratio: float, protected: int = 0) -> Tensor:
    """kvpress rounds the count in floating point, so that 100 tokens at 0.9 keep 9."""
    check_ratio("compression_ratio", compression_ratio)
    count = int((scores.shape[-1] - protected) * (1 - compression_ratio))
    return scores.topk(max(1, count), dim=-1).indices


def _scores(press: Any, layer: LayerView) -> Tensor:
    """`[H, T]`."""
    own = press_of_row(press, layer)
    scores, assigned = _scores_and_assignments(own, layer)
    for name, value in assigned.items():
        object.__setattr__(own, name, value)
    return scores


@shared
def _scores_and_assignments(press: Any, layer: LayerView) -> tuple[Tensor, dict[str, Any]]:
    """`score` runs on a copy, so that a score can be reused although it assigns to the press."""
    name, working, before = type(press).__name__, copy.copy(press), attributes(press)
    where, state = f"{name}.score, in layer {layer.index},", state_of(working)
    with arguments_for(name, layer) as arguments:
        scores = working.score(*arguments)
        if getattr(arguments.module, MASKED, None) is not None:
            raise refusal(f"{where} sets {MASKED}. Set it in a `compress` of the press's own.")
    _check_shape(where, scores, arguments.keys)
    layer._check(scores.isnan(), f"{where} returned NaN for {{count}} entries.")
    error = refusal(f"{where} writes to the keys or values. Edit them in `compress`.")
    for given, own in ((arguments.keys, layer.keys), (arguments.values, layer.values)):
        layer._check((given[0] != own) & ~own.isnan(), str(error), type(error))
    after = state_of(working)
    if len(after) != len(state) or not all(map(operator.is_, after, state)):
        _ = press.compression_ratio  # what reads the ratio is run again for each one
    now = attributes(working)
    return scores[0], {k: x for k, x in now.items() if k not in before or before[k] is not x}


def _check_shape(where: str, scores: Any, keys: Tensor) -> None:
    if not isinstance(scores, Tensor) or scores.shape != keys.shape[:3]:
        got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(
            f"{where} must return shape [batch, kv_heads, T] = {list(keys.shape[:3])}; got {got}."
        )


_TRANSLATIONS: dict[str, Callable[[Any, LayerView], Any]] = {
    "compress": _compress,
    "score": _scores,
}
