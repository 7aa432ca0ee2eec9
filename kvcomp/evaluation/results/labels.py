"""Short names for cells, which mention only what tells them apart."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

BASELINE = "none"
QUANTIZED = "quantized"  # no press, but fewer bits

# Facts that follow from others, or that are hard to read, are named only if nothing else differs.
_LAST_RESORT = ("fingerprint", "_target_")


def fraction_text(share: float) -> str:
    """`1/32`, or a decimal where the share is not one over a whole number."""
    whole = round(1 / share, 0)
    return f"1/{whole:.0f}" if whole > 1 and math.isclose(1 / share, whole) else f"{share:.10g}"


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. A list is one value, unless it holds mappings."""
    if isinstance(config, list) and any(isinstance(item, Mapping) for item in config):
        config = dict(enumerate(config))
    if not isinstance(config, Mapping):
        return {prefix[:-1]: config}
    return {
        name: leaf
        for key, value in config.items()
        for name, leaf in flatten(value, f"{prefix}{key}.").items()
    }


def differences(configs: Mapping[str, tuple[Any, Mapping[str, Any]]]) -> dict[str, str]:
    """For each `key: (family, config)`, the values in which it differs within its family."""
    families: dict[Any, dict[str, dict[str, str]]] = defaultdict(dict)
    for key, (family, config) in configs.items():
        families[family][key] = {name: _text(value) for name, value in flatten(config).items()}
    labels: dict[str, str] = {}
    for members in families.values():
        every = dict.fromkeys(name for member in members.values() for name in member)
        varying = [name for name in every if len({x.get(name) for x in members.values()}) > 1]
        plain = [name for name in varying if not any(word in name for word in _LAST_RESORT)]
        full, short = _named(members, varying), _named(members, plain)
        labels |= short if len(set(short.values())) == len(set(full.values())) else full
    return labels


def _named(members: Mapping[str, Mapping[str, str]], names: list[str]) -> dict[str, str]:
    return {
        key: " ".join(f"{name}={member[name]}" for name in names if name in member)
        for key, member in members.items()
    }


def _text(value: Any) -> str:
    """As JSON, but a string goes unquoted where it cannot be taken for anything else."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except ValueError:
            return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
