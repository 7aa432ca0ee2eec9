"""The rows of a paper's table: cells, in groups of one size."""

from collections.abc import Iterable, Mapping

import pandas as pd

from kvcomp.evaluation.results import names
from kvcomp.evaluation.results.comparison import OWN_PROMPTS, Comparison, with_remarks
from kvcomp.evaluation.results.labels import BASELINE, fraction_text
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS
from kvcomp.evaluation.results.sizes import held_sizes, size_keys

SIZE = "Size"


def choose_cells(results: pd.DataFrame, presses: str | Iterable[str] | None) -> pd.DataFrame:
    """The cells of these presses, each with its press's `place` among them."""
    cells = names.named(results[CELL_COLUMNS].drop_duplicates())
    if presses is None:
        return cells.assign(place=0)
    chosen = names.checked_names("presses", presses, names.all_aliases(cells))
    if not chosen:
        raise ValueError("presses must name at least one press; got none.")
    cells = cells[names.is_called(cells, chosen)]
    aliases = [names.closest_alias(cell, chosen) for cell in cells.to_dict("records")]
    return cells.assign(place=[chosen.index(str(alias)) for alias in aliases])


def ordered_rows(cells: pd.DataFrame, results: pd.DataFrame, compared: Comparison) -> pd.DataFrame:
    """The cells in the table's order, each with the number of its `group`, and its remarks.

    A size is measured against the baseline's in the `results`, even where that has no row.
    """
    baseline = results[results["press"] == BASELINE]
    pressed = compared.rows[compared.rows["press"] != BASELINE].merge(cells[CELL_COLUMNS])
    sizes = held_sizes(pd.concat([baseline, pressed], ignore_index=True))
    for part in (sizes, compared.cells):
        cells = cells.merge(part, on=CELL_COLUMNS, how="left")
    keys = size_keys(cells)
    size = list(keys.columns)
    keys = keys.assign(place=cells["place"]).sort_values([*size, "place"], kind="stable")
    group = (~keys.duplicated(size)).cumsum()
    return cells.loc[keys.index].assign(group=group).reset_index(drop=True)


def row_headings(rows: pd.DataFrame, labels: Mapping[str, str]) -> pd.MultiIndex:
    """The size and the method, after whichever of model, benchmark and setting differ.

    A benchmark is also named if its prompts are not the official ones.
    """
    has_own = rows["notes"].str.contains(OWN_PROMPTS)
    headings = {
        column.capitalize(): [
            with_remarks(labels.get(name, name), OWN_PROMPTS * (own and column == "benchmark"))
            for name, own in zip(rows[column], has_own, strict=True)
        ]
        for column in SETTING_COLUMNS
        if rows[column].nunique() > 1 or (column == "benchmark" and has_own.any())
    }
    sizes = {number: _size(group) for number, group in rows.groupby("group")}
    headings[SIZE] = [sizes[number] for number in rows["group"]]
    headings["Method"] = methods = [_method(cell, labels) for cell in rows.to_dict("records")]
    index = pd.MultiIndex.from_frame(pd.DataFrame(headings))
    if index.has_duplicates:
        twice = ", ".join(index[index.duplicated()][0])
        raise ValueError(f"labels must tell the rows apart, and two are called: {twice}.")
    headings["Method"] = list(map(with_remarks, methods, rows["remarks"]))
    return pd.MultiIndex.from_frame(pd.DataFrame(headings))


def _size(group: pd.DataFrame) -> str:
    """What the group's cells asked for, and what they hold if that does not follow from it."""
    cell = group.iloc[0]
    if cell["press"] == BASELINE:
        return "full"
    if cell["byte_fraction"] > 0:
        return f"{fraction_text(cell['byte_fraction'])} of the bytes"
    parts = [f"{name} {cell[name]:.10g}" for name in ("ratio", "budget") if pd.notna(cell[name])]
    has_request = bool(parts)
    if cell["bits"] > 0:
        parts = [*(part for part in parts if part != "ratio 0"), f"{cell['bits']:.0f} bits"]
    if pd.isna(cell["compared_bytes"]):
        return ", ".join(parts) or "not measured"
    if not (has_request and group["usual_size"].all()):
        parts.append(f"holds {group['compared_bytes'].max() / 1e6:.4g} MB")
    return ", ".join(parts)


def _method(cell: names.Cell, labels: Mapping[str, str]) -> str:
    name = names.display_name(cell, {BASELINE: "Uncompressed", **labels})
    size_tells_bits = pd.isna(cell["byte_fraction"])
    return name.removesuffix(f" bits={cell['bits']:.0f}") if size_tells_bits else name
