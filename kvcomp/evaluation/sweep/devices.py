"""Choosing a device and a dtype, with one GPU for each worker on a machine."""

import functools
import getpass
import itertools
import tempfile
from pathlib import Path

import psutil
import torch
from filelock import BaseFileLock, FileLock, Timeout

from kvcomp.evaluation.sweep.errors import SweepError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return (
            torch.device("cuda", _own_gpu(0)[0])
            if torch.cuda.is_available()
            else torch.device("cpu")
        )
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise SweepError(f"model.device={name} cannot be used here: {error}") from None
    return device


def choose_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"


def memory_to_map(name: str, device: torch.device, workers: int) -> dict[int | str, int] | None:
    """`max_memory` for an automatic `device_map`, which would otherwise take every visible GPU."""
    if name == "auto" and device.type == "cuda" and workers > 1:
        share = max(1, torch.cuda.device_count() // workers)
        gpus = [_own_gpu(number)[0] for number in range(share)]
    elif name != "auto" and device.type == "cuda" and device.index is not None:
        gpus = [device.index]
    elif name == "cpu":
        gpus = []
    else:
        return None
    free: dict[int | str, int] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    return free | {"cpu": psutil.virtual_memory().available // workers}


def claim(gpus: list[str], folder: Path) -> tuple[int, BaseFileLock]:
    """The index of a GPU with the fewest claims, and the lock that holds this one.

    The system frees a lock when its process ends, however that happens.
    """
    folder.mkdir(exist_ok=True)
    for turn in itertools.count():
        for index, gpu in enumerate(gpus):
            lock = FileLock(folder / f"{gpu}-{turn}.lock", blocking=False, thread_local=False)
            try:
                lock.acquire()
            except Timeout:
                continue
            return index, lock
    raise AssertionError("unreachable")


@functools.cache  # for the life of the process
def _own_gpu(number: int) -> tuple[int, BaseFileLock]:
    """This process's first claim, its second, and so on."""
    # By UUID, as an index means another GPU under another CUDA_VISIBLE_DEVICES.
    gpus = [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]
    return claim(gpus, Path(tempfile.gettempdir()) / f"kvcomp-gpus-{_user()}")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unnamed"
