"""The API reference is complete. `make docs` checks that it builds, and that its links work."""

import inspect
import re
from pathlib import Path

import pytest

import kvcomp
import presses
from docs import refresh_api

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {"kvcomp": kvcomp, "presses": presses}
PUBLIC = [f"{prefix}.{name}" for prefix, package in PACKAGES.items() for name in package.__all__]
PRESSES = [f"presses.{name}" for name in presses.__all__ if name.endswith("Press")]
# transformers' Pipeline requires these, and they take internal objects.
NOT_SHOWN = {"kvcomp.KVPressPipeline.preprocess", "kvcomp.KVPressPipeline.postprocess"}


@pytest.fixture(scope="module")
def source():
    return refresh_api.load_source()


def described_arguments(cls):
    """The names under `Args:` or `Attributes:` in the docstring of a class or of a base."""
    docstrings = [x.docstring for x in (cls, *cls.mro()) if x.docstring]
    sections = [section for docstring in docstrings for section in docstring.parsed]
    listing = [x for x in sections if x.kind.value in ("parameters", "attributes")]
    return {item.name for section in listing for item in section.value}


def undescribed_members(cls):
    """An override is described by the method that it overrides."""
    owners = [cls, *cls.mro()]
    members = [item for owner in owners for item in owner.members.items()]
    public = {name for name, _ in members if not name.startswith("_") or name == "__call__"}
    return public - {name for name, x in members if x.docstring} - described_arguments(cls)


def test_the_reference_shows_each_public_name_once():
    pages = [page.read_text("utf-8") for page in refresh_api.PAGES]
    assert sorted(refresh_api.ENTRY.findall("\n".join(pages))) == sorted(PUBLIC)


def test_the_pages_agree_with_the_docstrings(source):
    for path in refresh_api.PAGES:
        page = path.read_text("utf-8")
        assert page == refresh_api.refreshed(page, source), "Run python docs/refresh_api.py."


def test_each_public_name_has_a_docstring(source):
    assert [name for name in PUBLIC if not source[name].docstring] == []


def test_each_member_of_kvcomps_classes_is_described(source):
    classes = [name for name in PUBLIC if name.startswith("kvcomp.") and source[name].is_class]
    missing = {f"{name}.{x}" for name in classes for x in undescribed_members(source[name])}
    assert missing == NOT_SHOWN


def test_each_argument_of_a_press_is_described(source):
    page = (ROOT / "docs/api/presses.md").read_text("utf-8")
    common = set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    missing = [
        f"{name}: {argument.name}"
        for name in PRESSES
        for argument in source[name].parameters
        if argument.name not in {"self", *common, *described_arguments(source[name])}
    ]
    assert missing == []


def test_the_reference_gives_each_press_its_real_signature(source):
    """The generator works out a dataclass's constructor by itself, and could get it wrong."""
    for name in PRESSES:
        real = inspect.signature(getattr(presses, name.removeprefix("presses."))).parameters
        shown = [(x.name, x.kind.value, x.required) for x in source[name].parameters][1:]
        assert shown == [
            (x.name, x.kind.description, x.default is x.empty) for x in real.values()
        ], name
