"""Tables as text, Markdown, LaTeX and CSV. In none of them is a user's text taken for code."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from kvcomp.evaluation.results.columns import (
    BATCH_THROUGHPUT,
    SETTING_COLUMNS,
    Column,
    Printed,
    columns_of,
    number_text,
)
from kvcomp.evaluation.results.names import Cell, fraction_text, joined, with_remarks

TEXT_COLUMNS = ("press", "options")  # users' text, which is escaped and set flush left
_NAMING_COLUMNS = (*TEXT_COLUMNS, "ratio", "budget", "byte fraction", "read target", "bits")
# The order of the measurements. One that is not named here comes after them.
_ORDER = (
    *("score", "difference", "normalized_accuracy", "perplexity", "perplexity_difference"),
    *("ended_in_reasoning", "bits_per_byte", "kl_divergence", "top1_agreement"),
    *("evicted_attention", "attention_error", "kept_fraction", "compared_bytes", "host_bytes"),
    *("cache_fraction", "at_peak", "first_token_seconds", "seconds_per_token", "tokens_per_second"),
    *(BATCH_THROUGHPUT, "peak_memory_bytes"),
)
_FLOAT32_SHARE = 2  # of a 16-bit cache, that the baseline of a float32 model holds
_FLOAT32_NOTE = "none is held in float32 and the others in 16 bits, but every float read is 2 bytes"
# The text area of LaTeX's article class, for a table in \footnotesize.
_PAGE_POINTS, _PAGE_ROWS = 345, 45
_LETTER_POINTS = 4.4
_LATEX_COLUMN_GAP = 8  # points

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f]+")
# A dot, a colon or a slash may make a link, unless it is part of a number. Parentheses are
# harmless, and if escaped may open a formula.
_MARKDOWN = re.compile(r"""[!"#$&'*:;<>?@\[-`{-~]|(?<!\d)/|/(?!\d)|\.(?=[^\W\d])""")
# pandas' own escaping stops at the tilde. LaTeX would misprint the rest, or read it as options.
_LATEX = {x: f"\\{x}" for x in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    **{x: f"{{{x}}}" for x in "[]*"},
}
# A spreadsheet may split a line at a semicolon, a tab or a line break, even within quotes.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[ \"]*[=+\-@])")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def blocks(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Of a `summary`, each setting's name with its notes, and its cells as text.

    Empty columns are left out. With bit widths the ratio no longer tells the size, so cells of
    equal bytes are put together. With byte fractions, all cells show their share of a 16-bit cache,
    and not of the baseline's. If any cell is measured at its peak, a column says of each cell when
    it was measured. The share that is read shows only beside a selector or a read fraction.
    """
    for (*setting, notes), cells in table.groupby([*SETTING_COLUMNS, "notes"], sort=False):
        has_bits, has_peaks = cells["bits"].notna().any(), cells["at_peak"].any()
        has_targets = cells["byte_fraction"].notna().any()
        has_read_targets = cells["target_read_fraction"].notna().any()
        if has_read_targets and "rank" not in cells:
            shares = cells["target_read_fraction"].fillna(cells["read_fraction"])
            cells = cells.loc[shares.sort_values(ascending=False, kind="stable").index]
        elif has_targets and "rank" not in cells:
            shares = cells["byte_fraction"].fillna(cells["measured_byte_fraction"])
            cells = cells.loc[shares.sort_values(ascending=False, kind="stable").index]
        elif has_bits and "rank" not in cells:
            cells = cells.sort_values("cache_fraction", ascending=False, kind="stable")
        columns = [
            column
            for column in columns_of(cells, _ORDER)
            if column.printed and not (column.printed.hides_zeros and not cells[column.name].any())
        ]
        shown = pd.DataFrame([_texts(cell, columns) for cell in cells.to_dict("records")])
        if not has_peaks:
            shown = shown.drop(columns="cache measured")
        if not (has_shares := has_targets or has_read_targets):
            shown = shown.drop(columns="measured")
        if not (has_read_targets or cells["selects"].any()):
            shown = shown.drop(columns="bytes read")
        elif has_shares:
            shown = shown.rename(columns={"measured": "bytes held"})
        if not (has_peaks or (has_bits and not has_shares)):  # another column says the same
            shown = shown.drop(columns="cache %")
        if not (cells["answered"] > cells["questions"]).any():
            shown = shown.drop(columns="answered")
        if has_read_targets and (cells["measured_byte_fraction"] >= _FLOAT32_SHARE).any():
            notes = joined([str(notes), _FLOAT32_NOTE])
        name = with_remarks("  ".join(map(str, setting)).strip(), str(notes))
        yield name, shown.loc[:, (shown != "").any()]


def _texts(cell: Cell, columns: list[Column]) -> dict[str, str]:
    """By heading: what names the cell, and then its measurements."""

    def text(name: str, write: Callable[[float], str] = "{:.0f}".format) -> str:
        return "" if pd.isna(cell.get(name)) else write(cell[name])

    texts = {
        "group": text("group"),
        "rank": text("rank"),
        "press": with_remarks(cell["press"], cell["remarks"]),
        "options": cell["press_options"],
        "ratio": text("ratio", "{:g}".format),
        "budget": text("budget"),
        "byte fraction": text("byte_fraction", fraction_text),
        "measured": text("measured_byte_fraction", _measured_share),
        "read target": text("target_read_fraction", fraction_text),
        "bytes read": text("read_fraction", _measured_share),
        "selector's budget": text("found_read_budget"),
        "bits": text("bits"),
        "questions": text("questions"),
        "answered": text("answered"),
        **{x.printed.heading: _measurement(cell, x, x.printed) for x in columns if x.printed},
    }
    moment = "at peak" if cell["at_peak"] else "after context"
    texts["cache measured"] = "" if cell["is_left_out"] else moment
    if any(text(x.name) for x in columns if x.name.startswith(BATCH_THROUGHPUT)):
        texts["tokens/s"] = ""  # it is the highest of those
    return texts


def _measurement(cell: Cell, column: Column, printed: Printed) -> str:
    def number(name: str) -> str:
        if pd.isna(cell[name]):
            return ""
        sign = "+" if column.difference_of else ""
        return number_text(cell[name] * printed.scale, printed.digits, printed.significant, sign)

    if printed.interval and (low := number(f"{column.name}_low")):
        return f"{number(column.name)} [{low}, {number(f'{column.name}_high')}]"
    return number(column.name)


def _measured_share(share: float) -> str:
    return f"1/{1 / share:.1f}" if 0 < share <= 0.5 else f"{share:.2f}"


def as_text(table: pd.DataFrame) -> str:
    return "\n\n".join(f"{name}\n{cells.to_string(index=False)}" for name, cells in blocks(table))


def as_markdown(table: pd.DataFrame) -> str:
    sections = []
    for name, cells in blocks(table):
        texts = {x: cells[x].map(markdown_text) for x in TEXT_COLUMNS if x in cells}
        written = markdown_table(cells.assign(**texts), _flush_left(cells))
        sections.append(f"## {markdown_text(name)}\n\n{written}\n")
    return "\n".join(sections)


def as_latex(table: pd.DataFrame) -> str:
    """Each setting's name and its table, in as many parts as it takes for each to fit a page."""
    paragraphs = []
    for name, cells in blocks(table):
        paragraphs.append(rf"{{\raggedright\noindent {latex_text(name)}\par}}\nopagebreak")
        for columns in in_parts(cells, _latex_points(cells), _PAGE_POINTS):
            escaped = cells[columns].map(latex_text).rename(columns=latex_text)
            for start in range(0, len(cells), _PAGE_ROWS):
                part = escaped.iloc[start : start + _PAGE_ROWS]
                written = latex_table(part, _flush_left(part), "footnotesize")
                paragraphs.append(written + r"\par\medskip")
    return "\n".join([*paragraphs, ""])


