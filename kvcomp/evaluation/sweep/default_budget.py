"""Letting `budget=` reach a press that cannot be without one, such as a decoding press."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

log = logging.getLogger(__name__)

_ARGUMENTS = ("budget", "target_size")


def follow_budget(node: Any, given_keys: Sequence[str], path: str = "press") -> None:
    """Bind to the sweep's budget each budget in a press's config that is still at its default."""
    if not OmegaConf.is_config(node):
        return
    keys: Sequence[Any] = list(node) if isinstance(node, DictConfig) else range(len(node))
    for key in keys:
        if OmegaConf.is_missing(node, key) or OmegaConf.is_interpolation(node, key):
            continue
        if key not in _ARGUMENTS:
            follow_budget(node[key], given_keys, f"{path}.{key}")
        elif f"{path}.{key}" not in given_keys and _is_default(node, key):
            node[key] = "${budget}"


def _is_default(node: DictConfig, key: str) -> bool:
    if node[key] is None or "_target_" not in node:
        return False
    try:
        parameters = inspect.signature(hydra.utils.get_object(node._target_)).parameters
    except (ImportError, ValueError) as error:  # building the press explains it
        log.debug(f"{node._target_} has no signature to read: {error}")
        return False
    return key in parameters and parameters[key].default == node[key]
