import ast
import json
from pathlib import Path

import pytest

import kvcomp
import presses

ROOT = Path(__file__).resolve().parents[1]


def source(path):
    if path.suffix == ".py":
        return path.read_text()
    cells = [x["source"] for x in json.loads(path.read_text())["cells"] if x["cell_type"] == "code"]
    magics = ("%", "!")
    return "\n".join("".join(x) for x in cells if not any(line.startswith(magics) for line in x))


def imports(folder):
    """Each file, with each dotted name that it imports."""
    paths = [x for x in (ROOT / folder).rglob("*") if x.suffix in (".py", ".ipynb")]
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(source(path))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(ROOT), prefix + x.name) for x in node.names)


def test_the_engine_stands_alone():
    above = ("hydra.", "omegaconf.", "datasets.", "pandas.", "matplotlib.", "kvcomp.evaluation.")
    command = Path("kvcomp/__main__.py")
    for path, name in imports("kvcomp"):
        assert name.partition(".")[0] != "presses", path
        if "evaluation" not in path.parts and path != command:
            assert not f"{name}.".startswith(above), (path, name)


@pytest.mark.parametrize("folder", ["presses", "experiments", "notebooks"])
def test_only_public_names_are_imported(folder):
    public = {"kvcomp": kvcomp.__all__, "presses": presses.__all__}
    for path, name in imports(folder):
        package, _, rest = name.partition(".")
        if rest and package in public and package != folder:
            assert rest in public[package], (path, name)
