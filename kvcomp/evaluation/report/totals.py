"""The files that a sweep ends with. They are written again only if something has changed."""

import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from kvcomp.evaluation.results import json_lines, spreadsheet, store
from kvcomp.evaluation.results.comparison import further_comparisons
from kvcomp.evaluation.results.load import CELL_COLUMNS, load_results
from kvcomp.evaluation.results.summary import summary
from kvcomp.files import write_files

_FILES = ("predictions.csv", "summary.csv", "score.png")
_NOTE = ".summary.json"  # the last summary, with what it was made from and the files made with it
_NOTE_FORMAT = 2  # raise it when a summary's columns or statistics change


def sum_up(folder: Path) -> pd.DataFrame:
    """The folder's `summary`, with each `cell_id`, and after it those of the cells that it leaves
    out. The folder's files are brought up to date.
    """
    # Taken before reading, so that a row which arrives meanwhile makes the next command read again.
    sources = {"kvcomp": [version("kvcomp"), _NOTE_FORMAT], "records": _states(store.files(folder))}
    paths = [folder / name for name in _FILES]
    note = json_lines.as_object((folder / _NOTE).read_bytes()) if (folder / _NOTE).exists() else {}
    if note.get("sources") == sources and note.get("files") == _states(paths):
        return pd.DataFrame(note["summary"])

    from kvcomp.evaluation.plots import overview  # matplotlib is slow to import

    results = load_results(folder)
    if results.empty:
        return results
    cells = summary(results)
    predictions = spreadsheet.as_csv(results.drop(columns="config"))
    contents = predictions, spreadsheet.as_csv(cells), overview.overview_png(cells)
    write_files(folder, dict(zip(_FILES, contents, strict=True)))
    ids = results.drop_duplicates("cell_id")[[*CELL_COLUMNS, "cell_id"]]
    cells = pd.concat([cells, *(summary(*x) for x in further_comparisons(results))])
    cells = cells.merge(ids, on=CELL_COLUMNS)
    note = {"sources": sources, "files": _states(paths), "summary": cells.to_dict("list")}
    write_files(folder, {_NOTE: json.dumps(note).encode()})
    return cells


def _states(paths: Iterable[Path]) -> dict[str, list[int]]:
    found = {path.name: path.stat() for path in paths if path.exists()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}
