"""Running Triton kernels without a GPU: in the interpreter, and through the compiler.

Triton chooses between the two when it is imported, so `make triton` runs pytest once for each.
"""

import importlib.util
import os
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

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
    constants: dict  # of the launch
    binary: object  # as Triton compiled it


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


def softmax_loops(usage):
    """The machine instructions of each loop that has a matrix product and an exponential.

    A loop reaches from the target of a backward branch to that branch. One that surrounds another
    such loop is left out.
    """
    listing = _cuobjdump(usage.binary, "--dump-sass")
    code = {int(at, 16): x for at, x in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", listing)}
    branches = {at: re.search(r"\bBRA\b.*0x([0-9a-f]+)", x) for at, x in code.items()}
    spans = [(int(x[1], 16), at) for at, x in branches.items() if x and int(x[1], 16) < at]
    loops, inner_end = [], -1
    for first, last in spans:  # inner loops end first
        body = [x for at, x in code.items() if first <= at <= last]
        if (
            first > inner_end
            and any("MMA" in x for x in body)
            and any("MUFU.EX2" in x for x in body)
        ):
            assert sum(first <= at <= last for _, at in spans) == 1, "an inner loop would be missed"
            loops.append(body)
            inner_end = last
    return loops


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

    report = _cuobjdump(binary, "-res-usage")
    used = {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", report)}
    return Usage(
        kernel.__name__,
        used["REG"],
        used["STACK"] + used["LOCAL"],
        binary.metadata.shared,
        "mma." in binary.asm["ptx"],
        len(re.findall(r"ld\.global\.b(8|16) ", binary.asm["ptx"])),
        constants,
        binary,
    )


def _cuobjdump(binary, option):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


# Triton's interpreter has no inline assembly. This runs the kernels' own text, by the PTX manual.


def run_ptx(text, *inputs):
    """`$0`, from `$1` and on. Each is an array of 32-bit registers."""
    registers = {f"${i}": x for i, x in enumerate(inputs, 1)}
    for statement in re.sub(r"//.*|[{}]", "", text).split(";"):
        if statement.strip() and not statement.strip().startswith(".reg"):
            name, output, *operands = statement.replace(",", " ").split()
            values = (np.uint32(int(x, 0)) if x[0].isdigit() else registers[x] for x in operands)
            registers[output] = _INSTRUCTIONS[name](*values)
    return registers["$0"]


def _lop3(a, b, c, table):
    result = np.uint32(0)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (
                c if row & 1 else ~c
            )
    return result


def _prmt(a, b, digits):
    result = np.uint32(0)
    for place in range(4):
        digit = digits >> 4 * place & 15
        byte = np.where(digit & 4, b, a) >> 8 * (digit & 3) & 255
        result = result | np.where(digit & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _fma(dtype):
    def run(*registers):
        a, b, c = (torch.tensor(np.atleast_1d(x).view(np.int16)).view(dtype) for x in registers)
        a, b, c = (x.double().view(-1, 2) for x in (a, b, c))
        return (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint32)[:, 0]

    return run


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "mul.lo.u32": np.multiply,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.f16x2": _fma(torch.float16),
    "fma.rn.bf16x2": _fma(torch.bfloat16),
}


def _interpret_inline_asm(builder, text, constraints, arguments, types, is_pure, pack):
    from triton.runtime.interpreter import TensorHandle

    assert pack == 2 and constraints == "=r" + ",r" * len(arguments)
    first = arguments[0]
    result = run_ptx(text, *(x.data.flatten().view(np.uint32) for x in arguments))
    handle = TensorHandle(result.view(np.uint16).reshape(first.data.shape), first.dtype)
    return SimpleNamespace(get_result=lambda _: handle)


if _INSTALLED and _INTERPRETING:
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_inline_asm = _interpret_inline_asm
