"""Options that were added to a config, and that nothing would read."""

import re
from collections.abc import Sequence
from dataclasses import fields

from omegaconf import DictConfig, OmegaConf

from kvcomp.evaluation.results.labels import flatten
from kvcomp.evaluation.sweep.errors import SweepError, unknown
from kvcomp.evaluation.sweep.plan import Setting

# What lies under `press`, `benchmark` and `model` is checked by the code that takes it.
_SIZES = ("ratio", "budget", "byte_fraction", "bits")
_READ = ("out", "press", *_SIZES, *(field.name for field in fields(Setting)))


def check_all_read(configs: Sequence[DictConfig]) -> None:
    """An option of the user's own counts as read if an interpolation in some config names it."""
    added: dict[str, None] = {}
    named: set[str] = set()
    for config in configs:
        for key, value in flatten(OmegaConf.to_container(config, resolve=False)).items():
            if key.partition(".")[0] not in (*_READ, "hydra"):
                added[key] = None
            for inside in re.findall(r"\$\{([^}]*)", str(value)):
                named.update(name.strip(".") for name in re.findall(r"[\w.-]+", inside))
    for key in added:
        if not any(f"{key}.".startswith(f"{x}.") or x.startswith(f"{key}.") for x in named):
            raise SweepError(
                f"Nothing reads {key}. {unknown('option', key, _READ)}\n"
                "A press's options are press.KEY, and a benchmark's benchmark.KEY."
            )
