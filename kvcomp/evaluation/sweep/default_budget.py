"""Letting `budget=` or `byte_fraction=` reach a press that has one by default."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

log = logging.getLogger(__name__)

_DEFAULTED = {"budget": ("budget", "target_size"), "byte_fraction": ("byte_fraction",)}


def follow_axis(axis: str, node: Any, given_keys: Sequence[str], path: str = "press") -> None:
    """Bind to the sweep's axis each such size in a press's config that is still at its default."""
    if not OmegaConf.is_config(node):
        return
    keys: Sequence[Any] = list(node) if isinstance(node, DictConfig) else range(len(node))
    for key in keys:
        if OmegaConf.is_missing(node, key) or OmegaConf.is_interpolation(node, key):
            continue
        if key not in _DEFAULTED[axis]:
            follow_axis(axis, node[key], given_keys, f"{path}.{key}")
        elif f"{path}.{key}" not in given_keys and _is_default(node, key):
            node[key] = f"${{{axis}}}"


def _is_default(node: DictConfig, key: str) -> bool:
    if node[key] is None:  # no budget at all, but a press's own choice of a byte fraction
        return key == "byte_fraction"
    if "_target_" not in node:
        return False
    try:
        parameters = inspect.signature(hydra.utils.get_object(node._target_)).parameters
    except (ImportError, ValueError) as error:  # building the press explains it
        log.debug(f"{node._target_} has no signature to read: {error}")
        return False
    return key in parameters and parameters[key].default == node[key]
