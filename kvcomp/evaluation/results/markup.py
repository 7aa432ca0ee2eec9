"""Tables of text as Markdown and LaTeX. pandas writes them; we keep users' text from being code."""

import re

import pandas as pd

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f]+")
# A dot or a colon may start a link. Parentheses are harmless, and if escaped may open a formula.
_MARKDOWN = re.compile(r"""[!"#$&'*/:;<>?@\[-`{-~]|\.(?=[^\W\d])""")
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
LATEX_COLUMN_GAP = 8  # points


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
        rf"{{\{font_size}\setlength{{\tabcolsep}}{{{LATEX_COLUMN_GAP // 2}pt}}%",
        r"\providecommand{\resizebox}[3]{#3}% load graphicx to have a wide table shrink",
        r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        tabular.strip() + "}}",
    ]
    return "\n".join(lines)
