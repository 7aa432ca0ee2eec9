"""The base of every press."""

from collections import UserString
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

from torch import nn

from kvcomp.errors import UnsupportedError
from kvcomp.press.context_view import ContextView
from kvcomp.press.layer_view import LayerView

# Among an attention module's arguments, while kvcomp runs the model: see `engine/hooks.py`.
LAYER_CALL_KEYWORD = "kvcomp_call"
# What holds no press, and so is not searched for one.
_PLAIN = (FunctionType, property, NoneType, int, float, str, bytes, range, type, UserString)


@dataclass(frozen=True)
class Progress:
    """How far a row has come, counting the call that is beginning."""

    calls: int  # since the prefill, or since `while_decoding` last ran
    tokens: int  # fed by those calls
    new: int  # fed by this call
    seen: int  # in all, evicted ones included


class Press:
    """A forward hook that prunes each layer's cache after the layer has attended.

    Most presses write only `compress`. A press holds settings and is never changed by a run:
    what it must remember goes into `layer.notes`.
    """

    prefill_only = False  # it needs a whole context in one call: no chunks, no second round
    edits = False  # it changes or encodes keys or values, gives a bias, or adds entries
    needs_question = False  # the pipeline feeds the question with the context

    def __call__(
        self, model: nn.Module, backend: str | None = None, tokenizer: Any = None
    ) -> AbstractContextManager[None]:
        """Within this block, the model's first call into an empty cache is compressed.

        Only a press that replays the context needs a `tokenizer`; by default it is the model's.
        """
        # The one import that goes upward, so it is made only now.
        from kvcomp.integrations.adapter.attachment import attached

        return attached(model, self, backend, tokenizer)

    @property
    def decodes(self) -> bool:
        """Whether it also acts on later calls, through `due` and `while_decoding`."""
        return False

    @property
    def cascades(self) -> bool:
        """Whether `finish` also runs after each earlier layer, to free memory sooner."""
        return False

    def prepare(self, model: Any) -> None:
        """Called before a run, for inner presses too: raise if the model does not fit."""

    def compress(self, layer: LayerView) -> LayerView:
        """What to store of one row of one layer, usually `layer.keep(mask)`."""
        raise NotImplementedError(f"{type(self).__name__} does not define compress(layer).")

    def finish(self, context: ContextView) -> None:
        """Called for each row after its whole prefill. Assign to `context.layers[index]`."""

    def due(self, progress: Progress) -> bool:
        """Whether `while_decoding` is to run on a row, after the call that is beginning.

        It also runs after each turn of a conversation, without asking.
        """
        return False

    def while_decoding(self, layer: LayerView) -> LayerView:
        """As `compress`, after a later call that was `due`."""
        return layer

    @property
    def lookback(self) -> int | None:
        """How many earlier tokens' queries `while_decoding` gets, beside the call's own.

        They reach back no further than the prefill's end. None is all since it last ran.
        """
        return 0

    def forward_hook(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        """The hook on each attention module. An override that does not call this one keeps all."""
        layer_call = kwargs.get(LAYER_CALL_KEYWORD)
        if layer_call is None or not layer_call.call.compresses:
            raise RuntimeError("forward_hook ran outside `with press(model):`, which sets it.")
        layer_call.store(args, kwargs, presses=[self])
        return output

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> "Press":
        """A copy that removes another share of the tokens, or keeps `budget` per head."""
        raise TypeError(f"{type(self).__name__} takes no compression_ratio or budget.")

    @property
    def _has_own_hook(self) -> bool:
        return type(self).forward_hook is not Press.forward_hook

    @property
    def _finishes(self) -> bool:
        """Whether it has work to do in `finish`."""
        return getattr(self.finish, "__func__", None) is not Press.finish

    def _check_inside(self, outermost: "Press") -> None:
        """Raise if this press cannot do all its work as a part of `outermost`."""
        if self._finishes and not outermost._finishes:
            raise UnsupportedError(
                f"{type(self).__name__} acts after the whole prefill, and would not do so inside "
                f"{type(outermost).__name__}, which has no `finish` that could call it."
            )

    def walk(self) -> Iterator["Press"]:
        """This press, and every press that it holds, also in lists, dicts and dataclasses."""
        return _presses_in(self, ())

    def having(self, flag: str) -> "Press | None":
        """The first press here for which a flag, such as `prefill_only` or `decodes`, is true."""
        return next((press for press in self.walk() if getattr(press, flag)), None)


def _presses_in(value: Any, holders: tuple[int, ...]) -> Iterator[Press]:
    if id(value) in holders:  # it refers back to what holds it
        return
    if isinstance(value, Press):
        yield value
    for part in _contents(value):
        if not isinstance(part, _PLAIN):
            yield from _presses_in(part, (*holders, id(value)))


def attributes(press: Any) -> dict[str, Any]:
    """As `vars`, with what a class such as `@dataclass(slots=True)` keeps in slots."""
    if not hasattr(press, "__slots__"):
        return dict(vars(press))
    names = [x for owner in type(press).__mro__ for x in vars(owner).get("__slots__", ())]
    own = {x: getattr(press, x) for x in names if not x.startswith("__") and hasattr(press, x)}
    return vars(press) | own


def _contents(value: Any) -> Sequence[Any]:
    if isinstance(value, Press):
        found = attributes(value)
        for owner in type(value).__mro__[:-1]:
            for name, default in vars(owner).items():
                if not name.startswith("__"):
                    found.setdefault(name, default)
        return list(found.values())
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, Sequence | Set):
        return list(value)
    if isinstance(value, SimpleNamespace):
        return list(vars(value).values())
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return [value.__self__] if isinstance(value, MethodType) else []


def prepare_press(press: Press, model: Any) -> None:
    """Refuse a nesting in which a part would not run, and let every part check the model."""
    if (inner := press.having("decodes")) is not None and not press.decodes:
        raise UnsupportedError(
            f"{type(inner).__name__} acts while decoding, and would not run inside "
            f"{type(press).__name__}, which does not."
        )
    for inner in press.walk():
        if inner is not press and inner._has_own_hook:
            raise UnsupportedError(
                f"{type(inner).__name__} has a forward_hook of its own, which would not run inside "
                f"{type(press).__name__}. Do its work in `compress`."
            )
    for part in press.walk():
        part._check_inside(press)
        part.prepare(model)


def check_repeatable(press: Press | None, option: str) -> None:
    if press is not None and (once := press.having("prefill_only")) is not None:
        raise ValueError(
            f"{type(once).__name__} needs the whole context in one call, so it cannot be used "
            f"with {option}."
        )


def check_is_press(press: Any) -> None:
    if press is not None and not isinstance(press, Press):
        hint = f" Build one: {press.__name__}(...)." if isinstance(press, type) else ""
        raise TypeError(f"press must be a kvcomp.Press or None; got {press!r}.{hint}")
