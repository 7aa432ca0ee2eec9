"""A `summary` as people read it: in a terminal, in Markdown and in LaTeX."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from kvcomp.evaluation.results.labels import fraction_text
from kvcomp.evaluation.results.load import SETTING_COLUMNS

TEXT_COLUMNS = ("press", "options")  # users' text, which is escaped and set flush left
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f]+")
_MARKDOWN = re.compile(r"[!-*/:-@\[-`{-~]|\.(?=[^\W\d])")  # a dot or a colon may start a link
_LATEX = {x: f"\\{x}" for x in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{x: f"{{{x}}}" for x in "[]*"},  # after a row's end, these would be its options
}


def blocks(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each setting's name, and its cells as text. Empty columns are left out.

    With bit widths the ratio no longer tells the size, so cells of equal bytes are put together.
    With byte fractions, all cells show their share of a 16-bit cache, and not of the baseline's.
    If any cell is measured at its peak, a column says of each cell when it was measured.
    """
    for setting, cells in table.groupby(SETTING_COLUMNS, sort=False):
        has_bits, has_peaks = cells["bits"].notna().any(), cells["at_peak"].any()
        has_targets = cells["byte_fraction"].notna().any()
        if has_targets and "rank" not in cells:
            shares = cells["byte_fraction"].fillna(cells["measured_byte_fraction"])
            cells = cells.loc[shares.sort_values(ascending=False, kind="stable").index]
        elif has_bits and "rank" not in cells:
            cells = cells.sort_values("cache_fraction", ascending=False, kind="stable")
        shown = pd.DataFrame(map(_shown, cells.to_dict("records")))
        if not has_peaks:
            shown = shown.drop(columns="cache measured")
        if not has_targets:
            shown = shown.drop(columns="measured")
        if not (has_peaks or (has_bits and not has_targets)):  # another column says the same
            shown = shown.drop(columns="cache %")
        yield "  ".join(setting).strip(), shown.loc[:, (shown != "").any()]


def as_text(table: pd.DataFrame) -> str:
    return "\n\n".join(f"{name}\n{cells.to_string(index=False)}" for name, cells in blocks(table))


def as_markdown(table: pd.DataFrame) -> str:
    def text(value: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", _BLANKS.sub(" ", value))

    lines = []
    for name, cells in blocks(table):
        rule = ["---" if column in TEXT_COLUMNS else "---:" for column in cells]
        cells = cells.assign(**{x: cells[x].map(text) for x in TEXT_COLUMNS if x in cells})
        rows = [cells.columns, rule, *cells.to_numpy()]
        lines += [f"## {text(name)}", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


def as_latex(table: pd.DataFrame) -> str:
    """A `tabular` for each setting, which needs the package booktabs."""

    def row(values: Any) -> str:
        texts = (_BLANKS.sub(" ", value).translate(str.maketrans(_LATEX)) for value in values)
        return " & ".join(texts)

    lines = []
    for name, cells in blocks(table):
        columns = "".join("l" if column in TEXT_COLUMNS else "r" for column in cells)
        lines += [
            rf"\begin{{tabular}}{{{columns}}}",
            rf"\multicolumn{{{len(columns)}}}{{l}}{{{row([name])}}} \\",
            rf"\toprule {row(cells.columns)} \\ \midrule",
            *(rf"{row(values)} \\" for values in cells.to_numpy()),
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    return "\n".join(lines)


def _measured_text(share: float) -> str:
    return f"1/{1 / share:.1f}" if 0 < share <= 0.5 else f"{share:.2f}"


def _shown(cell: dict[Any, Any]) -> dict[str, str]:
    def number(name: str, spec: str, scale: float = 1) -> str:
        return "" if pd.isna(cell.get(name)) else format(cell[name] * scale, spec)

    def interval(name: str, spec: str) -> str:
        mean, low, high = (number(name + end, spec, 100) for end in ("", "_low", "_high"))
        return f"{mean} [{low}, {high}]" if low else mean

    def share(name: str, as_text: Callable[[float], str]) -> str:
        return "" if pd.isna(cell[name]) else as_text(cell[name])

    return {
        "group": number("group", ".0f"),
        "rank": number("rank", ".0f"),
        "press": cell["press"],
        "options": cell["press_options"],
        "ratio": number("ratio", "g"),
        "budget": number("budget", ".0f"),
        "byte fraction": share("byte_fraction", fraction_text),
        "measured": share("measured_byte_fraction", _measured_text),
        "bits": number("bits", ".0f"),
        "questions": number("questions", "d"),
        "score % [95%]": interval("score", ".1f"),
        "vs none [95%]": interval("difference", "+.1f"),
        "KL": number("kl_divergence", ".4f"),
        "top-1 %": number("top1_agreement", ".1f", 100),
        "kept %": number("kept_fraction", ".1f", 100),
        "cache MB": number("compared_bytes", ".2f", 1e-6),
        "cache %": number("cache_fraction", ".1f", 100),
        "cache measured": "at peak" if cell["at_peak"] else "after context",
        "first token ms": number("first_token_seconds", ".0f", 1e3),
        "ms/token": number("seconds_per_token", ".1f", 1e3),
        "peak MB": number("peak_memory_bytes", ".1f", 1e-6),
    }
