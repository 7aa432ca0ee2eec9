"""The contract with a codec, and how a saved context names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

_DEFINED: dict[str, type["Codec"]] = {}
_SETTING_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class Encoded:
    """All that is stored of some keys or values, and all that their bytes are measured from.

    `codes` and `scales` have a line for each entry, `[H, T, ...]`, and leave with it when it is
    evicted. `tables` hold what entries share, such as a mean for each head, in any shape.
    """

    codes: Tensor
    scales: Tensor | None = None
    tables: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Codec:
    """Turns the keys or the values of one layer into codes, and back.

    A subclass is a frozen dataclass whose fields are numbers, strings or None. A field declared
    with `compare=False` and a default may hold anything, but only `encode` sees it.
    """

    def __init_subclass__(cls) -> None:
        _DEFINED[_name(cls)] = cls

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        """From `[H, T, D]` in the model's dtype. Slots at position -1 are empty; ignore them."""
        raise NotImplementedError(f"{type(self).__name__} does not define encode.")

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        """`[H, T, size]`. It is given all the tables, but any subset of the entries."""
        raise NotImplementedError(f"{type(self).__name__} does not define decode.")


def settings_of(codec: Codec) -> dict[str, Any]:
    """The arguments that make a codec which can decode what this one encodes."""
    name, declared = type(codec).__name__, {x.name: x for x in fields(codec)}
    if undeclared := vars(codec).keys() - declared.keys():
        raise TypeError(
            f"{name}.{min(undeclared)} is no dataclass field, so a saved context would lose it. "
            "Declare it as one, under @dataclass(frozen=True)."
        )
    settings = {key: getattr(codec, key) for key, x in declared.items() if x.compare and x.init}
    for key, value in settings.items():
        if not isinstance(value, _SETTING_TYPES):
            raise TypeError(
                f"{name}.{key} must be a number, a string or None; got {type(value).__name__}. "
                "What `decode` needs of it belongs in Encoded.tables, where its bytes are counted. "
                "Then declare the field with compare=False."
            )
    return settings


def describe(codec: Codec) -> dict[str, Any]:
    """As JSON."""
    return {"name": _name(type(codec)), "settings": settings_of(codec)}


def described(description: Mapping[str, Any]) -> Codec:
    """The inverse of `describe`. It imports nothing, so a file cannot make code run."""
    if description["name"] not in _DEFINED:
        raise ValueError(
            f"These entries were encoded by {description['name']}, which is not defined. "
            "Import or define that class, in that module, before you load the file."
        )
    return _DEFINED[description["name"]](**description["settings"])


def check_code_width(codec: Codec, bits: Any) -> None:
    if type(bits) is not int or not 2 <= bits <= 8:
        raise ValueError(f"{type(codec).__name__} takes 2 to 8 bits; got {bits!r}.")


def _name(cls: type) -> str:
    """The module tells apart users' codecs of one name. kvcomp's own may move between modules."""
    module = "kvcomp" if cls.__module__.startswith("kvcomp.") else cls.__module__
    return f"{module}.{cls.__qualname__}"
