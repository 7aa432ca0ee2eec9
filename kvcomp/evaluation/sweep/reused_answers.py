"""Answers that a folder holds for the same press and sample, under another metric or data set.

Those are part of a cell's key, so that scores by two metrics never mix. But they change no answer,
so correcting a metric or one row of the data should cost no time on a GPU.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.load import STORED_TYPES


def stored_answers(
    folder: Path,
    cells: Sequence[store.Record],
    stored: Mapping[str, store.Record],
    lacking: Collection[tuple[int, str]],
) -> dict[tuple[int, str], dict[str, Any]]:
    """By a cell's index and a sample's digest, as `lacking` is: a row's columns but its score."""
    own = {cell["answers"]: index for index, cell in enumerate(cells)}
    siblings = {key: own[x["answers"]] for key, x in stored.items() if x.get("answers") in own}
    if not (siblings and lacking):
        return {}
    columns = {name: kind for name, kind in STORED_TYPES.items() if name != "score"}
    found: dict[tuple[int, str], dict[str, Any]] = {}
    for batch in store.read(folder, columns, siblings).rows.to_batches():
        for row in batch.to_pylist():
            key = siblings[row["cell"]], row["digest"]
            answer = {name: row[name] for name in columns if row[name] is not None}
            if key in lacking and len(answer) > len(found.get(key, ())):  # the one with the most
                found[key] = answer
    return found
