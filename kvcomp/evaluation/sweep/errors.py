"""Errors as messages that name the cause and, for a mistyped name, the valid ones."""

import textwrap
from collections.abc import Iterable

from hydra.errors import HydraException, InstantiationException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue

from kvcomp.errors import UnsupportedError, did_you_mean


class SweepError(Exception):
    """A fault whose message says all that there is to say."""


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    names = sorted(valid)
    listed = textwrap.fill(
        f"Valid names: {', '.join(names) or 'there are none'}.", 100, break_on_hyphens=False
    )
    return f"There is no {what} {name!r}.{did_you_mean(name, names)}\n{listed}"


def unknown_config(group: str, name: str, valid: Iterable[str]) -> str:
    hub = f"\nFor a hub name or a folder, write model.name={name}" if group == "model" else ""
    return unknown(group, name, valid) + hub


def keys_beside(error: BaseException) -> list[str] | None:
    """If Hydra refused an override for an unknown key, the full keys that do exist there."""
    cause = error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        parent = cause.parent_node
        if isinstance(parent, DictConfig):
            prefix = str(cause.full_key).removesuffix(str(cause.key))
            return [f"{prefix}{key!s}" for key in parent if key != "_target_"]
    return None


def refused_key(error: BaseException) -> str:
    return str(getattr(error.__cause__, "full_key", ""))


def unknown_option(key: str, valid: Iterable[str]) -> str:
    """Adding is suggested only where a constructor then takes the option, or refuses it."""
    message = unknown("option", key, valid)
    if key.startswith(("press.", "benchmark.", "model.kwargs.")):
        message += f"\nIf it is a constructor's argument that the config omits, write +{key}=..."
    return message


def explain(error: BaseException) -> str:
    if isinstance(error, InstantiationException) and error.__cause__:
        return explain(error.__cause__)
    if isinstance(error, MissingConfigException) and error.options:
        missing = str(error.missing_cfg_file)
        group = missing.rpartition("/")[0] if missing.startswith("hydra/") else missing
        group = group if group.startswith("hydra/") else group.partition("/")[0]
        name = missing.removeprefix(f"{group}/")
        return unknown_config(group, name, error.options)
    if (valid := keys_beside(error)) is not None:
        return unknown_option(refused_key(error), valid)
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no default. Write {error.full_key}=..."
    if isinstance(error, HydraException):
        return "\n".join(str(part) for part in (error, error.__cause__) if part and str(part))
    return str(error) if is_bad_input(error) else f"{type(error).__name__}: {error}"


def is_bad_input(error: BaseException) -> bool:
    return isinstance(error, SweepError | ValueError | OSError | UnsupportedError)
