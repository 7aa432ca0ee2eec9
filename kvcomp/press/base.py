"""The contract between the engine and a press.

The engine calls `prepare` once for a run, `compress` on each layer once it has attended to the
context, and then `finish` on all layers together. If the press `decodes`, the engine asks `due`
before each later call, and if so runs `while_decoding` and `finish_decoding` after it.
"""

import copy
import inspect
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from kvcomp.cache.aging import NO_ROUNDING, AnswerRounding, rounding_like
from kvcomp.cache.stack import SegmentStack
from kvcomp.errors import UnsupportedError
from kvcomp.model.tokens import Role
from kvcomp.press.context_view import ContextView
from kvcomp.press.layer_view import LayerView

# Among an attention module's arguments, while kvcomp runs the model.
LAYER_CALL_KEYWORD = "kvcomp_call"
# What holds no press, and so is not searched for one.
_PLAIN = (FunctionType, property, NoneType, int, float, str, bytes, range, type, UserString)


class Press:
    """A method of compression, which prunes each layer's cache after the layer has attended.

    Most presses write only `compress`. A press holds settings and is never changed by a run:
    what it must remember goes into `layer.notes`.
    """

    prefill_only = False
    """Set this if the press needs a whole context in one call.

    It is then refused with a chunked prefill, inside a decoding press, and with `recompress`.
    """

    edits = False
    """Set this if the press changes or encodes keys or values, gives a bias, or adds entries."""

    gives_no_bias = False
    """Set this if the press has the model write or train, and gives no entry a bias.

    A sweep sizes such a press without running it, and otherwise leaves room for a bias. Like
    `in_bulk`, it does not pass to a subclass.
    """

    needs_question = False
    """Set this to have the pipeline compress the question together with the context."""

    differs_from_paper = ""
    """Say here, in a few words, how the press departs from the method that it is named after.

    Results and tables show these words beside its name, such as "no head budgets".
    """

    in_bulk = False
    """Set this if the press would do the same to a layer, whatever other layers lay beside it.

    Its views may then hold the heads of many layers and rows, so that it runs once in place of
    once for each. It does not pass to a subclass, and every press inside this one must set it too.
    """

    takes_any_length = False
    """Set this, beside `in_bulk`, to share a view among decoding rows that differ in `seen`.

    The rows hold equally many entries. The press may use `seen` and `length` only as upper bounds,
    and no position id at all. Like `in_bulk`, it does not pass to a subclass.
    """

    skips_encoded = False
    """Set this if the press reads and changes no entry that a codec stores already.

    Later chunks and turns then need not decode those entries to show them. Like `in_bulk`, it does
    not pass to a subclass.
    """

    def __call__(
        self, model: nn.Module, backend: str | None = None, tokenizer: Any = None
    ) -> AbstractContextManager[None]:
        """Return a `with` block in which the model's first call into an empty cache is compressed.

        `backend` is "eager", "sdpa" or "flash_attention_2", and by default follows the model's
        `attn_implementation`. Only a press that replays the context needs a `tokenizer`, and by
        default the model's own is loaded.
        """
        # The one import that goes upward, so it is made only now.
        from kvcomp.integrations.adapter.attachment import attached

        return attached(model, self, backend, tokenizer)

    # The prefill.

    def prepare(self, model: Any) -> None:
        """Check the model before a run, and raise an error if the press cannot work on it.

        It is also called on every press that another press holds.
        """

    def compress(self, layer: LayerView) -> LayerView:
        """Return what to store of one row of one layer, after the prefill has attended to it.

        That is usually `layer.keep(mask)`, with a boolean mask of shape `[H, T]`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define compress(layer).")

    def finish(self, context: ContextView) -> None:
        """Act on all layers of a row at once, after `compress` has run on each of them.

        To change what a layer stores, assign a new view to `context.layers[index]`.
        """

    @property
    def cascades(self) -> bool:
        """Make this true to have `finish` called after every layer, and not only the last.

        CAKE uses it to shrink the earlier layers while the prefill goes on.
        """
        return False

    def planned_replays(self, context: ContextView) -> Iterable[Tensor]:
        """Return the ids `[Q]` that `finish` is going to `context.replay` without an objective.

        This only saves time: for a press that runs `in_bulk`, short replays of several rows then
        share a forward call. A press that holds another should pass on that one's.
        """
        return ()

    # Decoding.

    @property
    def decodes(self) -> bool:
        """This is true if the press also acts after the prefill, in `while_decoding`."""
        return False

    def due(self, progress: "Progress") -> bool:
        """Return whether `while_decoding` is to run on a row after the call that is beginning.

        The answer must depend on `progress` alone. `while_decoding` also runs after each turn of a
        conversation, without asking.
        """
        return False

    def while_decoding(self, layer: LayerView) -> LayerView:
        """Return what to store of one row of one layer, after a later call that was `due`."""
        return layer

    def finish_decoding(self, context: ContextView) -> None:
        """Act on all layers of a row at once, after `while_decoding` has run on each of them.

        It is to `while_decoding` what `finish` is to `compress`: replace `context.layers[index]`,
        or move the next position id with `context.continue_at`. The context has no token ids
        here, and cannot be replayed.
        """

    @property
    def lookback(self) -> int | None:
        """This many earlier tokens' queries are given to `while_decoding`, beside the call's own.

        They reach back no further than the end of the prefill. `None` asks for the queries of all
        tokens since `while_decoding` last ran. The saved queries and their hidden states count
        towards the cache's bytes. The default is 0.
        """
        return 0

    @property
    def answer_rounding(self) -> AnswerRounding | None:
        """Return how the entries of a long answer are to be rounded, if the press rounds.

        By default they get the codecs that store most of the context's entries, if any do.
        """
        return None

    def position_ids_in_use(self, seen: int, decoding: bool) -> int | None:
        """Return the id that the press will give to `context.continue_at`, after `seen` tokens.

        Return `None` if it leaves the position ids alone in a prefill, or while `decoding`. Input
        that would pass the model's limit is refused by this figure before it is fed, so a press
        that cannot tell returns too little, such as 0.
        """
        return 0 if decoding and self.decodes and self.has_finish_decoding else None

    @property
    def query_selector(self) -> Any:
        """This is the [`SelectorPress`][kvcomp.SelectorPress] that chooses what queries read.

        By default it is `None`, and they read all that is stored. A press that holds a selector
        returns it here.
        """
        return None

    # For sweeps, and for presses that hold others.

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> "Press":
        """Return a copy that removes another share of the tokens, or keeps `budget` in each head.

        A press that has neither kind of size raises a `TypeError`.
        """
        raise TypeError(f"{type(self).__name__} takes no compression_ratio or budget.")

    def with_room_for(self, tokens: int) -> "Press":
        """Return the press for a view whose heads each keep so many protected `tokens` as well.

        By default that is a copy whose `budget` is smaller by so many. A press with no budget has
        this done to the presses in its attributes, lists and dicts. Override it if your size in
        tokens has another name.
        """
        if not tokens:
            return self
        if (budget := getattr(self, "budget", None)) is None:
            return self._with_room_inside(tokens)
        if tokens >= budget:
            raise ValueError(
                f"The {tokens} protected tokens leave no room in {type(self).__name__}'s budget of "
                f"{budget}. Raise the budget, or protect less."
            )
        if type(self).resized is Press.resized:
            return _copy_with(self, {"budget": budget - tokens})
        return self.resized(budget=budget - tokens)

    def _with_room_inside(self, tokens: int) -> "Press":
        def smaller(value: Any) -> Any:
            """The very same value, if it holds no budget."""
            if isinstance(value, Press):
                return value.with_room_for(tokens)
            if type(value) not in (list, tuple, dict):
                return value
            old = value if isinstance(value, dict) else dict(enumerate(value))
            if not (new := changed(old)):
                return value
            return old | new if old is value else type(value)((old | new).values())

        def changed(values: dict[Any, Any]) -> dict[Any, Any]:
            return {key: new for key, old in values.items() if (new := smaller(old)) is not old}

        return _copy_with(self, new) if (new := changed(_members(self))) else self

    def walk(self) -> Iterator["Press"]:
        """Yield this press and every press that it holds, also in lists, dicts and dataclasses."""
        return _presses_in(self, ())

    def having(self, flag: str) -> "Press | None":
        """Return the first press in `walk()` whose flag, such as "decodes", is true, or `None`."""
        return next((press for press in self.walk() if getattr(press, flag)), None)

    def declared(self, name: str) -> Any:
        """Return an attribute such as "in_bulk" if the press's own class sets it, or else `None`.

        What a class says of its code is not inherited, since a subclass may do more than its base.
        Nor does it hold once a method has been replaced on the instance.
        """
        own_class = type(self)
        replaced = any(inspect.isfunction(getattr(own_class, x, None)) for x in vars(self))
        return getattr(self, name) if name in vars(own_class) and not replaced else None

    @property
    def has_finish(self) -> bool:
        """This is true if `finish` has work to do, which by default means that it is overridden.

        A press whose `finish` only calls that of another press returns the other's answer.
        """
        return getattr(self.finish, "__func__", None) is not Press.finish

    @property
    def has_finish_decoding(self) -> bool:
        """This is to `finish_decoding` what `has_finish` is to `finish`."""
        return getattr(self.finish_decoding, "__func__", None) is not Press.finish_decoding

    # For the engine.

    def forward_hook(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        """Run the press as PyTorch's forward hook on an attention module, and return `output`.

        Override it only to reach the module's arguments or its output, as such a press can neither
        share a prefill nor be wrapped. If the override does not call this method, the layer keeps
        all of its entries.
        """
        layer_call = kwargs.get(LAYER_CALL_KEYWORD)
        if layer_call is None or not layer_call.call.compresses:
            raise RuntimeError("forward_hook ran outside `with press(model):`, which sets it.")
        layer_call.store(args, kwargs, presses=[self])
        return output

    @property
    def _has_own_hook(self) -> bool:
        return type(self).forward_hook is not Press.forward_hook

    @property
    def _protected_roles(self) -> tuple[Role, ...]:
        """Rows share a view only if their tokens of these roles lie at the same positions."""
        return ()

    @property
    def _stores_all_as_it_is(self) -> bool:
        """Whether it is known to leave every entry alone, as a press that only selects does."""
        return False

    def _declares(self, flag: str) -> bool:
        """Whether this press and all inside it have `declared` the flag."""
        return all(part.declared(flag) for part in self.walk())

    def _check_inside(self, outermost: "Press") -> None:
        """Raise if this press cannot do all its work as a part of `outermost`."""
        if self.has_finish_decoding and outermost.has_finish_decoding and not outermost.has_finish:
            return  # a decoding press calls `finish_decoding` in place of `finish`
        if self.decodes and self.has_finish_decoding and not outermost.has_finish_decoding:
            raise UnsupportedError(
                f"{type(self).__name__} acts on all layers after a decoding step, and would not do "
                f"so inside {type(outermost).__name__}, which has no `finish_decoding` to call it."
            )
        if self.has_finish and not outermost.has_finish:
            raise UnsupportedError(
                f"{type(self).__name__} acts after the whole prefill, and would not do so inside "
                f"{type(outermost).__name__}, which has no `finish` that could call it."
            )


@dataclass(frozen=True)
class Progress:
    """How far a row has come, which `Press.due` is told before each call after the prefill.

    Every count includes the call that is about to begin.
    """

    calls: int
    """The number of forward calls since the prefill, or since `while_decoding` last ran."""

    tokens: int
    """The number of tokens that those calls fed."""

    new: int
    """The number of tokens that this call feeds."""

    seen: int
    """The number of tokens that the row has been fed in all, evicted ones included."""


def prepare_press(press: Press, model: Any) -> None:
    """Refuse a nesting in which a part would not run, and let every part check the model."""
    if (inner := press.having("decodes")) is not None and not press.decodes:
        raise UnsupportedError(
            f"{type(inner).__name__} acts while decoding, and would not run inside "
            f"{type(press).__name__}, which does not."
        )
    sets_decodes = "decodes" in attributes(press) or type(press).decodes is not Press.decodes
    if type(press).while_decoding is not Press.while_decoding and not sets_decodes:
        raise UnsupportedError(
            f"{type(press).__name__} defines while_decoding, which would never run. Set "
            "`decodes = True` on its class."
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


def rounding_after(
    press: Press, stack: SegmentStack, seen: int, bits: int | None
) -> AnswerRounding:
    """For what follows the `stack` that the press has made of `seen` tokens."""
    for part in press.walk():  # where several round, the first leaves the others nothing
        if (declared := part.answer_rounding) is not None:
            return declared
    # A decoding press sees the answer's entries, and can encode them itself.
    return NO_ROUNDING if press.decodes else rounding_like(stack, seen, bits)


def check_repeatable(press: Press | None, option: str) -> None:
    """For an `option` under which the press would run on a context more than once."""
    if press is not None and (once := press.having("prefill_only")) is not None:
        raise ValueError(
            f"{type(once).__name__} needs the whole context in one call, so it cannot be used "
            f"with {option}."
        )


def check_is_press(press: Any) -> None:
    if press is not None and not isinstance(press, Press):
        hint = f" Build one: {press.__name__}(...)." if isinstance(press, type) else ""
        raise TypeError(f"press must be a kvcomp.Press or None; got {press!r}.{hint}")


def attributes(press: Any) -> dict[str, Any]:
    """As `vars`, with what a class such as `@dataclass(slots=True)` keeps in slots."""
    if not hasattr(press, "__slots__"):
        return dict(vars(press))
    names = [x for owner in type(press).__mro__ for x in vars(owner).get("__slots__", ())]
    own = {x: getattr(press, x) for x in names if not x.startswith("__") and hasattr(press, x)}
    return vars(press) | own


def _copy_with(press: Press, values: Mapping[str, Any]) -> Press:
    twin = copy.copy(press)
    for name, value in values.items():
        object.__setattr__(twin, name, value)  # it may be frozen
    return twin


def _presses_in(value: Any, holders: tuple[int, ...]) -> Iterator[Press]:
    if id(value) in holders:  # it refers back to what holds it
        return
    if isinstance(value, Press):
        yield value
    for part in _contents(value):
        if not isinstance(part, _PLAIN):
            yield from _presses_in(part, (*holders, id(value)))


def _members(press: Press) -> dict[str, Any]:
    """Its attributes, and those of its classes."""
    found = attributes(press)
    for owner in type(press).__mro__[:-1]:
        for name, default in vars(owner).items():
            if not name.startswith("__"):
                found.setdefault(name, default)
    return found


def _contents(value: Any) -> Sequence[Any]:
    if isinstance(value, Press):
        return list(_members(value).values())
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
