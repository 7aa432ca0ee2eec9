"""The `kvcomp-report` command."""

import argparse
import sys
from collections.abc import Sequence


def report_command(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kvcomp-report",
        description="Write report.html, lost.csv and leaderboard.csv, .md and .tex into a folder.",
    )
    parser.add_argument("folder", help="what a sweep had as `out`")
    parser.add_argument(
        "--questions",
        type=int,
        default=100,
        help="the lost questions to show for each setting (default: 100); lost.csv has them all",
    )
    args = parser.parse_args(argv)

    from kvcomp.evaluation.report.write import write_report  # slow, and --help has no need of it

    try:
        print(write_report(args.folder, questions=args.questions))
    except (OSError, ValueError) as error:
        print(f"kvcomp-report: {error}", file=sys.stderr)
        return 1
    return 0
