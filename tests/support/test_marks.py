"""A test that allows no warning does not answer for what earlier tests have left behind."""

import gc
import re
import warnings
from pathlib import Path

import pytest

from tests.support.marks import no_warnings


@no_warnings
def test_only_the_garbage_of_others_may_warn():
    cycle = [Path(__file__).open()]  # noqa: SIM115
    cycle.append(cycle)
    del cycle
    gc.collect(1)
    with pytest.raises(RuntimeWarning):
        warnings.warn("Any other warning is an error.", RuntimeWarning, stacklevel=1)


def test_no_test_turns_every_warning_into_an_error():
    files = Path(__file__).parents[1].rglob("*.py")
    bare = re.compile(r'mark\.filterwarnings\("error"\)')
    assert [x.name for x in files if bare.search(x.read_text())] == []
