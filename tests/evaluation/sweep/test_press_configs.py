"""Every shipped press config composes and builds."""

from pathlib import Path

import kvcomp
from kvcomp.evaluation.launch import run as launch
from kvcomp.evaluation.sweep.build import build_press
from kvcomp.evaluation.sweep.spec import Outcome

CONFIGS = Path(__file__).parents[3] / "configs" / "press"


def test_every_press_config_builds(command, monkeypatch):
    """Weights are read at a press's first use, so those that need them build too."""
    names = {x.stem for x in CONFIGS.glob("*.yaml") if "???" not in x.read_text()} - {"none"}
    planned = []
    monkeypatch.setattr(
        launch, "_launch", lambda _, jobs, logs: planned.extend(jobs) or [Outcome()]
    )
    assert command.run(f"press={','.join(sorted(names))}", "ratio=0.25") == 0, command.stderr
    specs = planned[0].presses[1:]
    assert {spec.name for spec in specs} == names
    for spec in specs:
        assert isinstance(build_press(spec), kvcomp.Press), spec.name
        assert spec.ratio in (0.25, None), spec.name
