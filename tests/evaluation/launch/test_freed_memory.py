"""The command has glibc keep what it frees, unless the user has settings of their own."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# Prints the page faults of a "layer" that needs 80 MB, after two others have run.
LAYERS = """
import resource
from kvcomp.evaluation.cli import main

assert main(["not an argument"]) == 2
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"x" * 20_000_000 for _ in range(4)]
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def faults(**settings):
    others = {name: x for name, x in os.environ.items() if not name.startswith("MALLOC_")}
    return int(subprocess.check_output([sys.executable, "-c", LAYERS], env=others | settings))


@pytest.mark.slow
def test_a_layer_reuses_the_pages_of_the_last():
    assert 10 * faults() < faults(MALLOC_TRIM_THRESHOLD_="0")
