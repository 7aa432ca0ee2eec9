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
RELEASES = sorted(folder for folder in HERE.glob("[0-9]*") if folder.is_dir())

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text("utf-8"))


def each_recorded(file, section):
    """Run a test on each `release`, and each `name` and `record` in a section of its file."""
    return pytest.mark.parametrize(
        "release, name, record",
        [
            pytest.param(release, name, record, id=f"{release.name}-{name}")
            for release in RELEASES
            for name, record in recorded(release, file)[section].items()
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
