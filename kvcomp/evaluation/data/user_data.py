"""Finding a user's rows: in a file, a folder, the files that match a pattern, or a table object."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcomp.evaluation.data.fields import Columns
from kvcomp.evaluation.data.rows import DataRow, json_rows, parquet_rows_as_written
from kvcomp.evaluation.data.spreadsheets import check_no_nul, csv_rows, workbook_rows
from kvcomp.files import COMPRESSIONS, content_suffix, read_text

_DELIMITED, _JSON = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
_BINARY_TABLES = (".parquet", ".xlsx")
_TABLES = _JSON + _DELIMITED + _BINARY_TABLES
_DOCUMENTS = (".txt", ".md")
_NEVER_TEXT = (".pdf", ".doc", ".docx", ".rtf", ".xls", ".ods", ".arrow", ".pkl", ".zip", ".tar")
_EXCEL_CELL = 32_767
_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")


@dataclass(kw_only=True)
class UserData:
    """The options that say where a user's data is, and how its files are written."""

    path: Any  # a file, a folder, a pattern, a `datasets.Dataset` or a DataFrame
    encoding: str | None = None
    quotes: bool | str = True  # False: they are plain text; "always": no row is doubted
    sheet: str | None = None  # of an xlsx file in which several sheets hold rows

    @property
    def _source(self) -> str:
        """What a message calls the data."""
        return str(self.path) if self._is_on_disk else f"the {type(self.path).__name__}"

    @property
    def _is_on_disk(self) -> bool:
        return isinstance(self.path, str | int | os.PathLike)  # a folder may be named 2024

    def _read(self, columns: Columns, any_suffix: bool) -> Iterator[DataRow]:
        """A document is one row, whose text is in the main column.

        With `any_suffix`, a file that is no table is a document, whatever it is called.
        """
        if not (isinstance(self.quotes, bool) or self.quotes == "always"):
            raise ValueError(
                f"benchmark.quotes must be true or false, or else always; got {self.quotes!r}."
            )
        if self.sheet is not None and not self._source.lower().endswith(".xlsx"):
            raise ValueError(f"benchmark.sheet is for xlsx files, and {self._source} is not one.")
        if not self._is_on_disk:
            from kvcomp.evaluation.data.frames import object_rows

            yield from object_rows(self.path, self._source)
            return
        path = Path(self._source).expanduser()
        if path.is_file():
            yield from self._file_rows(path, columns, any_suffix)
        elif any((path / name).is_file() for name in _SAVE_TO_DISK_FILES):
            from kvcomp.evaluation.data.frames import saved_rows

            yield from saved_rows(path)
        else:
            for name, file in _files(path).items():
                yield from self._file_rows(file, columns, any_suffix, name)

    def _file_rows(
        self, path: Path, columns: Columns, any_suffix: bool, name: str | None = None
    ) -> Iterator[DataRow]:
        suffix = content_suffix(path)
        if suffix in _JSON:
            return json_rows(path, self.encoding)
        if suffix in _DELIMITED:
            return _uncut(list(csv_rows(path, self.encoding, self.quotes, columns)), columns)
        if path.suffix.lower() == ".parquet":
            return iter(parquet_rows_as_written(path))
        if path.suffix.lower() == ".xlsx":
            return _uncut(list(workbook_rows(path, self.sheet, columns)), columns)
        if suffix in _DOCUMENTS or (any_suffix and suffix not in _NEVER_TEXT + _BINARY_TABLES):
            fields = {columns.main: _document(path, self.encoding)}
            return iter([DataRow(str(path), fields if name is None else fields | {"id": name})])
        raise ValueError(
            f"kvcomp does not read {path}. Save it as one of: {', '.join(_TABLES + _DOCUMENTS)}. "
            f"All but Parquet and xlsx may be compressed: {', '.join(COMPRESSIONS)}."
            + " To leave it out, give a pattern such as 'docs/*.txt'."
            * (name is not None)
        )


def _uncut(rows: list[DataRow], columns: Columns) -> Iterator[DataRow]:
    """A longer cell shows that the file has not been through Excel."""
    cells = [(row, x) for row in rows for _, x in columns.filled(row, columns.main)]
    lengths = [(len(x.encode("utf-16-le")) // 2, row) for row, x in cells if isinstance(x, str)]
    length, row = max(lengths, key=lambda pair: pair[0], default=(0, None))
    if row is not None and length == _EXCEL_CELL:
        raise row.error(
            f"the {columns.main} has {length:,} characters, where Excel cuts a cell off. Export "
            "the data from its source as JSONL or Parquet"
        )
    return iter(rows)


def _files(path: Path) -> dict[str, Path]:
    """The files in a folder or that match a pattern, by their names within the folder."""
    if path.is_dir():
        folder, pattern = path, "**"
    else:
        folder = next((x for x in path.parents if x.is_dir()), Path())
        pattern = str(path.relative_to(folder))
    # `glob` leaves out hidden files. Office keeps a "~$" file beside each one that is open.
    names = (Path(x) for x in glob.glob(pattern, root_dir=folder, recursive=True))
    kept = (x for x in names if (folder / x).is_file() and not x.name.startswith("~$"))
    files = {name: folder / name for name in sorted(x.as_posix() for x in kept)}
    if not files:
        raise FileNotFoundError(f"benchmark.path: there is no file at {path.absolute()}.")
    examples = {content_suffix(file) in _TABLES: name for name, file in files.items()}
    if len(examples) > 1:
        raise ValueError(
            f"{path} holds both tables, such as {examples[True]}, and other files, such as "
            f"{examples[False]}. Choose with a pattern, such as "
            f"'benchmark.path={folder / '**' / '*'}{Path(examples[True]).suffix}'."
        )
    return files


def _document(path: Path, encoding: str | None) -> str:
    text = read_text(path, encoding)
    if content_suffix(path) not in _DOCUMENTS:
        check_no_nul(path, text)
    return text
