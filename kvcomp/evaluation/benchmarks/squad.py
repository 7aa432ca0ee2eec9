"""The questions of an article in SQuAD's layout."""

from collections.abc import Iterator, Mapping

from kvcomp.evaluation.benchmarks.data_row import DataRow


def is_article(row: DataRow) -> bool:
    paragraphs = row.values("paragraphs") if "paragraphs" in row else [None]
    return all(isinstance(x, Mapping) and "context" in x for x in paragraphs[:1])


def article_questions(article: DataRow, words: float) -> Iterator[DataRow]:
    """A question's context is its paragraph, and its neighbours as far as they fit in `words`."""
    for section in _sections(article.rows("paragraphs"), words):
        context = "\n\n".join(paragraph.text("context").strip() for paragraph in section)
        for item in (item for paragraph in section for item in paragraph.rows("qas")):
            yield DataRow(item.place, {**article.pick("title"), **item.fields, "context": context})


def _sections(paragraphs: list[DataRow], words: float) -> Iterator[list[DataRow]]:
    section: list[DataRow] = []
    used = 0
    for paragraph in paragraphs:
        own = len(paragraph.text("context").split())
        if section and used + own > words:
            yield section
            section, used = [], 0
        section.append(paragraph)
        used += own
    yield section
