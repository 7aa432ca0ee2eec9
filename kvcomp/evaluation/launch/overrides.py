"""Reading a command line: Hydra's flags, the values that are plain text, and the axes to sweep."""

import itertools
import math
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from hydra._internal.utils import get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

# By an override's key, such as `+press.beta`: an override for each of its values.
Axes = dict[str, list[Override]]

_MAX_CELLS = 5_000
# Options by their last names, a user's own included.
_ONE_TEXT = ("question", "answer_prefix", "prompt", "system_prompt", "instruction", "chat_template")
_PATHS = ("path", "name", "weights", "folder", "prompts", "tools")


def command_line(words: Sequence[str]) -> Namespace:
    """Hydra's flags, and the `overrides` with their text quoted. `-m` is taken for granted."""
    line = argument_parser().parse_intermixed_args(words)
    if line.config_path or line.experimental_rerun:
        raise ValueError(
            "kvcomp takes neither --config-path nor --experimental-rerun. Name your config folder "
            "with --config-dir, and run a command again to resume it."
        )
    if (line.resolve or line.package) and not is_query(line):
        raise ValueError("--resolve and --package belong to --cfg.")
    line.overrides = list(map(quoted, line.overrides))
    return line


def argument_parser() -> ArgumentParser:
    """Hydra's own. It raises where it would exit, since a notebook's words are read here too."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(f"{message}. See kvcomp --help.")

    parser = get_args_parser()
    parser.error = refuse  # type: ignore[method-assign]
    parser.set_defaults(config_name="config")
    return parser


def is_query(line: Namespace) -> bool:
    """Whether it asks for something to be shown, and not for a sweep."""
    return any([line.help, line.hydra_help, line.cfg, line.info, line.shell_completion])


def axes(words: Sequence[str], loader: ConfigLoader) -> Axes:
    """The values of each key, be it only one. A later override replaces an earlier one."""
    swept = dict(_axis(word, loader) for word in words)
    if (count := math.prod(map(len, swept.values()))) > _MAX_CELLS:
        sizes = " x ".join(f"{len(axis)} {key}" for key, axis in swept.items() if len(axis) > 1)
        raise _too_large(f"{count:,} cells ({sizes})")
    return {key: list(map(parse, axis)) for key, axis in swept.items()}


def _axis(word: str, loader: ConfigLoader) -> tuple[str, list[str]]:
    item = parse(word, loader)
    key = item.get_key_element()
    if not item.is_sweep_override():
        return key, [word]
    if item.is_hydra_override():
        raise ValueError(f"Hydra's own options take one value each; got {word}.")
    if not item.is_discrete_sweep():
        raise ValueError(f"{word} is not a list of values. Write a,b,c or range(...).")
    values = list(itertools.islice(item.sweep_string_iterator(), _MAX_CELLS + 1))
    if len(values) > _MAX_CELLS:
        raise _too_large(f"more than {_MAX_CELLS:,} values of {key}")
    if not values:
        raise ValueError(f"{word} gives no values to sweep over.")
    return key, [f"{key}={value}" for value in dict.fromkeys(values)]


def _too_large(asked: str) -> ValueError:
    return ValueError(
        f"The command asks for {asked}, and the limit is {_MAX_CELLS:,} cells. "
        "Split it into several commands, which may share one `out`."
    )


def parse(word: str, loader: ConfigLoader | None = None) -> Override:
    """A `glob` needs the loader."""
    return OverridesParser.create(config_loader=loader).parse_overrides([word])[0]


def quoted(word: str) -> str:
    """Quote what a user means as text, and Hydra would split, convert or refuse."""
    key, equals, value = word.partition("=")
    item = _parsed(word)
    if not equals and item is None:
        raise ValueError(f"Arguments have the form key=value; got {word!r}.")
    if not value or (item is not None and _is_deliberate(item, value)):
        return word
    if _is_text(key, value):
        return f"{key}={literal(value)}"
    if item is not None:
        return word
    if value.startswith(("[", "{", "'", '"')):
        raise ValueError(
            f"{word} cannot be read. Close its brackets and quotes, and put quotes around each "
            """item that holds punctuation: ["it's","a, b"]."""
        )
    return f"{key}={','.join(_item(key, part.strip()) for part in value.split(','))}"


def literal(text: str) -> str:
    """As an override's value."""
    return _in_quotes(escaped(text))


def escaped(text: str) -> str:
    """As a config's value, in which OmegaConf sees no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _parsed(word: str) -> Override | None:
    try:
        return parse(word)
    except OverrideParseException:
        return None


def _is_deliberate(item: Override, value: str) -> bool:
    """Is the value in Hydra's syntax, in a way that no text is by chance?"""
    is_list = value.startswith("[") and not _holds_one_text(item.key_or_group)
    in_quotes = value[0] in "'\"" and value[-1] in "'\""
    return is_list or in_quotes or re.fullmatch(r"null|\$\{[^{}]*\}", value) is not None


def _is_text(key: str, value: str) -> bool:
    name = _last_name(key)
    if name.endswith(_PATHS) and os.path.exists(os.path.expanduser(value)):
        return True
    if _holds_one_text(key):
        return True
    if value.startswith(("[", "{")) or "${" in value:
        return False
    is_sentence = ", " in value and any(len(part.split()) > 1 for part in value.split(","))
    return name == "stop_strings" or (is_sentence and "(" not in value and "." in key)


def _holds_one_text(key: str) -> bool:
    return _last_name(key) in _ONE_TEXT and ".columns." not in key


def _last_name(key: str) -> str:
    return key.lstrip("+~").rpartition(".")[2]


def _item(key: str, text: str) -> str:
    """One value of an axis, such as the path `données (1).csv`."""
    return text if _parsed(f"{key}={text}") else _in_quotes(text)


def _in_quotes(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
