"""Hydra's override syntax, as a sweep needs it."""

import itertools
from collections.abc import Iterator, Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

from kvcomp.evaluation.sweep.errors import SweepError


def parse(word: str, loader: ConfigLoader | None = None) -> Override:
    return OverridesParser.create(config_loader=loader).parse_overrides([word])[0]


def quoted(word: str) -> str:
    """Quote a value that Hydra would refuse bare, such as the path `données (1).csv`."""
    key, equals, value = word.partition("=")
    try:
        parse(word)
    except OverrideParseException:
        if not equals:
            raise SweepError(f"Arguments have the form key=value; got {word!r}.") from None
        if not set(value) & set(",'\"[]{}"):
            return f"{key}={literal(value)}"
    return word


def literal(text: str) -> str:
    """As an override's value."""
    return QuotedString(text, Quote.single).with_quotes()


def deferred(words: Sequence[str]) -> list[str]:
    """Keep the options of a swept group out of the config that Hydra composes first.

    That config has the group's default, so `press=snapkv,pyramidkv press.window_size=16` would
    fail on a press that is not even run. Hydra does leave sweeps out of it, so such an option
    becomes a sweep over one value, written twice.
    """
    given = [parse(word) for word in words]
    swept = {"press", *(item.key_or_group for item in given if item.is_sweep_override())}
    prefixes = tuple(f"{group}." for group in swept)
    return [
        f"{word},{word.partition('=')[2]}"
        if item.key_or_group.startswith(prefixes)
        and not (item.is_sweep_override() or item.is_delete() or word.endswith("="))
        else word
        for word, item in zip(words, given, strict=True)
    ]


def expand(words: Sequence[str], loader: ConfigLoader) -> Iterator[tuple[str, ...]]:
    """Every combination of the swept values. A later override replaces an earlier one."""
    axes: dict[str, list[str]] = {}
    for word in words:
        item = parse(word, loader)
        key = item.get_key_element()
        if not item.is_sweep_override():
            axes[key] = [word]
        elif item.is_discrete_sweep():
            values = dict.fromkeys(item.sweep_string_iterator())
            axes[key] = [f"{key}={value}" for value in values]
        else:
            raise SweepError(f"{word} is not a list of values. Write a,b,c or range(...).")
        if not axes[key]:
            raise SweepError(f"{word} gives no values to sweep over.")
    return itertools.product(*axes.values())
