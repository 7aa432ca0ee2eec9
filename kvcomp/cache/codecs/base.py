"""The contract with a codec, and how a saved context names one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

_DEFINED: dict[str, type["Codec"]] = {}
_SETTING_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class Encoded:
    """The stored form of some keys or values, which [`Codec.encode`][kvcomp.Codec.encode] returns.

    These tensors are all that is stored, so the cache's bytes are measured from them.

    Args:
        codes: A tensor `[H, T, ...]` of any dtype. An entry's codes leave with it when it is
            evicted.
        scales: An optional second tensor `[H, T, ...]`, whose lines also leave with their entries.
        tables: Named tensors of any shape that the entries share, such as a mean for each head.
    """

    codes: Tensor
    scales: Tensor | None = None
    tables: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Codec:
    """The base class of a codec, which turns one layer's keys or values into codes, and back.

    A subclass is a frozen dataclass that defines `encode` and `decode`. A saved context stores its
    fields, so they must be numbers, strings or None. A field that is declared with `compare=False`
    and a default may hold anything, but only `encode` sees it.
    """

    def __init_subclass__(cls) -> None:
        _DEFINED[_name(cls)] = cls

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        """Return the codes of some keys or values.

        Args:
            vectors: The keys or the values, `[H, T, D]`, in the model's dtype.
            positions: Their positions, `[H, T]`. A slot at position -1 is empty, and must not
                change the other slots' codes.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define encode.")

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        """Return the vectors `[H, T, size]` that some codes stand for.

        Args:
            encoded: All the tables that `encode` made, with the codes of any subset of its entries.
            positions: The positions of those entries, `[H, T]`.
            size: The number of channels in a vector.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define decode.")

    @property
    def _joins_tables(self) -> bool:
        return "_joined_tables" in vars(type(self))  # a subclass may have other tables

    def _joined_tables(
        self, parts: Sequence[tuple[Mapping[str, Tensor], Tensor]]
    ) -> Mapping[str, Tensor] | None:
        """Tables by which the entries of several calls of `encode` decode as by their own, or None.

        A part is one call's tables, with the positions `[H, T]` of its entries. Without this, each
        call leaves a segment of its own, and attention decodes those one by one.
        """
        return None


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


def codec_as_json(codec: Codec) -> dict[str, Any]:
    """As JSON."""
    return {"name": _name(type(codec)), "settings": settings_of(codec)}


def codec_from_json(description: Mapping[str, Any]) -> Codec:
    """The inverse of `codec_as_json`. It imports nothing, so a file cannot make code run."""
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
