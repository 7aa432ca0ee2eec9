"""Compiling the CPU kernel, once for each machine, and running it on torch's threads.

numba's own threads are never started. So there is no second pool to compete with torch's or to
break after a fork, and `torch.set_num_threads` holds for the kernel as for any operation.
"""

import ctypes
import logging
import sys
import threading
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

log = logging.getLogger(__name__)

Launch = Callable[[int, Any], None]  # takes the number of threads, and the call's record
_LOADING = threading.Lock()
_SIGNATURE = "void(int64, int64, int64)"
_SOURCES = (
    "kernel.py",
    "decode.py",
    "arithmetic.py",
    "vectors.py",
    "records.py",
    "../addresses.py",
)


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
