"""Lay the site out as the repository is, so that one relative link works in both.

MkDocs knows only the files in `docs`. A notebook, folder or source file that a page links to
becomes a page too. A link to something that does not exist is left for MkDocs to report.
An entry of the API reference gives way to its whole docstring.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from refresh_api import ENTRY, NEVER_CONSTRUCTED

ROOT = Path(__file__).resolve().parents[1]
_LINK_TARGET = re.compile(r"\]\(([\w./-]+)[#)]")
_OPTIONS: dict[str, dict[str, object]] = {
    "kvcomp.KVPressPipeline": {"filters": ["!^_", "^__call__$", "!^(pre|post)process$"]},
    "kvcomp.LayerView": {
        "inherited_members": True,
        "members_order": "alphabetical",
        "show_bases": False,
        "summary": True,
    },
}


class _GeneratedPage(File):
    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def in_place(path: str, inclusion: InclusionLevel = InclusionLevel.INCLUDED) -> File:
        return File(path, str(ROOT), config.site_dir, False, inclusion=inclusion)

    for file in [x for x in files if x.src_dir == config.docs_dir]:
        files.remove(file)
        files.append(in_place(f"docs/{file.src_uri}", file.inclusion))
    files.append(in_place("README.md"))

    unread = list(files.documentation_pages())
    for page in [x for x in unread if x.src_uri.startswith("docs/api/")]:
        page.content_string = ENTRY.sub(_whole_docstring, page.content_string)
    while unread:
        page = unread.pop()
        for target in _LINK_TARGET.findall(page.content_string):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), target))
            if path in files.src_uris or path.startswith(("..", "/")) or not (ROOT / path).exists():
                continue
            linked = _GeneratedPage(path, None, config.site_dir, False, dest_uri=f"{path}.html")
            linked.content_string = _as_markdown(ROOT / path)
            linked.inclusion = InclusionLevel.NOT_IN_NAV
            files.append(linked)
            unread.append(linked)
    return files


def _whole_docstring(entry: re.Match[str]) -> str:
    """The line with which mkdocstrings shows a name."""
    name = entry[1]
    options = {"merge_init_into_class": name not in NEVER_CONSTRUCTED} | _OPTIONS.get(name, {})
    return f"::: {name}\n    options: {json.dumps(options)}\n\n"


def _as_markdown(path: Path) -> str:
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(x.name for x in path.glob("[!._]*") if x.is_file())
        return title + "\n".join(f"- [`{name}`]({path.name}/{name})" for name in names)
    text = path.read_text("utf-8")
    if path.suffix != ".ipynb":
        return title + _code_block(text, path.suffix.removeprefix("."))
    cells = [(x["cell_type"], "".join(x["source"])) for x in json.loads(text)["cells"]]
    return "\n\n".join(_code_block(x, "python") if kind == "code" else x for kind, x in cells)


def _code_block(code: str, language: str) -> str:
    return f"````{language}\n{code}\n````"
