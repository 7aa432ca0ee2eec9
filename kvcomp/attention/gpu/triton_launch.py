"""Launching a Triton kernel, and checking it on first use. This file imports no Triton.

With `TRITON_INTERPRET=1`, Triton's interpreter runs the same kernels on a CPU, slowly.
"""

import importlib
import logging
import os
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# How far from its reference a kernel may be, as a share of the norm. bfloat16 gives about 0.004.
_AGREEMENT = 0.02
_usable: dict[Hashable, bool] = {}  # by kernel and variant, once it has been tried


def is_ampere_or_newer(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def is_hopper(device: torch.device) -> bool:
    """An H100 or H200, whose tensor cores hold larger tiles in as many registers."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, which forbids uploads and waits."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def block_width(size: int) -> int:
    """Triton's blocks are powers of two, and its products need at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def needs_upcast(dtype: torch.dtype) -> bool:
    """Whether to give `tl.dot` float32: in bfloat16, the interpreter's returns garbage."""
    return dtype == torch.bfloat16 and os.environ.get("TRITON_INTERPRET") == "1"


def launch(kernel: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run the kernel `"module.name"` on the device of its first argument."""
    device = arguments[0].device
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        load(kernel)[grid](*arguments, **constants)


def load(kernel: str) -> Any:
    """Imported on first use, as only CUDA builds of torch bring Triton."""
    module, _, name = kernel.rpartition(".")
    return getattr(importlib.import_module(module), name)


def passes_first_use(
    name: str,
    variant: Hashable,
    device: torch.device,
    ours_and_expected: Callable[[], tuple[Tensor, Tensor]],
) -> bool:
    """Whether this variant of a kernel may be used. The first time, it is run and compared.

    A wrong result is an error. If the kernel cannot run, that is logged and the answer is no.
    It is also no while a graph is recorded, if the variant has not been compared by then.
    """
    key = (name, variant, device)
    if key not in _usable:
        if is_capturing(device):
            return False
        if (agrees := _agrees(name, device, ours_and_expected)) is None:
            return True  # the next input will tell
        _usable[key] = agrees
    return _usable[key]


def _agrees(
    name: str, device: torch.device, ours_and_expected: Callable[[], tuple[Tensor, Tensor]]
) -> bool | None:
    """None if the reference is not finite, as then the input is at fault and proves nothing."""
    try:
        # Autocast would round the reference's own products.
        with (
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            ours, expected = (x.float() for x in ours_and_expected())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler for its launcher, or too small a GPU
        warn_once(f"kvcomp's {name} kernel cannot run, so a slower path is used: {error!r}")
        return False
    if not expected.isfinite().all():
        return None
    error_share = float((ours - expected).norm() / expected.norm().clamp(min=1e-30))
    if not error_share <= _AGREEMENT:
        raise RuntimeError(
            f"kvcomp's {name} kernel is {error_share:.1%} away from its reference on "
            f'{device}. Pass backend="sdpa", and report this with the name of your GPU.'
        )
    return True


@cache
def warn_once(message: str) -> None:
    log.warning(message)
