"""Ragged attention on a CPU: one call a layer, for all rows, heads, segments and tails.

The kernel in `kernel.py` reads entries where they lie, in any built-in coding. It knows only
addresses, so this file makes sure of everything that lies behind them. It is compiled once for
each machine, and runs on torch's threads. numba's own are never started, so there is no second pool
to compete with torch's or to break after a fork, and `torch.set_num_threads` holds for the kernel.
"""

import ctypes
import logging
import struct
import sys
import threading
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvcomp.attention.cpu import records
from kvcomp.attention.inputs import AttentionInput
from kvcomp.cache.addresses import FLOAT_TYPES

log = logging.getLogger(__name__)

_CALL = struct.Struct(f"{records.CALL.itemsize // 8 - 2}q2d")  # it ends with two floats
_SIGNATURE = "void(int64, int64, int64)"
_LOADING = threading.Lock()
# All whose code or constants go into the compiled kernel, from the package's root.
_SOURCES = (
    "attention/cpu/kernel.py",
    "attention/cpu/codings.py",
    "attention/cpu/vectors.py",
    "attention/cpu/records.py",
    "attention/plan.py",
    "cache/addresses.py",
)


def handles(inputs: AttentionInput) -> bool:
    queries = inputs.queries
    suitable = (
        inputs.has_segments
        and not (inputs.layout.static or torch.compiler.is_compiling())  # no tracer sees the kernel
        and queries.is_cpu
        and queries.dtype in FLOAT_TYPES
        and queries.dtype == inputs.tail_keys.dtype == inputs.tail_values.dtype
        and not inputs.needs_derivative
    )
    plan = _plan_record(inputs) if suitable else None
    return plan is not None and inputs.layer in plan.layers and launcher() is not None


def attend(inputs: AttentionInput) -> Tensor:
    plan, launch, rule, layout = _plan_record(inputs), launcher(), inputs.rule, inputs.layout
    assert plan is not None and launch is not None
    if inputs.layer not in plan.layers:  # `handles` was asked about an earlier layer
        raise ValueError(
            f"The stored entries of layer {inputs.layer} differ from its new ones in their heads, "
            "their sizes or their device."
        )
    # These names hold on to the memory for as long as the kernel has its addresses.
    queries, query_strides = _with_byte_strides(inputs.queries)
    keys, key_strides = _with_byte_strides(inputs.tail_keys)
    values, value_strides = _with_byte_strides(inputs.tail_values)
    asking, held = layout.query_positions.contiguous(), layout.tail_positions.contiguous()
    sinks = None if rule.sinks is None else rule.sinks.float().contiguous()
    (rows, heads, group, tokens, channels), (_, length) = queries.shape, held.shape
    assert keys.shape[:3] == values.shape[:3] == (rows, heads, length)
    assert channels in (keys.shape[3], keys.shape[3] + values.shape[3])
    assert asking.nbytes == 8 * rows * tokens and held.nbytes == 8 * rows * length
    output = queries.new_empty((rows, tokens, heads, group, values.shape[3]), dtype=torch.float32)
    workspace = output.new_empty(plan.workspace_size)

    call = (ctypes.c_int64 * (_CALL.size // 8 + 1 + heads))()  # then the kernel's counters
    _CALL.pack_into(
        call, 0,
        plan.address, plan.layers[inputs.layer], workspace.data_ptr(), output.data_ptr(),
        FLOAT_TYPES.index(queries.dtype), rule.window if inputs.windowed else 0, rule.chunked,
        0 if sinks is None else sinks.data_ptr(), length, held.data_ptr(), asking.data_ptr(),
        queries.data_ptr(), *query_strides,
        keys.data_ptr(), *key_strides,
        values.data_ptr(), *value_strides,
        rule.scale, rule.softcap or 0,
    )  # fmt: skip
    launch(plan.threads, call)
    return (output if queries.dtype == output.dtype else output.to(queries.dtype)).movedim(1, 3)


def _plan_record(inputs: AttentionInput) -> records.PlanRecord | None:
    tail_size = max(records.TILE, 1 << (inputs.tail_values.shape[2] - 1).bit_length())
    return inputs.plan.prepared(records.prepare, inputs.shape, tail_size, torch.get_num_threads())


def _with_byte_strides(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """With its channels side by side, and the strides of its other axes."""
    *strides, last = tensor.stride()
    if last != 1 and tensor.shape[-1] > 1:
        return _with_byte_strides(tensor.contiguous())
    size = tensor.itemsize
    return tensor, [stride * size for stride in strides]


@cache
def launcher() -> Callable[[int, Any], None] | None:
    """It takes the number of threads and a `CALL`. None, with a warning, if it cannot be had."""
    try:
        with _LOADING:
            parallel_for, kernel = _parallel_for(), _compiled()
    except Exception as error:  # such as a numba that does not go with the installed NumPy
        log.warning(f"kvcomp's CPU kernel cannot run here, so decoding is slower: {error!r}")
        return None

    def launch(threads: int, call: Any) -> None:
        if parallel_for(0, threads, 1, kernel.address, call):  # ctypes releases the GIL
            raise RuntimeError("torch could not run kvcomp's CPU kernel on its threads.")

    return launch


def _parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    function = library.torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
    function.restype = ctypes.c_int32
    return function


@cache
def _compiled() -> Any:
    import numba
    from numba.core import event

    from kvcomp.attention.cpu import kernel

    class Announcer(event.Listener):
        """numba compiles nothing if it finds the kernel in its cache."""

        def on_start(self, _: Any) -> None:
            _announce()

        def on_end(self, _: Any) -> None:
            pass

    sources = [(Path(__file__).parents[2] / name).read_bytes() for name in _SOURCES]
    entry_point = kernel.entry_point(zlib.crc32(b"".join(sources)))
    with event.install_listener("numba:compile", Announcer()):
        try:
            return numba.cfunc(_SIGNATURE, cache=True)(entry_point)
        except (OSError, RuntimeError) as error:  # no folder can be written, or the disk is full
            log.warning(
                "kvcomp's CPU kernel cannot be saved, so every process compiles it. "
                f"Set NUMBA_CACHE_DIR to a folder that you may write to. ({error})"
            )
            return numba.cfunc(_SIGNATURE)(entry_point)


@cache
def _announce() -> None:
    log.warning("Compiling kvcomp's CPU kernel. This takes some seconds, once for each machine.")
