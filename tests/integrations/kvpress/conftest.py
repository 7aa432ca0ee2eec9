import sys

import pytest

import kvcomp
from tests.evaluation.conftest import command as command
from tests.evaluation.conftest import drawing_command as drawing_command


@pytest.fixture
def no_kvpress(monkeypatch):
    """A process that has not opted in, and has not after the test either."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [x for x in sys.modules if x.partition(".")[0] in ("kvpress", "old_presses")]:
        del sys.modules[name]


@pytest.fixture
def stand_in(no_kvpress):
    kvcomp.stand_in_for_kvpress()
