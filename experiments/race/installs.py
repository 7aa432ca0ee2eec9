"""A copy of kvcomp that runs from one folder: `python -m experiments.race.installs FOLDER`.

It is laid out as pip would do it, but needs no build tools and no network.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PLACES = {  # from a checkout's folders to an installation's
    "kvcomp": "kvcomp",
    "configs": "kvcomp/configs",
    "presses": "presses",
}
_PLUGINS = "hydra_plugins"  # which the revision that `--against` names may have


class SourceError(Exception):
    """There is no kvcomp to install."""


def install(checkout: Path, target: Path) -> None:
    if missing := [x for x in (*_PLACES, "pyproject.toml") if not (checkout / x).exists()]:
        raise SourceError(f"{checkout} is no checkout of kvcomp: it lacks {', '.join(missing)}")
    for source, place in _PLACES.items():
        shutil.copytree(checkout / source, target / place, dirs_exist_ok=True)
    if (checkout / _PLUGINS).is_dir():
        shutil.copytree(checkout / _PLUGINS, target / _PLUGINS, dirs_exist_ok=True)
    _write_metadata((checkout / "pyproject.toml").read_text(), target)


def install_earlier(revision_or_folder: str, target: Path) -> None:
    if (folder := Path(revision_or_folder).expanduser()).is_dir():
        install(folder, target)
        return
    command = ["git", "archive", "--end-of-options", revision_or_folder]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        raise SourceError(
            f"{revision_or_folder} is neither a folder nor a revision that git can export"
        ) from error
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        install(Path(checkout), target)


def _write_metadata(pyproject: str, target: Path) -> None:
    """The version, which a sweep records, and the commands. Python 3.10 has no TOML reader."""
    [version] = re.findall(r'^version = "(.+)"$', pyproject, re.MULTILINE)
    [scripts] = re.findall(r"^\[project\.scripts\]\n((?:.+\n)+)", pyproject, re.MULTILINE)
    info = target / f"kvcomp-{version}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvcomp\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[console_scripts]\n" + scripts.replace('"', ""))


def check_imported_from(target: Path) -> None:
    """An editable installation, or a checkout on the path, must not have supplied any module."""
    packages = ("kvcomp.", "presses.")
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(packages) and (file := getattr(module, "__file__", None)):
            inside = Path(file).resolve().is_relative_to(target.resolve())
            assert inside, f"{name} was imported from {file}, and not from {target}."


if __name__ == "__main__":
    install(ROOT, Path(sys.argv[1]))
