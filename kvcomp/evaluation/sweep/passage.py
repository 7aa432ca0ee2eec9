"""The part of a context that is stored with a question, for the report to show."""

from kvcomp.evaluation.benchmark import Sample

_CHARACTERS = 2000


def passage_of(sample: Sample) -> str:
    """The text around the first reference that the context holds, or else its opening."""
    said = [f"{x['role']}: {x['content']}" for x in sample.messages if x.get("content")]
    context = "\n\n".join(filter(None, [*said, sample.context]))
    places = (context.find(x) for x in sample.references if isinstance(x, str))
    middle = next((place for place in places if place >= 0), 0)
    start = max(0, min(middle - _CHARACTERS // 2, len(context) - _CHARACTERS))
    stop = start + _CHARACTERS
    return f"{'… ' * (start > 0)}{context[start:stop]}{' …' * (stop < len(context))}"
