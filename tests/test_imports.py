"""Who may use which names. `lint-imports` holds the order of the packages; these are the ways
around it that it cannot see.
"""

import ast
import json
from pathlib import Path

import pytest

import kvcomp
import presses

ROOT = Path(__file__).resolve().parents[1]
BASES = (kvcomp.Press, kvcomp.SizedPress, kvcomp.ScorerPress, kvcomp.Codec)
VIEWS = (kvcomp.LayerView, kvcomp.ContextView)


def source(path):
    if path.suffix == ".py":
        return path.read_text()
    cells = [x["source"] for x in json.loads(path.read_text())["cells"] if x["cell_type"] == "code"]
    magics = ("%", "!")
    return "\n".join("".join(x) for x in cells if not any(line.startswith(magics) for line in x))


def trees(folder):
    paths = [x for x in (ROOT / folder).rglob("*") if x.suffix in (".py", ".ipynb")]
    assert paths
    return {path.relative_to(ROOT): ast.parse(source(path)) for path in paths}


def imports(tree):
    """Each dotted name that it imports, or reads from `kvcomp` itself."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + x.name for x in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "kvcomp":
            yield f"kvcomp.{node.attr}"


def test_the_engine_stands_alone():
    """A public name could be of any layer, so it is imported from its own module."""
    above = ("hydra.", "omegaconf.", "datasets.", "pandas.", "matplotlib.", "kvcomp.evaluation.")
    above += tuple(f"kvcomp.{name}." for name in kvcomp.__all__)
    for path, tree in trees("kvcomp").items():
        for name in imports(tree):
            assert name.partition(".")[0] != "presses", path
            if "evaluation" not in path.parts and path.name != "__main__.py":
                assert not f"{name}.".startswith(above), (path, name)


def test_only_calling_a_press_reaches_the_adapter():
    """`lint-imports` allows this import to the whole module."""
    tree = ast.parse(source(ROOT / "kvcomp/press/base.py"))
    [call] = [x for x in ast.walk(tree) if getattr(x, "name", None) == "__call__"]
    upward = [name for name in imports(tree) if name.startswith("kvcomp.integrations")]
    assert len(upward) == 1 and upward == list(imports(call))


@pytest.mark.parametrize("folder", ["presses", "experiments", "notebooks"])
def test_only_public_names_are_imported(folder):
    public = {"kvcomp": [*kvcomp.__all__, "__file__"], "presses": presses.__all__}
    for path, tree in trees(folder).items():
        for name in imports(tree):
            package, _, rest = name.partition(".")
            if rest and package in public and package != folder:
                assert rest in public[package], (path, name)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_replace"  # a tuple's


def private_uses(tree):
    """Another object's private members, and those of kvcomp that it overrides or names."""
    inherited = {name for base in BASES for name in dir(base) if is_private(name)}
    of_views = {name for view in VIEWS for name in dir(view) if is_private(name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr in inherited or ast.unparse(node.value) not in ("self", "super()"):
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                yield from {getattr(x, "name", getattr(x, "id", "")) for x in targets} & inherited
        elif isinstance(node, ast.Constant) and node.value in inherited | of_views:
            yield node.value


def test_the_presses_use_no_private_member_of_kvcomp():
    found = {path: list(private_uses(tree)) for path, tree in trees("presses").items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "code, found",
    [
        ("layer._inputs.rule", ["_inputs"]),
        ("self._declares('in_bulk')", ["_declares"]),
        ("getattr(layer, '_is_even')", ["_is_even"]),
        ("class A(Press):\n def _check_inside(self): ...", ["_check_inside"]),
        ("class A(Press):\n _has_own_hook = True", ["_has_own_hook"]),
        ("class A(Press):\n _has_own_hook: bool = True", ["_has_own_hook"]),
        ("class A(Press):\n def _mine(self): return super()._mine(self._own, x.__class__)", []),
    ],
)
def test_a_private_member_is_found_however_it_is_used(code, found):
    assert list(private_uses(ast.parse(code))) == found
