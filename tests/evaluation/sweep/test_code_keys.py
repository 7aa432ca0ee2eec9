"""A row is keyed by the code that can change it, and by no other."""

import importlib
import shutil
import sys
import types
from pathlib import Path

import pytest

import kvcomp
from kvcomp.evaluation.sweep import code_keys, identity
from kvcomp.evaluation.sweep.plan import PressSpec
from presses import KnormPress

PRESS = """
import kvcomp
from . import helper

class Mine(kvcomp.ScorerPress):
    def score(self, layer):
        return helper.sign() * layer.positions
"""
HELPER = "def sign():\n    from lab.deep.constants import SIGN\n    return SIGN\n"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A user's package, in which a press calls a helper that imports a constant."""
    (tmp_path / "lab" / "deep").mkdir(parents=True)
    files = {"press": PRESS, "helper": HELPER, "deep/constants": "SIGN = 1", "unused": ""}
    for name, source in files.items():
        (tmp_path / "lab" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "lab"
    forget_lab()


def forget_lab():
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def test_a_new_process_notices_an_edit_to_whatever_a_press_imports(lab, monkeypatch):
    monkeypatch.setattr(kvcomp, "_IMPORTED_AT", float("inf"))

    def key_after(name, source):
        (lab / f"{name}.py").write_text(source)
        forget_lab()
        return code_keys.press_code([importlib.import_module("lab.press").Mine])

    first = key_after("unused", "x = 1")
    assert key_after("unused", "x = 2") == first
    assert key_after("helper", f'"""Now documented."""\n{HELPER}  # and commented') == first
    assert key_after("deep/constants", "SIGN = -1") != first


def test_the_key_follows_the_helper_that_runs(lab, caplog):
    module = importlib.import_module("lab.press")
    first = code_keys.press_code([module.Mine])
    (lab / "helper.py").write_text("def sign(): return -1")
    assert code_keys.press_code([module.Mine]) == first
    assert "the old code runs" in caplog.text
    importlib.reload(module.helper)
    assert code_keys.press_code([module.Mine]) != first


def test_a_notebooks_press_is_keyed_by_the_files_that_it_calls(lab, monkeypatch):
    monkeypatch.setattr(kvcomp, "_IMPORTED_AT", float("inf"))
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    exec(PRESS.replace("from . ", "from lab "), vars(notebook))
    first = code_keys.press_code([notebook.Mine])
    (lab / "deep" / "constants.py").write_text("SIGN = -1")
    assert code_keys.press_code([notebook.Mine]) != first


def test_of_kvcomp_only_the_code_behind_a_row_counts(tmp_path, monkeypatch):
    home = Path(kvcomp.__file__).parent
    copy = shutil.copytree(home, tmp_path / "kvcomp", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(kvcomp, "_IMPORTED_AT", float("inf"))
    key = code_keys.kvcomp_code.__wrapped__
    for name, counts in {
        "engine/decode": True,
        "attention/a_new_kernel": True,
        "evaluation/metrics/general": True,
        "evaluation/sweep/answers": True,
        "evaluation/plots/style": False,
        "evaluation/report/page": False,
    }.items():
        before = key(copy)
        with (copy / f"{name}.py").open("a") as file:
            file.write("EDITED = 1\n")
        assert (key(copy) != before) == counts, name
    unedited = key(copy)
    monkeypatch.setattr(kvcomp, "_IMPORTED_AT", 0.0)
    assert key(copy) != unedited, "files that are newer than the process may not be what runs"


def test_a_folder_says_why_cells_were_computed_again(command, monkeypatch):
    words, real = ("press=knorm", "limit=1"), identity.version
    command(*words)
    monkeypatch.setattr(identity, "version", lambda x: "99" if x == "kvcomp" else real(x))
    assert len(command(*words)) == 2

    monkeypatch.setattr(identity, "kvcomp_code", lambda: ["another engine"])
    results = command(*words)
    assert "2 cells are computed again" in command.stderr
    assert "stored: kvcomp's code." in command.stderr
    assert results["setting"].str.startswith("code=").sum() == 4

    command(*words, "seed=1")
    assert "computed again" not in command.stderr


def test_a_method_that_is_set_from_outside_counts(monkeypatch):
    keys = [code_keys.press_code([KnormPress])]
    for score in (lambda _, layer: layer.positions, lambda _, layer: -layer.positions):
        monkeypatch.setattr(KnormPress, "score", score)
        keys.append(code_keys.press_code([KnormPress]))
    assert keys[0] != keys[1] != keys[2] != keys[0]


def test_a_file_that_only_a_default_names_counts(lab):
    (lab / "heads.py").write_text(
        f"import kvcomp\ndef press(heads_file={str(lab / 'heads.json')!r}): return kvcomp.Press()"
    )
    press = PressSpec("heads", {"_target_": "lab.heads.press"}, {}, None, None, None)
    cells = []
    for content in ("0", "1", "0"):
        (lab / "heads.json").write_text(content)
        cells.append(identity.describe_cell({"model": {"name": ""}, "versions": {}}, "", press))
    assert cells[0] == cells[2] != cells[1]
