import re
from pathlib import Path

import presses

ROOT = Path(__file__).resolve().parents[1]


def test_the_table_lists_every_press_and_config():
    rows = re.findall(
        r"^\| (\w+) \| (`.*?`) \|", (ROOT / "docs/presses.md").read_text(), re.MULTILINE
    )
    assert {f"{name}Press" for name, _ in rows} == {
        x for x in presses.__all__ if x.endswith("Press")
    }
    listed = {config for _, configs in rows for config in re.findall(r"\w+", configs)}
    assert listed | {"none"} == {file.stem for file in (ROOT / "configs/press").glob("*.yaml")}


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
