"""The recorded releases, and the project as its users reach it.

Nothing in this folder imports an internal module, so a redesign leaves these tests as they are.
"""

import contextlib
import io
import json
import logging
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it there

HERE = Path(__file__).resolve().parent
PROJECT = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
RELEASES = sorted(HERE.glob("[0-9]*"), key=lambda folder: list(map(int, folder.name.split("."))))
PROMISED = json.loads((HERE / "interface.json").read_text("utf-8"))  # by the latest release


def _marks(release):
    """`make test` opens the files of the first and the latest release, and `make slow` the rest."""
    return [] if release in (RELEASES[0], RELEASES[-1]) else [pytest.mark.slow]


each_release = pytest.mark.parametrize(
    "release", [pytest.param(x, id=x.name, marks=_marks(x)) for x in RELEASES]
)


def recorded(release):
    """What the release itself observed of the files that it stored."""
    return json.loads((release / "stored.json").read_text("utf-8"))


def each_promised(section):
    """Run a test on each `name` and `record` in a section of the released interface."""
    return pytest.mark.parametrize("name, record", PROMISED[section].items(), ids=PROMISED[section])


def each_stored(section):
    """Run a test on each `release`, and each `name` and `record` of a kind of file it stored."""
    return pytest.mark.parametrize(
        "release, name, record",
        [
            pytest.param(release, name, record, id=f"{release.name}-{name}", marks=_marks(release))
            for release in RELEASES
            for name, record in recorded(release)[section].items()
        ],
    )


def run_command(name, *arguments):
    """What a console command prints. It must succeed, and it leaves this process as it was."""
    main, printed = pkgutil.resolve_name(PROJECT["scripts"][name]), io.StringIO()
    root = logging.getLogger()
    with (
        mock.patch.multiple(sys, argv=[name, *map(str, arguments)], path=list(sys.path)),
        mock.patch.multiple(root, handlers=[], level=root.level),
        contextlib.redirect_stdout(printed),
    ):
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        finally:
            for handler in root.handlers:
                handler.close()
    assert not code, f"{name} exited with {code}."
    return printed.getvalue()