def _flush_left(cells: pd.DataFrame) -> list[bool]:
    return [column in TEXT_COLUMNS for column in cells]


def _latex_points(cells: pd.DataFrame) -> dict[str, float]:
    letters = {x: max(map(len, [x, *cells[x]])) for x in cells.columns}
    return {x: _LETTER_POINTS * count + _LATEX_COLUMN_GAP for x, count in letters.items()}


def in_parts(cells: pd.DataFrame, widths: Mapping[str, float], room: float) -> list[list[str]]:
    """The columns of each part of a table that must fit the `room`.

    Every part has those that name a cell, and at least one more.
    """
    naming = [column for column in cells.columns if column in _NAMING_COLUMNS]
    parts: list[list[str]] = []
    for column in cells.columns.drop(naming):
        if not parts or sum(widths[x] for x in (*parts[-1], column)) > room:
            parts.append(list(naming))
        parts[-1].append(column)
    return [[column for column in cells.columns if column in part] for part in parts]


def one_line(text: str) -> str:
    return _BLANKS.sub(" ", text)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def latex_text(text: str) -> str:
    escaped = one_line(text).translate(str.maketrans(_LATEX))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def markdown_table(cells: pd.DataFrame, flush_left: list[bool]) -> str:
    """`cells` and their headings are Markdown already."""
    sides = ["left" if left else "right" for left in flush_left]
    return cells.to_markdown(index=False, disable_numparse=True, colalign=sides)


def latex_table(cells: pd.DataFrame, flush_left: list[bool], font_size: str) -> str:
    """A `tabular` that shrinks if it is wider than the line. `cells` are LaTeX already.

    It needs the package booktabs. In a document without graphicx it compiles, but cannot shrink.
    """
    sides = "".join("l" if left else "r" for left in flush_left)
    # A user's own settings of these would escape the cells twice, or put a float inside the box.
    with pd.option_context("styler.format.escape", None, "styler.latex.environment", None):
        tabular = cells.style.hide(axis="index").to_latex(column_format=sides, hrules=True)
    lines = [
        rf"{{\{font_size}\setlength{{\tabcolsep}}{{{_LATEX_COLUMN_GAP // 2}pt}}%",
        r"\providecommand{\resizebox}[3]{#3}% load graphicx to have a wide table shrink",
        r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        tabular.strip() + "}}",
    ]
    return "\n".join(lines)


def as_csv(table: pd.DataFrame) -> bytes:
    """UTF-8 with a byte-order mark, in which no text is a formula to a spreadsheet.

    `DataFrame.to_csv` gives the same bytes, but takes half as long again on a large folder.
    """
    columns = [[_field(name), *_fields(column)] for name, column in table.items()]
    lines = "\r\n".join([*map(",".join, zip(*columns, strict=True)), ""])
    return lines.encode("utf-8-sig", errors="replace")


def _fields(column: pd.Series) -> list[str]:
    """Most texts recur in every cell, so each distinct one is converted once."""
    values = column.tolist()
    if pd.api.types.is_numeric_dtype(column):
        gaps = column.isna().tolist()
        return ["" if gap else str(value) for value, gap in zip(values, gaps, strict=True)]
    keys = list(map(id, values)) if column.dtype == object else values  # a list has no hash
    fields = {key: _field(value) for key, value in dict(zip(keys, values, strict=True)).items()}
    return [fields[key] for key in keys]


def _field(value: Any) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return "" if pd.isna(value) else str(value)
    text = _FORMULA.sub(r"\1'", value).replace("\0", "\N{REPLACEMENT CHARACTER}")
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
