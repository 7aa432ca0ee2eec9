import pytest

import kvcomp
from kvcomp.evaluation.results import report
from presses import KnormPress
from tests.evaluation.command import samples
from tests.evaluation.made_up import write_cell
from tests.support.browser import chromium

pytestmark = pytest.mark.slow

MARKUP = "</div><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def texts(browser, selector):
    found = browser.find_elements("css selector", selector)
    return [element.get_attribute("textContent") for element in found]


def test_a_context_that_holds_a_script_stays_text_in_the_report(browser, command):
    [sample] = samples(1, 1, context=f"{MARKUP} {{{{ 7 * 7 }}}}", question=f"<b>{MARKUP}")
    command.use([sample | {"references": []}])
    sweep = ["press=knorm", "ratio=0.9"]
    said, lost = command(*sweep, out="first")["prediction"]
    letter = min(x for x in said if x.isalnum() and x not in lost)
    command.use([sample | {"references": [letter, "<i>"]}])
    command(*sweep)

    browser.get(kvcomp.write_report(command.folder / "out").as_uri())
    assert browser.title == "out: kvcomp report"
    assert texts(browser, "script, i, [onerror]") == []
    browser.find_element("css selector", ".lost summary").click()
    assert browser.find_element("css selector", ".passage").text == sample["context"]
    assert texts(browser, ".question") == [sample["question"]]
    assert texts(browser, ".reference")[-1] == "<i>"
    assert texts(browser, ".leaderboard .name") == ["none", "knorm"]
    images = browser.execute_script("return [...document.images].map(x => x.naturalWidth > 0)")
    assert images == [True, True]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_a_context_that_holds_a_script_stays_text_in_the_view(browser, pipe, tmp_path):
    context = pipe.compress(MARKUP, press=KnormPress(0.5), use_chat_template=False)
    page = tmp_path / "view.html"
    page.write_text(kvcomp.show_kept(pipe, {MARKUP: context}))
    browser.get(page.as_uri())
    assert browser.title != "ran"
    assert texts(browser, "script, img") == []
    assert browser.find_element("tag name", "body").text.count(MARKUP) == 2


# The browser's width, and for each leaderboard how far it scrolls and how wide its presses are.
WIDTHS = """return [innerWidth, [...document.querySelectorAll(".scroll")].map(
    x => [x.scrollWidth - x.clientWidth, x.querySelector("td.name").offsetWidth])]"""


@pytest.mark.parametrize("has_everything", [False, True])
def test_the_leaderboard_fits_1300_pixels(browser, tmp_path, monkeypatch, has_everything):
    """With fidelity, cost, long names and remarks it is one table. With still more it is split."""
    monkeypatch.setattr(report, "_images", lambda figures: [])
    row = {"kl_divergence": 0.1234, "top1_agreement": 1, "differs_from_paper": "no head budgets"}
    cost = {"first_token_seconds": 12.3, "seconds_per_token": 0.1, "peak_memory_bytes": 77777e6}
    cell = {}
    if has_everything:
        row |= {"log_likelihood": -900, "scored_tokens": 100, "scored_bytes": 400}
        row |= dict.fromkeys(["normalized_accuracy", "evicted_attention", "attention_error"], 1)
        row |= {"ended_in_reasoning": True, "measured_byte_fraction": 0.1}
        cell = {"bits": 4, "byte_fraction": 1 / 8}
    rows = [row | {"score": x, "prediction": MARKUP} for x in (1, 0, 1)]
    write_cell(tmp_path, "none", 0.0, [x | {"score": 1} for x in rows], costs=[cost])
    for size in (16, 32):
        name, options = "ada_expected_attention_" * 3, {"press": {"window_size": size}}
        write_cell(tmp_path, name, 0.5, rows, costs=[cost], options=options, **cell)

    browser.set_window_size(1300, 900)
    browser.get(kvcomp.write_report(tmp_path).as_uri())
    width, tables = browser.execute_script(WIDTHS)
    assert width == 1300 and (len(tables) > 1) == has_everything
    assert all(scrolls == 0 and names > 100 for scrolls, names in tables), tables
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    headings = (tmp_path / "leaderboard.md").read_text().splitlines()[2].strip("|").split("|")
    assert set(texts(browser, ".leaderboard th")) == {heading.strip() for heading in headings}
    assert MARKUP in texts(browser, ".prediction") and texts(browser, "script") == []
