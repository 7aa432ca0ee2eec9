"""The questions of an article in SQuAD's layout."""

from collections.abc import Iterator

from kvcomp.evaluation.benchmarks.row import Row


def questions(article: Row, words: float) -> Iterator[Row]:
    """A question's context is its paragraph, and its neighbours as far as they fit in `words`."""
    for section in _sections(article.rows("paragraphs"), words):
        context = "\n\n".join(paragraph.text("context").strip() for paragraph in section)
        for item in (item for paragraph in section for item in paragraph.rows("qas")):
            yield Row(item.place, {**article.pick("title"), **item.cells, "context": context})


def _sections(paragraphs: list[Row], words: float) -> Iterator[list[Row]]:
    section: list[Row] = []
    used = 0
    for paragraph in paragraphs:
        own = len(paragraph.text("context").split())
        if section and used + own > words:
            yield section
            section, used = [], 0
        section.append(paragraph)
        used += own
    yield section
