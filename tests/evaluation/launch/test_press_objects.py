"""Presses that are given to `run_sweep` as objects."""

import importlib
import logging
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvcomp
from kvcomp.evaluation.launch.plan import plan
from kvcomp.evaluation.launch.press_objects import config_of
from presses import AdaKVPress, DecodingPress, DMSPress, KnormPress, RKVPress

CELL = """
from dataclasses import dataclass
import kvcomp

def channel(layer):
    return layer.keys[..., CHANNEL] * GATE.weight.item()

@dataclass
class MyPress(kvcomp.ScorerPress):
    label: str = "plain"
    def score(self, layer):
        return channel(layer)
"""


@pytest.fixture
def notebook(monkeypatch):
    """A module with no file, whose cells can be run again."""
    module = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", module)
    module.run = lambda source: exec(source, vars(module))
    module.run(CELL + "import torch; CHANNEL, GATE = 0, torch.nn.Linear(1, 1)")
    return module


@pytest.fixture
def sweep(command):
    def sweep(*words, **presses):
        words = [word for word in command.arguments(*words) if not word.startswith("out=")]
        return kvcomp.run_sweep(*words, out=command.folder / "a, b's", presses=presses)

    return sweep


def test_a_notebooks_presses_answer_as_in_the_pipeline(sweep, command, notebook, pipe):
    handlers = logging.getLogger().handlers[:]
    presses = {"ada": AdaKVPress(notebook.MyPress()), "fixed": notebook.MyPress(0.9)}
    results = sweep("press=ada,fixed", "ratio=0.25,0.75", "limit=1", **presses)
    cells = list(zip(results["press"], results["ratio"], strict=True))
    assert cells == [("none", 0), ("ada", 0.25), ("ada", 0.75), ("fixed", 0.9)]
    sample = command.samples[0]
    for (name, ratio), found in zip(cells[1:], results["prediction"][1:], strict=True):
        options = {"question": sample["question"], "max_new_tokens": 5}
        press = presses[name].resized(ratio)
        assert found == pipe(sample["context"], press=press, **options)["answer"]
    assert logging.getLogger().handlers == handlers
    with pytest.raises(Exception, match="There is no press 'ada'"):
        sweep("press=ada")


@pytest.mark.parametrize("name", ["", "kvcomp", "kvcomp.engine.scheduler"])
def test_a_notebooks_logging_is_as_it_was(sweep, caplog, monkeypatch, name):
    log, handler = logging.getLogger(name), logging.NullHandler()
    caplog.set_level(logging.ERROR, name)
    monkeypatch.setattr(log, "handlers", [handler])
    sweep("press=none", "limit=1")
    assert (log.level, log.handlers) == (logging.ERROR, [handler])


def test_an_edit_in_the_notebook_is_never_answered_from_old_rows(sweep, notebook):
    cells = []
    edits = ["CHANNEL = 1", "GATE.weight.data += 1", CELL.replace("return ch", "return -ch")]
    for source in ("", CELL + "keys = 1", *edits):
        notebook.run(source)
        cells.append(sweep("press=mine", "limit=1", mine=notebook.MyPress())["cell_id"].nunique())
    assert cells == [2, 2, 3, 4, 5]


def test_a_press_that_takes_no_size_is_not_named_for_one(sweep):
    results = sweep("press=dms", "ratio=0.25,0.75", "limit=1", dms=DMSPress(KnormPress(), -5.0))
    assert results["ratio"].isna().tolist() == [False, True]


def test_rows_of_old_code_are_not_stored_under_its_edited_file(sweep, command, monkeypatch):
    file, source = command.folder / "edited.py", CELL + "import torch; GATE = torch.nn.Linear(1, 1)"
    source += "; torch.nn.init.ones_(GATE.weight); torch.nn.init.ones_(GATE.bias); CHANNEL = "
    monkeypatch.syspath_prepend(command.folder)
    file.write_text(source + "0")
    module = importlib.import_module("edited")
    file.write_text(source + "10")
    sweep("press=mine", "limit=1", mine=module.MyPress())
    results = sweep("press=mine", "limit=1", mine=importlib.reload(module).MyPress())
    assert results["cell_id"].nunique() == 3
    del sys.modules["edited"]


def test_presses_that_cannot_be_built_anew_are_refused(sweep, notebook):
    class Local(kvcomp.Press):
        pass

    notebook.run("class Twice(MyPress):\n  def __post_init__(self): self.label *= 2")
    twice = notebook.Twice()
    stale, changed = notebook.MyPress(), KnormPress()
    notebook.run(CELL)
    changed.later = 1
    for presses, message in [
        ({"keydiff": KnormPress()}, "already"),
        ({"a,b": KnormPress()}, "letters"),
        ({"mine": KnormPress}, "Build one"),
        ({"mine": Local()}, "top level"),
        ({"mine": stale}, "defined again"),
        ({"mine": notebook.MyPress(label="${seed}")}, "interpolation"),
        ({"mine": twice}, "attribute 'label'"),
        ({"mine": changed}, "attribute 'later'"),
        ({"mine": notebook.MyPress(label=torch.ones(1))}, "mine.label is a Tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sweep("press=mine", **presses)


def test_a_budget_reaches_objects_with_a_default_size(sweep):
    presses = {"plain": DecodingPress(KnormPress()), "chosen": RKVPress(20)}
    rows = sweep("press=plain,chosen", "budget=16", "limit=1", **presses)
    assert rows.set_index("press")["budget"].dropna().to_dict() == {"plain": 16, "chosen": 20}


def test_an_option_that_equals_a_size_does_not_follow_the_sweep():
    config = config_of(AdaKVPress(KnormPress(), alpha_safeguard=0.5), "mine")
    assert config["alpha_safeguard"] == 0.5
    inner = config["press"]
    assert (inner["compression_ratio"], inner["budget"]) == ("${ratio}", "${budget}")


def test_a_share_that_is_kept_is_not_taken_for_the_share_that_is_removed(notebook):
    notebook.run(
        "@dataclass\n"
        "class Keeping(kvcomp.Press):\n"
        "    kept: float = 1.0\n"
        "    def resized(self, compression_ratio=0.0, budget=None):\n"
        "        return Keeping(1 - compression_ratio)"
    )
    assert config_of(notebook.Keeping(), "mine")["kept"] == 1.0


def test_threads_that_plan_at_once_each_get_their_own_press(command):
    def planned(press):
        [job] = plan(["press=mine"], press_configs={"mine": config_of(press, "mine")}).jobs
        return job.presses[1].config["_target_"].rpartition(".")[2]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(planned, [KnormPress(), RKVPress()])) == ["KnormPress", "RKVPress"]
