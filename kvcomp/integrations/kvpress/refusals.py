"""Which classes the stand-in cannot run, and where their authors are sent."""

import inspect
from collections.abc import Iterable
from typing import Any

from kvcomp.errors import UnsupportedError

_HOOKS = ("forward_hook", "__call__")
# kvcomp calls or reads these on every press, and kvpress leaves the names free.
_RESERVED = ("prepare", "finish", "walk", "having", "decodes", "cascades")


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{reason} See 'Port a press' in docs/from-kvpress.md.")


def redefined(owner: Any, base: type, names: Iterable[str]) -> str | None:
    """The first of these names that a class or an object does not have from `base`."""
    static = inspect.getattr_static
    return next((name for name in names if static(owner, name) is not static(base, name)), None)


def why_unfit(cls: type, base: type) -> str | None:
    """Why a subclass of the stand-in's `base` cannot run, if it cannot."""
    if hook := redefined(cls, base, _HOOKS):
        return (
            f"{cls.__name__} has its own `{hook}`. Of a press that was written for kvpress, "
            "kvcomp runs `score`, `compress` and `post_init_from_model`, and no hooks."
        )
    if name := redefined(cls, base, _RESERVED):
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
