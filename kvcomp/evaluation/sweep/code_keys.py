"""What stands in a result's key for the code that computed it: kvcomp's own, and a press's."""

import functools
import inspect
import logging
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvcomp
from kvcomp.evaluation.sweep.live_code import described
from kvcomp.evaluation.sweep.source_files import code_digest, imported_files

log = logging.getLogger(__name__)

_HOME = Path(kvcomp.__file__).parent
_COVERED = {"kvcomp", "torch", "transformers", *sys.stdlib_module_names} - {"__main__"}
# What cannot change a row. Benchmarks are keyed by the samples that they give. A file that is not
# listed counts, so that a new one cannot be forgotten.
_NO_EFFECT = (
    "__init__",
    "__main__",
    "conformance",
    "configs",
    "files",
    *(f"evaluation/{name}" for name in ("api", "benchmarks", "cli", "options", "plots")),
    *(f"evaluation/{name}" for name in ("predictions", "report", "results", "score", "view")),
    *(f"evaluation/{name}" for name in ("harness", "paper")),
    *(f"evaluation/sweep/{name}" for name in ("compose", "devices", "errors", "grid", "launch")),
    *(f"evaluation/sweep/{name}" for name in ("overrides", "passage", "reasons", "signals")),
    *(f"evaluation/sweep/{name}" for name in ("stale_samples", "unread_options", "validation")),
    *(f"evaluation/sweep/{name}" for name in ("registration", "sample_checks")),
)


@functools.cache  # a process runs the code that it has loaded, whatever happens to the files
def kvcomp_code(home: Path = _HOME) -> list[Any]:
    names = {file.relative_to(home).with_suffix("").as_posix(): file for file in home.rglob("*.py")}
    ignored = tuple(f"{name}/" for name in _NO_EFFECT)
    files = {name: file for name, file in names.items() if not f"{name}/".startswith(ignored)}
    key: list[Any] = [{name: code_digest(file) for name, file in files.items()}]
    if _any_written_since_import(files.values()):
        log.warning(
            "kvcomp's files have changed since it was imported, so no stored row is reused, and "
            "no other process will reuse these. Restart Python."
        )
        key.append(kvcomp._IMPORTED_AT)
    return key


def press_code(targets: Iterable[Any]) -> list[Any]:
    """Of these classes or functions, of their bases, and of the modules that those import."""
    owners = dict.fromkeys(x for target in targets for x in getattr(target, "__mro__", [target]))
    patches = [described(x, {x.__module__}) for owner in owners for x in _patches(owner)]
    return [_code_of(x) for x in owners if not _is_covered(x)] + patches


def _is_covered(item: Any) -> bool:
    return str(item.__module__).partition(".")[0] in _COVERED


def _patches(owner: Any) -> list[Any]:
    """Methods that were set on a class from elsewhere, as by `KnormPress.score = ...`."""
    methods = filter(inspect.isfunction, vars(owner).values()) if inspect.isclass(owner) else ()
    return [
        x for x in methods if x.__module__ not in (owner.__module__, None) and not _is_covered(x)
    ]


@dataclass(frozen=True)
class _Loaded:
    """An owner's modules as they were first seen. Reloading a module gives it a new spec."""

    specs: dict[str, Any]
    digests: list[str]
    key: list[Any]

    def still_runs(self) -> bool:
        return all(_spec(name) is spec for name, spec in self.specs.items())


_loaded: dict[Any, _Loaded] = {}


def _code_of(owner: Any) -> list[Any]:
    module = owner.__module__
    files = imported_files([module], package=module.partition(".")[0])
    if not files:
        used: set[str] = set()  # by a notebook's class, of all that the notebook imports
        live = described(owner, {module}, used)
        return [live, _key(owner, imported_files(used, package="presses"))]
    digests = list(map(code_digest, files.values()))
    if owner not in _loaded or not _loaded[owner].still_runs():
        specs = {name: _spec(name) for name in files if name in sys.modules}
        _loaded[owner] = _Loaded(specs, digests, _key(owner, files))
    elif _loaded[owner].digests != digests:
        log.warning(
            f"{module} or a module that it imports has changed, but the old code runs until you "
            "reload it or restart."
        )
    return _loaded[owner].key


def _key(owner: Any, files: dict[str, Path]) -> list[Any]:
    """A file newer than this process may not be what runs, so then the loaded code counts too."""
    key: list[Any] = [code_digest(file) for file in files.values()]
    if _any_written_since_import(files.values()):
        key.append(described(owner, {owner.__module__, *files}))
    return key


def _any_written_since_import(files: Iterable[Path]) -> bool:
    return any(kvcomp._IMPORTED_AT < file.stat().st_mtime <= time.time() for file in files)


def _spec(module: str) -> Any:
    return getattr(sys.modules.get(module), "__spec__", None)
