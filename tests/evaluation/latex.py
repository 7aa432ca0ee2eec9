"""Tables as pdflatex sets them."""

import shutil
import subprocess

import pytest

needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext",
)


def typeset(folder, body, options="", packages="booktabs,graphicx"):
    """The text of the pages, and the log's lines about boxes that stick out."""
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{{packages}}}"
    (folder / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "paper.tex"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout
    text = subprocess.check_output(
        ["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder, text=True
    )
    return text, [line for line in run.stdout.splitlines() if "Overfull" in line]
