"""Attention on a CPU in one call a layer, for all rows, heads, segments and tails.

The kernel in `kernel.py` reads entries where they lie, in any built-in coding. It knows only
addresses, so this file makes sure of everything that lies behind them.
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
from torch.autograd.forward_ad import unpack_dual

from kvcomp.attention.cpu import records
from kvcomp.attention.cpu.records import CallTables, Shape, plan_for
from kvcomp.attention.inputs import AttentionInput
from kvcomp.cache.addresses import FLOAT_TYPES

BEST_UP_TO_QUERIES = 64  # in each row; with more, SDPA's kernel is about as fast or faster
_CALL = struct.Struct(f"{records.CALL.itemsize // 8 - 2}q2d")  # it ends with two floats


def handles(inputs: AttentionInput) -> bool:
    queries = inputs.queries
    suitable = (
        inputs.has_segments
        and not (inputs.layout.static or torch.compiler.is_compiling())  # no tracer sees the kernel
        and queries.is_cpu
        and queries.dtype in FLOAT_TYPES
        and queries.dtype == inputs.tail_keys.dtype == inputs.tail_values.dtype
        and not _needs_derivative(inputs)
    )
    plan = _plan(inputs) if suitable else None
    return plan is not None and inputs.layer in plan.layers and launcher() is not None


def attend(inputs: AttentionInput) -> Tensor:
    plan, launch, rule, layout = _plan(inputs), launcher(), inputs.rule, inputs.layout
    assert plan is not None and launch is not None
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


def _needs_derivative(inputs: AttentionInput) -> bool:
    """In forward mode or in backward mode."""
    tensors = (inputs.queries, inputs.tail_keys, inputs.tail_values, inputs.rule.sinks)
    backward = torch.is_grad_enabled()
    return any(
        (backward and x.requires_grad) or unpack_dual(x).tangent is not None
        for x in (inputs.tensors() if backward else tensors)
        if x is not None
    )


def _plan(inputs: AttentionInput) -> CallTables | None:
    _, _, tail_length, value_channels = inputs.tail_values.shape
    tail_size = max(records.TILE, 1 << (tail_length - 1).bit_length())
    channels = inputs.tail_keys.shape[3], value_channels
    sizes = (*inputs.queries.shape, *channels, tail_size, torch.get_num_threads())
    return plan_for(inputs.plan, Shape._make(sizes))


def _with_byte_strides(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """With its channels side by side, and the strides of its other axes."""
    *strides, last = tensor.stride()
    if last != 1 and tensor.shape[-1] > 1:
        return _with_byte_strides(tensor.contiguous())
    size = tensor.itemsize
    return tensor, [stride * size for stride in strides]


# ---- Compiling the CPU kernel, once for each machine, and running it on torch's threads.
#
# numba's own threads are never started. So there is no second pool to compete with torch's or to
# break after a fork, and `torch.set_num_threads` holds for the kernel as for any operation.

log = logging.getLogger(__name__)

Launch = Callable[[int, Any], None]  # takes the number of threads, and the call's record
_LOADING = threading.Lock()
_SIGNATURE = "void(int64, int64, int64)"
_SOURCES = ("kernel.py", "codings.py", "vectors.py", "records.py", "../../cache/addresses.py")


@cache
def launcher() -> Launch | None:
    """None, with a warning, if the kernel cannot be had here."""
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

    sources = [(Path(__file__).parent / name).read_bytes() for name in _SOURCES]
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
