"""Safetensors files with a format name, a version and a checksum."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvcomp.files import replacing


def write_tensors(
    path: Path, kind: str, version: int, tensors: dict[str, Tensor], header: dict[str, Any]
) -> None:
    """Write tensors to a safetensors file, with a format name, a version and a checksum.

    A file that is already there is replaced whole or not at all.

    Args:
        path: The file to write, as a `Path`.
        kind: Your name for the file's format, such as `"my press weights"`.
        version: The version of that format.
        tensors: The tensors by name, in any shape and on any device.
        header: Any JSON values to store with them.
    """
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(header)
    metadata = {"format": kind, "version": str(version), "header": text}
    with replacing(path) as scratch:
        save_file(tensors, scratch, {**metadata, "crc32": _checksum(text, tensors)})


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read a file from [`write_tensors`][kvcomp.write_tensors].

    Args:
        path: The file to read, as a `Path`.
        kind: The format name that the file must have.
        version: The version that the file must have.

    Returns:
        The tensors by name, on the CPU, and the header.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, or is of another kind or version.
    """
    _, tensors, header = read_any_version(path, kind, [version])
    return tensors, header


def read_any_version(
    path: Path, kind: str, versions: Sequence[int]
) -> tuple[int, dict[str, Tensor], dict[str, Any]]:
    """As `read_tensors`, with the version that the file has."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind:
                raise ValueError(f"{path} is a safetensors file, but not a {kind}.")
            if metadata.get("version") not in [str(version) for version in versions]:
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this kvcomp reads "
                    f"version {' or '.join(map(str, versions))}. Upgrade kvcomp."
                )
            # Cloned, so that nothing stays mapped to a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a {kind}: {error}") from None
    if _checksum(metadata.get("header", ""), tensors) != metadata.get("crc32"):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return int(metadata["version"]), tensors, json.loads(metadata["header"])


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)
