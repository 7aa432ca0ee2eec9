"""Hydra's override syntax, as a sweep needs it."""

import os
import re
from collections.abc import Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

from kvcomp.evaluation.sweep.errors import SweepError

# Options by their last names, a user's own included.
_ONE_TEXT = ("question", "answer_prefix", "prompt", "system_prompt", "instruction")
_PATHS = ("path", "name", "weights", "folder", "prompts", "tools")


def parse(word: str, loader: ConfigLoader | None = None) -> Override:
    return OverridesParser.create(config_loader=loader).parse_overrides([word])[0]


def quoted(word: str) -> str:
    """Quote what a user means as text, and Hydra would split, convert or refuse."""
    key, equals, value = word.partition("=")
    item = _parsed(word)
    if not equals and item is None:
        raise SweepError(f"Arguments have the form key=value; got {word!r}.")
    if not value or (item is not None and _is_deliberate(item, value)):
        return word
    if _is_text(key, value):
        return f"{key}={literal(value)}"
    if item is not None:
        return word
    if value.startswith(("[", "{", "'", '"')):
        raise SweepError(
            f"{word} cannot be read. Close its brackets and quotes, and put quotes around each "
            """item that holds punctuation: ["it's","a, b"]."""
        )
    return f"{key}={','.join(_item(key, part.strip()) for part in value.split(','))}"


def literal(text: str) -> str:
    """As an override's value, in which OmegaConf sees no interpolation either."""
    return _in_quotes(re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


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
