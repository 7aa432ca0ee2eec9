"""Marks that tests share. Those that choose cases leave the others to `make slow`."""

import pytest

# The garbage collector may close an earlier test's file during this one, which is not its fault.
no_warnings = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


def slow_unless(is_quick, cases):
    """For `parametrize` with one name. A case that `is_quick` is left as it is."""
    return [x if is_quick(x) else pytest.param(x, marks=pytest.mark.slow) for x in cases]


def slow_after(count, cases):
    """For `parametrize`, where a tuple holds the values of several names."""
    cases, slow = list(cases), pytest.mark.slow
    rows = (x if isinstance(x, tuple) else (x,) for x in cases[count:])
    return [*cases[:count], *(pytest.param(*row, marks=slow) for row in rows)]
