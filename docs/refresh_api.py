"""Bring the entries in docs/api up to date with the docstrings: `python docs/refresh_api.py`.

An entry is a list item with a public name, its arguments, a link to its source and the first
paragraph of its docstring. To add one, write "- `presses.MyPress`" where it belongs, and run this.
"""

import re
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted((ROOT / "docs/api").glob("*.md"))
ENTRY = re.compile(r"^- \[?`((?:kvcomp|presses)\.\w+).*\n(?:  - .*\n)*", re.MULTILINE)
NEVER_CONSTRUCTED = {
    "kvcomp.CompressedContext",
    "kvcomp.ContextView",
    "kvcomp.Conversation",
    "kvcomp.KVPressPipeline",
    "kvcomp.LayerView",
}
_CROSS_REFERENCE = re.compile(r"\[([^\[\]]+)\]\[[\w.]*\]")


def load_source() -> griffe.ModulesCollection:
    """The packages as the site's generator reads them, which is without importing them."""
    loader = griffe.GriffeLoader(
        search_paths=[ROOT], docstring_parser="google", allow_inspection=False
    )
    for name in ("kvcomp", "presses"):
        loader.load(name, try_relative_path=False)
    return loader.modules_collection


def refreshed(page: str, source: griffe.ModulesCollection) -> str:
    return ENTRY.sub(lambda found: _entry(found[1], source[found[1]].final_target), page)


def _entry(name: str, item: griffe.Object) -> str:
    arguments = "" if name in NEVER_CONSTRUCTED else _arguments(item)
    path = item.filepath.relative_to(ROOT).as_posix()
    lines = [f"- [`{name}{arguments}`](../../{path}): {_summary(item)}"]
    if item.is_class and name.startswith("kvcomp."):
        members = item.all_members if name == "kvcomp.LayerView" else item.members
        lines += [
            f"  - `{key}{_arguments(member)}`: {_summary(member)}"
            for key, member in members.items()
            if member.docstring and (key == "__call__" or not key.startswith("_"))
        ]
    return "\n".join(lines) + "\n"


def _arguments(item: griffe.Object) -> str:
    if item.is_attribute:
        return ""
    shown: list[str] = []
    for x in item.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(x.kind.value, "")
        if x.kind.value == "keyword-only" and not any(y.startswith("*") for y in shown):
            shown.append("*")
        if x.name not in ("self", "cls"):
            shown.append(stars + x.name + ("" if stars or x.default is None else f"={x.default}"))
    return f"({', '.join(shown)})"


def _summary(item: griffe.Object) -> str:
    paragraph = item.docstring.value.partition("\n\n")[0]
    return _CROSS_REFERENCE.sub(r"\1", " ".join(paragraph.split()))


if __name__ == "__main__":
    source = load_source()
    for path in PAGES:
        path.write_text(refreshed(path.read_text("utf-8"), source), "utf-8")
