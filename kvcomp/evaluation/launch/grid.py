"""The cells that a command line asks for, with all that can be checked before they are composed."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence

from hydra.core.config_loader import ConfigLoader

from kvcomp.evaluation.launch import overrides
from kvcomp.evaluation.sweep import options as validation
from kvcomp.evaluation.sweep.errors import SweepError, unknown_config

log = logging.getLogger(__name__)

MAX_CELLS = 5_000
_SLOW_CELLS = 200  # from here on, composing them takes long enough to be mentioned


def expand(words: Sequence[str], loader: ConfigLoader) -> Iterator[tuple[str, ...]]:
    """Every combination of the swept values. A later override replaces an earlier one."""
    axes = dict(_axis(word, loader) for word in words)
    count = math.prod(map(len, axes.values()))
    if count > MAX_CELLS:
        sizes = " x ".join(f"{len(axis)} {key}" for key, axis in axes.items() if len(axis) > 1)
        raise _too_large(f"{count:,} cells ({sizes})")
    for key, axis in axes.items():
        _check_values(key, axis, loader)
    if count >= _SLOW_CELLS:
        log.info(f"Checking {count:,} cells.")
    return itertools.product(*axes.values())


def _axis(word: str, loader: ConfigLoader) -> tuple[str, list[str]]:
    item = overrides.parse(word, loader)
    key = item.get_key_element()
    if not item.is_sweep_override():
        return key, [word]
    if not item.is_discrete_sweep():
        raise SweepError(f"{word} is not a list of values. Write a,b,c or range(...).")
    values = list(itertools.islice(item.sweep_string_iterator(), MAX_CELLS + 1))
    if len(values) > MAX_CELLS:
        raise _too_large(f"more than {MAX_CELLS:,} values of {key}")
    if not values:
        raise SweepError(f"{word} gives no values to sweep over.")
    return key, [f"{key}={value}" for value in dict.fromkeys(values)]


def _check_values(key: str, axis: Sequence[str], loader: ConfigLoader) -> None:
    names = loader.get_group_options(key) if key in ("press", "benchmark", "model") else None
    if names is None and key not in validation.OPTION_CHECKS:
        return
    for value in (overrides.parse(word).value() for word in axis):
        if isinstance(value, str) and "${" in value:
            continue  # known only once it is composed
        if names is None:
            validation.OPTION_CHECKS[key](value)
        elif (
            isinstance(value, str) and "/" not in value and value.removesuffix(".yaml") not in names
        ):
            raise SweepError(unknown_config(key, value, names))


def _too_large(asked: str) -> SweepError:
    return SweepError(
        f"The command asks for {asked}, and the limit is {MAX_CELLS:,} cells. "
        "Split it into several commands, which may share one `out`."
    )
