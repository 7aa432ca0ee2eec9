"""Running Triton kernels without a GPU: in the interpreter, and through the compiler.

Triton chooses between the two when it is imported, so `make triton` runs pytest once for each.
"""

import importlib.util
import os
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import pytest

from kvcomp.attention.gpu import triton_launch

_INSTALLED = importlib.util.find_spec("triton") is not None
_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
_REASON = "needs Triton's {}; run `make triton`"

# Marks for tests: `pytestmark = INTERPRETED`, or `pytest.param(..., marks=INTERPRETED)`.
INTERPRETED = [
    pytest.mark.triton,
    pytest.mark.skipif(not (_INSTALLED and _INTERPRETING), reason=_REASON.format("interpreter")),
]
COMPILED = [
    pytest.mark.triton,
    pytest.mark.skipif(not _INSTALLED or _INTERPRETING, reason=_REASON.format("compiler")),
]
DEVICES = [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]

ARCHITECTURES = (80, 90)  # A100 and H100
SHARED_BYTES = 99 * 1024  # the least that a program may have from Ampere on: sm_86 and sm_89


class Usage(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    uses_tensor_cores: bool
    narrow_loads: int  # instructions that load only one or two bytes from global memory


def compiled(run, architecture):
    """What each launch would use that `run()` makes on CPU tensors. Nothing is launched."""
    usages = []

    def launch(kernel, grid, *arguments, **constants):
        usages.append(_compile(triton_launch.load(kernel), arguments, constants, architecture))

    with mock.patch.multiple(triton_launch, launch=launch, is_hopper=lambda _: architecture == 90):
        run()
    assert usages, "nothing was launched"
    return usages


def assert_fits(usages):
    for usage in usages:
        assert usage.spilled_bytes == 0 and usage.shared_bytes <= SHARED_BYTES, usage


def _compile(kernel, arguments, constants, architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    # As a launch does it, so that the kernel is specialised for the same alignments.
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, constants, *bind(*arguments, **constants))
    binary = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", report)}
    return Usage(
        kernel.__name__,
        used["REG"],
        used["STACK"] + used["LOCAL"],
        binary.metadata.shared,
        "mma." in binary.asm["ptx"],
        len(re.findall(r"ld\.global\.b(8|16) ", binary.asm["ptx"])),
    )
