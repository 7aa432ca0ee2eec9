import pytest

import kvcomp
from presses import KnormPress
from tests.evaluation.command import samples
from tests.support.browser import chromium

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
