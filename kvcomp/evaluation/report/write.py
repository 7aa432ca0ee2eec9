"""The files of a report."""

import os
from pathlib import Path

import pandas as pd

from kvcomp.evaluation.report.leaderboard import leaderboard
from kvcomp.evaluation.report.lost import lost_answers
from kvcomp.evaluation.report.page import as_html
from kvcomp.evaluation.results import spreadsheet, table
from kvcomp.evaluation.results.comparison import further_comparisons
from kvcomp.evaluation.results.load import as_frame, read_folder
from kvcomp.files import write_files
from kvcomp.press.budget import check_count


def write_report(path: str | os.PathLike[str], *, questions: int = 100) -> Path:
    """Write `report.html` and its tables into a results folder, and return the page's path.

    Args:
        path: The results folder.
        questions: The most lost questions that the page shows for each setting.
    """
    check_count("questions", questions)
    folder = Path(path).expanduser().absolute()
    stored = read_folder(folder)
    results = as_frame(stored)
    if results.empty:
        raise ValueError(
            f"{folder} holds no answer yet. The sweep's logs are in its `logs` folder."
        )
    board, lost = leaderboard(results), lost_answers(results)
    further = [leaderboard(*x) for x in further_comparisons(results)]
    boards = pd.concat([board, *further], ignore_index=True)
    texts = {
        "report.html": as_html(folder.name, stored, results, boards, lost, questions),
        "leaderboard.md": table.as_markdown(boards),
        "leaderboard.tex": table.as_latex(boards),
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    files["leaderboard.csv"] = spreadsheet.as_csv(board)
    files["lost.csv"] = spreadsheet.as_csv(lost)
    write_files(folder, files)
    return folder / "report.html"
