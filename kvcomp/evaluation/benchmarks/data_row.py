"""A row of a data file that knows where it came from, so that every error can say so."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DataRow:
    place: str  # such as "mine.csv, row 3"
    fields: Mapping[str, Any]
    delimiter: str = ""  # a table's, whose fields are all text

    @classmethod
    def of(cls, place: str, value: Any) -> "DataRow":
        if not isinstance(value, Mapping):
            raise ValueError(f"{place}: expected an object with named fields; got {brief(value)}.")
        return cls(place, value)

    def __contains__(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            present = ", ".join(x for x in self.fields if x in self)
            raise self.error(f"{name!r} is missing. The row has: {present}")
        return self.fields[name]

    def first(self, *names: str) -> Any:
        """A value that has different names in different copies of a data set."""
        return self[next((name for name in names if name in self), names[0])]

    def text(self, *names: str) -> str:
        value = self.first(*names)
        if not isinstance(value, str):
            raise self.error(f"{names[0]!r} must be text; got {brief(value)}")
        return value

    def values(self, *names: str) -> list[Any]:
        """One value or several, as a list."""
        value = self.first(*names)
        return value if isinstance(value, list) else [value]

    def rows(self, name: str) -> list["DataRow"]:
        items = enumerate(self.values(name))
        return [DataRow.of(f"{self.place}, {name}[{index}]", item) for index, item in items]

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self}

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.place}: {cause.rstrip('.')}.")


def named_cells(names: Iterable[str], cells: Iterable[Any]) -> dict[str, Any]:
    """A row of a table. A cell that has no name is left out."""
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        # A space sets a repeated name apart, and whoever needs the column then finds it twice.
        while name and name in row:
            name += " "
        if name:
            row[name] = cell
    return row


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
