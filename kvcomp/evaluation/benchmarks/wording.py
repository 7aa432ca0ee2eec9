"""Prompt templates. A value that goes into one is never read as a template itself."""

import json
from collections.abc import Mapping
from pathlib import Path
from string import Formatter

from kvcomp.text_files import read_text

_DOLLAR_FIELDS = {
    "$DOC$": "{context}",
    "$Q$": "{question}",
    **{f"$C_{letter}$": f"{{OPTION_{letter}}}" for letter in "ABCD"},
}
OPTIONS = "A. {OPTION_A}\nB. {OPTION_B}\nC. {OPTION_C}\nD. {OPTION_D}"


def read_prompts(path: Path, tasks: list[str]) -> dict[str, str]:
    """A JSON object of templates by task, or a text file with one template for all."""
    if not path.is_file():
        raise FileNotFoundError(f"benchmark.prompts: there is no file at {path.absolute()}.")
    text = read_text(path)
    if path.suffix.lower() != ".json":
        if "$DOC$" in text:  # as LongBench-v2 writes its fields
            text = text.replace("{", "{{").replace("}", "}}")
            for theirs, ours in _DOLLAR_FIELDS.items():
                text = text.replace(theirs, ours)
        return dict.fromkeys(tasks, text)
    try:
        prompts = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(prompts, dict) or not all(isinstance(x, str) for x in prompts.values()):
        raise ValueError(f"{path} must be one JSON object that gives each task a template.")
    return prompts


def fill(template: str, fields: Mapping[str, str], documents: tuple[str, ...]) -> tuple[str, str]:
    """The prompt up to the end of the document, which is one of `documents`; and the rest."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"the prompt is malformed ({error}). Write a brace twice") from None
    pieces, end = [], None
    for text, name, _, _ in parts:
        if name is not None and name not in fields:
            known = ", ".join(f"{{{field}}}" for field in fields)
            raise ValueError(f"the prompt has the field {{{name}}}, and the row gives {known}")
        pieces += [text, "" if name is None else fields[name]]
        if name in documents:
            end = len(pieces)
    if end is None:
        raise ValueError(f"the prompt has no {{{documents[0]}}}")
    return "".join(pieces[:end]), "".join(pieces[end:])
