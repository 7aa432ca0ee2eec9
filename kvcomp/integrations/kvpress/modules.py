"""Making `import kvpress` give the stand-in."""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# What each of kvpress's modules offers, and the module of this package that defines it.
_CONTENTS: dict[str, dict[str, str]] = {
    "kvpress": {"BasePress": "base", "ScorerPress": "base"},
    "kvpress.presses": {},
    "kvpress.presses.base_press": {"BasePress": "base"},
    "kvpress.presses.scorer_press": {"ScorerPress": "base"},
    "kvpress.utils": {"get_prerope_query_states": "call", "get_prerope_key_states": "call"},
}


def stand_in_for_kvpress() -> None:
    """From now on, `import kvpress` in this process gives kvcomp's stand-in.

    Call it before importing a file of presses that were written for kvpress. Subclasses of
    `kvpress.ScorerPress` and `kvpress.BasePress` are then presses like any other. The stand-in has
    those two classes, and `get_prerope_query_states` and `get_prerope_key_states` in
    `kvpress.utils`. Calling this again changes nothing.

    Raises:
        RuntimeError: If the real kvpress has been imported already.
    """
    imported = sys.modules.get("kvpress")
    if imported is not None and getattr(imported, "__loader__", None) is not _IMPORTER:
        raise RuntimeError(
            f"The real kvpress is imported already, from {getattr(imported, '__file__', None)}, "
            "and it has patched transformers. Restart Python, and call "
            "kvcomp.stand_in_for_kvpress() before anything imports kvpress."
        )
    if not is_standing_in():
        sys.meta_path.insert(0, _IMPORTER)


def is_standing_in() -> bool:
    return _IMPORTER in sys.meta_path


class _Importer(MetaPathFinder, Loader):
    """Every module is a package, so that a name which it lacks is looked for here too.

    Python would otherwise replace the explanation with its own "cannot import name".
    """

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname in _CONTENTS:
            return ModuleSpec(fullname, self, is_package=True)
        if fullname.startswith("kvpress."):
            raise ImportError(_lacking(fullname), name=fullname)
        return None

    def exec_module(self, module: ModuleType) -> None:
        contents = _CONTENTS[module.__name__]
        for name, home in contents.items():
            setattr(module, name, getattr(import_module(f"{__package__}.{home}"), name))
        vars(module).update(__all__=list(contents), __getattr__=partial(_attribute, module))


def _attribute(module: ModuleType, name: str) -> ModuleType:
    if (fullname := f"{module.__name__}.{name}") in _CONTENTS:
        return import_module(fullname)
    raise AttributeError(_lacking(fullname))


def _lacking(fullname: str) -> str:
    name = fullname.rpartition(".")[2]
    if name.endswith("Pipeline") or name == "pipeline":
        advice = "The pipeline is kvcomp.KVPressPipeline, and `import kvcomp` registers its task."
    elif name.endswith(("Press", "_press")):
        advice = (
            "kvcomp has its own of kvpress's presses, under the same names: "
            f"`from presses import {name if name.endswith('Press') else '...'}`. "
            "A subclass of one has to be ported."
        )
    else:
        names = dict.fromkeys(x for contents in _CONTENTS.values() for x in contents)
        advice = f"It has {', '.join(names)}."
    return f"kvcomp's stand-in for kvpress has no {fullname}. {advice} See docs/from-kvpress.md."


_IMPORTER = _Importer()
