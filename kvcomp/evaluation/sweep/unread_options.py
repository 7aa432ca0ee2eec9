"""Options that were added to a config, and that nothing would read."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from omegaconf import DictConfig, OmegaConf

from kvcomp.evaluation.results.names import flatten
from kvcomp.evaluation.sweep.errors import SweepError, unknown
from kvcomp.evaluation.sweep.spec import Setting

# What lies under `press`, `benchmark` and `model` is checked by the code that takes it.
_SIZES = ("ratio", "budget", "byte_fraction", "bits")
_READ = (
    "out",
    "press",
    "stand_in_for_kvpress",
    *_SIZES,
    *(field.name for field in fields(Setting)),
)
_LATER = ("system_prompt", "tools", "metric", "diagnostics")
_INSIDE = r"\$\{([^}]*)"  # of an interpolation


def check_all_read(configs: Sequence[DictConfig]) -> None:
    """An option of the user's own counts as read if an interpolation in some config names it."""
    keys = (key for config in configs for key in _leaves(config))
    added = dict.fromkeys(key for key in keys if key.partition(".")[0] not in (*_READ, "hydra"))
    named = {name for config in configs for name in _interpolated(config)}
    for key in added:
        if not any(f"{key}.".startswith(f"{x}.") or x.startswith(f"{key}.") for x in named):
            raise SweepError(
                f"Nothing reads {key}. {unknown('option', key, _READ)}\n"
                "A press's options are press.KEY, and a benchmark's benchmark.KEY."
            )


def users_own_options(config: DictConfig) -> list[str]:
    """The root options that a config reads by interpolation, and kvcomp then leaves alone.

    A config may have had a key of its own, such as `metric`, before kvcomp had an option so named.
    """
    if not (present := [key for key in _LATER if config.get(key) is not None]):
        return []
    named = {name.partition(".")[0] for name in _interpolated(config)}
    own = [key for key in present if key in named]
    for key in own:
        warnings.warn(
            f"The config reads ${{{key}}}, so that is taken for a key of your own, and not for "
            f"kvcomp's option `{key}`. To use both, give yours another name.",
            stacklevel=1,
        )
    return own


def _leaves(config: DictConfig) -> dict[str, Any]:
    return flatten(OmegaConf.to_container(config, resolve=False))


def _interpolated(config: DictConfig) -> set[str]:
    insides = (x for value in _leaves(config).values() for x in re.findall(_INSIDE, str(value)))
    return {name.strip(".") for inside in insides for name in re.findall(r"[\w.-]+", inside)}
