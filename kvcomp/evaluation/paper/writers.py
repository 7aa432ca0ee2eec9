"""A paper's table as LaTeX and as Markdown."""

from collections.abc import Callable

import pandas as pd

from kvcomp.evaluation.paper.rows import SIZE
from kvcomp.evaluation.results import markup
from kvcomp.evaluation.results.units import Metric


def as_latex(table: pd.DataFrame, metrics: list[Metric], note: str, footnotes: list[str]) -> str:
    """The note is a comment, for the author to put into a caption. Footnotes are printed."""
    headings = _row_headings(table, markup.latex_text)
    rules = ["\\midrule\n" if opens else "" for opens in _opens_group(table)[1:]]
    headings.iloc[:, 0] = ["", *rules] + headings.iloc[:, 0]
    # The dagger takes no room, so that the digits of a column stay aligned.
    numbers = _numbers(table, metrics, r"\textbf{{{}}}", r"\rlap{$^\dagger$}", missing="--")
    cells = pd.concat([headings, numbers.rename(columns=markup.latex_text)], axis="columns")
    written = markup.latex_table(cells, _flush_left(table), "small")
    below = "".join(rf"\par{{\footnotesize {markup.latex_text(x)}\par}}" + "\n" for x in footnotes)
    return f"% {markup.one_line(note)}\n{written}\n{below}"


def as_markdown(table: pd.DataFrame, metrics: list[Metric], note: str, footnotes: list[str]) -> str:
    headings = _row_headings(table, markup.markdown_text)
    numbers = _numbers(table, metrics, "**{}**", "†", missing="–")
    cells = pd.concat([headings, numbers.rename(columns=markup.markdown_text)], axis="columns")
    below = markup.markdown_text(" ".join([note, *footnotes]))
    return f"{markup.markdown_table(cells, _flush_left(table))}\n\n{below}\n"


def _row_headings(table: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    """A size or a setting is named on its first row only."""
    names = table.index.to_frame(index=False)
    headings = names.map(escape).assign(**{SIZE: names[SIZE]})  # sizes are our own plain words
    for count, level in enumerate(names.columns[:-1], start=1):
        headings[level] = headings[level].mask(names.iloc[:, :count].duplicated(), "")
    return headings


def _opens_group(table: pd.DataFrame) -> list[bool]:
    return list(~table.index.droplevel(-1).duplicated())


def _flush_left(table: pd.DataFrame) -> list[bool]:
    return [True] * table.index.nlevels + [False] * len(table["value"].columns)


def _numbers(
    table: pd.DataFrame, metrics: list[Metric], bold: str, mark: str, missing: str
) -> pd.DataFrame:
    def text(value: float, is_best: bool, differs: bool, metric: Metric) -> str:
        if pd.isna(value):
            return missing
        number = metric.text(value)
        return (bold.format(number) if is_best else number) + (mark if differs else "")

    columns = {}
    for heading, metric in zip(table["value"].columns, metrics, strict=True):
        values, best, differs = (table[part, heading] for part in ("value", "best", "differs"))
        cells = zip(values, best, differs.fillna(False), strict=True)
        columns[heading] = [text(*cell, metric) for cell in cells]
    return pd.DataFrame(columns)
