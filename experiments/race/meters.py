"""Time, peak memory and operations, on a CPU or a GPU."""

import importlib.util
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# By its path: importing kvcomp would take the pipeline's task name from kvpress.
_PATH = Path(__file__).parents[2] / "kvcomp" / "evaluation" / "sweep" / "peak_memory.py"
_spec: Any = importlib.util.spec_from_file_location("memory", _PATH)
_memory = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_memory)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Seconds, and the peak of memory above what was in use at the start."""
    result: dict[str, float] = {}
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    with _memory.peak_memory(device) as peak:
        start = now()
        yield result
        result["seconds"] = now() - start
    result["megabytes"] = peak.bytes / 1e6


class OperationCounter(TorchDispatchMode):
    """Counts the operations that compute or copy, and not those that give a view of their input."""

    count = 0
    allocated = 0  # the bytes of all the new tensors that they return

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, `linear` and its like arrive whole. Elsewhere their parts do.
        with self:
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            made, given = _storages(result), _storages((args, kwargs))
            is_view = made and made.keys() <= given.keys() and not func._schema.is_mutable
            self.count += not is_view
            self.allocated += sum(size for storage, size in made.items() if storage not in given)
        return result


def _storages(values: Any) -> dict[int, int]:
    """Each with its bytes."""
    found = (x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return {storage._cdata: storage.nbytes() for storage in found}
