"""The source files that a module runs, and what they say once comments and layout are gone."""

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_INSTALLED = {"site-packages", "dist-packages"}
_KEYED_ELSEWHERE = {"kvcomp", "torch", "transformers", "__main__", *sys.stdlib_module_names}


def code_digest(file: Path) -> str:
    return _digest(file.read_bytes())


def imported_files(modules: Iterable[str], package: str) -> dict[str, Path]:
    """These modules, and all that they import, by name. Nothing is imported to find them.

    Installed libraries are left out, but for `package`.
    """
    found: dict[str, Path] = {}
    waiting = set(modules)
    while waiting:
        name = waiting.pop()
        file = None if name in found else _file_of(name)
        if file and (name.partition(".")[0] == package or not _INSTALLED & set(file.parts)):
            found[name] = file
            parts = name.split(".") + ["__init__"] * (file.name == "__init__.py")
            for level, imported in _imports(file.read_bytes()):
                parents = parts[:-level] if level else []
                waiting.add(".".join(filter(None, [*parents, imported])))
    return dict(sorted(found.items()))


def _file_of(name: str) -> Path | None:
    top, *below = name.split(".")
    if not top or top in _KEYED_ELSEWHERE:
        return None
    module = sys.modules.get(top)
    spec = importlib.util.find_spec(top) if module is None else getattr(module, "__spec__", None)
    if spec is None:
        return None
    places = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
    files = [file for place in places for file in (place / "__init__.py", Path(f"{place}.py"))]
    if not below:
        files = [Path(spec.origin or "")]
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)


@functools.cache
def _digest(source: bytes) -> str:
    return hashlib.sha256(repr(_meaning(_parsed(source))).encode()).hexdigest()


def _parsed(source: bytes) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # halfway through an edit; whoever imports it will hear
        return ast.Constant(source)


def _meaning(node: Any) -> Any:
    """Without docstrings. Empty fields are left out too, as new Pythons add some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _meaning(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, *(field for field in fields if field[1])]
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@functools.cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each with its leading dots, also inside functions. An imported name may be a module."""
    found = []
    for node in ast.walk(_parsed(source)):
        if isinstance(node, ast.Import):
            found += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            found.append((node.level, node.module or ""))
            found += [(node.level, prefix + alias.name) for alias in node.names]
    return found
